"""Watch a model run once, to learn what reaches its layers."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_utils.binary.selection import LAYER_TYPES


@dataclass
class Usage:
    """How one module was used."""

    calls: int = 0
    binary_input: bool = True  # every input held only -1 and 1
    input_ndim: int = 0
    multiply_adds: int = 0


def run(model: nn.Module, example_input: Any) -> Any:
    """Call `model` without gradients on a tensor, or on a tuple of arguments."""
    with torch.no_grad():
        return model(*example_input) if isinstance(example_input, tuple) else model(example_input)


def probe(model: nn.Module, example_input: Any) -> tuple[dict[nn.Module, Usage], Any]:
    """Run `model` in eval mode and return each module's usage, with the output. The model is unchanged."""
    usage: dict[nn.Module, Usage] = defaultdict(Usage)

    def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        use, x = usage[module], next(iter([*args, *kwargs.values()]), None)
        use.calls += 1
        use.input_ndim = x.ndim if isinstance(x, Tensor) else 0
        if isinstance(module, LAYER_TYPES) and isinstance(x, Tensor):
            use.binary_input &= bool((x.abs() == 1).all())
            # Each output of a layer takes one slice of its weight, and so does each input of a transposed one.
            values = x if getattr(module, "transposed", False) else output
            use.multiply_adds += values.numel() * module.weight[0].numel()

    modes = {module: module.training for module in model.modules()}
    hooks = [module.register_forward_hook(record, with_kwargs=True) for module in modes]
    try:
        return usage, run(model.eval(), example_input)
    finally:
        for hook in hooks:
            hook.remove()
        for module, training in modes.items():
            module.training = training
