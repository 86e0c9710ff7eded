"""A copy of the console's output in a file."""

import logging
import os
import re
import sys
import threading
import traceback
from pathlib import Path
from typing import Any, TextIO

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_utils._requirements import refuse_mixed_imports
from lightning_utils.checkpoints.path import local_path

_CONTROL = re.compile(r"(\r\n|[\r\n]|\x1b\[[0-9;?]*[A-Za-z])")


class _Transcript:
    """A file that follows the cursor as a terminal does, so that a bar which is redrawn takes one line.

    The last lines are kept as a small screen, and the end of the file is rewritten when they change.
    """

    SCREEN_LINES = 12

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = open(path, "ab", buffering=0)  # noqa: SIM115 (it stays open between hooks)
        self._lock, self._process = threading.RLock(), os.getpid()
        self._screen, self._row, self._column = [""], 0, 0
        self._shown = b""  # the screen as it stands at the end of the file
        self._end = self._file.tell()

    def write(self, text: str) -> None:
        if os.getpid() != self._process:  # a forked worker has a copy of the screen, which would be stale
            return
        with self._lock:
            if self._file.closed:
                return
            for piece in filter(None, _CONTROL.split(text)):
                self._draw(piece)
            scrolled = max(0, min(self._row, len(self._screen) - self.SCREEN_LINES))
            settled = "".join(f"{line.rstrip()}\n" for line in self._screen[:scrolled]).encode(errors="replace")
            del self._screen[:scrolled]
            self._row -= scrolled
            shown = "\n".join(line.rstrip() for line in self._screen).encode(errors="replace")
            self._replace_tail(settled + shown)
            self._shown = shown

    def _replace_tail(self, tail: bytes) -> None:
        same = len(os.path.commonprefix([self._shown, tail]))  # noqa: RUF071 (bytes, not paths)
        # If someone else has appended since, theirs is not ours to cut.
        if same < len(self._shown) and os.fstat(self._file.fileno()).st_size == self._end:
            self._file.truncate(self._end - len(self._shown) + same)
        self._file.write(tail[same:])
        self._end = os.fstat(self._file.fileno()).st_size

    def _draw(self, piece: str) -> None:
        line = self._screen[self._row]
        if piece in ("\n", "\r\n"):
            self._row, self._column = self._row + 1, 0
            self._screen += [""] * (self._row + 1 - len(self._screen))
        elif piece == "\r":
            self._column = 0
        elif not piece.startswith("\x1b["):
            self._screen[self._row] = (
                line[: self._column].ljust(self._column) + piece + line[self._column + len(piece) :]
            )
            self._column += len(piece)
        elif piece.endswith("A"):
            self._row = max(0, self._row - int(piece[2:-1] if piece[2:-1].isdecimal() else 1))
        elif piece.endswith("K"):
            self._screen[self._row] = "" if piece == "\x1b[2K" else line[: self._column]

    def close(self, last_words: str = "") -> None:
        with self._lock:
            self._row, self._column = len(self._screen) - 1, 0
            self.write(("\n" if self._screen[-1].strip() else "") + last_words)
            self._file.close()


class _Tee:
    """A stream that also writes to a transcript, and is in all else the stream that it wraps."""

    def __init__(self, stream: TextIO, transcript: _Transcript) -> None:
        self.stream, self._transcript = stream, transcript

    def write(self, text: str) -> int:
        written = self.stream.write(text)
        self._transcript.write(text)
        return written

    def writelines(self, lines: Any) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def _console_handlers() -> list[logging.StreamHandler]:
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = [handler for logger in loggers for handler in getattr(logger, "handlers", ())]
    return [handler for handler in handlers if isinstance(handler, logging.StreamHandler) and "stream" in vars(handler)]


class TeeOutput(Callback):
    """Copy what Python prints or logs to the console into a file, on rank zero, as it happens.

    A progress bar takes one line of the file, and the traceback of a crash reaches it.

    Args:
        path: The local file to append to. By default, `output.log` in the run's folder.
    """

    def __init__(self, path: str | os.PathLike | None = None) -> None:
        self.path = path
        self._transcript: _Transcript | None = None
        self._tees: dict[str, _Tee] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        refuse_mixed_imports(self, trainer)
        # Every rank must ask for the folder, since that is a broadcast.
        path = self.path or os.path.join(trainer.log_dir or trainer.default_root_dir, "output.log")
        if (local := local_path(path)) is None:
            raise ValueError(f"TeeOutput writes as the run goes, which {path} does not allow. Pass a local `path`.")
        if trainer.is_global_zero and self._transcript is None:
            self._transcript = _Transcript(Path(local))
            for name in ("stdout", "stderr"):
                tee = self._tees[name] = _Tee(getattr(sys, name), self._transcript)
                setattr(sys, name, tee)
                # Logging handlers, Lightning's among them, hold on to the stream that they were made with.
                for handler in _console_handlers():
                    if handler.stream is tee.stream:
                        handler.setStream(tee)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._stop()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        # Python prints the traceback only after the streams are back.
        self._stop("".join(traceback.format_exception(exception)))

    def _stop(self, last_words: str = "") -> None:
        if self._transcript is None:
            return
        self._transcript.close(last_words)
        for name, tee in self._tees.items():
            if getattr(sys, name) is tee:
                setattr(sys, name, tee.stream)
            for handler in _console_handlers():
                if handler.stream is tee:
                    handler.setStream(tee.stream)
        self._transcript, self._tees = None, {}
