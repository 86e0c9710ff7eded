"""The sign as an activation."""

from collections.abc import Callable
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from lightning_utils._common.arguments import whole_number
from lightning_utils._common.devices import is_on_cpu
from lightning_utils._common.errors import UsageError, warn
from lightning_utils.binary.progress import LATEST_RUN, FollowsProgress
from lightning_utils.binary.quantizers.base import straight_through
from lightning_utils.binary.quantizers.irnet import narrowing_slope

NamedGradient = Literal["ste", "polynomial", "irnet", "recu"]
ActivationGradient = NamedGradient | Callable  # with a return type, the command line would refuse a function with none


class BinaryActivation(FollowsProgress):
    """The sign of the input, with 0 as +1.

    Args:
        gradient: The sign's slope. "ste" is 1 where `abs(x) <= 1`. "polynomial" is `max(0, 2 - 2 * abs(x))`, as
            Bi-Real Net (Liu et al., 2018). "recu" is that too, but training first divides each image by its standard
            deviation. "irnet" is that of `IRNetQuantizer`, which narrows with `progress`. A function of
            `(x, progress)` returns the slope. Our callbacks keep `progress` current.
        channels: Learn a `shift` for each of this many channels, along dimension 1, and return `sign(x + shift)`.
            That is ReActNet's RSign (Liu et al., 2020).

    >>> BinaryActivation()(torch.tensor([-0.3, 0.0, 2.0]))
    tensor([-1.,  1.,  1.])
    """

    def __init__(self, *, gradient: ActivationGradient = "ste", channels: int | None = None) -> None:
        super().__init__()
        if not callable(gradient) and gradient not in get_args(NamedGradient):
            raise UsageError(
                f"`gradient` must be one of {get_args(NamedGradient)} or a function of `(x, progress)`, "
                f"got {gradient!r}."
            )
        self.gradient = gradient
        self.shift = None if channels is None else nn.Parameter(torch.zeros(whole_number("channels", channels)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "shift"):  # it was pickled by 0.1
            self.shift = None

    def forward(self, x: Tensor) -> Tensor:
        if self.shift is not None:
            x = x + by_channel(self.shift, x)
        if torch.jit.is_scripting():
            return _sign(x)  # a script is for inference, and passes no gradient
        else:  # with an explicit `else`, TorchScript does not compile this branch
            return self._with_slope(x) if torch.is_grad_enabled() else _sign(x)

    def _with_slope(self, x: Tensor) -> Tensor:
        if callable(self.gradient) or self.gradient == "irnet":
            return straight_through(_sign(x.detach()), x, self._slope(x.detach())) if x.requires_grad else _sign(x)
        if self.gradient == "recu" and self.training:
            x = x / (x.var(tuple(range(1, x.ndim)), keepdim=True) + 1e-5).sqrt()
        return _Sign.apply(x, self.gradient == "ste")

    def _slope(self, x: Tensor) -> Tensor:
        if self.training and not (self._is_told or LATEST_RUN.is_under_way):
            warn(
                f"Nothing tells {self} the run's `progress`, so that stays 0. Train with Quantize, BinarizeWeights or "
                "QuantizedTraining, or set its `progress` yourself."
            )
        return (self.gradient if callable(self.gradient) else narrowing_slope)(x, self.progress)

    def extra_repr(self) -> str:
        channels = "" if self.shift is None else f", channels={len(self.shift)}"
        return f"gradient={getattr(self.gradient, '__name__', self.gradient)!r}{channels}"


def by_channel(values: Tensor, x: Tensor) -> Tensor:
    """`values`, one for each channel, in a shape that broadcasts along dimension 1 of `x`."""
    if x.shape[1:2] != values.shape:
        raise UsageError(f"This layer is for {len(values)} channels along dimension 1, got shape {list(x.shape)}.")
    return values.view([-1] + [1] * (x.ndim - 2))


def _sign(x: Tensor) -> Tensor:
    # Comparing in place is faster on the CPU, but ONNX's exporter takes the result for a boolean.
    if torch.jit.is_tracing() or not is_on_cpu(x):
        return (x >= 0).to(x.dtype) * 2 - 1
    return x.clone().ge_(0).mul_(2).sub_(1)


class _Sign(torch.autograd.Function):
    """The sign with a fixed slope, which is computed only in the backward pass and so takes no memory until then."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, is_ste: bool) -> Tensor:
        return _sign(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, bool], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0])
        ctx.is_ste = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        magnitude = ctx.saved_tensors[0].detach().abs()
        if ctx.is_ste:
            return grad * (magnitude.le_(1) if magnitude.is_cpu else magnitude <= 1), None
        return grad * magnitude.mul_(-2).add_(2).relu_(), None
