"""Safe saving of checkpoints, and the search for the newest one."""

import zipfile
from collections.abc import Callable, Sequence
from typing import Any

import fsspec
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.io import CheckpointIO, TorchCheckpointIO

from lightning_utils.checkpoints.atomic import atomic_write
from lightning_utils.checkpoints.path import CheckpointPath, local_path, state_file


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


def _check_whole(path: str, earlier: Sequence[str]) -> None:
    """Raise if `path` fails its checksums, which `torch.load` does not look at."""
    filesystem, inner = fsspec.core.url_to_fs(state_file(path))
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


def is_beyond(plugin: CheckpointIO, path: str, step: int) -> bool:
    """Whether the checkpoint in `path` lies beyond the optimizer step at which a run starts."""
    try:
        return step == 0 or plugin.load_checkpoint(state_file(path))["global_step"] > step
    except Exception:  # a file that cannot be read is not the one that the run came from
        return True


def newest_file(plugin: CheckpointIO, places: Sequence[tuple[CheckpointPath, str]]) -> str | None:
    """The file with the most steps behind it, among templates and their `save_last` files. The first wins a tie."""
    candidates = []
    for files, last in places:
        numbered = [files.path(number) for number in files.steps()]
        candidates += [(last, numbered)] if exists(last) else []
        candidates += [(numbered[-1], numbered[:-1])] if numbered else []
    for path, earlier in candidates if is_default(plugin) else ():
        _check_whole(path, earlier)
    paths = [path for path, _ in candidates]
    if len(paths) > 1:
        return max(paths, key=lambda path: plugin.load_checkpoint(state_file(path))["global_step"])
    return paths[0] if paths else None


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
