"""Modules whose behaviour changes during a run."""

from abc import ABC, abstractmethod
from types import SimpleNamespace

from torch import Tensor, nn

from lightning_utils._common.errors import UsageError

UNKNOWN_LENGTH = (
    "the length of this run is unknown. Give the Trainer `max_steps`, or `max_epochs` and a loader that has a "
    "length. In a plain loop, give QuantizedTraining `total_steps`."
)
# What holds for the modules that no training can find, such as a quantizer that a function calls.
LATEST_RUN = SimpleNamespace(progress=0.0, is_under_way=False)


class FollowsProgress(nn.Module, ABC):
    """A quantizer or an activation, whose `progress` the training keeps up to date.

    It is abstract, or the command line would take a mapping by layer for its arguments.
    """

    __jit_unused_properties__ = ("progress",)
    _progress: float | None = 0.0
    _is_told = False

    @abstractmethod
    def forward(self, values: Tensor, /) -> Tensor:
        """Return the values to compute with, in the same shape and dtype. Autograd does the rest."""

    @property
    def progress(self) -> float:
        """The completed optimizer steps over the run's total, from 0 to 1."""
        if (progress := self._progress if self._is_told else LATEST_RUN.progress) is None:
            raise UsageError(f"{self} uses `progress`, but {UNKNOWN_LENGTH}")
        return progress

    @progress.setter
    def progress(self, progress: float | None) -> None:
        vars(self).update(_progress=progress, _is_told=True)  # many times as fast as a module's `__setattr__`
