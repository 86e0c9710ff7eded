"""Make a DataModule's three splits as its options ask, and check them before they are served."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lightning_utils._common.errors import UsageError
from lightning_utils.data.loading.agreement import check_agreement, check_range
from lightning_utils.data.loading.dataset import ImageSplit
from lightning_utils.data.options import SPLITS, ServingOptions, Split
from lightning_utils.data.pixels import Statistics
from lightning_utils.data.sources.store import Store
from lightning_utils.data.transforms.pipeline import Pipeline
from lightning_utils.data.transforms.usual import UsualAugmentation
from lightning_utils.data.transforms.views import Sizing


@dataclass
class Targets:
    """The labels of a split, which the user may edit."""

    rows: np.ndarray
    original: np.ndarray
    labels: Tensor
    has_lost_an_edit: bool  # with an earlier split of this name

    @property
    def is_edited(self) -> bool:
        return not np.array_equal(self.original, self.labels.numpy())


@dataclass(kw_only=True)
class Serving:
    """The splits, each made when it is first asked for. A change of an option needs a new Serving.

    Attributes:
        labels: The label that is served for each of the store's.
        size: The height and width of an image before any transform.
        measured: The DataModule's mean and std, if `normalize` asks for them.
        trained_sizing: That of the run whose weights are served.
        targets: It outlives this object, so that an edit holds for as long as its split has the same images.
    """

    options: ServingOptions
    store: Store
    rows: Mapping[str, np.ndarray]
    labels: np.ndarray
    num_classes: int
    size: tuple[int, int]
    measured: Statistics | None
    trained_sizing: Sizing | None
    targets: dict[str, Targets]
    _splits: dict[str, ImageSplit] = field(default_factory=dict)
    _checked: set[str] = field(default_factory=set)

    def split(self, name: Split) -> ImageSplit:
        """The split of that name, which is the same object at each call."""
        if name not in SPLITS:
            raise UsageError(f"`split` must be one of {SPLITS}, got {name!r}.")
        if name not in self._splits:
            split = ImageSplit(
                self.store, self.rows[name], self._targets(name), transform=self.options.transforms[name]
            )
            split.statistics, split.normalizes = self.options.normalization(name, self.measured)
            split.return_index = self.options.return_index
            split.sizing = Sizing(self.size) if self._is_kept_larger else None
            if name == "train":
                split.augmentation = self._augmentation
            else:
                split.crops, split.sizing = self.options.eval_crops, self.sizing or split.sizing
            self._splits[name] = split
        return self._splits[name]

    @property
    def _is_kept_larger(self) -> bool:
        return self.size != self.store.images.shape[2:]

    @cached_property
    def _augmentation(self) -> Pipeline | UsualAugmentation | None:
        transforms = self.options.augmentation
        if transforms is None or isinstance(transforms, UsualAugmentation):
            return transforms
        if transforms == () and not self._is_kept_larger:
            return None
        return Pipeline.of(transforms, self.store.images[0], self.num_classes, self.size)

    @property
    def sizing(self) -> Sizing | None:
        """How evaluation gets the size that an augmentation has given training."""
        return self.trained_sizing or getattr(self._augmentation, "sizing", None)

    def _targets(self, name: Split) -> Tensor:
        rows, earlier = self.rows[name], self.targets.get(name)
        original = self.labels[self.store.index.labels[rows]]
        if not (earlier and np.array_equal(earlier.rows, rows) and np.array_equal(earlier.original, original)):
            is_lost = earlier is not None and (earlier.is_edited or earlier.has_lost_an_edit)
            self.targets[name] = Targets(rows, original, torch.tensor(original), is_lost)
        return self.targets[name].labels

    def check(self, name: Split, split: ImageSplit) -> None:
        """Refuse a split that is empty, whose labels are no classes, or whose images are unlike training's."""
        if not len(split):
            remedy = "Give it training images" if name == "train" else f"Pass a positive `{name}_split`"
            raise UsageError(f"The {name} split is empty. {remedy}.")
        if len(bad := split.targets[(split.targets < 0) | (split.targets >= self.num_classes)]):
            raise UsageError(f"`dataset_{name}.targets` has {bad[0]}, but the labels are 0 to {self.num_classes - 1}.")
        if (targets := self.targets.get(name)) and targets.has_lost_an_edit and not targets.is_edited:
            raise UsageError(
                f"The {name} split has changed, so your edit of its `targets` is gone. Make it again, or build a new "
                "DataModule."
            )
        if self.options.is_normalized and not split.statistics:
            raise UsageError(
                f"Another split's transforms normalize or scale, but `{name}_transforms` does not. Give it the same."
            )
        if name not in self._checked:
            check_range(name, split)
            if name != "train" and len(self.rows["train"]) and self.trained_sizing is None:
                check_agreement(self.split("train"), name, split, (self.store.images.shape[1], *self.size))
            self._checked.add(name)
