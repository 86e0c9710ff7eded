"""The file of decoded images: `uint8` pixels, a JSON description, then that description's length and checksum."""

import glob
import json
import math
import os
import re
import secrets
import shutil
import struct
import time
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from lightning.pytorch.utilities import rank_zero_info
from tqdm.auto import tqdm

from lightning_utils.checkpoints.atomic import atomic_write, remove_partials, remove_unless_in_use
from lightning_utils.checkpoints.folders import is_writable
from lightning_utils.data.sources.files import digest
from lightning_utils.data.sources.store import PixelFile

VERSION = 2  # a cache of another version is built again
# A larger file is checksummed only if its time has changed, to keep the first batch within a second.
ALWAYS_VERIFY_BYTES = 2**28
_FOOTER = struct.Struct("<QI")
Cached = tuple[PixelFile, dict[str, Any]]


@dataclass
class Decoded:
    """Images on their way into the cache."""

    shape: tuple[int, ...]
    blocks: Iterable[tuple[int, bytes]]  # runs of images, with the row at which each starts
    about: dict[str, Any]  # stored beside the pixels; it is complete only once `blocks` has been read


def user_cache() -> Path:
    """Our folder in the place where the system keeps a user's caches."""
    import pooch  # like filelock, imported on use to keep the package's import short

    return Path(pooch.os_cache("lightning_utils"))


@dataclass(frozen=True)
class Cache:
    """Where the images of the dataset in `data_dir` are kept once they are decoded."""

    data_dir: Path
    cache_dir: Path | None

    @property
    def folder(self) -> Path:
        """`cache_dir`, or else the user's cache folder, or the dataset's own if that cannot be written.

        The dataset's folder comes last, since other tools may take what we put there for data.
        """
        if self.cache_dir is not None or is_writable(user_cache()):
            return self.cache_dir or user_cache()
        return self._beside_the_data

    @property
    def _beside_the_data(self) -> Path:
        return self.data_dir.parent if self.data_dir.is_file() else self.data_dir

    def path(self, title: str, key: object, suffix: str) -> Path:
        hidden = "." * (self.folder == self._beside_the_data)
        return self.folder / f"{hidden}{re.sub('[^a-z0-9]+', '-', title.lower())}-{digest(key)}{suffix}"

    def prepare(self, title: str, size: int = 0) -> None:
        """Make the folder, and raise unless `size` bytes can be written there."""
        if not is_writable(self.folder):
            raise PermissionError(
                f"The cache folder {self.folder} is read-only. Pass a `cache_dir` that can be written."
            )
        self.folder.mkdir(parents=True, exist_ok=True)
        if size > shutil.disk_usage(self.folder).free:
            raise OSError(
                f"Decoding {title} needs {size / 1e9:.1f} GB, more than is free in {self.folder}. "
                "Free some space, or pass another `cache_dir`."
            )

    def get(self, title: str, key: object, signature: str, decode: Callable[[], Decoded]) -> Cached:
        """The images that are kept under `key`. They are decoded first if they are absent, damaged or stale."""
        path = self.path(title, key, ".images")
        if (cached := _open(path, signature)) is None:
            from filelock import FileLock

            self.prepare(title)
            with FileLock(path.with_suffix(".lock")):
                if (cached := _open(path, signature)) is None:  # another process may have been quicker
                    decoded = decode()
                    remove_partials(path.parent, lambda name: name.startswith(path.stem))
                    self.prepare(title, math.prod(decoded.shape))
                    _write(path, signature, decoded, title)
                    cached = _open(path, signature)
            if (old := self._beside_the_data / ".lightning_utils").is_dir() and old != self.folder:
                rank_zero_info(f"{old} holds a cache of lightning_utils 0.1, which is not used. You may delete it.")
        assert cached is not None
        return cached


def _checksum(file: BinaryIO, size: int) -> int:
    file.seek(0)
    checksum = 0
    for start in range(0, size, 2**20):
        checksum = zlib.crc32(file.read(min(2**20, size - start)), checksum)
    return checksum


def _editions(path: Path) -> list[Path]:
    """The files of the cache `path`. Each build has a name of its own, since Windows cannot replace a mapped file."""
    return sorted(path.parent.glob(f"{glob.escape(path.stem)}*{path.suffix}"))


def _open(path: Path, signature: str) -> Cached | None:
    return next(filter(None, (_open_edition(edition, signature) for edition in _editions(path))), None)


def _open_edition(path: Path, signature: str) -> Cached | None:
    try:
        with open(path, "rb") as file:
            end = file.seek(-_FOOTER.size, os.SEEK_END)
            length, checksum = _FOOTER.unpack(file.read())
            size = file.seek(end - min(length, end))
            if length > 2**28 or zlib.crc32(text := file.read(length)) != checksum:
                return None
            footer = json.loads(text)
            if (footer["version"], footer["signature"], math.prod(footer["shape"])) != (VERSION, signature, size):
                return None
            must_verify = size <= ALWAYS_VERIFY_BYTES or os.fstat(file.fileno()).st_mtime != footer["time"]
            if must_verify and _checksum(file, size) != footer["checksum"]:
                return None
    except (OSError, ValueError, KeyError):
        return None
    return PixelFile(path, tuple(footer["shape"])), footer["about"]


def _write(path: Path, signature: str, decoded: Decoded, title: str) -> None:
    """Write the cache whole or not at all. The caller holds its lock."""
    count, image_size = decoded.shape[0], math.prod(decoded.shape[1:])
    stamp = int(time.time()) // 2 * 2 - 2  # an even second, which every filesystem can store, before any later write
    earlier, edition = _editions(path), path.with_stem(f"{path.stem}-{secrets.token_hex(4)}")
    with atomic_write(edition) as file, tqdm(total=count, desc=f"Decoding {title}", unit=" images") as progress:
        for row, pixels in decoded.blocks:
            if file.tell() != row * image_size:
                file.seek(row * image_size)
            progress.update(file.write(pixels) // image_size)
        footer = {"version": VERSION, "signature": signature, "shape": decoded.shape, "time": stamp}
        footer.update(checksum=_checksum(file, count * image_size), about=decoded.about)
        text = json.dumps(footer, default=np.ndarray.tolist).encode()
        file.write(text + _FOOTER.pack(len(text), zlib.crc32(text)))
    os.utime(edition, (stamp, stamp))
    for stale in earlier:
        remove_unless_in_use(stale)
