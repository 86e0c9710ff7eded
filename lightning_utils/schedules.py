"""Learning-rate schedules that span a run, however many steps it turns out to have."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from lightning_utils._common.arguments import real_number

__all__ = ["CosineSchedule", "Schedule", "StepSchedule", "TriangleSchedule"]


class Schedule(ABC):
    """A factor on the optimizer's rate, for `ImageClassifier(lr_scheduler=...)`. To write one, define `factor`.

    >>> class Linear(Schedule):
    ...     def factor(self, progress):
    ...         return 1 - progress
    """

    @abstractmethod
    def factor(self, progress: float) -> float:
        """The factor when `progress`, between 0 and 1, of the run is done."""


class CosineSchedule(Schedule):
    """Rise linearly to the optimizer's rate, then fall to zero along a cosine.

    After the warm-up the factor is `(1 + cos(pi * (progress - warmup) / (1 - warmup))) / 2`.

    Args:
        warmup: The fraction of the run over which the rate rises.

    >>> [round(CosineSchedule(warmup=0.2).factor(progress), 2) for progress in (0.1, 0.2, 0.6, 1.0)]
    [0.5, 1.0, 0.5, 0.0]
    """

    def __init__(self, *, warmup: float = 0.1) -> None:
        self.warmup = real_number("warmup", warmup, 1)

    def factor(self, progress: float) -> float:
        if progress <= self.warmup:
            return progress / self.warmup if self.warmup else 1.0
        return (1 + math.cos(math.pi * (progress - self.warmup) / (1 - self.warmup))) / 2


class TriangleSchedule(Schedule):
    """Rise linearly to the optimizer's rate and fall linearly to zero: one cycle of a cyclic rate.

    Args:
        peak: The fraction of the run at which the rate is highest.

    >>> [TriangleSchedule(peak=0.5).factor(progress) for progress in (0.25, 0.5, 0.75, 1.0)]
    [0.5, 1.0, 0.5, 0.0]
    """

    def __init__(self, *, peak: float = 0.5) -> None:
        self.peak = real_number("peak", peak, 1)

    def factor(self, progress: float) -> float:
        if progress <= self.peak:
            return progress / self.peak if self.peak else 1.0
        return (1 - progress) / (1 - self.peak)


class StepSchedule(Schedule):
    """Multiply the rate by `gamma` at each milestone.

    Args:
        milestones: Fractions of the run.
        gamma: The factor at each of them.

    >>> [StepSchedule(milestones=(0.5, 0.75), gamma=0.5).factor(progress) for progress in (0.25, 0.5, 0.9)]
    [1.0, 0.5, 0.25]
    """

    def __init__(self, *, milestones: Sequence[float] = (0.5, 0.75), gamma: float = 0.1) -> None:
        self.milestones = [real_number("milestones", milestone, 1) for milestone in milestones]
        self.gamma = real_number("gamma", gamma)

    def factor(self, progress: float) -> float:
        return self.gamma ** sum(progress >= milestone for milestone in self.milestones)
