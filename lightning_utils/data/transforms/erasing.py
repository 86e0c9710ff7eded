"""Transforms that blank a box in each image."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Generator, Tensor

from lightning_utils._common.arguments import whole_number
from lightning_utils._common.devices import to_device
from lightning_utils.data.transforms.base import Parameters, PixelTransform, integers_below, uniform
from lightning_utils.data.transforms.kernels.crops import box_masks, colour_like, paste
from lightning_utils.data.transforms.spatial import draw_sides, first_that_fits


class Cutout(PixelTransform):
    """Set a square of each image to 0 (DeVries and Taylor, 2017).

    Its middle is any pixel, so that it may hang over the edge. After a `Normalize`, 0 is the mean colour.

    Args:
        size: The side of the square, in pixels. The paper takes 16 for CIFAR-10 and 8 for CIFAR-100.

    >>> from lightning_utils import DigitsDataModule
    >>> data = DigitsDataModule(augment=[Cutout(3)])
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = whole_number("size", size)

    def _draw(self, shape: torch.Size, generator: Generator) -> Parameters:
        top, left = (integers_below(generator, (shape[0], 2), np.array(shape[2:])) - self.size // 2).T
        return {"top": top, "left": left}

    def _render(self, images: Tensor, top: np.ndarray, left: np.ndarray) -> Tensor:
        masks = box_masks(images, top, left, top + self.size, left + self.size)
        return paste(images, masks, images.new_zeros(()))

    def extra_repr(self) -> str:
        return f"size={self.size}"


class Erasing(PixelTransform):
    """`RandomErasing`. Without a `colour`, the box is filled with standard normal noise."""

    def __init__(
        self, p: float, scale: Sequence[float], ratio: Sequence[float], colour: Sequence[float] | None
    ) -> None:
        super().__init__()
        self.p, self.scale, self.ratio, self.colour = p, scale, ratio, colour

    def _draw(self, shape: torch.Size, generator: Generator) -> Parameters:
        heights, widths = draw_sides(shape, self.scale, self.ratio, generator)
        fits = (heights < shape[2]) & (widths < shape[3]) & (uniform(generator, (shape[0], 1)) < self.p)
        height, width = first_that_fits(heights, fits, 0), first_that_fits(widths, fits, 0)
        top, left = integers_below(generator, (2, shape[0]), np.stack([shape[2] - height, shape[3] - width]) + 1)
        noise = None if self.colour else torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return {"top": top, "left": left, "height": height, "width": width, "noise": noise}

    def _render(
        self, images: Tensor, top: np.ndarray, left: np.ndarray, height: np.ndarray, width: np.ndarray, noise: Tensor
    ) -> Tensor:
        values = colour_like(images, self.colour) if self.colour else to_device(noise.numpy(), images.device)
        return paste(images, box_masks(images, top, left, top + height, left + width), values)
