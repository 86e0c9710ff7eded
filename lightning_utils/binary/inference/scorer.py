"""What an export holds: a copy of a model from plain pixels to scores, and what is known of it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from lightning_utils._common.errors import UsageError
from lightning_utils._common.scores import scores_of
from lightning_utils.binary.helpers import as_validated
from lightning_utils.checkpoints.description import Description, classifiers_normalization, recall
from lightning_utils.scheme.notes import copy_with_notes


class Scorer(nn.Module):
    """It does itself any normalization that the `description` says a loader did."""

    def __init__(self, model: nn.Module, description: Description, class_names: Sequence[str] | None) -> None:
        super().__init__()
        self.model, self.description = copy_with_notes(model).cpu(), description
        self.class_names = None if class_names is None else [str(name) for name in class_names]
        self.statistics: list[Tensor] = []
        if (data := description.data) is not None and data.is_normalized:
            if data.statistics is None:
                raise UsageError(
                    "The model was trained on images that a transform had normalized, with a mean and std that are not "
                    "known, so the file could not take plain pixels. Train with the classifier's `mean` and `std`."
                )
            self.statistics = [torch.tensor(each).view(-1, 1, 1) for each in data.statistics]
            self.description = replace(description, data=data.with_normalization_inside())
        self.eval().requires_grad_(False)

    @classmethod
    def of(cls, model: nn.Module, example: Tensor, class_names: Sequence[str] | None, *, of_bytes: bool) -> "Scorer":
        """Of the weights that `model` computes with, and with what it knows of its data.

        A classifier's `net` gets its normalization back if the input is `of_bytes`, which no caller can normalize.
        """
        if hasattr(model, "popcount_report"):
            raise UsageError("An accelerated model cannot be exported. Export the original.")
        with as_validated(model):
            description = Description.to_store(model)
            data = description.data or recall(model).data
            if data is not None and (fed := classifiers_normalization(model)):
                statistics = None if data.is_normalized else list(fed)
                data = replace(data, is_normalized=True, statistics=statistics) if of_bytes else None
            description = replace(description, data=data)
            class_names = _class_names_of(model, description) if class_names is None else class_names
            scorer = cls(model, description, class_names)
        if scorer.class_names is not None:
            with torch.no_grad():
                count = scorer(example.detach().cpu()[[0, -1]]).shape[1]
            if len(scorer.class_names) != count:
                raise UsageError(
                    f"There are {len(scorer.class_names)} `class_names`, but the model gives {count} scores."
                )
        return scorer

    def forward(self, images: Tensor) -> Tensor:
        if self.statistics:
            images = (images - self.statistics[0]) / self.statistics[1]
        return scores_of(self.model(images))


def _class_names_of(model: nn.Module, description: Description) -> Sequence[str] | None:
    if description.is_classifier and description.data is not None:
        return model.class_names  # type: ignore[return-value]
    with suppress(AttributeError, RuntimeError):  # it is no LightningModule, or has met no Trainer
        return model.trainer.datamodule.class_names  # type: ignore[union-attr,return-value]
    return None
