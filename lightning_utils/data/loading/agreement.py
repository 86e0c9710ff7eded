"""Refuse to train a network on one kind of images and score it on another."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lightning_utils._common.errors import UsageError
from lightning_utils.data.loading.dataset import ImageSplit, sample_batch
from lightning_utils.data.pixels import NOISY_UNIT_RANGE, white
from lightning_utils.data.transforms.pipeline import Pipeline

_DRAWS = 15  # of each probe


@dataclass(frozen=True)
class _Probe:
    shape: tuple[int, ...]
    levels: Tensor  # what black and white become in each channel, before the normalization that we know of
    bounds: Tensor  # the lowest and the highest value, or NaN for one that depends on the draw
    is_squeezed: bool  # by a second division by 255, or by a transform that clips after a Normalize

    @property
    def is_in_unit_range(self) -> bool:
        return not self.is_squeezed and bool(self.levels.clamp(*NOISY_UNIT_RANGE).equal(self.levels))

    @property
    def range(self) -> str:
        return f"range from {self.levels[0].min():.3g} to {self.levels[1].max():.3g}"


def check_range(name: str, split: ImageSplit) -> None:
    """Refuse a transform that leaves [0, 1] where our own normalization comes after it."""
    if split.normalizes and _has_users_code(split) and not (probe := _probed(split)).is_in_unit_range:
        raise UsageError(
            f"The transforms make the {name} images {probe.range}, so they would be normalized twice. Leave them "
            "in [0, 1], or drop `normalize=True` or the Normalize in `augment`."
        )


def check_agreement(train: ImageSplit, name: str, other: ImageSplit, dims: tuple[int, ...]) -> None:
    """Refuse a split whose transforms give another range than training's, or another size unasked."""
    if train.statistics and other.statistics:
        ours, theirs = (np.broadcast_arrays(*each.statistics or ()) for each in (train, other))
        if not np.allclose(ours, theirs, rtol=0.01, atol=0.01):
            raise UsageError(
                f"The train images are normalized by {np.round(ours, 4).tolist()}, but the {name} images by "
                f"{np.round(theirs, 4).tolist()}. Give them the same mean and std."
            )
    if not (_has_users_code(train) or _has_users_code(other)):
        return
    one, two = _probed(train), _probed(other)
    is_meant = other.transform is not None and (train.transform is not None or two.shape[1:] != dims[1:])
    if one.shape[0] != two.shape[0] or (one.shape != two.shape and not is_meant):
        raise UsageError(
            f"The transforms give the train images the size {one.shape}, but the {name} images {two.shape}. Do the "
            "same to those in `val_transforms` and `test_transforms`, or use an option such as `image_size` for all."
        )
    are_alike = (one.levels - two.levels).abs().max() <= (one.levels[1] - one.levels[0]).abs().max() / 4
    is_shifted = other.transform is None and ((one.bounds - two.bounds).abs() > 0.1).any()
    if is_shifted or not (are_alike or (one.is_in_unit_range and two.is_in_unit_range)):
        raise UsageError(
            f"The transforms make the train images {one.range}, but the {name} images {two.range}, so that scores "
            "would mean nothing. Scale all splits alike: a Normalize in `augment` does that."
        )


def _has_users_code(split: ImageSplit) -> bool:
    return split.transform is not None or isinstance(split.augmentation, Pipeline)


def _probed(split: ImageSplit) -> _Probe:
    """Serve a black and a white image, which show what the transforms do whatever the data is.

    The median leaves out noise, padding and erased boxes. Stripes are for transforms that stretch an image's range.
    """
    kept = split.store.images
    is_white = torch.arange(2, device="cpu").view(2, 1, 1, 1) != (
        torch.arange(kept.shape[2], device="cpu")[:, None] % 8 == 2
    )
    store = replace(split.store, pixels=(is_white.to(kept.dtype) * white(kept)).expand(2, *kept.shape[1:]).contiguous())
    levels, labels = [], torch.zeros(_DRAWS, dtype=torch.long, device="cpu")
    bounds, is_clipped = [], False
    for row in range(2):
        images = sample_batch(replace(split, store=store, rows=np.full(_DRAWS, row), labels=labels, crops=1), _DRAWS)[0]
        if split.statistics is not None:
            mean, std = (images.new_tensor(values).view(-1, 1, 1) for values in split.statistics)
            is_clipped |= bool(row == 0 and images.min() >= 0 and (mean / std).max() > 0.1)
            images = images * std + mean
        extremes = (images.amax((1, 2, 3)) if row else images.amin((1, 2, 3))).aminmax()
        bounds.append(extremes.min if extremes.max - extremes.min < 0.01 else extremes.min * torch.nan)
        levels.append(images.transpose(0, 1).flatten(1).nan_to_num().median(1).values)
    return _Probe(
        tuple(images.shape[1:]),
        torch.stack(levels),
        torch.stack(bounds),
        is_clipped or bool(0 < images.abs().max() < 2 / 255),
    )
