"""Resample images: affine maps, and crops that are resized."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lightning_utils._devices import to_device
from lightning_utils.data.pixels import truncated_like
from lightning_utils.data.transforms.kernels.crops import colour_like
from lightning_utils.data.transforms.kernels.groups import parts

# Beyond this side, a CPU resizes faster image by image, in `uint8` and within its cache.
_LARGEST_AS_A_BATCH = 96


def inverse_maps(
    degrees: np.ndarray | float = 0.0,
    *,
    translation: Sequence[np.ndarray | float] = (0.0, 0.0),
    scale: np.ndarray | float = 1.0,
    shear: Sequence[np.ndarray | float] = (0.0, 0.0),
    centre: Sequence[np.ndarray | float] = (0.0, 0.0),
) -> np.ndarray:
    """Matrices of shape `(N, 2, 3)`, from the x and y of a pixel to those of its source, counted from the middle.

    The image is sheared along x and then along y, scaled and turned clockwise about `centre`, and then moved.
    """
    turn, shear_x, shear_y = np.radians(degrees), np.tan(np.radians(shear[0])), np.tan(np.radians(shear[1]))
    cos, sin = np.cos(turn) / scale, np.sin(turn) / scale
    yx, yy = shear_y * cos - sin, shear_y * sin + cos
    xx, xy = shear_x * yx + cos, shear_x * yy + sin
    x, y = centre[0] + translation[0], centre[1] + translation[1]
    entries = np.broadcast_arrays(xx, xy, centre[0] - xx * x - xy * y, yx, yy, centre[1] - yx * x - yy * y)
    return np.stack(entries, -1).reshape(-1, 2, 3)


def warp(images: Tensor, maps: np.ndarray, mode: str = "nearest", fill: Sequence[float] | None = None) -> Tensor:
    """Look each pixel up where its image's entry of `inverse_maps` says. What lies outside is `fill`, or black."""
    count, _, height, width = images.shape
    entries = to_device(maps.astype(np.float32).reshape(count, 6).T.copy(), images.device)[..., None, None]
    y = torch.arange(height, dtype=torch.float32, device=images.device)[:, None] - (height - 1) / 2
    x = torch.arange(width, dtype=torch.float32, device=images.device) - (width - 1) / 2
    column = (entries[0] * x + (entries[2] + (width - 1) / 2)) + entries[1] * y
    row = (entries[3] * x + (entries[5] + (height - 1) / 2)) + entries[4] * y
    colour = colour_like(images, fill or (0.0,))
    if mode == "nearest":
        # Whatever falls outside is clamped onto a border of that colour.
        source = column.round_().clamp_(-1, width).add_(row.round_().clamp_(-1, height), alpha=width + 2)
        return _looked_up(images, colour, source.add_(width + 3).long().view(count, 1, -1))
    grid = torch.stack([(2 * column + 1) / width - 1, (2 * row + 1) / height - 1], 3)
    warped = functional.grid_sample(images.float(), grid, mode, align_corners=False)
    if fill is not None:  # torchvision fades the edge into the colour by how much of each pixel lies inside
        inside = (column + 1).minimum(width - column).clamp_(0, 1) * (row + 1).minimum(height - row).clamp_(0, 1)
        warped = (warped - colour) * inside[:, None] + colour
    return rounded_like(images, warped)


def _looked_up(images: Tensor, colour: Tensor, index: Tensor) -> Tensor:
    """The pixels at the flat `index` of each image, once it has a border of `colour`."""
    count, channels, height, width = images.shape
    bordered = colour.expand(count, channels, height + 2, width + 2).contiguous()
    bordered[:, :, 1:-1, 1:-1] = images
    return bordered.flatten(2).gather(2, index.expand(-1, channels, -1)).view(images.shape)


def rounded_like(images: Tensor, values: Tensor) -> Tensor:
    """Float `values` on the scale of `images`, in their dtype. `values` is used up."""
    return truncated_like(images, values.round_().clamp_(0, 255)) if images.dtype == torch.uint8 else values


def resized_crop(
    images: Tensor,
    boxes: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
    size: Sequence[int],
    mode: str,
    antialias: bool,
) -> Tensor:
    """Resize a box of each image to `size`. `boxes` has the tops, the lefts, the heights and the widths."""
    if images.is_cpu and max(*images.shape[2:], *size) > _LARGEST_AS_A_BATCH:
        windows = (
            images[i : i + 1, :, y : y + h, x : x + w] for i, (y, x, h, w) in enumerate(zip(*boxes, strict=True))
        )
        return torch.cat([resize(window, size, mode, antialias) for window in windows])
    return torch.cat(
        [_resized(images[part], [x[part] for x in boxes], size, mode, antialias) for part in parts(images)]
    )


def _resized(images: Tensor, boxes: Sequence[np.ndarray], size: Sequence[int], mode: str, antialias: bool) -> Tensor:
    top, left, height, width = boxes
    columns = images.flatten(1, 2).mT.to(torch.float32, memory_format=torch.contiguous_format)[:, None]
    narrowed = _resize_rows(columns, left, width, size[1], mode, antialias)[:, 0].mT.unflatten(1, images.shape[1:3])
    if images.dtype == torch.uint8 and mode == "bicubic":
        narrowed.clamp_(0, 255)  # as Pillow and torchvision do between the two axes
    return rounded_like(images, _resize_rows(narrowed, top, height, size[0], mode, antialias))


def _resize_rows(
    images: Tensor, start: np.ndarray, extent: np.ndarray, size: int, mode: str, antialias: bool
) -> Tensor:
    """Make `size` rows out of each image's `extent` rows from `start`. Each is a weighted sum of a few."""
    count, channels, height, width = images.shape
    rows, weights = (table[extent - 1][:, None] for table in _taps(height, size, mode, antialias))
    firsts = np.arange(count * channels).reshape(count, channels) * height + start[:, None]
    rows, weights = (
        to_device(each.reshape(count * channels * size, -1), images.device)
        for each in (firsts[..., None] + rows, weights.repeat(channels, 1))
    )
    every_row = images.contiguous().view(-1, width)
    if images.is_cpu:  # the same in one pass
        sums = functional.embedding_bag(rows, every_row, mode="sum", per_sample_weights=weights)
    else:
        sums = (every_row[rows] * weights[..., None]).sum(1)
    return sums.view(count, channels, size, width)


def resize(images: Tensor, size: Sequence[int], mode: str, antialias: bool) -> Tensor:
    """Resize all images alike. `mode` is one of `torch.nn.functional.interpolate`'s."""
    antialias = antialias and not mode.startswith("nearest")
    if images.is_cpu:
        return functional.interpolate(images, tuple(size), mode=mode, antialias=antialias).contiguous()
    return rounded_like(images, functional.interpolate(images.float(), tuple(size), mode=mode, antialias=antialias))


@lru_cache(maxsize=8)
def _taps(length: int, size: int, mode: str, antialias: bool) -> tuple[np.ndarray, np.ndarray]:
    """At `[extent - 1]`: the rows that each of `size` new ones is made of, and their weights, as torch resizes."""
    weights = np.zeros((length, size, length), np.float32)
    for extent in range(1, length + 1):
        impulses = torch.eye(extent, dtype=torch.float32, device="cpu")[None, None]
        weights[extent - 1, :, :extent] = resize(impulses, (size, extent), mode, antialias)[0, 0].numpy()
    rows = np.argsort(weights == 0, 2, kind="stable")[..., : np.count_nonzero(weights, 2).max()]
    weights = np.take_along_axis(weights, rows, 2)
    return np.where(weights, rows, 0).reshape(length, -1), weights.reshape(length, -1)
