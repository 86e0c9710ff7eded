"""Turn a DataModule's options into the rows of its three splits."""

import difflib
import itertools
import numbers
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_utils._common.arguments import whole_number
from lightning_utils._common.errors import UsageError, WrongTypeError
from lightning_utils.data.sources.store import Index
from lightning_utils.data.splits.draw import as_count, as_labels, fold_numbers, hold_out, select_indices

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
                raise UsageError(f"`classes` has the label {label}, but the labels are 0 to {len(names) - 1}.")
        elif entry in ids:
            label = ids.index(entry)
        elif names.count(entry) == 1:
            label = names.index(entry)
        elif entry in names:
            raise UsageError(f"Several classes are called {entry!r}. Give its label in `classes`.")
        else:
            close = difflib.get_close_matches(entry, names) or list(names[:10])
            raise UsageError(f"`classes` has {entry!r}, which is no class name. Did you mean one of {close}?")
        labels.append(label)
    if not labels or len(set(labels)) < len(labels):
        raise UsageError(f"`classes` must name at least one class, and each only once, got {list(classes)}.")
    return labels


@contextmanager
def _blaming(option: str, value: object) -> Iterator[None]:
    """Name the option in any ValueError of the block, whose message continues that sentence."""
    try:
        yield
    except ValueError as error:
        raise UsageError(f"`{option}={value}` cannot be met: {error}") from None


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A DataModule's options about splits, for the images of `index`. `ImageDataModule` explains them."""

    index: Index
    classes: list[int]
    val_split: float | str | None
    test_split: float | None
    is_test_split_given: bool  # by the user, and not as the dataset's default
    fold: Sequence[int] | None
    indices: Mapping[str, Any]
    sizes: Mapping[str, int | None]
    stratified: bool
    seed: int

    def rows(self) -> dict[str, np.ndarray]:
        """Set aside what is given, hold out the test and then the validation images, and draw `sizes`."""
        own = self.index.own_rows()
        self._refuse_conflicts(own)
        splits = {name: rows for name, rows in own.items() if name != "train" and len(rows)}
        for name, indices in self.indices.items():
            if indices is not None:
                source = splits.get(name, own["train"])
                splits[name] = source[_checked_indices(f"{name}_indices", indices, len(source))]
        self._refuse_overlap(splits)
        free = own["train"]
        for rows in splits.values():
            free = free[~np.isin(self._objects(free), self._objects(rows))]
        if len(own["train"]) and not len(self._of_chosen_classes(splits.get("train", free))):
            raise UsageError(f"There is no training image of the classes {self.classes}.")

        if "test" not in splits and self.test_split is not None:
            with _blaming("test_split", self.test_split):
                free, splits["test"] = self._hold_out(free, self.test_split, is_given=self.is_test_split_given)
        if self.fold is not None:
            with _blaming("fold", self.fold):
                numbers = fold_numbers(self.index.labels[free], self.fold[1], self.seed, self._known_objects(free))
            free, splits["val"] = free[numbers != self.fold[0]], free[numbers == self.fold[0]]
        elif "val" not in splits and (len(own["train"]) or self.val_split):
            assert not isinstance(self.val_split, str)
            has_size = self.val_split is None and self.sizes["val"] is not None
            needed = self.index.labels[self._draw(free, "val")] if has_size else None
            with _blaming("val_split", self.val_split):
                size = DEFAULT_VAL_SPLIT if self.val_split is None else self.val_split
                free, splits["val"] = self._hold_out(free, size, is_given=self.val_split is not None, needed=needed)
        splits.setdefault("train", free)
        return {name: self._draw(splits.get(name, free[:0]), name) for name in own}

    def _refuse_conflicts(self, own: Mapping[str, np.ndarray]) -> None:
        if self.val_split == "folder" and not len(own["val"]):
            raise UsageError('`val_split="folder"` needs validation images that come with the data, but it has none.')
        if len(own["val"]) and (self.fold is not None or self.val_split not in (None, "folder")):
            raise UsageError("The data comes with validation images, so `val_split` and `fold` cannot apply. Drop one.")

    def _objects(self, rows: np.ndarray) -> np.ndarray:
        """What each of `rows` shows. Unless the dataset knows better, each image is an object of its own."""
        return rows if self.index.objects is None else self.index.objects[rows]

    def _known_objects(self, rows: np.ndarray) -> np.ndarray | None:
        return None if self.index.objects is None else self.index.objects[rows]

    def _refuse_overlap(self, splits: Mapping[str, np.ndarray]) -> None:
        for (one, rows), (other, other_rows) in itertools.combinations(splits.items(), 2):
            if len(shared := rows[np.isin(self._objects(rows), self._objects(other_rows))]):
                what = "are" if self.index.objects is None else "show an object that is"
                raise UsageError(
                    f"The {one} and {other} splits overlap: {len(shared):,} images {what} in both, such as number "
                    f"{shared[0]}. Keep each in one split."
                )

    def _of_chosen_classes(self, rows: np.ndarray) -> np.ndarray:
        return rows[np.isin(self.index.labels[rows], self.classes)]

    def _draw(self, rows: np.ndarray, split: str) -> np.ndarray:
        """Those of `rows` that are of the chosen classes, or a draw from them if the split has a size."""
        pool, labels = self._of_chosen_classes(rows), self.index.labels
        if (size := self.sizes[split]) is None:
            return pool
        present = np.intersect1d(labels[: self.index.num_train or None], self.classes).tolist()
        with _blaming(f"{split}_size", size):
            wanted = present if self.stratified and size >= len(present) and len(pool) else None
            return pool[select_indices(labels[pool], size, wanted, self.stratified, self.seed)]

    def _hold_out(
        self, pool: np.ndarray, size: float, *, is_given: bool, needed: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """What stays of `pool`, and what is held out."""
        # A fraction is cut from all classes, so that `classes` cannot move a training image into another split.
        pool = self._of_chosen_classes(pool) if isinstance(size, numbers.Integral) and size else pool
        is_spare = self.indices["train"] is not None  # the training images are given, so all of `pool` may go
        if is_spare and (size := as_count(size, self.index.num_train)) >= len(pool):
            if is_given and size > len(pool):
                raise UsageError(f"the indices that you gave leave only {len(pool):,} images.")
            return pool[:0], pool
        kept, held = hold_out(
            self.index.labels[pool], size, self.seed, needed=needed, objects=self._known_objects(pool)
        )
        if not is_spare and not len(self._of_chosen_classes(pool[kept])):
            raise UsageError("it leaves none to train on.")
        return pool[kept], pool[held]


def _checked_indices(option: str, given: Any, count: int) -> np.ndarray:
    indices = as_labels(given) if np.ndim(given) == 1 else None
    if indices is None or (len(indices) and indices.dtype.kind not in "iu"):
        raise WrongTypeError(f"`{option}` must be a list of whole numbers. For a mask, pass `numpy.flatnonzero(mask)`.")
    if len(bad := indices[(indices < 0) | (indices >= count)]):
        raise UsageError(f"`{option}` has {bad[0]}, but the images that it chooses from are 0 to {count - 1}.")
    values, counts = np.unique(indices, return_counts=True)
    if len(values) < len(indices):
        raise UsageError(f"`{option}` has {values[counts > 1][0]} more than once.")
    return indices.astype(np.int64)
