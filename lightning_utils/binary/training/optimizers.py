"""Let the user's optimizers train the quantizers' parameters, which are no part of the user's model."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_utils.binary.training.distributed import is_sharded
from lightning_utils.binary.training.overrides import Method, override
from lightning_utils.binary.training.weight import QuantizedWeight


def parameters_of(optimizer: Optimizer, marked: str | None = None) -> set[Tensor]:
    """The parameters of all groups, or of those with the mark "binary" (by `binary_parameter_groups`) or "flips"."""
    groups = [group for group in optimizer.param_groups if marked is None or group.get(marked)]
    return {parameter for group in groups for parameter in group["params"]}


def join_optimizer(weight: QuantizedWeight, optimizers: Sequence[Optimizer]) -> bool:
    """Put the quantizer's parameters beside the weight, and return False if that is in no optimizer yet.

    They join a group that exists, since a scheduler knows of no later one. They stay out of the binary group.
    """
    named = dict(weight.quantizer.named_parameters())
    if not named:
        return True
    for optimizer in optimizers:
        present = parameters_of(optimizer)
        if weight.parameter not in present:
            continue
        if is_sharded(weight.parameter) or hasattr(optimizer, "consolidate_state_dict"):
            raise ValueError(
                f"The quantizer {weight.template} has parameters of its own, which cannot be trained under FSDP2 or "
                "ZeroRedundancyOptimizer. Use DDP with a plain optimizer, or a quantizer without parameters."
            )
        real_groups = [group for group in optimizer.param_groups if not group.get("binary")]
        if not real_groups:
            raise ValueError(
                f"The quantizer {weight.template} has parameters of its own, but the optimizer of {weight.name!r} has "
                "only a binary group. Give it the other group of `binary_parameter_groups` too."
            )
        group = next((g for g in real_groups if any(p is weight.parameter for p in g["params"])), real_groups[0])
        for name, parameter in named.items():
            if parameter not in present:
                group["params"].append(parameter)
                group.get("param_names", []).append(f"{weight.name}.quantizer.{name}")
        return True
    return False


@contextmanager
def zeroed_with_the_model(model: nn.Module, weights: Sequence[QuantizedWeight]) -> Iterator[None]:
    """Inside the block, a module's `zero_grad` also reaches the quantizers of the layers in it."""
    by_layer = {layer: w.quantizer for w in weights for layer in w.layers.values() if list(w.quantizer.parameters())}
    with ExitStack() as stack:
        for module in model.modules() if by_layer else ():
            if quantizers := [by_layer[inner] for inner in module.modules() if inner in by_layer]:
                stack.enter_context(override(module, "zero_grad", _ZeroGrad(module, quantizers)))
        yield


class _ZeroGrad:
    def __init__(self, module: nn.Module, quantizers: Sequence[nn.Module]) -> None:
        self.zero_grad, self.quantizers = Method(module, "zero_grad"), quantizers

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self.zero_grad(*args, **kwargs)
        for quantizer in self.quantizers:
            quantizer.zero_grad(*args, **kwargs)
