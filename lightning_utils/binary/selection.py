"""Which layers of a model get low-bit weights."""

import difflib
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn
from torchmetrics import Metric

from lightning_utils._common.errors import UsageError, WrongTypeError
from lightning_utils.binary.networks import Layers, is_among, networks
from lightning_utils.scheme.layout import Layout, is_weighted, weight_name, weight_of, weighted_layers

Patterns = str | Sequence[str]


@dataclass(frozen=True)
class Selection:
    """The options that choose layers, as `binary_layers` describes them, and whether attention needs no naming."""

    layers: list[str] | None
    exclude: list[str]
    binary_first: bool
    binary_last: bool
    takes_attention: bool = False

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

    def options(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "takes_attention"}

    def trained_networks(self, model: nn.Module, optimized: Sequence[Collection[Tensor]]) -> dict[str, Layers]:
        """The layers that are trainable and in an optimizer, network by network."""
        unfrozen = {parameter for parameter in model.parameters() if parameter.requires_grad}
        trainable = [layer for layer in usable_layers(model, self.takes_attention) if is_among(layer, unfrozen)]
        # An optimizer that holds none of them steps copies of its own, and tells nothing.
        trained = [layer for layer in trainable if any(is_among(layer, held) for held in optimized)] or trainable
        return networks(model, trained, optimized)

    def by_default(self, model: nn.Module, optimized: Sequence[Collection[Tensor]]) -> set[nn.Module]:
        """Each trained network's layers without its first and last, unless those are asked for."""
        inner = slice(0 if self.binary_first else 1, None if self.binary_last else -1)
        return {layer for network in self.trained_networks(model, optimized).values() for layer in network[inner]}

    def excluded(self, model: nn.Module) -> set[nn.Module]:
        """The modules that `exclude` names."""
        return {module for pattern in self.exclude for module in match(model, pattern, "exclude")}

    def choose(
        self, model: nn.Module, optimized: Sequence[Collection[Tensor]] = (), also: Collection[nn.Module] = ()
    ) -> dict[str, nn.Module]:
        """The chosen layers by name, with those in `also`. `optimized` holds each optimizer's parameters, if known."""
        if self.layers is None:
            chosen = self.by_default(model, optimized)
            why_none = (
                f"{sum(map(len, self.trained_networks(model, optimized).values()))} convolution or Linear layers are "
                "trained, and a network's first and last stay real unless you pass `binary_first=True` or "
                "`binary_last=True`"
            )
        else:
            chosen = {layer for pattern in self.layers for layer in self._named_layers(model, pattern)}
            why_none = "`layers` is empty"
        if chosen := chosen.union(also):
            why_none = "`exclude` removes them all, or they share their weights with layers that stay real"
        chosen -= self.excluded(model)

        selection = {name: layer for name, layer in weighted_layers(model).items() if layer in chosen}
        for name, layer in selection.items():
            check_weight(name, layer)
        selection = _settle_ties(model, selection, named=also if self.layers is None else chosen)
        if not selection:
            raise UsageError(f"No layer is selected for low-bit weights: {why_none}.")
        return selection

    def _named_layers(self, model: nn.Module, pattern: str) -> set[nn.Module]:
        matched = match(model, pattern, "layers")
        by_its_name = set() if pattern.endswith("*") else _named(model, pattern)
        attention = {inner for module in by_its_name & _attention(model) for inner in module.modules()}
        usable = matched.intersection(usable_layers(model, self.takes_attention))
        if layers := usable.union(filter(is_weighted, attention)):
            return layers
        raise UsageError(
            f"`layers` names {pattern!r}, which holds no layer that can be binary or low-bit. Choose convolutions or "
            "Linear layers outside a metric, or name a MultiheadAttention itself."
        )


def _attention(model: nn.Module) -> set[nn.Module]:
    return {x for module in model.modules() if isinstance(module, nn.MultiheadAttention) for x in module.modules()}


def usable_layers(model: nn.Module, takes_attention: bool) -> Layers:
    """The layers that could have low-bit weights."""
    left_out = {inner for module in model.modules() if isinstance(module, Metric) for inner in module.modules()}
    left_out |= set() if takes_attention else _attention(model)
    return [layer for layer in weighted_layers(model).values() if layer not in left_out]


def _as_patterns(patterns: Patterns) -> list[str]:
    names = [patterns] if isinstance(patterns, str) else list(patterns)
    if not all(isinstance(name, str) for name in names):
        raise WrongTypeError("Layers are chosen by their names in `model.named_modules()`, as strings.")
    return [str(name) for name in names]


def _named(model: nn.Module, pattern: str) -> set[nn.Module]:
    return {
        module
        for name, module in model.named_modules(remove_duplicate=False)
        if name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name.replace("_orig_mod.", ""), pattern)
    }


def match(model: nn.Module, pattern: str, option: str) -> set[nn.Module]:
    """The modules that `pattern` names, and all inside them."""
    if not (found := {inner for module in _named(model, pattern) for inner in module.modules()}):
        modules = dict(model.named_modules(remove_duplicate=False))
        close = [name for name in modules if fnmatchcase(name, f"*.{pattern}")][:3]
        close = close or difflib.get_close_matches(pattern, modules)
        hint = f"Did you mean {' or '.join(map(repr, close))}?" if close else "See `model.named_modules()`."
        raise UsageError(f"`{option}` names {pattern!r}, which matches no module. {hint}")
    return found


def check_weight(name: str, layer: nn.Module) -> None:
    """Raise unless the layer's weight is a plain parameter."""
    weight = layer._parameters.get(weight_name(layer))
    if not isinstance(weight, nn.Parameter):
        raise UsageError(
            f"Layer {name!r} cannot be quantized: its `weight` is computed, not a parameter (pruning, "
            f"`weight_norm` or `spectral_norm`). Remove that, or pass `exclude=[{name!r}]`."
        )
    if nn.parameter.is_lazy(weight):
        raise UsageError(f"Layer {name!r} is lazy and has no weight yet. Run the model once first.")


def _settle_ties(
    model: nn.Module, selection: dict[str, nn.Module], named: Collection[nn.Module]
) -> dict[str, nn.Module]:
    """A shared weight is stored once, so it is quantized in the same way for all its users or for none."""
    users: dict[nn.Parameter, list[str]] = {}
    for name, module in model.named_modules():
        for parameter in module.parameters(recurse=False):
            users.setdefault(parameter, []).append(name)
    settled = dict(selection)
    for name, layer in selection.items():
        for other in users[weight_of(layer)]:
            if other not in selection and layer not in named:
                settled.pop(name, None)
            elif other not in selection:
                raise UsageError(
                    f"Layer {name!r} shares its weight with {other!r}, which stays real. Choose both or neither."
                )
            elif Layout.of(selection[other]) != Layout.of(layer):
                raise UsageError(
                    f"Layers {name!r} and {other!r} share a weight but cut it into different filters, "
                    "so it has no single quantized form. Exclude both."
                )
    return settled
