"""Make a layer compute with binary weights while its parameter stays real.

The layer's `forward` is replaced on the instance. Unlike `parametrize`, that keeps the state-dict keys
and can be pickled; unlike a forward hook, it is noticed by a model that has already run compiled.
"""

from typing import Any

from torch import nn

from lightning_utils.binary.rule import Rule
from lightning_utils.binary.selection import weight_of


class BinaryForward:
    """A layer's `forward`, with `weight` shadowed by its binary form for the length of each call."""

    def __init__(self, layer: nn.Module, rule: Rule, *, in_transformer: bool = False) -> None:
        self.layer = layer
        self.rule = rule
        self.called = False
        found = vars(layer).get("forward")
        # A copy of a model made during training brings the original's replacement along.
        self.previous: Any = found.previous if isinstance(found, BinaryForward) else found
        # In eval mode a TransformerEncoderLayer goes round its layers, unless one of them has a hook.
        self.hook = layer.register_forward_pre_hook(_do_nothing) if in_transformer else None
        vars(layer)["forward"] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer = self.layer
        self.called = True
        computed = layer.__dict__.get("weight")  # pruning keeps its result here
        try:
            layer.__dict__["weight"] = self.rule(weight_of(layer))
            if self.previous is not None:
                return self.previous(*args, **kwargs)
            return type(layer).forward(layer, *args, **kwargs)
        finally:
            layer.__dict__.pop("weight", None)
            if computed is not None:
                layer.__dict__["weight"] = computed

    def remove(self) -> None:
        vars(self.layer).pop("forward", None)
        if self.previous is not None:
            vars(self.layer)["forward"] = self.previous
        if self.hook is not None:
            self.hook.remove()


def _do_nothing(module: nn.Module, args: Any) -> None:
    pass


def attach(model: nn.Module, rules: dict[str, Rule]) -> dict[str, BinaryForward]:
    """Replace the `forward` of each layer that `rules` names."""
    layers = {name: model.get_submodule(name) for name in rules}
    encoders = [module for module in model.modules() if isinstance(module, nn.TransformerEncoderLayer)]
    in_transformer = {inner for encoder in encoders for inner in encoder.modules()}
    return {
        name: BinaryForward(layer, rules[name], in_transformer=layer in in_transformer)
        for name, layer in layers.items()
    }
