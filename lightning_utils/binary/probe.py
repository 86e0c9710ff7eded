"""Watch a model run once, to learn what reaches its layers."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_utils.scheme.layout import is_weighted


@dataclass
class Usage:
    """How one module was used."""

    calls: int = 0
    binary_input: bool = True  # every input held only -1 and 1


def as_arguments(example_input: Any) -> tuple[Any, ...]:
    """The arguments of a model's call, from one tensor or from a tuple of them."""
    return example_input if isinstance(example_input, tuple) else (example_input,)


def run(model: nn.Module, example_input: Any) -> Any:
    """Call `model` without gradients on a tensor, or on a tuple of arguments."""
    with torch.no_grad():
        return model(*as_arguments(example_input))


def is_signs(x: Tensor) -> bool:
    """Whether `x` holds only -1 and 1."""
    return bool((x.abs() == 1).all())


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode inside the block, and give each module its own mode back afterwards."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def probe(model: nn.Module, example_input: Any) -> tuple[dict[nn.Module, Usage], Any]:
    """Run `model` in eval mode and return each module's usage, with the output. The model is unchanged."""
    usage: dict[nn.Module, Usage] = defaultdict(Usage)

    def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        use, x = usage[module], next(iter([*args, *kwargs.values()]), None)
        use.calls += 1
        if is_weighted(module) and isinstance(x, Tensor):
            use.binary_input &= is_signs(x)

    with in_eval_mode(model), ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(record, with_kwargs=True))
        return usage, run(model, example_input)
