"""The classes that a model pickled by 0.1 names, as a checkpoint does that has its network among the hyperparameters.

A layer that 0.1 pickled during training has real weights and a `forward` that binarizes them.
"""

import sys
from types import SimpleNamespace
from typing import Any

from torch import nn

from lightning_utils.binary.helpers import binarize
from lightning_utils.scheme.layout import weight_of

Rule = Filters = SimpleNamespace


class BinaryForward(SimpleNamespace):
    """Bakes its layer at the first call, and then leaves it. Unpickling cannot, since the layer is not restored yet."""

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


def _do_nothing(module: nn.Module, args: Any) -> None:
    """A hook that keeps a TransformerEncoderLayer from going round its layers' `forward`."""


def register_module_names() -> None:
    """Let `pickle` find these classes where 0.1 had them."""
    for name in ("forward", "rule"):
        sys.modules[f"{__package__}.{name}"] = sys.modules[__name__]
