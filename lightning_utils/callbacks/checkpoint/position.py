"""What a checkpoint lacks for going on exactly: each rank's random state, scores, gradients and buffers."""

import random
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_utils.checkpoints.formats import Format

KEY = "restart"  # in a checkpoint
POSITION = Format("The checkpoint's restart state")


def state_of_each_rank(trainer: Trainer, with_gradients: bool) -> list[dict[str, Any]]:
    """That state in tensors and plain types, which `weights_only` loads. All ranks must call this together."""
    generator = np.random.get_state(legacy=False)
    mine: dict[str, Any] = {
        "torch": torch.get_rng_state(),
        "numpy": {**generator, "state": {name: np.asarray(x).tolist() for name, x in generator["state"].items()}},
        "python": random.getstate(),
        "scores": {name: _on_cpu(value) for name, value in trainer.callback_metrics.items()},
        "gradients": [_on_cpu(parameter.grad) for parameter in _optimized(trainer)] if with_gradients else None,
    }
    device = trainer.strategy.root_device
    if hasattr(backend := torch.get_device_module(device), "get_rng_state"):
        mine[device.type] = backend.get_rng_state(device)
    # DDP copies the first rank's buffers before most calls, but not all. Only on the CPU is each rank's worth storing.
    if isinstance(trainer.model, DistributedDataParallel) and device.type == "cpu":
        mine["shares_buffers_next"] = trainer.model.require_forward_param_sync
        mine["buffers"] = {} if trainer.is_global_zero else {key: _on_cpu(x) for key, x in _buffers(trainer).items()}
    ranks = [mine] * trainer.world_size
    if trainer.world_size > 1:
        dist.all_gather_object(ranks, mine)
    return ranks


def restore_rank(trainer: Trainer, ranks: list[dict[str, Any]]) -> None:
    """Give this rank what it had. One that the run did not have before gets only the scores."""
    device, is_new = trainer.strategy.root_device, trainer.global_rank >= len(ranks)
    mine = ranks[0 if is_new else trainer.global_rank]
    trainer.callback_metrics.update({name: value.to(device) for name, value in mine["scores"].items()})
    if is_new:
        return
    torch.set_rng_state(mine["torch"])
    np.random.set_state(mine["numpy"])
    random.setstate(mine["python"])
    if device.type in mine:
        torch.get_device_module(device).set_rng_state(mine[device.type], device)
    if len(ranks) != trainer.world_size:
        return
    if isinstance(trainer.model, DistributedDataParallel) and "buffers" in mine:
        trainer.model.require_forward_param_sync = mine["shares_buffers_next"]
        for key, buffer in _buffers(trainer).items():
            buffer.copy_(mine["buffers"].get(key, buffer))
    if mine["gradients"] is not None:
        for parameter, gradient in zip(_optimized(trainer), mine["gradients"], strict=True):
            parameter.grad = None if gradient is None else gradient.to(parameter)


def _optimized(trainer: Trainer) -> list[Tensor]:
    return [p for optimizer in trainer.optimizers for group in optimizer.param_groups for p in group["params"]]


def _buffers(trainer: Trainer) -> dict[str, Tensor]:
    """The buffers of the model, and of any copy of it that a callback holds, such as an average."""
    found = dict(trainer.lightning_module.named_buffers())
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        for name, held in vars(callback).items():
            found.update(held.named_buffers(f"{callback.state_key}.{name}") if isinstance(held, nn.Module) else ())
    return found


def _on_cpu(value: Any) -> Tensor | None:
    return None if value is None else torch.as_tensor(value).detach().to("cpu", copy=True)


def chosen_seed() -> int | None:
    """The seed of torch's generator, or None if nobody chose it: one that torch draws itself is far larger."""
    return seed if (seed := torch.initial_seed()) < 2**32 else None
