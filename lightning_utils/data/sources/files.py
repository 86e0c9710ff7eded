"""Read the files of a folder, or those of a list, by one interface that archives share."""

import hashlib
import os
import zlib
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import IO, Any

from lightning_utils._common.errors import FileValueError, MissingFileError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".webp", ".gif", ".jfif")
MAX_FILE_BYTES = 2**31
SMALL_BYTES = 2**24  # so much may be inflated from anything
MOST_INFLATION = 50  # times the packed size, beyond that; the published datasets stay under 6
OVER_THE_LIMIT = f"over the limit of 2 GiB or of {MOST_INFLATION} times its packed size (if it is sound, unpack it)"
MOST_DEPTH = 64  # of folders
MOST_VISITS = 16  # to one folder, through links
HIDDEN = "a name that begins with a dot counts as hidden"
_SYSTEM_NAMES = frozenset({"__macosx", "thumbs.db", "desktop.ini", "$recycle.bin", "system volume information"})
_TOOL_PREFIXES = (
    *("._", ".appledouble", ".cache", ".dvc", ".fseventsd", ".git", ".idea", ".ipynb_checkpoints", ".lightning_utils"),
    *(".spotlight", ".svn", ".temporaryitems", ".thumb", ".trash", ".venv", ".vscode"),
)


def is_hidden(name: str) -> bool:
    """Whether a file or folder is hidden, or one that systems leave behind."""
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def is_left_by_a_tool(name: str) -> bool:
    """Whether a hidden file or folder is known to hold nothing of the user's, so that it need not be reported."""
    return name.lower().startswith(_TOOL_PREFIXES) or name.lower() in _SYSTEM_NAMES


