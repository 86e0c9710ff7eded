"""Which layers of a model get low-bit weights."""

import difflib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import Tensor, nn
from torchmetrics import Metric

from lightning_utils._common.errors import UsageError, WrongTypeError
from lightning_utils.binary.networks import Layers, is_among, networks
from lightning_utils.scheme.layout import Layout, weight_of, weighted_layers

Patterns = str | Sequence[str]
T = TypeVar("T")


class NothingSelected(UsageError):
    """The options leave no layer to be binary."""


@dataclass(frozen=True)
class Selection:
    """The options that choose layers, as `binary_layers` describes them."""

    layers: list[str] | None
    exclude: list[str]
    binary_first: bool
    binary_last: bool

    @classmethod
    def of(
        cls,
        layers: Patterns | None = None,
        exclude: Patterns = (),
        binary_first: bool = False,
        binary_last: bool = False,
    ) -> "Selection":
        """From the forms in which users give them."""
        patterns = None if layers is None else _as_patterns(layers)
        return cls(patterns, _as_patterns(exclude), bool(binary_first), bool(binary_last))

    def inner(self, network: list[T]) -> list[T]:
        """A network's layers without its first and last, unless those are asked for."""
        return network[0 if self.binary_first else 1 : None if self.binary_last else -1]

    def excluded(self, model: nn.Module) -> set[nn.Module]:
        """The modules that `exclude` names."""
        return {module for pattern in self.exclude for module in _match(model, pattern, "exclude")}

    def choose(self, model: nn.Module, optimized: Sequence[Collection[Tensor]] = ()) -> dict[str, nn.Module]:
        """The chosen layers by name. `optimized` holds the parameters of each optimizer, where they are known."""
        if self.layers is None:
            trained = trained_networks(model, optimized).values()
            chosen = {layer for network in trained for layer in self.inner(network)}
            why_none = (
                f"{sum(map(len, trained))} convolution or Linear layers are trained, and a network's first and last "
                "stay real unless you pass `binary_first=True` or `binary_last=True`"
            )
        else:
            chosen = {layer for pattern in self.layers for layer in _named_layers(model, pattern)}
            why_none = "`layers` is empty"
        if chosen:
            why_none = "`exclude` removes them all, or they share their weights with layers that stay real"
        chosen -= self.excluded(model)

        selection = {name: layer for name, layer in weighted_layers(model).items() if layer in chosen}
        for name, layer in selection.items():
            check_weight(name, layer)
        selection = _settle_ties(model, selection, by_name=self.layers is not None)
        if not selection:
            raise NothingSelected(f"No layer is selected for binary weights: {why_none}.")
        return selection


def usable_layers(model: nn.Module) -> Layers:
    """The layers that could have low-bit weights."""
    # Attention reads the weight of its `out_proj` and never calls it, so that it would train as a real layer.
    bypassed = {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    in_metric = {inner for m in model.modules() if isinstance(m, Metric) for inner in m.modules()}
    return [layer for layer in weighted_layers(model).values() if layer not in bypassed and layer not in in_metric]


def trained_networks(model: nn.Module, optimized: Sequence[Collection[Tensor]]) -> dict[str, Layers]:
    """The layers that are trainable and in an optimizer, network by network."""
    unfrozen = {parameter for parameter in model.parameters() if parameter.requires_grad}
    trainable = [layer for layer in usable_layers(model) if is_among(layer, unfrozen)]
    # An optimizer that holds none of them steps copies of its own, and tells nothing.
    trained = [layer for layer in trainable if any(is_among(layer, held) for held in optimized)] or trainable
    return networks(model, trained, optimized)


def _as_patterns(patterns: Patterns) -> list[str]:
    names = [patterns] if isinstance(patterns, str) else list(patterns)
    if not all(isinstance(name, str) for name in names):
        raise WrongTypeError("Layers are chosen by their names in `model.named_modules()`, as strings.")
    return [str(name) for name in names]


def _named_layers(model: nn.Module, pattern: str) -> set[nn.Module]:
    matched = _match(model, pattern, "layers").intersection(usable_layers(model))
    if not matched:
        raise UsageError(
            f"`layers` names {pattern!r}, which holds no layer that can be binary. Choose "
            "convolutions or Linear layers, other than a metric's or MultiheadAttention's `out_proj`."
        )
    return matched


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
        raise UsageError(f"`{option}` names {pattern!r}, which matches no module. {hint}")
    return found


def check_weight(name: str, layer: nn.Module) -> None:
    """Raise unless the layer's weight is a plain parameter."""
    weight = dict(layer.named_parameters(recurse=False)).get("weight")
    if weight is None:
        raise UsageError(
            f"Layer {name!r} cannot be binary: its `weight` is computed, not a parameter (pruning, "
            f"`weight_norm` or `spectral_norm`). Remove that, or pass `exclude=[{name!r}]`."
        )
    if nn.parameter.is_lazy(weight):
        raise UsageError(f"Layer {name!r} is lazy and has no weight yet. Run the model once first.")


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
                raise UsageError(
                    f"Layer {name!r} shares its weight with {other!r}, which stays real. Choose both or neither."
                )
            elif Layout.of(selection[other]) != Layout.of(layer):
                raise UsageError(
                    f"Layers {name!r} and {other!r} share a weight but cut it into different filters, "
                    "so it has no single binary form. Exclude both."
                )
    return settled
