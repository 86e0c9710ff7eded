"""For one size of image: which input pixels each output pixel reads. The kernels only follow these tables."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch.nn import functional

from lightning_utils.binary.inference.ops import Pair, Pool, Window

_PADDING = -1


@dataclass(frozen=True)
class Geometry:
    """The tables of a convolution and the pooling after it.

    Args:
        sources: For each output pixel, place in its pooling window and tap: the input pixel, or -1 for padding.
        borders: For each output pixel and place: its row of `patterns`.
        patterns: Each combination of padded taps that occurs.
    """

    sources: np.ndarray
    borders: np.ndarray
    patterns: np.ndarray


@lru_cache(256)
def geometry_of(size: Pair, window: Window, pool: Pool | None) -> Geometry:
    """The tables for an input of this height and width."""
    numbers = torch.arange(1, size[0] * size[1] + 1, dtype=torch.float64).view(1, *size)
    grid = functional.pad(numbers, window.padding, window.padding_mode)[0].numpy().astype(np.int32) + _PADDING
    patches = np.lib.stride_tricks.sliding_window_view(grid, window.span)
    patches = patches[:: window.stride[0], :: window.stride[1], :: window.dilation[0], :: window.dilation[1]]
    if pool is not None:
        # A window that overhangs the edge repeats the pixel there, which changes no maximum and no average of two.
        counts = pool.output_shape((0, 0, *patches.shape[:2]))[2:]
        rows, columns = (
            (np.arange(count)[:, None] * stride + np.arange(length) - padding).clip(0, end - 1)
            for count, stride, length, padding, end in zip(
                counts, pool.stride, pool.size, pool.padding, patches.shape, strict=False
            )
        )
        patches = patches[rows[:, None, :, None], columns[None, :, None, :]]
    sources = patches.copy().reshape(-1, window.size[0] * window.size[1])
    is_padded = np.packbits(sources == _PADDING, axis=1)
    _, first, borders = np.unique(is_padded.view(f"V{is_padded.shape[1]}").ravel(), True, True)
    return Geometry(sources, borders.astype(np.int32), sources[first] == _PADDING)
