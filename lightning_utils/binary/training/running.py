"""The runs that are under way in this process, so that helpers can follow them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakSet

from torch import nn

from lightning_utils.binary.training.plan import Plan
from lightning_utils.binary.training.record import Record
from lightning_utils.binary.training.weights import Weights
from lightning_utils.scheme.layout import weighted_layers


@dataclass(eq=False)
class Run:
    """A run. It has no `weights` until it is attached, which under Lightning is after the optimizers are made."""

    model: nn.Module
    plan: Plan
    record: Record | None
    weights: Weights | None


_RUNS: WeakSet[Run] = WeakSet()


@contextmanager
def running(model: nn.Module, plan: Plan, record: Record | None, weights: Weights | None = None) -> Iterator[Run]:
    """List the run inside the block."""
    _RUNS.add(run := Run(model, plan, record, weights))
    try:
        yield run
    finally:
        _RUNS.discard(run)


def run_of(model: nn.Module) -> Run | None:
    """The run whose model is `model`, holds it or is wrapped by it."""
    layers = set(weighted_layers(model).values())
    found = [run for run in _RUNS if not layers.isdisjoint(run.model.modules())]
    return max(found, key=lambda run: run.weights is not None, default=None)
