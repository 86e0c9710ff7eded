"""Batch forms of the transforms that move pixels."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Generator, Tensor

from lightning_utils._common.errors import UsageError
from lightning_utils.data.transforms.base import Parameters, PixelTransform, integers_below, uniform
from lightning_utils.data.transforms.kernels.crops import crop, mirror_, padded_axis, shift
from lightning_utils.data.transforms.kernels.warps import inverse_maps, resized_crop, warp

ATTEMPTS = 10  # torchvision draws so many boxes, and takes the first that fits
_LARGEST_SHIFT = 8  # `shift` keeps a mask for each pair of offsets


class Crop(PixelTransform):
    """`RandomCrop`. `padding` is what is added on the left, the top, the right and the bottom."""

    def __init__(
        self,
        size: Sequence[int],
        padding: Sequence[int] = (0, 0, 0, 0),
        pad_if_needed: bool = False,
        mode: str = "constant",
        fill: Sequence[float] = (0.0,),
    ) -> None:
        super().__init__()
        self.size, self.padding, self.pad_if_needed = tuple(size), tuple(padding), pad_if_needed
        self.mode, self.fill = mode, fill

    def _axes(self, shape: torch.Size) -> tuple[np.ndarray, np.ndarray]:
        axes, paddings = [], (self.padding[1::2], self.padding[::2])
        for length, size, (before, after) in zip(shape[2:], self.size, paddings, strict=True):
            lacking = max(size - length - before - after, 0)
            if lacking and not self.pad_if_needed:
                raise UsageError(
                    f"A crop of {self.size} does not fit into images of {tuple(shape[2:])} and their padding."
                )
            axes.append(padded_axis(length, before + lacking, after + lacking, self.mode))
        return axes[0], axes[1]

    def _draw(self, shape: torch.Size, generator: Generator) -> Parameters:
        places = np.array([len(axis) for axis in self._axes(shape)]) - self.size + 1
        top, left = integers_below(generator, (shape[0], 2), places).T
        return {"top": top, "left": left}

    def is_shift(self, images: Tensor) -> bool:
        """Whether it is the commonest crop, which has a kernel of its own."""
        is_plain = self.mode == "constant" and not any(self.fill) and self.size == images.shape[2:]
        return is_plain and len(set(self.padding)) == 1 and self.padding[0] <= _LARGEST_SHIFT

    def shifted(self, images: Tensor, rows: np.ndarray, generator: Generator) -> Tensor:
        """That crop of `images[rows]`, which are not copied first."""
        drawn = self._draw(torch.Size([len(rows), *images.shape[1:]]), generator)
        return shift(images, rows, self.padding[0], **drawn)

    def _render(self, images: Tensor, top: np.ndarray, left: np.ndarray) -> Tensor:
        if self.is_shift(images):
            return shift(images, np.arange(len(images)), self.padding[0], top, left)
        return crop(images, self._axes(images.shape), top, left, self.size, self.fill)


class Pad(Crop):
    """`Pad`, which is a crop of all of the padded image."""

    def _draw(self, shape: torch.Size, generator: Generator) -> Parameters:
        self.size = shape[2] + sum(self.padding[1::2]), shape[3] + sum(self.padding[::2])
        return super()._draw(shape, generator)


class Flip(PixelTransform):
    """`RandomHorizontalFlip` with `dim=3`, and `RandomVerticalFlip` with `dim=2`."""

    def __init__(self, p: float, dim: int) -> None:
        super().__init__()
        self.p, self.dim = p, dim

    def _draw(self, shape: torch.Size, generator: Generator) -> Parameters:
        return {"chosen": uniform(generator, shape[0]) < self.p}

    def _render(self, images: Tensor, chosen: np.ndarray) -> Tensor:
        return mirror_(images, chosen, self.dim)


def draw_sides(
    shape: torch.Size, scale: Sequence[float], ratio: Sequence[float], generator: Generator
) -> tuple[np.ndarray, np.ndarray]:
    """For each image `ATTEMPTS` pairs of sides, with an area within `scale` and a quotient within `ratio`."""
    area = shape[2] * shape[3] * uniform(generator, (shape[0], ATTEMPTS), scale)
    quotient = np.exp(uniform(generator, (shape[0], ATTEMPTS), np.log(ratio).tolist()))
    return np.sqrt(area * quotient).round().astype(np.int64), np.sqrt(area / quotient).round().astype(np.int64)


def first_that_fits(sides: np.ndarray, fits: np.ndarray, otherwise: int) -> np.ndarray:
    """Of each image's attempts, the first that fits."""
    return np.where(fits.any(1), sides[np.arange(len(sides)), fits.argmax(1)], otherwise)


class ResizedCrop(PixelTransform):
    """`RandomResizedCrop`."""

    def __init__(
        self, size: Sequence[int], scale: Sequence[float], ratio: Sequence[float], mode: str, antialias: bool
    ) -> None:
        super().__init__()
        self.size, self.scale, self.ratio, self.mode, self.antialias = tuple(size), scale, ratio, mode, antialias

    def _draw(self, shape: torch.Size, generator: Generator) -> Parameters:
        count, _, image_height, image_width = shape
        widths, heights = draw_sides(shape, self.scale, self.ratio, generator)
        fits = (widths > 0) & (widths <= image_width) & (heights > 0) & (heights <= image_height)
        # If none fits, it is the largest box in the middle that has an allowed shape.
        height = first_that_fits(heights, fits, min(image_height, round(image_width / min(self.ratio))))
        width = first_that_fits(widths, fits, min(image_width, round(image_height * max(self.ratio))))
        spare = np.stack([image_height - height, image_width - width])
        top, left = np.where(fits.any(1), integers_below(generator, (2, count), spare + 1), spare // 2)
        return {"top": top, "left": left, "height": height, "width": width}

    def _render(
        self, images: Tensor, top: np.ndarray, left: np.ndarray, height: np.ndarray, width: np.ndarray
    ) -> Tensor:
        return resized_crop(images, (top, left, height, width), self.size, self.mode, self.antialias)


class Affine(PixelTransform):
    """`RandomAffine`, whose angles are clockwise. `RandomRotation` is the same with the angles negated."""

    def __init__(
        self,
        degrees: Sequence[float],
        mode: str,
        fill: Sequence[float] | None,
        centre: Sequence[float] | None,
        translate: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        shear: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        self.degrees, self.mode, self.fill, self.centre = degrees, mode, fill, centre
        self.translate, self.scale, self.shear = translate or (0, 0), scale or (1, 1), [*(shear or ()), 0, 0, 0, 0]

    def _draw(self, shape: torch.Size, generator: Generator) -> Parameters:
        count, reach = shape[0], np.multiply(self.translate, (shape[3], shape[2]))
        return {
            "angle": uniform(generator, count, self.degrees),
            "translate": (uniform(generator, (count, 2), (-1, 1)) * reach).round(),
            "scale": uniform(generator, count, self.scale),
            "shear": np.stack([uniform(generator, count, self.shear[at : at + 2]) for at in (0, 2)], 1),
        }

    def _render(
        self, images: Tensor, angle: np.ndarray, translate: np.ndarray, scale: np.ndarray, shear: np.ndarray
    ) -> Tensor:
        middle = np.array([images.shape[3], images.shape[2]]) / 2
        centre = (0.0, 0.0) if self.centre is None else tuple(self.centre - middle)
        maps = inverse_maps(angle, translation=tuple(translate.T), scale=scale, shear=tuple(shear.T), centre=centre)
        return warp(images, maps, self.mode, self.fill)
