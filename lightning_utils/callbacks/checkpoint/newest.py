"""Look into checkpoints without loading them, and find the newest state among all files of a job."""

import io
import pickle
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lightning.pytorch.plugins.io import CheckpointIO

from lightning_utils._common.errors import UsageError
from lightning_utils._common.files import open_file
from lightning_utils._lightning.checkpoints import batches_behind
from lightning_utils.callbacks.checkpoint.files import Files
from lightning_utils.callbacks.checkpoint.io import is_default
from lightning_utils.callbacks.checkpoint.position import position_in, steps_behind
from lightning_utils.checkpoints.path import exists, state_file
from lightning_utils.checkpoints.reading import is_intact_archive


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
    try:
        with open_file(state_file(path)) as file, zipfile.ZipFile(file) as archive:
            (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            return _PlainValues(io.BytesIO(archive.read(name))).load()
    except zipfile.BadZipFile as error:
        raise UsageError(f"{path} is damaged, or was not written by `torch.save`. Move it away.") from error


@dataclass(frozen=True)
class Reader:
    """Looks into checkpoints, as the user's plugin and `weights_only` allow."""

    plugin: CheckpointIO
    weights_only: bool | None = None

    def read(self, path: str) -> dict[str, Any]:
        if is_default(self.plugin):
            return plain_values(path)
        options: dict[str, Any] = {} if self.weights_only is None else {"weights_only": self.weights_only}
        return self.plugin.load_checkpoint(state_file(path), **options)

    def is_damaged(self, path: str) -> bool:
        with open_file(state_file(path)) as file:
            return is_default(self.plugin) and not is_intact_archive(file)

    def is_beyond(self, path: str, step: int) -> bool:
        """Whether a file lies beyond the step at which a run starts. A damaged one is not what that run came from."""
        return step == 0 or self.is_damaged(path) or steps_behind(self.read(path)) > step

    def is_same_state(self, path: str, other: str) -> bool:
        return path == other or (exists(path) and batches_behind(self.read(path)) == batches_behind(self.read(other)))


def newest_state(reader: Reader, templates: Sequence[Files], others: Sequence[str], requeued: str | None) -> str | None:
    """The file with the most training behind it. File times would not do, since a copy changes them.

    Args:
        reader: What opens the files.
        templates: The files of the job's TemplateCheckpoints. The first wins a tie.
        others: Files that Lightning's own callbacks offer.
        requeued: SLURM's requeue file, whose folder other jobs may share.
    """
    ours = {path: earlier for files in templates for path, earlier in files.newest().items()}
    for path, earlier in ours.items():
        if reader.is_damaged(path):
            remedy = (
                f"The one before it is {earlier[-1]}: move the damaged file away to go on from there."
                if earlier
                else "There is no earlier one: move it away to start afresh."
            )
            raise UsageError(f"The newest checkpoint, {path}, is damaged. {remedy}")
    foreign = [path for path in (*others, requeued) if path and exists(path) and not reader.is_damaged(path)]
    if len(ours) == 1 and not foreign:
        return next(iter(ours))
    states = {path: reader.read(path) for path in (*ours, *foreign)}
    newest = max(ours, key=lambda path: _progress(states[path]), default=None)
    if newest is not None:
        foreign = [path for path in foreign if position_in(states[path])["run"] == position_in(states[newest])["run"]]
    if requeued in foreign and not _is_of_these_files(states[str(requeued)], templates, has_files=newest is not None):
        foreign.remove(str(requeued))
    return max([*ours, *foreign], key=lambda path: _progress(states[path]), default=None)


def _progress(checkpoint: dict[str, Any]) -> tuple[int, int, bool, bool]:
    """A key that orders checkpoints by their training. At a tie, one from a boundary wins, and an epoch's end most."""
    point = position_in(checkpoint)["point"]
    return checkpoint["global_step"], batches_behind(checkpoint), point is not None, point == "epoch"


def _is_of_these_files(checkpoint: dict[str, Any], templates: Sequence[Files], has_files: bool) -> bool:
    """Whether the run of a requeue file wrote to these folders. If its files are gone, the user has started afresh."""
    if has_files and position_in(checkpoint)["run"] is not None:
        return True
    folders, states = {files.folder for files in templates}, checkpoint.get("callbacks", {}).values()
    ours = [state for state in states if isinstance(state, dict) and state.get("dirpath") in folders]
    return bool(ours) and (has_files or not any(state.get("saved") for state in ours))
