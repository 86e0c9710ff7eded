"""Read the files of a zip or tar archive in place. It is never unpacked, so it can write nothing."""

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

from lightning_utils.data.sources.files import HIDDEN, Files, damaged, is_hidden, is_image, is_left_by_a_tool

Member = zipfile.ZipInfo | tarfile.TarInfo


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
            with zipfile.ZipFile(self.root) if head.startswith(b"PK") else tarfile.open(self.root) as archive:
                yield archive
        except (
            zipfile.BadZipFile,
            tarfile.TarError,
            EOFError,
            zlib.error,
            lzma.LZMAError,
            OSError,
            RuntimeError,
        ) as error:
            problem = f"it is cut short or damaged ({str(error).splitlines()[0].rstrip(':')})"
            raise damaged(self.root, problem, head) from error

    @cached_property
    def _members(self) -> dict[str, tuple[int, Member]]:
        members: dict[str, tuple[int, Member]] = {}
        with self._opened() as archive:
            for path, size, info, kind in _entries(archive):
                parts = [part for part in path.replace("\\", "/").split("/") if part not in ("", ".")]
                name = "/".join(parts)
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

    def _contents(self, names: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        wanted = set(names)
        with self._opened() as archive:
            for name, (_, info) in self._members.items():
                if name in wanted:
                    file = archive.open(info) if isinstance(archive, zipfile.ZipFile) else archive.extractfile(info)  # type: ignore[arg-type]
                    yield name, file.read() if file else b""


def _entries(archive: zipfile.ZipFile | tarfile.TarFile) -> Iterator[tuple[str, int, Member, str]]:
    """The path, size, record and kind of each entry."""
    if isinstance(archive, zipfile.ZipFile):
        for record in archive.infolist():
            kind = "folder" if record.is_dir() else "link" if S_ISLNK(record.external_attr >> 16) else "file"
            yield record.filename, record.file_size, record, kind
        return
    for info in archive:
        yield (
            info.name,
            info.size,
            info,
            "folder" if info.isdir() else "file" if info.isfile() or info.islnk() else "link",
        )
    _read_to_end(archive)


def _read_to_end(archive: tarfile.TarFile) -> None:
    """`tarfile` takes a missing or damaged header for the end, and stops before the compression's checksum."""
    stream: Any = archive.fileobj
    stream.seek(archive.offset)
    if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise EOFError("no end marker")
    while stream.read(2**20):
        pass
