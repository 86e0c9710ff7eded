"""Read the images of datasets one by one into a single array."""

import os
import tempfile
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import to_pil_image
from tqdm.auto import tqdm

from lightning_utils._common.errors import UsageError, WrongTypeError
from lightning_utils.data.facts import Facts
from lightning_utils.data.pixels import to_bytes, to_float
from lightning_utils.data.sources.arrays import as_nchw, is_array
from lightning_utils.data.sources.cache import Cache
from lightning_utils.data.sources.decoding import Decoding, open_image, readable_formats, size_of
from lightning_utils.data.sources.image_files import opened
from lightning_utils.data.sources.items import Items
from lightning_utils.data.sources.remarks import Remarks
from lightning_utils.data.sources.store import fingerprint, fingerprints_of
from lightning_utils.data.transforms.per_image import borrowed_generators, generator_states

_READ_TWICE = 16  # so many items are read ahead, and again, to see whether a random transform changes them
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L")


def gather(
    datasets: Sequence[Items], facts: Facts, cache: Cache, remarks: Remarks
) -> tuple[Tensor, np.ndarray, list[list[Any]]]:
    """The images of all `datasets`, their fingerprints, and the labels of each dataset."""
    images, labels, sources = None, list[list[Any]](), list[int]()
    total, row, decoding = sum(map(len, datasets)), 0, Decoding.of(facts, 3, (0, 0))

    def loader(path: str) -> Image.Image:
        with opened(os.fspath(path), os.fspath(path)) as file:
            sources[row:] = [fingerprint(file)]
            return decoding.plain(open_image(file, readable_formats()), os.fspath(path), remarks).convert("RGB")

    with borrowed_generators(), tqdm(total=total, desc=f"Reading {facts.name}", unit=" images", delay=1) as progress:
        before = generator_states()
        for items in datasets:
            _refuse_if_random(items, _differs_when_read_again(items, facts) or generator_states() != before)
        for items in (each.with_loader(loader) for each in datasets):
            labels.append([])
            for index in range(len(items)):
                image, label = items[index]
                pixels = pixels_of(image, f"item {index} of `{items.split}`", facts, remarks)
                if len(sources) == row:  # it is no file that we have read
                    is_pillows = isinstance(image, Image.Image)
                    sources.append(
                        fingerprint(image.tobytes() if is_pillows else as_nchw(image[None], "").contiguous().numpy())
                    )
                images = _with_room_for(pixels, images, total, row, facts, cache)
                images[row], row = pixels if images.dtype == torch.uint8 else to_float(pixels), row + 1
                labels[-1].append(label)
                progress.update()
            _refuse_if_random(items, generator_states() != before)
    assert images is not None
    return images, np.stack([fingerprints_of(images), np.array(sources, np.uint64)], 1), labels


def _refuse_if_random(items: Items, is_random: bool) -> None:
    if is_random:
        raise UsageError(
            f"`{items.split}` has a random transform, but each image is read only once, so that training and scoring "
            "would get one frozen draw. Take the transform out of the dataset, and pass it as `augment`. If one draw "
            "is what you mean, pass a list of the dataset's items."
        )


def _differs_when_read_again(items: Items, facts: Facts) -> bool:
    """Whether a second look gives other images, as with a transform that has a generator of its own."""
    for index in range(min(len(items), _READ_TWICE)):
        one, other = (pixels_of(items[index][0], f"item {index} of `{items.split}`", facts, Remarks()) for _ in "12")
        if one.shape != other.shape or not torch.allclose(to_float(one), to_float(other), atol=1e-6):
            return True
    return False


def pixels_of(image: Any, name: str, facts: Facts, remarks: Remarks) -> Tensor:
    """One image of Pillow or one array as CHW, in `uint8` unless that would lose something."""
    if is_array(image):
        pixels = as_nchw(image[None], f"The pixels of {name}")[0]
        if pixels.dtype != torch.uint8 and (to_float(levels := to_bytes(pixels)) - pixels).abs().max() < 1e-6:
            pixels = levels  # as after `ToTensor`
        decoding = Decoding.of(facts, len(pixels), (pixels.shape[1], pixels.shape[2]))
        has_alpha = len(pixels) == 4 and (facts.background is not None or decoding.dims[0] != 4)
        if pixels.shape == decoding.dims and not has_alpha:
            return pixels
        if has_alpha or (pixels.dtype == torch.uint8 and len(pixels) in (1, 3)):
            image = to_pil_image(to_bytes(pixels))
    elif not isinstance(image, Image.Image):
        raise WrongTypeError(
            f"The image of {name} must be a PIL image, an array, a tensor or a path, got {image!r:.80}."
        )
    try:
        if is_array(image):
            return decoding.floats(to_float(pixels))
        size = (0, 0) if facts.image_size else size_of(image, facts)
        decoding = Decoding.of(facts, 1 if image.mode in _GREY_MODES else 3, size)
        return torch.frombuffer(bytearray(decoding.pixels(image, name, remarks)), dtype=torch.uint8).view(decoding.dims)
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot use {name}: {error}.") from error


def _with_room_for(
    pixels: Tensor, images: Tensor | None, total: int, filled: int, facts: Facts, cache: Cache
) -> Tensor:
    """`images`, or a copy in colour or in floats if `pixels` is the first image to need that."""
    shape, dtype = tuple(pixels.shape), pixels.dtype
    if images is not None:
        if images.shape[1:] == shape and images.dtype == dtype:
            return images
        if images.shape[2:] != shape[1:] or {images.shape[1], shape[0]} not in ({shape[0]}, {1, 3}):
            raise UsageError(
                f"Image {filled} has the shape {shape}, but those before it {tuple(images.shape[1:])}. "
                "Pass `image_size` to give all one size."
            )
        shape, dtype = (max(shape[0], images.shape[1]), *shape[1:]), torch.promote_types(dtype, images.dtype)
        if images.shape[1:] == shape and images.dtype == dtype:
            return images
    # The file has no name, and goes with the process. The system keeps in memory as much of it as there is room for.
    cache.prepare(facts.name, total * prod(shape) * dtype.itemsize)
    with tempfile.TemporaryFile(dir=cache.folder) as file:
        wider = torch.from_numpy(
            np.memmap(file, np.uint8 if dtype == torch.uint8 else np.float32, "w+", shape=(total, *shape))
        )
    for row in range(filled if images is not None else 0):
        wider[row] = images[row] if dtype == torch.uint8 else to_float(images[row])  # type: ignore[index]
    return wider
