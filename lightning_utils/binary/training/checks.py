"""Try each quantizer once before the run, to catch what would otherwise go wrong in silence."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_utils._common.errors import warn
from lightning_utils.binary.training.optimizers import parameters_of
from lightning_utils.binary.training.weight import QuantizedWeight, same_random_numbers_afterwards
from lightning_utils.scheme.detection import snap
from lightning_utils.scheme.layout import weight_of


def check_evaluation(weights: Sequence[QuantizedWeight]) -> None:
    """Note whether the quantizer misses its levels by rounding, and warn if its result is random."""
    random, misses_levels = [], False
    for weight in weights:
        with torch.no_grad(), same_random_numbers_afterwards(weight.device):
            filters = weight.filters()
            if weight.is_baked:  # it may get real values later, and baked ones show nothing of a quantizer
                filters = filters * torch.rand_like(filters)
            first, second = (weight.rehearse(filters.clone(), training=False) for _ in range(2))
            misses_levels |= not torch.equal(snap(first, filters), first)
        if not torch.allclose(first, second, rtol=0, atol=0, equal_nan=True):
            random.append(weight)
    for weight in weights:
        weight.misses_levels = misses_levels
    if random:
        warn(
            f"The quantizer {random[0].template} gives other weights at each call in eval mode, so no file can hold "
            "what was validated. Draw random numbers only `if self.training`."
        )


def check_gradients(weights: Sequence[QuantizedWeight]) -> set[str]:
    """Warn of the layers whose quantizer lets no gradient through, and return their names."""
    blocked = [weight for weight in weights if not _passes_gradient(weight)]
    if blocked:
        warn(
            f"The quantizer {blocked[0].template} lets no gradient through to the levels of "
            f"{', '.join(weight.name for weight in blocked)}, which would never change: the slope of `sign` and "
            "`round` is 0. Return `straight_through(levels, weight)`, from lightning_utils.binary."
        )
    return {weight.name for weight in blocked}


def check_groups(
    weights: Sequence[QuantizedWeight], optimizers: Sequence[Optimizer], names: Mapping[nn.Module, str]
) -> None:
    """Warn where an optimizer's binary group is not the selection. `names` has every layer's name."""
    selected = {weight.parameter for weight in weights}
    for optimizer in optimizers:
        if grouped := parameters_of(optimizer, "binary"):
            wrong = (selected & parameters_of(optimizer)) ^ grouped
            if differing := [name for layer, name in names.items() if weight_of(layer) in wrong]:
                warn(
                    f"The optimizer's binary group and the selected layers differ in {', '.join(differing)}. "
                    "Choose the layers with `layers`, and call `binary_parameter_groups` with no other choice."
                )


def _passes_gradient(weight: QuantizedWeight) -> bool:
    with torch.inference_mode(False), torch.enable_grad(), same_random_numbers_afterwards(weight.device):
        filters = weight.filters().clone().requires_grad_()
        quantized = weight.rehearse(filters, training=True)
        if not quantized.requires_grad:
            return False
        upstream = _gradient_orthogonal_to(quantized.detach())
        (gradient,) = torch.autograd.grad(quantized, filters, upstream, allow_unused=True)
    if filters[0].numel() == 1 or not quantized.detach().any():  # such a layer has only its scales to learn
        return True
    return gradient is not None and not gradient.abs().max() <= 1e-5


def _gradient_orthogonal_to(quantized: Tensor) -> Tensor:
    """A random gradient that no change of a filter's scale could follow, so that only its levels can."""
    rows, upstream = quantized.flatten(1), torch.randn_like(quantized).flatten(1)
    along = (upstream * rows).sum(1, keepdim=True) / rows.square().sum(1, keepdim=True)
    return (upstream - along.nan_to_num() * rows).view(quantized.shape)
