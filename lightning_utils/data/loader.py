"""DataLoaders over whole batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

from lightning_utils.checkpoints.formats import Format
from lightning_utils.data.dataset import BatchedSplit, ImageSplit, already_batched
from lightning_utils.data.samplers import EpochSampler, ExactSampler, RankEpochSampler

STATE = Format("The checkpoint's loader state")


class TrainLoader(DataLoader):
    """A DataLoader that goes on in mid-epoch where a resumed run left off."""

    trainer: Trainer | None = None
    _fresh = True
    _position = (0, 0)  # the epoch, and the batches handed out in it
    _resume_at = (-1, 0)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # Lightning calls `iter` before it has restored its position, so nothing may start until `next`.
        fresh, self._fresh = self._fresh, False
        return self._batches(fresh)

    def _batches(self, fresh: bool) -> Iterator[Any]:
        sampler, epoch, done = self.sampler, 0, 0
        if isinstance(sampler, EpochSampler):
            trainer = self._driving_trainer()
            if trainer is not None:
                sampler.set_epoch(trainer.current_epoch)
            epoch = sampler.begin()
            if trainer is not None and fresh:
                done = trainer.fit_loop.epoch_loop.batch_progress.current.ready
            elif trainer is None and epoch == self._resume_at[0]:
                done = self._resume_at[1]
            sampler.skip, self._resume_at = done * (self.batch_size or 1), (-1, 0)
        batches: Iterator[Any]
        if self.num_workers or self.pin_memory or self.batch_sampler is None:
            batches = super().__iter__()
        else:  # the stock iterator's bookkeeping would add a fifth to the time of a batch
            batches = map(self.collate_fn, map(self.dataset.__getitems__, self.batch_sampler))  # type: ignore[attr-defined]
        for handed_out, batch in enumerate(batches, done + 1):
            self._position = (epoch, handed_out)
            yield batch

    def _driving_trainer(self) -> Trainer | None:
        trainer = self.trainer
        if trainer is None or not trainer.training or trainer.train_dataloader is None:
            return None
        return trainer if any(self is x for x in CombinedLoader(trainer.train_dataloader).flattened) else None

    def state_dict(self) -> dict[str, Any]:
        """Where the loader is, for a Trainer that was given the loader and not the DataModule."""
        return STATE.stamp({"seed": getattr(self.sampler, "run_seed", None), "position": list(self._position)})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "version" not in state:  # the checkpoint is from a run on another kind of loader
            return
        state = STATE.read(state)
        if isinstance(self.sampler, EpochSampler):
            self.sampler.run_seed = state["seed"]
            self._resume_at = (state["position"][0], state["position"][1])


@dataclass
class Loaders:
    """Makes a DataModule's loaders. `trainer` is the one that is running, if any."""

    batch_size: int
    num_workers: int
    device: str
    trainer: Trainer | None

    def train(self, split: ImageSplit, *, shuffle: bool, drop_last: bool, seed: int | None) -> DataLoader:
        images, ranks = self._batched(split), self._ranks()
        kind = RankEpochSampler if ranks else EpochSampler
        sampler = kind(images, shuffle=shuffle, drop_last=drop_last, seed=seed, **ranks)
        if drop_last and len(sampler) < self.batch_size:
            raise ValueError(
                f"`drop_last=True` leaves no batch of {self.batch_size} among {len(sampler)} images. "
                "Lower `batch_size`."
            )
        loader = TrainLoader(images, sampler=sampler, drop_last=drop_last, **self._options())
        loader.trainer = self.trainer
        return loader

    def evaluation(self, split: ImageSplit) -> DataLoader:
        images, ranks = self._batched(split), self._ranks()
        sampler = ExactSampler(images, batch_size=self.batch_size, **ranks) if ranks else None
        return DataLoader(images, sampler=sampler, **self._options())

    def prediction(self, split: ImageSplit) -> DataLoader:
        # Lightning shares predictions out itself, without repeats.
        return DataLoader(self._batched(split), **self._options())

    def _ranks(self) -> dict[str, Any]:
        trainer = self.trainer
        return (trainer.distributed_sampler_kwargs or {}) if trainer and trainer.world_size > 1 else {}

    def _batched(self, split: ImageSplit) -> BatchedSplit:
        device = torch.device("cpu" if self.device == "auto" else self.device)
        if self.device == "auto" and self.trainer is not None:
            root = self.trainer.strategy.root_device
            if root.type == "cuda" and split.store.images.nbytes < torch.cuda.mem_get_info(root)[0] / 10:
                device = root
        return BatchedSplit(split, device=device, shared=self.num_workers > 0)

    def _options(self) -> dict[str, Any]:
        return {
            "batch_size": self.batch_size,
            "collate_fn": already_batched,
            "num_workers": self.num_workers,
            "persistent_workers": self.num_workers > 0,
            "generator": torch.Generator(),  # or each pass would draw from the global one
        }
