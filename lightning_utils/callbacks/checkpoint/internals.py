"""Every private name of Lightning's ModelCheckpoint that we rely on. A test pins each of them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from torch import Tensor


@dataclass
class Due:
    """What a callback has decided to do to its files, in this order, once the state is whole."""

    writes: list[str] = field(default_factory=list)
    link_to: str | None = None  # for the `save_last` file
    removals: list[str] = field(default_factory=list)


class DeferringCheckpoint(ModelCheckpoint, ABC):
    """A ModelCheckpoint that ranks as usual, but only notes what is due to be written and removed."""

    _due: Due
    _ranked_at = 0  # the last step at which the numbered file was saved, or passed over for its score
    _asked_for_last = False

    @abstractmethod
    def _any_file(self, trainer: Trainer) -> str | None:
        """A file for Lightning to take as "last", if there is any. The true one is chosen as it is opened."""

    @abstractmethod
    def _note_write(self, path: str) -> None:
        """Called on every rank when a file becomes due."""

    @abstractmethod
    def _needs_epoch_end(self, trainer: Trainer) -> bool:
        """Whether to save when the epoch ends, although Lightning would save after each validation."""

    @property
    def _done_at(self) -> int:
        """The step at which nothing more is to be saved."""
        return self._last_global_step_saved

    @_done_at.setter
    def _done_at(self, step: int) -> None:
        self._last_global_step_saved = step

    def _make_due(self, trainer: Trainer, *, numbered: bool) -> None:
        """Save whatever the triggers say: the numbered file if asked, and the `save_last` one."""
        candidates = self._monitor_candidates(trainer)
        if numbered:
            self._save_topk_checkpoint(trainer, candidates)
        self._save_last_checkpoint(trainer, candidates)

    def _make_due_unranked(self, trainer: Trainer, path: str) -> None:
        self._save_checkpoint(trainer, path)
        self._save_last_checkpoint(trainer, {})

    def _write(self, trainer: Trainer, path: str) -> None:
        done_at = self._done_at
        super()._save_checkpoint(trainer, path)
        self._done_at = done_at

    def _link(self, trainer: Trainer, target: str, link: str) -> None:
        ModelCheckpoint._link_checkpoint(trainer, target, link)

    def _find_last_checkpoints(self, trainer: Trainer) -> set[str]:
        self._asked_for_last = True
        path = self._any_file(trainer)
        return set() if path is None else {path}

    def _save_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        self._done_at, self._last_checkpoint_saved = trainer.global_step, filepath
        if filepath not in self._due.writes:
            self._due.writes.append(filepath)
        self._note_write(filepath)

    def _link_checkpoint(self, trainer: Trainer, filepath: str, linkpath: str) -> None:  # type: ignore[override]
        if filepath != linkpath:
            self._due.link_to = filepath

    def _remove_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        self._due.removals.append(filepath)

    def _should_remove_checkpoint(self, trainer: Trainer, previous: str, current: str) -> bool:
        # Lightning spares the file that a run resumed from, which a restarted job would then keep and no other.
        is_restart_file = self._asked_for_last and previous != current and previous == trainer.ckpt_path
        return is_restart_file or super()._should_remove_checkpoint(trainer, previous, current)

    def _save_topk_checkpoint(self, trainer: Trainer, monitor_candidates: dict[str, Tensor]) -> None:
        super()._save_topk_checkpoint(trainer, monitor_candidates)
        # Lightning refreshes the `save_last` file only at steps that count as saved.
        self._ranked_at = self._done_at = trainer.global_step

    def _should_save_on_train_epoch_end(self, trainer: Trainer) -> bool:
        return self._needs_epoch_end(trainer) or super()._should_save_on_train_epoch_end(trainer)


def last_files_of_other_callbacks(trainer: Trainer) -> list[str]:
    """What Lightning's own checkpoint callbacks offer for `ckpt_path="last"`."""
    paths: list[str] = []
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, OnExceptionCheckpoint):
            paths.append(callback.ckpt_path)
        elif isinstance(callback, ModelCheckpoint) and not isinstance(callback, DeferringCheckpoint):
            paths += sorted(callback._find_last_checkpoints(trainer))
    return paths
