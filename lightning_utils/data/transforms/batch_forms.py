"""The batch form of each of torchvision's transforms, v1 or v2.

Each function is named in `BATCH_FORMS`, and takes the options of its transform under their own names. So an option
that a later torchvision adds is one that the function does not take, and is noticed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision import transforms as v1
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional

from lightning_utils._common.errors import UsageError
from lightning_utils.data.pixels import normalize_
from lightning_utils.data.transforms import mixing, policies
from lightning_utils.data.transforms.base import BatchTransform
from lightning_utils.data.transforms.containers import Chain
from lightning_utils.data.transforms.erasing import Erasing
from lightning_utils.data.transforms.kernels import colours
from lightning_utils.data.transforms.kernels.warps import resize
from lightning_utils.data.transforms.per_image import Form
from lightning_utils.data.transforms.photometric import Always, Blur, ColourJitter, Noise, Sometimes
from lightning_utils.data.transforms.spatial import Affine, Crop, Flip, Pad, ResizedCrop

_RESIZING = ("nearest", "nearest-exact", "bilinear", "bicubic")
_WARPING = ("nearest", "bilinear")


class NoBatchForm(Exception):
    """The transform must run image by image. The message says which of its options is the reason."""


@dataclass(frozen=True)
class Place:
    """Where a transform stands in its list."""

    form: Form  # what torchvision would hand it there
    is_stated: bool  # whether the list says so, by a `ToTensor` or its kin
    num_classes: int
    is_v2: bool

    def level(self, value: float) -> float:
        """Scale a pixel value that was given as an option, such as `fill`, to [0, 1].

        Before `ToTensor` a value is on the scale of 255. In a list without a conversion, it is if it exceeds 1.
        """
        return value if self.form == "float tensor" or (value <= 1 and not self.is_stated) else value / 255

    def colour(self, fill: Any) -> tuple[float, ...] | None:
        if isinstance(fill, dict):
            raise NoBatchForm("its `fill` is a dict")
        return None if fill is None else tuple(self.level(value) for value in np.atleast_1d(fill).tolist())

    def mode(self, interpolation: Any, known: Sequence[str]) -> str:
        if isinstance(interpolation, int):  # one of Pillow's constants
            interpolation = {0: "nearest", 2: "bilinear", 3: "bicubic"}.get(interpolation, interpolation)
        mode = getattr(interpolation, "value", interpolation)
        if mode not in known:
            raise NoBatchForm(f"its `interpolation` is {mode}")
        return mode

    def resampling(self, interpolation: Any, antialias: bool | None) -> tuple[str, bool]:
        """Pillow always antialiases, and its nearest neighbour is torch's "nearest-exact"."""
        mode = self.mode(interpolation, _RESIZING)
        if self.form == "PIL image":
            return "nearest-exact" if mode == "nearest" else mode, True
        return mode, bool(antialias)

    def copying(self, transform: BatchTransform, colour: Sequence[float] | None = ()) -> BatchTransform:
        """Let a `transform` that only copies pixels and `colour` run on `uint8`, if that holds `colour` exactly."""
        levels = 255 * np.array([np.nan] if colour is None else colour)
        transform.takes_uint8 = bool(np.all((abs(levels - levels.round()) < 1e-4) & (levels >= 0) & (levels <= 255)))
        return transform

    def computing(self, transform: BatchTransform) -> BatchTransform:
        """Let a `transform` that computes new values run on `uint8` only where torchvision's would, and so round."""
        transform.takes_uint8 = transform.takes_uint8 and self.form != "float tensor"
        return transform


def _sides(padding: Any) -> list[int]:
    """One, two or four numbers as the left, top, right and bottom."""
    if min(sides := np.resize(padding or 0, 4).tolist()) < 0:
        raise NoBatchForm("its `padding` is negative")
    return sides


def _crop(at: Place, size: Any, padding: Any, pad_if_needed: bool, fill: Any, padding_mode: str) -> BatchTransform:
    if at.is_v2 and padding:  # v2 stores the padding as left, right, top, bottom
        padding = [padding[side] for side in (0, 2, 1, 3)]
    elif padding and pad_if_needed:  # v1 pads a second time, and so reflects the padding too
        return Chain([_pad(at, padding, fill, padding_mode), _crop(at, size, None, True, fill, padding_mode)])
    colour = at.colour(fill) or (0.0,)
    return at.copying(Crop(size, _sides(padding), pad_if_needed, padding_mode, colour), colour)


def _pad(at: Place, padding: Any, fill: Any, padding_mode: str) -> BatchTransform:
    colour = at.colour(fill) or (0.0,)
    return at.copying(Pad((), _sides(padding), False, padding_mode, colour), colour)


def _resized(images: Tensor, size: Any, max_size: int | None, mode: str, antialias: bool) -> Tensor:
    empty = torch.empty(0, 1, *images.shape[2:], device="cpu")  # resizing this tells the new size at no cost
    return resize(images, functional.resize(empty, size, max_size=max_size).shape[2:], mode, antialias)


def _resize(at: Place, size: Any, interpolation: Any, max_size: int | None, antialias: bool) -> BatchTransform:
    mode, antialias = at.resampling(interpolation, antialias)
    return at.computing(Always(partial(_resized, size=size, max_size=max_size, mode=mode, antialias=antialias)))


def _resized_crop(at: Place, size: Any, scale: Any, ratio: Any, interpolation: Any, antialias: bool) -> BatchTransform:
    return at.computing(ResizedCrop(size, scale, ratio, *at.resampling(interpolation, antialias)))


