"""DataLoaders over whole batches."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

from lightning_utils._common.errors import UsageError
from lightning_utils._lightning.loop import batches_done, set_batches_done
from lightning_utils.checkpoints.formats import Format
from lightning_utils.data.loading.dataset import BatchedSplit, ImageSplit, already_batched
from lightning_utils.data.loading.samplers import EpochSampler, ExactSampler, RankEpochSampler

# Version 1 counted batches, of a size that it did not note. Version 2 knew one pass in each epoch.
STATE = Format(
    "The checkpoint's loader state",
    [lambda old: {**old, "images_each": None, "offset": 0}, lambda old: {**old, "cycle": 0}],
)


class TrainLoader(DataLoader):
    """A DataLoader that goes on in mid-epoch where a resumed run left off, also with other batches or ranks."""

    trainer: Trainer | None = None
    _is_first_pass = True  # whether no pass has begun yet
    _position = (0, 0)  # the epoch, and the batches handed out in the present pass
    _cycle = 0  # the passes before that one in the epoch
    _offset = 0  # the images served in that epoch, beyond what those batches would hold at the present size
    _is_resumed = False  # whether a state has been loaded since the last pass began

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self._batches()  # Lightning calls `iter` before it has restored its position, so this waits for `next`

    def follow(self, trainer: Trainer) -> "TrainLoader | None":
        """This loader or a copy, which takes its place from `trainer`. None if its order is no longer ours to set."""
        if not isinstance(self.sampler, EpochSampler):
            return None
        following = self if self.trainer is trainer else copy.copy(self)
        following.trainer, following._is_first_pass = trainer, True
        return following

    @property
    def _global_batch_size(self) -> int:
        """The images that all ranks together take for a batch."""
        return (self.batch_size or 1) * getattr(self.sampler, "num_replicas", 1)

    def _batches(self) -> Iterator[Any]:
        sampler = self.sampler
        done = self._begin(sampler) if isinstance(sampler, EpochSampler) else 0
        shared = self.dataset.key.numpy()  # type: ignore[attr-defined]
        batches: Iterator[Any]
        if self.num_workers or self.pin_memory or self.batch_sampler is None:
            batches = super().__iter__()
        else:  # the stock iterator's bookkeeping would add a fifth to the time of a batch
            batches = map(self.collate_fn, map(self.dataset.__getitems__, self.batch_sampler))  # type: ignore[attr-defined]
        for handed_out, batch in enumerate(batches, done + 1):
            key = shared.tolist()  # as our sampler has set it, which under DDP may lie inside Lightning's
            self._position, self._cycle = (key[1], handed_out), key[2]
            yield batch
            shared[:] = key  # a callback may have run another pass meanwhile

    def _begin(self, sampler: EpochSampler) -> int:
        """Tell the sampler which pass begins, and where. Return the batches of it that are done."""
        trainer, is_first_pass, done = self._driving_trainer(), self._is_first_pass, 0
        if trainer is not None:
            sampler.set_epoch(trainer.current_epoch)
        epoch = sampler.begin()
        is_resumed = self._is_resumed and epoch == self._position[0]
        self._is_resumed = self._is_first_pass = False
        if trainer is not None:  # whose count covers all passes of the epoch
            passes = math.ceil(batches_done(trainer) / len(self))
            sampler.cycle = max(passes - 1, 0) if is_first_pass else passes
            done = batches_done(trainer) - sampler.cycle * len(self) if is_first_pass else 0
        elif is_resumed:
            sampler.cycle, done = self._cycle, self._position[1]
        if epoch != self._position[0]:
            self._offset = 0
        sampler.skip = done * self._global_batch_size
        if is_resumed and (is_first_pass or trainer is None):
            sampler.skip += self._offset
        return done

    def _driving_trainer(self) -> Trainer | None:
        """The Trainer, if it is training on this very loader."""
        trainer = self.trainer
        if trainer is None or not trainer.training or trainer.train_dataloader is None:
            return None
        return trainer if any(self is x for x in CombinedLoader(trainer.train_dataloader).flattened) else None

    def state_dict(self) -> dict[str, Any]:
        """Where the loader is. Its position has `images_each * batches + offset` images behind it."""
        place = {
            "position": list(self._position),
            "images_each": self._global_batch_size,
            "offset": self._offset,
            "cycle": self._cycle,
        }
        return STATE.stamp({"seed": getattr(self.sampler, "run_seed", None), **place})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "version" not in state:  # the checkpoint is from a run on another kind of loader
            return
        state, sampler, trainer = STATE.read(state), self.sampler, self._driving_trainer()
        if not isinstance(sampler, EpochSampler):
            return
        sampler.run_seed, (epoch, done) = state["seed"], state["position"]
        if trainer is not None:  # its count is the true one, since a batch may be handed out and not trained on
            done = batches_done(trainer) if epoch == trainer.current_epoch else 0
        self._cycle, others = state["cycle"], CombinedLoader(trainer.train_dataloader).flattened if trainer else []
        is_longest = all((sized_len(each) or 0) <= len(self) for each in others)
        each = (is_longest and state["images_each"]) or self._global_batch_size
        served = done and done * each + state["offset"]
        if done and each != self._global_batch_size:
            # The batch size has changed. Count as done all batches but those that the remaining images fill.
            remaining = (math.floor if self.drop_last else math.ceil)(
                sampler.share_after(served) / (self.batch_size or 1)
            )
            done = len(self) - remaining
            if trainer is not None:
                set_batches_done(trainer, done)
        self._position, self._offset, self._is_resumed = (epoch, done), served - done * self._global_batch_size, True


@dataclass
class Loaders:
    """Makes a DataModule's loaders. `trainer` is the one that is running, if any."""

    batch_size: int
    num_workers: int
    device: str
    needs_cpu: bool  # for workers or per-image transforms
    trainer: Trainer | None

    def __post_init__(self) -> None:
        if self.needs_cpu and self.device != "auto" and torch.device(self.device).type != "cpu":
            raise UsageError(
                f"Workers and per-image transforms run on the CPU, so `device={self.device!r}` cannot work."
            )

    def train(self, split: ImageSplit, *, shuffle: bool, drop_last: bool, seed: int | None) -> DataLoader:
        images, ranks = self._batched(split), self._ranks()
        kind = RankEpochSampler if ranks else EpochSampler
        sampler = kind(images, shuffle=shuffle, drop_last=drop_last, seed=seed, **ranks)
        if drop_last and len(sampler) < self.batch_size:
            raise UsageError(
                f"`drop_last=True` leaves no batch of {self.batch_size} among {len(sampler)} images. "
                "Lower `batch_size`."
            )
        loader = TrainLoader(images, sampler=sampler, drop_last=drop_last, **self._options(images))
        loader.trainer = self.trainer
        return loader

    def evaluation(self, split: ImageSplit) -> DataLoader:
        images, ranks = self._batched(split), self._ranks()
        sampler = ExactSampler(images, batch_size=self.batch_size, **ranks) if ranks else None
        return DataLoader(images, sampler=sampler, **self._options(images))

    def prediction(self, split: ImageSplit) -> DataLoader:
        # Lightning shares predictions out itself, without repeats.
        images = self._batched(split)
        return DataLoader(images, **self._options(images))

    def _ranks(self) -> dict[str, Any]:
        trainer = self.trainer
        return (trainer.distributed_sampler_kwargs or {}) if trainer and trainer.world_size > 1 else {}

    def _batched(self, split: ImageSplit) -> BatchedSplit:
        device = torch.device("cpu" if self.device == "auto" else self.device)
        if split.needs_cpu and device.type != "cpu":
            raise UsageError(f"Per-image transforms run on the CPU, so `device={self.device!r}` cannot work.")
        if self.device == "auto" and self.trainer is not None and not (self.needs_cpu or split.needs_cpu):
            root = self.trainer.strategy.root_device
            if root.type == "cuda" and split.store.images.nbytes < torch.cuda.mem_get_info(root)[0] / 10:
                device = root
        return BatchedSplit(split, device=device, shared=self.num_workers > 0)

    def _options(self, images: BatchedSplit) -> dict[str, Any]:
        is_for_a_gpu = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        return {
            "pin_memory": is_for_a_gpu and images.device.type == "cpu",
            "batch_size": self.batch_size,
            "collate_fn": already_batched,
            "num_workers": self.num_workers,
            "persistent_workers": self.num_workers > 0,
            "generator": torch.Generator(),  # without it, each pass would draw from the global one
        }
