"""Transforms that mix each image, and its label, with the one before it in the batch."""

import numpy as np
import torch
from torch import Generator, Tensor

from lightning_utils._common.devices import to_device
from lightning_utils.data.pixels import to_float
from lightning_utils.data.transforms.base import BatchTransform, integers_below
from lightning_utils.data.transforms.kernels.crops import box_masks, paste
from lightning_utils.data.transforms.kernels.groups import for_each_image

_IMAGES_AT_A_TIME = 8  # images in one matrix product


def soft_labels(labels: Tensor, num_classes: int) -> Tensor:
    """`labels` as a probability for each class."""
    if labels.is_floating_point():
        return labels
    return (labels[:, None] == torch.arange(num_classes, device=labels.device)).float()


class Mixing(BatchTransform):
    """Each image keeps a share that is drawn from Beta(`alpha`, `alpha`), and so does its label."""

    takes_uint8 = True

    def __init__(self, alpha: float, num_classes: int) -> None:
        super().__init__()
        self.alpha, self.num_classes = alpha, num_classes

    def forward(self, images: Tensor, labels: Tensor, generator: Generator) -> tuple[Tensor, Tensor]:
        # torch's Beta takes no generator.
        shares = np.random.default_rng(integers_below(generator, 1, 2**53)).beta(self.alpha, self.alpha, len(images))
        images, shares = self._mix(images, shares, generator)
        labels = soft_labels(labels, self.num_classes)
        kept = to_device(shares[:, None].astype(np.float32), labels.device)
        return images, labels.roll(1, 0).lerp_(labels, kept)

    def _mix(self, images: Tensor, shares: np.ndarray, generator: Generator) -> tuple[Tensor, np.ndarray]:
        """The mixed images, and the share that each has really kept."""
        raise NotImplementedError


class MixUp(Mixing):
    """`MixUp` (Zhang et al., 2018): a weighted mean of the two images."""

    def _mix(self, images: Tensor, shares: np.ndarray, generator: Generator) -> tuple[Tensor, np.ndarray]:
        if images.is_cpu and images.dtype == torch.uint8:
            return torch.from_numpy(_mixed_bytes(images.numpy(), shares)), shares
        images = to_float(images)  # `lerp` never leaves the range of its two ends, which attacks insist on
        return images.roll(1, 0).lerp_(images, for_each_image(shares, images)), shares


def _mixed_bytes(images: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Mix and scale in one pass: a few images at a time, as the product with a matrix of two diagonals."""
    count, rows, places = len(images), images.reshape(len(images), -1), np.arange(len(images))
    weights = np.zeros((count, _IMAGES_AT_A_TIME + 1), np.float32)
    scale = (1 - 2**-22) / 255  # so that rounding cannot take white above 1
    weights[places, places % _IMAGES_AT_A_TIME] = (1 - shares) * scale  # of the image before
    weights[places, places % _IMAGES_AT_A_TIME + 1] = shares * scale  # of the image itself
    mixed, values = np.empty(rows.shape, np.float32), np.zeros((_IMAGES_AT_A_TIME + 1, rows.shape[1]), np.float32)
    for start in range(0, count, _IMAGES_AT_A_TIME):
        part = slice(start, start + _IMAGES_AT_A_TIME)
        values[0], values[1 : len(rows[part]) + 1] = rows[start - 1], rows[part]
        np.matmul(weights[part], values, out=mixed[part])
    return mixed.reshape(images.shape)


class CutMix(Mixing):
    """`CutMix` (Yun et al., 2019): a box of the other image, around any pixel and cut off at the edge."""

    def _mix(self, images: Tensor, shares: np.ndarray, generator: Generator) -> tuple[Tensor, np.ndarray]:
        sides = np.array(images.shape[2:])[:, None]
        middle = integers_below(generator, (2, len(images)), sides)
        reach = (np.sqrt(1 - shares) / 2 * sides).astype(np.int64)
        start, end = np.maximum(middle - reach, 0), np.minimum(middle + reach, sides)
        mixed = paste(images, box_masks(images, *start, *end), images.roll(1, 0))
        return mixed, 1 - (end - start).prod(0) / sides.prod()
