"""Cut windows out of images, and mirror them."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from lightning_utils._common.devices import to_device
from lightning_utils._common.errors import UsageError
from lightning_utils.data.pixels import white

OUTSIDE = -1  # stands for a row or a column of constant padding


def colour_like(images: Tensor, colour: Sequence[float]) -> Tensor:
    """A colour with one value in [0, 1], or one for each channel, as pixels of shape `(channels, 1, 1)`."""
    if len(colour) not in (1, images.shape[1]):
        raise UsageError(f"A fill colour has {len(colour)} values, but the images have {images.shape[1]} channels.")
    values = np.array(colour, np.float32) * white(images)
    values = values.round().astype(np.uint8) if images.dtype == torch.uint8 else values
    return to_device(values, images.device).view(-1, 1, 1)


@lru_cache(maxsize=64)
def padded_axis(length: int, before: int, after: int, mode: str) -> np.ndarray:
    """For each place on a padded axis, the place in the image that it shows. `mode` is one of `numpy.pad`'s."""
    options = {"constant_values": OUTSIDE} if mode == "constant" else {}
    return np.pad(np.arange(length, dtype=np.int64), (before, after), mode, **options)  # type: ignore[call-overload]


def crop(
    images: Tensor,
    axes: tuple[np.ndarray, np.ndarray],
    top: np.ndarray,
    left: np.ndarray,
    size: Sequence[int],
    fill: Sequence[float] = (0.0,),
) -> Tensor:
    """Cut a window of `size` out of each image, at its `top` and `left` on the two padded `axes`."""
    rows, colour = axes[0][top[:, None] + np.arange(size[0])], colour_like(images, fill)
    if images.is_cpu:
        return torch.from_numpy(
            _crop_by_rows(images.contiguous().numpy(), rows, axes[1], left, size[1], colour.numpy())
        )
    columns = axes[1][left[:, None] + np.arange(size[1])]
    y, x = to_device(rows, images.device)[:, None, :, None], to_device(columns, images.device)[:, None, None, :]
    source = (y.clamp(min=0) * images.shape[3] + x.clamp(min=0)).flatten(2).expand(-1, images.shape[1], -1)
    windows = images.flatten(2).gather(2, source).view(*images.shape[:2], *size)
    return torch.where((y == OUTSIDE) | (x == OUTSIDE), colour, windows)


def _crop_by_rows(
    images: np.ndarray, rows: np.ndarray, axis: np.ndarray, left: np.ndarray, width: int, colour: np.ndarray
) -> np.ndarray:
    """Pad the images sideways, and then copy each row of each window as a single item."""
    count, channels, height, image_width = images.shape
    padded = images
    if len(axis) > image_width or (rows == OUTSIDE).any():
        padded = np.empty((count, channels, height + 1, len(axis)), images.dtype)
        start = axis.tobytes().index(np.arange(image_width, dtype=axis.dtype).tobytes()) // axis.itemsize
        _as_items(padded[:, :, :height, start : start + image_width])[:] = _as_items(images)
        padded[:, :, height] = colour[..., 0]  # the row that stands for all that are outside
        for column in (*range(start), *range(start + image_width, len(axis))):
            padded[..., column] = colour[..., 0] if axis[column] == OUTSIDE else padded[..., start + axis[column]]
    planes = np.arange(count * channels, dtype=np.int64).reshape(count, channels, 1) * padded[0, 0].size
    starts = planes + (rows % padded.shape[2] * len(axis) + left[:, None])[:, None]
    step = padded.itemsize
    every_row = np.ndarray(padded.size - width + 1, f"V{width * step}", padded, strides=(step,))
    return every_row[starts].view(images.dtype).reshape(count, channels, -1, width)


def _as_items(images: np.ndarray) -> np.ndarray:
    """A view in which each row of pixels is one item, which NumPy copies in one go."""
    return images.view(f"V{images.shape[-1] * images.itemsize}")


