"""End a user's mistake in a few lines."""

import pickle
import sysconfig
import traceback
from pathlib import Path
from typing import NoReturn

from jsonargparse import ArgumentError
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.utilities.exceptions import MisconfigurationException

import lightning_utils

_MISTAKES = (ValueError, TypeError, OSError, ImportError, MisconfigurationException, pickle.UnpicklingError)
_PACKAGE = Path(lightning_utils.__file__).parent
_MOST_LINES, _MOST_CHARACTERS = 10, 700


class BriefParser(LightningArgumentParser):
    """Leaves the list of all options out of its errors."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if not self.exit_on_error:  # as for the options of a class, whose error is part of its owner's
            raise ArgumentError(None, message) from ex
        self.exit(
            2,
            f"lightning-utils: error: {_clipped(message)}\n`lightning-utils fit --help` lists the options, and "
            "`--data.help CLASS` or `--model.net.help CLASS` those of a class.\n",
        )


def is_a_fault_in_training(error: Exception, steps_taken: int) -> bool:
    """Whether the traceback is worth more than brevity, since it may take hours to get it again."""
    return steps_taken > 0 and not isinstance(error, _MISTAKES)


def summary(error: Exception, switch: str) -> str:
    """The message, after the last places in the user's own files that it has passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames[1:] if _is_users(frame.filename)][-3:]
    lines = [f"{frame.filename}, line {frame.lineno}: {frame.line}" for frame in own]
    if Path(frames[-1].filename).is_relative_to(_PACKAGE) and isinstance(error, _MISTAKES):
        return "\n".join([*lines, f"lightning-utils: error: {_clipped(str(error))}"])
    notes = getattr(error, "__notes__", ())
    message = f"lightning-utils: {type(error).__name__}: {_clipped(str(error))}"
    return "\n".join([*lines, message, *notes, f"For the traceback, set {switch}=1."])


def _is_users(filename: str) -> bool:
    path, libraries = Path(filename), (_PACKAGE, Path(sysconfig.get_path("stdlib")))
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return path.is_file() and not is_installed and not any(map(path.is_relative_to, libraries))


def _clipped(message: str) -> str:
    lines = [
        line if len(line) <= _MOST_CHARACTERS else f"{line[:_MOST_CHARACTERS]}..." for line in message.splitlines()
    ]
    return "\n".join(lines if len(lines) <= _MOST_LINES else [*lines[: _MOST_LINES - 3], "...", *lines[-2:]])
