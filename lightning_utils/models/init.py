"""He initialization."""

import math
from typing import TypeVar

from torch import nn

ModuleT = TypeVar("ModuleT", bound=nn.Module)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
    *(nn.GroupNorm, nn.LayerNorm, nn.RMSNorm),
)


def he_init_(module: ModuleT) -> ModuleT:
    """Initialize all layers in `module` as He et al. (2015), in place, and return it.

    Convolutions and Linear layers get normal weights of variance 2 / fan-in, where the fan-in spans the
    whole kernel and the input channels of one group. Normalization layers get weight 1. Biases become 0.

    >>> layer = he_init_(nn.Linear(200, 500))
    >>> round(layer.weight.std().item(), 2), layer.bias.any().item()
    (0.1, False)
    """
    for layer in module.modules():
        if isinstance(layer, _CONVOLUTIONS):
            fan_in = layer.in_channels // layer.groups * math.prod(layer.kernel_size)
            nn.init.normal_(layer.weight, std=math.sqrt(2 / fan_in))
        elif isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=math.sqrt(2 / layer.in_features))
        elif not isinstance(layer, _NORMS):
            continue
        elif layer.weight is not None:
            nn.init.ones_(layer.weight)
        if (bias := getattr(layer, "bias", None)) is not None:
            nn.init.zeros_(bias)
    return module
