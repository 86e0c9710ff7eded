"""The quantizers that stay on a layer's input after training, and their entries in a state dict."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_utils._common.errors import UsageError
from lightning_utils.scheme.levels import bits_for
from lightning_utils.scheme.rounding import rounded

NAME = "input_quantizer"  # of the layer's submodule
Entries = dict[str, Tensor]  # the state dict of one of them


class FixedInput(nn.Module):
    """The base of the three kinds. Each has buffers, so a plain model's strict load fails, and they tell the kind."""

    def scheme(self) -> dict[str, Any]:
        """What a file's description says of it."""
        raise NotImplementedError

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value:.4g}" for name, value in self.scheme().items() if value is not None)


class IntegerInput(FixedInput):
    """`step * round(clamp(x / step, low, high))`. The bounds are floats, which a moving average leaves intact."""

    step: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, step: Tensor, low: Tensor | int, high: Tensor | int) -> None:
        super().__init__()
        for name, value in (("step", step), ("low", low), ("high", high)):
            self.register_buffer(name, torch.as_tensor(value).detach().to(step).reshape(()).clone())

    def forward(self, x: Tensor) -> Tensor:
        return rounded(x, self.step, self.low.round(), self.high.round())

    def scheme(self) -> dict[str, Any]:
        low, high = round(float(self.low)), round(float(self.high))
        return {"bits": bits_for(high - low + 1), "step": float(self.step), "zero_point": -low}


class SignInput(FixedInput):
    """The sign of `x + shift`, with 0 as +1. There is one shift, or one for each channel along dimension 1."""

    shift: Tensor

    def __init__(self, shift: Tensor) -> None:
        super().__init__()
        self.register_buffer("shift", shift.detach().clone())

    def forward(self, x: Tensor) -> Tensor:
        x = x + (self.shift.view([-1] + [1] * (x.ndim - 2)) if self.shift.ndim else self.shift)
        signs, clamped = (x >= 0).to(x.dtype) * 2 - 1, x.clamp(-1, 1)
        return signs + (clamped - clamped.detach()) if x.requires_grad else signs

    def scheme(self) -> dict[str, Any]:
        return {"bits": 1}


class OwnInput(FixedInput):
    """A copy of a user's quantizer that states no levels, always in eval mode, with its parameters as buffers."""

    def __init__(self, rule: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.rule = copy.deepcopy(rule).eval()
        self.register_buffer("is_own", torch.ones((), dtype=dtype))
        for module in self.rule.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                delattr(module, name)
                module.register_buffer(name, parameter.detach())

    def train(self, mode: bool = True) -> "OwnInput":
        self.training = mode
        return self

    def forward(self, x: Tensor) -> Tensor:
        return self.rule(x)

    def scheme(self) -> dict[str, Any]:
        return {"bits": None}


def from_entries(entries: Entries, name: str, present: FixedInput | None = None) -> FixedInput:
    """The quantizer with this state, for the layer `name`. A user's own can only be a copy of the `present` one."""
    if entries.keys() == {"step", "low", "high"}:
        return IntegerInput(**entries)
    if entries.keys() == {"shift"}:
        return SignInput(**entries)
    if not isinstance(present, OwnInput) or present.state_dict().keys() != entries.keys():
        raise UsageError(
            f"The input of {name!r} was quantized by a class of the user's, which no file can hold. Open the "
            "checkpoint as `ckpt_path` with the run's Quantize, or give that class `integer_levels` and train again."
        )
    (fixed := copy.deepcopy(present)).load_state_dict(entries)
    return fixed


def entries_in(state: Mapping[str, Any]) -> dict[str, Entries]:
    """The entries of each quantized input in a state dict, by its layer's name."""
    found: dict[str, Entries] = {}
    for key, value in state.items():
        layer, is_found, entry = f".{key}".partition(f".{NAME}.")
        if is_found:
            found.setdefault(layer[1:], {})[entry] = value
    # A stranger's layer may have a submodule of the same name.
    return {name: x for name, x in found.items() if "is_own" in x or x.keys() in ({"shift"}, {"step", "low", "high"})}


def keyed(name: str, entries: Entries) -> Entries:
    """The entries of the layer `name`, under their keys in a state dict."""
    return {f"{name}.{NAME}.{entry}".lstrip("."): value for entry, value in entries.items()}


def without_inputs(state: Mapping[str, Any], names: Any = None) -> dict[str, Any]:
    """A copy of a state dict without the quantized inputs of these layers, or of any."""
    result = copy.copy(state) if isinstance(state, dict) else dict(state)  # with what torch notes on it
    for name, entries in entries_in(state).items():
        if names is None or name in names:
            for key in keyed(name, entries):
                del result[key]
    return result


def input_of(layer: nn.Module) -> FixedInput | None:
    """The quantizer on the layer's input."""
    return fixed if isinstance(fixed := layer._modules.get(NAME), FixedInput) else None


def first_input(args: tuple[Any, ...], kwargs: dict[str, Any], quantize: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of a layer's call, with `quantize` applied to the first."""
    if args:
        return (quantize(args[0]), *args[1:]), kwargs
    name = next((name for name in ("input", "x") if name in kwargs), next(iter(kwargs)))
    return args, {**kwargs, name: quantize(kwargs[name])}


class InputFirst:
    """A layer's `forward`. A model that has already run compiled notices it, unlike a hook."""

    def __init__(self, layer: nn.Module, earlier: Any) -> None:
        self.layer, self.earlier = layer, earlier

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = first_input(args, kwargs, getattr(self.layer, NAME))
        if self.earlier is not None:
            return self.earlier(*args, **kwargs)
        return type(self.layer).forward(self.layer, *args, **kwargs)


def set_input(layer: nn.Module, fixed: FixedInput | None, attributes: dict[str, Any] | None = None) -> None:
    """Give the layer this quantizer, or none. With `attributes`, those of a copy are changed instead."""
    attributes = vars(layer) if attributes is None else attributes
    forward, others = attributes.pop("forward", None), dict(attributes["_modules"])
    if isinstance(forward, InputFirst):
        forward, _ = forward.earlier, others.pop(NAME)
    if fixed is not None:
        weight = next(layer.parameters())
        others[NAME], forward = fixed.to(weight.device, weight.dtype).train(layer.training), InputFirst(layer, forward)
    attributes.update({"_modules": others} | ({} if forward is None else {"forward": forward}))


def fast_paths(model: nn.Module, layers: set[nn.Module]) -> list[tuple[nn.Module, str]]:
    """The attributes to clear, so that torch's transformers do not go round the `forward` of `layers` in eval mode."""
    switches = {nn.TransformerEncoderLayer: "activation_relu_or_gelu", nn.TransformerEncoder: "use_nested_tensor"}
    owners = [
        (module, name) for module in model.modules() for kind, name in switches.items() if isinstance(module, kind)
    ]
    return [(module, name) for module, name in owners if not layers.isdisjoint(module.modules())]


def set_inputs(model: nn.Module, inputs: Mapping[nn.Module, FixedInput | None]) -> None:
    """`set_input` for these layers of `model`."""
    for layer, fixed in inputs.items():
        set_input(layer, fixed)
    for module, switch in fast_paths(model, {layer for layer, fixed in inputs.items() if fixed is not None}):
        setattr(module, switch, False)
