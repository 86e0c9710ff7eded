"""Paths and URLs alike. A name is never a pattern, and an error of the filesystem never passes for an absent file."""

import os
from contextlib import suppress
from typing import IO, Any

import fsspec

AnyPath = str | os.PathLike[str]


def local_path(path: AnyPath) -> str | None:
    """`path` on this machine's filesystem, or None if it is the URL of another."""
    text = os.fspath(path)
    if text.startswith(("file://", "local://")):
        return fsspec.core.url_to_fs(text)[1]
    return None if "://" in text else os.path.expanduser(text)


def filesystem_of(path: AnyPath) -> tuple[fsspec.AbstractFileSystem, str]:
    """The filesystem, and the path within it."""
    local = local_path(path)
    return fsspec.core.url_to_fs(os.fspath(path)) if local is None else (fsspec.filesystem("file"), local)


def open_file(path: AnyPath, mode: str = "rb", **options: Any) -> IO[Any]:
    """Open a file. To write one, its folder is made first."""
    filesystem, inner = filesystem_of(path)
    if "w" in mode:
        with suppress(PermissionError):  # one may be allowed to write into a bucket, and not to make one
            filesystem.makedirs(os.path.dirname(inner) or ".", exist_ok=True)
    return filesystem.open(inner, mode, **options)


def read_text(path: AnyPath) -> str | None:
    """The content of a file, or None if there is none."""
    try:
        with open_file(path) as file:
            return file.read().decode()
    except FileNotFoundError:
        return None


def remove(path: AnyPath) -> None:
    """Remove a file, or a folder with all that it holds, if it is there."""
    filesystem, inner = filesystem_of(path)
    with suppress(FileNotFoundError):
        if filesystem.isdir(inner):
            filesystem.rm(inner, recursive=True)
        else:
            filesystem.rm_file(inner)
