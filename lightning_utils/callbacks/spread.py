"""A fair sample of a loader's images, taken as they pass."""

import math

import numpy as np
import torch
from torch import Tensor

from lightning_utils._common.devices import to_device
from lightning_utils._common.errors import warn

Batch = tuple[Tensor, Tensor]


class SpreadSample:
    """Takes one image out of every `total / wanted`, and gathers them into `wanted` batches.

    Which one is drawn anew for each stretch, since a fixed stride would miss classes that take turns. The draws are
    the same in every pass.
    """

    def __init__(self, wanted: int, total: float) -> None:
        if total == math.inf:
            warn(
                f"The validation loader has no length, so its first {wanted} batches are attacked, and not a sample "
                "of all. Shuffle it, or set `limit_val_batches`."
            )
        self.wanted, self.stretch = wanted, 1.0 if total == math.inf else total / wanted
        self._chosen: np.ndarray | None = None
        self._kept: list[Batch] = []
        self._passed = self._batch_size = 0

    def add(self, images: Tensor, labels: Tensor) -> list[Batch]:
        """Take this batch's share, and return the batches that are complete."""
        if self._chosen is None:
            starts = (np.arange(self.wanted * len(images) + 1) * self.stretch).astype(np.int64)
            self._chosen, self._batch_size = np.random.RandomState(0).randint(starts[:-1], starts[1:]), len(images)
        places = self._chosen[(self._chosen >= self._passed) & (self._chosen < self._passed + len(images))]
        index, self._passed = to_device(places - self._passed, images.device), self._passed + len(images)
        has_other_shape = self._kept and self._kept[0][0].shape[1:] != images.shape[1:]
        complete = self.rest() if has_other_shape else []
        self._kept.append((images.index_select(0, index), labels.index_select(0, index)))
        return complete + (self.rest() if sum(len(each) for each, _ in self._kept) >= self._batch_size else [])

    def rest(self) -> list[Batch]:
        """Return what has been taken and not yet returned, as one batch if there is any."""
        kept, self._kept = self._kept, []
        return [(torch.cat([x for x, _ in kept]), torch.cat([y for _, y in kept]))] if kept else []
