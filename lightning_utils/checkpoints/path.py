"""File names with a `%` for a number."""

import os
import re
import secrets
from pathlib import Path

from lightning_utils._common.arguments import whole_number
from lightning_utils._common.errors import UsageError
from lightning_utils._common.files import filesystem_of, local_path, open_file, remove
from lightning_utils.checkpoints import folders
from lightning_utils.checkpoints.atomic import atomic_write


def state_file(path: str) -> str:
    """The file with a checkpoint's step and callback states. In a sharded checkpoint's folder it is written last."""
    filesystem, inner = filesystem_of(path)
    return f"{path}/meta.pt" if filesystem.isdir(inner) else path


def exists(checkpoint: str) -> bool:
    """Whether a checkpoint is there. It is opened, since a listing may lag behind, and hides the errors of a store."""
    try:
        open_file(state_file(checkpoint)).close()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


class CheckpointPath:
    """A file name in which `%` stands for a step or an epoch.

    Args:
        template: A path or an fsspec URL with exactly one `%` in its file name. A bare file name means the
            current folder.
        validate: Prove that the folder can be made and written. That leaves nothing behind.

    >>> CheckpointPath("runs/model.%.pt", validate=False).path(100)
    'runs/model.100.pt'
    """

    def __init__(self, template: str | os.PathLike[str], validate: bool = True) -> None:
        self.template = local_path(template) or os.fspath(template)
        self.name = os.path.basename(self.template)
        if self.name.count("%") != 1:
            raise UsageError(
                f"A checkpoint template needs exactly one % in its file name, as in 'runs/model.%.pt', "
                f"but {self.name!r} has {self.name.count('%')}."
            )
        if printf := re.search(r"%(\d+[dis]?|[-+]\d+[dis]\b|[dis](?![a-zA-Z]))", self.name):
            raise UsageError(
                f"The checkpoint template {self.name!r} has {printf[0]!r}, but it is no printf format: "
                f"the % alone becomes the number. Write {self.name.replace(printf[0], '%')!r}."
            )
        self._prefix = self.template.removesuffix(self.name)
        self.folder = os.path.dirname(self.template) or "."
        if self._prefix.endswith("://"):
            self.folder = self._prefix
        self._pattern = re.compile("(0|[1-9][0-9]*)".join(map(re.escape, self.name.split("%"))))
        if validate:
            self._validate()

    def __repr__(self) -> str:
        return f"CheckpointPath({self.template!r})"

    def path(self, step: int) -> str:
        """The path for `step`, whether the file exists or not."""
        return self._prefix + self.name.replace("%", str(whole_number("step", step, 0)))

    def step(self, path: str | os.PathLike[str]) -> int | None:
        """The number in the file name of `path`, or None if the name does not follow the template."""
        match = self._pattern.fullmatch(os.path.basename(path))
        return int(match[1]) if match else None

    def steps(self) -> list[int]:
        """The numbers of the files on disk, and of the folders that are sharded checkpoints, in ascending order."""
        filesystem, folder = filesystem_of(self.folder)
        filesystem.invalidate_cache()
        try:
            listed = {self.step(path) for path in filesystem.ls(folder, detail=False)}
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(step for step in listed if step is not None and exists(self.path(step)))

    def latest(self) -> str | None:
        """The path of the file with the highest number, or None if there is none."""
        steps = self.steps()
        return self.path(steps[-1]) if steps else None

    def _validate(self) -> None:
        try:
            if local_path(self.folder) is None:
                with atomic_write(probe := f"{self._prefix}.{secrets.token_hex(8)}.probe") as file:
                    file.write(b"probe")
                remove(probe)
            else:
                folders.probe(Path(self.folder), self.name)
        except OSError as error:
            raise type(error)(
                f"The checkpoint folder {self.folder} cannot be made or written: {error.strerror or error}. "
                "Choose another folder, or correct its permissions."
            ) from error
