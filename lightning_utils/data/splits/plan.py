"""Turn a DataModule's options into the rows of its three splits."""

import difflib
import numbers
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from lightning_utils._arguments import whole_number
from lightning_utils.data.sources.store import Index
from lightning_utils.data.splits.draw import hold_out, select_indices

DEFAULT_VAL_SPLIT = 0.1


def resolve_classes(classes: Sequence[int | str] | None, names: Sequence[str], ids: Sequence[str] = ()) -> list[int]:
    """The dataset's own label for each entry of `classes`."""
    if classes is None:
        return list(range(len(names)))
    labels = []
    for entry in classes:
        if not isinstance(entry, str):
            label = whole_number("classes", entry, None)
            if not 0 <= label < len(names):
                raise ValueError(f"`classes` has the label {label}, but the labels are 0 to {len(names) - 1}.")
        elif entry in ids:
            label = ids.index(entry)
        elif names.count(entry) == 1:
            label = names.index(entry)
        elif entry in names:
            raise ValueError(f"Several classes are called {entry!r}. Give its label in `classes`.")
        else:
            close = difflib.get_close_matches(entry, names) or list(names[:10])
            raise ValueError(f"`classes` has {entry!r}, which is no class name. Did you mean one of {close}?")
        labels.append(label)
    if not labels or len(set(labels)) < len(labels):
        raise ValueError(f"`classes` must name at least one class, and each only once, got {list(classes)}.")
    return labels


@contextmanager
def _blaming(option: str, value: object) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"`{option}={value}` cannot be met: {error}") from None


def plan_splits(
    index: Index,
    classes: list[int],
    *,
    val_split: float | None,
    test_split: float | None,
    sizes: Mapping[str, int | None],
    stratified: bool,
    seed: int,
    by_object: bool,
) -> dict[str, np.ndarray]:
    """Hold out the test images if there are none, then the validation ones, then draw `sizes` from `classes`."""
    labels = index.labels
    train, test = np.split(np.arange(len(labels)), [index.num_train])

    def chosen(rows: np.ndarray) -> np.ndarray:
        return rows[np.isin(labels[rows], classes)]

    present = np.unique(labels[chosen(train)]).tolist()
    if not present:
        raise ValueError(f"There is no training image of the classes {classes}.")

    def draw(rows: np.ndarray, split: str) -> np.ndarray:
        pool = chosen(rows)
        if (size := sizes[split]) is None:
            return pool
        with _blaming(f"{split}_size", size):
            wanted = present if stratified and size >= len(present) and len(pool) else None
            return pool[select_indices(labels[pool], size, wanted, stratified, seed)]

    def cut(pool: np.ndarray, size: float, needed: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        # A fraction is cut from all classes, so that `classes` cannot move a training image into another split.
        pool = chosen(pool) if isinstance(size, numbers.Integral) and size else pool
        objects = index.objects[pool] if by_object and index.objects is not None else None
        kept, held = hold_out(labels[pool], size, seed, needed=needed, objects=objects)
        if not len(chosen(pool[kept])):
            raise ValueError("it leaves none to train on.")
        return pool[kept], pool[held]

    if test_split is not None and not len(test):
        with _blaming("test_split", test_split):
            train, test = cut(train, test_split)
    needed = labels[draw(train, "val")] if val_split is None and sizes["val"] is not None else None
    with _blaming("val_split", val_split):
        train, val = cut(train, DEFAULT_VAL_SPLIT if val_split is None else val_split, needed)
    return {"train": draw(train, "train"), "val": draw(val, "val"), "test": draw(test, "test")}
