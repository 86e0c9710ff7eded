"""ReCU's revival of dead weights."""

import math

import torch
from torch import Tensor, nn

from lightning_utils.binary.quantizers.base import (
    Quantizer,
    centred_and_deviation,
    filter_mean,
    signs,
    straight_through,
)
from lightning_utils.scheme.levels import SIGNS


class ReCUQuantizer(Quantizer):
    """`sign(v) * a`, with `v = 2 * sqrt(2) * (w - mean(w)) / sqrt(var(w) + 1e-5)`, as ReCU (Xu et al., 2021).

    `a` is learned for each filter, and starts at `mean(abs(w))`. The sign's slope is 1 where `abs(v) <= q`, and 0
    elsewhere. The constant `q = -mean(abs(v)) * ln(2 - 2 * tau)` is over the whole layer, and grows with
    `tau = 0.85 + 0.14 * (e**progress - 1) / (e - 1)`. The gradient flows through the mean and the variance.

    >>> weight = torch.tensor([[0.5, -1.0, 0.125, 0.375]])
    >>> quantizer = ReCUQuantizer()
    >>> quantizer.setup(weight)
    >>> quantizer(weight).tolist()
    [[0.5, -0.5, 0.5, 0.5]]
    """

    def setup(self, weight: Tensor) -> None:
        self.scale = nn.Parameter(filter_mean(weight.abs()))

    def integer_levels(self) -> tuple[range, None]:
        return SIGNS, None

    def forward(self, weight: Tensor) -> Tensor:
        centred, deviation = centred_and_deviation(weight)
        v = centred / ((deviation.square() + 1e-5).sqrt() / (2 * math.sqrt(2)))
        # As a tensor, since `torch.compile` would compile again for each new number.
        progress = torch.ones((), dtype=torch.float64) * self.progress
        tau = 0.85 + 0.14 * progress.expm1() / (math.e - 1)
        log = (2 - 2 * tau).log()
        log = log if weight.is_cpu else log.float()  # Apple's GPU has no float64
        magnitude = v.detach().abs()
        return straight_through(signs(v), v, magnitude <= -magnitude.mean() * log) * self.scale
