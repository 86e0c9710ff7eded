"""All the decoded images of a dataset, with their labels."""

import hashlib
import os
import warnings
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_utils.data.pixels import to_bytes, to_float
from lightning_utils.data.sources.claims import claim
from lightning_utils.data.sources.remarks import Remarks


@dataclass(eq=False)
class Index:
    """What each image is. The training images come first, then the dataset's own validation and test images."""

    labels: np.ndarray
    num_train: int
    num_val: int
    class_names: list[str]
    are_named: bool = True  # or else the names are only the labels as text
    class_ids: list[str] = field(default_factory=list)  # other names by which `classes` may choose
    objects: np.ndarray | None = None  # images with the same number show the same object
    files: list[str] | None = None  # the name of each image's file, below `root`
    root: str = ""

    def __post_init__(self) -> None:  # the cache holds lists
        self.labels = np.asarray(self.labels, np.int64)
        self.objects = None if self.objects is None else np.asarray(self.objects)

    def own_rows(self) -> dict[str, np.ndarray]:
        """The rows of the splits that the dataset comes with."""
        parts = np.split(np.arange(len(self.labels)), [self.num_train, self.num_train + self.num_val])
        return dict(zip(("train", "val", "test"), parts, strict=True))

    def paths(self, rows: np.ndarray) -> list[str] | None:
        """The file of each of `rows`. That of an archive's member goes through the archive as through a folder."""
        return self.files and [os.path.normpath(os.path.join(self.root, self.files[row])) for row in rows]


class PixelFile:
    """A `.npy` file of the cache, which is claimed and mapped. Another process is sent its path, and does the same."""

    def __init__(self, path: Path) -> None:
        weakref.finalize(self, claim(path))
        self.path, self.images = path, as_tensor(np.load(path, mmap_mode="r"))

    def __reduce__(self) -> tuple:
        return PixelFile, (self.path,)


@dataclass(eq=False)
class Store:
    """An index and its pixels.

    Attributes:
        pixels: NCHW, as `uint8` or as `float32` in [0, 1]. They are only read.
        fingerprints: For each image, that of its pixels and that of its source, which no option changes.
        notices: What the user should know.
    """

    index: Index
    pixels: Tensor | PixelFile
    fingerprints: np.ndarray
    remarks: Remarks = field(default_factory=Remarks)
    notices: list[str] = field(default_factory=list)

    @property
    def images(self) -> Tensor:
        return self.pixels if isinstance(self.pixels, Tensor) else self.pixels.images


def as_tensor(array: np.ndarray) -> Tensor:
    """An array that is only going to be read, without a copy where torch can share it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array if min(array.strides, default=0) >= 0 else array.copy())


def fingerprint(content: Any) -> int:
    """64 bits that tell these bytes, or those of an open file, from any others. Checkpoints hold such numbers."""
    digest = hashlib.file_digest(content, "sha256") if hasattr(content, "read") else hashlib.sha256(content)
    return int.from_bytes(digest.digest()[:8], "little")


def fingerprints_of(images: Tensor) -> np.ndarray:
    """That of each image. Floats that are multiples of 1/255 have the fingerprint of those bytes."""
    found = []
    for block in images.split(max(1, 2**20 // images[0].numel())):
        levels = to_bytes(block := block.contiguous())
        are_levels = [True] * len(block)
        if levels is not block:
            are_levels = ((to_float(levels) - block).abs() < 1e-6).flatten(1).all(1).tolist()
        for as_bytes, as_given, is_exact in zip(levels.numpy(), block.numpy(), are_levels, strict=True):
            found.append(fingerprint(as_bytes if is_exact else as_given))
    return np.array(found, np.uint64)
