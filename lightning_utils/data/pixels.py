"""The two forms of pixels: `uint8` from 0 to 255, and `float32` from 0 to 1."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_utils._common.devices import to_device
from lightning_utils._common.errors import UsageError

Statistics = tuple[Sequence[float], Sequence[float]]  # each channel's mean, and its standard deviation
NOISY_UNIT_RANGE = -0.4, 1.4  # [0, 1], with room for noise; a normalized image goes beyond


def to_float(pixels: Tensor) -> Tensor:
    """`pixels` as `float32` in [0, 1], bit for bit as torchvision's `ToTensor` gives them."""
    if pixels.dtype != torch.uint8:
        return pixels.to(torch.float32)
    if not pixels.is_cpu:
        # The divisor is a tensor, since CUDA turns a division by a number into a product, which rounds differently.
        return pixels.to(torch.float32).div_(pixels.new_full((), 255))
    # NumPy converts and divides in one pass over the result, where torch takes two.
    return torch.from_numpy(np.divide(pixels.numpy(), np.float32(255)))


def to_bytes(pixels: Tensor) -> Tensor:
    """`pixels` as `uint8`, rounded to the nearest level."""
    return pixels if pixels.dtype == torch.uint8 else pixels.mul(255).round_().clamp_(0, 255).byte()


def truncated_like(pixels: Tensor, values: Tensor) -> Tensor:
    """Float `values` that lie within the range of `pixels`, in their dtype. A fraction of a level is dropped."""
    if pixels.dtype != torch.uint8:
        return values
    return torch.from_numpy(values.numpy().astype(np.uint8)) if values.is_cpu else values.byte()  # NumPy is faster


def white(pixels: Tensor) -> int:
    """The value of full brightness in the form that `pixels` has."""
    return 255 if pixels.dtype == torch.uint8 else 1


def normalize_(images: Tensor, statistics: Statistics) -> Tensor:
    """Subtract each channel's mean and divide by its standard deviation, in place."""
    mean, std = to_device(np.array(np.broadcast_arrays(*statistics), np.float32), images.device).view(2, -1, 1, 1)
    if len(mean) not in (1, images.shape[-3]):
        raise UsageError(f"The normalization is for {len(mean)} channels, but the images have {images.shape[-3]}.")
    return images.sub_(mean).div_(std)


def measure(images: Tensor, rows: np.ndarray) -> Statistics:
    """The mean and standard deviation of each channel of `images[rows]`. A constant channel gets 1."""
    total = squares = torch.zeros(images.shape[1], dtype=torch.float64)
    for part in torch.from_numpy(rows).split(max(1, 2**20 // images[0].numel())):
        pixels = to_float(images[part]).double()
        total, squares = total + pixels.sum((0, 2, 3)), squares + pixels.square().sum((0, 2, 3))
    count = len(rows) * images[0, 0].numel()
    mean = total / count
    std = (squares / count - mean.square()).clamp(min=0).sqrt()
    return tuple(mean.tolist()), tuple(torch.where(std < 1e-6, 1.0, std).tolist())
