"""Decode image files to pixels.

This file is also run as a program, once for each core. It imports nothing from the package, so that such
a process starts in a moment, and it needs neither `fork` nor a `__main__` guard in the user's script.
"""

import io
import marshal
import signal
import sys
from typing import IO, Any

import numpy as np
from PIL import Image, UnidentifiedImageError

FORMATS = ("JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP", "GIF")
MAX_PIXELS = 80_000_000


def decode(data: bytes, dims: tuple[int, int, int], resize: bool) -> bytes:
    """The CHW pixels of an image file, as torchvision's loader, `Resize` and `CenterCrop` give them."""
    channels, height, width = dims
    image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"it claims {image.width} x {image.height} pixels, over the limit of {MAX_PIXELS:,}")
    if not resize and image.size != (width, height):
        raise ValueError(f"it has {image.width} x {image.height} pixels, not {width} x {height}")
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))  # `convert` would clip it to white
    elif image.mode in ("I", "F"):
        raise ValueError("its 32-bit pixels have no known range")
    elif image.mode == "P":
        image = image.convert("RGBA")
    image = image if image.mode == "RGB" else image.convert("RGB")
    if image.size != (width, height):
        short = min(image.size)
        image = image.resize((width * image.width // short, height * image.height // short), Image.Resampling.BILINEAR)
        left, top = round((image.width - width) / 2), round((image.height - height) / 2)
        image = image.crop((left, top, left + width, top + height))
    return b"".join(band.tobytes() for band in (image.split() if channels == 3 else [image.convert("L")]))


def decode_all(files: list[bytes], dims: tuple[int, int, int], resize: bool) -> list[bytes | str]:
    """The pixels of each file, or the reason why it has none."""
    results: list[bytes | str] = []
    for data in files:
        try:
            results.append(decode(data, dims, resize))
        except UnidentifiedImageError:
            results.append("it is no image")
        except Exception as error:  # decoders raise errors of every kind
            results.append(str(error) or type(error).__name__)
    return results


def send(stream: IO[bytes], message: Any) -> None:
    """Write plain data to a pipe."""
    data = marshal.dumps(message)
    stream.write(len(data).to_bytes(8, "little"))
    stream.write(data)
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    """Read what `send` wrote, or None once the other side is gone."""
    size = int.from_bytes(stream.read(8), "little")
    data = stream.read(size)
    return marshal.loads(data) if size and len(data) == size else None


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Windows has no sessions, and sends Ctrl-C to the whole console
    while (job := receive(sys.stdin.buffer)) is not None:
        send(sys.stdout.buffer, decode_all(*job))
