"""The sign as an activation."""

from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

ActivationGradient = Literal["ste", "polynomial"]


class BinaryActivation(nn.Module):
    """The sign of the input, with 0 as +1.

    Args:
        gradient: "ste" passes the gradient where `abs(x) <= 1`. "polynomial" multiplies it by
            `max(0, 2 - 2 * abs(x))`, as Bi-Real Net (Liu et al., 2018).

    >>> BinaryActivation()(torch.tensor([-0.3, 0.0, 2.0]))
    tensor([-1.,  1.,  1.])
    """

    def __init__(self, *, gradient: ActivationGradient = "ste") -> None:
        super().__init__()
        if gradient not in get_args(ActivationGradient):
            raise ValueError(f"`gradient` must be one of {get_args(ActivationGradient)}, got {gradient!r}.")
        self.gradient = gradient

    def forward(self, x: Tensor) -> Tensor:
        return _Sign.apply(x, self.gradient) if torch.is_grad_enabled() else _Sign.forward(x, self.gradient)

    def extra_repr(self) -> str:
        return f"gradient={self.gradient!r}"


class _Sign(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, gradient: str) -> Tensor:
        if torch.jit.is_tracing():  # ONNX's exporter takes an in-place comparison for a boolean
            return (x >= 0).to(x.dtype) * 2 - 1
        return x.clone().ge_(0).mul_(2).sub_(1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0])
        ctx.gradient = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        magnitude = ctx.saved_tensors[0].detach().abs()
        return grad * (magnitude.le_(1) if ctx.gradient == "ste" else magnitude.mul_(-2).add_(2).relu_()), None
