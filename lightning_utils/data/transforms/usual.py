"""The augmentation that a named dataset gets with `augment=True`."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from lightning_utils.data.transforms.kernels.crops import mirror_, shift
from lightning_utils.data.transforms.kernels.warps import inverse_maps, warp

DRAWS = 4  # uniform numbers for each image: vertical offset, horizontal offset, flip, angle


@dataclass(frozen=True)
class UsualAugmentation:
    """torchvision's `RandomCrop(padding=padding)`, `RandomHorizontalFlip()` and `RandomRotation(degrees)`.

    It draws for each image, whatever batch that is in, unlike a Pipeline. Runs of release 0.1 depend on those draws.
    """

    padding: int = 0
    flip: bool = False
    degrees: float = 0.0

    needs_cpu = False

    def on(self, device: object) -> "UsualAugmentation":
        """Itself, since it holds no tensors."""
        return self

    def __call__(self, images: Tensor, rows: np.ndarray, labels: Tensor, draws: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return `images[rows]`, augmented as `draws` (rows x DRAWS, uniform in [0, 1)) decide, and the labels."""
        top, left = (draws[:, :2] * (2 * self.padding + 1)).astype(np.int64).T
        batch = mirror_(shift(images, rows, self.padding, top, left), (draws[:, 2] < 0.5) & self.flip)
        return warp(batch, inverse_maps((1 - 2 * draws[:, 3]) * self.degrees)) if self.degrees else batch, labels
