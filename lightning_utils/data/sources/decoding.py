"""From one of Pillow's images to pixels, with a remark on whatever is lost on the way."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps

from lightning_utils._common.errors import UsageError
from lightning_utils.data.facts import Facts, height_and_width

MAX_PIXELS = 80_000_000  # unless the user has set Pillow's own limit
_PILLOWS_LIMIT = 2**30 // 12  # the default of `Image.MAX_IMAGE_PIXELS`
# The formats that Pillow recognises but cannot decode, or decodes only by running another program.
_NOT_DECODED = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
_DIM_BITS = 14  # 16-bit images that use no more bits reach at most a quarter of full brightness

SIDEWAYS = "are stored sideways or mirrored, and stay so. Pass `exif=True` to turn them upright, or `exif=False`"
TRANSPARENT = 'have transparent pixels, which show whatever colour they hide. Pass a `background`, such as "white"'
FRAMES = "have several frames or pages, of which only the first is used"


def readable_formats() -> list[str]:
    """The formats that Pillow decodes, with those of the plugins that the user has registered."""
    Image.init()
    return [name for name in Image.ID if name not in _NOT_DECODED]


def open_image(file: IO[bytes], formats: list[str]) -> Image.Image:
    """Read the header of an image file."""
    image = Image.open(file, formats=formats)
    if Image.MAX_IMAGE_PIXELS == _PILLOWS_LIMIT and image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError(
            f"it claims {image.width} x {image.height} pixels, over the limit of {MAX_PIXELS:,} "
            "that holds unless you set `PIL.Image.MAX_IMAGE_PIXELS`"
        )
    return image


@dataclass
class Remarks:
    """What was noticed in some images."""

    examples: dict[str, list[str]] = field(default_factory=dict)  # for each remark, the images that it is about
    peak: int = -1  # the highest value in a 16-bit image

    def add(self, remark: str, names: Iterable[str]) -> None:
        self.examples.setdefault(remark, []).extend(names)

    def merge(self, other: "Remarks") -> None:
        self.peak = max(self.peak, other.peak)
        for remark, names in other.examples.items():
            self.add(remark, names)

    def notices(self) -> list[str]:
        found = [f"{len(names):,} images, such as {min(names)}, {remark}." for remark, names in self.examples.items()]
        if 0 <= self.peak < 2**_DIM_BITS:
            found.append(
                f"The 16-bit images reach only {self.peak:,} of 65,535, so that they are nearly black at 8 bits. "
                f"Pass the number of bits that they use, such as `bits={max(self.peak.bit_length(), 1)}`."
            )
        return found


@dataclass(frozen=True)
class Decoding:
    """How an image becomes pixels of the shape `dims`. `Facts` explains the other fields."""

    dims: tuple[int, int, int]
    resize: bool = True
    exif: bool | None = None
    background: str | tuple[int, int, int] | None = None
    bits: int | None = None

    @classmethod
    def of(cls, facts: Facts, channels: int, size: tuple[int, int]) -> "Decoding":
        """`channels` and `size` stand in for what `facts` leave open."""
        stated = facts.cache_size or facts.image_size
        dims = (facts.channels or channels, *height_and_width(stated or size))
        return cls(dims, facts.resize and stated is not None, facts.exif, facts.background, facts.bits)

    def pixels(self, image: Image.Image, name: str, remarks: Remarks) -> bytes:
        """The CHW bytes of `image`, as torchvision's loader, `Resize` and `CenterCrop` give them."""
        channels, height, width = self.dims
        if getattr(image, "is_animated", False) and image.format != "MPO":  # an MPO's other frames are previews
            remarks.add(FRAMES, [name])
        image = self._opaque(self._upright(self._eight_bits(image, remarks), name, remarks), name, remarks)
        if image.size != (width, height):
            if not self.resize:
                raise WrongSize(f"it has {image.width} x {image.height} pixels, not {width} x {height}")
            cover = max(width, height * image.width // image.height), max(height, width * image.height // image.width)
            left, top = round((cover[0] - width) / 2), round((cover[1] - height) / 2)
            image = image.resize(cover, Image.Resampling.BILINEAR).crop((left, top, left + width, top + height))
        if channels == 1 or image.mode == "L":
            return image.convert("L").tobytes() * channels
        return b"".join(image.tobytes("raw", band) for band in "RGB")

    def _eight_bits(self, image: Image.Image, remarks: Remarks) -> Image.Image:
        is_wide = image.mode.startswith("I;16") or (image.mode == "I" and (self.bits or image.format in ("PNG", "PPM")))
        if is_wide:
            values, bits = np.asarray(image).astype(np.int64), self.bits or 16
            if values.min() < 0 or values.max() >= 2**bits:
                raise UsageError(f"its values go from {values.min()} to {values.max()}, beyond {bits} bits (`bits`)")
            remarks.peak = remarks.peak if self.bits else max(remarks.peak, int(values.max()))
            narrow = Image.fromarray(
                (values >> (bits - 8) if bits >= 8 else values * 255 // (2**bits - 1)).astype(np.uint8)
            )
            narrow.info = {"exif": image.getexif().tobytes()}
            return narrow
        if image.mode in ("I", "F"):
            raise UsageError("its 32-bit pixels have no known range")
        if any(";16" in str(tile[3]) and "BGR" not in str(tile[3]) for tile in getattr(image, "tile", None) or ()):
            # Of 16 bits of colour, Pillow keeps the upper 8.
            if self.bits not in (None, 16):
                raise UsageError("Pillow reads only the upper half of 16-bit colour, so `bits` cannot apply to it")
            if not self.bits:
                remarks.peak = max(remarks.peak, int(np.asarray(image.convert("RGB")).max()) * 256 + 255)
        return image

    def _upright(self, image: Image.Image, name: str, remarks: Remarks) -> Image.Image:
        if self.exif is False:
            return image
        image.load()  # loading turns a TIFF upright, and drops its orientation
        if image.getexif().get(ExifTags.Base.Orientation) not in range(2, 9):
            return image
        if self.exif is None:
            remarks.add(SIDEWAYS, [name])
        return (self.exif and ImageOps.exif_transpose(image)) or image

    def _opaque(self, image: Image.Image, name: str, remarks: Remarks) -> Image.Image:
        if image.has_transparency_data:
            image = image.convert("RGBA")
            if self.background is not None:
                image = Image.alpha_composite(Image.new("RGBA", image.size, self.background), image)
            elif np.asarray(image.getchannel("A")).min() < 255:
                remarks.add(TRANSPARENT, [name])
        return image if image.mode in ("RGB", "L") else image.convert("RGB")


class WrongSize(UsageError):
    """An image has another size than the rest, and is not to be resized."""
