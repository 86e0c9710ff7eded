"""Images that come as arrays or tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_utils._common.errors import UsageError
from lightning_utils.data.sources.store import as_tensor


def is_array(images: object) -> bool:
    """Whether `images` is one block of numbers."""
    return isinstance(images, Tensor) or (isinstance(images, np.ndarray) and images.dtype.kind in "biuf")


def as_nchw(images: Any, name: str) -> Tensor:
    """An array of images as NCHW, in `uint8` or in `float32`. It may be a view. `name` is for messages."""
    pixels = images.detach().cpu() if isinstance(images, Tensor) else as_tensor(np.asarray(images))
    if pixels.ndim not in (3, 4) or not pixels.numel():
        raise UsageError(f"{name} must be NCHW, NHWC or NHW, and not empty, got shape {tuple(pixels.shape)}.")
    if pixels.ndim == 3:
        pixels = pixels[:, None]
    elif pixels.shape[3] in (1, 3, 4) and pixels.shape[1] not in (1, 3, 4):
        pixels = pixels.permute(0, 3, 1, 2)
    if pixels.dtype == torch.uint8:
        return pixels.as_subclass(Tensor)
    fractional = pixels.is_floating_point() or pixels.dtype == torch.bool
    pixels = pixels.as_subclass(Tensor).float()
    low, high = (bound.item() for bound in pixels.aminmax())
    if not (low >= 0 and high <= (1 if fractional else 255)):
        raise UsageError(
            f"{name} range from {low:g} to {high:g}, but floats must lie in [0, 1] and integers in "
            "0 to 255. Scale them, and leave normalization to `normalize=True` or the model."
        )
    return pixels if fractional else pixels.byte()
