"""The fixed views that images are evaluated on."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.functional import center_crop, five_crop

from lightning_utils.data.transforms.kernels.warps import resize

CROP_COUNTS = (1, 2, 5, 10)
_MOST_PADDING = 4


@dataclass(frozen=True)
class Sizing:
    """From the size in which images are kept to that which a network gets. A description holds these fields."""

    crop: Sequence[int]  # around the centre, and filled up with zeros
    resize: Sequence[int] | None = None  # before that
    mode: str = "bilinear"


def views_of(images: Tensor, sizing: Sizing | None, count: int = 1) -> Tensor:
    """The central view of each image or, as `(N, count, C, H, W)`, several."""
    size = None if sizing is None else list(sizing.crop)
    if sizing is not None and sizing.resize is not None:
        images = resize(images, sizing.resize, sizing.mode, antialias=True)
    height, width = images.shape[2:]
    if size is not None and (count == 1 or size == [height, width] or size[0] > height or size[1] > width):
        images, size = center_crop(images, size).contiguous(), None
    return images if count == 1 else _crops(images, count, size)


def _crops(images: Tensor, count: int, size: Sequence[int] | None) -> Tensor:
    """The centre crop of `size` and its mirror, or the crops of `FiveCrop` or `TenCrop`.

    Without a `size` the crops are as large as the images, which are padded with zeros as for training.
    """
    if size is None:
        size, padding = (images.shape[2], images.shape[3]), min(max(min(images.shape[2:]) // 8, 1), _MOST_PADDING)
        images = functional.pad(images, [padding] * 4) if count > 2 else images
    if count == 2:
        return torch.stack([centre := center_crop(images, list(size)), centre.flip(3)], 1)
    mirrored = five_crop(images.flip(3), list(size)) if count == 10 else ()
    return torch.stack([*five_crop(images, list(size)), *mirrored], 1)
