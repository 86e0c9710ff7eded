"""Ternary Weight Networks."""

import torch
from torch import Tensor

from lightning_utils._common.arguments import real_number
from lightning_utils.binary.quantizers.base import Quantizer, filter_mean, straight_through
from lightning_utils.scheme.levels import TERNARY


class TernaryQuantizer(Quantizer):
    """`sign(w) * a` where `abs(w) > threshold * mean(abs(w))`, and 0 elsewhere, as TWN (Li et al., 2016).

    For each filter, `a` is the mean of `abs(w)` over the places that are not 0. The gradient passes unchanged.

    Args:
        threshold: Weights up to this multiple of their filter's mean magnitude become 0.

    >>> weight = torch.tensor([[0.5, -1.0, 0.125, 0.375]])
    >>> TernaryQuantizer()(weight).tolist()
    [[0.75, -0.75, 0.0, 0.0]]
    """

    def __init__(self, threshold: float = 0.75) -> None:
        super().__init__()
        self.threshold = real_number("threshold", threshold)

    def integer_levels(self) -> tuple[range, None]:
        return TERNARY, None

    def forward(self, weight: Tensor) -> Tensor:
        real = weight.detach()
        magnitude = real.abs()
        kept = (magnitude - self.threshold * filter_mean(magnitude)).relu_().sign_()  # 1 above the threshold
        scale = filter_mean(magnitude.mul_(kept)) / filter_mean(kept).clamp(min=torch.finfo(real.dtype).tiny)
        return straight_through(kept.copysign_(real).mul_(scale), weight)

    def extra_repr(self) -> str:
        return f"threshold={self.threshold}"
