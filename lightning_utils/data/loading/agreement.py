"""Notice when a network would be trained on one kind of images and scored on another."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from lightning_utils.data.loading.dataset import ImageSplit, sample_batch
from lightning_utils.data.pixels import NOISY_UNIT_RANGE

_SAMPLES = 32  # images of each split
_MOST_NOISE = 0.12  # the largest share of pixels that RandomErasing's noise puts outside NOISY_UNIT_RANGE
_LARGEST_RATIO = 8  # between the widths of two ranges that count as alike


def disagreements(splits: Mapping[str, ImageSplit], *, compare_shapes: bool) -> Iterator[str]:
    """How a few images of each split, as they are served, differ from those of the first."""
    (first, reference), *others = ((name, sample_batch(split, _SAMPLES)[0]) for name, split in splits.items())
    low, high = _range(splits[first], reference)
    if 0 < high - low < 2 / 255:
        yield f"The {first} images range only from {low:.3g} to {high:.3g}, and are black. Were they scaled twice?"
    for name, images in others:
        other_low, other_high = _range(splits[name], images)
        narrow, wide = sorted([high - low, other_high - other_low])
        if _is_unit(low, high) != _is_unit(other_low, other_high) or wide > _LARGEST_RATIO * narrow > 0:
            yield (
                f"The {first} images range from {low:.3g} to {high:.3g}, but the {name} images from {other_low:.3g} to "
                f"{other_high:.3g}, so that scores would mean nothing. Scale and normalize all splits alike."
            )
            return
        if compare_shapes and images.shape[-3:] != reference.shape[-3:]:
            yield (
                f"`augment` makes the {first} images {tuple(reference.shape[-3:])}, but the {name} images stay "
                f"{tuple(images.shape[-3:])}. If that is not meant, set `image_size`, or `{name}_transforms`."
            )
            return


def _range(split: ImageSplit, images: Tensor) -> tuple[float, float]:
    """The range of the images before any normalization that we know of, without the outliers that noise adds."""
    if split.statistics is not None:
        mean, std = (torch.as_tensor(values).view(-1, 1, 1) for values in split.statistics)
        images = images * std + mean
    is_scaled = images.max() > _LARGEST_RATIO  # beyond any noise, however few pixels are bright
    outside = ((images < NOISY_UNIT_RANGE[0]) | (images > NOISY_UNIT_RANGE[1])).float().mean()
    low, high = (images if is_scaled or outside > _MOST_NOISE else images.clamp(0, 1)).aminmax()
    return low.item(), high.item()


def _is_unit(low: float, high: float) -> bool:
    return NOISY_UNIT_RANGE[0] <= low and high <= NOISY_UNIT_RANGE[1]
