"""Decode many image files on all cores, in bounded memory.

Threads do the work, so that whatever the user has set in Pillow, or plugged into it, applies.
"""

import io
import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from math import prod

from PIL import Image, ImageOps, UnidentifiedImageError

from lightning_utils.data.facts import Facts
from lightning_utils.data.sources.decoding import Decoding, Remarks, WrongSize, open_image, readable_formats
from lightning_utils.data.sources.files import MAX_FILE_BYTES, Files, damaged, is_image

_CHUNK_BYTES = 2**21
_MOST_THREADS = 16  # beyond which the one that reads the files cannot keep the others busy


def images_among(files: Files, names: Sequence[str]) -> set[str]:
    """Those of `names` that Pillow recognises by their content, and those that are named as images."""
    found, formats = set(filter(is_image, names)), readable_formats()
    for name, file in files.open_many(
        [name for name in names if name not in found and files.sizes[name] <= MAX_FILE_BYTES]
    ):
        try:
            Image.open(file, formats=formats)
        except UnidentifiedImageError:
            continue
        except Exception:  # it is an image, and decoding will say what is wrong with it
            pass
        found.add(name)
    return found


def decoding_for(facts: Facts, files: Files, first: str) -> Decoding:
    """Where `facts` state no size, all images must have that of the `first`."""
    if facts.image_size is not None:
        return Decoding.of(facts, 3, (0, 0))
    try:
        image = open_image(io.BytesIO(data := files.read(first)), readable_formats())
        width, height = (ImageOps.exif_transpose(image) if facts.exif else image).size
    except (UnidentifiedImageError, Image.DecompressionBombError) as error:
        raise damaged(files.where(first), "it is no image that Pillow can read", data[:512]) from error
    return Decoding.of(facts, 3, (height, width))


def decode_files(
    files: Files, names: Sequence[str], decoding: Decoding, notices: list[str]
) -> Iterator[tuple[int, bytes]]:
    """Yield the position in `names` and the pixels of each image, in any order. At the end, add to `notices`."""
    rows_of: dict[str, list[int]] = {}
    for row, name in enumerate(names):
        rows_of.setdefault(name, []).append(row)
    formats, remarks = readable_formats(), Remarks()

    def decode(chunk: dict[str, bytes]) -> tuple[dict[str, bytes], Remarks]:
        noticed = Remarks()
        images = {name: _decoded(data, files.where(name), decoding, formats, noticed) for name, data in chunk.items()}
        return images, noticed

    def collect(future: Future) -> Iterator[tuple[int, bytes]]:
        images, noticed = future.result()
        remarks.merge(noticed)
        return ((row, pixels) for name, pixels in images.items() for row in rows_of[name])

    cores = min(
        _MOST_THREADS, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    with ThreadPoolExecutor(cores) as threads:
        pending: deque[Future] = deque()
        for chunk in _chunks(files.read_many(list(rows_of)), prod(decoding.dims)):
            pending.append(threads.submit(decode, chunk))
            if len(pending) > 2 * cores:
                yield from collect(pending.popleft())
        while pending:
            yield from collect(pending.popleft())
    notices += remarks.notices()


def _decoded(data: bytes, where: str, decoding: Decoding, formats: list[str], remarks: Remarks) -> bytes:
    try:
        return decoding.pixels(open_image(io.BytesIO(data), formats), where, remarks)
    except WrongSize as error:
        raise ValueError(
            f"Cannot use {where}: {error}. Replace it, or pass an `image_size` where there is one."
        ) from None
    except UnidentifiedImageError:
        raise damaged(where, "it is no image that Pillow can read", data[:512]) from None
    except Exception as error:  # decoders raise errors of every kind
        raise damaged(where, str(error) or type(error).__name__, data[:512]) from error


def _chunks(contents: Iterator[tuple[str, bytes]], decoded_size: int) -> Iterator[dict[str, bytes]]:
    chunk: dict[str, bytes] = {}
    size = 0
    for name, data in contents:
        chunk[name] = data
        size += len(data) + decoded_size
        if size >= _CHUNK_BYTES:
            yield chunk
            chunk, size = {}, 0
    if chunk:
        yield chunk
