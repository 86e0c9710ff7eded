"""What more than one process needs: gathered weights from FSDP2's shards, and quantizers that are kept in step."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


def is_distributed() -> bool:
    """Whether other processes train the same model."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def is_sharded(tensor: Tensor) -> bool:
    """Whether `tensor` is a DTensor. A torch that was built for one process has no such class to ask."""
    return hasattr(tensor, "full_tensor")


def gathered(tensor: Any) -> Tensor:
    """`tensor` without its gradient, and gathered if it is sharded. All ranks must then call this together."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()


def placed_like(values: Tensor, target: Any) -> Tensor:
    """The gathered `values` with the device, the dtype and any sharding of `target`."""
    if is_sharded(target):
        from torch.distributed.tensor import distribute_tensor

        values = distribute_tensor(values, target.device_mesh, target.placements, src_data_rank=None)
    return values.to(target.device, target.dtype)


def write(target: Tensor, values: Tensor) -> None:
    """Copy the gathered `values` into `target`, or into this rank's shard of it."""
    target.detach().copy_(placed_like(values, target))


def sharded_modules(model: nn.Module) -> list[Any]:
    """The modules that `fully_shard` was applied to."""
    if not dist.is_available():
        return []
    from torch.distributed.fsdp import FSDPModule

    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def on_any_rank(flags: list[bool], device: torch.device) -> list[bool]:
    """For each flag, whether some rank has set it."""
    if not is_distributed():
        return flags
    counts = torch.tensor(flags, dtype=torch.long, device=device)
    dist.all_reduce(counts)
    return counts.bool().tolist()


def copy_from_first_rank(tensors: Iterable[Tensor], device: torch.device) -> None:
    """Give all ranks the same values, as DDP does with a model's."""
    if not is_distributed():
        return
    for tensor in tensors:
        shared = tensor.detach().to(device).contiguous()
        dist.broadcast(shared, 0)
        tensor.detach().copy_(shared)


def from_all_ranks(value: Any) -> list[Any]:
    """Each rank's `value`, in their order."""
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    return values


def average_gradients(parameters: Sequence[Tensor]) -> None:
    """Average the gradients over the ranks, in one exchange. One that no rank has stays None, as under DDP."""
    if not parameters or not is_distributed():
        return
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    present = [gradient.new_full((), p.grad is not None) for p, gradient in zip(parameters, gradients, strict=True)]
    flat = torch.cat([tensor.flatten() for tensor in gradients + present]) / dist.get_world_size()
    dist.all_reduce(flat)
    *means, shares = flat.split([*(p.numel() for p in parameters), len(parameters)])
    for parameter, gradient, mean, share in zip(parameters, gradients, means, shares, strict=True):
        if parameter.grad is not None or share:
            parameter.grad = gradient.copy_(mean.view_as(gradient))
