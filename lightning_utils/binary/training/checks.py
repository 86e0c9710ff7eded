"""Catch what would otherwise go wrong in silence: before the run, and at its first step."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_utils._common.errors import UsageError, warn
from lightning_utils.binary.activation import BinaryActivation
from lightning_utils.binary.training.distributed import gathered, is_sharded, on_any_rank, write
from lightning_utils.binary.training.input import refuse_constant_signs
from lightning_utils.binary.training.optimizers import parameters_of
from lightning_utils.binary.training.part import same_random_numbers_afterwards
from lightning_utils.binary.training.patches import PatchedLayer
from lightning_utils.binary.training.weight import QuantizedWeight
from lightning_utils.scheme.detection import find_levels
from lightning_utils.scheme.layout import weight_of, weighted_layers
from lightning_utils.scheme.levels import bits_for
from lightning_utils.scheme.notes import levels_of


def check_evaluation(weights: Sequence[QuantizedWeight]) -> None:
    """Refuse a quantizer whose result is random in eval mode, and note one that misses its levels by rounding."""
    missing, probed = set(), set()
    for weight in weights:
        with torch.no_grad(), same_random_numbers_afterwards(weight.device):
            filters = weight.filters()
            first, second = (weight.call(filters.clone(), training=False) for _ in range(2))
        if not torch.allclose(first, second, rtol=0, atol=0, equal_nan=True):
            raise UsageError(
                f"The quantizer {weight.template} gives other weights at each call in eval mode, so no file could "
                "hold what was validated. Draw random numbers only `if self.training`."
            )
        is_ours = type(weight.quantizer).__module__.startswith("lightning_utils.") and weight.stated_levels(first)
        if is_ours or weight.template in missing:
            continue
        # A layer may hit its levels by chance, so each rule's first is tried at other sizes too.
        factors = [1.0] if weight.template in probed else [1 + number / 13 for number in range(8)]
        probed.add(weight.template)
        if any(_misses_levels(weight, filters * factor) for factor in factors):
            missing.add(weight.template)
    for weight in weights:
        weight.misses_levels = weight.template in missing


@torch.no_grad()
def _misses_levels(weight: QuantizedWeight, filters: Tensor) -> bool:
    with same_random_numbers_afterwards(weight.device):
        quantized = weight.call(filters.clone(), training=False)
    if torch.equal(snapped := weight.on_levels(quantized, filters), quantized):
        return False
    exact, near = find_levels(quantized), find_levels(snapped)
    return exact is None or exact.integers is None or (near is not None and near.count < exact.count)


def refuse_fewer_bits(weights: Sequence[QuantizedWeight]) -> None:
    """Baked weights are used as they are, so a rule with fewer bits than they have could not be honoured."""
    for weight in weights:
        stated, levels = weight.quantizer.integer_levels(), levels_of(gathered(weight.parameter), weight.layout)
        if stated is not None and levels is not None and levels.bits > bits_for(len(stated[0])):
            raise UsageError(
                f"The weights of {weight.name!r} have {levels.bits} bits already, and {weight.template} would round "
                "them a second time. Start from the float weights, or leave this layer out."
            )


def check_groups(weights: Sequence[QuantizedWeight], optimizers: Sequence[Optimizer], model: nn.Module) -> None:
    """Warn where an optimizer's binary group is not the selection."""
    selected = {weight.parameter for weight in weights}
    for optimizer in optimizers:
        if grouped := parameters_of(optimizer, "binary"):
            wrong = (selected & parameters_of(optimizer)) ^ grouped
            if differing := [name for name, layer in weighted_layers(model).items() if weight_of(layer) in wrong]:
                warn(
                    f"The optimizer's binary group and the selected layers differ in {', '.join(differing)}. "
                    "Choose the layers with `layers`, and call `binary_parameter_groups` with no other choice."
                )


@contextmanager
def watching_signs(model: nn.Module) -> Iterator[bool]:
    """Inside the block, a `BinaryActivation` that can only give +1 is an error. Yields whether there is any."""

    def check(name: str, module: nn.Module, args: Any) -> None:
        if module.training and args:
            refuse_constant_signs(f"The input of {name!r}", args[0])

    signs = {name: x for name, x in model.named_modules() if isinstance(x, BinaryActivation) and x.shift is None}
    with ExitStack() as hooks:
        for name, module in signs.items():
            hooks.enter_context(module.register_forward_pre_hook(partial(check, name)))
        yield bool(signs)


