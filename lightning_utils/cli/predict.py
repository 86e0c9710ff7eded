"""`predict`: a table of classes, for the test split or for new images."""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lightning_utils._common.batches import class_names_of, images_of, scores_over_views
from lightning_utils._common.errors import MissingFileError, UsageError, warn
from lightning_utils._common.files import open_file
from lightning_utils._common.scores import as_logits, scores_of
from lightning_utils._common.tables import numbered_paths, write_table
from lightning_utils.binary.weights_file import WeightsFile
from lightning_utils.checkpoints.description import Description, Preparation
from lightning_utils.data import Contents, Facts, ImageDataModule, Samples
from lightning_utils.data.preparation import facts_of, printed
from lightning_utils.data.sources.files import Folder
from lightning_utils.data.sources.image_files import images_among, skip_others
from lightning_utils.runs.describe import check_normalization


@dataclass(eq=False, repr=False)
class NewImages(ImageDataModule):
    """Images without labels, as a test split that is prepared as a run's own was."""

    _: KW_ONLY
    files: Sequence[Any] = ()  # their names, or their pixels
    preparation: Any = None

    _minds_copies = False  # nothing is scored

    @property
    def facts(self) -> Facts:
        return facts_of(self.preparation)

    def read(self) -> Contents:
        return Contents(test=Samples(list(self.files), [0] * len(self.files)))


def new_images(
    images: Sequence[Any], preparation: Preparation, file: WeightsFile, configured: Any, cache_dir: str | None
) -> NewImages:
    """A DataModule of `images`, prepared as those of `file` were.

    The `configured` DataModule supplies what a file does not hold: `test_transforms`, the batch size, and a
    `background` or `bits` that the training images did not need.
    """
    transform = getattr(configured, "test_transforms", None) if preparation.test_transforms else None
    if printed(transform) != preparation.test_transforms:
        raise UsageError(
            f"The test images of {file.path} went through {preparation.test_transforms}, which a file cannot hold. "
            f"Pass the run's config, with those `test_transforms`. This one has {printed(transform)}."
        )
    facts = configured.facts if isinstance(configured, ImageDataModule) else Facts("")
    stated = {name: x for name in ("background", "bits") if (x := getattr(facts, name)) is not None}
    data = NewImages(
        ".",
        files=images,
        preparation=replace(preparation, decoding=preparation.decoding | stated),
        normalize=preparation.normalization is not None,
        eval_crops=preparation.eval_crops,
        test_transforms=transform,
        batch_size=getattr(configured, "batch_size", None) or 64,
        cache_dir=cache_dir,
    )
    data._follow(Description(data=preparation), is_new_run=False)
    return data


def preparation_for(file: WeightsFile, configured: Any) -> Preparation:
    """The file's own or, if it has none, that of the config's DataModule, as far as the file agrees with it."""
    if (known := file.description.data) is not None and known.dims is not None:
        return known
    lacking = (
        f"{file.path} does not hold {'' if known else 'the class names, or '}how images are prepared: their size, "
        "channels and normalization. A file of 0.1, of a network alone or of another DataModule does not."
    )
    if not isinstance(configured, ImageDataModule):
        raise UsageError(
            f"{lacking} Describe the training data with one of our DataModules, in `--config` or `--data`."
        )
    try:
        preparation = configured._preparation()
    except OSError as error:
        raise UsageError(f"{lacking} The training data would tell, but is not there: {error}") from error
    if known is not None:
        check_normalization(known, preparation.statistics)
        stated = {name: x for name in known.decoding if (x := getattr(configured.facts, name)) is not None}
        preparation = replace(
            preparation, class_names=known.class_names, decoding=preparation.decoding | known.decoding | stated
        )
    rank_zero_info(f"{lacking} They are taken from the `data` that was given.")
    return preparation


def image_files(paths: Sequence[str], preparation: Preparation) -> list[str]:
    """The files that `--images` names, and those in the folders that it names."""
    if (channels := facts_of(preparation).channels) not in (1, 3):
        raise UsageError(f"The network is for images of {channels} channels, which no image file gives.")
    return [file for path in paths for file in _image_files(Path(path).expanduser())]


def _image_files(path: Path) -> list[str]:
    if path.is_file():
        return [str(path)]
    if not path.is_dir():
        raise MissingFileError(f"`--images` names {path}, which is neither a file nor a folder.")
    folder = Folder(path)
    images = images_among(folder, folder.names)
    skip_others(folder, set(folder.names) - images, images)
    for notice in folder.notices():
        warn(notice)
    if not images:
        raise MissingFileError(f"{path} holds no images that Pillow can read.")
    return [str(path / name) for name in sorted(images)]


def predict_step(model: LightningModule, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
    """For a module without its own. Lightning's would hand `forward` the labels too."""
    return scores_over_views(lambda images: scores_of(model(images)), batch, images_of(batch))[0]


class WritePredictions(BasePredictionWriter):
    """Write each image's class to a CSV file in the run's folder. Outputs that are no scores go to a `.pt` file."""

    def __init__(self, data: Any) -> None:
        super().__init__("epoch")
        self.data = data

    def write_on_epoch_end(
        self, trainer: Trainer, pl_module: LightningModule, predictions: Any, batch_indices: Any
    ) -> None:
        folder = trainer.log_dir or trainer.default_root_dir
        shares = [trainer.strategy.broadcast((predictions, batch_indices), rank) for rank in range(trainer.world_size)]
        if not trainer.is_global_zero:
            return
        batches = [batch for predictions, _ in shares for batch in predictions]
        if len(batch_indices) == 1 and (scores := _scores_in(batches)) is not None:
            indices = [index for _, (order,) in shares for batch in order for index in batch]
            path = numbered_paths(folder, "predictions", ".csv")[-1]
            write_table(path, self._rows(scores, indices if len(indices) == len(scores) else range(len(scores))))
        else:
            with open_file(path := numbered_paths(folder, "predictions", ".pt")[-1], "wb") as file:
                torch.save(batches, file)
        rank_zero_info(f"Predictions are in {path}")

    def _rows(self, scores: Tensor, indices: Sequence[int]) -> list[list[object]]:
        data, is_new = self.data, isinstance(self.data, NewImages)
        is_ours, names = isinstance(data, ImageDataModule), class_names_of(data, count=scores.shape[1])
        targets = data.dataset_test.targets.tolist() if is_ours and not is_new else None
        best = (as_logits(scores) / (data.eval_crops if is_ours else 1)).softmax(1).max(1)
        header: list[object] = ["index", "target", "prediction", "predicted_class", "probability"]
        rows = [[*header, "file"] if is_new else header]
        for index, label, probability in sorted(zip(indices, best.indices.tolist(), best.values.tolist(), strict=True)):
            file = [os.path.normpath(data.files[index])] if is_new else []
            rows.append([index, targets and targets[index], label, names[label], probability, *file])
        return rows


def _scores_in(batches: list[Any]) -> Tensor | None:
    """The scores of all batches as one tensor, or None if the module has returned something else."""
    try:
        scores = [scores_of(batch) for batch in batches]
    except TypeError:
        return None
    are_scores = scores and all(each.ndim == 2 and each.is_floating_point() and each.shape[1] > 1 for each in scores)
    return torch.cat(scores).cpu() if are_scores else None