def is_image(name: str) -> bool:
    """Whether a file is named as an image."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def listing(folder: Path) -> list[str]:
    """The sorted names in `folder`, without hidden ones; none if it is no folder."""
    return sorted(name for name in os.listdir(folder) if not is_hidden(name)) if folder.is_dir() else []


def damaged(where: object, problem: object, head: bytes = b"") -> FileValueError:
    """The error for a file that cannot be used."""
    if head.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        problem = "it is a web page (HTML), which a failed download saved under this name"
    return FileValueError(f"Cannot read {where}: {problem}. Replace it with a good copy, or move it away.")


def is_out_of_proportion(size: int, packed: int) -> bool:
    """Whether to refuse to inflate `packed` bytes to `size`."""
    return size > min(MAX_FILE_BYTES, max(SMALL_BYTES, MOST_INFLATION * packed))


def check_depth(where: object, depth: int) -> None:
    """Refuse folders that nest without end."""
    if depth > MOST_DEPTH:
        raise FileValueError(f"{where} has folders over the limit of {MOST_DEPTH} levels deep. Move those away.")


class Files:
    """The files of a dataset, in a folder or an archive alike. Each is named by its path, with forward slashes.

    Attributes:
        root: The folder or the archive.

    >>> def labels_in(files):  # as `FileDataModule.read_files` gets them
    ...     return files.read(files.named("labels.txt")).decode().split()
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._folders: set[str] = set()
        self._skipped: dict[str, dict[str, None]] = {}

    @property
    def sizes(self) -> dict[str, int]:
        """The name of each file, and its size in bytes."""
        raise NotImplementedError

    @property
    def names(self) -> list[str]:
        """The name of each file, sorted. Hidden files, and those that systems leave behind, are not among them."""
        return sorted(self.sizes)

    @property
    def folders(self) -> list[str]:
        """The name of each folder, an empty one too."""
        implied = {name.rpartition("/")[0] for name in self.sizes}
        return sorted((self._folders | implied) - {""})

    def where(self, name: str) -> str:
        """The place of a file, for a message."""
        return str(self.root / name)

    def named(self, filename: str) -> str | None:
        """The least nested file called `filename`, in any letter case."""
        found = [name for name in self.sizes if name.rpartition("/")[2].lower() == filename.lower()]
        return min(found, key=lambda name: (name.count("/"), name), default=None)

    def read(self, name: str) -> bytes:
        """The content of a file."""
        return dict(self.read_many([name]))[name]

    def read_many(self, names: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        """Each of `names` with its content, in the order that is fastest to read."""
        return ((name, Path(x).read_bytes() if isinstance(x, str) else x) for name, x in self._sources(names))

    def open_many(self, names: Sequence[str]) -> Iterator[tuple[str, IO[bytes]]]:
        """Each of `names` as an open file, which is valid until the next one is asked for."""
        for name in names:
            with open(os.path.join(self.root, name), "rb") as file:
                yield name, file

    def skip(self, name: str, reason: str) -> None:
        """Note that a file or folder is left out. The user is told how many are for each `reason`, and one name."""
        self._skipped.setdefault(reason, {})[name] = None

    def notices(self) -> list[str]:
        """A sentence for each reason for which something was left out."""
        return [
            f"{len(names):,} of the files or folders {'was' if len(names) == 1 else 'were'} skipped, such as "
            f"{self.where(min(names))}: {reason}."
            for reason, names in self._skipped.items()
        ]

    def identity(self) -> str:
        """What tells this set of files from any other, also after it has changed."""
        return str(self.root)

    def signature(self, names: Sequence[str] | None = None) -> str:
        """A digest that changes when one of `names` does, or by default any file. It reads hardly any."""
        raise NotImplementedError

    def top_files(self) -> list[Path]:
        """The files on disk that could be official downloads."""
        return [self.root / name for name in self.sizes if "/" not in name]

    def _sources(self, names: Sequence[str]) -> Iterator[tuple[str, str | bytes]]:
        """Each of `names` with its path or, if it has none, its content."""
        self._check_readable(names)
        return ((name, os.path.join(self.root, name)) for name in names)

    def _beginnings(self, names: Sequence[str]) -> Iterator[tuple[str, IO[bytes]]]:
        """As `open_many`, but a file may end after `SMALL_BYTES`."""
        return self.open_many(names)

    def _check_readable(self, names: Sequence[str]) -> None:
        for name in names:
            if name not in self.sizes:
                raise MissingFileError(f"There is no file {self.where(name)}.")
            if self.sizes[name] > MAX_FILE_BYTES:
                raise damaged(self.where(name), f"it claims {self.sizes[name]:,} bytes, over the limit of 2 GiB")


class Folder(Files):
    """Some `entries` of a folder, or all of them, with all that lies below. `without` is a folder to leave out."""

    def __init__(self, root: Path, entries: Sequence[str] | None = None, without: Path | None = None) -> None:
        super().__init__(root)
        self._entries, self._without = None if entries is None else set(entries), without and str(without)

    @cached_property
    def _listings(self) -> dict[str, tuple[list[str], array]]:
        """For each folder: its files, and the size and time of each in turn. Every start of a run reads these."""
        listings: dict[str, tuple[list[str], array]] = {}
        visits = Counter[str]()

        def walk(prefix: str, parents: tuple[str, ...]) -> None:
            folder = os.path.realpath(os.path.join(self.root, prefix))
            is_a_loop = folder in parents  # a link leads to a folder above
            if is_a_loop or (prefix and folder == self._without):
                return
            check_depth(self.root, prefix.count("/"))
            visits[folder] += 1
            if visits[folder] > MOST_VISITS:
                raise FileValueError(f"Links lead to {folder} in over {MOST_VISITS} ways, as by {prefix}. Remove some.")
            with os.scandir(folder) as found:
                entries = sorted(found, key=attrgetter("name"))
            self._folders.add(prefix[:-1])
            names, numbers = listings.setdefault(prefix, ([], array("q")))
            for entry in entries:
                name = entry.name
                if not (prefix or self._entries is None or name in self._entries):
                    continue
                if is_hidden(name):
                    if not is_left_by_a_tool(name) and (is_image(name) or entry.is_dir()):
                        self.skip(prefix + name, HIDDEN)
                elif entry.is_file() or (is_image(name) and not os.path.exists(entry)):  # `stat` raises for that
                    stat = entry.stat()
                    names.append(name)
                    numbers.extend((stat.st_size, stat.st_mtime_ns))
                elif entry.is_dir():
                    walk(f"{prefix}{name}/", (*parents, folder))
                elif os.path.exists(entry):
                    self.skip(prefix + name, "it is a pipe, a socket or a device")
                else:
                    self.skip(
                        prefix + name, "it cannot be reached, as when a link leads to a drive that is not mounted"
                    )

        walk("", tuple(map(str, self.root.resolve().parents)))
        return listings

    def _column(self, offset: int) -> dict[str, int]:
        """For each file its size, with `offset` 0, or its time of change, with 1."""
        return {
            prefix + name: number
            for prefix, (names, numbers) in self._listings.items()
            for name, number in zip(names, numbers[offset::2], strict=True)
        }

    @cached_property
    def sizes(self) -> dict[str, int]:
        return self._column(0)

    def _openings(self) -> list[Any]:
        """How each folder's first image begins. Two folders that swap their names may agree in all else."""
        found = []
        for prefix, (names, _) in self._listings.items():
            if (first := next(filter(is_image, names), None)) is not None:
                with suppress(OSError), open(os.path.join(self.root, prefix, first), "rb") as file:
                    found.append(zlib.crc32(file.read(2**16)))
        return found

    def signature(self, names: Sequence[str] | None = None) -> str:
        if names is not None:
            times = self._column(1)
            return digest([(self.sizes.get(name), times.get(name)) for name in names] + self._openings())
        running = hashlib.sha256(ascii(self._openings()).encode())
        for prefix, (found, numbers) in self._listings.items():
            running.update(os.fsencode("\0".join([prefix, *found])) + numbers.tobytes())
        return running.hexdigest()


class Listed(Files):
    """The files of a list, whose names are absolute or start from `root`."""

    def __init__(self, root: Path, names: Sequence[str]) -> None:
        super().__init__(root)
        if missing := [name for name in names if not os.path.isfile(os.path.join(root, name))]:
            raise MissingFileError(
                f"{len(missing):,} of the {len(names):,} image files are not there, such as {self.where(missing[0])}. "
                "Correct their paths, or pass the folder that they start from as `data_dir`."
            )
        stats = ((name, os.stat(os.path.join(root, name))) for name in names)
        self._numbers = {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats}

    @cached_property
    def sizes(self) -> dict[str, int]:
        return {name: size for name, (size, _) in self._numbers.items()}

    def identity(self) -> str:
        return digest([str(self.root), *self._numbers])

    def signature(self, names: Sequence[str] | None = None) -> str:
        return digest([self._numbers[name] for name in names or self._numbers])


def digest(value: object) -> str:
    """A short fingerprint of plain data."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
