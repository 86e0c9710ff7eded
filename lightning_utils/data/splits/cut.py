"""Turn a DataModule's options into the rows of its three splits."""

import itertools
import numbers
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from lightning_utils._common.errors import UsageError, WrongTypeError, warn
from lightning_utils.data.options import SplitOptions
from lightning_utils.data.sources.store import Index, Store
from lightning_utils.data.splits.copies import copies_across, groups_of_copies, one_label_each
from lightning_utils.data.splits.draw import as_count, as_labels, fold_numbers, hold_out, select_indices

DEFAULT_VAL_SPLIT = 0.1


@contextmanager
def _blaming(option: str, value: object) -> Iterator[None]:
    """Name the option in any ValueError of the block, whose message continues that sentence."""
    try:
        yield
    except ValueError as error:
        raise UsageError(f"`{option}={value}` cannot be met: {error}") from None


@dataclass(frozen=True)
class Splits:
    """The rows of each split in the store."""

    rows: dict[str, np.ndarray]
    cut: dict[str, np.ndarray]  # for each split that we have held out, its rows before any were drawn or chosen


@dataclass(frozen=True)
class Cutter:
    """Cuts the images of `store` as `options` ask.

    Attributes:
        copies: Whether copies of an image are "kept together", are "dropped" from what is held out, or are "ignored".
    """

    store: Store
    classes: list[int]
    options: SplitOptions
    copies: Literal["kept together", "dropped", "ignored"]

    @property
    def index(self) -> Index:
        return self.store.index

    def splits(self) -> Splits:
        """Set aside what is given, hold out the test and then the validation images, and draw the sizes."""
        options, own = self.options, self.index.own_rows()
        given = self._given(own)
        free = own["train"]
        for rows in given.values():
            free = free[~np.isin(self._objects(free), self._objects(rows))]
        if len(own["train"]) and not len(self._of_chosen_classes(given.get("train", free))):
            raise UsageError(f"There is no training image of the classes {self.classes}.")

        cuts_test = "test" not in given and options.test_split is not None and len(own["train"]) > 0
        cuts_val = "val" not in given and bool(len(own["train"]) or options.val_split)
        parts = options.fold[1] if options.fold is not None else 1 + (cuts_val and options.val_split != 0)
        least = parts + bool(cuts_test and options.test_split)
        copies = None if self.copies == "ignored" else groups_of_copies(self.store, least)
        groups = copies if self.copies == "kept together" else None
        if groups is not None:
            for rows in given.values():
                free = free[~np.isin(groups[free], groups[rows])]

        cut = {}
        if cuts_test:
            with _blaming("test_split", options.test_split):
                free, cut["test"] = self._hold_out(
                    free, options.test_split or 0, options.is_test_split_given, groups, parts
                )
        if options.fold is not None:
            with _blaming("fold", options.fold):
                together = groups if groups is not None else self.index.objects
                together = None if together is None else together[free]
                folds = fold_numbers(self.index.labels[free], options.fold[1], options.seed, together)
            free, cut["val"] = free[folds != options.fold[0]], free[folds == options.fold[0]]
        elif cuts_val:
            assert not isinstance(options.val_split, str)
            has_size = options.val_split is None and options.sizes["val"] is not None
            needed = self.index.labels[self._draw(free, "val")] if has_size else None
            with _blaming("val_split", options.val_split):
                size = DEFAULT_VAL_SPLIT if options.val_split is None else options.val_split
                free, cut["val"] = self._hold_out(free, size, options.val_split is not None, groups, 1, needed)
        pools = {"train": free, **given, **cut}
        drawn = {name: self._draw(pools.get(name, free[:0]), name) for name in own}
        return self._with_copies_reported(Splits(drawn, cut), copies if self.copies == "dropped" else None)

    def _with_copies_reported(self, splits: Splits, to_drop: np.ndarray | None) -> Splits:
        rows, notices = splits.rows, []
        for name in splits.cut:
            if to_drop is not None and (is_copy := np.isin(to_drop[rows[name]], to_drop[rows["train"]])).any():
                notices.append(
                    f"{is_copy.sum():,} {name} images are left out, since the run trained on copies of them."
                )
                rows[name] = rows[name][~is_copy]
        if self.copies != "ignored":
            for one, other, sentence in copies_across(self.store, rows):
                are_ours = other in splits.cut and (one == "train" or one in splits.cut)
                reason = "There are too few different images to keep apart" if are_ours else "The splits stay as given"
                notices.append(f"{sentence} {reason}, so the scores may be too high.")
        if notices:
            warn(" ".join(notices))
        return splits

    def _given(self, own: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The splits that the dataset comes with, and those that the user has named."""
        options = self.options
        if options.val_split == "folder" and not len(own["val"]):
            raise UsageError('`val_split="folder"` needs validation images that come with the data, but it has none.')
        if len(own["val"]) and (options.fold is not None or options.val_split not in (None, "folder")):
            raise UsageError("The data comes with validation images, so `val_split` and `fold` cannot apply. Drop one.")
        given = {name: rows for name, rows in own.items() if name != "train" and len(rows)}
        for name, indices in options.indices.items():
            if indices is not None:
                source = given.get(name, own["train"])
                given[name] = source[_checked_indices(f"{name}_indices", indices, len(source))]
        if "test" in given and options.is_test_split_given and options.test_split:
            raise UsageError(f"The test images are given, so `test_split={options.test_split}` cannot apply. Drop it.")
        self._refuse_overlap(given)
        return given

    def _objects(self, rows: np.ndarray) -> np.ndarray:
        """What each of `rows` shows. Unless the dataset knows better, each image is an object of its own."""
        return rows if self.index.objects is None else self.index.objects[rows]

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
        if (size := self.options.sizes[split]) is None:
            return pool
        present = np.intersect1d(labels[: self.index.num_train or None], self.classes).tolist()
        with _blaming(f"{split}_size", size):
            wanted = present if self.options.stratified and size >= len(present) and len(pool) else None
            if lacking := np.setdiff1d(wanted or [], labels[pool]).tolist():
                names = [self.index.class_names[label] for label in lacking]
                raise UsageError(f"the split has no image of {names}. Pass `stratified=False`.")
            return pool[select_indices(labels[pool], size, wanted, self.options.stratified, self.options.seed)]

    def _hold_out(
        self,
        pool: np.ndarray,
        size: float,
        is_given: bool,
        groups: np.ndarray | None,
        reserve: int,
        needed: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """What stays of `pool`, and what is held out."""
        # A fraction is cut from all classes, so that `classes` cannot move a training image into another split.
        pool = self._of_chosen_classes(pool) if isinstance(size, numbers.Integral) and size else pool
        is_spare = self.options.indices["train"] is not None  # the training images are given, so all of `pool` may go
        if is_spare and (size := as_count(size, self.index.num_train)) >= len(pool):
            if is_given and size > len(pool):
                raise UsageError(f"the indices that you gave leave only {len(pool):,} images.")
            return pool[:0], pool
        labels, objects, copies = self.index.labels[pool], None, None
        if groups is not None:
            labels, copies = one_label_each(labels, groups[pool]), groups[pool]
        if self.index.objects is not None:
            objects = self.index.objects[pool] if copies is None else copies
        kept, held = hold_out(
            labels, size, self.options.seed, needed=needed, objects=objects, copies=copies, reserve=reserve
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
