"""Write checkpoints so that a kill cannot damage one and a failure cannot pass unseen."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.io import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO

from lightning_utils._common.errors import warn
from lightning_utils._common.files import remove
from lightning_utils.checkpoints.atomic import atomic_write, when_free
from lightning_utils.checkpoints.path import exists
from lightning_utils.checkpoints.reading import open_seekable


class AtomicCheckpointIO(TorchCheckpointIO):
    """In the place of Lightning's default plugin, which hides a refused save, and trusts any file from the web."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)  # which refuses them
        with atomic_write(path) as file:
            torch.save(checkpoint, file)

    def load_checkpoint(self, path: Any, map_location: Any = "cpu", weights_only: bool | None = None) -> dict[str, Any]:
        with open_seekable(path) as file:
            return torch.load(file, map_location=map_location, weights_only=weights_only)

    def remove_checkpoint(self, path: Any) -> None:
        try:
            when_free(lambda: remove(path))
        except PermissionError as error:
            warn(f"{path} is no longer needed, but stays: {error.strerror or error}. It may be open elsewhere.")


def is_default(plugin: CheckpointIO | None) -> bool:
    """Whether `plugin` is Lightning's or ours, as opposed to one of the user's with a format of its own."""
    return type(plugin) in (TorchCheckpointIO, AtomicCheckpointIO)


def use_our_plugin(trainer: Trainer) -> None:
    """Replace Lightning's default plugin, also inside its asynchronous one."""
    plugin = trainer.strategy.checkpoint_io
    if is_default(plugin):
        trainer.strategy.checkpoint_io = AtomicCheckpointIO()
    elif isinstance(plugin, AsyncCheckpointIO) and is_default(plugin.checkpoint_io):
        plugin.checkpoint_io = AtomicCheckpointIO()


def save(trainer: Trainer, path: str, weights_only: bool, before: Callable[[], None]) -> None:
    """Save on all ranks together, if `before` has no objection on the first."""
    on_rank_zero(trainer, before)
    trainer.save_checkpoint(path, weights_only)
    plugin = trainer.strategy.checkpoint_io
    if (
        isinstance(plugin, TorchCheckpointIO)
        and not is_default(plugin)
        and not on_rank_zero(trainer, lambda: exists(path))
    ):
        raise OSError(f"{type(plugin).__name__} has not saved {path}. Check that the folder may be written.")


def remove_all(trainer: Trainer, paths: list[str]) -> None:
    """Remove files, once all that were saved before are safe."""
    if paths and isinstance(plugin := trainer.strategy.checkpoint_io, AsyncCheckpointIO):
        plugin.teardown()  # which waits for the saves, and raises their error
    for path in paths:
        trainer.strategy.remove_checkpoint(path)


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
