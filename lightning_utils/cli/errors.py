"""End a user's mistake in a few lines."""

import sysconfig
import traceback
from pathlib import Path

import jsonargparse

from lightning_utils._common.errors import UsageError

SHOW_TRACEBACK = "LIGHTNING_UTILS_TRACEBACK"
_PACKAGE = Path(__file__).parents[1]
_PARSER_CODE = Path(jsonargparse.__file__).parent
_MOST_LINES, _MOST_CHARACTERS = 10, 700


def is_a_fault_in_training(error: Exception, has_trained: bool) -> bool:
    """Whether an unexpected error came after training began. Its traceback is shown, as a repeat may take hours."""
    return has_trained and not isinstance(error, UsageError | OSError)


def summary(error: BaseException) -> str:
    """The message, after the last places in the user's own files that it has passed through."""
    frames = traceback.extract_tb((error := original_error(error)).__traceback__)
    own = [frame for frame in frames if _is_users_file(frame.filename)][-3:]
    lines = [f"{frame.filename}, line {frame.lineno}: {frame.line}" for frame in own]
    if isinstance(error, UsageError | OSError):
        return "\n".join([*lines, f"lightning-utils: error: {_clipped(str(error))}"])
    message = f"lightning-utils: {type(error).__name__}: {_clipped(str(error))}"
    return "\n".join([*lines, message, *getattr(error, "__notes__", ()), f"For the traceback, set {SHOW_TRACEBACK}=1."])


def summary_of_parsing(error: BaseException) -> str:
    """The parser's message, without the list of all options."""
    cause, lines = original_error(error), str(error).splitlines()
    message = str(error) if str(cause) in lines[0] else f"{lines[0]} {cause}"
    return (
        f"lightning-utils: error: {_clipped(message)}\n`lightning-utils fit --help` lists the options, and "
        "`--data.help CLASS` or `--model.net.help CLASS` those of a class."
    )


def original_error(error: BaseException) -> BaseException:
    """The original error, which the parser has wrapped once for each level of the config."""
    while error.__cause__ is not None and _origin(error).is_relative_to(_PARSER_CODE):
        error = error.__cause__
    return error


def _origin(error: BaseException) -> Path:
    """The file in which `error` was raised."""
    return Path(traceback.extract_tb(error.__traceback__)[-1].filename if error.__traceback__ else "")


def _is_users_file(filename: str) -> bool:
    path, libraries = Path(filename), (_PACKAGE, Path(sysconfig.get_path("stdlib")))
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return path.suffix == ".py" and path.is_file() and not is_installed and not any(map(path.is_relative_to, libraries))


def _clipped(message: str) -> str:
    """`message` without the ends of its long lines, and without its middle if it has many lines."""
    lines = [
        line if len(line) <= _MOST_CHARACTERS else f"{line[:_MOST_CHARACTERS]}..." for line in message.splitlines()
    ]
    return "\n".join(lines if len(lines) <= _MOST_LINES else [*lines[: _MOST_LINES - 3], "...", *lines[-2:]])
