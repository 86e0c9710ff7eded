"""The socket for transforms of a whole batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor, nn

Parameters = dict[str, Any]


class BatchTransform(nn.Module):
    """An augmentation of a whole batch, for a DataModule's `augment`. To write one, define `forward`.

    Draw from `generator` alone, and once for each image. The batches are then the same after a resume, and with
    any number of workers.

    Attributes:
        takes_uint8: Set it if `forward` also works on `uint8` images from 0 to 255, which is faster.

    >>> class Darken(BatchTransform):
    ...     def forward(self, images, labels, generator):
    ...         factors = torch.rand(len(images), 1, 1, 1, generator=generator)
    ...         return images * factors.to(images.device), labels
    """

    takes_uint8 = False

    def forward(self, images: Tensor, labels: Tensor, generator: Generator) -> tuple[Tensor, Tensor]:
        """Return the augmented images and their labels. The arguments may be changed in place.

        Args:
            images: `float32` of shape `(N, C, H, W)`, in [0, 1] unless a `Normalize` came before.
            labels: `int64` of shape `(N,)`, or `float32` of shape `(N, classes)` once they have been mixed.
            generator: A generator on the CPU, wherever the images are.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `forward(images, labels, generator)`.")


class PixelTransform(BatchTransform):
    """A transform that leaves the labels alone, in two steps: it draws parameters on the host, and applies them."""

    takes_uint8 = True

    def forward(self, images: Tensor, labels: Tensor, generator: Generator) -> tuple[Tensor, Tensor]:
        return self._render(images, **self._draw(images.shape, generator)), labels

    def _draw(self, shape: torch.Size, generator: Generator) -> Parameters:
        return {}

    def _render(self, images: Tensor, *args: Any, **parameters: Any) -> Tensor:
        raise NotImplementedError


def uniform(generator: Generator, shape: int | tuple[int, ...], bounds: Sequence[float] = (0, 1)) -> np.ndarray:
    """Numbers from the first bound up to the second."""
    draws = torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu").numpy()
    return bounds[0] + (bounds[1] - bounds[0]) * draws


def integers_below(generator: Generator, shape: int | tuple[int, ...], limit: int | np.ndarray) -> np.ndarray:
    """Whole numbers from 0 to `limit - 1`."""
    return (uniform(generator, shape) * limit).astype(np.int64)
