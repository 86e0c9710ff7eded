"""Decode many image files on all cores, in bounded memory."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

from PIL import Image, ImageOps, UnidentifiedImageError

from lightning_utils._common.errors import UsageError
from lightning_utils.data.facts import Facts
from lightning_utils.data.sources.decoding import Decoding, Remarks, WrongSize, open_image, readable_formats
from lightning_utils.data.sources.files import MAX_FILE_BYTES, Files, damaged, is_image
from lightning_utils.data.sources.parallel import map_on_all_cores

_CHUNK_BYTES = 2**21
_MANY = 1000  # from so many images on, starting processes pays
Encoded = tuple[str, str, bytes]  # a file's name, its place for messages, and its content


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
    decoder, remarks = _Decoder(decoding, readable_formats()), Remarks()
    chunks = _chunks(
        ((name, files.where(name), data) for name, data in files.read_many(list(rows_of))), prod(decoding.dims)
    )
    for result in map_on_all_cores(decoder, chunks, many=len(rows_of) >= _MANY):
        if isinstance(result, ValueError):
            raise result
        remarks.merge(result[1])
        yield from ((row, pixels) for name, pixels in result[0].items() for row in rows_of[name])
    notices += remarks.notices()


@dataclass(frozen=True)
class _Decoder:
    decoding: Decoding
    formats: list[str]

    def __call__(self, chunk: list[Encoded]) -> tuple[dict[str, bytes], Remarks] | ValueError:
        remarks = Remarks()
        try:
            return {
                name: _decoded(data, where, self.decoding, self.formats, remarks) for name, where, data in chunk
            }, remarks
        except ValueError as error:  # it is returned, since a worker that raises adds its traceback to the message
            return error


def _decoded(data: bytes, where: str, decoding: Decoding, formats: list[str], remarks: Remarks) -> bytes:
    try:
        return decoding.pixels(open_image(io.BytesIO(data), formats), where, remarks)
    except WrongSize as error:
        raise UsageError(
            f"Cannot use {where}: {error}. Replace it, or pass an `image_size` where there is one."
        ) from None
    except UnidentifiedImageError:
        raise damaged(where, "it is no image that Pillow can read", data[:512]) from None
    except Exception as error:  # decoders raise errors of every kind
        raise damaged(where, str(error) or type(error).__name__, data[:512]) from error


def _chunks(files: Iterator[Encoded], decoded_size: int) -> Iterator[list[Encoded]]:
    chunk: list[Encoded] = []
    size = 0
    for file in files:
        chunk.append(file)
        size += len(file[2]) + decoded_size
        if size >= _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
