"""Read the files of a folder or an archive alike. Archives are never unpacked, so they can write nothing."""

import hashlib
import lzma
import os
import tarfile
import zipfile
import zlib
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".webp", ".gif", ".jfif")
MAX_FILE_BYTES = 2**31
_SYSTEM_NAMES = frozenset({"__macosx", "thumbs.db", "desktop.ini", "$recycle.bin", "system volume information"})


def is_stray(name: str) -> bool:
    """Whether a file or folder is one that systems and editors leave behind."""
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def is_image(name: str) -> bool:
    """Whether a file is named as an image."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def listing(folder: Path) -> list[str]:
    """The sorted names in `folder`, without strays; none if it is no folder."""
    return sorted(name for name in os.listdir(folder) if not is_stray(name)) if folder.is_dir() else []


def damaged(where: object, problem: object, head: bytes = b"") -> ValueError:
    """The error for a file that cannot be used."""
    if head.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        problem = "it is a web page (HTML), which a failed download saved under this name"
    return ValueError(f"Cannot read {where}: {problem}. Replace it with a good copy, or move it away.")


class Files:
    """A read-only set of files, named by their paths below `root` with forward slashes."""

    def __init__(self, root: Path) -> None:
        self.root = root

    @property
    def sizes(self) -> dict[str, int]:
        raise NotImplementedError

    def signature(self) -> str:
        """A digest that changes when the files do. It reads none of them."""
        raise NotImplementedError

    def top_files(self) -> list[Path]:
        """The files on disk that could be official downloads."""
        raise NotImplementedError

    def _contents(self, names: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        raise NotImplementedError

    def where(self, name: str) -> str:
        return str(self.root / name)

    def named(self, filename: str) -> str | None:
        """The least nested file called `filename`, in any letter case."""
        found = [name for name in self.sizes if name.rpartition("/")[2].lower() == filename]
        return min(found, key=lambda name: (name.count("/"), name), default=None)

    def read_many(self, names: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        """Each of `names` with its content, in the order that is fastest to read."""
        for name in names:
            if self.sizes[name] > MAX_FILE_BYTES:
                raise damaged(self.where(name), f"it claims {self.sizes[name]:,} bytes, over the limit of 2 GiB")
        return self._contents(names)

    def read(self, name: str) -> bytes:
        return dict(self.read_many([name]))[name]


class Folder(Files):
    """Some `entries` of a folder, with all that lies below them."""

    def __init__(self, root: Path, entries: Sequence[str]) -> None:
        super().__init__(root)
        self.entries = entries

    @cached_property
    def _listings(self) -> dict[str, tuple[list[str], array]]:
        """For each folder: its files, and the size and time of each in turn. Every start pays for this."""
        listings: dict[str, tuple[list[str], array]] = {}

        def walk(prefix: str, parents: tuple[str, ...]) -> None:
            folder = os.path.realpath(os.path.join(self.root, prefix))
            if folder in parents:  # a link to a folder above
                return
            with os.scandir(folder) as found:
                entries = sorted(found, key=attrgetter("name"))
            names, numbers = listings.setdefault(prefix, ([], array("q")))
            for entry in entries:
                if is_stray(name := entry.name) or not (prefix or name in wanted):
                    continue
                if entry.is_file() or (is_image(name) and not entry.is_dir()):  # a dead link matters if it was an image
                    stat = entry.stat()
                    names.append(name)
                    numbers.extend((stat.st_size, stat.st_mtime_ns))
                elif entry.is_dir():
                    walk(f"{prefix}{name}/", (*parents, folder))

        wanted = set(self.entries)
        walk("", ())
        return listings

    @cached_property
    def sizes(self) -> dict[str, int]:
        return {
            prefix + name: size
            for prefix, (names, numbers) in self._listings.items()
            for name, size in zip(names, numbers[::2], strict=True)
        }

    def signature(self) -> str:
        digest = hashlib.sha256()
        for prefix, (names, numbers) in self._listings.items():
            digest.update(os.fsencode("\0".join([prefix, *names])) + numbers.tobytes())
        return digest.hexdigest()

    def top_files(self) -> list[Path]:
        return [self.root / name for name in self._listings[""][0]]

    def _contents(self, names: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        for name in names:
            with open(os.path.join(self.root, name), "rb") as file:
                yield name, file.read()


class Archive(Files):
    """A zip or tar file, told apart by content. Symbolic links and paths that lead outside it are passed over."""

    def signature(self) -> str:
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
    def _members(self) -> dict[str, tuple[int, zipfile.ZipInfo | tarfile.TarInfo]]:
        found: list[tuple[str, int, zipfile.ZipInfo | tarfile.TarInfo]]
        with self._opened() as archive:
            if isinstance(archive, zipfile.ZipFile):
                found = [(info.filename, info.file_size, info) for info in archive.infolist() if not info.is_dir()]
            else:
                found = [(info.name, info.size, info) for info in archive if info.isfile() or info.islnk()]
                _read_to_end(archive)
        members = {}
        for path, size, info in found:
            parts = [part for part in path.replace("\\", "/").split("/") if part not in ("", ".")]
            if not any(map(is_stray, parts)):
                members["/".join(parts)] = size, info
        return members

    @cached_property
    def sizes(self) -> dict[str, int]:
        return {name: size for name, (size, _) in self._members.items()}

    def _contents(self, names: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        wanted = set(names)
        with self._opened() as archive:
            for name, (_, info) in self._members.items():
                if name in wanted:
                    file = archive.open(info) if isinstance(archive, zipfile.ZipFile) else archive.extractfile(info)  # type: ignore[arg-type]
                    yield name, file.read() if file else b""


def _read_to_end(archive: tarfile.TarFile) -> None:
    """`tarfile` takes a missing or damaged header for the end, and stops before the compression's checksum."""
    stream: Any = archive.fileobj
    stream.seek(archive.offset)
    if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise EOFError("no end marker")
    while stream.read(2**20):
        pass
