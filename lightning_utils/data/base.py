"""The DataModule that all of ours derive from."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch import nn
from torch.utils.data import DataLoader

from lightning_utils._common.arguments import whole_number
from lightning_utils._common.errors import UsageError, WrongStateError, warn
from lightning_utils._common.plain import plain
from lightning_utils._common.requirements import MIXED_IMPORTS, refuse_mixed_imports
from lightning_utils._lightning.names import check_lightning
from lightning_utils.checkpoints.description import KEY, Description, Preparation, preparation_in
from lightning_utils.checkpoints.formats import Format
from lightning_utils.data.facts import Facts, height_and_width
from lightning_utils.data.loading.dataset import ImageSplit, sample_batch
from lightning_utils.data.loading.loader import Loaders
from lightning_utils.data.loading.samplers import draw_seed
from lightning_utils.data.options import SPLITS, Split, check_options, is_setting, needs_cpu
from lightning_utils.data.pixels import Statistics, measure
from lightning_utils.data.preparation import preparation_of
from lightning_utils.data.preview import show_batch
from lightning_utils.data.provenance import Provenance
from lightning_utils.data.serving import Serving, augmenting_transforms
from lightning_utils.data.sources.cache import Cache
from lightning_utils.data.sources.contents import Contents
from lightning_utils.data.sources.load import load
from lightning_utils.data.sources.store import Store
from lightning_utils.data.splits.cut import Plan, resolve_classes
from lightning_utils.data.transforms.inspection import find_normalization
from lightning_utils.functional import tensor_digest
from lightning_utils.models.normalize import normalizes

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _with_description(old: dict[str, Any]) -> dict[str, Any]:
    return {**old, KEY: Description(data=preparation_in(old)).stored()}


STATE = Format("The checkpoint's DataModule state", [lambda old: {**old, "preparation": None}, _with_description])
# The options that decide what a run trains on. A checkpoint notes them, together with those that a subclass adds.
_NOTED_OPTIONS = (
    "classes",
    "fold",
    "normalize",
    "seed",
    "stratified",
    "test_split",
    "train_size",
    "val_size",
    "val_split",
)
# The options that decide which files are read, so that a change of one loads the images again.
_READING_OPTIONS = ("data_dir", "cache_dir", "download", "val_split")


@dataclass(eq=False, repr=False)
class ImageDataModule(LightningDataModule):
    """Labelled images, decoded once and served a whole batch at a time.

    A batch is `(float32 NCHW in [0, 1], int64 labels)`. Nothing needs a manual `prepare_data` or `setup`.

    To add a dataset, derive from this class, state its `facts` and define `read`.

    Args:
        data_dir: The dataset's own folder or its parent, with the archive packed or unpacked.
        batch_size: Images in a batch, on each rank.
        val_split: The fraction or the count of the training set to hold out for validation, in its class
            proportions; 0 for none. By default a tenth, or as much as `val_size` needs. "folder" takes the
            validation images that come with the data.
        test_split: The fraction or the count to hold out for testing, if the data has no test images.
        fold: `(k, n)` validates on fold k, counted from 0, of n stratified folds of the training set.
        train_indices: Train on exactly these images of the training set.
        val_indices: Validate on these, of the data's validation images or else of the training set.
        test_indices: Test on these, of the data's test images or else of the training set.
        classes: Labels or names to keep. They are renumbered from 0 in the order given.
        train_size: Draw this many training images.
        val_size: Draw this many validation images.
        test_size: Draw this many test images.
        stratified: Give a drawn subset equal class counts, within 1. With False, draw freely.
        seed: Fixes the splits and subsets. Order and augmentation follow `seed_everything` instead.
        augment: torchvision's transforms and BatchTransforms, as a list or a `Compose`, which run on whole training
            batches with a draw for each image. True is the dataset's usual augmentation, if it has one.
        eval_crops: Evaluate on each image and its mirror (2), on five crops (5), or on both (10). The images of a
            batch are then `(N, crops, C, H, W)`.
        return_index: Add each image's position in its split to the batch, after the labels.
        normalize: Subtract `mean` and divide by `std`, for models that do not do so themselves.
        shuffle: Shuffle the training images anew in each epoch.
        drop_last: Drop the last training batch if it is short.
        train_transforms: A per-image torchvision transform, in place of the built-in augmentation.
        val_transforms: A per-image transform for validation.
        test_transforms: A per-image transform for testing and prediction.
        num_workers: Worker processes. They pay only with per-image transforms.
        download: Download the dataset if it is not in `data_dir`.
        cache_dir: Where decoded images are kept. By default in the user's cache folder.
        device: Where batches are made. "auto" is the Trainer's GPU if the images fit easily, else the CPU.

    >>> import torch
    >>> from lightning_utils.data import Contents, Facts, Samples
    >>> class Noise(ImageDataModule):
    ...     facts = Facts("noise", class_names=("even", "odd"))
    ...
    ...     def read(self):
    ...         return Contents(train=Samples(torch.rand(100, 3, 8, 8), torch.arange(100) % 2))
    >>> Noise(test_split=0.2).class_counts("train").tolist()
    [36, 36]
    """

    data_dir: str | PathLike = "data"
    _: KW_ONLY
    batch_size: int = 256
    val_split: int | float | Literal["folder"] | None = None
    test_split: int | float | None = None
    fold: tuple[int, int] | None = None
    train_indices: Sequence[int] | None = None
    val_indices: Sequence[int] | None = None
    test_indices: Sequence[int] | None = None
    classes: Sequence[str | int] | None = None
    train_size: int | None = None
    val_size: int | None = None
    test_size: int | None = None
    stratified: bool = True
    seed: int = 42
    augment: bool | Sequence[nn.Module | Callable] | nn.Module | Callable = True
    eval_crops: int = 1
    return_index: bool = False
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
        self._preparation: Preparation | None = None
        self._labels: dict[str, Any] = {}  # of each split, with the user's edits
        self.batch_size = whole_number("batch_size", self.batch_size)
        self.num_workers = whole_number("num_workers", self.num_workers, 0)
        self.seed = whole_number("seed", self.seed, 0)
        if self.classes is not None and not isinstance(self.classes, str | int):
            self.classes = self.classes.tolist() if hasattr(self.classes, "tolist") else list(self.classes)
        check_options(self)

    # What a dataset provides

    @property
    def facts(self) -> Facts:
        """What is known of the dataset before any file is read. A subclass may set it as a class attribute."""
        return Facts(type(self).__name__)

    def read(self) -> Contents:
        """Return the dataset's images and labels. A subclass defines it, and it is called when they are needed."""
        raise NotImplementedError(
            "Use one of the datasets, or ImageFolderDataModule, DatasetDataModule or TensorDataModule for your own. "
            "A subclass of ImageDataModule must define `read`."
        )

    def _load(self) -> tuple[Store, list[str]]:
        """The images, and what the user should know of them."""
        return load(self.read(), self.facts, self._cache)

    def _needs_no_download(self) -> bool:
        """Whether the images can be had without a download."""
        return True

    @property
    def _cache(self) -> Cache:
        cache_dir = None if self.cache_dir is None else Path(self.cache_dir).expanduser().resolve()
        return Cache(Path(self.data_dir).expanduser().resolve(), cache_dir)

    def _own_options(self) -> dict[str, Any]:
        """The public attributes that a subclass has added."""
        common = ImageDataModule.__dataclass_fields__.keys() | vars(LightningDataModule()).keys()
        return {name: value for name, value in vars(self).items() if name not in common and not name.startswith("_")}

    # The images

    @cached_property
    def _store(self) -> Store:
        store, notices = self._load()
        for notice in notices:
            warn(notice)
        return store

    @cached_property
    def _classes(self) -> list[int]:
        """The dataset's own label for each class in use."""
        if self.facts.class_names is not None:
            return resolve_classes(self.classes, self.facts.class_names)
        return resolve_classes(self.classes, self._store.index.class_names, self._store.index.class_ids)

    @property
    def class_names(self) -> list[str]:
        """The name of each label."""
        names = self.facts.class_names or self._store.index.class_names
        return [names[label] for label in self._classes]

    @property
    def num_classes(self) -> int:
        """The number of labels."""
        if self.classes is not None:
            return len(self.classes)
        if self.facts.num_classes is not None and not self._needs_no_download():
            return self.facts.num_classes
        return len(self._classes)

    @property
    def dims(self) -> tuple[int, int, int]:
        """The channels, height and width of an image, before any transform."""
        channels, size = self.facts.channels, self.facts.image_size
        return (channels or self._store.images.shape[1], *height_and_width(size or self._store.images.shape[2:]))

    @property
    def in_channels(self) -> int:
        """The channels of an image."""
        return self.dims[0]

    @cached_property
    def _statistics(self) -> Statistics:
        if self.facts.mean is not None and self.facts.std is not None:
            return self.facts.mean, self.facts.std
        if not len(self._rows["train"]):
            raise UsageError(
                "There are no training images to measure `mean` and `std` on. Use those that the network was trained "
                "with: in the model, or as a Normalize in `test_transforms`."
            )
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
        transforms = [augmenting_transforms(self), *(getattr(self, f"{split}_transforms") for split in SPLITS)]
        return self.normalize or any(map(find_normalization, transforms))

    # Splits

    @cached_property
    def _rows(self) -> dict[str, np.ndarray]:
        """For each split, its rows in the store."""
        check_options(self)  # an option may have been assigned since `__post_init__`
        index, is_given = self._store.index, self.test_split != type(self).test_split
        if is_given and self.test_split and (len(index.own_rows()["test"]) or self.test_indices is not None):
            warn(f"`test_split={self.test_split}` holds nothing out, since the test images are given.")
        return Plan(
            index=index,
            classes=self._classes,
            val_split=self.val_split,
            test_split=self.test_split if index.num_train else None,
            is_test_split_given=is_given,
            fold=self.fold,
            indices={split: getattr(self, f"{split}_indices") for split in SPLITS},
            sizes={split: getattr(self, f"{split}_size") for split in SPLITS},
            stratified=self.stratified,
            seed=self.seed,
        ).rows()

    @cached_property
    def _serving(self) -> Serving:
        return Serving(self, self._store, self._rows, self._classes, self._labels)

    @property
    def dataset_train(self) -> ImageSplit:
        """The training images in use, as an ordinary dataset."""
        return self._serving.split("train")

    @property
    def dataset_val(self) -> ImageSplit:
        """The validation images in use."""
        return self._serving.split("val")

    @property
    def dataset_test(self) -> ImageSplit:
        """The test images in use."""
        return self._serving.split("test")

    @property
    def num_samples(self) -> int:
        """The number of training images in use."""
        return len(self._rows["train"])

    def class_counts(self, split: Split = "train") -> torch.Tensor:
        """The number of images of each label in `split`."""
        return torch.bincount(self._serving.split(split).targets, minlength=len(self._classes))

    def show_batch(self, split: Split = "train", *, max_images: int = 32) -> "Figure":
        """Draw a labelled grid of images from `split` as the model gets them, but in their true colours."""
        images = self._serving.checked(split)
        mean, std = images.statistics or (None, None)
        batch = sample_batch(images, whole_number("max_images", max_images), self.seed)
        return show_batch([batch], class_names=self.class_names, mean=mean, std=std, max_images=max_images)

    def __repr__(self) -> str:
        try:
            sizes = [f"{split}={len(self._rows[split])}" for split in SPLITS] if self._needs_no_download() else None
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
            # Forget the cached properties that depend on the option. A subclass's own may change what is read.
            if name in _READING_OPTIONS or name not in ImageDataModule.__dataclass_fields__:
                vars(self).pop("_store", None)
            for derived in ("_classes", "_rows", "_statistics", "_serving"):
                vars(self).pop(derived, None)

    def __iter__(self) -> NoReturn:
        raise WrongStateError(
            f"A DataModule is not iterable: use `train_dataloader()`. If you gave it to a Trainer: {MIXED_IMPORTS}"
        )

    def prepare_data(self) -> None:
        _ = self._store

    def setup(self, stage: str | None = None) -> None:
        _ = self._rows
        if (trainer := self._running_trainer) is None:
            return
        check_lightning(trainer, "progress")
        if not needs_cpu(self):  # Lightning would advise more workers, which only slow whole batches down
            warnings.filterwarnings("ignore", r"The '\w+' does not have many workers")
        if stage == "fit":
            self._run_seed, self._trained_on = trainer.strategy.broadcast(draw_seed()), self._provenance()
            self._preparation = preparation_of(self)
        if self.is_normalized and normalizes(trainer.lightning_module):
            raise UsageError(
                f"Both {type(self).__name__} and the model normalize, so images would be normalized twice. "
                "Drop `normalize=True` or the Normalize transform, or the model's `mean` and `std`."
            )

    def state_dict(self) -> dict[str, Any]:
        trained_on = self._trained_on and dict(vars(self._trained_on))
        description = Description(data=self._preparation).stored()
        return STATE.stamp({"run_seed": self._run_seed, "trained_on": trained_on, KEY: description})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state_dict = STATE.read(state_dict, f"The checkpoint's {type(self).__name__} state")
        if state_dict["run_seed"] is not None:
            self._run_seed = state_dict["run_seed"]
        self._preparation = self._preparation or preparation_in(state_dict)
        if state_dict["trained_on"] is not None:
            self._compare_with(Provenance(**state_dict["trained_on"]))

    def _settings(self) -> dict[str, Any]:
        """The options, and a digest of the rows and labels that they select for training."""
        options = {name: getattr(self, name) for name in ImageDataModule.__dataclass_fields__}
        own = {name: value for name, value in self._own_options().items() if is_setting(plain(value))}
        rows = self._rows["train"]
        selected = tensor_digest([torch.tensor(rows), self._serving.split("train").targets])
        return {**options, **own, "training_set": f"{len(rows)} images, {selected[:8]}"}

    def _provenance(self) -> Provenance:
        return Provenance.of(self, self._noted_options(), self._store.index.labels, self._rows["train"])

    def _noted_options(self) -> dict[str, Any]:
        own = {name: value for name, value in self._own_options().items() if is_setting(value)}
        return {
            name: list(x) if isinstance(x := plain(value), tuple) else x
            for name, value in ({name: getattr(self, name) for name in _NOTED_OPTIONS} | own).items()
        }

    def _compare_with(self, earlier: Provenance) -> None:
        """Warn if a score on this data would mislead for a checkpoint that was trained on the `earlier` data."""
        remedy, self._trained_on = earlier.remedy(self._noted_options()), earlier
        if (trainer := self._running_trainer) is None:
            conflicts = ["A checkpoint does not restore a DataModule's options."] if remedy else []
        else:
            split = "val" if trainer.state.fn in ("fit", "validate") else "test"
            rows, present = self._rows[split], self._provenance()
            if present.normalized != earlier.normalized:
                raise UsageError(
                    f"The images are {'' if present.normalized else 'not '}normalized, unlike in the checkpoint's run. "
                    f"{remedy or 'Give them the transforms of that run.'}"
                )
            conflicts = list(earlier.conflicts(present, split, rows[rows < self._store.index.num_train]))
            if trainer.state.fn == "fit":
                self._trained_on = present.after(earlier)
        if conflicts:
            warn(" ".join([*conflicts, remedy or "Use the data of that run."]))

    def train_dataloader(self) -> DataLoader:
        seed = self._run_seed if self._running_trainer else None
        return self._loaders.train(
            self._serving.for_loader("train"), shuffle=self.shuffle, drop_last=self.drop_last, seed=seed
        )

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        return self._loaders.evaluation(self._serving.for_loader("val")) if len(self._rows["val"]) else []

    def test_dataloader(self) -> DataLoader:
        return self._loaders.evaluation(self._serving.for_loader("test"))

    def predict_dataloader(self) -> DataLoader:
        return self._loaders.prediction(self._serving.for_loader("test"))

    @property
    def _loaders(self) -> Loaders:
        device = "cpu" if needs_cpu(self) else self.device
        return Loaders(self.batch_size, self.num_workers, device, self._running_trainer)

    @property
    def _running_trainer(self) -> Trainer | None:
        return self.trainer if self.trainer is not None and self.trainer.state.status == "running" else None
