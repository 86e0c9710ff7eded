"""Check a DataModule's options, and describe them for a checkpoint."""

import numbers
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch

from lightning_utils._common.arguments import whole_number
from lightning_utils._common.errors import UsageError, WrongTypeError
from lightning_utils.data.splits.draw import check_size
from lightning_utils.data.splits.cut import resolve_classes
from lightning_utils.data.transforms.base import BatchTransform
from lightning_utils.data.transforms.inspection import find_normalization, normalizations, walk
from lightning_utils.data.transforms.views import CROP_COUNTS

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")


def check_options(module: Any) -> None:
    """Raise for every mistake in the options that can be told without reading a file."""
    _check_splits(module)
    _check_transforms(module)
    if isinstance(module.classes, str | int):
        raise WrongTypeError(f"`classes` must be a list of labels or names, as in [{module.classes!r}].")
    if module.facts.class_names is not None:
        resolve_classes(module.classes, module.facts.class_names)
    if whole_number("eval_crops", module.eval_crops) not in CROP_COUNTS:
        raise UsageError(f"`eval_crops` must be one of {CROP_COUNTS}, got {module.eval_crops}.")
    if module.device != "auto" and torch.device(module.device).type != "cpu" and needs_cpu(module):
        raise UsageError(f"Workers and per-image transforms run on the CPU, so `device={module.device!r}` cannot work.")


def _check_splits(module: Any) -> None:
    if module.val_split not in (None, "folder"):
        check_size("val_split", module.val_split)
    if module.test_split is not None:
        check_size("test_split", module.test_split)
    for split in SPLITS:
        if (size := getattr(module, f"{split}_size")) is not None:
            whole_number(f"{split}_size", size)
    if (fold := module.fold) is not None:
        is_pair = np.shape(fold) == (2,) and all(isinstance(number, numbers.Integral) for number in fold)
        if not (is_pair and 0 <= fold[0] < fold[1] and fold[1] > 1):
            raise UsageError(f"`fold` must be `(k, n)`, for fold k of n, with k from 0 to n - 1. Got {fold!r}.")
    for one, other in (
        ("fold", "val_split"),
        ("fold", "val_indices"),
        ("fold", "train_indices"),
        ("val_indices", "val_split"),
    ):
        if getattr(module, one) is not None and getattr(module, other) is not None and module.val_split != "folder":
            raise UsageError(f"`{one}` and `{other}` both say which images are validated on. Pass one of them.")


def _check_transforms(module: Any) -> None:
    for split in SPLITS:
        if (transform := getattr(module, f"{split}_transforms")) is not None and not callable(transform):
            raise WrongTypeError(f"`{split}_transforms` must be one callable. Wrap a list in `Compose`.")
        if any(isinstance(each, BatchTransform) for each in walk(transform)):
            raise WrongTypeError(
                f"`{split}_transforms` gets one image at a time. A BatchTransform belongs in `augment`."
            )
        if module.normalize and find_normalization(transform):
            raise UsageError(
                f"`normalize=True` and the Normalize in `{split}_transforms` would normalize twice. Drop one."
            )
    if is_switch(module.augment):
        return
    for each in walk(module.augment):
        if isinstance(each, type | str) or not (callable(each) or isinstance(each, Sequence)):
            raise WrongTypeError(
                "`augment` must be True, False, or transforms such as `[v2.RandomCrop(32, padding=4), "
                f"v2.TrivialAugmentWide()]`, but it has {each!r}."
            )
    if module.train_transforms is not None:
        raise UsageError("`train_transforms` would take the place of the transforms in `augment`. Pass one of them.")
    if len(normalizations(module.augment)) + bool(module.normalize) > 1:
        raise UsageError("`augment` would normalize twice, with `normalize=True` or with a second Normalize. Drop one.")


def is_switch(augment: object) -> bool:
    """Whether `augment` only turns the dataset's usual augmentation on or off."""
    return augment is None or (isinstance(augment, numbers.Integral | np.bool_) and augment in (0, 1))


def needs_cpu(module: Any) -> bool:
    """Whether batches are made by workers or by per-image transforms."""
    return module.num_workers > 0 or any(getattr(module, f"{split}_transforms") is not None for split in SPLITS)


def is_setting(value: object) -> bool:
    """Whether `value` is a number or a word, or a few of them, as opposed to data."""
    if isinstance(value, list | tuple):
        return len(value) <= 16 and all(isinstance(item, str | numbers.Number) for item in value)
    return value is None or isinstance(value, str | numbers.Number | np.bool_)


class GivenClassNames:
    """The `class_names` field: it is assigned the names of all classes, and returns those of the classes in use."""

    def __get__(self, module: Any, owner: type) -> Any:
        return None if module is None else [module._store.index.class_names[label] for label in module._classes]

    def __set__(self, module: Any, names: Sequence[str] | None) -> None:
        module._given_names = None if names is None else [str(name) for name in names]
