"""Carry out what is due to one template's files, and keep track of which are this run's."""

from abc import abstractmethod
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lightning_utils._lightning.loop import Point
from lightning_utils.callbacks.checkpoint.files import Files, Reader
from lightning_utils.callbacks.checkpoint.internals import DeferringCheckpoint, Due
from lightning_utils.callbacks.checkpoint.io import exists


class Writer(DeferringCheckpoint):
    """The half of TemplateCheckpoint that knows its files. The other half decides when to save."""

    files: Files
    unit: str
    keep_last: int | None
    _saved: list[int]  # the numbers that this run wrote
    _superseded: list[str]  # an earlier run's files, which are removed after the first good save
    _written_at = 0  # the step of the last file

    @abstractmethod
    def _restore_triggers(self, trainer: Trainer) -> None:
        """Set what decides when to save to what the checkpoint has stored of it."""

    def on_resumed(self, trainer: Trainer) -> None:
        """Called by the job when a run resumes from a whole state, once that state's logged scores are restored."""
        self._restore_triggers(trainer)

    def number(self, step: int, epoch: int) -> int:
        """The number of a file from that step, in or at the end of that epoch."""
        return step if self.unit == "step" else epoch + 1

    def has_work(self) -> bool:
        return self._due != Due()

    def _note_write(self, path: str) -> None:
        if (number := self.files.step(path)) is not None and number not in self._saved:
            self._saved.append(number)
        if self.keep_last is not None:
            self._due.removals += [self.files.path(number) for number in self._saved[: -self.keep_last]]
            del self._saved[: -self.keep_last]

    def _take_over_unfinished(self, due: Due, source: str, reader: Reader) -> None:
        """Take over the writes and removals that were `due` with the file `source`, and that a kill has left undone."""

        def is_written(path: str) -> bool:
            if path == source:
                return True
            return exists(path) and reader.read(path)["global_step"] == reader.read(source)["global_step"]

        writes, removals = ([self.files.in_folder(path) for path in paths] for paths in (due.writes, due.removals))
        self._due = Due(
            [path for path in writes if not is_written(path)],
            due.link_to and self.files.in_folder(due.link_to),
            [path for path in removals if exists(path)],
        )

    def write_due(self, trainer: Trainer) -> bool:
        """Write the files that are due, and return whether there were any."""
        for path in self._due.writes:
            self._write(trainer, path)
            self._written_at = trainer.global_step
        if self._due.link_to is not None:
            self._link(trainer, self._due.link_to, self.files.last)
        return bool(self._due.writes)

    def remove_due(self, trainer: Trainer, with_superseded: bool) -> None:
        """Remove the files that are due to go and, `with_superseded`, those of the run that this one overwrites.

        The latter go once any callback has saved. Otherwise "last" might find them under a template that saves rarely.
        """
        unwanted, kept = self._due.removals, [*self._due.writes, self._due.link_to and self.files.last]
        if with_superseded:
            unwanted, self._superseded = [*reversed(self._superseded), *unwanted], []
        for path in unwanted:
            if path not in kept or path in self._due.removals:
                trainer.strategy.remove_checkpoint(path)
        self._due = Due()

    def save_before_stopping(self, trainer: Trainer, point: Point) -> None:
        """Make a file of the present state due before SIGTERM ends the run, unless that state is saved already."""
        path = self.files.path(self.number(trainer.global_step, trainer.current_epoch - (point == "epoch")))
        if self._written_at != trainer.global_step and path not in self.best_k_models:
            done_at = self._done_at
            self._make_due_unranked(trainer, path)
            self._done_at = done_at  # an unbroken run might still save at this step

    def write_fallback(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        """Write a recent whole state after an exception, without the other ranks."""
        step = checkpoint["global_step"]
        path = self.files.path(self.number(step, checkpoint["epoch"]))
        if step <= self._written_at or (path in self.best_k_models and path not in self._due.writes):
            return
        for each in [path, self.files.last] if self.save_last else [path]:
            trainer.strategy.checkpoint_io.save_checkpoint(checkpoint, each)
        for old in reversed(self._superseded):
            if old not in (path, self.save_last and self.files.last):
                trainer.strategy.checkpoint_io.remove_checkpoint(old)
        self.best_model_path = self.best_model_path if self.monitor else path
        rank_zero_info(f"The state after step {step} is saved in {path}.")

    def _set_ranking(self, scores: dict[str, Tensor], newest: str) -> None:
        """Set ModelCheckpoint's ranking from each file's score. Without scores, `newest` counts as the best."""
        order = sorted(scores, key=lambda path: float(scores[path]), reverse=self.mode == "max")
        self.best_k_models = scores
        self.best_model_path = order[0] if order else newest
        self.best_model_score = scores[order[0]] if order else None
        # Of several that are equally bad, Lightning lets the earliest go first.
        worst = [path for path in scores if scores[path] == scores[order[-1]]]
        self.kth_best_model_path = worst[0] if worst else ""
        self.kth_value = scores[order[-1]] if order else torch.tensor(torch.inf if self.mode == "min" else -torch.inf)
