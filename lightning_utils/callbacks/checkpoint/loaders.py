"""Resume the training loaders where they were: by their own state or, for a plain DataLoader, by its order."""

import copy
import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from lightning_utils._common.devices import random_state, set_random_state
from lightning_utils._lightning.loop import batches_done, set_batches_done
from lightning_utils._lightning.samplers import unwrapped


class Order:
    """Stands in for a loader's sampler. It notes the random state that a pass is drawn from, and can draw it again."""

    def __init__(self, loader: DataLoader, trainer: Trainer) -> None:
        self.stands_for: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self.loader, self._trainer = loader, trainer
        self.own_sampler: Any = getattr(loader.batch_sampler, "sampler", loader.sampler)
        self.source = unwrapped(self.own_sampler)
        self.is_source_ours = hasattr(type(loader), "follow") and hasattr(self.source, "cycle")
        owners = (loader, self.source)
        self._generators = [x for each in owners if isinstance(x := getattr(each, "generator", None), torch.Generator)]
        self._is_by_sample = type(self.stands_for) is BatchSampler  # and so can go on with another batch size
        self._drawn_from: dict[str, Any] | None = None
        self._began_at = self._served_before = 0  # the epoch's batches, and the pass's samples, as it began or resumed
        self._resumed: dict[str, Any] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("stands_for"), name)

    def __len__(self) -> int:
        return len(self.stands_for)

    def __iter__(self) -> Iterator[Any]:
        resumed, self._resumed = self._resumed, None
        if resumed is not None and resumed["epoch"] != self._trainer.current_epoch:  # no batch of that remained
            resumed = None
        if resumed is None:
            self._drawn_from = {**random_state(), "generators": self._generator_states()}
            self._began_at, self._served_before = batches_done(self._trainer), 0
        yield from self.stands_for if resumed is None else self._rest(resumed)

    @property
    def _step(self) -> int:
        """The samples that all ranks together take for a batch, or else one batch for each."""
        return (self.stands_for.batch_size if self._is_by_sample else 1) * self._trainer.world_size

    def _generator_states(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self._generators]

    def set_generators(self, states: list[torch.Tensor]) -> None:
        for generator, state in zip(self._generators, states, strict=False):
            generator.set_state(state)

    def position(self) -> dict[str, Any]:
        served = self._served_before + (batches_done(self._trainer) - self._began_at) * self._step
        return {"drawn_from": self._drawn_from, "served": served, "step": self._step, "now": self._generator_states()}

    def resume(self, position: dict[str, Any], is_alone: bool) -> None:
        """Let the next pass be the rest of the one at `position`."""
        if position["drawn_from"] is None:
            return
        if is_alone and self._is_by_sample and position["step"] != self._step:
            # Count as done all batches but those that the remaining samples fill.
            remaining = max(len(self.own_sampler) - position["served"] // self._trainer.world_size, 0)
            rounded = math.floor if self.stands_for.drop_last else math.ceil
            set_batches_done(self._trainer, len(self) - rounded(remaining / self.stands_for.batch_size))
        self._resumed, self._drawn_from = {**position, "epoch": self._trainer.current_epoch}, position["drawn_from"]
        self._began_at, self._served_before = batches_done(self._trainer), position["served"]

    def _rest(self, position: dict[str, Any]) -> Any:
        before = random_state()
        set_random_state(position["drawn_from"])
        self.set_generators(position["drawn_from"]["generators"])
        if self.is_source_ours:  # its order follows from the pass within the epoch
            self.source.cycle = max(math.ceil(batches_done(self._trainer) / len(self)) - 1, 0)
        rest = iter(self.own_sampler if self._is_by_sample else self.stands_for)
        for _ in islice(rest, position["served"] // self._trainer.world_size):
            pass
        set_random_state(before)
        if not self.loader.num_workers:  # workers are handed batches ahead, so there the sampler has yet to catch up
            self.set_generators(position["now"])
        return BatchSampler(rest, self.stands_for.batch_size, self.stands_for.drop_last) if self._is_by_sample else rest


def resumable(loader: Any, trainer: Trainer) -> Any:
    """A plain DataLoader as a copy with an `Order`, and any other loader as it is."""
    if hasattr(type(loader), "follow"):  # ours, which keeps its place unless Lightning has replaced its sampler
        if (following := loader.follow(trainer)) is not None:
            return following
    elif not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset) or _has_state(loader):
        return loader
    duplicate = copy.copy(loader)
    vars(duplicate)["sampler" if loader.batch_sampler is None else "batch_sampler"] = Order(loader, trainer)
    vars(duplicate)["_iterator"] = None  # the persistent workers of an earlier use would keep to the old sampler
    return duplicate


def _has_state(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def _order_of(loader: Any) -> Order | None:
    return next((x for x in getattr(loader, "__dict__", {}).values() if isinstance(x, Order)), None)


def _loaders(trainer: Trainer) -> list[Any]:
    return [] if trainer.train_dataloader is None else CombinedLoader(trainer.train_dataloader).flattened


def _orders(trainer: Trainer) -> list[Order]:
    return [order for order in map(_order_of, _loaders(trainer)) if order is not None]


def positions(trainer: Trainer) -> list[dict[str, Any]]:
    """Where this rank's plain loaders are."""
    return [order.position() for order in _orders(trainer)]


def load_states(trainer: Trainer, states: list[dict[str, Any]], places: list[dict[str, Any]]) -> None:
    """Give the loaders their own `states`, and the plain ones the generators in their `places`."""
    if len(stateful := list(filter(_has_state, _loaders(trainer)))) == len(states):
        for loader, state in zip(stateful, states, strict=True):
            loader.load_state_dict(state)
    for order, place in zip(_orders(trainer), places, strict=False):
        order.set_generators(place["now"])


def go_on_in_the_epoch(trainer: Trainer, places: list[dict[str, Any]], restart: Callable[[], object]) -> None:
    """Begin a pass that serves what remains. Lightning has begun one before the states were loaded."""
    loaders, orders, before = _loaders(trainer), _orders(trainer), random_state()
    for order, place in zip(orders, places, strict=False):
        order.resume(place, is_alone=len(loaders) == 1)
    if orders or any(map(_has_state, loaders)):
        restart()
    set_random_state(before)
    load_states(trainer, [], places)


def reasons_not_to_be_exact(trainer: Trainer, places: list[dict[str, Any]], is_epoch_open: bool) -> Iterator[str]:
    """Why the loaders may serve other batches than the unbroken run's."""
    orders = _orders(trainer)
    is_unknown = any(_order_of(loader) is None and not _has_state(loader) for loader in _loaders(trainer))
    if is_epoch_open and (is_unknown or len(places) != len(orders)):
        yield "the training loader's place in its epoch is not stored, so it begins that epoch's batches again"
    for order in orders:
        if is_epoch_open and not (order.is_source_ours or type(order.source).__module__.startswith("torch.")):
            yield f"{type(order.source).__name__} may draw another order, unless it uses a global generator"
        if (
            order.loader.num_workers
            and (is_epoch_open or order.loader.persistent_workers)
            and not _has_state(order.loader)
        ):
            yield "the loader's workers start anew, so any random transform in them draws other numbers"
