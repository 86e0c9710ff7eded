"""What the readers of array formats share."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lightning_utils.data.sources.cache import Decoded
from lightning_utils.data.sources.files import damaged
from lightning_utils.data.sources.store import Index

Part = tuple[np.ndarray, np.ndarray]  # NCHW pixels and their labels


def checked_labels(labels: Any, count: int, num_classes: int, where: str) -> np.ndarray:
    """`labels` as `int64`, if there is one for each of `count` images and each is a class."""
    labels = np.asarray(labels).reshape(-1)
    if len(labels) != count or not count:
        raise damaged(where, f"it has {len(labels)} labels for {count} images")
    if labels.dtype.kind not in "iuf":
        raise damaged(where, "its labels are not numbers")
    if len(bad := labels[~np.isin(labels, range(num_classes))]):
        raise damaged(where, f"it has the label {bad[0]}, which is out of range")
    return labels.astype(np.int64)


def from_arrays(train: Sequence[Part], test: Part, class_names: Sequence[str]) -> Decoded:
    """Line up the parts of the training set, then the test set."""
    labels = np.concatenate([labels for _, labels in (*train, test)])

    def blocks() -> Iterator[tuple[int, bytes]]:
        row = 0
        for images, _ in (*train, test):
            for start in range(0, len(images), 1024):
                yield row + start, images[start : start + 1024].tobytes()
            row += len(images)

    _, channels, height, width = test[0].shape
    return Decoded(Index(labels, len(labels) - len(test[1]), list(class_names), (channels, height, width)), blocks())
