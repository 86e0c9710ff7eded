"""Data that is already in memory."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from lightning_utils.data.base import ImageDataModule
from lightning_utils.data.facts import Facts
from lightning_utils.data.sources.store import Index, Store, to_float
from lightning_utils.data.splits.draw import as_labels

_MOST_CLASSES = 10**6


class TransformedTensorDataset(Dataset):
    """Like `TensorDataset`, with an optional transform for each tensor.

    Args:
        tensors: Tensors of equal length.
        transforms: For each tensor, a callable to apply to its rows, or None.

    >>> TransformedTensorDataset(torch.tensor([1, 2]), torch.tensor([0, 1]), transforms=[torch.neg, None])[1]
    (tensor(-2), tensor(1))
    """

    def __init__(self, *tensors: Tensor, transforms: Sequence[Callable | None] | None = None) -> None:
        if len({len(tensor) for tensor in tensors}) != 1:
            raise ValueError(f"Pass one or more tensors of equal length, got lengths {[len(t) for t in tensors]}.")
        if transforms is not None and (callable(transforms) or len(transforms) != len(tensors)):
            raise ValueError(
                f"`transforms` must be a list with a callable or None for each of the {len(tensors)} tensors."
            )
        self.tensors = tensors
        self.transforms = tuple(transforms or [None] * len(tensors))

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        # A transform gets a copy, so that one that works in place cannot change the data.
        pairs = zip(self.tensors, self.transforms, strict=True)
        return tuple(rows[index] if apply is None else apply(rows[index].clone()) for rows, apply in pairs)


class _ClassNames:
    """A field that is set to all the names, and reads as the names of the classes in use."""

    def __get__(self, module: "TensorDataModule | None", owner: type) -> Any:
        return None if module is None else [module._store.index.class_names[label] for label in module._classes]

    def __set__(self, module: "TensorDataModule", names: Sequence[str] | None) -> None:
        module._given_names = None if names is None else [str(name) for name in names]


@dataclass(eq=False, repr=False)
class TensorDataModule(ImageDataModule):
    """Your own arrays or tensors. `mean` and `std` are measured on the training split.

    Args:
        images: NCHW, NHWC or NHW; integers from 0 to 255, or floats in [0, 1].
        labels: Integers from 0, or class names.
        test_images: A test set of your own.
        test_labels: Its labels.
        class_names: A name for each label.
        test_split: The fraction or the count to hold out for testing, if there are no `test_images`.
        data_dir: Not used.
    """

    images: Any
    labels: Any
    _: KW_ONLY
    test_images: Any = None
    test_labels: Any = None
    class_names: Any = _ClassNames()
    test_split: int | float = 0.2
    data_dir: str | PathLike = "data"

    _facts = Facts(name="tensors")

    def __post_init__(self) -> None:
        self._given_names: list[str] | None
        super().__post_init__()
        self.prepare_data()

    def _load(self) -> Store:
        if (self.test_images is None) != (self.test_labels is None):
            raise ValueError("Pass both `test_images` and `test_labels`, or neither.")
        images, labels = _checked(self.images, self.labels, "")
        num_train = len(labels)
        if self.test_images is not None:
            test_images, test_labels = _checked(self.test_images, self.test_labels, "test_")
            if test_images.shape[1:] != images.shape[1:]:
                raise ValueError(
                    f"`test_images` are {tuple(test_images.shape[1:])}, but `images` are {tuple(images.shape[1:])}."
                )
            if test_images.dtype != images.dtype:
                images, test_images = to_float(images), to_float(test_images)
            if (test_labels.dtype.kind == "U") != (labels.dtype.kind == "U"):
                raise ValueError("`labels` and `test_labels` must both be integers, or both be names.")
            images, labels = torch.cat([images, test_images]), np.concatenate([labels, test_labels])
        labels, names = _numbered(labels, self._given_names)
        _, channels, height, width = images.shape
        return Store(Index(labels, num_train, names, (channels, height, width)), images)


def _checked(images: Any, labels: Any, prefix: str) -> tuple[Tensor, np.ndarray]:
    pixels = (
        images.detach().cpu()
        if isinstance(images, Tensor)
        else torch.from_numpy(np.require(images, requirements=["C", "W"]))
    )
    if pixels.ndim not in (3, 4) or not pixels.numel():
        raise ValueError(f"`{prefix}images` must be NCHW, NHWC or NHW, and not empty, got shape {tuple(pixels.shape)}.")
    if pixels.ndim == 3:
        pixels = pixels[:, None]
    elif pixels.shape[3] in (1, 3, 4) and pixels.shape[1] not in (1, 3, 4):
        pixels = pixels.permute(0, 3, 1, 2)
    if pixels.dtype != torch.uint8:
        fractional = pixels.is_floating_point() or pixels.dtype == torch.bool
        pixels = pixels.float()
        low, high = (bound.item() for bound in pixels.aminmax())
        if not (low >= 0 and high <= (1 if fractional else 255)):
            raise ValueError(
                f"`{prefix}images` range from {low:g} to {high:g}, but floats must lie in [0, 1] and integers in "
                "0 to 255. Scale them, and leave normalization to `normalize=True` or the model."
            )
        pixels = pixels if fractional else pixels.byte()

    labels = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
    labels = as_labels(labels[:, 0] if labels.shape[1:] == (1,) else labels)
    if labels.dtype.kind in "OS":
        labels = np.array([label.decode() if isinstance(label, bytes) else label for label in labels])
    if len(labels) != len(pixels):
        raise ValueError(f"There are {len(pixels)} `{prefix}images` but {len(labels)} `{prefix}labels`.")
    return pixels.contiguous(), labels


def _numbered(labels: np.ndarray, names: list[str] | None) -> tuple[np.ndarray, list[str]]:
    if labels.dtype.kind == "U":
        names = names or sorted(set(labels.tolist()))
        if unknown := set(labels.tolist()) - set(names):
            raise ValueError(f"The labels {sorted(unknown)} are not among `class_names`.")
        number = {name: label for label, name in enumerate(names)}
        return np.array([number[name] for name in labels.tolist()], np.int64), names
    limit = _MOST_CLASSES if names is None else len(names)
    if len(bad := labels[~((labels >= 0) & (labels < limit) & (labels % 1 == 0))]):
        raise ValueError(f"Labels must be whole numbers from 0 to {limit - 1}, got {bad[0]}.")
    return labels.astype(np.int64), names or [str(label) for label in range(int(labels.max()) + 1)]
