"""Resample images: affine maps, and crops that are resized."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lightning_utils._common.devices import to_device
from lightning_utils.data.pixels import truncated_like
from lightning_utils.data.transforms.kernels.crops import colour_like
from lightning_utils.data.transforms.kernels.groups import parts

# Matrix products grow with the cube of an image's side. Beyond this side, resizing image by image is faster.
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
        return _looked_up(images, colour, source.view(count, 1, -1))
    grid = torch.stack([(2 * column + 1) / width - 1, (2 * row + 1) / height - 1], 3)
    warped = functional.grid_sample(images.float(), grid, mode, align_corners=False)
    if fill is not None:  # torchvision fades the edge into the colour by how much of each pixel lies inside
        inside = (column + 1).minimum(width - column).clamp_(0, 1) * (row + 1).minimum(height - row).clamp_(0, 1)
        warped = (warped - colour) * inside[:, None] + colour
    return rounded_like(images, warped)


def _looked_up(images: Tensor, colour: Tensor, source: Tensor) -> Tensor:
    """Gather the pixels at `source`: flat indices into each image with a border of `colour`, from its first pixel."""
    count, channels, height, width = images.shape
    if source.is_cpu:  # NumPy adds and converts in one pass
        index = torch.from_numpy(
            np.add(source.numpy(), width + 3, out=np.empty(source.shape, np.int64), casting="unsafe")
        )
    else:
        index = source.add_(width + 3).long()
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
    if max(*images.shape[2:], *size) > _LARGEST_AS_A_BATCH:
        windows = (
            images[i : i + 1, :, y : y + h, x : x + w] for i, (y, x, h, w) in enumerate(zip(*boxes, strict=True))
        )
        return torch.cat([resize(window, size, mode, antialias) for window in windows])
    # Resizing is linear along each axis, so that it is two products with a matrix of weights for each image.
    (top, left, height, width), (count, channels, rows, columns) = boxes, images.shape
    across, down = _weights(columns, size[1], mode, antialias), _weights(rows, size[0], mode, antialias)
    is_clipped = images.dtype == torch.uint8 and mode == "bicubic"  # between the axes too, as in Pillow and torchvision
    if not images.is_cpu:
        narrowed = images.float() @ to_device(across[width - 1, left], images.device)[:, None]
        narrowed = narrowed.clamp_(0, 255) if is_clipped else narrowed
        return rounded_like(images, to_device(down[height - 1, top], images.device).mT[:, None] @ narrowed)
    # NumPy's products of small matrices are faster than torch's.
    resized = np.empty((count, channels, *size), images.numpy().dtype)
    for part in parts(images):
        lines = images.numpy()[part].astype(np.float32, copy=False).reshape(-1, channels * rows, columns)
        narrow = (lines @ across[width[part] - 1, left[part]]).reshape(-1, channels, rows, size[1])
        values = down[height[part] - 1, top[part]].swapaxes(1, 2)[:, None] @ (
            narrow.clip(0, 255) if is_clipped else narrow
        )
        if images.dtype == torch.uint8:
            np.rint(values.clip(0, 255) if is_clipped else values, out=values)
        resized[part] = values
    return torch.from_numpy(resized)


def resize(images: Tensor, size: Sequence[int], mode: str, antialias: bool) -> Tensor:
    """Resize all images alike. `mode` is one of `torch.nn.functional.interpolate`'s."""
    antialias = antialias and not mode.startswith("nearest")
    if images.is_cpu:
        return functional.interpolate(images, tuple(size), mode=mode, antialias=antialias).contiguous()
    return rounded_like(images, functional.interpolate(images.float(), tuple(size), mode=mode, antialias=antialias))


@lru_cache(maxsize=8)
def _weights(length: int, size: int, mode: str, antialias: bool) -> np.ndarray:
    """At `[extent - 1, start]`, the `length` x `size` matrix that resizes that stretch of an axis to `size`."""
    table = np.zeros((length, 2 * length, size), np.float32)
    for extent in range(1, length + 1):
        impulses = torch.eye(extent, dtype=torch.float32, device="cpu")[None, None]
        table[extent - 1, length : length + extent] = resize(impulses, (extent, size), mode, antialias)[0, 0].numpy()
    return np.lib.stride_tricks.sliding_window_view(table, length, 1)[:, ::-1].swapaxes(2, 3)
