"""The files of one template on the disk."""

import os
import posixpath
import secrets
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_utils._common.errors import WrongStateError
from lightning_utils._common.files import AnyPath, local_path, open_file, read_text, remove
from lightning_utils.checkpoints.atomic import atomic_write, partial_beside, remove_partials
from lightning_utils.checkpoints.path import CheckpointPath, exists


class Files(CheckpointPath):
    """A template's numbered files and its `save_last` one, in a folder that a change of directory does not move.

    Two hidden files lie beside them. One names the live job. The other, only at a URL, names the newest file, since a
    store may list that late.
    """

    def __init__(self, template: AnyPath) -> None:
        given = CheckpointPath(template, validate=False)
        folder = os.path.realpath(given.folder) if local_path(given.folder) else given.folder
        super().__init__(posixpath.join(folder, given.name), validate=False)
        self.last = self.in_folder(given.name.replace("%", "last"))
        self.is_local = local_path(folder) is not None
        self._claim, self._note = (self.in_folder(f".{given.name}.{kind}") for kind in ("job", "newest"))
        self._token: str | None = None

    def in_folder(self, path: str) -> str:
        """The file of the same name in this folder, which may have been moved."""
        return path and self.template.removesuffix(self.name) + os.path.basename(path)

    def holds(self, path: str) -> bool:
        """Whether `path` lies in this folder."""
        folder = os.path.dirname(local_path(path) or path)
        return self.folder == (os.path.realpath(folder) if local_path(path) else folder)

    def key_among(self, states: Mapping[str, Any]) -> str | None:
        """The key of this template's callback among the states in a checkpoint."""
        return next((key for key in states if isinstance(key, str) and key.endswith(f"}}{self.name!r}")), None)

    def steps(self) -> list[int]:
        noted = None if self.is_local else self.step(read_text(self._note) or "")
        return sorted({*super().steps(), *([noted] if noted is not None and exists(self.path(noted)) else [])})

    def newest(self) -> dict[str, list[str]]:
        """The files that may hold the newest state, each with the numbered ones before it."""
        numbered = [self.path(number) for number in self.steps()]
        found = {self.last: numbered} if exists(self.last) else {}
        return {**found, numbered[-1]: numbered[:-1]} if numbered else found

    def note_newest(self, written: list[str], link_to: str | None) -> None:
        """After files have been written: note the numbered one, and let the `save_last` file be a link to `link_to`."""
        for path in written:
            if not self.is_local and path != self.last:
                with atomic_write(self._note) as file:
                    file.write(os.path.basename(path).encode())
        if link_to is None:
            return
        link = partial_beside(Path(self.last))
        try:
            os.symlink(os.path.basename(link_to), link)
        except OSError:  # Windows lets few users make one
            shutil.copy(link_to, link)
        os.replace(link, self.last)

    def claim(self) -> None:
        """Take the template from any other job, living or killed, and remove what killed writers have left."""
        self._token = secrets.token_hex(8)
        with open_file(self._claim, "wb") as file:
            file.write(self._token.encode())
        if self.is_local:
            remove_partials(self.folder, lambda name: self.in_folder(name) == self.last or self.step(name) is not None)

    def check_claim(self) -> None:
        """Raise if a job that started later has taken the template."""
        if read_text(self._claim) != self._token:
            raise WrongStateError(
                f"Another job has started on the template {self.template} since this one did, or its folder was "
                "emptied. This one stops, so that their files do not mix. Give each job a template of its own."
            )

    def release(self) -> None:
        """Remove the claim if it is still this job's. One that stays does no harm."""
        with suppress(OSError):
            if self._token is not None and read_text(self._claim) == self._token:
                remove(self._claim)
        self._token = None
