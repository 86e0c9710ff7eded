"""Which classes a classifier confuses, and on which images."""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader, rank_zero_info
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.utils.data import DistributedSampler, SequentialSampler

from lightning_utils._common.arguments import whole_number
from lightning_utils._common.batches import class_names_of, images_and_labels, scores_over_views
from lightning_utils._common.errors import UsageError, WrongTypeError
from lightning_utils._common.files import open_file
from lightning_utils._common.pictures import draw_grid, shortened
from lightning_utils._common.requirements import refuse_mixed_imports
from lightning_utils._common.scores import as_logits, scores_of
from lightning_utils._common.tables import numbered_paths, write_table
from lightning_utils.metrics.counts import checked_labels


@dataclass(frozen=True)
class _Mistake:
    index: int | None
    target: int
    prediction: int
    probability: float
    image: Tensor


@dataclass
class _Tally:
    """One rank's results on one loader."""

    classes: int = 0
    targets: list[int] = field(default_factory=list)
    predictions: list[int] = field(default_factory=list)  # -1 for scores with a NaN
    mistakes: list[_Mistake] = field(default_factory=list)


class ConfusionReport(Callback):
    """After `test`, write the confusion matrix, a table by class and the most confident mistakes.

    They go into the folder `confusion` in the run's folder, or `confusion.1` and so on beside an earlier one:
    `matrix.csv`, `matrix.png`, `per_class.csv`, `mistakes.csv` and `mistakes.png`. The module's `forward` must map
    images to scores, and runs once more on each batch.

    Args:
        class_names: A name for each label. By default those of the DataModule or the dataset.
        max_mistakes: How many mistakes to list and draw.

    >>> from lightning.pytorch import Trainer
    >>> trainer = Trainer(callbacks=[ConfusionReport(class_names=["cat", "dog"], max_mistakes=16)])
    """

    def __init__(self, *, class_names: Sequence[str] | None = None, max_mistakes: int = 32) -> None:
        self.class_names = None if class_names is None else [str(name) for name in class_names]
        self.max_mistakes = whole_number("max_mistakes", max_mistakes)
        self._tallies: list[_Tally] = []
        self._orders: list[Iterator[tuple[int | None, bool]]] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        refuse_mixed_imports(self, trainer)
        if not is_overridden("forward", pl_module):
            raise WrongTypeError(
                f"ConfusionReport needs {type(pl_module).__name__} to have a `forward` from images to scores."
            )

    def on_test_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._orders = [_order_of(loader) for loader in _loaders(trainer)]
        self._tallies = [_Tally() for _ in self._orders]

    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        images, labels = images_and_labels(batch, "ConfusionReport")
        if not len(images):
            return
        with trainer.precision_plugin.forward_context():
            summed, views = scores_over_views(lambda x: as_logits(scores_of(pl_module(x))), batch, images)
        tally, places = self._tallies[dataloader_idx], itertools.islice(self._orders[dataloader_idx], len(images))
        tally.classes = summed.shape[1]
        predictions = summed.argmax(1).masked_fill(summed.isnan().any(1), -1)
        results = torch.stack([labels.float(), predictions.float(), (summed / views).softmax(1).amax(1).float()], 1)
        found = []
        for image, result, (index, is_first_visit) in zip(images, results.tolist(), places, strict=True):
            target, prediction, probability = result
            if is_first_visit:
                tally.targets.append(int(target))
                tally.predictions.append(int(prediction))
            if is_first_visit and prediction not in (target, -1):
                found.append(_Mistake(index, int(target), int(prediction), probability, image))
        tally.mistakes = [_on_the_host(each) for each in self._most_confident(tally.mistakes + found)]

    def _most_confident(self, mistakes: list[_Mistake]) -> list[_Mistake]:
        return sorted(mistakes, key=lambda each: (-each.probability, each.index or 0))[: self.max_mistakes]

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        by_rank = [trainer.strategy.broadcast(self._tallies, rank) for rank in range(trainer.world_size)]
        root, self._orders, self._tallies = trainer.log_dir or trainer.default_root_dir, [], []
        if not trainer.is_global_zero:
            return
        for loader, *tallies in zip(_loaders(trainer), *by_rank, strict=True):
            if not (classes := max(tally.classes for tally in tallies)):
                continue
            dataset = getattr(loader, "dataset", None)
            names = self.class_names or class_names_of(getattr(trainer, "datamodule", None), dataset, count=classes)
            if len(names) != classes:
                raise UsageError(f"ConfusionReport has {len(names)} `class_names`, but there are {classes} scores.")
            folder = numbered_paths(root, "confusion")[-1]
            _write_counts(folder, names, tallies)
            mistakes = self._most_confident([x for each in tallies for x in each.mistakes])
            _write_mistakes(folder, names, mistakes, dataset)
            rank_zero_info(f"The confusion report is in {folder}")


