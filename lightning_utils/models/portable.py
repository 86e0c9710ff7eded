"""What the networks do one way on the CPU, and another way elsewhere."""

import torch
from torch import Tensor, nn

from lightning_utils._common.devices import is_on_cpu


def in_fastest_layout(images: Tensor) -> Tensor:
    """Channels last on the CPU, where convolutions and pooling are then about 1.5 times as fast."""
    return images.to(memory_format=torch.channels_last) if is_on_cpu(images) else images


def _can_pool_adaptively(x: Tensor, size: int) -> bool:
    if not x.is_cuda:
        return x.shape[-2] % size == x.shape[-1] % size == 0
    if torch.jit.is_scripting():
        return True
    else:  # with an explicit `else`, TorchScript does not compile this branch
        return not torch.are_deterministic_algorithms_enabled()


class AdaptiveAvgPool2d(nn.AdaptiveAvgPool2d):
    """torch's layer for a square output, also where torch's own does not serve.

    On Apple's GPU that needs one size to divide the other, and on CUDA it has no deterministic gradient.
    """

    output_size: int

    def forward(self, x: Tensor) -> Tensor:
        size = self.output_size
        if is_on_cpu(x) or _can_pool_adaptively(x, size):
            return nn.functional.adaptive_avg_pool2d(x, size)
        for dim in [-2, -1]:
            length = x.shape[dim]
            windows = [(i * length // size, -(-(i + 1) * length // size)) for i in range(size)]  # rounded outwards
            x = torch.stack([x.narrow(dim, start, end - start).mean(dim) for start, end in windows], dim)
        return x