def _rotation(at: Place, degrees: Any, interpolation: Any, expand: bool, center: Any, fill: Any) -> BatchTransform:
    if expand:
        raise NoBatchForm("it has `expand=True`")
    return _affine(at, [-angle for angle in degrees], None, None, None, interpolation, fill, center)


def _affine(
    at: Place, degrees: Any, translate: Any, scale: Any, shear: Any, interpolation: Any, fill: Any, center: Any
) -> BatchTransform:
    mode = at.mode(interpolation, _WARPING)
    return at.computing(Affine(degrees, mode, at.colour(fill), center, translate, scale, shear))


def _greyed(images: Tensor) -> Tensor:
    return functional.rgb_to_grayscale(images, images.shape[1])


def _sometimes(function: Callable[[Tensor], Tensor]) -> Callable[..., BatchTransform]:
    return lambda at, p: at.computing(Sometimes(partial(policies.without_amount, function), p))


def _solarize(at: Place, threshold: float, p: float) -> BatchTransform:
    if at.form == "float tensor" and threshold > 1:
        raise UsageError(f"RandomSolarize's threshold is {threshold}, but after ToTensor the pixels end at 1.")
    if not 0 <= threshold <= 255:
        raise NoBatchForm("its `threshold` is no pixel value")
    return at.computing(Sometimes(colours.solarize, p, at.level(threshold)))


def _erasing(at: Place, p: float, scale: Any, ratio: Any, value: Any, inplace: bool) -> BatchTransform:
    colour = None if isinstance(value, str) else at.colour(value)
    return at.copying(Erasing(p, scale, ratio, colour), colour)


def _mixing(kind: type[mixing.Mixing], at: Place, alpha: float, num_classes: int | None, labels_getter: Any) -> Any:
    if num_classes not in (None, at.num_classes):
        raise UsageError(f"{kind.__name__} has `num_classes={num_classes}`, but the data has {at.num_classes} classes.")
    return kind(alpha, at.num_classes)


def _auto_augment(at: Place, policy: Any, interpolation: Any, fill: Any) -> BatchTransform:
    plans = v1.AutoAugment(policy).policies
    return at.computing(policies.AutoAugment(plans, at.mode(interpolation, _WARPING), at.colour(fill)))


def _rand_augment(
    at: Place, num_ops: int, magnitude: int, num_magnitude_bins: int, interpolation: Any, fill: Any
) -> BatchTransform:
    mode = at.mode(interpolation, _WARPING)
    return at.computing(policies.RandAugment(num_ops, magnitude, num_magnitude_bins, mode, at.colour(fill)))


def _trivial_augment(at: Place, num_magnitude_bins: int, interpolation: Any, fill: Any) -> BatchTransform:
    return at.computing(policies.TrivialAugment(num_magnitude_bins, at.mode(interpolation, _WARPING), at.colour(fill)))


def _normalize(at: Place, mean: Any, std: Any, inplace: bool) -> BatchTransform:
    if not np.all(np.array(std)):
        raise UsageError(f"Normalize cannot divide by its `std`, {std}.")
    transform = Always(partial(normalize_, statistics=(mean, std)))
    transform.takes_uint8 = False
    return transform


_BY_NAME: dict[str, Callable[..., BatchTransform]] = {
    "RandomCrop": _crop,
    "Pad": _pad,
    "CenterCrop": lambda at, size: Always(partial(functional.center_crop, output_size=size)),
    "Resize": _resize,
    "RandomResizedCrop": _resized_crop,
    "RandomHorizontalFlip": lambda at, p: Flip(p, 3),
    "RandomVerticalFlip": lambda at, p: Flip(p, 2),
    "RandomRotation": _rotation,
    "RandomAffine": _affine,
    "ColorJitter": lambda at, brightness, contrast, saturation, hue: at.computing(
        ColourJitter([brightness, contrast, saturation, hue])
    ),
    "Grayscale": lambda at, num_output_channels: at.computing(
        Always(partial(functional.rgb_to_grayscale, num_output_channels=num_output_channels))
    ),
    "RandomGrayscale": _sometimes(_greyed),
    "RandomInvert": _sometimes(functional.invert),
    "RandomAutocontrast": _sometimes(colours.autocontrast),
    "RandomEqualize": _sometimes(functional.equalize),
    "RandomPosterize": lambda at, bits, p: at.computing(Sometimes(colours.posterize, p, bits)),
    "RandomSolarize": _solarize,
    "RandomAdjustSharpness": lambda at, sharpness_factor, p: at.computing(
        Sometimes(colours.sharpness, p, sharpness_factor)
    ),
    "GaussianBlur": lambda at, kernel_size, sigma: at.computing(Blur(kernel_size, sigma)),
    "GaussianNoise": lambda at, mean, sigma, clip: Noise(mean, sigma, clip),
    "RandomErasing": _erasing,
    "MixUp": partial(_mixing, mixing.MixUp),
    "CutMix": partial(_mixing, mixing.CutMix),
    "AutoAugment": _auto_augment,
    "RandAugment": _rand_augment,
    "TrivialAugmentWide": _trivial_augment,
    "Normalize": _normalize,
}
# A transform is looked up by its exact class, since a subclass may do anything.
BATCH_FORMS = {getattr(api, name): make for api in (v1, v2) for name, make in _BY_NAME.items() if hasattr(api, name)}
