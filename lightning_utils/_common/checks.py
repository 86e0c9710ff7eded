"""Checks of a tensor's values, which a loop can put off. Reading a value from a GPU makes the host wait for it."""

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

Verify = Callable[..., None]


class PendingChecks:
    """The checks that have been put off, each with the lowest and the highest value that it has met."""

    def __init__(self) -> None:
        self._bounds: dict[tuple[Verify, tuple[Hashable, ...]], tuple[Tensor, Tensor]] = {}

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Inside the block, `check_range` leaves its verdict to `run`, unless the values are on the CPU."""
        token = _COLLECTOR.set(self)
        try:
            yield
        finally:
            _COLLECTOR.reset(token)

    def add(self, verify: Verify, details: tuple[Hashable, ...], low: Tensor, high: Tensor) -> None:
        if (earlier := self._bounds.get((verify, details))) is not None:
            low, high = low.minimum(earlier[0]), high.maximum(earlier[1])  # both keep a NaN
        self._bounds[verify, details] = low, high

    def run(self) -> None:
        """Make the pending checks, with one wait for all of them."""
        pending, self._bounds = self._bounds, {}
        if pending:
            numbers = torch.stack([bound.float() for pair in pending.values() for bound in pair]).view(-1, 2).tolist()
            for (verify, details), (low, high) in zip(pending, numbers, strict=True):
                verify(low, high, *details)


_COLLECTOR: ContextVar[PendingChecks | None] = ContextVar("collector", default=None)


def check_range(values: Tensor, verify: Verify, *details: Hashable) -> None:
    """Call `verify(lowest, highest, *details)`, which raises or warns: now, or when a collector runs its checks."""
    if not values.numel():
        return
    low, high = values.detach().aminmax()
    if values.is_cpu or (collector := _COLLECTOR.get()) is None:
        verify(*torch.stack([low, high]).tolist(), *details)
    else:
        collector.add(verify, details, low, high)


sys.modules["lightning_utils._checks"] = sys.modules[__name__]  # where a model that 0.2 pickled names PendingChecks
