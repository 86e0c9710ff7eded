"""Run a model once, to learn what it does."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def as_arguments(example_input: Any) -> tuple[Any, ...]:
    """The arguments of a model's call, from one tensor or from a tuple of them."""
    return example_input if isinstance(example_input, tuple) else (example_input,)


def copies(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """Arguments that a call may change."""
    return tuple(x.detach().clone() if isinstance(x, Tensor) else x for x in arguments)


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


def probe(model: nn.Module, example_input: Any) -> Any:
    """Call `model` in eval mode and without gradients, on a tensor or a tuple of arguments. It is unchanged."""
    with in_eval_mode(model), torch.no_grad():
        return model(*as_arguments(example_input))
