"""A copy of the console's output in a file."""

import logging
import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import RichProgressBar

from lightning_utils._common.errors import UsageError
from lightning_utils._common.files import local_path
from lightning_utils._common.requirements import refuse_mixed_imports
from lightning_utils.callbacks.transcript import Transcript


class TeeOutput(Callback):
    """Copy what Python prints or logs to the console into a file, on rank zero, as it happens.

    A progress bar takes one line of the file, and the traceback of a crash reaches it.

    Args:
        path: The local file to append to. By default, `output.log` in the run's folder.

    >>> from lightning.pytorch import Trainer
    >>> trainer = Trainer(callbacks=[TeeOutput("runs/output.log")])
    """

    def __init__(self, path: str | os.PathLike | None = None) -> None:
        self.path = path
        self._transcript: Transcript | None = None
        self._copying = ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        refuse_mixed_imports(self, trainer)
        # Every rank must ask for the folder, since that is a broadcast.
        path = self.path or os.path.join(trainer.log_dir or trainer.default_root_dir, "output.log")
        if (local := local_path(path)) is None:
            raise UsageError(f"TeeOutput writes as the run goes, which {path} does not allow. Pass a local `path`.")
        if trainer.is_global_zero and self._transcript is None:
            self._transcript = Transcript(Path(local))
            for name in ("stdout", "stderr"):
                self._copying.enter_context(_stream_copied(name, self._transcript))
            self._copying.enter_context(_displays_copied(self._transcript))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._stop(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        # Python prints the traceback only after the streams are back.
        self._stop(trainer, "".join(traceback.format_exception(exception)))

    def _stop(self, trainer: Trainer, final_text: str = "") -> None:
        if self._transcript is None:
            return
        # Rich's bar has wrapped our streams in its own, and would put ours back if it stopped after us.
        if isinstance(bar := trainer.progress_bar_callback, RichProgressBar) and bar.progress is not None:
            bar.progress.stop()
        self._copying.close()
        transcript, self._transcript = self._transcript, None
        transcript.close(final_text)


class _Tee:
    """A stream that also writes to a transcript, and is in all else the stream that it wraps."""

    def __init__(self, stream: TextIO, transcript: Transcript, *, for_logging: bool) -> None:
        self._stream, self._transcript, self._for_logging = stream, transcript, for_logging

    def write(self, text: str) -> int:
        written = self._stream.write(text)
        self._transcript.write(text, is_record=self._for_logging)
        return written

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _redirect_logging(old: Any, new: Any) -> None:
    """Logging handlers, Lightning's among them, hold on to the stream that they were made with."""
    for logger in [logging.root, *logging.root.manager.loggerDict.values()]:
        for handler in getattr(logger, "handlers", ()):
            if isinstance(handler, logging.StreamHandler) and vars(handler).get("stream") is old:
                handler.setStream(new)


@contextmanager
def _stream_copied(name: str, transcript: Transcript) -> Iterator[None]:
    stream = getattr(sys, name)
    printed, logged = (_Tee(stream, transcript, for_logging=flag) for flag in (False, True))
    setattr(sys, name, printed)
    _redirect_logging(stream, logged)
    try:
        yield
    finally:
        if getattr(sys, name) is printed:
            setattr(sys, name, stream)
        for tee in (printed, logged):
            _redirect_logging(tee, stream)


@contextmanager
def _displays_copied(transcript: Transcript) -> Iterator[None]:
    """In a notebook, Rich shows its tables, and all that is printed while its bar runs, as displays."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    publisher: Any = getattr(shell, "display_pub", None)
    if not hasattr(publisher, "register_hook"):
        yield
        return
    redrawing = False  # a bar clears its output before each picture of itself

    def copy(message: dict[str, Any]) -> dict[str, Any]:
        nonlocal redrawing
        data = message["content"].get("data", {})
        is_widget = any("widget" in kind for kind in data)
        if message["msg_type"] == "display_data" and "text/plain" in data and not (redrawing or is_widget):
            transcript.write(data["text/plain"].removesuffix("\n") + "\n")
        redrawing = message["msg_type"] == "clear_output"
        return message

    publisher.register_hook(copy)
    try:
        yield
    finally:
        publisher.unregister_hook(copy)
