"""The weights of BitNet b1.58."""

from torch import Tensor

from lightning_utils.binary.quantizers.base import Quantizer, straight_through
from lightning_utils.scheme.levels import TERNARY


class BitNetQuantizer(Quantizer):
    """`c * clip(round(W / c), -1, 1)`, as the weights of BitNet b1.58 (Ma et al., 2024).

    `c = max(mean(abs(W)), 1e-5)` is over the whole layer. The gradient passes unchanged. Activations stay as they are.

    >>> import torch
    >>> weight = torch.tensor([[0.5, -1.0, 0.125, 0.375]])
    >>> BitNetQuantizer()(weight).tolist()
    [[0.5, -0.5, 0.0, 0.5]]
    """

    def integer_levels(self) -> tuple[range, None]:
        return TERNARY, None

    def forward(self, weight: Tensor) -> Tensor:
        real = weight.detach()
        scale = real.abs().mean().clamp(min=1e-5)
        return straight_through((real / scale).round_().clamp_min_(-1).clamp_max_(1).mul_(scale), weight)
