"""A DataModule's options in two typed groups, which check themselves. `ImageDataModule` explains each."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from lightning_utils._common.arguments import check_size, whole_number
from lightning_utils._common.errors import UsageError, WrongTypeError
from lightning_utils.data.pixels import Statistics
from lightning_utils.data.transforms.base import BatchTransform
from lightning_utils.data.transforms.inspection import normalization_in, walk
from lightning_utils.data.transforms.views import CROP_COUNTS

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")


@dataclass(frozen=True, kw_only=True)
class SplitOptions:
    """Which images go into which split."""

    val_split: float | str | None
    test_split: float | None
    is_test_split_given: bool  # by the user, and not as the dataset's default
    fold: Sequence[int] | None
    indices: Mapping[str, Sequence[int] | None]
    sizes: Mapping[str, int | None]
    stratified: bool
    seed: int

    def __post_init__(self) -> None:
        if self.val_split not in (None, "folder"):
            check_size("val_split", self.val_split)
        if self.test_split is not None:
            check_size("test_split", self.test_split)
        for split, size in self.sizes.items():
            if size is not None:
                whole_number(f"{split}_size", size)
        if (fold := self.fold) is not None:
            is_pair = np.shape(fold) == (2,) and all(isinstance(number, numbers.Integral) for number in fold)
            if not (is_pair and 0 <= fold[0] < fold[1] and fold[1] > 1):
                raise UsageError(f"`fold` must be `(k, n)`, for fold k of n, with k from 0 to n - 1. Got {fold!r}.")
        rivals = {"fold": fold, "val_indices": self.indices["val"], "val_split": self.val_split}
        given = [name for name, value in rivals.items() if value is not None]
        if fold is not None and self.indices["train"] is not None:
            given.append("train_indices")
        if len(given) > 1 and self.val_split != "folder":
            raise UsageError(f"`{given[0]}` and `{given[1]}` both say which images are validated on. Pass one of them.")


@dataclass(frozen=True, kw_only=True)
class ServingOptions:
    """What happens to the images of each split on their way into a batch."""

    augment: Any
    usual_augmentation: Any
    transforms: Mapping[str, Callable | None]
    normalize: bool
    eval_crops: int
    return_index: bool

    def __post_init__(self) -> None:
        if whole_number("eval_crops", self.eval_crops) not in CROP_COUNTS:
            raise UsageError(f"`eval_crops` must be one of {CROP_COUNTS}, got {self.eval_crops}.")
        for split, transform in self.transforms.items():
            if transform is not None and not callable(transform):
                raise WrongTypeError(f"`{split}_transforms` must be one callable. Wrap a list in `Compose`.")
            if any(isinstance(each, BatchTransform) for each in walk(transform)):
                raise WrongTypeError(
                    f"`{split}_transforms` gets one image at a time. A BatchTransform belongs in `augment`."
                )
        if not self._is_augment_a_switch:
            self._check_augment()
        for option, statistics in self._normalizations.items():
            if self.normalize and statistics:
                raise UsageError(f"`normalize=True` and `{option}` would normalize twice. Drop one.")

    def _check_augment(self) -> None:
        for each in walk(self.augment):
            if isinstance(each, type | str) or not (callable(each) or isinstance(each, Sequence)):
                raise WrongTypeError(
                    "`augment` must be True, False, or transforms such as `[v2.RandomCrop(32, padding=4), "
                    f"v2.TrivialAugmentWide()]`, but it has {each!r}."
                )
        if self.transforms["train"] is not None:
            raise UsageError(
                "`train_transforms` would take the place of the transforms in `augment`. Pass one of them."
            )

    @property
    def _is_augment_a_switch(self) -> bool:
        return self.augment is None or (
            isinstance(self.augment, numbers.Integral | np.bool_) and self.augment in (0, 1)
        )

    @property
    def augmentation(self) -> Any:
        """What `augment` stands for, or None for nothing at all."""
        if not self._is_augment_a_switch:
            return self.augment
        return self.usual_augmentation if self.augment and self.transforms["train"] is None else None

    @property
    def are_per_image(self) -> bool:
        return any(transform is not None for transform in self.transforms.values())

    @property
    def _normalizations(self) -> dict[str, Statistics | None]:
        options = {"augment": self.augmentation, **{f"{x}_transforms": self.transforms[x] for x in SPLITS}}
        return {option: normalization_in(transform, option) for option, transform in options.items()}

    @property
    def is_normalized(self) -> bool:
        return bool(self.normalize) or any(self._normalizations.values())

    def normalization(self, split: Split, measured: Statistics | None) -> tuple[Statistics | None, bool]:
        """The mean and std with which a split's images leave, and whether it is left to us to apply them.

        They are the `measured` ones under `normalize`, and else those in the split's transform, or in `augment`.
        """
        if self.normalize:
            return measured, True
        own, shared = (self._normalizations[option] for option in (f"{split}_transforms", "augment"))
        return own or shared, bool(shared and not own and split != "train")


def is_setting(value: object) -> bool:
    """Whether `value` is a number or a word, or a few of them, as opposed to data."""
    if isinstance(value, Sequence) and not isinstance(value, str):
        return len(value) <= 16 and all(isinstance(item, str | numbers.Number) for item in value)
    return value is None or isinstance(value, str | numbers.Number | np.bool_)
