"""The files of one template, and the search for the newest state among all files of a job."""

import os
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lightning.pytorch.plugins.io import CheckpointIO

from lightning_utils._common.errors import UsageError
from lightning_utils._common.files import local_path
from lightning_utils._lightning.loop import steps_and_batches
from lightning_utils.callbacks.checkpoint.io import exists, is_default, is_intact, plain_values
from lightning_utils.callbacks.checkpoint.position import KEY, POSITION
from lightning_utils.checkpoints.atomic import remove_partials
from lightning_utils.checkpoints.path import CheckpointPath, state_file


class Files(CheckpointPath):
    """A template's numbered files and its `save_last` one, in a folder that a change of directory does not move."""

    def __init__(self, template: str | os.PathLike) -> None:
        given = CheckpointPath(template, validate=False)
        folder = os.path.realpath(given.folder) if local_path(given.folder) else given.folder
        super().__init__(posixpath.join(folder, given.name), validate=False)
        self.last = self.in_folder(given.name.replace("%", "last"))

    def in_folder(self, path: str) -> str:
        """The file of the same name in this folder, which may have been moved."""
        return path and self.template.removesuffix(self.name) + os.path.basename(path)

    def newest(self) -> dict[str, list[str]]:
        """The files that may hold the newest state, each with the numbered ones before it."""
        numbered = [self.path(number) for number in self.steps()]
        found = {self.last: numbered} if exists(self.last) else {}
        return {**found, numbered[-1]: numbered[:-1]} if numbered else found

    def remove_partials(self) -> None:
        """Remove what killed writers have left."""
        if local_path(self.folder):
            remove_partials(self.folder, lambda name: self.in_folder(name) == self.last or self.step(name) is not None)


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
        return is_default(self.plugin) and not is_intact(path)

    def is_beyond(self, path: str, step: int) -> bool:
        """Whether a file lies beyond the step at which a run starts. A damaged one is not what that run came from."""
        return step == 0 or self.is_damaged(path) or self.read(path)["global_step"] > step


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
        foreign = [path for path in foreign if _run_of(states[path]) == _run_of(states[newest])]
    if requeued in foreign and not _is_of_these_files(states[str(requeued)], templates, has_files=newest is not None):
        foreign.remove(str(requeued))
    return max([*ours, *foreign], key=lambda path: _progress(states[path]), default=None)


def _progress(checkpoint: dict[str, Any]) -> tuple[int, int, bool, bool]:
    """A key that orders checkpoints by their training. At a tie, a whole state wins, and an epoch's end most."""
    point = POSITION.read(checkpoint[KEY])["point"] if KEY in checkpoint else None
    return *steps_and_batches(checkpoint), point is not None, point == "epoch"


def _run_of(checkpoint: dict[str, Any]) -> str | None:
    return checkpoint.get(KEY, {}).get("run")


def _is_of_these_files(checkpoint: dict[str, Any], templates: Sequence[Files], has_files: bool) -> bool:
    """Whether the run of a requeue file wrote to these folders. If its files are gone, the user has started afresh."""
    if has_files and _run_of(checkpoint) is not None:
        return True
    folders, states = {files.folder for files in templates}, checkpoint.get("callbacks", {}).values()
    ours = [state for state in states if isinstance(state, dict) and state.get("dirpath") in folders]
    return bool(ours) and (has_files or not any(state.get("saved") for state in ours))
