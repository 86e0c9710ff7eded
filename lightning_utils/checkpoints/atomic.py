"""Write a file whole or not at all."""

import errno
import io
import os
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from lightning_utils._common.errors import UsageError
from lightning_utils._common.files import AnyPath, filesystem_of, local_path, open_file

_PARTIAL = re.compile(r"\.(.+)\.[0-9a-f]{8}\.partial")
_PAUSES = (0.05, 0.2, 0.75, 2.0)  # seconds


def atomic_write(path: AnyPath) -> AbstractContextManager[BinaryIO]:
    """Open a path or a URL for writing. The file takes its place once it is complete, and a failure is an error."""
    local = local_path(path)
    return _uploaded(os.fspath(path)) if local is None else _renamed(Path(local))


@contextmanager
def _uploaded(url: str) -> Iterator[BinaryIO]:
    yield (content := io.BytesIO())
    try:
        with filesystem_of(url)[0].transaction, open_file(url, "wb") as file:
            file.write(content.getbuffer())
    except NotImplementedError as error:
        raise UsageError(f"{url} is on a filesystem that cannot be written. Save elsewhere.") from error
    except OSError as error:
        error.args = (f"Could not save {url}: {error}",) if error.errno is None else error.args
        raise


def partial_beside(path: Path) -> Path:
    """A hidden name for `path` until it is complete. A rename is atomic only within one filesystem."""
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")


@contextmanager
def _renamed(path: Path) -> Iterator[BinaryIO]:
    partial = partial_beside(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "x+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        when_free(lambda: os.replace(partial, path))
    except BaseException as error:
        with suppress(OSError):
            partial.unlink()
        if (code := _out_of_space(error)) is not None:
            raise OSError(
                code,
                f"Could not save {path}: the disk is full, or a quota is used up ({os.strerror(code)}). "
                "Earlier files are untouched. Free some space, or save elsewhere.",
            ) from None
        raise
    with suppress(OSError):  # not every system can sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def when_free(change: Callable[[], object]) -> None:
    """Replace or delete a file. Windows refuses while a program has it open, as virus scanners do for a moment."""
    for pause in _PAUSES:
        with suppress(PermissionError):
            change()
            return
        time.sleep(pause)
    change()


def _out_of_space(error: BaseException | None) -> int | None:
    """The error number if `error` comes from a full disk or a used-up quota, and otherwise None."""
    # `torch.save` hides a failed write behind an error of its own.
    while error is not None:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return error.errno
        error = error.__context__
    return None


def remove_partials(folder: str | os.PathLike[str], is_ours: Callable[[str], object]) -> None:
    """Remove what killed writers left of the files whose names `is_ours` accepts."""
    for path in Path(folder).glob(".*.partial"):
        if (match := _PARTIAL.fullmatch(path.name)) and is_ours(match[1]):
            remove_unless_in_use(path)


def remove_unless_in_use(path: Path) -> None:
    """Remove a leftover. Windows refuses while the file is open or mapped, and it then stays for a later call."""
    with suppress(PermissionError):
        path.unlink(missing_ok=True)
