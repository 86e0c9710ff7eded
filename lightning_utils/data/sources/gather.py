"""Read the images of datasets one by one into a single array."""

import tempfile
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.functional import center_crop, rgb_to_grayscale, to_pil_image
from tqdm.auto import tqdm

from lightning_utils._common.errors import UsageError, WrongTypeError
from lightning_utils.data.facts import Facts
from lightning_utils.data.pixels import to_bytes, to_float
from lightning_utils.data.sources.arrays import as_nchw, is_array
from lightning_utils.data.sources.cache import Cache
from lightning_utils.data.sources.decoding import Decoding, Remarks
from lightning_utils.data.sources.items import Items
from lightning_utils.data.transforms.per_image import borrowed_generators, generator_states

_READ_TWICE = 16  # so many items are read again, to see whether a random transform changes them
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L")


def gather(datasets: Sequence[Items], facts: Facts, cache: Cache) -> tuple[Tensor, list[list[Any]], list[str]]:
    """The images of all `datasets`, the labels of each, and what the user should know."""
    images, remarks, labels, notices = None, Remarks(), list[list[Any]](), []
    total, row = sum(map(len, datasets)), 0
    with borrowed_generators(), tqdm(total=total, desc=f"Reading {facts.name}", unit=" images", delay=1) as progress:
        for items in datasets:
            before, first_row = generator_states(), row
            labels.append([])
            for index in range(len(items)):
                image, label = items[index]
                pixels = _pixels(image, f"item {index} of `{items.split}`", facts, remarks)
                images = _with_room_for(pixels, images, total, row, facts, cache)
                images[row], row = pixels if images.dtype == torch.uint8 else to_float(pixels), row + 1
                labels[-1].append(label)
                progress.update()
            assert images is not None
            if generator_states() != before or _differs_when_read_again(items, images[first_row:], facts):
                notices.append(
                    f"`{items.split}` has a random transform, but each image is read only once, so that every epoch "
                    "gets the same frozen draw. Take the transform out of the dataset, and pass it as `augment`."
                )
    assert images is not None
    return images, labels, notices + remarks.notices()


def _differs_when_read_again(items: Items, read: Tensor, facts: Facts) -> bool:
    """Whether a second look gives other images, as with a transform that has a generator of its own."""
    again = (_pixels(items[index][0], "an item", facts, Remarks()) for index in range(min(len(items), _READ_TWICE)))
    return any(
        not torch.allclose(to_float(new), to_float(old), atol=1e-6) for new, old in zip(again, read, strict=False)
    )


def _pixels(image: Any, name: str, facts: Facts, remarks: Remarks) -> Tensor:
    """One image as CHW, in `uint8` unless that would lose something."""
    if is_array(image):
        pixels = as_nchw(image[None], f"The pixels of {name}")[0]
        if pixels.dtype != torch.uint8 and (to_float(levels := to_bytes(pixels)) - pixels).abs().max() < 1e-6:
            pixels = levels  # as after `ToTensor`
        dims = Decoding.of(facts, len(pixels), (pixels.shape[1], pixels.shape[2])).dims
        if pixels.shape == dims and not (len(pixels) == 4 and facts.background):
            return pixels
        if pixels.dtype != torch.uint8 or len(pixels) not in (1, 3, 4):
            return _resized_floats(to_float(pixels), dims)
        image = to_pil_image(pixels)
    if not isinstance(image, Image.Image):
        raise WrongTypeError(
            f"The image of {name} must be a PIL image, an array, a tensor or a path, got {image!r:.80}."
        )
    size = image.size if facts.exif and image.getexif().get(ExifTags.Base.Orientation, 1) > 4 else image.size[::-1]
    decoding = Decoding.of(facts, 1 if image.mode in _GREY_MODES else 3, size)
    try:
        return torch.frombuffer(bytearray(decoding.pixels(image, name, remarks)), dtype=torch.uint8).view(decoding.dims)
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot use {name}: {error}.") from error


def _resized_floats(pixels: Tensor, dims: tuple[int, int, int]) -> Tensor:
    """What `Decoding` does, for floats and for any number of channels."""
    (channels, height, width), (_, old_height, old_width) = dims, pixels.shape
    cover = max(height, width * old_height // old_width), max(width, height * old_width // old_height)
    pixels = functional.interpolate(pixels[None], cover, mode="bilinear", antialias=True)[0].clamp_(0, 1)
    pixels = center_crop(pixels, [height, width])
    return rgb_to_grayscale(pixels) if channels == 1 else pixels.expand(channels, -1, -1)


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