class FirstStep:
    """Judges each of `layers` by its optimizer's first step. The user has asked for the `named` ones in any case."""

    def __init__(self, layers: Sequence[PatchedLayer], named: Collection[nn.Module]) -> None:
        self.waiting, self.named = list(layers), named
        self._unprojected: dict[QuantizedWeight, Tensor] = {}

    def before_projection(self) -> None:
        for weight in (layer.weight for layer in self.waiting):
            if weight is not None and weight.quantizing and weight.projects and weight not in self._unprojected:
                self._unprojected[weight] = gathered(weight.parameter).clone()

    def undo_projection(self) -> None:
        """Give the weights that have not been trained the values that they came with."""
        while self._unprojected:
            weight, values = self._unprojected.popitem()
            write(weight.parameter, values)
            weight.is_projected = False

    def after_step(self, stepped: Collection[Tensor]) -> None:
        layers = [x for x in self.waiting if (parameter := weight_of(x.module)) in stepped and parameter.requires_grad]
        self.waiting = [layer for layer in self.waiting if layer not in layers]
        if not layers:
            return
        flags = on_any_rank([layer.is_used_in_step for layer in layers], weight_of(layers[0].module).device)
        used = {weight_of(layer.module) for layer in compress(layers, flags)}
        trained = [layer for layer in layers if weight_of(layer.module).grad is not None]
        blocked = [x for x in layers if x.is_used_in_step and x.weight is not None and _blocks_gradient(x.weight)]
        for layer in trained:
            self._unprojected.pop(layer.weight, None)  # type: ignore[arg-type]
        if blocked:
            warn(
                f"The quantizer {blocked[0].weight and blocked[0].weight.template} lets no gradient through to the "
                f"levels of {_names(blocked)}, which would never change: the slope of `sign` and `round` is 0. Return "
                "`straight_through(levels, weight)`, from lightning_utils.binary."
            )
        others = [layer for layer in layers if layer not in trained + blocked and layer.module not in self.named]
        if untrained := [layer for layer in others if layer.is_used_in_step]:
            self.undo_projection()
            hint = " An input's quantizer needs `straight_through`." if any(x.input for x in untrained) else ""
            raise UsageError(
                f"These selected layers are called but get no gradient, as a teacher's: {_names(untrained)}. Freeze "
                f"them or pass them in `exclude`. If they are to be quantized, choose all layers with `layers`.{hint}"
            )
        if bypassed := [x for x in trained if x.weight is not None and weight_of(x.module) not in used]:
            raise UsageError(
                f"The weights of {_names(bypassed)} get a gradient from outside any `forward`, where they are not "
                "quantized. Take them from `quantized_weights(model)` there, or pass them in `exclude`."
            )


def _names(layers: Sequence[PatchedLayer]) -> str:
    return ", ".join(layer.name for layer in layers)


def _blocks_gradient(weight: QuantizedWeight) -> bool:
    """Only a gradient of one size throughout a filter, as its scale alone would give, is worth a further call."""
    if not weight.quantizing or is_sharded(weight.parameter) or (filters := weight.filters())[0].numel() == 1:
        return False
    if (grad := weight.parameter.grad) is not None:
        low, high = weight.layout.by_filter(grad).flatten(1).abs().aminmax(dim=1)
        if (high > 1.01 * low).any():
            return False
    with torch.enable_grad(), same_random_numbers_afterwards(weight.device):
        quantized = weight.call(filters := filters.clone().requires_grad_(), training=False)
        if not quantized.requires_grad:
            return True
        rows, upstream = quantized.detach().flatten(1), torch.randn_like(quantized).flatten(1)
        along = (upstream * rows).sum(1, keepdim=True) / rows.square().sum(1, keepdim=True)
        upstream = (upstream - along.nan_to_num() * rows).view(quantized.shape)  # which no scale could follow
        (gradient,) = torch.autograd.grad(quantized, filters, upstream, allow_unused=True)
    return bool(rows.any()) and (gradient is None or bool(gradient.abs().max() <= 1e-5))
