"""The options that say how a user's own image files become pixels."""

from collections.abc import Sequence
from dataclasses import dataclass

from PIL import ImageColor

from lightning_utils._common.arguments import whole_number
from lightning_utils._common.errors import UsageError
from lightning_utils.data.base import ImageDataModule
from lightning_utils.data.facts import Facts, height_and_width

Size = int | tuple[int, int]


@dataclass(eq=False, repr=False, kw_only=True)
class PhotoDataModule(ImageDataModule):
    """What ImageFolderDataModule and DatasetDataModule share.

    Args:
        image_size: The side, or the height and width. An image is resized until it covers that, and its centre kept.
        cache_size: Keep the images in this larger size. Training then takes random crops of `image_size`, and
            evaluation the centre.
        grayscale: Give one channel.
        exif: Turn photographs upright as their EXIF data says. By default they are, unless the weights that are
            scored or resumed were trained without that.
        background: The colour behind transparent pixels, by name or as red, green and blue from 0 to 255. "ignore"
            shows the colour that they hide, as torchvision does.
        bits: How many bits your 16-bit images use, such as 12.
        test_split: The fraction or the count to hold out for testing, if there are no test images.
    """

    image_size: Size | None = None
    cache_size: Size | None = None
    grayscale: bool = False
    exif: bool | None = None
    background: str | tuple[int, int, int] | None = None
    bits: int | None = None
    test_split: int | float = 0.2

    def _photo_facts(self, name: str, channels: int | None) -> Facts:
        size, kept = _size("image_size", self.image_size), _size("cache_size", self.cache_size)
        if kept is not None and (size is None or kept[0] < size[0] or kept[1] < size[1]):
            raise UsageError(
                f"`cache_size={self.cache_size}` needs an `image_size` that fits into it, got {self.image_size}."
            )
        if self.bits is not None and whole_number("bits", self.bits) > 16:
            raise UsageError(f"`bits` must be from 1 to 16, got {self.bits}.")
        return Facts(
            name,
            channels=1 if self.grayscale else channels,
            image_size=size,
            cache_size=kept,
            exif=None if self.exif is None else bool(self.exif),
            background=_colour(self.background),
            bits=self.bits and int(self.bits),
        )


def _size(option: str, size: Size | None) -> tuple[int, int] | None:
    if isinstance(size, Sequence) and not isinstance(size, str):
        if len(size) != 2:
            raise UsageError(f"`{option}` must be one number, or a height and a width, got {size}.")
        return whole_number(option, size[0]), whole_number(option, size[1])
    return None if size is None else height_and_width(whole_number(option, size))


def _colour(colour: str | Sequence[int] | None) -> str | tuple[int, int, int] | None:
    if colour is None or (isinstance(colour, str) and colour == "ignore"):
        return colour
    try:
        name = colour if isinstance(colour, str) else "rgb({}, {}, {})".format(*colour)
        red, green, blue = ImageColor.getrgb(name)[:3]
    except (TypeError, IndexError, ValueError):
        red = green = blue = 256
    if max(red, green, blue) > 255:
        raise UsageError(f'`background` must be a colour such as "white" or (255, 255, 255), got {colour!r}.')
    return red, green, blue
