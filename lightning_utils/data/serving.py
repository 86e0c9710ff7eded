"""Make a DataModule's three splits as its options ask, and check them before they are served."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_utils._common.errors import UsageError, WrongTypeError, warn
from lightning_utils.data.loading.agreement import disagreements
from lightning_utils.data.loading.dataset import ImageSplit
from lightning_utils.data.options import SPLITS, Split, is_switch
from lightning_utils.data.pixels import Statistics
from lightning_utils.data.sources.store import Store
from lightning_utils.data.transforms.inspection import find_normalization
from lightning_utils.data.transforms.pipeline import Pipeline
from lightning_utils.data.transforms.usual import UsualAugmentation


def augmenting_transforms(module: Any) -> Any:
    """What a DataModule's `augment` stands for, or None for nothing at all."""
    if not is_switch(module.augment):
        return module.augment
    return module.facts.augmentation if module.augment and module.train_transforms is None else None


def evaluation_normalization(module: Any, split: Split) -> Statistics | None:
    """What is applied last to the validation or test images. A Normalize in `augment` holds for those too."""
    if module.normalize:
        return module.mean, module.std
    has_its_own = find_normalization(getattr(module, f"{split}_transforms"))
    return None if has_its_own else find_normalization(augmenting_transforms(module))


class Serving:
    """The splits of `module`, each made when it is first asked for. A change of an option needs a new Serving.

    `labels` outlives it, so that an edit of a split's `targets` holds for as long as the split has the same images.
    """

    def __init__(
        self, module: Any, store: Store, rows: Mapping[str, np.ndarray], classes: list[int], labels: dict[str, Any]
    ) -> None:
        self.module, self.store, self.rows, self.classes, self.labels = module, store, rows, classes, labels
        self._splits: dict[str, ImageSplit] = {}
        self._are_compared = False

    def split(self, name: Split) -> ImageSplit:
        """The split of that name, which is the same object at each call."""
        if name not in SPLITS:
            raise UsageError(f"`split` must be one of {SPLITS}, got {name!r}.")
        if name not in self._splits:
            self._splits[name] = self._made(name)
        return self._splits[name]

    def _made(self, name: Split) -> ImageSplit:
        module, size = self.module, self.module.dims[1:]
        transform = getattr(module, f"{name}_transforms")
        split = ImageSplit(self.store, self.rows[name], self._labels(name), transform=transform)
        split.return_index, split.crop_size = module.return_index, None if size == self.store.images.shape[2:] else size
        if name == "train":
            split.normalization = (module.mean, module.std) if module.normalize else None
            split.augmentation = self._augmentation(split)
            split.normalized_by = find_normalization(augmenting_transforms(module))
        else:
            split.crops, split.normalization = module.eval_crops, evaluation_normalization(module, name)
        return split

    def _augmentation(self, split: ImageSplit) -> Pipeline | UsualAugmentation | None:
        transforms = augmenting_transforms(self.module)
        if isinstance(transforms, UsualAugmentation):
            return transforms
        if transforms is None or not len(split) or (transforms == () and split.crop_size is None):
            return None
        return Pipeline.of(transforms, self.store.images[split.rows[0]], len(self.classes), self.module.dims[1:])

    def _labels(self, name: Split) -> Tensor:
        """The labels of a split, renumbered by `classes`, with the user's edits if the split has not changed."""
        renumbered = np.zeros(len(self.store.index.class_names), np.int64)
        renumbered[self.classes] = np.arange(len(self.classes))
        original = np.stack([self.rows[name], renumbered[self.store.index.labels[self.rows[name]]]])
        if name in self.labels:
            earlier, labels = self.labels[name]
            if np.array_equal(earlier, original):
                return labels
            if not np.array_equal(earlier[1], labels.numpy()):
                warn(f"The {name} split has changed, so your edit of its `targets` is gone. Make it again.")
        self.labels[name] = original, torch.tensor(original[1])
        return self.labels[name][1]

    def checked(self, name: Split) -> ImageSplit:
        """The split as the DataModule gives it out, if it has images and their labels are classes."""
        split = getattr(self.module, f"dataset_{name}") if name in SPLITS else self.split(name)
        if not isinstance(split, ImageSplit):
            raise WrongTypeError(
                f"A subclass that replaces `dataset_{name}` must write its own `{name}_dataloader` too."
            )
        if not len(split):
            remedy = "Give it training images" if name == "train" else f"Pass a positive `{name}_split`"
            raise UsageError(f"The {name} split is empty. {remedy}.")
        if len(bad := split.targets[(split.targets < 0) | (split.targets >= len(self.classes))]):
            raise UsageError(f"`dataset_{name}.targets` has {bad[0]}, but the labels are 0 to {len(self.classes) - 1}.")
        return split

    def for_loader(self, name: Split) -> ImageSplit:
        """The `checked` split. The first call also warns if the splits' images differ in range or shape."""
        split = self.checked(name)
        if self.module.is_normalized and not split.statistics:
            raise UsageError(
                f"Another split's transforms normalize, but `{name}_transforms` does not. Give it the same Normalize."
            )
        if not self._are_compared:
            self._are_compared = True
            splits: dict[str, ImageSplit] = {each: self.split(each) for each in SPLITS if len(self.rows[each])}
            for notice in disagreements(splits, compare_shapes=not is_switch(self.module.augment)):
                warn(notice)
        return split
