"""From one image of any kind to its pixels."""

from dataclasses import dataclass
from typing import IO

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor
from torchvision.transforms.functional import rgb_to_grayscale

from lightning_utils._common.errors import UsageError
from lightning_utils.data.facts import Facts, height_and_width
from lightning_utils.data.sources.remarks import Remarks

MAX_PIXELS = 80_000_000  # unless the user has set Pillow's own limit
_PILLOWS_LIMIT = 2**30 // 12  # the default of `Image.MAX_IMAGE_PIXELS`
# The formats that Pillow recognises but cannot decode, or decodes only by running another program.
_NOT_DECODED = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
_THINNEST = 16  # an image that would be resized to more times the result's area is cropped first


def readable_formats() -> list[str]:
    """The formats that Pillow decodes, with those of the user's plugins. The commonest are tried first."""
    Image.init()
    return sorted((name for name in Image.ID if name not in _NOT_DECODED), key=lambda name: name not in ("JPEG", "PNG"))


def open_image(file: IO[bytes], formats: list[str]) -> Image.Image:
    """Read the header of an image file."""
    image = Image.open(file, formats=formats)
    if Image.MAX_IMAGE_PIXELS == _PILLOWS_LIMIT and image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError(
            f"it claims {image.width} x {image.height} pixels, over the limit of {MAX_PIXELS:,} "
            "that holds unless you set `PIL.Image.MAX_IMAGE_PIXELS`"
        )
    return image


def size_of(image: Image.Image, facts: Facts) -> tuple[int, int]:
    """The height and the width of the image once it is upright."""
    if facts.exif is False:
        return image.height, image.width
    image.load()
    return image.size if image.getexif().get(ExifTags.Base.Orientation) in range(5, 9) else image.size[::-1]


@dataclass(frozen=True)
class Decoding:
    """How an image becomes pixels of the shape `dims`. `Facts` explains the other fields."""

    dims: tuple[int, int, int]
    resize: bool = True
    exif: bool = True
    background: str | tuple[int, int, int] | None = None
    bits: int | None = None

    @classmethod
    def of(cls, facts: Facts, channels: int, size: tuple[int, int]) -> "Decoding":
        """`channels` and `size` stand in for what `facts` leave open."""
        stated = facts.cache_size or facts.image_size
        dims = (facts.channels or channels, *height_and_width(stated or size))
        return cls(dims, facts.resize and stated is not None, facts.exif is not False, facts.background, facts.bits)

    def pixels(self, image: Image.Image, name: str, remarks: Remarks) -> bytes:
        """The CHW bytes of `image`, as torchvision's loader, `Resize` and `CenterCrop` give them."""
        image = self._fitted(self.plain(image, name, remarks))
        if self.dims[0] == 1 or image.mode == "L":
            return image.convert("L").tobytes() * self.dims[0]
        return b"".join(image.tobytes("raw", band) for band in "RGB")

    def plain(self, image: Image.Image, name: str, remarks: Remarks) -> Image.Image:
        """The image at its own size: in 8 bits, upright and opaque."""
        if getattr(image, "is_animated", False) and image.format != "MPO":  # an MPO's other frames are previews
            remarks.add("frames", name)
        return self._opaque(self._upright(self._eight_bits(image, remarks), name, remarks), name, remarks)

    def floats(self, pixels: Tensor) -> Tensor:
        """The same for a CHW tensor of floats, with any number of channels."""
        planes = [np.asarray(self._fitted(Image.fromarray(plane.contiguous().numpy()))) for plane in pixels]
        pixels = torch.from_numpy(np.stack(planes)).clamp_(0, 1)
        if len(pixels) != self.dims[0] and len(pixels) not in (1, 3):
            raise UsageError(f"its {len(pixels)} channels cannot become {self.dims[0]}")
        return rgb_to_grayscale(pixels) if self.dims[0] == 1 else pixels.expand(self.dims[0], -1, -1)

    def _fitted(self, image: Image.Image) -> Image.Image:
        """The centre of the image, once it is resized to cover `dims`."""
        _, height, width = self.dims
        if image.size == (width, height):
            return image
        if not self.resize:
            raise WrongSize(f"it has {image.width} x {image.height} pixels, not {width} x {height}")
        cover = max(width, height * image.width // image.height), max(height, width * image.height // image.width)
        left, top = round((cover[0] - width) / 2), round((cover[1] - height) / 2)
        box = left, top, left + width, top + height
        if cover[0] * cover[1] <= _THINNEST * width * height:
            return image.resize(cover, Image.Resampling.BILINEAR).crop(box)
        x, y = image.width / cover[0], image.height / cover[1]
        inner = box[0] * x, box[1] * y, min(box[2] * x, image.width), min(box[3] * y, image.height)
        return image.resize((width, height), Image.Resampling.BILINEAR, inner)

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
        stored_modes = (str(tile[3]) for tile in getattr(image, "tile", None) or ())
        if image.format != "JPEG" and any(";16" in mode and "BGR" not in mode for mode in stored_modes):
            # Of 16 bits of colour, Pillow keeps the upper 8.
            if self.bits not in (None, 16):
                raise UsageError("Pillow reads only the upper half of 16-bit colour, so `bits` cannot apply to it")
            if not self.bits:
                remarks.peak = max(remarks.peak, int(np.asarray(image.convert("RGB")).max()) * 256 + 255)
        return image

    def _upright(self, image: Image.Image, name: str, remarks: Remarks) -> Image.Image:
        if not self.exif:
            return image
        image.load()  # loading turns a TIFF upright, and drops its orientation
        if image.getexif().get(ExifTags.Base.Orientation) not in range(2, 9):
            return image
        remarks.add("exif", name)
        return ImageOps.exif_transpose(image) or image

    def _opaque(self, image: Image.Image, name: str, remarks: Remarks) -> Image.Image:
        if image.has_transparency_data:
            image = image.convert("RGBA")
            if self.background not in (None, "ignore"):
                image = Image.alpha_composite(Image.new("RGBA", image.size, self.background), image)
            elif self.background is None and np.asarray(image.getchannel("A")).min() < 255:
                remarks.add("background", name)
        return image if image.mode in ("RGB", "L") else image.convert("RGB")


class WrongSize(UsageError):
    """An image has another size than the rest, and is not to be resized."""
