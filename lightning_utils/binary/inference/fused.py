"""The `forward` of a module whose graph has been fused."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, fx, nn

from lightning_utils.binary.inference.layers import is_channels_last
from lightning_utils.binary.inference.ops import OtherInputError
from lightning_utils.binary.inference.program import Program
from lightning_utils.binary.inference.tracing import leaves, mapped


class FusedForward:
    """Runs the fused program where that gives what the module's own `forward` would, and otherwise that `forward`."""

    def __init__(self, module: nn.Module, graph: fx.Graph, example: Sequence[Any]) -> None:
        self.module, self.program, self.form = module, Program(graph), _form_of(example)
        self.layouts: list[list[bool]] = []
        if any(len(node.meta.get("shape", ())) > 2 for node in graph.output_node().all_input_nodes):
            self.layouts = [_layouts_of(module, example, x) for x in (torch.contiguous_format, torch.channels_last)]
        self.is_outdated = False
        self._watch: _Watch | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "is_outdated": self._has_changed(), "_watch": None}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (kwargs or self._has_changed()) and _form_of(args) == self.form:
            with suppress(OtherInputError):
                return self._run([x for x in args if isinstance(x, Tensor)])
        return type(self.module).forward(self.module, *args, **kwargs)

    def _run(self, tensors: list[Tensor]) -> Any:
        if torch.is_autocast_enabled("cpu") or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
            raise OtherInputError("it asks for a gradient, or for half precision")
        output = self.program(*tensors)
        if not self.layouts:
            return output
        are_last = iter(self.layouts[any(map(is_channels_last, tensors))])
        return mapped(lambda x: _in_layout(x, next(are_last, False)), output)

    def _has_changed(self) -> bool:
        if self._watch is None:
            self._watch = _Watch(self.module)
        return self.is_outdated or self.module.training or self._watch.has_changed()


class _Watch:
    """Notices a hook, a new part or an edited tensor in a module, which a graph from before would miss."""

    def __init__(self, module: nn.Module) -> None:
        inner = list(module.modules())
        self.hooks = [table for each in inner[1:] for table in (each._forward_hooks, each._forward_pre_hooks)]
        self.parts = [x.values() for each in inner for x in (each._modules, each._parameters, each._buffers) if x]  # type: ignore[attr-defined]
        self.tensors = [tensor for tensor in chain(module.parameters(), module.buffers()) if not tensor.is_inference()]
        self.state = self._state()

    def _state(self) -> list[int]:
        return [*map(id, chain.from_iterable(self.parts)), *[tensor._version for tensor in self.tensors]]

    def has_changed(self) -> bool:
        return any(self.hooks) or self._state() != self.state


def _form_of(arguments: Sequence[Any]) -> list[Any]:
    """All about a call that its graph takes for granted."""
    return [(x.ndim, x.dtype, x.device) if isinstance(x, Tensor) else x for x in arguments]


def _layouts_of(module: nn.Module, example: Sequence[Any], layout: torch.memory_format) -> list[bool]:
    """For inputs in `layout`, whether each output of the float model has its channels last."""
    inputs = [x.clone(memory_format=layout) if isinstance(x, Tensor) and x.ndim == 4 else x for x in example]
    try:
        return [isinstance(x, Tensor) and is_channels_last(x) for x in leaves(module(*inputs))]
    except RuntimeError:  # the float model does not take that layout
        return []


def _in_layout(x: Any, channels_last: bool) -> Any:
    if not isinstance(x, Tensor):
        return x
    return x.contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
