"""Which jobs use a file of the cache, on this machine or on another that shares its disk."""

import os
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_utils.data.sources.files import digest

if TYPE_CHECKING:
    from filelock import BaseFileLock

SUFFIX = ".user"
LONGEST_JOB = 30 * 24 * 3600  # seconds, after which the claim of another machine counts as that of a killed job


def lock(path: Path) -> "BaseFileLock":
    """A lock whose file follows the umask, so that a group can share its folder."""
    from filelock import FileLock  # like pooch, imported on use to keep the package's import short

    with open(path, "ab") as file:
        return FileLock(path, mode=os.fstat(file.fileno()).st_mode & 0o777, thread_local=False)


def claim(path: Path) -> Callable[[], None]:
    """Keep other jobs from removing `path` until the result is called. In a read-only folder that cannot be said."""
    mark = path.with_name(f"{path.stem}.{digest(socket.gethostname())}.{secrets.token_hex(4)}{SUFFIX}")
    pid = os.getpid()
    try:
        (held := lock(mark)).acquire()
    except OSError:
        return lambda: None

    def give_up() -> None:
        if os.getpid() == pid:  # and not a forked worker
            held.release()
            with suppress(OSError):
                mark.unlink()

    return give_up


def is_live(mark: Path) -> bool:
    """Whether the job behind a claim may still run. A lock tells that only on one machine."""
    try:
        if digest(socket.gethostname()) not in mark.name and time.time() - mark.stat().st_mtime < LONGEST_JOB:
            return True
        with lock(mark).acquire(timeout=0):
            return False
    except OSError as error:  # which filelock's Timeout is too
        return not isinstance(error, FileNotFoundError)
