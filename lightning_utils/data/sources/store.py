"""All the decoded images of a dataset, with their labels."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass(eq=False)
class Index:
    """What each image is. The training images come first, then the dataset's own test images, if any."""

    labels: np.ndarray
    num_train: int
    class_names: list[str]
    dims: tuple[int, int, int]
    class_ids: list[str] = field(default_factory=list)  # other names by which `classes` may choose
    objects: np.ndarray | None = None  # images with the same number show the same object


class Store:
    """An index and its pixels, NCHW, as `uint8` or as `float32` in [0, 1]."""

    def __init__(self, index: Index, pixels: Tensor | Path) -> None:
        self.index = index
        self._source = pixels

    @cached_property
    def images(self) -> Tensor:
        if isinstance(self._source, Tensor):
            return self._source
        # Copy-on-write: processes share the pages, and nothing can change the file.
        shape = (len(self.index.labels), *self.index.dims)
        return torch.from_numpy(np.memmap(self._source, np.uint8, "c", shape=shape))

    def __getstate__(self) -> dict[str, Any]:
        # Another process maps the file for itself, and is not sent the pixels.
        return {name: value for name, value in vars(self).items() if name != "images"}


def to_float(pixels: Tensor) -> Tensor:
    """`pixels` as `float32` in [0, 1], bit for bit as torchvision's `ToTensor` gives them."""
    if pixels.dtype != torch.uint8:
        return pixels.to(torch.float32)
    if not pixels.is_cpu:
        # By a tensor, since CUDA turns a division by a number into a multiplication, which rounds otherwise.
        return pixels.to(torch.float32).div_(pixels.new_full((), 255))
    # NumPy converts and divides in one pass over the result, where torch takes two.
    return torch.from_numpy(np.divide(pixels.numpy(), np.float32(255)))


def measure(images: Tensor, rows: np.ndarray) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and standard deviation of each channel of `images[rows]`. A constant channel gets 1."""
    total = squares = torch.zeros(images.shape[1], dtype=torch.float64)
    for part in torch.from_numpy(rows).split(max(1, 2**20 // images[0].numel())):
        pixels = to_float(images[part]).double()
        total, squares = total + pixels.sum((0, 2, 3)), squares + pixels.square().sum((0, 2, 3))
    count = len(rows) * images[0, 0].numel()
    mean = total / count
    std = (squares / count - mean.square()).clamp(min=0).sqrt()
    return tuple(mean.tolist()), tuple(torch.where(std < 1e-6, 1.0, std).tolist())
