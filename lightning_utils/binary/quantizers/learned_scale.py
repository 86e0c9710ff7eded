"""Signs with a learned scale."""

from torch import Tensor, nn

from lightning_utils.binary.quantizers.base import Quantizer, filter_mean, signs, straight_through
from lightning_utils.scheme.levels import SIGNS


class LearnedScaleQuantizer(Quantizer):
    """`sign(w) * a`, with a learned `a` for each filter, as XNOR-Net++ (Bulat and Tzimiropoulos, 2019) by channel.

    `a` starts at `mean(abs(w))`. The sign's slope is 1 where `abs(w) <= 1`, and 0 elsewhere.

    >>> import torch
    >>> weight = torch.tensor([[0.5, -1.0, 0.125, 0.375]])
    >>> quantizer = LearnedScaleQuantizer()
    >>> quantizer.setup(weight)
    >>> quantizer(weight).tolist()
    [[0.5, -0.5, 0.5, 0.5]]
    """

    def setup(self, weight: Tensor) -> None:
        self.scale = nn.Parameter(filter_mean(weight.abs()))

    def integer_levels(self) -> tuple[range, None]:
        return SIGNS, None

    def forward(self, weight: Tensor) -> Tensor:
        return straight_through(signs(weight), weight, weight.detach().abs() <= 1) * self.scale
