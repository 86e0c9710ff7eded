"""When a file is due."""

import time
from dataclasses import dataclass
from datetime import timedelta

from lightning.pytorch import Trainer

from lightning_utils._lightning.loop import Point


@dataclass(frozen=True)
class Boundary:
    """Where a run is between two batches, or between two epochs."""

    point: Point
    step: int
    previous_step: int  # before the batch
    epoch: int  # the one that is running or has just ended, from 0
    has_validated: bool  # after the batch
    is_epoch_over: bool
    is_last: bool  # the run ends here


@dataclass
class Triggers:
    """By ModelCheckpoint's options. Its own triggers rank by stale scores, and miss steps of manual optimization."""

    every_n_steps: int | None
    interval: timedelta | None
    every_n_epochs: int
    on_epoch_end: bool | None
    counts_epochs: bool
    _last_timed: float = 0.0

    def start(self) -> None:
        self._last_timed = time.monotonic()

    def fire(self, trainer: Trainer, at: Boundary) -> bool:
        """Whether a file is due here. All ranks must call this together."""
        if self.every_n_steps:
            return at.step // self.every_n_steps > at.previous_step // self.every_n_steps
        if self.interval is not None:
            is_late = time.monotonic() - self._last_timed >= self.interval.total_seconds()
            if is_due := at.step > at.previous_step and trainer.strategy.broadcast(is_late):
                self.start()
            return is_due
        if not self.every_n_epochs or (at.epoch + 1) % self.every_n_epochs:
            return False
        return at.point == "epoch" if self._waits_for_the_epoch(trainer) else at.has_validated

    def _waits_for_the_epoch(self, trainer: Trainer) -> bool:
        """Whether an epoch's file is due when it ends, as opposed to after each of its validations."""
        validates_at_the_end = trainer.val_check_batch is not None and trainer.val_check_interval == 1.0
        if self.counts_epochs and not validates_at_the_end:
            return True
        if self.on_epoch_end is not None:
            return self.on_epoch_end
        if not trainer.enable_validation:
            return True
        return trainer.check_val_every_n_epoch == 1 and (validates_at_the_end or not sum(trainer.num_val_batches))
