"""Safe saving of checkpoints, and the search for the newest one."""

import zipfile
from collections.abc import Callable, Sequence
from typing import Any

import fsspec
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.io import CheckpointIO, TorchCheckpointIO

from lightning_utils.checkpoints.atomic import atomic_write
from lightning_utils.checkpoints.path import local_path


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's default plugin, except that a kill or a full disk cannot damage a local file."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        local = local_path(path)
        if local is None or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
        else:
            with atomic_write(local) as file:
                torch.save(checkpoint, file)


def is_default(plugin: CheckpointIO) -> bool:
    """Whether `plugin` is Lightning's or ours, as opposed to one of the user's with a format of its own."""
    return type(plugin) in (TorchCheckpointIO, AtomicCheckpointIO)


def exists(path: str) -> bool:
    """Whether a path or URL exists."""
    filesystem, inner = fsspec.core.url_to_fs(path)
    return filesystem.exists(inner)


def check_whole(path: str, earlier: Sequence[str]) -> None:
    """Raise if `path` fails its checksums, which `torch.load` does not look at."""
    filesystem, inner = fsspec.core.url_to_fs(path)
    with filesystem.open(inner) as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if not any(member.CRC for member in archive.infolist()) or archive.testzip() is None:
                    return
        except (zipfile.BadZipFile, EOFError, ValueError, NotImplementedError):
            pass
    remedy = (
        f"The one before it is {earlier[-1]}: move the damaged file away to go on from there."
        if earlier
        else "There is no earlier one: move it away to start afresh."
    )
    raise ValueError(f"The newest checkpoint, {path}, is damaged. {remedy}")


def saved_step(plugin: CheckpointIO, path: str) -> int:
    """The number of optimizer steps behind the checkpoint in `path`."""
    return plugin.load_checkpoint(path)["global_step"]


def on_rank_zero(trainer: Trainer, look: Callable[[], Any]) -> Any:
    """Look at the disk on the rank that writes, and give every rank the answer or the error."""
    answer: Any = None
    if trainer.is_global_zero:
        try:
            answer = look()
        except OSError as error:
            answer = error
    answer = trainer.strategy.broadcast(answer)
    if isinstance(answer, OSError):
        raise answer
    return answer
