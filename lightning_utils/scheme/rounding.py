"""Round to multiples of a step, with the slopes of LSQ (Esser et al., 2020)."""

from typing import Any

import torch
from torch import Tensor

Bound = Tensor | float


def rounded(x: Tensor, step: Tensor, low: Bound, high: Bound, *, halves: bool = False) -> Tensor:
    """`step * round(clamp(x / step, low, high))`, in float32 at least. With `halves`, to 0.5, 1.5 and so on.

    The slope for `x` is 1 strictly inside the range and 0 elsewhere. That for `step` is `round(u) - u` inside, where
    `u = x / step`, and `low` or `high` elsewhere.
    """
    wide = torch.promote_types(x.dtype, torch.float32)
    if isinstance(low, Tensor) and isinstance(high, Tensor):
        low, high = (float(low), float(high)) if _can_read(step) else (low.to(wide), high.to(wide))
    needs_slopes = torch.is_grad_enabled() and (x.requires_grad or step.requires_grad)
    compute = _Rounded.apply if needs_slopes and not torch.jit.is_tracing() else _Rounded.forward
    return compute(x.to(wide), step.to(wide), low, high, halves).to(x.dtype)


def _can_read(tensor: Tensor) -> bool:
    """Numbers make faster kernels than tensors. Reading one would wait for a GPU, and would not be traced."""
    return tensor.is_cpu and not (torch.compiler.is_compiling() or torch.jit.is_tracing())


class _Rounded(torch.autograd.Function):
    """Keeps only its input and its result, which the layers before and after it keep anyway."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, step: Tensor, low: Any, high: Any, halves: bool) -> Tensor:
        units = (x / step).clamp_min_(low).clamp_max_(high)
        return (units.floor_().add_(0.5) if halves else units.round_()).mul_(step)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, Bound, Bound, bool], output: Tensor) -> None:
        x, step, *bounds, _ = inputs
        ctx.bounds = None if isinstance(bounds[0], Tensor) else bounds
        ctx.save_for_backward(x, step, output, *(bounds if ctx.bounds is None else []))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None, None]:
        x, step, output, *bounds = (tensor.detach() for tensor in ctx.saved_tensors)
        low, high = ctx.bounds or bounds
        if bounds or not _can_read(step):
            units = x / step
            inside = grad * ((units > low) & (units < high))
        elif step.ndim:
            inside = torch.ops.aten.hardtanh_backward(grad, x / step, low, high)  # which masks in one pass
        else:
            inside = torch.ops.aten.hardtanh_backward(grad, x, low * float(step), high * float(step))
        if not ctx.needs_input_grad[1]:
            return inside, None, None, None, None
        return inside, (grad * output).addcmul_(inside, x, value=-1).sum_to_size(step.shape) / step, None, None, None
