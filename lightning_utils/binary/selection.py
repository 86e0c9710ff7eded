"""Which layers of a model get binary weights."""

import difflib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any, cast

import torch
from torch import nn
from torchmetrics import Metric

from lightning_utils.binary.rule import TRANSPOSED, Filters, Rule

LAYER_TYPES = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, *TRANSPOSED)
Patterns = str | Sequence[str]


class NothingSelected(ValueError):
    """The options leave no layer to be binary."""


def weight_of(layer: nn.Module) -> nn.Parameter:
    """A selected layer's weight."""
    return cast(nn.Parameter, layer.weight)


def weighted_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Every convolution and Linear layer, by name."""
    return {name: module for name, module in model.named_modules() if isinstance(module, LAYER_TYPES)}


def as_patterns(patterns: Patterns) -> list[str]:
    """One name, or several, as a list."""
    names = [patterns] if isinstance(patterns, str) else list(patterns)
    if not all(isinstance(name, str) for name in names):
        raise TypeError("Layers are chosen by their names in `model.named_modules()`, as strings.")
    return [str(name) for name in names]


def binary_layers(
    model: nn.Module,
    *,
    layers: Patterns | None = None,
    exclude: Patterns = (),
    binary_first: bool = False,
    binary_last: bool = False,
) -> dict[str, nn.Module]:
    """Return the layers that `BinarizeWeights` would choose with the same options, by name.

    Args:
        model: Any module.
        layers: Module names or globs; a container stands for the layers inside it. By default, every
            trainable convolution and Linear layer outside a metric, but for the first and the last.
        exclude: Names or globs to leave real.
        binary_first: Let the default selection include its first layer.
        binary_last: Let the default selection include its last layer.

    >>> list(binary_layers(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2))))
    ['1']
    """
    named = weighted_layers(model)
    # Attention reads the weight of its `out_proj` and never calls it, so that it would train as a real layer.
    bypassed = {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    in_metric = {inner for m in model.modules() if isinstance(m, Metric) for inner in m.modules()}
    usable = [layer for layer in named.values() if layer not in bypassed and layer not in in_metric]

    if layers is None:
        trainable = [layer for layer in usable if _is_trainable(layer)]
        chosen = set(trainable[0 if binary_first else 1 : None if binary_last else -1])
        why_none = (
            f"the model has {len(trainable)} trainable convolution or Linear layers, and the first and last "
            "stay real unless you pass `binary_first=True` or `binary_last=True`"
        )
    else:
        chosen = set()
        for pattern in as_patterns(layers):
            matched = _match(model, pattern, "layers").intersection(usable)
            if not matched:
                raise ValueError(
                    f"`layers` names {pattern!r}, which holds no layer that can be binary. Choose "
                    "convolutions or Linear layers, other than a metric's or MultiheadAttention's `out_proj`."
                )
            chosen |= matched
        why_none = "`layers` is empty"
    if chosen:
        why_none = "`exclude` removes them all, or they share their weights with layers that stay real"
    for pattern in as_patterns(exclude):
        chosen -= _match(model, pattern, "exclude")

    selection = {name: layer for name, layer in named.items() if layer in chosen}
    for name, layer in selection.items():
        check_weight(name, layer)
    selection = _settle_ties(model, selection, by_name=layers is not None)
    if not selection:
        raise NothingSelected(f"No layer is selected for binary weights: {why_none}.")
    return selection


def _is_trainable(layer: nn.Module) -> bool:
    return any(p.requires_grad for name, p in layer.named_parameters() if name != "bias")


def _match(model: nn.Module, pattern: str, option: str) -> set[nn.Module]:
    """The modules that `pattern` names, and all inside them."""
    modules = dict(model.named_modules(remove_duplicate=False))
    found = {
        inner
        for name, module in modules.items()
        if name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name.replace("_orig_mod.", ""), pattern)
        for inner in module.modules()
    }
    if not found:
        close = [name for name in modules if fnmatchcase(name, f"*.{pattern}")][:3]
        close = close or difflib.get_close_matches(pattern, modules)
        hint = f"Did you mean {' or '.join(map(repr, close))}?" if close else "See `model.named_modules()`."
        raise ValueError(f"`{option}` names {pattern!r}, which matches no module. {hint}")
    return found


def check_weight(name: str, layer: nn.Module) -> None:
    """Raise unless the layer's weight is a plain parameter."""
    weight = dict(layer.named_parameters(recurse=False)).get("weight")
    if weight is None:
        raise ValueError(
            f"Layer {name!r} cannot be binary: its `weight` is computed, not a parameter (pruning, "
            f"`weight_norm` or `spectral_norm`). Remove that, or pass `exclude=[{name!r}]`."
        )
    if nn.parameter.is_lazy(weight):
        raise ValueError(f"Layer {name!r} is lazy and has no weight yet. Run the model once first.")


def _settle_ties(model: nn.Module, selection: dict[str, nn.Module], by_name: bool) -> dict[str, nn.Module]:
    """A shared weight is stored once, so it is binary in the same way for all its users or for none."""
    users: dict[nn.Parameter, list[str]] = {}
    for name, module in model.named_modules():
        for parameter in module.parameters(recurse=False):
            users.setdefault(parameter, []).append(name)
    settled = dict(selection)
    for name, layer in selection.items():
        for other in users[weight_of(layer)]:
            if other not in selection and not by_name:
                settled.pop(name, None)
            elif other not in selection:
                raise ValueError(
                    f"Layer {name!r} shares its weight with {other!r}, which stays real. Choose both or neither."
                )
            elif Filters.of(selection[other]) != Filters.of(layer):
                raise ValueError(
                    f"Layers {name!r} and {other!r} share a weight but cut it into different filters, "
                    "so it has no single binary form. Exclude both."
                )
    return settled


@contextmanager
def binarized(
    model: nn.Module,
    *,
    layers: Patterns | None = None,
    exclude: Patterns = (),
    binary_first: bool = False,
    binary_last: bool = False,
    scale: bool = True,
) -> Iterator[nn.Module]:
    """Give `model` binary weights inside the block, and its real ones back afterwards, whatever happens.

    The selection is that of `binary_layers`. Nothing is centred or clamped.
    """
    selection = binary_layers(model, layers=layers, exclude=exclude, binary_first=binary_first, binary_last=binary_last)
    rules = {weight_of(layer): Rule(Filters.of(layer), scale) for layer in selection.values()}
    real = {weight: weight.detach().clone() for weight in rules}
    try:
        with torch.no_grad():
            for weight, rule in rules.items():
                weight.copy_(rule.binarize(weight))
        yield model
    finally:
        with torch.no_grad():
            for weight, value in real.items():
                weight.copy_(value)


def binary_parameter_groups(
    model: nn.Module,
    *,
    layers: Patterns | None = None,
    exclude: Patterns = (),
    binary_first: bool = False,
    binary_last: bool = False,
) -> list[dict[str, Any]]:
    """Return two optimizer groups: the real parameters, and the binary weights with no weight decay.

    Decay pulls real weights towards zero, where noise flips their signs. The selection is that of
    `binary_layers`.
    """
    selection = binary_layers(model, layers=layers, exclude=exclude, binary_first=binary_first, binary_last=binary_last)
    binary = {weight_of(layer) for layer in selection.values()}
    return [
        {"params": [p for p in model.parameters() if p not in binary]},
        {"params": [p for p in model.parameters() if p in binary], "weight_decay": 0.0},
    ]
