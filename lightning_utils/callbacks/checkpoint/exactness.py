"""The warnings for a resumed run that will not end as the unbroken one."""

from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder, StochasticWeightAveraging
from lightning.pytorch.utilities import CombinedLoader

_INEXACT_CALLBACKS = {
    StochasticWeightAveraging: "keeps part of its state out of the checkpoint; WeightAveraging does not",
    BatchSizeFinder: "searches again at each start",
    LearningRateFinder: "searches again at each start",
}


def reasons(trainer: Trainer, position: dict[str, Any]) -> Iterator[str]:
    """Why a run that resumes from `position` may differ from one that was never stopped."""
    if position["point"] is None:
        yield "it was not saved by a TemplateCheckpoint of this release, so it may be from the middle of a step"
        return
    if len(position["ranks"]) != trainer.world_size:
        lost = ", and the gradients of its unfinished step are lost" if position["is_in_a_window"] else ""
        yield f"it was saved by {len(position['ranks'])} processes and is resumed by {trainer.world_size}{lost}"
    elif position["is_in_a_window"] and position["ranks"][0]["gradients"] is None:
        yield "it was saved in an accumulation window, without the sharded gradients so far"
    if trainer.world_size > 2 and trainer.strategy.root_device.type == "cpu":
        yield "more than two processes add up the gradients of a first step in another order, which rounds otherwise"
    if not all(hasattr(loader, "state_dict") for loader in CombinedLoader(trainer.train_dataloader).flattened):
        yield "the training loader has no `state_dict`, so it may serve other batches"
    if position["epoch_means"]:
        names = ", ".join(position["epoch_means"])
        yield f"this epoch's mean of {names} (`on_epoch=True`) will cover only the batches that remain"
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        yield from (f"{kind.__name__} {why}" for kind, why in _INEXACT_CALLBACKS.items() if isinstance(callback, kind))
