"""XNOR-Net's arithmetic for one weight tensor (Rastegari et al., 2016)."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

GradientRule = Literal["normalized", "xnor", "xnor_sgd", "ste"]
TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


@dataclass(frozen=True)
class Filters:
    """Where the filters lie in a layer's weight. A filter is all that feeds one output channel."""

    transposed: bool = False
    groups: int = 1

    @classmethod
    def of(cls, layer: nn.Module) -> "Filters":
        return cls(True, layer.groups) if isinstance(layer, TRANSPOSED) else cls()

    def view(self, weight: Tensor) -> Tensor:
        """View `weight` with the input channels of each filter along dimension 1."""
        return weight.unflatten(0, (self.groups, -1)) if self.transposed else weight

    def unview(self, viewed: Tensor) -> Tensor:
        return viewed.flatten(0, 1) if self.transposed else viewed

    def dims(self, viewed: Tensor) -> list[int]:
        """The dimensions that one filter spans."""
        return [1, *range(3 if self.transposed else 2, viewed.ndim)]

    def can_centre(self, weight: Tensor) -> bool:
        # Centring zeroes a filter with one input channel, and forces opposite signs on one with two.
        return self.view(weight).shape[1] > 2


def binarize(weight: Tensor, *, scale: bool = True, transposed: bool = False, groups: int = 1) -> Tensor:
    """Return `sign(weight) * alpha`, where `alpha` is each filter's mean magnitude and 0 counts as +1.

    The result carries no gradient. Weights that are already binary come back bit for bit.

    Args:
        weight: The weight of a convolution or a Linear layer.
        scale: With False, `alpha` is 1.
        transposed: The weight is a transposed convolution's, whose first dimension is the input.
        groups: The groups of that transposed convolution.

    >>> binarize(torch.tensor([[0.5, -1.0, 0.0], [-0.25, 0.25, 0.25]])).tolist()
    [[0.5, -0.5, 0.5], [-0.25, 0.25, 0.25]]
    """
    if weight.ndim < 2 or not weight.is_floating_point():
        raise ValueError(
            "`weight` must be a floating-point tensor with a dimension for outputs and one for inputs, "
            f"got {weight.dtype} of shape {tuple(weight.shape)}."
        )
    filters = Filters(transposed, groups)
    real = filters.view(weight.detach())
    magnitude, dims = real.abs(), filters.dims(real)
    if not scale:
        return filters.unview(_signed_(magnitude, real, real.new_ones(())))
    # The rounded mean of equal numbers need not equal them; the clamp makes it so.
    low, high = magnitude.amin(dims, keepdim=True), magnitude.amax(dims, keepdim=True)
    return filters.unview(_signed_(magnitude, real, magnitude.mean(dims, keepdim=True).clamp(low, high)))


def _signed_(magnitude: Tensor, real: Tensor, alpha: Tensor) -> Tensor:
    """Turn `magnitude`, which is `abs(real)`, into `sign(real) * alpha` in place."""
    # Comparing in floating point is several times as fast on the CPU as a mask and `torch.where`.
    return magnitude.eq_(real).sub_(0.5).mul_(alpha + alpha)


def find_filters(weight: Tensor) -> Filters | None:
    """Tell from the values alone along which filters `weight` is binary, if along any."""
    if weight.ndim < 2 or not weight.is_floating_point() or weight.numel() == 0:
        return None
    weight = weight.detach()
    if not weight.amin() < 0 < weight.amax():  # a constant initial value is no trained sign pattern
        return None
    magnitude = weight.abs()
    candidates = [Filters()]
    if weight.ndim > 2:
        candidates += [Filters(True, g) for g in range(1, len(weight) + 1) if len(weight) % g == 0]
    for filters in candidates:
        viewed = filters.view(magnitude)
        dims = filters.dims(viewed)
        if math.prod(viewed.shape[d] for d in dims) > 1 and all(
            torch.equal(part.amin(dims), part.amax(dims)) for part in (viewed[:1], viewed)
        ):
            return filters
    return None


@dataclass(frozen=True)
class Rule:
    """The steps of binary-weight training for one layer."""

    filters: Filters
    scale: bool = True
    mean_center: bool = True
    clamp: bool = True
    gradient: GradientRule = "normalized"

    def binarize(self, weight: Tensor) -> Tensor:
        filters = self.filters
        return binarize(weight, scale=self.scale, transposed=filters.transposed, groups=filters.groups)

    def binarizes_to(self, real: Tensor, binary: Tensor) -> bool:
        """Whether `binary` came from `real`, up to the rounding of another device or dtype."""
        if real.shape != binary.shape:
            return False
        rounding = max(1e-6, 2 * torch.finfo(real.dtype).eps, 2 * torch.finfo(binary.dtype).eps)
        expected = self.binarize(real).to(binary)
        return torch.allclose(expected, binary.detach(), rtol=rounding, atol=0, equal_nan=True)

    def centres(self, weight: Tensor) -> bool:
        return self.mean_center and self.filters.can_centre(weight)

    def centre_and_clamp_(self, weight: Tensor) -> None:
        real = self.filters.view(weight.detach())
        if self.centres(weight):
            mean = real.mean(1, keepdim=True)
            if real.is_cpu and real.is_contiguous() and real.shape[1] % 16 == 0 and not self.filters.transposed:
                # Sixteen channels at a time: a 3x3 kernel alone is too short a run to vectorize.
                real.unflatten(1, (-1, 16)).sub_(mean.repeat_interleave(16, 1).unsqueeze(1))
            else:
                real.sub_(mean)
        if self.clamp:
            real.clamp_(-1, 1)

    def __call__(self, weight: Tensor) -> Tensor:
        """The binary weight, through which the scaled gradient reaches the real one."""
        if not (weight.requires_grad and torch.is_grad_enabled()):
            return self.binarize(weight)
        binary, _ = _Binarize.apply(self.filters.view(weight), self, self.centres(weight))
        return self.filters.unview(binary)


class _Binarize(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(real: Tensor, rule: Rule, centred: bool) -> tuple[Tensor, Tensor]:
        magnitude = real.abs()
        alpha = magnitude.mean(rule.filters.dims(real), keepdim=True) if rule.scale else real.new_ones(())
        return _signed_(magnitude, real, alpha), alpha

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Rule, bool], output: tuple[Tensor, Tensor]) -> None:
        real, ctx.rule, ctx.centred = inputs
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(real, output[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        real, alpha = (tensor.detach() for tensor in ctx.saved_tensors)
        rule = ctx.rule
        if rule.gradient == "ste":
            return real.abs().le_(1) * grad, None, None
        if not rule.scale:
            return grad, None, None
        n = real.numel() // alpha.numel()
        c = 1 - 1 / real.shape[1] if ctx.centred else 1.0
        # Memory traffic is the whole cost, and this operator gives `grad * [abs(real) < 1]` in one pass.
        masked = torch.ops.aten.hardtanh_backward(grad, real, -1, 1)
        if rule.gradient == "normalized":
            return masked.mul_(c).addcmul_(grad, alpha.reciprocal().nan_to_num_(posinf=0), value=c / n), None, None
        size = c if rule.gradient == "xnor" else c * n
        return masked.mul_(size * alpha).add_(grad, alpha=size / n), None, None
