"""What a dataset's reader returns, and how its labels are numbered."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from lightning_utils._common.arguments import name_of
from lightning_utils._common.errors import UsageError, WrongTypeError
from lightning_utils.data.sources.files import Files, damaged
from lightning_utils.data.sources.store import Index

_MOST_CLASSES = 10**6


@dataclass(frozen=True)
class Samples:
    """Images and their labels.

    Args:
        images: One array or tensor, NCHW, NHWC or NHW, of integers from 0 to 255 or of floats in [0, 1]. Or a list
            of the names of image files, or of single images.
        labels: Integers from 0, or class names.
        objects: For each image, the object or person that it shows. Each is then kept within one split.

    >>> samples = Samples(["1.png", "2.png", "3.png"], ["cat", "cat", "dog"], objects=["Tom", "Tom", "Rex"])
    """

    images: Any
    labels: Any
    objects: Any = None

    def __post_init__(self) -> None:
        for name, values in (("labels", self.labels), ("objects", self.objects)):
            if values is not None and len(values) != len(self.images):
                raise UsageError(f"There are {len(self.images)} images but {len(values)} {name}.")


@dataclass(frozen=True, kw_only=True)
class Contents:
    """A dataset, in the splits that it comes with. The DataModule holds the others out of `train`.

    Args:
        train: `Samples`, a list of them, or a dataset whose items are `(image, label)`.
        val: The same, for validation.
        test: The same, for testing.
        class_names: A name for each label, if the `Facts` have none. By default the sorted labels.
        class_ids: Other names by which `classes` may choose, such as WordNet ids.
        files: Where the files that are named lie. By default the names are paths, which start from `data_dir`.

    >>> contents = Contents(train=Samples(["a.png", "b.png"], [0, 1]), test=Samples(["c.png"], [1]))
    """

    train: Any = None
    val: Any = None
    test: Any = None
    class_names: Sequence[str] | None = None
    class_ids: Sequence[str] = ()
    files: Files | None = None


def parts_of(contents: Contents) -> list[tuple[str, Any]]:
    """Each `Samples` or dataset in turn, with the name of its split."""
    if not isinstance(contents, Contents):
        raise WrongTypeError(f"A dataset's reader must return `Contents(train=...)`, got {type(contents).__name__}.")
    parts = []
    for split in ("train", "val", "test"):
        given = getattr(contents, split)
        are_several = isinstance(given, list | tuple) and len(given) > 0 and isinstance(given[0], Samples)
        parts += [(split, part) for part in (given if are_several else [given]) if part is not None]
    if not parts:
        raise UsageError("There are no images. Give at least `train` or `test`.")
    return parts


def index_of(parts: Sequence[tuple[str, Samples]], class_names: Sequence[str] | None, ids: Sequence[str] = ()) -> Index:
    """The Index of all `parts`, one after another, with their labels as numbers."""
    columns = [_label_column(part.labels) for _, part in parts]
    if len({column.dtype.kind == "U" for column in columns}) > 1:
        raise UsageError("The labels of all splits must be integers, or all be names.")
    labels, names = _numbered(np.concatenate(columns), None if class_names is None else list(map(name_of, class_names)))
    counts = [sum(len(part.labels) for split, part in parts if split == name) for name in ("train", "val")]
    are_named = class_names is not None or columns[0].dtype.kind == "U"
    return Index(labels, counts[0], counts[1], names, are_named, list(ids), _object_numbers(parts, labels))


def _label_column(labels: Any) -> np.ndarray:
    column = np.asarray(
        labels.cpu() if isinstance(labels, Tensor) else labels, object if isinstance(labels, list) else None
    )
    column = column[:, 0] if column.shape[1:] == (1,) else column
    if column.ndim != 1:
        raise UsageError(f"`labels` must have one dimension, got shape {column.shape}.")
    if column.dtype.kind not in "OS":
        return column
    values = [label.decode() if isinstance(label, bytes) else label for label in column]
    if lacking := [row for row, label in enumerate(values) if _is_blank(label)]:
        raise UsageError(
            f"{len(lacking):,} images have no label, such as number {lacking[0]}. Label them, or leave them out."
        )
    return np.array(values)


def _is_blank(label: object) -> bool:
    return label is None or str(label) == "" or (not isinstance(label, str) and str(label) in ("nan", "<NA>"))


def _numbered(labels: np.ndarray, names: list[str] | None) -> tuple[np.ndarray, list[str]]:
    if labels.dtype.kind == "U":
        meant = {label: name_of(label) for label in set(labels.tolist())}
        names = names or sorted(set(meant.values()))
        if unknown := set(meant.values()) - set(names):
            raise UsageError(f"The labels {sorted(unknown)} are not among `class_names`.")
        number = {name: label for label, name in enumerate(names)}
        return np.array([number[meant[label]] for label in labels.tolist()], np.int64), names
    limit = _MOST_CLASSES if names is None else len(names)
    if len(bad := labels[~((labels >= 0) & (labels < limit) & (labels % 1 == 0))]):
        raise UsageError(f"Labels must be whole numbers from 0 to {limit - 1}, got {bad[0]}.")
    return labels.astype(np.int64), names or [str(label) for label in range(int(labels.max()) + 1)]


def _object_numbers(parts: Sequence[tuple[str, Samples]], labels: np.ndarray) -> np.ndarray | None:
    if all(part.objects is None for _, part in parts):
        return None
    if any(part.objects is None for _, part in parts):
        raise UsageError("Either all `Samples` of a dataset have `objects`, or none.")
    objects = np.concatenate([part.objects for _, part in parts])
    names, first, numbers = np.unique(objects, return_index=True, return_inverse=True)
    if len(mixed := numbers[labels != labels[first][numbers]]):
        raise UsageError(
            f"The object {names[mixed[0]]} has images of several classes, so it cannot be held out class by class. "
            "Leave out `objects`, and split by `val_indices` and `test_indices`."
        )
    return numbers


def labels_of_file(labels: Any, count: int, num_classes: int, where: str) -> np.ndarray:
    """`labels` as `int64`, if there is one for each of `count` images and each is a class."""
    labels = np.asarray(labels).reshape(-1)
    if len(labels) != count or not count:
        raise damaged(where, f"it has {len(labels)} labels for {count} images")
    if labels.dtype.kind not in "iuf":
        raise damaged(where, "its labels are not numbers")
    if len(bad := labels[~np.isin(labels, range(num_classes))]):
        raise damaged(where, f"it has the label {bad[0]}, which is out of range")
    return labels.astype(np.int64)
