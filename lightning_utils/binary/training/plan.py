"""What a low-bit run is asked to do."""

import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

from torch import Tensor, nn

from lightning_utils._common.arguments import real_number
from lightning_utils._common.errors import UsageError, WrongTypeError, warn
from lightning_utils.binary.progress import UNKNOWN_LENGTH, FollowsProgress
from lightning_utils.binary.quantizers import IntegerActivation, IntegerQuantizer, Quantizer, XNORQuantizer
from lightning_utils.binary.quantizers.base import as_quantizer
from lightning_utils.binary.selection import Selection, match, usable_layers
from lightning_utils.binary.training.record import Record
from lightning_utils.scheme.layout import weighted_layers


class Module(Protocol):
    """Any module. The command line takes no mapping for the arguments of a protocol, as it would for a class's."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


# As users give them. The command line tries each in this order, and would save anything as a `Callable`.
WeightRule = int | Quantizer | Literal[None] | Callable
InputRule = int | FollowsProgress | Literal[None] | Callable
Weights = int | Quantizer | Module | dict[str, WeightRule] | Callable | None
Activations = int | FollowsProgress | Module | dict[str, InputRule] | Callable | None

Rules = dict[str, Quantizer | None]  # by pattern; the first that matches a layer holds
Chosen = dict[str, tuple[Quantizer | None, Quantizer | None]]  # by layer: the rule of its weights, and of its input


@dataclass(frozen=True)
class Plan:
    """Which layers to quantize, by which rules, and from when.

    `callback` names the options in messages and files. With `is_default`, the user has chosen no rule for signs.
    """

    selection: Selection
    weights: Rules
    activations: Rules
    start: float
    callback: str = "Quantize"
    is_default: bool = False

    def __post_init__(self) -> None:
        if real_number("start", self.start) >= 1:
            raise UsageError(f"`start` is the share of the run in float, and must be below 1, got {self.start}.")

    @classmethod
    def of(cls, selection: Selection, weights: Weights, activations: Activations, start: float = 0.0) -> "Plan":
        """From the options of `Quantize`."""
        rules = _rules("weights", weights, IntegerQuantizer), _rules("activations", activations, IntegerActivation)
        if not any(rule is not None for each in rules for rule in each.values()):
            raise UsageError("Nothing is to be quantized. Pass `weights` or `activations`, as in `weights=4`.")
        return cls(replace(selection, takes_attention=True), *rules, start)

    @classmethod
    def binary(cls, selection: Selection, quantizer: Callable | None, start: float = 0.0) -> "Plan":
        """From the options of `BinarizeWeights`."""
        rule = XNORQuantizer() if quantizer is None else as_quantizer(quantizer)
        return cls(selection, {"*": rule}, {}, start, "BinarizeWeights", is_default=quantizer is None)

    def options(self) -> dict[str, Any]:
        """The plan in plain types."""
        rules: dict[str, Any] = {"weights": _shown(self.weights), "activations": _shown(self.activations)}
        rules = rules if self.callback == "Quantize" else {"quantizer": rules["weights"]}
        return {**self.selection.options(), **rules, "start": float(self.start)}

    def when_flipped(self, rule: Quantizer) -> Quantizer:
        """Weights that the optimizer flips are their own signs, and need no scale."""
        if isinstance(rule, IntegerQuantizer) and rule.bits > 1:
            raise UsageError(f"Bop flips signs, so it cannot train {rule}. Use another optimizer, or one bit.")
        if self.start:
            raise UsageError("Bop keeps no latent weights, so `start` must be 0.")
        is_plain = self.is_default or isinstance(rule, IntegerQuantizer)
        return XNORQuantizer(scale=False, mean_center=False, clamp=False) if is_plain else rule

    def has_started(self, progress: float | None, had_started: bool) -> bool:
        """Whether the next step is a quantized one. A run that has started stays so, also if it is then extended."""
        if not self.start:
            return True
        if progress is None:
            raise UsageError(f"`start` is a share of the run, but {UNKNOWN_LENGTH}")
        return progress >= self.start or (had_started and progress > 0)

    def choose(self, model: nn.Module, optimized: Sequence[Collection[Tensor]], record: Record | None) -> Chosen:
        """The selected layers with their rules. Evaluation, which has no optimizers, and a resumed run keep theirs."""
        layers = weighted_layers(model)
        is_same = record is not None and self._selects_as(record)
        earlier = {layer for name, layer in layers.items() if record is not None and name in record.selected}
        if record is not None and earlier and (not optimized or (record.is_resumed and is_same)):
            selected = {name: layer for name, layer in layers.items() if layer in earlier}
        else:  # a layer that has trained as a low-bit one stays so, also if it is frozen now
            selected = self.selection.choose(model, optimized, self.named(model) | (earlier if is_same else set()))
        weights, inputs = (_by_layer(model, selected, name, getattr(self, name)) for name in ("weights", "activations"))
        return {name: rules for name in selected if any(rules := (weights.get(name), inputs.get(name)))}

    def named(self, model: nn.Module) -> set[nn.Module]:
        """The layers that a mapping gives a rule by their exact names."""
        names = {name for rules in (self.weights, self.activations) for name, rule in rules.items() if rule is not None}
        modules = model.named_modules(remove_duplicate=False)
        named = {module for name, module in modules if {name, name.replace("_orig_mod.", "")} & names}
        return named.intersection(usable_layers(model, takes_attention=True))

    def _selects_as(self, record: Record) -> bool:
        ours = {name: value for name, value in self.options().items() if name not in ("quantizer", "start")}
        return all(record.options.get(name) == value for name, value in ours.items())

    def warn_of_changes(self, record: Record, consequence: str) -> None:
        if changed := {name: value for name, value in record.options.items() if self.options().get(name) != value}:
            warn(f"The checkpoint was trained with other {self.callback} options: {changed}. {consequence}")


def _rules(option: str, given: Any, integer: Callable[[int], Quantizer]) -> Rules:
    def rule(value: Any) -> Quantizer | None:
        if isinstance(value, numbers.Integral):
            return integer(value)  # type: ignore[arg-type]
        wrong = IntegerActivation if option == "weights" else IntegerQuantizer
        if isinstance(value, wrong):
            raise WrongTypeError(f"`{option}` takes {integer.__name__}, and not {wrong.__name__}.")
        return None if value is None else as_quantizer(value, option)

    if not isinstance(given, Mapping):
        return {} if given is None else {"*": rule(given)}
    return {str(pattern): rule(value) for pattern, value in given.items()}


def _shown(rules: Rules) -> str | None:
    return repr(rules["*"]) if rules.keys() == {"*"} else repr(rules) if rules else None


def _by_layer(model: nn.Module, selected: Mapping[str, nn.Module], option: str, rules: Rules) -> Rules:
    found: Rules = {}
    for pattern, rule in rules.items():
        matched = match(model, pattern, option)
        if rule is not None and matched.isdisjoint(selected.values()):
            raise UsageError(
                f"`{option}` names {pattern!r}, which holds no selected layer. Name a first or a last layer exactly, "
                "or change `layers` or `exclude`."
            )
        found = {name: rule for name, layer in selected.items() if layer in matched} | found
    return found
