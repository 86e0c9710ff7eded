"""Decode many image files on all cores, in bounded memory."""

import io
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from typing import IO

import numpy as np
from PIL import Image, UnidentifiedImageError

from lightning_utils._common.errors import FileValueError, UsageError
from lightning_utils.data.facts import Facts
from lightning_utils.data.sources.decoding import Decoding, WrongSize, open_image, readable_formats, size_of
from lightning_utils.data.sources.files import SMALL_BYTES, Files, damaged, is_image
from lightning_utils.data.sources.parallel import map_on_all_cores
from lightning_utils.data.sources.remarks import Remarks
from lightning_utils.data.sources.store import fingerprint

_CHUNK_BYTES = 2**21
_MANY = 1000  # from so many images on, starting processes pays
# Pillow needs a plugin for these. Without one, it would take the preview in many a camera's raw file for the image.
_OTHER_PHOTOGRAPHS = (
    *(".heic", ".heif", ".hif", ".avif", ".jxl", ".jxr", ".dcm", ".exr", ".hdr"),
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".rw2", ".srw"),
)
Encoded = tuple[str, str, str | bytes]  # a file's name, its place for messages, and its path or its content
Result = tuple[str, bytes, int, int]  # its name, its pixels, and the fingerprints of those and of the file


def _needs_a_plugin(name: str) -> bool:
    suffix = os.path.splitext(name)[1].lower()
    return suffix in _OTHER_PHOTOGRAPHS and suffix not in Image.registered_extensions()


def images_among(files: Files, names: Sequence[str]) -> set[str]:
    """Those of `names` that Pillow recognises by their content, and those that are named as images."""
    found, formats = set(filter(is_image, names)), readable_formats()
    for name, file in files._beginnings([name for name in names if name not in found and not _needs_a_plugin(name)]):
        try:
            Image.open(file, formats=formats)
        except UnidentifiedImageError:
            continue
        except Exception:  # it is an image, and decoding will say what is wrong with it
            pass
        found.add(name)
    return found


def skip_others(files: Files, others: Collection[str], images: Collection[str]) -> None:
    """Note that `others` are left out. A photograph among them is an error, unless it is one of the `images` too."""
    stems = {os.path.splitext(name)[0] for name in images} if others else set()
    if lost := [name for name in others if _needs_a_plugin(name) and os.path.splitext(name)[0] not in stems]:
        raise FileValueError(
            f"Pillow cannot read {len(lost):,} of the photographs, such as {files.where(min(lost))}. Register a plugin "
            "for them, such as pillow-heif for HEIC, or convert them, or move them away."
        )
    for name in others:
        files.skip(name, "it is no image that Pillow can read, though a plugin may add its format")


def decoding_for(facts: Facts, files: Files, first: str) -> Decoding:
    """Where `facts` state no size, all images must have that of the `first`."""
    if facts.image_size is not None:
        return Decoding.of(facts, 3, (0, 0))
    with opened(files.where(first), dict(files._sources([first]))[first]) as file:
        return Decoding.of(facts, 3, size_of(open_image(file, readable_formats()), facts))


def decode_files(
    files: Files, names: Sequence[str], decoding: Decoding, fingerprints: np.ndarray, remarks: Remarks
) -> Iterator[tuple[int, bytes]]:
    """Yield the position in `names` and the pixels of each image, in any order, and fill in the last two arguments."""
    rows_of: dict[str, list[int]] = {}
    for row, name in enumerate(names):
        rows_of.setdefault(name, []).append(row)
    encoded = ((name, x if isinstance(x, str) else files.where(name), x) for name, x in files._sources(list(rows_of)))
    decoder, chunks = _Decoder(decoding, readable_formats()), _chunks(encoded, files, prod(decoding.dims))
    for result in map_on_all_cores(decoder, chunks, many=len(rows_of) >= _MANY):
        if isinstance(result, Exception):
            raise result
        remarks.merge(result[1])
        for name, pixels, *both in result[0]:
            for row in rows_of[name]:
                fingerprints[row] = both
                yield row, pixels


@dataclass(frozen=True)
class _Decoder:
    decoding: Decoding
    formats: list[str]

    def __call__(self, chunk: list[Encoded]) -> tuple[list[Result], Remarks] | Exception:
        results, remarks = list[Result](), Remarks()
        try:
            for name, where, source in chunk:
                with opened(where, source) as file:
                    of_the_file = fingerprint(file)
                    pixels = self.decoding.pixels(open_image(file, self.formats), where, remarks)
                results.append((name, pixels, fingerprint(pixels), of_the_file))
        except (ValueError, OSError) as error:  # a worker that raises would add its traceback to the message
            return error
        return results, remarks


@contextmanager
def opened(where: str, source: str | bytes) -> Iterator[IO[bytes]]:
    """The file, for a block whose errors name it."""
    with open(source, "rb", buffering=0) if isinstance(source, str) else io.BytesIO(source) as stream:
        is_small = isinstance(source, str) and os.fstat(stream.fileno()).st_size <= SMALL_BYTES
        file: IO[bytes] = io.BytesIO(stream.read()) if is_small else stream  # which is faster to parse
        try:
            yield file
        except WrongSize as error:
            raise UsageError(
                f"Cannot use {where}: {error}. Replace it, or pass an `image_size` where there is one."
            ) from None
        except Exception as error:  # decoders raise errors of every kind
            problem = "it is no image that Pillow can read" if isinstance(error, UnidentifiedImageError) else str(error)
            file.seek(0)
            raise damaged(where, problem or type(error).__name__, file.read(512)) from error


def _chunks(encoded: Iterator[Encoded], files: Files, decoded_size: int) -> Iterator[list[Encoded]]:
    chunk: list[Encoded] = []
    size = 0
    for file in encoded:
        chunk.append(file)
        size += files.sizes[file[0]] + decoded_size
        if size >= _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
