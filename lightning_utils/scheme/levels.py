"""The values that the filters of a low-bit weight can take."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_utils.scheme.layout import Layout

SIGNS, TERNARY = range(-1, 2, 2), range(-1, 2)


def bits_for(count: int) -> int:
    """The bits that tell `count` levels apart."""
    return max((count - 1).bit_length(), 1)


@dataclass(frozen=True)
class Levels:
    """A weight's *code* is the place of its value among the levels of its filter.

    Args:
        layout: Where the filters lie in the weight.
        table: The levels in rising order: a row for each filter, or one for all.
        integers: If the levels are evenly spaced, they are `(integers - zero_points) * scales`.
        scales: A column, with as many rows as `table`.
        zero_points: Another, unless they are all 0.
    """

    layout: Layout
    table: Tensor
    integers: range | None = None
    scales: Tensor | None = None
    zero_points: Tensor | None = None

    @classmethod
    def even(
        cls,
        layout: Layout,
        integers: range,
        scales: Tensor,
        zero_points: Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> "Levels":
        """`dtype` is that of a weight which has been cast since it was made from these scales."""
        row = torch.arange(integers.start, integers.stop, integers.step, device=scales.device)
        table = (row if zero_points is None else row - zero_points).to(scales.dtype) * scales
        return cls(layout, table.to(dtype), integers, scales, zero_points)

    @property
    def count(self) -> int:
        return self.table.shape[1]

    @property
    def bits(self) -> int:
        return bits_for(self.count)

    @property
    def is_signs(self) -> bool:
        """Whether each filter is one scale times -1 and 1, as XNOR and popcount need."""
        return self.integers == SIGNS and self.zero_points is None

    def codes(self, weight: Tensor) -> Tensor:
        """The code of the level nearest to each weight, in the weight's shape."""
        filters = self.layout.by_filter(weight.detach())
        table = self.table.to(filters.device, torch.promote_types(filters.dtype, torch.float32))
        rows, table = filters.flatten(1).to(table).contiguous(), table.expand(len(filters), -1).contiguous()
        above = torch.searchsorted(table, rows).clamp_(1, self.count - 1)
        is_lower = rows - table.gather(1, above - 1) < table.gather(1, above) - rows
        return self.layout.as_stored((above - is_lower.long()).to(torch.uint8).view(filters.shape))

    def values(self, codes: Tensor) -> Tensor:
        """The weight that has these codes."""
        filters = self.layout.by_filter(codes)
        table = self.table.to(codes.device).expand(len(filters), -1)
        return self.layout.as_stored(table.gather(1, filters.flatten(1).long()).view(filters.shape))

    def hold(self, weight: Tensor) -> bool:
        """Whether each of the weights is exactly on a level."""
        fits = weight.ndim > 1 and len(self.table) in (1, len(self.layout.by_filter(weight)))
        return fits and torch.equal(self.values(self.codes(weight)), weight)
