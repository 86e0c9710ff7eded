"""Tell from its values alone how many levels a weight has."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_utils.scheme.layout import Layout


@dataclass(frozen=True)
class Levels:
    """The two or three values of each filter of a weight, as columns of shape (filters, 1)."""

    layout: Layout
    low: Tensor
    high: Tensor
    middle: Tensor | None = None

    @property
    def bits(self) -> int:
        return 1 if self.middle is None else 2

    @property
    def is_symmetric(self) -> bool:
        """Whether each filter is one scale times -1 and 1, or times -1, 0 and 1."""
        return torch.equal(self.low, -self.high) and (self.middle is None or not self.middle.any())

    @property
    def is_signs(self) -> bool:
        """Whether each filter is one scale times -1 and 1, as XNOR and popcount need."""
        return self.middle is None and self.is_symmetric


def find_levels(weight: Tensor, layout: Layout | None = None) -> Levels | None:
    """The levels of a binary or ternary weight, or None for any other. Without `layout`, each is tried."""
    if not _has_filters(weight):
        return None
    weight = weight.detach()
    # The first filter rules out a real weight, at a fraction of the cost.
    layouts = [
        candidate
        for candidate in (_layouts(weight) if layout is None else [layout])
        if len(_first_filter(weight, candidate).cpu().unique()) <= 3
    ]
    for find in (_signs, _two_or_three_values):
        for candidate in layouts:
            if (levels := find(candidate.by_filter(weight).flatten(1), candidate)) is not None:
                return levels
    return None


def _has_filters(weight: Tensor) -> bool:
    return weight.ndim >= 2 and weight.is_floating_point() and weight.numel() > 0


def _layouts(weight: Tensor) -> Iterator[Layout]:
    yield Layout()
    most_groups = len(weight) if weight.ndim > 2 else 1
    yield from (Layout(True, groups) for groups in range(1, most_groups + 1) if len(weight) % groups == 0)


def _first_filter(weight: Tensor, layout: Layout) -> Tensor:
    return weight[: len(weight) // layout.groups, 0] if layout.transposed else weight[0]


def _signs(rows: Tensor, layout: Layout) -> Levels | None:
    smallest, scale = rows.abs().aminmax(dim=1, keepdim=True)
    # A constant initial value is no trained sign pattern.
    if rows.shape[1] > 1 and torch.equal(smallest, scale) and rows.amin() < 0 < rows.amax():
        return Levels(layout, -scale, scale)
    return None


def _two_or_three_values(rows: Tensor, layout: Layout) -> Levels | None:
    low, high = rows.aminmax(dim=1, keepdim=True)
    outer = (rows == low) | (rows == high)
    if outer.all():
        return Levels(layout, low, high) if rows.shape[1] > 2 and (low < high).any() else None
    scale = torch.maximum(-low, high)
    if rows.shape[1] > 2 and ((rows.abs() == scale) | (rows == 0)).all():
        return Levels(layout, -scale, scale, torch.zeros_like(scale))
    middle = torch.where(outer, low, rows).amax(1, keepdim=True)
    return Levels(layout, low, high, middle) if rows.shape[1] > 3 and (outer | (rows == middle)).all() else None


def count_magnitudes(filters: Tensor) -> float:
    """The mean number of different magnitudes in each of the first 64 filters. Rounding errors are no difference."""
    ordered = filters.detach()[:64].flatten(1).abs().float().sort(1).values
    rounding = 16 * torch.finfo(torch.float32).eps * ordered[:, -1:]
    return 1 + float((ordered.diff(dim=1) > rounding).sum()) / len(ordered)


def has_many_levels(weight: Tensor) -> bool:
    """Whether `weight` is quantized, by the look of it, but to more levels than three and up to eight bits."""
    if not _has_filters(weight) or find_levels(weight):
        return False
    by_filter = (layout.by_filter(weight) for layout in (Layout(), Layout(transposed=True)))
    return any(1 < count_magnitudes(filters) <= min(129, math.prod(filters.shape[1:]) / 2) for filters in by_filter)


def snap(quantized: Tensor, real: Tensor) -> Tensor:
    """Put binary or ternary filters exactly on their levels. Any others come back as they are.

    The usual `real + (levels - real).detach()` misses the levels by a rounding error, and would not pack.
    """
    rows = quantized.flatten(1)
    size = rows.abs().amax(1, keepdim=True)
    if ((rows.abs() == size) | (rows == 0)).all():
        return quantized
    error = 8 * torch.finfo(rows.dtype).eps * (size + real.flatten(1).abs().amax(1, keepdim=True))
    error = error.minimum(size / 8)
    ordered, count = rows.sort(1).values, rows.shape[1]
    is_high = rows >= ordered[:, -1:] - error
    is_low = (rows <= ordered[:, :1] + error) & ~is_high
    highs, lows = is_high.sum(1, keepdim=True), is_low.sum(1, keepdim=True)
    # Most values hit their level, so the median of those near it is the level.
    low, middle, high = (
        ordered.gather(1, place) for place in (lows // 2, (lows + count - highs) // 2, count - 1 - highs // 2)
    )
    mirrored = (low + high).abs() <= error
    high = torch.where(mirrored & (lows > highs), -low, high)
    low = torch.where(mirrored, -high, low)
    snapped = torch.where(is_high, high, torch.where(is_low, low, middle))
    return snapped.view(quantized.shape) if ((snapped - rows).abs() <= 2 * error).all() else quantized
