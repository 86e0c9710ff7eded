"""Decoded images on disk: a `.npy` file of `uint8` pixels, and their description in a `.json` file beside it."""

import glob
import json
import math
import os
import re
import secrets
import shutil
import time
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from lightning_utils.checkpoints.atomic import atomic_write, remove_unless_in_use
from lightning_utils.checkpoints.folders import is_writable
from lightning_utils.data.sources import claims
from lightning_utils.data.sources.files import digest
from lightning_utils.data.sources.store import PixelFile

# A cache of another version is built again. Raise it when decoding changes, or the reader of a named dataset.
VERSION = 3
# A larger file is checksummed only if its time has changed, to keep the first batch within a second.
ALWAYS_VERIFY_BYTES = 2**28
_OPENING = b'{"crc32": "%08x", "content": '  # of a description, with the checksum of the rest
Cached = tuple[PixelFile, dict[str, Any]]


@dataclass
class Decoded:
    """Images on their way into the cache."""

    shape: tuple[int, ...]
    blocks: Iterable[tuple[int, bytes]]  # runs of images, with the row at which each starts
    about: Callable[[], dict[str, Any]]  # what to store beside them, once `blocks` has been read


def user_cache() -> Path:
    """Our folder in the place where the system keeps a user's caches."""
    import pooch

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

    def lock_path(self, title: str, key: object) -> Path:
        """The names of the key's other files begin with the stem of this one."""
        hidden = "." if self.folder == self._beside_the_data else ""
        return self.folder / f"{hidden}{re.sub('[^a-z0-9]+', '-', title.lower())}-{digest(key)}.lock"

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
        """The images that are kept under `key`. They are decoded first if they are absent, damaged or stale.

        Each build is an edition with a name of its own, so that it never replaces a file that a job has mapped.
        """
        path = self.lock_path(title, key)
        if (cached := _find(path, signature)) is not None:
            return cached
        self.prepare(title)
        with claims.lock(path):
            if (cached := _find(path, signature)) is not None:  # another process has been quicker
                return cached
            decoded, edition = decode(), path.with_name(f"{path.stem}-{secrets.token_hex(4)}.npy")
            _remove_unclaimed(path)
            self.prepare(title, math.prod(decoded.shape))
            give_up = claims.claim(edition)
            try:
                return _write(edition, signature, decoded, title)
            finally:
                give_up()


def _checksum(path: Path) -> int:
    checksum = 0
    with open(path, "rb") as file:
        while block := file.read(2**20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _find(path: Path, signature: str) -> Cached | None:
    editions = sorted(path.parent.glob(f"{glob.escape(path.stem)}-*.npy"))
    return next(filter(None, (_open(edition, signature) for edition in editions)), None)


def _open(path: Path, signature: str) -> Cached | None:
    try:
        text, start = path.with_suffix(".json").read_bytes(), len(_OPENING % 0)
        if text[:start] != _OPENING % zlib.crc32(text[start:]):
            return None
        content, stat = json.loads(text)["content"], path.stat()
        if (content["version"], content["signature"], content["bytes"]) != (VERSION, signature, stat.st_size):
            return None
        must_verify = stat.st_size <= ALWAYS_VERIFY_BYTES or stat.st_mtime != content["time"]
        return None if must_verify and _checksum(path) != content["crc32"] else (PixelFile(path), content["about"])
    except OSError:
        return None


def _write(path: Path, signature: str, decoded: Decoded, title: str) -> Cached:
    count, image_size = decoded.shape[0], math.prod(decoded.shape[1:])
    with atomic_write(path) as file, tqdm(total=count, desc=f"Decoding {title}", unit=" images") as progress:
        np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": decoded.shape})
        start = place = file.tell()
        for row, pixels in decoded.blocks:
            if place != (place := start + row * image_size):
                file.seek(place)
            place += file.write(pixels)
            progress.update(len(pixels) // image_size)
    stamp = int(time.time()) // 2 * 2 - 2  # an even second, which every filesystem can store, before any later write
    os.utime(path, (stamp, stamp))
    content = {"version": VERSION, "signature": signature, "bytes": path.stat().st_size, "time": stamp}
    content |= {"crc32": _checksum(path), "about": (about := decoded.about())}
    text = json.dumps(content, default=np.ndarray.tolist).encode() + b"}"
    with atomic_write(path.with_suffix(".json")) as file:
        file.write(_OPENING % zlib.crc32(text) + text)
    return PixelFile(path), about


def _remove_unclaimed(path: Path) -> None:
    """Remove the key's editions that no job uses, and what killed jobs have left."""
    editions: dict[str, list[Path]] = {}
    for file in path.parent.glob(f"*{glob.escape(path.stem)}-*"):
        editions.setdefault(file.name.lstrip(".").partition(".")[0], []).append(file)
    for files in editions.values():
        if not any(file.suffix == claims.SUFFIX and claims.is_live(file) for file in files):
            for file in files:
                remove_unless_in_use(file)
