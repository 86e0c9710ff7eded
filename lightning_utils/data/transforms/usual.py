"""Crop, flip and rotate a whole batch, with a draw of its own for each image."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from lightning_utils._devices import to_device

DRAWS = 4  # uniform numbers for each image: vertical offset, horizontal offset, flip, angle


@dataclass(frozen=True)
class Augmentation:
    """torchvision's `RandomCrop(padding=padding)`, `RandomHorizontalFlip()` and `RandomRotation(degrees)`."""

    padding: int = 0
    flip: bool = False
    degrees: float = 0.0

    def __bool__(self) -> bool:
        return bool(self.padding or self.flip or self.degrees)

    def gather(self, images: Tensor, rows: np.ndarray, draws: np.ndarray) -> Tensor:
        """Return `images[rows]`, augmented as `draws` (rows x DRAWS, uniform in [0, 1)) decide."""
        top, left = (draws[:, :2] * (2 * self.padding + 1)).astype(np.int64).T
        batch = crop_and_flip(images, rows, self.padding, top, left, (draws[:, 2] < 0.5) & self.flip)
        return rotate(batch, (2 * draws[:, 3] - 1) * self.degrees) if self.degrees else batch


def crop_and_flip(
    images: Tensor, rows: np.ndarray, padding: int, top: np.ndarray, left: np.ndarray, flip: np.ndarray
) -> Tensor:
    """Crop `images[rows]` at `top` and `left` of their zero-padded form, then mirror those in `flip`.

    In flat memory a crop is one shifted copy, after which a mask zeroes what came in from the neighbours.
    On the CPU that is far faster than copying rows of a few dozen bytes.
    """
    if not images.is_cpu:
        return _pixel_by_pixel(images, rows, padding, top, left, flip)
    total, channels, height, width = images.shape
    size = channels * height * width
    shift = top * width + left - padding * (width + 1)
    starts, offsets = rows.astype(np.int64) * size + shift, top * (2 * padding + 1) + left
    if starts.min() < 0 or starts.max() > (total - 1) * size:  # the first or last image, shifted off the end
        images = torch.nn.functional.pad(images.index_select(0, torch.from_numpy(rows)), [0] * 6 + [1, 1])
        starts = np.arange(1, len(rows) + 1, dtype=np.int64) * size + shift
    masks, mirrored = _masks(height, width, padding, images.dtype), flip.nonzero()[0]
    if images.dtype == torch.uint8 and width % 8 == 0:
        return torch.from_numpy(_in_words(images.numpy(), starts, masks.numpy()[offsets], mirrored))
    batch = images.view(-1).unfold(0, size, 1).index_select(0, torch.from_numpy(starts))
    batch = batch.view(-1, channels, height, width).mul_(masks.index_select(0, torch.from_numpy(offsets)))
    index = torch.from_numpy(mirrored)
    return batch.index_copy_(0, index, batch.index_select(0, index).flip(3))


def _pixel_by_pixel(
    images: Tensor, rows: np.ndarray, padding: int, top: np.ndarray, left: np.ndarray, flip: np.ndarray
) -> Tensor:
    """The same in plain form: pad the batch, and look each pixel up in it."""
    (_, channels, height, width), device = images.shape, images.device
    padded = torch.nn.functional.pad(images.index_select(0, to_device(rows, device)), [padding] * 4)
    row_starts = (top[:, None] + np.arange(height)) * (width + 2 * padding)
    columns = left[:, None] + np.where(flip[:, None], np.arange(width)[::-1], np.arange(width))
    source = to_device(row_starts, device)[:, :, None] + to_device(columns, device)[:, None, :]
    batch = padded.flatten(2).gather(2, source.view(len(rows), 1, -1).expand(-1, channels, -1))
    return batch.view(-1, channels, height, width)


def _in_words(images: np.ndarray, starts: np.ndarray, masks: np.ndarray, mirrored: np.ndarray) -> np.ndarray:
    """The same for bytes, eight pixels at a time. Reading a word in the other byte order mirrors it."""
    windows = np.ndarray((images.size - images[0].size + 1, images[0].size), np.uint8, images, strides=(1, 1))
    batch = windows[starts].reshape(-1, *images.shape[1:])
    batch *= masks
    words = batch.view(np.uint64)
    swapped = words[mirrored].view(words.dtype.newbyteorder())
    reversed_rows = np.empty(swapped.shape, np.uint64)
    for column in range(words.shape[3]):
        reversed_rows[..., column] = swapped[..., -1 - column]
    words[mirrored] = reversed_rows
    return batch


@lru_cache(maxsize=8)
def _masks(height: int, width: int, padding: int, dtype: torch.dtype) -> Tensor:
    """For each offset, 1 where the crop shows the image and 0 where it shows padding."""
    padded = torch.nn.functional.pad(torch.ones(height, width, dtype=dtype, device="cpu"), [padding] * 4)
    return padded.unfold(0, height, 1).unfold(1, width, 1).reshape(-1, 1, height, width).contiguous()


def rotate(batch: Tensor, degrees: np.ndarray) -> Tensor:
    """Turn each image counter-clockwise about its centre, by nearest neighbour with zero fill."""
    count, channels, height, width = batch.shape
    radians = np.radians(degrees)
    cos, sin = to_device(np.stack([np.cos(radians), np.sin(radians)]).astype(np.float32), batch.device)[..., None, None]
    y = torch.arange(height, dtype=torch.float32, device=batch.device)[:, None] - (height - 1) / 2
    x = torch.arange(width, dtype=torch.float32, device=batch.device) - (width - 1) / 2
    # Whatever falls outside is clamped onto a border of zeros.
    column = ((cos * x + (width - 1) / 2) - sin * y).round_().clamp_(-1, width)
    row = ((sin * x + (height - 1) / 2) + cos * y).round_().clamp_(-1, height)
    source = column.add_(row, alpha=width + 2).add_(width + 3).long().view(count, 1, -1)
    bordered = torch.nn.functional.pad(batch, [1, 1, 1, 1]).flatten(2)
    return bordered.gather(2, source.expand(-1, channels, -1)).view_as(batch)
