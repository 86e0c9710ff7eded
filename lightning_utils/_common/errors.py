"""The one class of our refusals, and the one category of our warnings."""

import warnings

from lightning_utilities.core.rank_zero import rank_zero_only


class UsageError(ValueError):
    """A refusal of something that would give a wrong result or lose data. Its message names the cause and the remedy.

    Where Python has a class for the kind of mistake, such as `TypeError`, the error is of that class as well.

    >>> from lightning_utils import CheckpointPath
    >>> try:
    ...     CheckpointPath("model.pt")
    ... except UsageError as error:
    ...     print(str(error)[:41])
    A checkpoint template needs exactly one %
    """


class WrongTypeError(TypeError, UsageError):
    """An argument is of the wrong type."""


class WrongStateError(RuntimeError, UsageError):
    """A call comes at the wrong time, or an object cannot do what is asked."""


class FileValueError(UsageError):
    """A file or a folder holds what cannot be read."""


class MissingFileError(FileNotFoundError, UsageError):
    """A file or a folder is not there."""


class ExistingFileError(FileExistsError, UsageError):
    """A file is in the way."""


class MissingExtraError(ModuleNotFoundError, UsageError):
    """An optional dependency is not installed."""


class UsageWarning(UserWarning):
    """The category of all our warnings.

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", UsageWarning)
    """


def warn(message: str) -> None:
    """Give advice, in the first process of a run alone."""
    if not getattr(rank_zero_only, "rank", 0):
        warnings.warn(message, UsageWarning, stacklevel=2)
