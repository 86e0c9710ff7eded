"""Tell a weight's levels from its values alone, where nothing states them: a plain function's, or a stranger's."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_utils.scheme.layout import Layout
from lightning_utils.scheme.levels import SIGNS, TERNARY, Levels, bits_for

_MOST_LEVELS = 256


def find_levels(weight: Tensor, layout: Layout | None = None) -> Levels | None:
    """Up to 256 levels for each filter that hold `weight` exactly, or None. Without `layout`, each is tried."""
    if weight.ndim < 2 or not weight.is_floating_point() or not weight.numel():
        return None
    weight = weight.detach()
    layouts = [each for each in ([layout] if layout else _layouts(weight)) if _may_have_levels(weight, each)]
    for find in (_signs, _two_or_three_values, _multiples, _few_values):
        if found := [levels for each in layouts for levels in find(each.by_filter(weight).flatten(1).cpu(), each)]:
            return min(found, key=lambda x: x.bits * weight.numel() + 32 * x.table.numel() * (find is _few_values))
    return None


def _layouts(weight: Tensor) -> Iterator[Layout]:
    yield Layout()
    most_groups = len(weight) if weight.ndim > 2 else 1
    yield from (Layout(True, groups) for groups in range(1, most_groups + 1) if len(weight) % groups == 0)


def _may_have_levels(weight: Tensor, layout: Layout) -> bool:
    """The first filter rules out most real weights, at a fraction of the cost."""
    first = weight[: len(weight) // layout.groups, 0] if layout.transposed else weight[0]
    return len(first.cpu().unique()) <= _MOST_LEVELS


def _signs(rows: Tensor, layout: Layout) -> Iterator[Levels]:
    smallest, scale = rows.abs().aminmax(dim=1, keepdim=True)
    # A constant initial value is no trained sign pattern.
    if rows.shape[1] > 1 and torch.equal(smallest, scale) and rows.amin() < 0 < rows.amax():
        yield Levels.even(layout, SIGNS, scale)


def _two_or_three_values(rows: Tensor, layout: Layout) -> Iterator[Levels]:
    low, high = rows.aminmax(dim=1, keepdim=True)
    outer, scale = (rows == low) | (rows == high), torch.maximum(-low, high)
    if rows.shape[1] <= 2 or not (low < high).any():
        return
    if outer.all():
        yield Levels(layout, torch.cat([low, high], 1))
    elif ((rows.abs() == scale) | (rows == 0)).all():
        yield Levels.even(layout, TERNARY, scale)
    elif rows.shape[1] > 3 and (outer | (rows == (middle := torch.where(outer, low, rows).amax(1, True)))).all():
        yield Levels(layout, torch.cat([low, middle, high], 1))


def _multiples(rows: Tensor, layout: Layout) -> Iterator[Levels]:
    for grouped in (rows.reshape(1, -1), rows):  # one scale for the layer, or one for each filter
        if (found := as_multiples(grouped, grouped.new_zeros(len(grouped), 1))) is None:
            continue
        integers, scales = found[0].view_as(rows), found[1]
        lows, highs = integers.long().aminmax(dim=1, keepdim=True)
        stride = 2 if ((integers % 2 == 1) | (scales == 0)).all() else 1
        shared, own = range(lows.min(), highs.max() + 1, stride), range(0, (highs - lows).max() + 1, stride)
        levels = Levels.even(layout, shared, scales)
        if bits_for(len(own)) < levels.bits:
            levels = Levels.even(layout, own, scales.expand(len(rows), 1), -lows)
        # In a short filter or a coarse dtype, any numbers are multiples of something.
        evidence = int((grouped.count_nonzero(1) - 1).relu().sum()) * (
            -math.log2(torch.finfo(rows.dtype).eps) - levels.bits
        )
        if levels.count <= _MOST_LEVELS and evidence >= 64 and (lows < highs).any():
            yield levels


def _few_values(rows: Tensor, layout: Layout) -> Iterator[Levels]:
    for grouped in (rows.reshape(1, -1), rows):
        most = min(_MOST_LEVELS, int(grouped.count_nonzero()) // len(grouped) // 4)  # pruning leaves few values too
        if len(grouped[0, : 16 * _MOST_LEVELS].unique()) > most or not rows.isfinite().all():
            continue
        ordered = grouped.sort(1).values
        places = (ordered.diff(dim=1, prepend=ordered[:, :1]) != 0).cumsum(1)
        if 3 < (count := int(places.max()) + 1) <= most:
            yield Levels(layout, ordered[:, -1:].repeat(1, count).scatter_(1, places, ordered))


def as_multiples(rows: Tensor, error: Tensor) -> tuple[Tensor, Tensor] | None:
    """The smallest integers, below 256, and a scale for each row, whose products are within `error` of `rows`.

    A row's largest magnitude is some integer times its scale. Each value that does not fit rules out more of those.
    """
    wide, eps = rows.to(torch.promote_types(rows.dtype, torch.float32)), torch.finfo(rows.dtype).eps
    largest, integers, scales = wide.abs().amax(1, keepdim=True), torch.zeros_like(wide), torch.zeros_like(error)
    steps = largest / torch.arange(1, _MOST_LEVELS, device=rows.device)
    is_possible, left = torch.ones_like(steps, dtype=torch.bool), largest[:, 0].nonzero()[:, 0]

    def excess(values: Tensor, step: Tensor) -> Tensor:
        return ((values / step).round() * step - values).abs() - 4 * eps * values.abs() - error[left].minimum(step / 8)

    witnesses = wide[left, :4]
    while len(left):
        is_possible[left] &= torch.stack([excess(x[:, None], steps[left]) <= 0 for x in witnesses.unbind(1)]).all(0)
        if not is_possible[left].any(1).all():
            return None
        place, values = is_possible[left].byte().argmax(1), wide[left]
        is_possible[left, place], step = False, steps[left, place][:, None]
        worst, column = excess(values, step).max(1, keepdim=True)
        integers[left] = (values / step).round()
        scales[left], miss = _best_scales(integers[left].to(rows.dtype), step.to(rows.dtype), rows[left])
        fails = ((worst > 0) | (miss > 2 * error[left]))[:, 0]
        left, witnesses = left[fails], values.gather(1, column)[fails]
    return integers.to(rows.dtype), scales


def _best_scales(integers: Tensor, near: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Of the floats next to `near`, those whose products hit most values, and how far they miss any other."""
    below, above = near.nextafter(0 * near), near.nextafter(2 * near)
    tried = torch.cat([near, below, above, below.nextafter(0 * near), above.nextafter(2 * near)], 1)
    hits = torch.stack([(integers * scale[:, None] == rows).sum(1) for scale in tried.unbind(1)], 1)
    scales = tried.gather(1, hits.argmax(1, keepdim=True))
    return scales, (integers * scales - rows).abs().amax(1, keepdim=True)


