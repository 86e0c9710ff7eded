"""The DataModule that all of ours derive from."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch.utils.data import DataLoader

from lightning_utils._arguments import whole_number
from lightning_utils._requirements import MIXED_IMPORTS, refuse_mixed_imports
from lightning_utils.checkpoints.formats import Format
from lightning_utils.data.facts import Facts
from lightning_utils.data.loading.dataset import BatchedSplit, ImageSplit, Statistics, find_normalization
from lightning_utils.data.loading.loader import Loaders
from lightning_utils.data.loading.samplers import draw_seed
from lightning_utils.data.options import SPLITS, Split, check_options, needs_cpu, options_of
from lightning_utils.data.provenance import Provenance
from lightning_utils.data.sources.store import Store, measure
from lightning_utils.data.splits.plan import plan_splits, resolve_classes
from lightning_utils.data.transforms.usual import Augmentation
from lightning_utils.models.normalize import normalizes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STATE = Format("The checkpoint's DataModule state")


@dataclass(eq=False, repr=False)
class ImageDataModule(LightningDataModule):
    """Labelled images, decoded once and served a whole batch at a time.

    A batch is `(float32 NCHW in [0, 1], int64 labels)`. Nothing needs a manual `prepare_data` or `setup`.

    Args:
        data_dir: The dataset's own folder or its parent, with the archive packed or unpacked.
        batch_size: Images in a batch, on each rank.
        val_split: The fraction or the count of the training set to hold out for validation, in its class
            proportions; 0 for none. By default a tenth, or as much as `val_size` needs.
        classes: Labels or names to keep. They are renumbered from 0 in the order given.
        train_size: Draw this many training images.
        val_size: Draw this many validation images.
        test_size: Draw this many test images.
        stratified: Give a drawn subset equal class counts, within 1. With False, draw freely.
        seed: Fixes the splits and subsets. Order and augmentation follow `seed_everything` instead.
        augment: Apply the dataset's usual augmentation, if it has one, to the training images.
        normalize: Subtract `mean` and divide by `std`, for models that do not do so themselves.
        shuffle: Shuffle the training images anew in each epoch.
        drop_last: Drop the last training batch if it is short.
        train_transforms: A per-image torchvision transform, in place of the built-in augmentation.
        val_transforms: A per-image transform for validation.
        test_transforms: A per-image transform for testing and prediction.
        num_workers: Worker processes. They pay only with per-image transforms.
        download: Download the dataset if it is not in `data_dir`.
        cache_dir: Where decoded images are kept. By default in `data_dir`, or in the user's cache folder
            if that is read-only.
        device: Where batches are made. "auto" is the Trainer's GPU if the images fit easily, else the CPU.
    """

    data_dir: str | PathLike = "data"
    _: KW_ONLY
    batch_size: int = 256
    val_split: int | float | None = None
    classes: Sequence[int | str] | None = None
    train_size: int | None = None
    val_size: int | None = None
    test_size: int | None = None
    stratified: bool = True
    seed: int = 42
    augment: bool = True
    normalize: bool = False
    shuffle: bool = True
    drop_last: bool = False
    train_transforms: Callable | None = None
    val_transforms: Callable | None = None
    test_transforms: Callable | None = None
    num_workers: int = 0
    download: bool = True
    cache_dir: str | PathLike | None = None
    device: str = "auto"

    def __post_init__(self) -> None:
        super().__init__()
        self._run_seed: int | None = None
        self._trained_on: Provenance | None = None
        self.batch_size = whole_number("batch_size", self.batch_size)
        self.num_workers = whole_number("num_workers", self.num_workers, 0)
        self.seed = whole_number("seed", self.seed, 0)
        if self.classes is not None and not isinstance(self.classes, str | int):
            self.classes = self.classes.tolist() if hasattr(self.classes, "tolist") else list(self.classes)
        check_options(self, self._facts)

    # What a dataset provides

    @property
    def _facts(self) -> Facts:
        raise NotImplementedError("Use one of the datasets, or ImageFolderDataModule or TensorDataModule for your own.")

    def _load(self) -> Store:
        raise NotImplementedError

    def _is_at_hand(self) -> bool:
        """Whether the images can be had without a download."""
        return True

    # Facts

    @cached_property
    def _store(self) -> Store:
        return self._load()

    @cached_property
    def _classes(self) -> list[int]:
        if self._facts.class_names is not None:
            return resolve_classes(self.classes, self._facts.class_names)
        return resolve_classes(self.classes, self._store.index.class_names, self._store.index.class_ids)

    @property
    def class_names(self) -> list[str]:
        """The name of each label."""
        names = self._facts.class_names or self._store.index.class_names
        return [names[label] for label in self._classes]

    @property
    def num_classes(self) -> int:
        """The number of labels."""
        if self.classes is not None:
            return len(self.classes)
        if self._facts.num_classes is not None and not self._is_at_hand():
            return self._facts.num_classes
        return len(self._classes)

    @property
    def dims(self) -> tuple[int, int, int]:
        """The channels, height and width of an image, before any per-image transform."""
        return self._facts.dims or self._store.index.dims

    @property
    def in_channels(self) -> int:
        """The channels of an image."""
        return self.dims[0]

    @cached_property
    def _statistics(self) -> Statistics:
        if self._facts.mean is not None and self._facts.std is not None:
            return self._facts.mean, self._facts.std
        return measure(self._store.images, self._rows["train"])

    @property
    def mean(self) -> tuple[float, ...]:
        """Each channel's mean, for pixels in [0, 1]."""
        return tuple(self._statistics[0])

    @property
    def std(self) -> tuple[float, ...]:
        """Each channel's standard deviation, for pixels in [0, 1]."""
        return tuple(self._statistics[1])

    @property
    def is_normalized(self) -> bool:
        """Whether batches leave normalized, by `normalize=True` or by a Normalize among the transforms."""
        return self.normalize or any(find_normalization(self._transform(split)) for split in SPLITS)

    # Splits

    @cached_property
    def _rows(self) -> dict[str, np.ndarray]:
        check_options(self, self._facts)  # again, since one may have been assigned
        return plan_splits(
            self._store.index,
            self._classes,
            val_split=self.val_split,
            test_split=getattr(self, "test_split", None),
            sizes={split: getattr(self, f"{split}_size") for split in SPLITS},
            stratified=self.stratified,
            seed=self.seed,
            by_object=getattr(self, "split_by", None) == "object",
        )

    def _transform(self, split: Split) -> Callable | None:
        return getattr(self, f"{split}_transforms")

    def _split(self, split: Split) -> ImageSplit:
        if split not in SPLITS:
            raise ValueError(f"`split` must be one of {SPLITS}, got {split!r}.")
        index, rows = self._store.index, self._rows[split]
        renumbered = np.zeros(len(index.class_names), np.int64)
        renumbered[self._classes] = np.arange(len(self._classes))
        augmentation = self._facts.augmentation if split == "train" and self.augment else Augmentation()
        normalization = (self.mean, self.std) if self.normalize else None
        return ImageSplit(
            self._store, rows, renumbered[index.labels[rows]], augmentation, self._transform(split), normalization
        )

    @property
    def dataset_train(self) -> ImageSplit:
        """The training images in use, as an ordinary dataset."""
        return self._split("train")

    @property
    def dataset_val(self) -> ImageSplit:
        """The validation images in use."""
        return self._split("val")

    @property
    def dataset_test(self) -> ImageSplit:
        """The test images in use."""
        return self._split("test")

    @property
    def num_samples(self) -> int:
        """The number of training images in use."""
        return len(self._rows["train"])

    def class_counts(self, split: Split = "train") -> torch.Tensor:
        """The number of images of each label in `split`."""
        return torch.bincount(self._split(split).targets, minlength=len(self._classes))

    def show_batch(self, split: Split = "train", *, max_images: int = 32) -> "Figure":
        """Draw a labelled grid of images from `split` as the model gets them, but in their true colours."""
        from lightning_utils.data.preview import show_batch

        images = BatchedSplit(self._filled(split), device=torch.device("cpu"), shared=False)
        batch = images.__getitems__(np.random.RandomState(self.seed).permutation(len(images))[:max_images].tolist())
        mean, std = images.normalization or find_normalization(images.transform) or (None, None)
        return show_batch([batch], class_names=self.class_names, mean=mean, std=std, max_images=max_images)

    def __repr__(self) -> str:
        try:
            sizes = [f"{split}={len(self._rows[split])}" for split in SPLITS] if self._is_at_hand() else None
            details = ", ".join([*sizes, f"num_classes={self.num_classes}"]) if sizes else "not downloaded"
        except (OSError, ValueError, ImportError, NotImplementedError) as error:
            details = f"unusable: {error}"
        return f"{type(self).__name__}({details})"

    __str__ = __repr__

    # Lightning's hooks

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "trainer":  # the only moment before a foreign Trainer fails with "Expected a parent"
            refuse_mixed_imports(self, value)
        super().__setattr__(name, value)
        if name in self.__dataclass_fields__ and name not in ("batch_size", "num_workers"):
            for derived in ("_store", "_classes", "_rows", "_statistics"):
                vars(self).pop(derived, None)

    def __iter__(self) -> NoReturn:
        raise RuntimeError(
            f"A DataModule is not iterable: use `train_dataloader()`. If you gave it to a Trainer: {MIXED_IMPORTS}"
        )

    def prepare_data(self) -> None:
        _ = self._store

    def setup(self, stage: str | None = None) -> None:
        _ = self._rows
        if (trainer := self._running_trainer) is None:
            return
        if stage == "fit":
            self._run_seed, self._trained_on = trainer.strategy.broadcast(draw_seed()), self._provenance()
        if self.is_normalized and normalizes(trainer.lightning_module):
            raise ValueError(
                f"Both {type(self).__name__} and the model normalize, so images would be normalized twice. "
                "Drop `normalize=True` or the Normalize transform, or the model's `mean` and `std`."
            )

    def state_dict(self) -> dict[str, Any]:
        trained_on = self._trained_on and dict(vars(self._trained_on))
        return STATE.stamp({"run_seed": self._run_seed, "trained_on": trained_on})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state_dict = STATE.read(state_dict, f"The checkpoint's {type(self).__name__} state")
        if state_dict["run_seed"] is not None:
            self._run_seed = state_dict["run_seed"]
        if state_dict["trained_on"] is not None:
            self._compare_with(Provenance(**state_dict["trained_on"]))

    def _provenance(self) -> Provenance:
        return Provenance.of(self, self._store.index.labels, self._rows["train"])

    def _compare_with(self, earlier: Provenance) -> None:
        remedy, self._trained_on = earlier.remedy(options_of(self)), earlier
        if (trainer := self._running_trainer) is None:
            conflicts = ["A checkpoint does not restore a DataModule's options."] if remedy else []
        else:
            split = "val" if trainer.state.fn in ("fit", "validate") else "test"
            rows, present = self._rows[split], self._provenance()
            conflicts = list(earlier.conflicts(present, split, rows[rows < self._store.index.num_train]))
            if trainer.state.fn == "fit":
                self._trained_on = present.after(earlier)
        if conflicts:
            rank_zero_warn(" ".join([*conflicts, remedy or "Use the data of that run."]))

    def train_dataloader(self) -> DataLoader:
        seed = self._run_seed if self._running_trainer else None
        return self._loaders.train(self._served("train"), shuffle=self.shuffle, drop_last=self.drop_last, seed=seed)

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        return self._loaders.evaluation(self._served("val")) if len(self._rows["val"]) else []

    def test_dataloader(self) -> DataLoader:
        return self._loaders.evaluation(self._served("test"))

    def predict_dataloader(self) -> DataLoader:
        return self._loaders.prediction(self._served("test"))

    @property
    def _loaders(self) -> Loaders:
        device = "cpu" if needs_cpu(self) else self.device
        return Loaders(self.batch_size, self.num_workers, device, self._running_trainer)

    @property
    def _running_trainer(self) -> Trainer | None:
        return self.trainer if self.trainer is not None and self.trainer.state.status == "running" else None

    def _filled(self, split: Split) -> ImageSplit:
        images = getattr(self, f"dataset_{split}") if split in SPLITS else self._split(split)
        if not isinstance(images, ImageSplit):
            raise TypeError(f"A subclass that replaces `dataset_{split}` must write its own `{split}_dataloader` too.")
        if not len(images):
            raise ValueError(f"The {split} split is empty. Pass a positive `{split}_split`.")
        return images

    def _served(self, split: Split) -> ImageSplit:
        images = self._filled(split)
        if self.is_normalized and not self.normalize and not find_normalization(images.transform):
            raise ValueError(
                f"Another split's transforms normalize, but `{split}_transforms` does not. Give it the same Normalize."
            )
        return images
