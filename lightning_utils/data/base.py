"""The DataModule that all of ours derive from."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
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
from lightning_utils._common.errors import UsageError, WrongStateError, WrongTypeError, warn
from lightning_utils._common.plain import plain
from lightning_utils._common.requirements import MIXED_IMPORTS, refuse_mixed_imports
from lightning_utils._lightning.names import check_lightning
from lightning_utils.checkpoints.description import Description, Preparation
from lightning_utils.checkpoints.formats import Format
from lightning_utils.data.facts import Facts, height_and_width
from lightning_utils.data.loading.dataset import ImageSplit, sample_batch
from lightning_utils.data.loading.loader import Loaders
from lightning_utils.data.loading.samplers import draw_seed
from lightning_utils.data.options import SPLITS, ServingOptions, Split, SplitOptions, is_setting
from lightning_utils.data.pixels import Statistics, measure
from lightning_utils.data.preparation import preparation_of
from lightning_utils.data.preview import show_batch
from lightning_utils.data.provenance import Inherited, Provenance, changed_options
from lightning_utils.data.serving import Serving, Targets
from lightning_utils.data.sources.cache import Cache
from lightning_utils.data.sources.contents import Contents
from lightning_utils.data.sources.load import load
from lightning_utils.data.sources.store import Store
from lightning_utils.data.splits.classes import resolve_classes
from lightning_utils.data.splits.cut import Cutter, Splits
from lightning_utils.data.transforms.views import Sizing
from lightning_utils.functional import tensor_digest
from lightning_utils.models.normalize import seems_to_normalize
from lightning_utils.runs.describe import DescribeRun

if TYPE_CHECKING:
    from matplotlib.figure import Figure


# Before version 3, it also held what a checkpoint's description now does.
STATE = Format(
    "The checkpoint's DataModule state",
    [
        lambda old: old,
        lambda old: {"run_seed": old["run_seed"], "options": (old["trained_on"] or {}).get("options", {})},
    ],
)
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
_READING_OPTIONS = ("data_dir", "cache_dir", "download", "val_split", "val_indices", "fold")


@dataclass(eq=False, repr=False)
class ImageDataModule(LightningDataModule):
    """Labelled images, decoded once and served a whole batch at a time.

    A batch is `(float32 NCHW in [0, 1], int64 labels)`. Nothing needs a manual `prepare_data` or `setup`.

    To add a dataset, derive from this class, state its `facts` and define `read`.

    Args:
        data_dir: The dataset's own folder or its parent, with the archive packed or unpacked.
        batch_size: Images in a batch, on each rank.
        val_split: The fraction or the count of the training set to hold out for validation, in its class
            proportions; 0 for none. By default the data's own validation images, or else a tenth, or as much as
            `val_size` needs. "folder" insists on the data's own.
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

    _minds_copies = True  # the named datasets keep their released splits, though some have an image twice

    def __post_init__(self) -> None:
        super().__init__()
        self._run_seed: int | None = None
        self._inherited = Inherited()
        self._edited_targets: dict[str, Targets] = {}
        self.batch_size = whole_number("batch_size", self.batch_size)
        self.num_workers = whole_number("num_workers", self.num_workers, 0)
        self.seed = whole_number("seed", self.seed, 0)
        if isinstance(self.classes, str | int):
            raise WrongTypeError(f"`classes` must be a list of labels or names, as in [{self.classes!r}].")
        if self.classes is not None:
            self.classes = self.classes.tolist() if hasattr(self.classes, "tolist") else list(self.classes)
        _ = self._split_options, self._loaders, self.facts.class_names and self._classes  # which check themselves

    @property
    def _split_options(self) -> SplitOptions:
        return SplitOptions(
            val_split=self.val_split,
            test_split=self.test_split,
            is_test_split_given=self.test_split != type(self).test_split,
            fold=self.fold,
            indices={"train": self.train_indices, "val": self.val_indices, "test": self.test_indices},
            sizes={"train": self.train_size, "val": self.val_size, "test": self.test_size},
            stratified=self.stratified,
            seed=self.seed,
        )

    @property
    def _serving_options(self) -> ServingOptions:
        return ServingOptions(
            augment=self.augment,
            usual_augmentation=self.facts.augmentation,
            transforms={"train": self.train_transforms, "val": self.val_transforms, "test": self.test_transforms},
            normalize=self.normalize,
            eval_crops=self.eval_crops,
            return_index=self.return_index,
        )

    @property
    def _loaders(self) -> Loaders:
        needs_cpu = self._serving_options.are_per_image or self.num_workers > 0
        return Loaders(self.batch_size, self.num_workers, self.device, needs_cpu, self._running_trainer)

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

    def _load(self, facts: Facts) -> Store:
        return load(self.read(), facts, self._cache)

    def _needs_no_download(self) -> bool:
        """Whether the images can be had without a download."""
        return True

    @property
    def _cache(self) -> Cache:
        cache_dir = None if self.cache_dir is None else Path(self.cache_dir).expanduser().resolve()
        return Cache(Path(self.data_dir).expanduser().resolve(), cache_dir)

    def _plain_options(self, *names: str) -> dict[str, Any]:
        """Those of `names`, and the public attributes that a subclass has added, as far as they are no data."""
        common = ImageDataModule.__dataclass_fields__.keys() | vars(LightningDataModule()).keys()
        own = {name: x for name, x in vars(self).items() if name not in common and name[0] != "_" and is_setting(x)}
        options = plain({name: getattr(self, name) for name in names} | own)
        return {name: list(value) if isinstance(value, tuple) else value for name, value in options.items()}

    # The images

    @cached_property
    def _store(self) -> Store:
        store = self._load(replace(self.facts, **self._inherited.decoding))
        for notice in store.notices + store.remarks.notices():
            warn(notice)
        return store

    @cached_property
    def _classes(self) -> list[int]:
        """The dataset's own label for each class in use."""
        if self.facts.class_names is not None:
            return resolve_classes(self.classes, self.facts.class_names)
        return resolve_classes(self.classes, self._store.index.class_names, self._store.index.class_ids)

    @property
    def _own_names(self) -> list[str]:
        names = self.facts.class_names or self._store.index.class_names
        return [names[label] for label in self._classes]

    @property
    def class_names(self) -> list[str]:
        """The name of each label. Once a trained network has been scored on this data, the labels are its own."""
        return list(self._inherited.class_names or self._own_names)

    @property
    def num_classes(self) -> int:
        """The number of labels."""
        if chosen := self._inherited.class_names or self.classes:
            return len(chosen)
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
        return self._serving_options.is_normalized

    # Splits

    @cached_property
    def _cut_splits(self) -> Splits:
        copies: Any = "dropped" if self._inherited.is_cut_as_0_2 else "kept together"
        cutter = Cutter(self._store, self._classes, self._split_options, copies if self._minds_copies else "ignored")
        return cutter.splits()

    @property
    def _rows(self) -> dict[str, np.ndarray]:
        return self._cut_splits.rows

    @cached_property
    def _serving(self) -> Serving:
        inherited, labels = self._inherited, np.zeros(len(self._store.index.class_names), np.int64)
        labels[self._classes] = inherited.labels or range(len(self._classes))
        return Serving(
            options=self._serving_options,
            store=self._store,
            rows=self._rows,
            labels=labels,
            num_classes=len(inherited.class_names or self._classes),
            size=self.dims[1:],
            measured=(self.mean, self.std) if self.normalize else None,
            trained_sizing=Sizing(**inherited.sizing) if inherited.sizing else None,
            targets=self._edited_targets,
        )

    def _served_split(self, name: Split) -> ImageSplit:
        self._store.remarks.check()
        return self._serving.split(name)

    def _checked_split(self, name: Split) -> ImageSplit:
        split = getattr(self, f"dataset_{name}") if name in SPLITS else self._served_split(name)
        if not isinstance(split, ImageSplit):
            raise WrongTypeError(
                f"A subclass that replaces `dataset_{name}` must write its own `{name}_dataloader` too."
            )
        self._serving.check(name, split)
        return split

    @property
    def dataset_train(self) -> ImageSplit:
        """The training images in use, as an ordinary dataset."""
        return self._served_split("train")

    @property
    def dataset_val(self) -> ImageSplit:
        """The validation images in use."""
        return self._served_split("val")

    @property
    def dataset_test(self) -> ImageSplit:
        """The test images in use."""
        return self._served_split("test")

    @property
    def num_samples(self) -> int:
        """The number of training images in use."""
        return len(self._rows["train"])

    def class_counts(self, split: Split = "train") -> torch.Tensor:
        """The number of images of each label in `split`."""
        return torch.bincount(self._serving.split(split).targets, minlength=self._serving.num_classes)

    def show_batch(self, split: Split = "train", *, max_images: int = 32) -> "Figure":
        """Draw a labelled grid of images from `split` as the model gets them, but in their true colours."""
        images = self._checked_split(split)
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
            self._forget(with_images=name in _READING_OPTIONS or name not in ImageDataModule.__dataclass_fields__)
            if name == "classes" and "_inherited" in vars(self):
                self._inherited = replace(self._inherited, class_names=None, labels=None)

    def _forget(self, *, with_images: bool) -> None:
        for derived in ("_classes", "_cut_splits", "_statistics", "_serving"):
            vars(self).pop(derived, None)
        if with_images:
            vars(self).pop("_store", None)

    def __iter__(self) -> NoReturn:
        raise WrongStateError(
            f"A DataModule is not iterable: use `train_dataloader()`. If you gave it to a Trainer: {MIXED_IMPORTS}"
        )

    def prepare_data(self) -> None:
        _ = self._store

    def setup(self, stage: str | None = None) -> None:
        if (trainer := self._running_trainer) is None:
            self._served_split("train")
            return
        check_lightning(trainer, "progress")
        self._follow(Description(), is_new_run=True)
        if DescribeRun.find(trainer) is None:
            trainer.callbacks.append(DescribeRun())  # type: ignore[attr-defined]
        if not self._loaders.needs_cpu:  # Lightning would advise more workers, which only slow whole batches down
            warnings.filterwarnings("ignore", r"The '\w+' does not have many workers")
        if stage == "fit":
            self._run_seed = trainer.strategy.broadcast(draw_seed())
        if self.is_normalized and seems_to_normalize(trainer.lightning_module):
            raise UsageError(
                f"Both {type(self).__name__} and the model normalize, so images would be normalized twice. "
                "Drop `normalize=True` or the Normalize transform, or the model's `mean` and `std`."
            )

    def state_dict(self) -> dict[str, Any]:
        return STATE.stamp({"run_seed": self._run_seed, "options": self._plain_options(*_NOTED_OPTIONS)})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = STATE.read(state_dict, f"The checkpoint's {type(self).__name__} state")
        if state["run_seed"] is not None:
            self._run_seed = state["run_seed"]
        stored = {name: value for name, value in state["options"].items() if name in self.__dataclass_fields__}
        if not self._running_trainer and (changed := changed_options(stored, self._plain_options(*_NOTED_OPTIONS))):
            raise UsageError(f"A checkpoint does not restore a DataModule's options. Pass those of its run: {changed}.")

    def train_dataloader(self) -> DataLoader:
        trainer = self._running_trainer
        if trainer is not None and trainer.enable_validation:  # which may first come after hours
            self._to_score("val")
        self._follow_the_trainer()
        seed = self._run_seed if trainer else None
        return self._loaders.train(
            self._checked_split("train"), shuffle=self.shuffle, drop_last=self.drop_last, seed=seed
        )

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        return [] if (split := self._to_score("val")) is None else self._loaders.evaluation(split)

    def test_dataloader(self) -> DataLoader:
        return self._loaders.evaluation(self._to_score("test") or self._checked_split("test"))

    def predict_dataloader(self) -> DataLoader:
        return self._loaders.prediction(self._to_score("test") or self._checked_split("test"))

    @property
    def _running_trainer(self) -> Trainer | None:
        return self.trainer if self.trainer is not None and self.trainer.state.status == "running" else None

    # The run, and the earlier training of its weights

    def _to_score(self, name: Split) -> ImageSplit | None:
        """The split, unless it is empty."""
        provenance = self._provenance(self._follow_the_trainer())
        if not len(self._rows[name]):
            return None
        provenance.check_unseen(name, self._cut_splits, reports=self._minds_copies)
        if not self._serving_options.are_per_image and self.trainer is not None and self.trainer.state.fn != "fit":
            provenance.check_needs_no_transform()
        return self._checked_split(name)

    def _provenance(self, known: Description) -> Provenance:
        return Provenance(known, self._store, self._classes, self._own_names, self._plain_options(*_NOTED_OPTIONS))

    def _follow_the_trainer(self) -> Description:
        """Follow what a running Trainer knows of the weights, and return that."""
        if (trainer := self._running_trainer) is None or (run := DescribeRun.find(trainer)) is None:
            return Description()
        self._follow(run.known, is_new_run=trainer.state.fn == "fit" and not run.is_resumed)
        return run.known

    def _follow(self, known: Description, *, is_new_run: bool) -> None:
        before = self._inherited
        self._inherited = self._provenance(known).inherited(before, self.facts, self.dims, is_new_run=is_new_run)
        if self._inherited != before:
            self._forget(with_images=self._inherited.changes_the_images(before, self._store))

    def _description(self) -> Description:
        """What a fit on this data makes of the weights."""
        trained_on = self._provenance(self._follow_the_trainer()).after(self._cut_splits, self._inherited)
        return Description(data=self._preparation(), trained_on=trained_on)

    def _preparation(self) -> Preparation:
        facts, serving = replace(self.facts, **self._inherited.decoding), self._serving
        preparation = preparation_of(
            serving.split("test"), facts, self.dims, list(map(str, self.class_names)), serving.sizing
        )
        return replace(preparation, is_normalized=self.is_normalized)

    def _settings(self) -> dict[str, Any]:
        """The options, and a digest of the rows and labels that they select for training."""
        options = {name: getattr(self, name) for name in ImageDataModule.__dataclass_fields__}
        rows = self._rows["train"]
        selected = tensor_digest([torch.tensor(rows), self._serving.split("train").targets])
        return {**options, **self._plain_options(), "training_set": f"{len(rows)} images, {selected[:8]}"}
