"""Change the colours of images, each by its own amount. As in torchvision, a blend of `uint8` is rounded down."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lightning_utils._common.devices import to_device
from lightning_utils._common.errors import UsageError
from lightning_utils.data.pixels import to_float, truncated_like, white
from lightning_utils.data.transforms.kernels.crops import crop, padded_axis, paste
from lightning_utils.data.transforms.kernels.groups import for_each_image
from lightning_utils.data.transforms.kernels.warps import rounded_like


def _blend(images: Tensor, plain: Tensor | None, factors: np.ndarray) -> Tensor:
    """`factor * image + (1 - factor) * plain` for each image, clamped. Without `plain`, the blend is with black."""
    blended = images.float() * for_each_image(factors, images)
    if plain is not None:
        blended.addcmul_(plain, for_each_image(1 - factors, images))
    return truncated_like(images, blended.clamp_(0, white(images)))


def _luminance(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images.float()
    if images.shape[1] != 3:
        raise UsageError(f"A change of colour needs images with one or three channels, got {images.shape[1]}.")
    red, green, blue = images.float().split(1, 1)
    grey = red.mul(0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114)
    return grey.floor_() if images.dtype == torch.uint8 else grey


def brightness(images: Tensor, factors: np.ndarray) -> Tensor:
    """Blend with black."""
    return _blend(images, None, factors)


def saturation(images: Tensor, factors: np.ndarray) -> Tensor:
    """Blend with the image in grey."""
    return images if images.shape[1] == 1 else _blend(images, _luminance(images), factors)


def contrast(images: Tensor, factors: np.ndarray) -> Tensor:
    """Blend with the image's mean grey."""
    return _blend(images, _luminance(images).mean((1, 2, 3), keepdim=True), factors)


def sharpness(images: Tensor, factors: np.ndarray) -> Tensor:
    """Blend with the image smoothed over 3 x 3 pixels, of which the middle one counts five times. The rim stays."""
    if min(images.shape[2:]) <= 2:
        return images
    values = images.to(torch.float32, copy=True)
    inner, rows = values[:, :, 1:-1, 1:-1], values[:, :, :-2] + values[:, :, 1:-1] + values[:, :, 2:]
    smooth = (rows[..., :-2] + rows[..., 1:-1]).add_(rows[..., 2:]).add_(inner, alpha=4).div_(13)
    smooth = smooth.round_() if images.dtype == torch.uint8 else smooth
    inner.addcmul_(smooth.sub_(inner), for_each_image(1 - factors, images))
    return truncated_like(images, values.clamp_(0, white(images)))


def hue(images: Tensor, turns: np.ndarray) -> Tensor:
    """Turn the hue by a fraction of the colour circle."""
    if images.shape[1] == 1:
        return images
    red, green, blue = to_float(images).split(1, 1)
    value = red.maximum(green).maximum(blue)
    chroma = value - red.minimum(green).minimum(blue)
    # The hue in sixths of the circle, with red at 0, green at 2 and blue at 4.
    others = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(value == red, green - blue, others).div_(chroma.clamp(min=1e-12))
    phases = to_device((6 * turns[:, None] + [5, 3, 1]).astype(np.float32), images.device)[..., None, None]
    place = sixths + phases
    place.sub_(place.div(6).floor_(), alpha=6)
    turned = value - place.minimum(4 - place).clamp_(0, 1).mul_(chroma)
    return truncated_like(images, turned.mul_(255.999)) if images.dtype == torch.uint8 else turned


def posterize(images: Tensor, bits: np.ndarray) -> Tensor:
    """Keep the highest `bits` of each value."""
    levels = 2 ** bits.astype(np.int64)
    if images.dtype == torch.uint8:
        return images & for_each_image(256 - 256 // levels, images, np.uint8)
    count = for_each_image(levels, images)
    return (images * count).floor_().minimum(count - 1).clamp_(min=0).div_(count)


def solarize(images: Tensor, thresholds: np.ndarray) -> Tensor:
    """Invert the values from the threshold upwards, which is given in [0, 1]."""
    if images.dtype == torch.uint8:
        limits = for_each_image(np.ceil(255 * thresholds - 1e-3), images, np.uint8)
        return paste(images, images >= limits, ~images)
    return torch.where(images >= for_each_image(thresholds, images), 1 - images, images)


def autocontrast(images: Tensor) -> Tensor:
    """Stretch each channel over the whole range. One of a single value stays."""
    values = images.float()
    low, high = values.amin((2, 3), keepdim=True), values.amax((2, 3), keepdim=True)
    is_constant = low == high
    steps = (high - low).mul_(1 / white(images)).masked_fill_(is_constant, 1)
    return truncated_like(images, (values - low.masked_fill_(is_constant, 0)).div_(steps).clamp_(0, white(images)))


def blur(images: Tensor, sigmas: np.ndarray, taps: Sequence[int]) -> Tensor:
    """Smooth with a Gaussian that is `taps` wide and high, over a reflected border."""
    count, channels, height, width = images.shape
    across, down = taps[0] // 2, taps[1] // 2
    axes = padded_axis(height, down, down, "reflect"), padded_axis(width, across, across, "reflect")
    corner = np.zeros(count, np.int64)
    planes = crop(images, axes, corner, corner, [len(axis) for axis in axes]).float().flatten(0, 1)[None]
    for shape in ((1, taps[0]), (taps[1], 1)):
        offsets = np.arange(max(shape)) - max(shape) // 2
        weights = np.exp(-0.5 * (offsets / sigmas[:, None]) ** 2)
        weights = (weights / weights.sum(1, keepdims=True)).repeat(channels, 0).astype(np.float32)
        planes = functional.conv2d(planes, to_device(weights, images.device).view(-1, 1, *shape), groups=len(weights))
    return rounded_like(images, planes.view(images.shape))