def _loaders(trainer: Trainer) -> list[Any]:
    return CombinedLoader(trainer.test_dataloaders, "sequential").flattened


def _order_of(loader: Any) -> Iterator[tuple[int | None, bool]]:
    """For each sample in turn: its index in the dataset where that can be known, and whether it is no repeat."""
    sampler = getattr(loader, "sampler", None)
    if not isinstance(sampler, SequentialSampler | DistributedSampler) or loader.batch_size is None:
        return itertools.repeat((None, True))
    # torch's sampler deals the samples out in turn, and repeats some to give all ranks as many. Ours pads with -1.
    rank, ranks = getattr(sampler, "rank", 0), getattr(sampler, "num_replicas", 1)
    indices = [index for index in sampler if index >= 0]
    total = len(sampler.dataset) if isinstance(sampler, DistributedSampler) else len(indices)  # type: ignore[arg-type]
    return iter([(index, place * ranks + rank < total) for place, index in enumerate(indices)])


def _on_the_host(mistake: _Mistake) -> _Mistake:
    """`mistake` with a copy of its image on the CPU, which does not keep the whole batch in memory."""
    return replace(mistake, image=mistake.image.to("cpu", torch.float32, copy=True))


def _write_counts(folder: str, names: list[str], tallies: Sequence[_Tally]) -> None:
    from lightning_utils.metrics.plot import draw_confusion

    targets = np.array([target for tally in tallies for target in tally.targets])
    predictions = np.array([prediction for tally in tallies for prediction in tally.predictions])
    checked_labels("target", torch.from_numpy(targets), len(names))
    matrix, has_no_nan = np.zeros((len(names), len(names)), np.uint32), predictions >= 0
    np.add.at(matrix, (targets[has_no_nan], predictions[has_no_nan]), 1)  # the others count as misses
    rows = ([name, *counts.tolist()] for name, counts in zip(names, matrix, strict=True))
    write_table(os.path.join(folder, "matrix.csv"), itertools.chain([["target / predicted", *names]], rows))
    images, predicted, correct = np.bincount(targets, minlength=len(names)), matrix.sum(0), matrix.diagonal()
    columns = {"images": images, "predicted": predicted, "correct": correct}
    columns |= {"precision": correct / np.maximum(predicted, 1), "recall": correct / np.maximum(images, 1)}
    by_class = zip(range(len(names)), names, *(column.tolist() for column in columns.values()), strict=True)
    write_table(os.path.join(folder, "per_class.csv"), [["label", "class", *columns], *by_class])
    _save(draw_confusion(matrix, names, normalize=False, ax=None)[0], os.path.join(folder, "matrix.png"))


def _write_mistakes(folder: str, names: list[str], mistakes: Sequence[_Mistake], dataset: Any) -> None:
    paths = getattr(dataset, "paths", None)
    rows = [
        [
            x.index,
            names[x.target],
            names[x.prediction],
            x.probability,
            (paths and x.index is not None and str(paths[x.index])) or None,
        ]
        for x in mistakes
    ]
    header = ["index", "target_class", "predicted_class", "probability", "file"]
    write_table(os.path.join(folder, "mistakes.csv"), [header, *rows])
    if not mistakes or mistakes[0].image.ndim != 3:
        return
    captions = [
        f"{shortened(f'is {names[x.target]}')}\n{shortened(f'{x.probability:.0%} {names[x.prediction]}')}"
        for x in mistakes
    ]
    images = [_viewable(mistake.image, getattr(dataset, "statistics", None)) for mistake in mistakes]
    _save(draw_grid(images, captions, columns=8), os.path.join(folder, "mistakes.png"))


def _viewable(image: Tensor, statistics: Any) -> Tensor:
    """In its true colours if its normalization is known, and else stretched into [0, 1] if it lies outside."""
    if statistics is not None:
        mean, std = (torch.as_tensor(each).view(-1, 1, 1) for each in statistics)
        image = image * std + mean
    elif image.amin() < 0 or image.amax() > 1:
        image = (image - image.amin()) / (image.amax() - image.amin()).clamp(min=1e-12)
    return image if len(image) == 3 else image.mean(0, keepdim=True)


def _save(figure: Any, path: str) -> None:
    import matplotlib.pyplot as plt

    with open_file(path, "wb") as file:
        figure.savefig(file, format="png", dpi=120)
    plt.close(figure)
