"""Make a model compute with quantized weights and inputs for a while, and give them to its copies and state dicts."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from lightning_utils._common.errors import UsageError
from lightning_utils.binary.training.distributed import is_sharded, placed_like
from lightning_utils.binary.training.input import QuantizedInput
from lightning_utils.binary.training.overrides import Method, State, override
from lightning_utils.binary.training.part import Moment
from lightning_utils.binary.training.record import Record
from lightning_utils.binary.training.weight import QuantizedWeight
from lightning_utils.scheme import inputs
from lightning_utils.scheme.layout import weight_name, weight_of

_PASSES = ModuleTracker()


class PatchedLayer:
    """A selected layer: its weight and its input, either of which may be left real, and whether it has been used."""

    def __init__(
        self, name: str, module: nn.Module, moment: Moment, weight: QuantizedWeight | None, input: QuantizedInput | None
    ) -> None:
        self.name, self.module, self.moment, self.weight, self.input = name, module, moment, weight, input
        self.key = weight_name(module)
        self.is_used_in_step = self.is_used_elsewhere = False
        self.weight_in_call: Tensor | None = None  # for the length of the layer's own `forward`

    def note_use(self) -> None:
        if self.moment.in_step:
            self.is_used_in_step = True
        else:
            self.is_used_elsewhere = True

    def present_weight(self) -> Tensor:
        """The weight to compute with now."""
        self.note_use()
        return weight_of(self.module) if self.weight is None else self.weight.present()

    @contextmanager
    def attached(self, record: Callable[[], Record | None], for_copies: dict[Any, nn.Parameter]) -> Iterator[None]:
        """`record` gives the training's newest. All layers share `for_copies`, so that their copies stay tied."""
        module, kind = self.module, cast(type, type(self.module))
        methods: dict[str, Any] = {"state_dict": self._state_dict, "_load_from_state_dict": partial(self._load, record)}
        with ExitStack() as stack:
            stack.enter_context(override(module, "forward", _Forward(self), partial(self._bake_copy, for_copies)))
            stack.enter_context(override(module, "_patched", self))
            for name, method in methods.items():
                stack.enter_context(override(module, name, partial(method, Method(module, name))))
            module.__class__ = patched = _reading_quantized(kind, self.key)
            try:
                yield
            finally:
                module.__class__ = kind if type(module) is patched else type(module)

    def _bake_copy(self, parameters: dict[Any, nn.Parameter], state: State) -> None:
        """A copy is not patched, so it needs the baked weight and the fixed input to compute the same."""
        self.note_use()
        if (weight := self.weight) is not None and weight.quantizing:
            parameter = parameters.setdefault(weight, nn.Parameter())
            parameter.data = weight.baked_values()
            parameter.requires_grad_(weight.parameter.requires_grad)
            state["_parameters"] = {**state["_parameters"], self.key: parameter}
        if self.input is not None:
            inputs.set_input(self.module, copy.deepcopy(self.input.validated()), state)

    def _state_dict(
        self, state_dict: Method, destination: Any = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        state = state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        if keep_vars:  # which asks for the model's own tensors
            return state
        if (weight := self.weight) is not None and weight.quantizing and (key := prefix + self.key) in state:
            refuse_lost_writes(weight)
            state[key] = baked = placed_like(weight.baked_values(), state[key])
            weight.handed_out = baked, baked._version
        if self.input is not None and (fixed := self.input.validated()) is not None:
            self._take_input(state, prefix)
            state.update(fixed.state_dict(prefix=f"{prefix}{inputs.NAME}."))
        return state

    def _load(
        self, record: Callable[[], Record | None], load: Method, state: dict[str, Any], prefix: str, *args: Any
    ) -> None:
        if self.input is not None:
            if entries := self._take_input(state, prefix):
                fixed = inputs.from_entries(entries, self.name, self.input.validated())
                self.input.fixed = fixed.to(self.input.device, self.input.dtype)
            if (own := inputs.input_of(self.module)) is not None:  # which loads next, and is bypassed for now
                state.update(own.state_dict(prefix=f"{prefix}{inputs.NAME}."))
        if self.weight is None:
            load(state, prefix, *args)
        else:
            self.weight.load(partial(load, state, prefix, *args), record())

    def _take_input(self, state: dict[str, Any], prefix: str) -> inputs.Entries:
        start = f"{prefix}{inputs.NAME}."
        return {key.removeprefix(start): state.pop(key) for key in list(state) if key.startswith(start)}


def refuse_lost_writes(weight: QuantizedWeight) -> None:
    """A state dict has a baked copy, where it usually has the parameter's own memory."""
    handed_out, weight.handed_out = weight.handed_out, None
    if handed_out is not None and handed_out[0]._version != handed_out[1]:
        raise UsageError(
            f"The weight of {weight.name!r} was changed in a `state_dict()`, which holds a baked copy during low-bit "
            "training, so the model did not get that change. Write to `parameters()`, or call `load_state_dict`."
        )


def _is_recomputing() -> bool:
    """Whether activation checkpointing runs a part of a forward pass again."""
    return not torch.compiler.is_compiling() and torch.is_grad_enabled() and _PASSES.is_bw


@cache
def _reading_quantized(kind: type, name: str) -> type:
    """The class, but with a weight that is the quantized one for whoever reads it in a forward pass."""

    def read(module: Any) -> Tensor:
        layer = module._patched
        if layer.weight_in_call is not None:
            return layer.weight_in_call
        if name in module.__dict__:  # as pruning has left it
            return module.__dict__[name]
        if is_sharded(parameter := module._parameters[name]):  # so it is FSDP2 that reads it, before it gathers it
            return parameter
        is_quantized = layer.moment.in_forward or (layer.weight is not None and layer.weight.stand_in is not None)
        return layer.present_weight() if is_quantized or _is_recomputing() else parameter

    def write(module: nn.Module, value: Tensor) -> None:
        module.__dict__[name] = value

    def as_plain(module: nn.Module, protocol: int) -> tuple:
        return object.__new__, (kind,), module.__getstate__()

    members = {name: property(read, write), "__reduce_ex__": as_plain, "__module__": kind.__module__}
    return type(kind.__name__, (kind,), members)


class _Forward:
    """A selected layer's `forward`. It quantizes the weight once, however often the layer reads it."""

    def __init__(self, layer: PatchedLayer) -> None:
        self.layer, self.forward = layer, _OwnersForward(layer.module, layer.moment)
        self.__wrapped__ = layer.module.forward  # whose signature `inspect` then gives
        if layer.input is not None and isinstance(earlier := self.forward.forward.on_instance, inputs.InputFirst):
            self.forward.forward.on_instance = earlier.earlier

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer, outer = self.layer, self.layer.weight_in_call
        if layer.input is not None:
            args, kwargs = inputs.first_input(args, kwargs, layer.input)
        try:
            layer.weight_in_call = layer.present_weight()
            return self.forward(*args, **kwargs)
        finally:
            layer.weight_in_call = outer


class _OwnersForward:
    """The `forward` of a module that holds selected layers, and may read their weights as attention does."""

    def __init__(self, module: nn.Module, moment: Moment) -> None:
        self.moment, self.forward, self.__wrapped__ = moment, Method(module, "forward"), module.forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        was_in_forward, self.moment.in_forward = self.moment.in_forward, True
        try:
            return self.forward(*args, **kwargs)
        finally:
            self.moment.in_forward = was_in_forward


@contextmanager
def patched(
    model: nn.Module, layers: Sequence[PatchedLayer], moment: Moment, record: Callable[[], Record | None]
) -> Iterator[None]:
    """Patch the layers and the modules that hold them inside the block."""
    selected, for_copies = {layer.module for layer in layers}, dict[Any, nn.Parameter]()
    with ExitStack() as stack:
        for module in model.modules():
            only_calls = type(module) in (nn.Sequential, nn.ModuleList, nn.ModuleDict)
            if not (only_calls or module in selected or selected.isdisjoint(module.modules())):
                stack.enter_context(override(module, "forward", _OwnersForward(module, moment)))
        for layer in layers:
            stack.enter_context(layer.attached(record, for_copies))
        for module, switch in inputs.fast_paths(model, {layer.module for layer in layers if layer.input is not None}):
            stack.enter_context(override(module, switch, False, partial(_clear, switch)))
        yield


def _clear(switch: str, state: State) -> None:
    state[switch] = False
