"""How the Trainer finds, opens and collects checkpoints, and the counters of its loop in them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

from lightning_utils._lightning.names import wrapped


class FindsLastItself(ModelCheckpoint):
    """A ModelCheckpoint that learns of `ckpt_path="last"`, and must then be `choosing_the_checkpoint`."""

    def _on_asked_for_last(self, trainer: Trainer) -> None:
        """Called before the stage is set up."""

    def _find_last_checkpoints(self, trainer: Trainer) -> set[str]:
        self._on_asked_for_last(trainer)
        return {__file__}  # any file will do until then, and without one Lightning would warn of a fresh start


def choosing_the_checkpoint(trainer: Trainer, choose: Callable[[Any, bool | None], Any]) -> AbstractContextManager:
    """A block in which the Trainer opens `choose(path, weights_only)` in the place of `path`."""

    def open_chosen(start: Callable[..., None], checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
        start(choose(checkpoint_path, weights_only), weights_only=weights_only)

    return wrapped(trainer._checkpoint_connector, "resume_start", open_chosen)


def last_files_of_other_callbacks(trainer: Trainer) -> list[str]:
    """What Lightning's own checkpoint callbacks offer for `ckpt_path="last"`."""
    paths: list[str] = []
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, OnExceptionCheckpoint):
            paths.append(callback.ckpt_path)
        elif isinstance(callback, ModelCheckpoint) and not isinstance(callback, FindsLastItself):
            paths += sorted(callback._find_last_checkpoints(trainer))
    return paths


def requeue_file(trainer: Trainer) -> str | None:
    """The newest file that Lightning has written for a requeue by SLURM."""
    return trainer._checkpoint_connector._hpc_resume_path


def collect_checkpoint(trainer: Trainer, weights_only: bool) -> dict[str, Any]:
    """What `save_checkpoint` would write."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only)


def batches_behind(checkpoint: dict[str, Any]) -> int:
    """The batches that a checkpoint has trained on. They tell apart the states in one accumulation window."""
    progress = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.batch_progress")
    return progress["total"]["processed"] if progress else 0


def take_loader_states(checkpoint: dict[str, Any]) -> list[dict[str, Any]]:
    """Take out the states of the training loaders, which Lightning loads only in mid-epoch and not always then."""
    return checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader", [])


def write_position(checkpoint: dict[str, Any], epoch: int, is_open: bool) -> None:
    """Set the checkpoint's counters to where the run goes on, so that it resumes well even without our callback.

    An epoch `is_open` until its last batch and hook, so that a higher limit goes on inside one that a stop cut short.
    """
    loop = checkpoint["loops"]["fit_loop"]
    checkpoint["epoch"], ended = epoch, epoch + (not is_open)
    counts = {"ready": ended + is_open, "started": ended + is_open, "processed": ended, "completed": ended}
    loop["epoch_progress"] = {"total": counts, "current": dict(counts)}
    if not is_open:
        loop["epoch_loop.batch_progress"].update(current=dict.fromkeys(counts, 0), is_last_batch=False)
