"""Every private name of Lightning's ModelCheckpoint that we rely on. A test pins each of them."""

from abc import ABC, abstractmethod
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor


class ExtensibleCheckpoint(ModelCheckpoint, ABC):
    """A ModelCheckpoint with hooks for the things that it offers no public ones for."""

    _ranked_at = 0  # the last step at which the numbered file was saved, or passed over for its score

    @abstractmethod
    def _find_last(self, trainer: Trainer) -> str | None:
        """The file that `ckpt_path="last"` stands for."""

    @abstractmethod
    def _before_save(self, path: str) -> None:
        """Called on every rank before the state is collected."""

    @abstractmethod
    def _after_save(self, trainer: Trainer, path: str) -> None:
        """Called on every rank once the file is written."""

    @abstractmethod
    def _needs_epoch_end(self, trainer: Trainer) -> bool:
        """Whether to save when the epoch ends, although Lightning would save after each validation."""

    def _mark_step_done(self, trainer: Trainer) -> None:
        """Save nothing more at the present step."""
        self._last_global_step_saved = trainer.global_step

    def _count_resumed_epoch_once(self, trainer: Trainer) -> None:
        """With `max_steps` set, Lightning ends a resumed epoch again, and would stop an epoch before `max_epochs`."""
        if trainer.fit_loop.restarted_on_epoch_end:
            progress: Any = trainer.fit_loop.epoch_progress
            progress.total.processed -= 1
            progress.current.processed -= 1

    def _is_step_done(self, trainer: Trainer) -> bool:
        return self._last_global_step_saved == trainer.global_step

    def _save_now(self, trainer: Trainer, *, numbered: bool) -> None:
        """Save whatever the triggers say: the numbered file if asked, and the `save_last` one."""
        candidates = self._monitor_candidates(trainer)
        if numbered:
            self._save_topk_checkpoint(trainer, candidates)
        self._save_last_checkpoint(trainer, candidates)

    def _find_last_checkpoints(self, trainer: Trainer) -> set[str]:
        path = self._find_last(trainer)
        return set() if path is None else {path}

    def _save_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        self._before_save(filepath)
        super()._save_checkpoint(trainer, filepath)
        self._after_save(trainer, filepath)

    def _save_topk_checkpoint(self, trainer: Trainer, monitor_candidates: dict[str, Tensor]) -> None:
        super()._save_topk_checkpoint(trainer, monitor_candidates)
        self._ranked_at = trainer.global_step
        # Lightning refreshes the `save_last` file only at steps that count as saved.
        self._mark_step_done(trainer)

    def _should_save_on_train_epoch_end(self, trainer: Trainer) -> bool:
        return self._needs_epoch_end(trainer) or super()._should_save_on_train_epoch_end(trainer)
