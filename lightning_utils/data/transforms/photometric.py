"""Batch forms of the transforms that change the values of pixels."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Generator, Tensor

from lightning_utils._common.devices import to_device
from lightning_utils.data.transforms.base import Parameters, PixelTransform, uniform
from lightning_utils.data.transforms.kernels import colours
from lightning_utils.data.transforms.kernels.groups import Operation, by_group

Bounds = Sequence[float]


class Always(PixelTransform):
    """A function that draws nothing, and so works on a batch as it is."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def _render(self, images: Tensor) -> Tensor:
        return self.function(images).contiguous()


class Sometimes(PixelTransform):
    """An operation with a fixed `amount`, for each image with the probability `p`."""

    def __init__(self, operation: Operation, p: float, amount: float = 0.0) -> None:
        super().__init__()
        self.operation, self.p, self.amount = operation, p, amount

    def _draw(self, shape: torch.Size, generator: Generator) -> Parameters:
        return {"chosen": uniform(generator, shape[0]) < self.p}

    def _render(self, images: Tensor, chosen: np.ndarray) -> Tensor:
        return by_group(images, chosen, [None, self.operation], np.full(len(images), self.amount))


class ColourJitter(PixelTransform):
    """`ColorJitter`: brightness, contrast, saturation and hue, each within its bounds or left out, in any order."""

    OPERATIONS = colours.brightness, colours.contrast, colours.saturation, colours.hue

    def __init__(self, bounds: Sequence[Bounds | None]) -> None:
        super().__init__()
        self.bounds = [pair for pair in bounds if pair is not None]
        self.operations = [each for each, pair in zip(self.OPERATIONS, bounds, strict=True) if pair is not None]

    def _draw(self, shape: torch.Size, generator: Generator) -> Parameters:
        amounts = np.array([uniform(generator, shape[0], pair) for pair in self.bounds]).reshape(-1, shape[0]).T
        return {"order": uniform(generator, amounts.shape).argsort(1), "amounts": amounts}

    def _render(self, images: Tensor, order: np.ndarray, amounts: np.ndarray) -> Tensor:
        for turn in order.T:
            images = by_group(images, turn, self.operations, amounts[np.arange(len(images)), turn])
        return images


class Blur(PixelTransform):
    """`GaussianBlur`."""

    def __init__(self, taps: Sequence[int], sigma: Bounds) -> None:
        super().__init__()
        self.taps, self.sigma = taps, sigma

    def _draw(self, shape: torch.Size, generator: Generator) -> Parameters:
        return {"sigma": uniform(generator, shape[0], self.sigma)}

    def _render(self, images: Tensor, sigma: np.ndarray) -> Tensor:
        return colours.blur(images, sigma, self.taps)


class Noise(PixelTransform):
    """`GaussianNoise`."""

    takes_uint8 = False

    def __init__(self, mean: float, sigma: float, clip: bool) -> None:
        super().__init__()
        self.mean, self.sigma, self.clip = mean, sigma, clip

    def _draw(self, shape: torch.Size, generator: Generator) -> Parameters:
        return {"noise": torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").numpy()}

    def _render(self, images: Tensor, noise: np.ndarray) -> Tensor:
        images.add_(to_device(noise, images.device), alpha=self.sigma).add_(self.mean)
        return images.clamp_(0, 1) if self.clip else images
