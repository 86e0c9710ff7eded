"""XNOR-Net's Binary-Weight-Network."""

from typing import Any, Literal, get_args

import torch
from torch import Tensor

from lightning_utils._common.errors import UsageError
from lightning_utils.binary.quantizers.base import Quantizer, filter_mean
from lightning_utils.scheme.levels import SIGNS

GradientRule = Literal["normalized", "xnor", "xnor_sgd", "ste"]


class XNORQuantizer(Quantizer):
    """`sign(w) * alpha`, with `alpha = mean(abs(w))` for each filter, as XNOR-Net (Rastegari et al., 2016).

    Args:
        scale: Multiply the signs by `alpha`. With False the weights are -1 and 1.
        mean_center: Before each step, subtract the latent weights' mean over the input channels.
        clamp: Before each step, clamp the latent weights to [-1, 1].
        gradient: The factor on the gradient. "normalized" is XNOR-Net's at unit size, so that learning
            rates keep their meaning; "xnor" and "xnor_sgd" are its authors' sizes; "ste" is the clipped
            straight-through estimator.

    >>> weight = torch.tensor([[0.5, -1.0, 0.125, 0.375]])
    >>> XNORQuantizer()(weight).tolist()
    [[0.5, -0.5, 0.5, 0.5]]
    """

    def __init__(
        self, *, scale: bool = True, mean_center: bool = True, clamp: bool = True, gradient: GradientRule = "normalized"
    ) -> None:
        super().__init__()
        if gradient not in get_args(GradientRule):
            raise UsageError(f"`gradient` must be one of {get_args(GradientRule)}, got {gradient!r}.")
        self.scale, self.mean_center, self.clamp = bool(scale), bool(mean_center), bool(clamp)
        self.gradient = str(gradient)

    def project_(self, weight: Tensor) -> None:
        if self.mean_center and can_centre(weight):
            mean = weight.mean(1, keepdim=True)
            if weight.is_cpu and weight.is_contiguous() and weight.shape[1] % 16 == 0:
                # Sixteen channels at a time: a 3x3 kernel alone is too short a run to vectorize.
                weight.unflatten(1, (-1, 16)).sub_(mean.repeat_interleave(16, 1).unsqueeze(1))
            else:
                weight.sub_(mean)
        if self.clamp:
            weight.clamp_(-1, 1)

    def integer_levels(self) -> tuple[range, None]:
        return SIGNS, None

    def forward(self, weight: Tensor) -> Tensor:
        if not (weight.requires_grad and torch.is_grad_enabled()):
            return scaled_signs(weight.detach(), self.scale)
        # Centring takes a share of each weight's own change away again.
        kept_share = 1 - 1 / weight.shape[1] if self.mean_center and can_centre(weight) else 1.0
        return _ScaledSigns.apply(weight, self.scale, self.gradient, kept_share)[0]

    def extra_repr(self) -> str:
        return f"scale={self.scale}, mean_center={self.mean_center}, clamp={self.clamp}, gradient={self.gradient!r}"


def can_centre(weight: Tensor) -> bool:
    """Centring would zero a filter with one input channel, and force opposite signs on one with two."""
    return weight.shape[1] > 2


def scaled_signs(real: Tensor, scale: bool) -> Tensor:
    """`sign(real) * alpha`, such that binary weights come back bit for bit."""
    magnitude, dims = real.abs(), tuple(range(1, real.ndim))
    if not scale:
        return _overwrite_with_signs(magnitude, real, real.new_ones(()))
    # The rounded mean of equal numbers need not equal them; the clamp makes it so.
    alpha = filter_mean(magnitude).clamp(magnitude.amin(dims, keepdim=True), magnitude.amax(dims, keepdim=True))
    return _overwrite_with_signs(magnitude, real, alpha)


def _overwrite_with_signs(magnitude: Tensor, real: Tensor, alpha: Tensor) -> Tensor:
    """Write `sign(real) * alpha` over `abs(real)`. A mask and `torch.where` take several times as long on the CPU."""
    if not real.is_cpu:
        return torch.where(real >= 0, alpha, -alpha)
    is_positive = magnitude.eq_(real)
    half_signs = is_positive.sub_(0.5)
    return half_signs.mul_(2 * alpha)


class _ScaledSigns(torch.autograd.Function):
    """What `straight_through` would do with each rule's slope, in fewer passes over the weights."""

    generate_vmap_rule = True

    @staticmethod
    def forward(real: Tensor, scale: bool, gradient: str, kept_share: float) -> tuple[Tensor, Tensor]:
        magnitude = real.abs()
        alpha = filter_mean(magnitude) if scale else real.new_ones(())
        return _overwrite_with_signs(magnitude, real, alpha), alpha

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, bool, str, float], output: tuple[Tensor, Tensor]) -> None:
        real, ctx.scale, ctx.gradient, ctx.kept_share = inputs
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(real, output[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None, None, None]:
        real, alpha = (tensor.detach() for tensor in ctx.saved_tensors)
        if ctx.gradient == "ste":
            return (real.abs().le_(1) if real.is_cpu else real.abs() <= 1) * grad, None, None, None
        if not ctx.scale:
            return grad, None, None, None
        n, c = real[0].numel(), ctx.kept_share
        # `hardtanh_backward` masks the gradient in one pass. It serves only on the CPU, since devices may differ at
        # exactly -1 and 1, where clamped weights lie.
        inside = torch.ops.aten.hardtanh_backward(grad, real, -1, 1) if real.is_cpu else grad * (real.abs() < 1)
        if ctx.gradient == "normalized":
            inverse = alpha.reciprocal().nan_to_num_(posinf=0)
            return inside.mul_(c).addcmul_(grad, inverse, value=c / n), None, None, None
        size = c if ctx.gradient == "xnor" else c * n
        return inside.mul_(size * alpha).add_(grad, alpha=size / n), None, None, None
