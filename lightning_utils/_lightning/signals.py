"""SIGTERM and SLURM's requeue signal, on which Lightning would act in the middle of a step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_utils._lightning.names import wrapped


class Signals:
    """Only notes those signals. `on_requeue_signal` is called from the handler."""

    def __init__(self, trainer: Trainer, on_requeue_signal: Callable[[], None]) -> None:
        self._trainer, self._connector, self._on_requeue_signal = trainer, trainer._signal_connector, on_requeue_signal
        self._requeue: Any = self._connector._slurm_sigusr_handler_fn
        self.is_terminated, self.wants_requeue, self._requeue_signal = False, False, 0

    @contextmanager
    def put_off(self) -> Iterator[None]:
        """Enter this before the Trainer registers its handlers."""
        with (
            wrapped(self._connector, "_sigterm_notifier_fn", self._note_sigterm),
            wrapped(self._connector, "_slurm_sigusr_handler_fn", self._note_requeue),
            # This asks the first rank for a SIGTERM before each batch. We ask all ranks, once for each step.
            wrapped(self._trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda _: None),
        ):
            yield

    def _note_sigterm(self, _: Any, signum: int, frame: Any) -> None:
        is_first, launcher = not self.is_terminated, self._trainer.strategy.launcher
        self.is_terminated = True
        if is_first and launcher is not None:
            launcher.kill(signum)  # which passes the signal on to the other ranks

    def _note_requeue(self, _: Any, signum: int, frame: Any) -> None:
        self.wants_requeue, self._requeue_signal = True, signum
        self._on_requeue_signal()

    def terminate(self) -> NoReturn:
        """Stop as Lightning does on SIGTERM."""
        self._connector.received_sigterm = True
        raise SIGTERMException

    def requeue(self, save: Callable[[str], object]) -> None:
        """Let Lightning call `scontrol`, after `save` has got the path of its requeue file."""
        self.wants_requeue = False
        with wrapped(self._trainer, "save_checkpoint", lambda _, path: save(path)):
            self._requeue(self._requeue_signal, None)
