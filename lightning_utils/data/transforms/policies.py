"""`AutoAugment`, `RandAugment` and `TrivialAugmentWide`: three ways to choose among the same operations."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Generator, Tensor
from torchvision.transforms.v2 import functional

from lightning_utils._common.errors import UsageError
from lightning_utils.data.transforms.base import Parameters, PixelTransform, integers_below, uniform
from lightning_utils.data.transforms.kernels import colours
from lightning_utils.data.transforms.kernels.groups import Operation, by_group
from lightning_utils.data.transforms.kernels.warps import inverse_maps, warp


def without_amount(function: Callable[[Tensor], Tensor], images: Tensor, amounts: np.ndarray) -> Tensor:
    """Call `function` on the images alone. With `partial`, that makes an Operation of it, which ignores amounts."""
    return function(images)


def _enhance(operation: Operation, images: Tensor, magnitudes: np.ndarray) -> Tensor:
    return operation(images, 1 + magnitudes)


GEOMETRIC = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")
PHOTOMETRIC: dict[str, Operation | None] = {
    "Brightness": partial(_enhance, colours.brightness),
    "Color": partial(_enhance, colours.saturation),
    "Contrast": partial(_enhance, colours.contrast),
    "Sharpness": partial(_enhance, colours.sharpness),
    "Posterize": colours.posterize,
    "Solarize": colours.solarize,
    "AutoContrast": partial(without_amount, colours.autocontrast),
    "Equalize": partial(without_amount, functional.equalize),
    "Identity": None,
    "Invert": partial(without_amount, functional.invert),  # last, since AutoAugment alone has it
}
NAMES = (*GEOMETRIC, *PHOTOMETRIC)
_FIRST_UNSIGNED = NAMES.index("Posterize")  # the operations before this one get a random sign


class Policy(PixelTransform):
    """Applies operations in turns. A subclass chooses each image's operation and level in each turn."""

    def __init__(self, levels: int, mode: str, fill: Sequence[float] | None) -> None:
        super().__init__()
        self.levels, self.mode, self.fill = levels, mode, fill

    def _choose(self, count: int, generator: Generator) -> tuple[np.ndarray, np.ndarray]:
        """Indices into `NAMES`, and levels, both of shape `(count, turns)`."""
        raise NotImplementedError

    def _strongest(self, height: int, width: int) -> Sequence[float]:
        """The highest level's shears, translations, angle, four enhancements, and bits taken away."""
        return 0.3, 0.3, 150 / 331 * width, 150 / 331 * height, 30, 0.9, 0.9, 0.9, 0.9, 4

    def _draw(self, shape: torch.Size, generator: Generator) -> Parameters:
        operations, levels = self._choose(shape[0], generator)
        strongest = np.array([*self._strongest(*shape[2:]), 1, 0, 0, 0, 0])
        magnitudes = strongest[operations] * levels / max(self.levels - 1, 1)
        magnitudes[(operations < _FIRST_UNSIGNED) & (uniform(generator, operations.shape) < 0.5)] *= -1
        magnitudes = np.where(operations == NAMES.index("Posterize"), (8 - magnitudes).round(), magnitudes)
        magnitudes = np.where(operations == NAMES.index("Solarize"), 1 - magnitudes, magnitudes)
        return {"operations": operations, "magnitudes": magnitudes}

    def _render(self, images: Tensor, operations: np.ndarray, magnitudes: np.ndarray) -> Tensor:
        for chosen, amounts in zip(operations.T, magnitudes.T, strict=True):
            # The geometric operations are one affine map, in which the amounts of the other four are 0.
            spread = amounts[:, None] * (chosen[:, None] == np.arange(len(GEOMETRIC)))
            images = by_group(images, chosen < len(GEOMETRIC), [None, self._move], spread)
            images = by_group(images, chosen - len(GEOMETRIC), list(PHOTOMETRIC.values()), amounts)
        return images

    def _move(self, images: Tensor, amounts: np.ndarray) -> Tensor:
        shear, translation, degrees = np.degrees(np.arctan(amounts.T[:2])), np.trunc(amounts.T[2:4]), amounts.T[4]
        # A shear holds the top left corner still, and a rotation the middle.
        centre = [-side / 2 * (degrees == 0) for side in (images.shape[3], images.shape[2])]
        maps = inverse_maps(-degrees, translation=tuple(translation), shear=tuple(shear), centre=centre)
        return warp(images, maps, self.mode, self.fill)


class RandAugment(Policy):
    """`RandAugment` (Cubuk et al., 2020): any operations, all at one level."""

    def __init__(self, turns: int, level: int, levels: int, mode: str, fill: Sequence[float] | None) -> None:
        super().__init__(levels, mode, fill)
        if not 0 <= level < levels:
            raise UsageError(f"RandAugment's `magnitude` must be from 0 to {levels - 1}, got {level}.")
        self.turns, self.level = turns, level

    def _choose(self, count: int, generator: Generator) -> tuple[np.ndarray, np.ndarray]:
        return integers_below(generator, (count, self.turns), len(NAMES) - 1), np.full((count, self.turns), self.level)


class TrivialAugment(Policy):
    """`TrivialAugmentWide` (Mueller and Hutter, 2021): any one operation, at any level."""

    def _choose(self, count: int, generator: Generator) -> tuple[np.ndarray, np.ndarray]:
        return integers_below(generator, (count, 1), len(NAMES) - 1), integers_below(generator, (count, 1), self.levels)

    def _strongest(self, height: int, width: int) -> Sequence[float]:
        return 0.99, 0.99, 32, 32, 135, 0.99, 0.99, 0.99, 0.99, 6


class AutoAugment(Policy):
    """`AutoAugment` (Cubuk et al., 2019): one of the learnt `plans`, whose steps are a name, a chance and a level."""

    def __init__(
        self, plans: Sequence[Sequence[tuple[str, float, int | None]]], mode: str, fill: Sequence[float] | None
    ) -> None:
        super().__init__(10, mode, fill)
        self.plans = np.array([[(NAMES.index(name), p, level or 0) for name, p, level in plan] for plan in plans])

    def _choose(self, count: int, generator: Generator) -> tuple[np.ndarray, np.ndarray]:
        operations, chances, levels = self.plans[integers_below(generator, count, len(self.plans))].transpose(2, 0, 1)
        is_applied = uniform(generator, chances.shape) < chances
        return np.where(is_applied, operations, NAMES.index("Identity")).astype(np.int64), levels
