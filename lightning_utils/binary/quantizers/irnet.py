"""IR-Net's balanced signs."""

import torch
from torch import Tensor

from lightning_utils._common.arguments import real_number
from lightning_utils._common.devices import is_on_cpu
from lightning_utils._common.errors import UsageError
from lightning_utils.binary.quantizers.base import (
    Quantizer,
    centred_and_deviation,
    filter_mean,
    signs,
    straight_through,
)
from lightning_utils.scheme.levels import SIGNS

T_MIN, T_MAX = 1e-3, 10.0


class IRNetQuantizer(Quantizer):
    """`sign(v) * 2**round(log2(mean(abs(v))))`, with `v = (w - mean(w)) / std(w)`, as IR-Net (Qin et al., 2020).

    The sign's slope is `max(t, 1) * (1 - tanh(t * v)**2)`, which narrows as `t = t_min * (t_max / t_min)**progress`
    grows. The gradient flows through the mean and the deviation, and the power of two is a constant. A constant filter
    gives zeros, and learns as if its deviation and its power of two were 1.

    Args:
        t_min: `t` at the start of the run. The authors use 0.1 for VGG-small and with float activations.
        t_max: `t` at its end.

    >>> weight = torch.tensor([[0.5, -1.0, 0.125, 0.375]])
    >>> IRNetQuantizer()(weight).tolist()
    [[1.0, -1.0, 1.0, 1.0]]
    """

    def __init__(self, t_min: float = T_MIN, t_max: float = T_MAX) -> None:
        super().__init__()
        self.t_min, self.t_max = real_number("t_min", t_min), real_number("t_max", t_max)
        if not 0 < t_min <= t_max:
            raise UsageError(f"`t_min` must be above 0 and at most `t_max`, got {t_min} and {t_max}.")

    def integer_levels(self) -> tuple[range, None]:
        return SIGNS, None

    def forward(self, weight: Tensor) -> Tensor:
        centred, deviation = centred_and_deviation(weight)
        rows = weight.detach().flatten(1)
        varies = (rows.amin(1) != rows.amax(1)).view_as(deviation)
        v = centred / torch.where(varies, deviation, 1)
        power = torch.where(varies, filter_mean(v.detach().abs()).log2().round().exp2(), 1)
        slope = narrowing_slope(v.detach(), self.progress, self.t_min, self.t_max)
        return straight_through(signs(v) * (power * varies), v, slope * power)

    def extra_repr(self) -> str:
        return f"t_min={self.t_min}, t_max={self.t_max}"


def narrowing_slope(x: Tensor, progress: float, t_min: float = T_MIN, t_max: float = T_MAX) -> Tensor:
    """IR-Net's slope of the sign at `x`."""
    # As a tensor, since `torch.compile` would compile again for each new number.
    t = t_min * (t_max / t_min) ** (torch.ones((), dtype=torch.float64) * progress)
    t = t if is_on_cpu(x) else t.float()  # Apple's GPU has no float64
    return t.clamp(min=1) * (1 - (t * x).tanh().square())
