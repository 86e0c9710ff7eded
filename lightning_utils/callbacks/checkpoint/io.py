"""Write checkpoints safely, and look into them without loading them."""

import io
import pickle
import zipfile
from collections.abc import Callable
from functools import partial
from typing import Any

import fsspec
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.io import CheckpointIO, TorchCheckpointIO

from lightning_utils._common.errors import UsageError, warn
from lightning_utils._common.files import local_path
from lightning_utils.checkpoints.atomic import atomic_write, when_free
from lightning_utils.checkpoints.path import state_file
from lightning_utils.checkpoints.reading import is_intact_archive


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's default plugin, except that a kill or a full disk cannot damage a local file."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        local = local_path(path)
        if local is None or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
        else:
            with atomic_write(local) as file:
                torch.save(checkpoint, file)

    def remove_checkpoint(self, path: Any) -> None:
        try:
            when_free(partial(super().remove_checkpoint, path))
        except PermissionError as error:
            warn(f"{path} is no longer needed, but stays: {error.strerror}. It may be open elsewhere.")


def is_default(plugin: CheckpointIO) -> bool:
    """Whether `plugin` is Lightning's or ours, as opposed to one of the user's with a format of its own."""
    return type(plugin) in (TorchCheckpointIO, AtomicCheckpointIO)


def exists(path: str) -> bool:
    """Whether a path or URL exists."""
    filesystem, inner = fsspec.core.url_to_fs(path)
    return filesystem.exists(inner)


def is_intact(path: str) -> bool:
    """Whether a checkpoint passes its checksums."""
    filesystem, inner = fsspec.core.url_to_fs(state_file(path))
    with filesystem.open(inner) as file:
        return is_intact_archive(file)


class _TakesItems(type):
    """Lets a pickle set items on the class `_Unread` itself, which is also each of its instances."""

    def __setitem__(cls, key: Any, value: Any) -> None:
        pass


class _Unread(metaclass=_TakesItems):
    """Stands for any class, function, tensor or object in a checkpoint, and takes whatever a pickle does to one."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls

    __setstate__ = append = extend = add = staticmethod(lambda value: None)


class _PlainValues(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Unread

    def persistent_load(self, identifier: Any) -> Any:
        return _Unread


def plain_values(path: str) -> dict[str, Any]:
    """The numbers, strings, lists and dicts of a checkpoint. It reads no tensor, and neither imports nor runs code."""
    filesystem, inner = fsspec.core.url_to_fs(state_file(path))
    try:
        with filesystem.open(inner) as file, zipfile.ZipFile(file) as archive:
            (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            return _PlainValues(io.BytesIO(archive.read(name))).load()
    except zipfile.BadZipFile as error:
        raise UsageError(f"{path} is damaged, or was not written by `torch.save`. Move it away.") from error


def on_rank_zero(trainer: Trainer, look: Callable[[], Any]) -> Any:
    """Look at the disk on the rank that writes, and give every rank the answer or the error."""
    answer: Any = None
    if trainer.is_global_zero:
        try:
            answer = look()
        except (OSError, ValueError) as error:
            answer = error
    answer = trainer.strategy.broadcast(answer)
    if isinstance(answer, OSError | ValueError):
        raise answer
    return answer
