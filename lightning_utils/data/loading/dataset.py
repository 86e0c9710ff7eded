"""One split of a dataset, image by image or a batch at a time."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import functional

from lightning_utils._common.batches import CropBatch
from lightning_utils._common.devices import to_device
from lightning_utils._common.errors import UsageError, WrongTypeError
from lightning_utils.data.pixels import Statistics, normalize_, to_bytes, to_float
from lightning_utils.data.sources.store import Store
from lightning_utils.data.transforms.per_image import borrowed_generators, seed_generators
from lightning_utils.data.transforms.pipeline import Pipeline
from lightning_utils.data.transforms.usual import DRAWS, UsualAugmentation
from lightning_utils.data.transforms.views import Sizing, views_of

NO_SAMPLE = -1  # an index that holds a place in a batch and stands for no image


@dataclass(eq=False, repr=False)
class ImageSplit(Dataset):
    """An ordinary dataset of `(image, label)`. Augmentation draws from torch's generator, as torchvision's does."""

    store: Store
    rows: np.ndarray  # of the store
    labels: Tensor
    _: KW_ONLY
    augmentation: Pipeline | UsualAugmentation | None = None
    transform: Callable | None = None  # for each image, in place of `augmentation`
    statistics: Statistics | None = None  # the mean and std with which the images leave normalized
    normalizes: bool = False  # whether it applies those last, as opposed to a transform
    sizing: Sizing | None = None  # for images that no transform has given another size
    crops: int = 1
    return_index: bool = False

    @property
    def targets(self) -> Tensor:
        """The label of each image. Change it in place, or assign to it, and the loaders serve the new labels."""
        return self.labels

    @targets.setter
    def targets(self, labels: Any) -> None:
        labels = torch.as_tensor(labels)
        if labels.shape != self.labels.shape or labels.is_floating_point():
            raise UsageError(
                f"`targets` needs an integer for each of the {len(self)} images, got {labels.dtype} of shape "
                f"{tuple(labels.shape)}. To choose images, pass `train_indices`."
            )
        self.labels.copy_(labels.clone())

    @property
    def paths(self) -> list[str] | None:
        """The file of each image, or None if the images are not files of their own."""
        return self.store.index.paths(self.rows)

    @property
    def needs_cpu(self) -> bool:
        """Whether anything runs image by image."""
        return self.transform is not None or (self.augmentation is not None and self.augmentation.needs_cpu)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        index = range(len(self))[index]
        rows, labels = self.rows[[index]], self.labels[index : index + 1].clone()
        if self.transform is not None:
            images = self._transformed(rows[0])[None]
        elif self.augmentation is not None:
            images, labels = self.augmentation(self.store.images, rows, labels, torch.rand(1, DRAWS).double().numpy())
        else:
            images = self.store.images[rows]
        item = self._finished(images)[0], labels[0] if labels.is_floating_point() else int(labels[0])
        return (*item, index) if self.return_index else item

    def _transformed(self, row: int) -> Tensor:
        assert self.transform is not None
        image = self.transform(functional.to_pil_image(to_bytes(self.store.images[row])))
        if isinstance(image, Image.Image):
            return functional.to_tensor(image).float()
        if not isinstance(image, Tensor):
            raise WrongTypeError(f"A transform must return a tensor or a PIL image, got {type(image).__name__}.")
        return to_float(image.as_subclass(Tensor))

    def _finished(self, images: Tensor) -> Tensor:
        """Crop, convert and normalize."""
        sizing = self.sizing if images.shape[2:] == self.store.images.shape[2:] else None
        images = to_float(views_of(images, sizing, self.crops))
        return normalize_(images, self.statistics) if self.normalizes and self.statistics else images


class BatchedSplit(ImageSplit):
    """The view of a split that our loaders use: a whole batch in one call, with repeatable augmentation.

    The augmentation depends only on the run's seed, the pass and the indices. So it is the same after a resume,
    and with any number of workers.
    """

    def __init__(self, split: ImageSplit, *, device: torch.device, shared: bool) -> None:
        vars(self).update(vars(split))
        self.device, self._images, self._rows = device, None, self.rows
        if device.type != "cpu":
            self._images, self._rows = split.store.images[split.rows].to(device), np.arange(len(split))
            self.augmentation = self.augmentation and self.augmentation.on(device)
        self.key = torch.zeros(3, dtype=torch.long)  # the seed, the epoch, and the pass within that
        if shared:  # persistent workers learn of a new epoch, and of new labels, through this memory
            self.key.share_memory_()
            self.labels.share_memory_()
        self._draws: tuple[list[int], np.ndarray] | None = None

    def _draws_for(self, indices: np.ndarray) -> np.ndarray:
        """The uniform numbers that decide the augmentation of each of `indices` in this pass."""
        key = self.key.tolist()
        if self._draws is None or self._draws[0] != key:
            self._draws = key, generator_for(key, 1).random_sample((len(self), DRAWS))
        return self._draws[1][indices]

    def __getitems__(self, requested: Sequence[int]) -> tuple[Tensor, ...]:
        indices = np.array(requested, dtype=np.int64)
        indices = indices[indices != NO_SAMPLE]
        pixels, rows = self.store.images if self._images is None else self._images, self._rows[indices]
        labels = to_device(self.labels.numpy()[indices], pixels.device)
        if self.transform is not None:
            images = self._transformed_batch(indices)
        elif self.augmentation is not None and len(rows):
            images, labels = self.augmentation(pixels, rows, labels, self._draws_for(indices))
        else:
            images = pixels.index_select(0, to_device(rows, pixels.device))
        batch = self._finished(images), labels, *([to_device(indices, pixels.device)] if self.return_index else [])
        return CropBatch(*batch) if self.crops > 1 else batch

    def _transformed_batch(self, indices: np.ndarray) -> Tensor:
        if not len(indices):
            return self._transformed_batch(np.zeros(1, np.int64))[:0]
        images = []
        with borrowed_generators():
            for row, draw in zip(self.rows[indices], self._draws_for(indices)[:, 0], strict=True):
                seed_generators(int(draw * 2**32))
                images.append(self._transformed(row))
        return torch.stack(images)


def generator_for(key: Sequence[int], stream: int) -> np.random.RandomState:
    """The random numbers of one pass over a split. `key` is the seed, the epoch, and the pass within that."""
    seed, epoch, cycle = key
    return np.random.RandomState([seed, epoch, stream, cycle] if cycle else [seed, epoch, stream])


def sample_batch(split: ImageSplit, count: int, seed: int = 0) -> tuple[Tensor, ...]:
    """A batch of any `count` images of `split`, on the CPU. No global generator is touched."""
    indices = np.random.RandomState(seed).permutation(len(split))[:count].tolist()
    with borrowed_generators():
        return BatchedSplit(split, device=torch.device("cpu"), shared=False).__getitems__(indices)


def already_batched(batch: Any) -> Any:
    """The collate function for `BatchedSplit`."""
    return batch
