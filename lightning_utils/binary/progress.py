"""Modules whose behaviour changes during a run."""

from torch import nn

from lightning_utils._common.errors import UsageError

UNKNOWN_LENGTH = (
    "the length of this run is unknown. Give the Trainer `max_steps`, or `max_epochs` and a loader that has a "
    "length. In a plain loop, give QuantizedTraining `total_steps`."
)


class FollowsProgress(nn.Module):
    """A module whose `progress` the training keeps up to date."""

    __jit_unused_properties__ = ("progress",)
    _progress: float | None = 0.0

    @property
    def progress(self) -> float:
        """The completed optimizer steps over the run's total, from 0 to 1."""
        if self._progress is None:
            raise UsageError(f"{self} uses `progress`, but {UNKNOWN_LENGTH}")
        return self._progress

    @progress.setter
    def progress(self, progress: float | None) -> None:
        self._progress = progress

    def _is_told_progress(self) -> bool:
        return "_progress" in vars(self)
