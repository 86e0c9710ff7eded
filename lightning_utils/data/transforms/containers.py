"""Run transforms one after another, or one of several for each image."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor, nn

from lightning_utils._common.devices import to_device
from lightning_utils._common.errors import UsageError, WrongTypeError
from lightning_utils.data.pixels import to_float
from lightning_utils.data.transforms.base import BatchTransform, uniform
from lightning_utils.data.transforms.mixing import Mixing, soft_labels

# Between two transforms the images may differ in size, as after `RandomResize`. They are then kept in a list.
Images = Tensor | list[Tensor]


def stacked(images: Sequence[Tensor]) -> Images:
    """Single images as one tensor, if they have one shape."""
    if len({image.dtype for image in images}) > 1:
        images = [to_float(image) for image in images]
    return torch.stack(list(images)) if len({image.shape for image in images}) == 1 else list(images)


def run(transform: BatchTransform, images: Images, labels: Tensor, generator: Generator) -> tuple[Images, Tensor]:
    """Give `transform` the images in a form that it takes, and check what it returns."""
    if isinstance(images, list):
        if any(isinstance(inner, Mixing) for inner in transform.modules()):
            raise UsageError("Images of different sizes cannot be mixed. Crop or resize them earlier in `augment`.")
        results = [run(transform, image[None], labels[i : i + 1], generator) for i, image in enumerate(images)]
        return stacked([batch[0] for batch, _ in results]), torch.cat([label for _, label in results])
    result = transform(images if transform.takes_uint8 else to_float(images), labels, generator)
    if not (isinstance(result, tuple) and len(result) == 2 and _is_batch(*result, count=len(labels))):
        raise WrongTypeError(
            f"{type(transform).__name__} must return `(images, labels)`, with {len(labels)} images as (N, C, H, W) "
            f"and a label for each, but it returned {_described(result)}."
        )
    return result


def _is_batch(images: object, labels: object, count: int) -> bool:
    are_images = isinstance(images, list) or (isinstance(images, Tensor) and images.ndim == 4)
    return are_images and isinstance(labels, Tensor) and labels.ndim in (1, 2) and len(images) == len(labels) == count  # type: ignore[arg-type]


def _described(result: object) -> str:
    if isinstance(result, tuple):
        return f"({', '.join(map(_described, result))})"
    return f"a tensor of shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result).__name__


class Chain(BatchTransform):
    """`Compose`: the steps, one after another."""

    takes_uint8 = True

    def __init__(self, steps: Sequence[BatchTransform]) -> None:
        super().__init__()
        self.steps: Any = nn.ModuleList(steps)

    def forward(self, images: Any, labels: Tensor, generator: Generator) -> tuple[Any, Tensor]:
        for step in self.steps:
            images, labels = run(step, images, labels, generator)
        return images, labels


class Choice(BatchTransform):
    """`RandomChoice`. `RandomApply` is a choice between its transforms and none."""

    takes_uint8 = True

    def __init__(self, branches: Sequence[BatchTransform], weights: Sequence[float]) -> None:
        super().__init__()
        self.branches: Any = nn.ModuleList(branches)
        self.limits = np.cumsum(weights)[:-1] / sum(weights)
        # If a branch mixes, the labels are soft also in a batch in which no image takes it.
        self.soft_widths = [inner.num_classes for inner in self.modules() if isinstance(inner, Mixing)]

    def forward(self, images: Tensor, labels: Tensor, generator: Generator) -> tuple[Any, Tensor]:
        chosen, parts = np.searchsorted(self.limits, uniform(generator, len(images)), "right"), []
        for number in np.unique(chosen):
            index = to_device(np.flatnonzero(chosen == number), images.device)
            parts.append(run(self.branches[number], images.index_select(0, index), labels[index], generator))
        batches, all_labels = [batch for batch, _ in parts], [each for _, each in parts]
        if widths := self.soft_widths + [each.shape[1] for each in all_labels if each.ndim == 2]:
            all_labels = [soft_labels(each, widths[0]) for each in all_labels]
        places = np.argsort(np.argsort(chosen, kind="stable"))  # of each image, among those of all branches in turn
        return _joined(batches, places), torch.cat(all_labels)[to_device(places, images.device)]


def _joined(batches: Sequence[Images], places: np.ndarray) -> Images:
    tensors = [batch for batch in batches if isinstance(batch, Tensor)]
    if len(tensors) < len(batches) or len({batch.shape[1:] for batch in tensors}) > 1:
        singles = [image for batch in batches for image in batch]
        return stacked([singles[place] for place in places])
    if len({batch.dtype for batch in tensors}) > 1:
        tensors = [to_float(batch) for batch in tensors]
    return torch.cat(tensors).index_select(0, to_device(places, tensors[0].device))
