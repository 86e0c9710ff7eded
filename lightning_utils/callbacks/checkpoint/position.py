"""The "restart" entry: what a checkpoint lacks for going on exactly, such as each rank's random state and gradients."""

from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torchmetrics import Metric

from lightning_utils._common.devices import random_state, set_random_state
from lightning_utils._lightning.loop import epoch_means, is_epoch_over, running_sums
from lightning_utils.callbacks.checkpoint import loaders
from lightning_utils.checkpoints.formats import Format


def _add_loaders_and_sums(old: dict[str, Any]) -> dict[str, Any]:
    """Version 1 only named the sums that it lost, in `epoch_means`, and had the seed that the description now has."""
    ranks = [{**rank, "loaders": [], "sums": {}, "metrics": {}} for rank in old.get("ranks", [])]
    return {**old, "ranks": ranks, "uncounted_steps": 0, "last_reload": None}


KEY = "restart"  # in a checkpoint
POSITION = Format("The checkpoint's restart state", [_add_loaders_and_sums])


def position_in(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The entry. Its "point" is None in a file that is not from a boundary."""
    return POSITION.read(checkpoint[KEY]) if KEY in checkpoint else {"point": None, "run": None, "uncounted_steps": 0}


def steps_behind(checkpoint: dict[str, Any]) -> int:
    """The optimizer steps of a checkpoint, also those that Lightning has not counted."""
    return checkpoint["global_step"] + position_in(checkpoint)["uncounted_steps"]


def state_of_each_rank(trainer: Trainer, *, with_gradients: bool, is_in_an_epoch: bool) -> list[dict[str, Any]]:
    """That state in tensors and plain types, which `weights_only` loads. All ranks must call this together."""
    metrics = {name: each.metric_state for name, each in _metrics(trainer).items() if each.update_called}

    # A restart after an epoch's last batch logs nothing more that could take the sums, so it gets the means.
    scores = trainer.callback_metrics | (epoch_means(trainer) if is_in_an_epoch and is_epoch_over(trainer) else {})
    mine: dict[str, Any] = {
        **random_state(),
        "scores": {name: torch.as_tensor(value) for name, value in scores.items()},
        "gradients": [parameter.grad for parameter in _optimized(trainer)] if with_gradients else None,
        "loaders": loaders.positions(trainer),
        "sums": running_sums(trainer) if is_in_an_epoch else {},
        "metrics": metrics if is_in_an_epoch else {},
    }
    device = trainer.strategy.root_device
    if hasattr(backend := torch.get_device_module(device), "get_rng_state"):
        mine[device.type] = backend.get_rng_state(device)
    # DDP copies the first rank's buffers before most calls, but not all. Only on the CPU is each rank's worth storing.
    if isinstance(trainer.model, DistributedDataParallel) and device.type == "cpu":
        mine["shares_buffers_next"] = trainer.model.require_forward_param_sync
        mine["buffers"] = {} if trainer.is_global_zero else _buffers(trainer)
    for key in mine.keys() - {"python", "numpy"}:
        mine[key] = apply_to_collection(mine[key], Tensor, lambda x: x.detach().to("cpu", copy=True))
    ranks = [mine] * trainer.world_size
    if trainer.world_size > 1:
        dist.all_gather_object(ranks, mine)
    return ranks


def own_state(trainer: Trainer, ranks: list[dict[str, Any]]) -> dict[str, Any]:
    """This rank's. One that the run did not have before takes the first's."""
    return ranks[trainer.global_rank if trainer.global_rank < len(ranks) else 0]


def restore_rank(trainer: Trainer, ranks: list[dict[str, Any]], with_random_state: bool) -> None:
    """Give this rank what it had. One that the run did not have before gets only the scores."""
    device, mine = trainer.strategy.root_device, own_state(trainer, ranks)
    trainer.callback_metrics.update({name: value.to(device) for name, value in mine["scores"].items()})
    if trainer.global_rank >= len(ranks):
        return
    if with_random_state:
        set_random_state(mine)
        if device.type in mine:
            torch.get_device_module(device).set_rng_state(mine[device.type], device)
    for name, metric in _metrics(trainer).items():
        for key, value in mine["metrics"].get(name, {}).items():
            setattr(metric, key, apply_to_collection(value, Tensor, lambda x: x.to(device, copy=True)))
    if len(ranks) != trainer.world_size:
        return
    if isinstance(trainer.model, DistributedDataParallel) and "buffers" in mine:
        trainer.model.require_forward_param_sync = mine["shares_buffers_next"]
        for key, buffer in _buffers(trainer).items():
            buffer.copy_(mine["buffers"].get(key, buffer))
    if mine["gradients"] is not None:
        for parameter, gradient in zip(_optimized(trainer), mine["gradients"], strict=True):
            parameter.grad = None if gradient is None else gradient.to(parameter, copy=True)


def restore_dtypes(trainer: Trainer, optimizer_states: list[dict[str, Any]], has_same_precision: bool) -> None:
    """torch casts an optimizer's state to its parameter's type as it loads, which rounds NAdam's in half precision."""

    def restore(loaded: Any, stored: Any) -> None:
        if isinstance(loaded, list) and isinstance(stored, list):
            loaded, stored = dict(enumerate(loaded)), dict(enumerate(stored))
        if isinstance(loaded, dict) and isinstance(stored, dict):
            for key in loaded.keys() & stored.keys():
                now, then = loaded[key], stored[key]
                if not (isinstance(now, Tensor) and isinstance(then, Tensor)):
                    restore(now, then)
                elif now.dtype != then.dtype and (has_same_precision or not then.ndim):
                    loaded[key] = then.to(now.device, copy=True)

    for optimizer, state in zip(trainer.optimizers, optimizer_states, strict=False):
        if optimizer.state:  # whose dicts are those in its state dict
            restore(optimizer.state_dict(), state)


def _optimized(trainer: Trainer) -> list[Tensor]:
    return [p for optimizer in trainer.optimizers for group in optimizer.param_groups for p in group["params"]]


def _metrics(trainer: Trainer) -> dict[str, Metric]:
    return {name: module for name, module in trainer.lightning_module.named_modules() if isinstance(module, Metric)}


def _buffers(trainer: Trainer) -> dict[str, Tensor]:
    """The buffers of the model, and of any copy of it that a callback holds, such as an average."""
    found = dict(trainer.lightning_module.named_buffers())
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        for name, held in vars(callback).items():
            if isinstance(held, nn.Module):
                found.update(held.named_buffers(f"{callback.state_key}.{name}"))
    return found
