"""The layers that can have low-bit weights, and where the filters lie in their weights."""

import sys
from dataclasses import dataclass
from typing import cast

from torch import Tensor, nn

_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def _is_transformers_conv1d(module: nn.Module) -> bool:
    """Whether this is the Linear layer of GPT-2, which has its inputs first. There is none before its import."""
    loaded = sys.modules.get("transformers.pytorch_utils")
    return loaded is not None and isinstance(module, loaded.Conv1D)


def is_weighted(module: nn.Module) -> bool:
    """Whether `module` is a convolution, a Linear layer, or attention with one weight for its three projections."""
    if isinstance(module, nn.MultiheadAttention):
        return module.kdim == module.vdim == module.embed_dim
    stock = isinstance(module, (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, *_TRANSPOSED))
    return stock or _is_transformers_conv1d(module)


def weighted_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Every such layer, by name."""
    return {name: module for name, module in model.named_modules() if is_weighted(module)}


def weight_name(layer: nn.Module) -> str:
    """What such a layer calls its weight."""
    return "in_proj_weight" if isinstance(layer, nn.MultiheadAttention) else "weight"


def weight_of(layer: nn.Module) -> nn.Parameter:
    """That weight as the layer stores it, also while training makes the attribute give the quantized one."""
    name = weight_name(layer)
    return cast(nn.Parameter, layer._parameters[name] if name in layer._parameters else getattr(layer, name))


@dataclass(frozen=True)
class Layout:
    """How a layer stores its filters. A filter is all the weights that feed one output channel.

    Args:
        transposed: The inputs come first, and the filters second.
        groups: The groups of a transposed convolution, which divide its inputs.
    """

    transposed: bool = False
    groups: int = 1

    @classmethod
    def of(cls, layer: nn.Module) -> "Layout":
        if isinstance(layer, _TRANSPOSED):
            return cls(True, layer.groups)
        return cls(_is_transformers_conv1d(layer))

    def by_filter(self, weight: Tensor) -> Tensor:
        """`weight` as (filters, inputs, *kernel): a copy if it is transposed, and otherwise itself."""
        return self._swapped(weight) if self.transposed else weight

    def as_stored(self, filters: Tensor) -> Tensor:
        """The inverse of `by_filter`."""
        return self._swapped(filters) if self.transposed else filters

    def _swapped(self, weight: Tensor) -> Tensor:
        return weight.unflatten(0, (self.groups, -1)).transpose(1, 2).flatten(0, 1).contiguous()