def rounding_error(quantized: Tensor, latent: Tensor) -> Tensor:
    """For each filter, how far the usual `latent + (levels - latent).detach()` may miss the levels."""
    size = quantized.flatten(1).abs().amax(1, keepdim=True)
    error = 8 * torch.finfo(size.dtype).eps * (size + latent.flatten(1).abs().amax(1, keepdim=True))
    return error.minimum(size / 8)


def snap(quantized: Tensor, latent: Tensor) -> Tensor:
    """Put filters that miss their levels by a rounding error exactly on them. Any others come back as they are."""
    rows, error = quantized.flatten(1), rounding_error(quantized, latent)
    if ((rows.abs() == rows.abs().amax(1, keepdim=True)) | (rows == 0)).all():
        return quantized
    if rows.shape[1] > 3 and (((snapped := _on_three_levels(rows, error)) - rows).abs() <= 2 * error).all():
        return snapped.view(quantized.shape)
    for grouped, allowed in ((rows.reshape(1, -1), error.amax(0, keepdim=True)), (rows, error)):
        if found := as_multiples(grouped, allowed):
            return torch.mul(*found).view(quantized.shape)
    return quantized


def _on_three_levels(rows: Tensor, error: Tensor) -> Tensor:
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
    return torch.where(is_high, high, torch.where(is_low, low, middle))
