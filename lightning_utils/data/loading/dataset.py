"""One split of a dataset, image by image or a batch at a time."""

import random
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import functional

from lightning_utils._devices import to_device
from lightning_utils.data.sources.store import Store, to_float
from lightning_utils.data.transforms.usual import DRAWS, Augmentation

NO_SAMPLE = -1  # an index that holds a place in a batch and stands for no image
Statistics = tuple[Sequence[float], Sequence[float]]


def find_normalization(transform: object) -> Statistics | None:
    """The mean and std of the `Normalize` inside `transform`, if it has one."""
    if transform is None:
        return None
    from torchvision import transforms
    from torchvision.transforms import v2  # slow to import, and needed only with transforms

    if isinstance(transform, transforms.Normalize | v2.Normalize):
        return transform.mean, transform.std
    inner = getattr(transform, "transforms", None)
    if inner is None:
        inner = transform.children() if isinstance(transform, torch.nn.Module) else ()
    return next(filter(None, map(find_normalization, inner)), None)


class ImageSplit(Dataset):
    """An ordinary dataset of `(image, label)`. Augmentation draws from torch's generator, as torchvision's does."""

    def __init__(
        self,
        store: Store,
        rows: np.ndarray,
        labels: np.ndarray,
        augmentation: Augmentation,
        transform: Callable | None = None,
        normalization: Statistics | None = None,
    ) -> None:
        self.store, self.rows, self.labels = store, rows, labels
        self.augmentation, self.transform, self.normalization = augmentation, transform, normalization

    @property
    def targets(self) -> Tensor:
        """The label of each image."""
        return torch.tensor(self.labels)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        row = self.rows[[int(index)]]
        if self.transform is not None:
            image = self.transformed(row[0])[None]
        elif self.augmentation:
            image = to_float(self.augmentation.gather(self.store.images, row, torch.rand(1, DRAWS).double().numpy()))
        else:
            image = to_float(self.store.images[row])
        return self.normalized(image)[0], int(self.labels[index])

    def transformed(self, row: int) -> Tensor:
        assert self.transform is not None
        pixels = self.store.images[row]
        pixels = pixels if pixels.dtype == torch.uint8 else pixels.mul(255).round().byte()
        image = self.transform(functional.to_pil_image(pixels))
        if isinstance(image, Image.Image):
            return functional.to_tensor(image).float()
        if not isinstance(image, Tensor):
            raise TypeError(f"A transform must return a tensor or a PIL image, got {type(image).__name__}.")
        return to_float(image.as_subclass(Tensor))

    def normalized(self, batch: Tensor) -> Tensor:
        if self.normalization is None:
            return batch
        if self.transform is not None and batch.numel() and (batch.amin() < -0.4 or batch.amax() > 1.4):
            warnings.warn(
                "`normalize=True` expects images in [0, 1], but your transform leaves that range. "
                "If it normalizes them itself, they are now normalized twice: pass `normalize=False`.",
                stacklevel=2,
            )
        mean, std = to_device(np.array(self.normalization, np.float32), batch.device)[..., None, None]
        return batch.sub_(mean).div_(std)


class BatchedSplit(ImageSplit):
    """The view of a split that our loaders use: a whole batch in one call, with repeatable augmentation.

    An image's augmentation depends only on the run's seed, the epoch and its index. So it is the same
    after a resume, and with any number of workers or ranks.
    """

    def __init__(self, split: ImageSplit, *, device: torch.device, shared: bool) -> None:
        vars(self).update(vars(split))
        if device.type != "cpu":
            self.store = Store(split.store.index, split.store.images[split.rows].to(device))
            self.rows = np.arange(len(split))
        self.seed_and_epoch = torch.zeros(2, dtype=torch.long)
        if shared:  # persistent workers learn of a new epoch through this memory
            self.seed_and_epoch.share_memory_()
        self._draws: tuple[list[int], np.ndarray] | None = None

    def _draws_for(self, indices: np.ndarray) -> np.ndarray:
        key = self.seed_and_epoch.tolist()
        if self._draws is None or self._draws[0] != key:
            self._draws = key, np.random.RandomState([*key, 1]).random_sample((len(self), DRAWS))
        return self._draws[1][indices]

    def __getitems__(self, requested: Sequence[int]) -> tuple[Tensor, Tensor]:
        indices = np.array(requested, dtype=np.int64)
        indices = indices[indices != NO_SAMPLE]
        images, rows = self.store.images, self.rows[indices]
        if self.transform is not None:
            batch = self._transformed_batch(indices)
        elif self.augmentation and len(rows):
            batch = to_float(self.augmentation.gather(images, rows, self._draws_for(indices)))
        else:
            batch = to_float(images.index_select(0, to_device(rows, images.device)))
        return self.normalized(batch), to_device(self.labels[indices], images.device)

    def _transformed_batch(self, indices: np.ndarray) -> Tensor:
        if not len(indices):
            return self._transformed_batch(np.zeros(1, np.int64))[:0]
        images = []
        # Transforms know only the global generators, so these are lent for the batch and then put back.
        with isolate_rng(include_cuda=False):
            for row, draw in zip(self.rows[indices], self._draws_for(indices)[:, 0], strict=True):
                seed = int(draw * 2**32)
                torch.default_generator.manual_seed(seed)
                np.random.seed(seed ^ 0x9E3779B9)  # the same seed would give torch's numbers again
                random.seed(seed)
                images.append(self.transformed(row))
        return torch.stack(images)


def already_batched(batch: Any) -> Any:
    """The collate function for `BatchedSplit`."""
    return batch