def mirror_(images: Tensor, chosen: np.ndarray, dim: int = 3) -> Tensor:
    """Reverse the columns, or with `dim=2` the rows, of the images for which `chosen` is true. It works in place."""
    if not images.is_cpu:
        return images.copy_(torch.where(to_device(chosen, images.device).view(-1, 1, 1, 1), images.flip(dim), images))
    array, members = images.numpy(), np.flatnonzero(chosen)
    if dim == 2 or images.dtype != torch.uint8 or images.shape[3] % 8 or not images.is_contiguous():
        array[members] = torch.from_numpy(array[members]).flip(dim)
        return images
    # Eight pixels at a time: reading a word in the other byte order mirrors it.
    words = array.view(np.uint64)
    swapped = words[members].view(words.dtype.newbyteorder())
    reversed_rows = np.empty(swapped.shape, np.uint64)
    for column in range(words.shape[3]):
        reversed_rows[..., column] = swapped[..., -1 - column]
    words[members] = reversed_rows
    return images


def shift(images: Tensor, rows: np.ndarray, padding: int, top: np.ndarray, left: np.ndarray) -> Tensor:
    """The commonest crop, taken straight from `images[rows]`: of the images' own size, with equal padding of zeros.

    In flat memory that is one shifted copy, after which a mask zeroes what came in from the neighbours.
    """
    total, channels, height, width = images.shape
    if not images.is_cpu:
        axes = padded_axis(height, padding, padding, "constant"), padded_axis(width, padding, padding, "constant")
        return crop(images.index_select(0, to_device(rows, images.device)), axes, top, left, (height, width))
    size, offsets = channels * height * width, top * width + left - padding * (width + 1)
    array, starts = images.contiguous().numpy(), rows.astype(np.int64) * size + offsets
    # The first and the last image may be shifted off the end of the memory. Those are cut from a padded copy.
    inside = starts.clip(0, (total - 1) * size)
    every_image = np.ndarray(((total - 1) * size + 1, size), array.dtype, array, strides=(array.itemsize,) * 2)
    batch = every_image[inside]
    for position in np.flatnonzero(inside != starts):
        padded = np.zeros(size + 2 * (margin := abs(offsets[position])), array.dtype)
        padded[margin : margin + size] = array[rows[position]].reshape(-1)
        batch[position] = padded[margin + offsets[position] :][:size]
    batch = batch.reshape(-1, channels, height, width)
    batch *= _masks(height, width, padding, array.dtype)[top * (2 * padding + 1) + left]
    return torch.from_numpy(batch)


@lru_cache(maxsize=8)
def _masks(height: int, width: int, padding: int, dtype: np.dtype) -> np.ndarray:
    """For each offset, 1 where the crop shows the image and 0 where it shows padding."""
    padded = np.pad(np.ones((height, width), dtype), padding)
    return np.lib.stride_tricks.sliding_window_view(padded, (height, width)).reshape(-1, 1, height, width)


def box_masks(images: Tensor, top: np.ndarray, left: np.ndarray, bottom: np.ndarray, right: np.ndarray) -> Tensor:
    """For each image a mask of shape `(1, H, W)`, which is true from `top` and `left` up to `bottom` and `right`."""
    y, x = np.arange(images.shape[2]), np.arange(images.shape[3])
    rows, columns = (top[:, None] <= y) & (y < bottom[:, None]), (left[:, None] <= x) & (x < right[:, None])
    if images.is_cpu:
        return torch.from_numpy(rows[:, None, :, None] & columns[:, None, None, :])
    return to_device(rows, images.device)[:, None, :, None] & to_device(columns, images.device)[:, None, None, :]


def paste(images: Tensor, masks: Tensor, values: Tensor) -> Tensor:
    """New images, which have `values` where `masks` are true."""
    if images.is_cpu and images.dtype == torch.uint8:  # arithmetic modulo 256 is vectorized, and `where` is not
        return (values - images).mul_(masks.view(torch.uint8)).add_(images)
    return torch.where(masks, values, images)
