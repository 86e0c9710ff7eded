"""Weights and inputs of 1 to 8 bits, with learned steps."""

import torch
from torch import Tensor, nn

from lightning_utils._common.arguments import whole_number
from lightning_utils._common.errors import UsageError
from lightning_utils.binary.quantizers.base import Quantizer, signs, straight_through
from lightning_utils.binary.quantizers.xnor import XNORQuantizer
from lightning_utils.scheme.levels import SIGNS
from lightning_utils.scheme.rounding import rounded

_CANDIDATES = 40  # the steps that calibration tries, up to the one that reaches the largest value
_BINS = 2048
_UNCENTRED = XNORQuantizer(mean_center=False, clamp=False).forward


class _LearnedStep(Quantizer):
    """The step is `calibrated * exp(growth)`. So it stays positive, and weight decay pulls it to where it began."""

    calibrated: Tensor

    def __init__(self, bits: int) -> None:
        super().__init__()
        self.bits = whole_number("bits", bits, minimum=None)
        if not 1 <= self.bits <= 8:
            raise UsageError(f"A quantizer takes 1 to 8 bits, got {bits}. To leave a layer real, give it None.")

    def _begin_at(self, step: Tensor) -> None:
        self.register_buffer("calibrated", step)
        self.growth = nn.Parameter(torch.zeros_like(step))

    @property
    def step(self) -> Tensor:
        """The distance between two levels."""
        return (self.calibrated * self.growth.clamp(-8, 8).exp()).clamp(min=torch.finfo(self.growth.dtype).tiny)

    def extra_repr(self) -> str:
        return f"bits={self.bits}"


class IntegerQuantizer(_LearnedStep):
    """Weights that are integers of `bits` bits times a learned step for each filter, as LSQ (Esser et al., 2020).

    Each step starts where it leaves the least squared error. One bit is `sign(w) * mean(abs(w))`, with no centring.

    Args:
        bits: From 1 to 8.
        zero: Whether 0 is a level, so that the integers run from `-2**(bits - 1)` to `2**(bits - 1) - 1`. Without it
            they are the odd ones, which lie evenly around 0. By default it is from three bits on.

    >>> weight = torch.tensor([[0.3, -0.4, 0.11, -0.21]])
    >>> quantizer = IntegerQuantizer(3)
    >>> quantizer.setup(weight)
    >>> (quantizer(weight) / quantizer.step).round().tolist()
    [[3.0, -4.0, 1.0, -2.0]]
    """

    def __init__(self, bits: int, *, zero: bool | None = None) -> None:
        super().__init__(bits)
        self.zero = self.bits > 2 if zero is None else bool(zero)
        if self.zero and self.bits == 1:
            raise UsageError("One bit is a sign, and has no level at 0. Leave `zero` out.")
        self.high = 2 ** (self.bits - 1) - (1.0 if self.zero else 0.5)
        self.low = self.high + 1 - 2**self.bits

    def setup(self, weight: Tensor) -> None:
        if self.bits == 1:
            return
        rows = weight.flatten(1).to(torch.promote_types(weight.dtype, torch.float32))
        widest = torch.maximum(rows.amax(1, keepdim=True) / self.high, rows.amin(1, keepdim=True) / self.low)
        # A filter of zeros gets the step that a freshly initialized one would.
        steps = torch.where(widest > 0, widest, rows.shape[1] ** -0.5 / self.high) * _shares(rows)
        errors = [(self._rounded(rows, step[:, None]) - rows).square_().sum(1) for step in steps.unbind(1)]
        best = torch.stack(errors, 1).argmin(1, keepdim=True) * (widest > 0)
        self._begin_at(steps.gather(1, best).view(-1, *[1] * (weight.ndim - 1)).to(weight.dtype))

    def forward(self, weight: Tensor) -> Tensor:
        return _UNCENTRED(weight) if self.bits == 1 else self._rounded(weight, self.step)

    def _rounded(self, weight: Tensor, step: Tensor) -> Tensor:
        return rounded(weight, step, self.low, self.high, halves=not self.zero)

    def integer_levels(self) -> tuple[range, Tensor | None]:
        if self.zero:
            return range(int(self.low), int(self.high) + 1), self.step
        return range(1 - 2**self.bits, 2**self.bits, 2), None if self.bits == 1 else self.step / 2

    def extra_repr(self) -> str:
        return f"bits={self.bits}, zero={self.zero}"


class IntegerActivation(_LearnedStep):
    """Inputs that are integers of `bits` bits times one learned step, as LSQ (Esser et al., 2020).

    The integers run from `-zero_point` to `2**bits - 1 - zero_point`, so 0 is a level and padding stays exact. `setup`
    chooses the zero point and the first step by the least squared error. One bit is the sign.

    >>> x = torch.tensor([[0.0, 0.9, 2.1, 3.0]])
    >>> quantizer = IntegerActivation(2)
    >>> quantizer.setup(x)
    >>> quantizer(x).tolist()
    [[0.0, 1.0, 2.0, 3.0]]
    """

    zero_point: Tensor  # a float, which a moving average leaves intact

    def __init__(self, bits: int) -> None:
        super().__init__(bits)
        if self.bits > 1:
            self._begin_at(torch.ones(()))
            self.register_buffer("zero_point", torch.zeros(()))

    @torch.no_grad()
    def setup(self, x: Tensor) -> None:
        if self.bits > 1:
            step, zero_point = _best_step_and_zero_point(x.float().cpu(), 2**self.bits - 1)
            self.calibrated.fill_(step)
            self.zero_point.fill_(zero_point)
            self.growth.zero_()

    def forward(self, x: Tensor) -> Tensor:
        if self.bits == 1:
            return straight_through(signs(x), x, x.detach().abs() <= 1)
        low = -self.zero_point.round()
        return rounded(x, self.step, low, low + (2**self.bits - 1))

    def integer_levels(self) -> tuple[range, Tensor | None]:
        if self.bits == 1:
            return SIGNS, None
        low = -round(float(self.zero_point))
        return range(low, low + 2**self.bits), self.step


def _shares(like: Tensor) -> Tensor:
    return torch.arange(_CANDIDATES, 0, -1, dtype=like.dtype, device=like.device) / _CANDIDATES


def _best_step_and_zero_point(x: Tensor, top: int) -> tuple[float, int]:
    """They are judged on a histogram, without the zeros, which every choice keeps exact."""
    smallest, largest = min(float(x.min()), 0.0), max(float(x.max()), 0.0)
    if smallest == largest:
        return 1 / top, 0
    counts, edges = torch.histogram(x[x != 0], _BINS, range=(smallest, largest))
    centres, zero_points = (edges[1:] + edges[:-1]) / 2, torch.arange(top + 1.0 if smallest else 1.0)[:, None]
    steps = (largest - smallest) / top * _shares(x)
    errors = []
    for step in steps:
        levels = (centres / step).round().clamp(-zero_points, top - zero_points) * step
        errors.append(((levels - centres).square_() * counts).sum(1))
    place, zero_point = divmod(int(torch.stack(errors).argmin()), len(zero_points))
    return float(steps[place]), zero_point
