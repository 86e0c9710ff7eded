"""Whether files can be made in a folder."""

import errno
import os
import secrets
import shutil
import sys
from pathlib import Path

from lightning_utils._common.errors import MissingFileError


def nearest_existing(folder: Path) -> Path:
    """`folder`, or the closest one above it that exists. On Windows there is none if the drive is absent."""
    for candidate in (folder.absolute(), *folder.absolute().parents):
        if os.path.lexists(candidate):
            return candidate
    raise MissingFileError(errno.ENOENT, "there is no such drive or share", folder.anchor)


def probe(folder: Path, name: str = "probe") -> None:
    """Raise an OSError unless `folder` can be made, with a file of that name in it. That leaves nothing behind."""
    # Where Windows denies access, `tempfile` takes that for a name in use, and tries others without end.
    scratch = nearest_existing(folder) / f".probe{secrets.token_hex(4)}"
    scratch.mkdir()
    try:
        (scratch / name).write_bytes(b"probe")
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def is_writable(folder: Path) -> bool:
    """Whether `folder` can be made and written. One without write bits counts as read-only even for root."""
    if sys.platform != "win32":
        existing = nearest_existing(folder)
        return os.access(existing, os.W_OK) and bool(existing.stat().st_mode & 0o222)
    # There `os.access` allows every folder, and the bits are off for some that can be written, such as Pictures.
    try:
        probe(folder)
    except OSError:
        return False
    return True
