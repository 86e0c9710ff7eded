"""The classes that a model pickled by 0.1 names, as a checkpoint does that has its network among the hyperparameters.

A layer that 0.1 pickled during training has real weights and a `forward` that binarizes them.
"""

import sys
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_utils.binary.helpers import binarize
from lightning_utils.binary.inference import layers, ops
from lightning_utils.scheme.layout import weight_of

Rule = Filters = SimpleNamespace


class BinaryForward(SimpleNamespace):
    """Bakes its layer at the first call, and then leaves it. Unpickling cannot, since the layer is not whole yet."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer: nn.Module = self.layer
        if vars(layer).get("forward") is self:
            if self.rule is not None:
                weight = weight_of(layer).detach()
                weight.copy_(binarize(weight, scale=self.rule.scale, **vars(self.rule.filters)))
            del vars(layer)["forward"]
            vars(layer).update({} if self.previous is None else {"forward": self.previous})
        self.rule = None  # under a new training, that one bakes
        return type(layer).forward(layer, *args, **kwargs) if self.previous is None else self.previous(*args, **kwargs)


class PopcountLayer(nn.Module):
    """A layer of an accelerated model, which may hold the sign before it and the max-pool after it."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "old" not in state:
            self.old = SimpleNamespace(**{name: value for name, value in state.items() if name != "_modules"})
            self.layer = layers.PopcountLayer(self._in_float())

    def _in_float(self) -> nn.Conv2d | nn.Linear:
        outputs, inputs, height, width = self.old.shape
        words = self.old._weights.mT.flatten(0, 1)[:outputs].clone()  # of 32 bits, in pairs (a, a ^ b)
        words[:, 1::2] ^= words[:, ::2]
        bits = words[:, : height * width * -(-inputs // 32)].flatten().contiguous().view(torch.uint8)
        signs = ops.unpacked(bits.view(outputs, height, width, -1), inputs).permute(0, 3, 1, 2)
        weight = (signs * torch.from_numpy(self.old._alpha).view(-1, 1, 1, 1)).contiguous()
        if self.old.is_linear:
            layer: nn.Conv2d | nn.Linear = nn.Linear(inputs, outputs, device="meta")
        else:
            left, right, top, bottom = self.old.padding
            padding: Any = (top, left) if (left, top) == (right, bottom) else "same"
            options = self.old.stride, padding, self.old.dilation
            layer = nn.Conv2d(
                inputs, outputs, (height, width), *options, padding_mode=self.old.padding_mode, device="meta"
            )
        layer.load_state_dict(
            {"weight": weight.view(layer.weight.shape), "bias": torch.from_numpy(self.old._bias)}, assign=True
        )
        return layer

    def forward(self, x: Tensor) -> Tensor:
        if self.old.takes_sign:
            gain, offset = (
                torch.from_numpy(each).view(-1, *[] if self.old.is_linear else [1, 1])
                for each in (self.old._gain, self.old._offset)
            )
            x = ops.Sign(1)(x * gain + offset)
        x = self.layer(x)
        return x if self.old.pool is None else functional.max_pool2d(x, self.old.pool[0], ceil_mode=self.old.pool[1])


def _do_nothing(module: nn.Module, args: Any) -> None:
    """A hook that keeps a TransformerEncoderLayer from going round its layers' `forward`."""


def register_module_names() -> None:
    """Let `pickle` find these classes, and an accelerated model's layers, where 0.1 had them."""
    for name in ("forward", "rule", "popcount"):
        sys.modules[f"{__package__}.{name}"] = sys.modules[__name__]
