"""The file of decoded images: `uint8` pixels, a JSON description, then that description's length and checksum."""

import glob
import json
import math
import os
import secrets
import shutil
import struct
import time
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from tqdm.auto import tqdm

from lightning_utils.checkpoints.atomic import atomic_write, remove_partials, remove_unless_in_use
from lightning_utils.data.sources.store import Index, Store

VERSION = 1
# A larger file is checksummed only if its time has changed, to keep the first batch within a second.
ALWAYS_VERIFY_BYTES = 2**28
_FOOTER = struct.Struct("<QI")


@dataclass
class Decoded:
    """What a dataset's reader returns: the index, and runs of pixels with the row at which each starts."""

    index: Index
    blocks: Iterable[tuple[int, bytes]]


def _checksum(file: BinaryIO, size: int) -> int:
    file.seek(0)
    checksum = 0
    for start in range(0, size, 2**20):
        checksum = zlib.crc32(file.read(min(2**20, size - start)), checksum)
    return checksum


def _editions(path: Path) -> list[Path]:
    """The files of the cache `path`. Each build has a name of its own, since Windows cannot replace a mapped file."""
    return sorted(path.parent.glob(f"{glob.escape(path.stem)}*{path.suffix}"))


def open_cache(path: Path, signature: str) -> tuple[Store, list[str]] | None:
    """The store in the cache `path` and its source's unofficial files, or None if it is absent, stale or damaged."""
    return next(filter(None, (_open_edition(edition, signature) for edition in _editions(path))), None)


def _open_edition(path: Path, signature: str) -> tuple[Store, list[str]] | None:
    try:
        with open(path, "rb") as file:
            end = file.seek(-_FOOTER.size, os.SEEK_END)
            length, checksum = _FOOTER.unpack(file.read())
            size = file.seek(end - min(length, end))
            if length > 2**28 or zlib.crc32(text := file.read(length)) != checksum:
                return None
            about = json.loads(text)
            if (about["version"], about["signature"], about["size"]) != (VERSION, signature, size):
                return None
            suspect = size <= ALWAYS_VERIFY_BYTES or os.fstat(file.fileno()).st_mtime != about["time"]
            if suspect and _checksum(file, size) != about["checksum"]:
                return None
    except (OSError, ValueError, KeyError):
        return None
    fields = about["index"]
    objects = None if fields["objects"] is None else np.array(fields["objects"])
    fields.update(labels=np.array(fields["labels"], np.int64), dims=tuple(fields["dims"]), objects=objects)
    store = Store(Index(**fields), path)
    _ = store.images  # mapped now, so that a later rebuild cannot change it under us
    return store, about["unofficial"]


def write_cache(path: Path, signature: str, decoded: Decoded, unofficial: list[str], title: str) -> None:
    """Write the cache whole or not at all. The caller holds its lock."""
    index = decoded.index
    count, image_size = len(index.labels), math.prod(index.dims)
    remove_partials(path.parent, lambda name: name.startswith(path.stem))
    if count * image_size > shutil.disk_usage(path.parent).free:
        raise OSError(
            f"Decoding {title} needs {count * image_size / 1e9:.1f} GB, more than is free in {path.parent}. "
            "Free some space, or pass another `cache_dir`."
        )
    stamp = int(time.time()) // 2 * 2 - 2  # a time that every filesystem can store, and no later write can have
    earlier, edition = _editions(path), path.with_stem(f"{path.stem}-{secrets.token_hex(4)}")
    with atomic_write(edition) as file, tqdm(total=count, desc=f"Decoding {title}", unit=" images") as progress:
        for row, pixels in decoded.blocks:
            if file.tell() != row * image_size:
                file.seek(row * image_size)
            progress.update(file.write(pixels) // image_size)
        about = {
            "version": VERSION,
            "signature": signature,
            "size": count * image_size,
            "checksum": _checksum(file, count * image_size),
            "time": stamp,
            "unofficial": unofficial,
            "index": vars(index),
        }
        text = json.dumps(about, default=np.ndarray.tolist).encode()
        file.write(text + _FOOTER.pack(len(text), zlib.crc32(text)))
    os.utime(edition, (stamp, stamp))
    for stale in earlier:
        remove_unless_in_use(stale)
