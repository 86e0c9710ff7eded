"""The `forward` of an accelerated module."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.fx.proxy import TraceError

from lightning_utils.binary.inference.engine import NoCodeError, compiled
from lightning_utils.binary.inference.network import Network, leaves, mapped
from lightning_utils.binary.inference.ops import OtherInputError
from lightning_utils.binary.inference.passes import as_network, optimized
from lightning_utils.binary.inference.tracing import trace
from lightning_utils.binary.inference.watch import Watch, plain_state
from lightning_utils.binary.probe import copies
from lightning_utils.scheme.inputs import InputFirst
from lightning_utils.scheme.notes import copy_with_notes

_MOST_TRACES = 8  # of one module, for calls that take other branches
_tracing = threading.Lock()


class Traced(NamedTuple):
    """A module's network, for calls of one `form`.

    Args:
        layouts: For inputs with their channels first and last, whether each output of the module has them last.
    """

    network: Network
    report: dict[str, str]
    form: list[Any]
    layouts: list[list[bool]]

    @classmethod
    @torch.inference_mode(False)
    @torch.no_grad()
    def of(cls, module: nn.Module, example: Sequence[Any]) -> "Traced":
        """Raises what the module's code raises when it is traced, or a `TraceError` with a reason."""
        module, graph, expected = checked_graph(module, example)
        has_maps = any(isinstance(x, Tensor) and x.ndim > 2 for x in leaves(expected))
        layouts = [_layouts_of(module, example, x) for x in (torch.contiguous_format, torch.channels_last) if has_maps]
        return cls(*optimized(graph), _form_of(example), layouts)

    def run(self, tensors: Sequence[Tensor]) -> Any:
        output = self.network(*tensors)
        if not self.layouts:
            return output
        are_last = iter(self.layouts[any(map(_is_channels_last, tensors))])
        return mapped(lambda x: _in_layout(x, next(are_last, False)), output)


def checked_graph(
    module: nn.Module, example: Sequence[Any], *, is_fixed: bool = False
) -> tuple[nn.Module, fx.Graph, Any]:
    """A copy of the module, its graph, and the result that both give. If it `is_fixed`, no other size will come."""
    if not all(isinstance(x, Tensor | int | float | str | None) for x in example):
        raise TraceError("it takes other arguments than tensors, numbers and text")
    module = _own_copy(module)
    expected, before = module(*copies(example)), plain_state(module)  # the first call may fill a cache
    graph = trace(module, copies(example), is_fixed=is_fixed)
    if plain_state(module) != before:
        raise TraceError("it keeps a state, or stores a result as an attribute")
    try:
        result = as_network(graph)(*(x for x in example if isinstance(x, Tensor)))
        torch.testing.assert_close(result, expected, equal_nan=True)
    except (AssertionError, TypeError):
        raise TraceError("its graph gives another result, as if it kept a state or drew random numbers") from None
    return module, graph, expected


def _own_copy(module: nn.Module) -> nn.Module:
    """With each part's own code, and with weights that no later edit reaches."""
    module = copy_with_notes(module).requires_grad_(False)
    for part in module.modules():
        if isinstance(fused := vars(part).get("forward"), FusedForward):
            del part.forward
            vars(part).update({} if fused.earlier is None else {"forward": fused.earlier})
        forward = vars(part).get("forward")
        if (
            part._forward_hooks
            or part._forward_pre_hooks
            or (forward.earlier if isinstance(forward, InputFirst) else forward)
        ):
            raise TraceError("it has hooks")
        if part.training:
            raise TraceError("it is in training mode")
    return module


class FusedForward:
    """Runs a compiled network where that gives what the module's own code would, and otherwise that code.

    It traces the module at the first call that no network covers, and so again after a change to the module.
    """

    def __init__(self, module: nn.Module, earlier: Any = None) -> None:
        self.module, self.earlier = module, earlier
        self.traces: list[Traced] = []
        self.tries = 0
        self._watch: Watch | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedForward, (None,), {"module": self.module, "earlier": self.earlier}

    def adopt(self, traced: Traced) -> None:
        """Take a trace of the module as it is now."""
        self._watch = self._watch or Watch(self.module)
        self.traces = [*self.traces, traced._replace(network=compiled(traced.network))]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (watch := self._watch) is not None and watch.has_changed():
            self.traces, self.tries, self._watch = [], 0, Watch(self.module)  # what keeps changing is never traced
        elif not (kwargs or self.module.training or self._needs_torch(args)):
            with suppress(OtherInputError, NoCodeError):
                return self._run(args)
        if self.earlier is not None:
            return self.earlier(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def _needs_torch(self, args: Sequence[Any]) -> bool:
        if torch.is_autocast_enabled("cpu") or torch.jit.is_tracing() or any(map(_is_special, args)):
            return True
        if not torch.is_grad_enabled():
            return False
        weights = self._watch.tensors if self._watch else self.module.parameters()
        return any(x.requires_grad for x in (*args, *weights) if isinstance(x, Tensor))

    def _run(self, args: Sequence[Any]) -> Any:
        form, tensors, known = _form_of(args), [x for x in args if isinstance(x, Tensor)], self.traces
        for traced in known:
            if traced.form == form:
                with suppress(OtherInputError):
                    return traced.run(tensors)
        with _tracing:
            if self.tries >= _MOST_TRACES:
                raise OtherInputError("no network covers it")
            if self.traces is known:  # else another thread has just traced it
                self._watch, self.tries = self._watch or Watch(self.module), self.tries + 1
                try:
                    self.adopt(Traced.of(self.module, args))
                except Exception as error:  # the model's code can fail on a proxy in any way
                    raise OtherInputError("it cannot be traced") from error
            newest = self.traces[-1:]
        if not newest or newest[0].form != form:
            raise OtherInputError("no network covers it")
        return newest[0].run(tensors)


def _is_special(x: Any) -> bool:
    """Whether a tensor stands for more than its values, as under `vmap` or with a tangent."""
    if not isinstance(x, Tensor):
        return False
    return torch.func.debug_unwrap(x) is not x or torch.autograd.forward_ad.unpack_dual(x).tangent is not None


def _form_of(arguments: Sequence[Any]) -> list[Any]:
    """All about a call that its network takes for granted."""
    return [(x.ndim, x.dtype, x.device) if isinstance(x, Tensor) else x for x in arguments]


def _is_channels_last(x: Tensor) -> bool:
    """Whether a convolution would keep the channels of `x` last."""
    return x.ndim == 4 and x.stride(1) == 1 and x.stride(3) > 1


def _layouts_of(module: nn.Module, example: Sequence[Any], layout: torch.memory_format) -> list[bool]:
    inputs = [x.clone(memory_format=layout) if isinstance(x, Tensor) and x.ndim == 4 else x for x in copies(example)]
    try:
        return [isinstance(x, Tensor) and _is_channels_last(x) for x in leaves(module(*inputs))]
    except RuntimeError:  # the float model does not take that layout
        return []


def _in_layout(x: Any, channels_last: bool) -> Any:
    """`contiguous` alone would keep the strides of a map of one pixel, which later layers follow."""
    if not isinstance(x, Tensor):
        return x
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return (x.to(memory_format=layout) if 1 in x.shape[1:] else x).contiguous(memory_format=layout)
