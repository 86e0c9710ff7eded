"""Read the files of a zip or tar archive in place. It is never unpacked, so it can write nothing."""

import bz2
import copy
import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from stat import S_ISLNK
from typing import IO, Any

from lightning_utils._common.errors import FileValueError
from lightning_utils.data.sources.files import (
    HIDDEN,
    MAX_FILE_BYTES,
    OVER_THE_LIMIT,
    SMALL_BYTES,
    Files,
    check_depth,
    damaged,
    is_hidden,
    is_image,
    is_left_by_a_tool,
    is_out_of_proportion,
)

Member = zipfile.ZipInfo | tarfile.TarInfo
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, OSError, RuntimeError)


def is_archive(name: str) -> bool:
    """Whether a file is named as an archive."""
    return name.lower().endswith((".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz"))


class Archive(Files):
    """A zip or tar file, told apart by content. Symbolic links are reported, and not followed."""

    def signature(self, names: Sequence[str] | None = None) -> str:
        stat = self.root.stat()
        return f"{stat.st_size}-{stat.st_mtime_ns}"

    def top_files(self) -> list[Path]:
        return [self.root]

    def where(self, name: str) -> str:
        return f"{name} in {self.root}"

    @cached_property
    def _head(self) -> bytes:
        with open(self.root, "rb") as file:
            return file.read(512)

    @contextmanager
    def _opened(self) -> Iterator[zipfile.ZipFile | tarfile.TarFile]:
        head = self._head
        try:
            with (
                zipfile.ZipFile(self.root, metadata_encoding="utf-8")
                if head.startswith(b"PK")
                else tarfile.open(self.root, tarinfo=_TarInfo)
            ) as archive:
                yield archive
        except UnicodeDecodeError as error:
            raise FileValueError(
                f"{self.root} has a name that is not in UTF-8, {error.object!r:.80}. Unpack it, and use its folder."
            ) from None
        except _DAMAGE as error:
            problem = f"it is cut short or damaged ({str(error).splitlines()[0].rstrip(':')})"
            raise damaged(self.root, problem, head) from error

    @cached_property
    def _members(self) -> dict[str, tuple[int, Member]]:
        members: dict[str, tuple[int, Member]] = {}
        with self._opened() as archive:
            for path, size, info, kind in _entries(archive):
                parts = [part for part in path.replace("\\", "/").split("/") if part not in ("", ".")]
                name = "/".join(parts)
                check_depth(self.root, len(parts))
                if not parts or any(map(is_hidden, parts)):
                    if is_image(name) and not any(map(is_left_by_a_tool, parts)):
                        self.skip(name, HIDDEN)
                elif kind == "folder":
                    self._folders.add(name)
                elif kind == "link":
                    self.skip(name, "a link in an archive is not followed")
                else:
                    if name in members:
                        self.skip(name, "a later file in the archive has the same name")
                    members[name] = size, info
        return members

    @cached_property
    def sizes(self) -> dict[str, int]:
        return {name: size for name, (size, _) in self._members.items()}

    def open_many(self, names: Sequence[str]) -> Iterator[tuple[str, IO[bytes]]]:
        return ((name, io.BytesIO(data)) for name, data in self.read_many(names))

    def _sources(self, names: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        self._check_readable(names)
        packed = self.root.stat().st_size
        for name in (name for name in names if self.sizes[name] > SMALL_BYTES):
            size, info = self._members[name]
            if is_out_of_proportion(size, min(getattr(info, "compress_size", packed), packed)):
                raise damaged(self.where(name), f"it would inflate to {size:,} bytes, {OVER_THE_LIMIT}")
        return self._inflated(names, MAX_FILE_BYTES)

    def _beginnings(self, names: Sequence[str]) -> Iterator[tuple[str, IO[bytes]]]:
        return ((name, io.BytesIO(data)) for name, data in self._inflated(names, SMALL_BYTES)) if names else iter(())

    def _inflated(self, names: Sequence[str], limit: int) -> Iterator[tuple[str, bytes]]:
        wanted = set(names)
        with self._opened() as archive:
            for name, (size, info) in self._members.items():
                if name in wanted:
                    yield name, _read(archive, info, min(size, limit))


def _read(archive: Any, info: Member, size: int) -> bytes:
    """The first `size` bytes of a member. No more than a little beyond them is inflated, whatever it holds."""
    if isinstance(info, tarfile.TarInfo):
        return archive.extractfile(info).read(size)
    if info.compress_type == zipfile.ZIP_BZIP2:  # zipfile would inflate all of it in one step
        packed = copy.copy(info)
        packed.compress_type, packed.file_size = zipfile.ZIP_STORED, info.compress_size
        del packed.CRC  # bzip2 has a checksum of its own
        return bz2.open(archive.open(packed)).read(size)
    with archive.open(info) as file:
        step = 1024 if info.compress_type == zipfile.ZIP_LZMA else max(size, 1)
        return b"".join([file.read(step) for _ in range(0, size, step)])


class _TarInfo(tarfile.TarInfo):
    """Refuses a header whose long name or attributes are huge, since `tarfile` reads those whole."""

    @classmethod
    def frombuf(cls, buf: Any, encoding: str, errors: str) -> "_TarInfo":
        info = super().frombuf(buf, encoding, errors)
        if info.type in b"LKxXg" and info.size > 2**16:
            raise EOFError(f"a header claims {info.size:,} bytes")
        return info


def _entries(archive: zipfile.ZipFile | tarfile.TarFile) -> Iterator[tuple[str, int, Member, str]]:
    """The path, size, record and kind of each entry."""
    if isinstance(archive, zipfile.ZipFile):
        for record in archive.infolist():
            kind = "folder" if record.is_dir() else "link" if S_ISLNK(record.external_attr >> 16) else "file"
            yield record.filename, record.file_size, record, kind
        return
    files: dict[str, tarfile.TarInfo] = {}
    for info in archive:
        file = files[info.name] = files.get(info.linkname, info) if info.islnk() else info
        yield info.name, file.size, file, "folder" if file.isdir() else "file" if file.isfile() else "link"
    _read_to_end(archive)


def _read_to_end(archive: tarfile.TarFile) -> None:
    """`tarfile` takes a missing or damaged header for the end, and stops before the compression's checksum."""
    stream: Any = archive.fileobj
    stream.seek(archive.offset)
    if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise EOFError("no end marker")
    while stream.read(2**20):
        pass
