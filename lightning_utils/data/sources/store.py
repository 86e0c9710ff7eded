"""All the decoded images of a dataset, with their labels."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass(eq=False)
class Index:
    """What each image is. The training images come first, then the dataset's own validation and test images."""

    labels: np.ndarray
    num_train: int
    num_val: int
    class_names: list[str]
    class_ids: list[str] = field(default_factory=list)  # other names by which `classes` may choose
    objects: np.ndarray | None = None  # images with the same number show the same object
    files: list[str] | None = None  # the name of each image's file, below `root`
    root: str = ""

    def own_rows(self) -> dict[str, np.ndarray]:
        """The rows of the splits that the dataset comes with."""
        parts = np.split(np.arange(len(self.labels)), [self.num_train, self.num_train + self.num_val])
        return dict(zip(("train", "val", "test"), parts, strict=True))

    def paths(self, rows: np.ndarray) -> list[str] | None:
        """The file of each of `rows`. That of an archive's member goes through the archive as through a folder."""
        return self.files and [os.path.normpath(os.path.join(self.root, self.files[row])) for row in rows]


@dataclass(frozen=True)
class PixelFile:
    """A file that begins with `uint8` images."""

    path: Path
    shape: tuple[int, ...]


class Store:
    """An index and its pixels, NCHW, as `uint8` or as `float32` in [0, 1]."""

    def __init__(self, index: Index, pixels: Tensor | PixelFile) -> None:
        self.index = index
        self._source = pixels
        _ = self.images  # mapped now, so that a later rebuild of the file cannot change it under us

    @cached_property
    def images(self) -> Tensor:
        if isinstance(self._source, Tensor):
            return self._source
        # Copy-on-write: processes share the pages, and nothing can change the file.
        return torch.from_numpy(np.memmap(self._source.path, np.uint8, "c", shape=self._source.shape))

    def __getstate__(self) -> dict[str, Any]:
        # Another process maps the file for itself, and is not sent the pixels.
        return {name: value for name, value in vars(self).items() if name != "images"}
