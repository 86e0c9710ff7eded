"""A training order that survives a resume, and an exact split of an evaluation over ranks."""

import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler, Sampler

from lightning_utils.data.loading.dataset import NO_SAMPLE, BatchedSplit, generator_for


def draw_seed() -> int:
    """A run's seed, from the generator that `seed_everything` sets."""
    return int(torch.randint(2**31, (), device="cpu"))


class EpochSampler(Sampler[int]):
    """The training order, as a function of the run's seed, the epoch, and the pass within that."""

    num_replicas, rank = 1, 0

    def __init__(self, dataset: BatchedSplit, *, shuffle: bool, drop_last: bool, seed: int | None) -> None:
        self.split, self.shuffle, self.drop_last, self.run_seed = dataset, shuffle, drop_last, seed
        self.epoch = self.cycle = 0  # Lightning cycles a loader that is shorter than another
        self.skip = 0  # the images that all ranks together have served, to leave out of the next pass
        self._is_served = self._is_told_epochs = False

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass. Without this, each pass is the epoch after the one before."""
        self.epoch, self.cycle, self._is_served, self._is_told_epochs = epoch, 0, False, True

    @property
    def key(self) -> list[int]:
        return [self.run_seed or 0, self.epoch, self.cycle]

    def begin(self) -> int:
        """Settle the seed and the epoch of the next pass, and return the epoch."""
        if self.run_seed is None:
            # Ranks must agree on the order, and without a Trainer nothing can be broadcast.
            distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
            self.run_seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if distributed else draw_seed()
        if self._is_served and self._is_told_epochs:
            self.cycle += 1
        elif self._is_served:
            self.epoch += 1
        self._is_served = False
        return self.epoch

    def __len__(self) -> int:
        return self.share_after(0)

    def share_after(self, served: int) -> int:
        """How many images each rank gets of those that remain."""
        return (math.floor if self.drop_last else math.ceil)(max(len(self.split) - served, 0) / self.num_replicas)

    def __iter__(self) -> Iterator[int]:
        self.begin()
        self.split.key.numpy()[:], count = self.key, len(self.split)
        order = generator_for(self.key, 0).permutation(count) if self.shuffle else np.arange(count)
        # Ranks must take equally many steps, so a few images repeat, as with DistributedSampler.
        skip, self.skip, self._is_served = self.skip, 0, True
        remaining = np.resize(order, skip + self.share_after(skip) * self.num_replicas)[skip:]
        return iter(remaining[self.rank :: self.num_replicas].tolist())


class RankEpochSampler(EpochSampler, DistributedSampler):
    """One rank's share of the training order. Lightning leaves a DistributedSampler as it is."""

    def __init__(self, dataset: BatchedSplit, *, num_replicas: int, rank: int, **options: Any) -> None:
        super().__init__(dataset, **options)
        self.num_replicas, self.rank = num_replicas, rank


class ExactSampler(DistributedSampler):
    """One rank's share of an evaluation, in which no image is repeated.

    A rank with one image fewer gets a placeholder, so that it has as many batches as the others and no
    collective call hangs. That batch is empty only on a rank with no image at all.
    """

    def __init__(self, dataset: BatchedSplit, *, num_replicas: int, rank: int, batch_size: int) -> None:
        super().__init__(dataset, num_replicas, rank, shuffle=False)
        self.indices = list(range(rank, len(dataset), num_replicas))
        if len(self.indices) < self.num_samples and (batch_size > 1 or not self.indices):
            self.indices.insert(0, NO_SAMPLE)

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[int]:
        return iter(self.indices)
