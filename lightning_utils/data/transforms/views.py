"""The fixed crops that images are evaluated on."""

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.functional import center_crop, five_crop

CROP_COUNTS = (1, 2, 5, 10)
_MOST_PADDING = 4


def evaluation_crops(images: Tensor, count: int, size: tuple[int, int] | None) -> Tensor:
    """`(N, count, C, H, W)`: the centre crop of `size` and its mirror, or the crops of `FiveCrop` or `TenCrop`.

    Without a `size` the crops are as large as the images, which are padded with zeros as for training.
    """
    if size is None:
        size, padding = (images.shape[2], images.shape[3]), min(max(min(images.shape[2:]) // 8, 1), _MOST_PADDING)
        images = functional.pad(images, [padding] * 4) if count > 2 else images
    if count == 2:
        return torch.stack([centre := center_crop(images, list(size)), centre.flip(3)], 1)
    mirrored = five_crop(images.flip(3), list(size)) if count == 10 else ()
    return torch.stack([*five_crop(images, list(size)), *mirrored], 1)
