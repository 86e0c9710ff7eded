"""Record what a module does to an example, down to torch's functions, as a `torch.fx` graph.

Each proxy carries its value on the example. So weights, also those that a `forward` computes, become constants; a
decision by a shape becomes a check; and an operation in place becomes one on a copy, which leaves the passes free to
move nodes.

A tensor's node has its `shape` and `dtype` in `meta`, and one that follows from shapes alone has its `size`. That of a
layer or a padding also has the name of its `module`, and whether its input `has_zeros` and `takes_signs`.
"""

import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial, partialmethod
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.proxy import GraphAppendingTracer, TraceError

from lightning_utils.binary.inference.network import leaves, mapped
from lightning_utils.binary.inference.ops import OtherInputError
from lightning_utils.binary.probe import is_signs
from lightning_utils.scheme.inputs import IntegerInput
from lightning_utils.scheme.rounding import rounded

_FIXED_ATTRIBUTES = {"dtype", "device", "layout", "requires_grad", "is_cpu", "is_cuda", "is_nested", "is_sparse"}
_TIED_TO_MEMORY = {
    *("as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter", "stride", "storage_offset", "dim_order"),
    *("data_ptr", "numpy", "storage", "untyped_storage", "is_contiguous", "resize_", "resize_as_"),
}
_IDLE = {"to", "float", "cpu", "type", "type_as"}  # if they return their input once, they do at any size
_MAY_NOT_COPY = {"to", "contiguous", "reshape", "reshape_as", "flatten", "ravel"}  # as the layout has it
_WATCHED = (torch.conv2d, nn.functional.linear, nn.functional.pad)


@dataclass(frozen=True)
class Method:
    """Calls the method `name` of its first argument."""

    name: str

    def __call__(self, owner: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(owner, self.name)(*args, **kwargs)


@dataclass(frozen=True)
class OnACopy:
    """Applies an operation in place to a copy of its first argument, and returns that."""

    operation: Callable

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.operation(x := x.clone(), *args, **kwargs)
        return x


def shape_of(x: Any) -> torch.Size:
    """The one way in which a graph asks for a size. While it is lowered, a shape stands for each tensor."""
    return torch.Size(x if isinstance(x, tuple) else x.shape)


def expect(condition: Any, outcome: bool) -> None:
    """The model has taken a decision by `condition`, and the graph holds only the branch that it took."""
    if bool(condition) != outcome:
        raise OtherInputError("the model takes another branch")


def name_of(node: fx.Node) -> str:
    """The same for a function, a method and an operator, in place or not: "add" for `x += y` and for `x.add_(y)`."""
    target = node.target.operation if isinstance(node.target, OnACopy) else node.target
    if isinstance(target, Method):
        return target.name.strip("_")
    name, module = getattr(target, "__name__", ""), getattr(target, "__module__", None) or ""
    if module == "_operator" and isinstance(node.target, OnACopy) and name != "setitem":
        return name.removeprefix("i")
    return name.strip("_") if module == "_operator" or module.partition(".")[0] in ("torch", "") else ""


def rounded_input(x: Tensor, step: float, low: int, high: int) -> Tensor:
    """What a layer's `IntegerInput` does, as one node."""
    return rounded(x, torch.tensor(step, dtype=x.dtype), low, high)


def _refuse_if_tied_to_memory(name: str) -> None:
    if name in _TIED_TO_MEMORY:
        raise TraceError(f"it calls `{name}`, which depends on the layout in memory")


class _Value(fx.Proxy):
    """What the model's code gets in the place of a tensor, or of a size."""

    tracer: "_Tracer"
    example: Any
    memories: set[object]  # that it shares, or would in another layout
    is_stale = False  # another name for its memory has changed it

    def __getattr__(self, name: str) -> Any:
        tracer, attribute = self.tracer, getattr(self.example, name)
        _refuse_if_tied_to_memory(name)
        if name in _FIXED_ATTRIBUTES:
            return attribute
        if name in ("shape", "size"):
            shape = partial(tracer.record, shape_of, self)
            return shape() if name == "shape" else lambda dim=None: shape() if dim is None else shape()[dim]
        if name in ("ndim", "dim", "ndimension"):
            if tracer.has_squeezed:  # only after `squeeze` can the number of dimensions depend on the sizes
                bool(tracer.record(len, self.shape) == self.example.ndim)  # `bool` records this as a check
            return attribute
        return partial(tracer.record, Method(name), self) if callable(attribute) else tracer.record(getattr, self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            self.tracer.rebind(self, value.node, value.example)
        else:
            super().__setattr__(name, value)

    def __len__(self) -> int:
        if isinstance(self.example, Tensor) and not self.tracer.is_fixed:
            raise TraceError("it calls `len` on a tensor, where `x.shape[0]` can be traced")
        return len(self.example)

    def __hash__(self) -> int:
        """A size that is looked up in a set or a dict must stay as it is."""
        if "size" not in self.node.meta:
            return id(self)
        self.tracer.to_bool(self == self.example)
        return hash(self.example)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tracer.record(operator.setitem, self, index, value)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer = next(each.tracer for each in leaves((args, kwargs)) if isinstance(each, cls))
        _refuse_if_tied_to_memory(function.__name__)
        is_method = torch.overrides.is_tensor_method_or_property(function)
        return tracer.record(Method(function.__name__) if is_method else function, *args, **(kwargs or {}))

    def _in_place(self, function: Callable, other: Any) -> Any:
        return self.tracer.record(function, self, other)

    __iadd__ = partialmethod(_in_place, operator.iadd)
    __isub__ = partialmethod(_in_place, operator.isub)
    __imul__ = partialmethod(_in_place, operator.imul)
    __itruediv__ = partialmethod(_in_place, operator.itruediv)


class _Tracer(GraphAppendingTracer):
    def __init__(self, module: nn.Module, is_fixed: bool) -> None:
        super().__init__(fx.Graph())
        self.is_fixed = is_fixed
        self.owners = {weight.data_ptr(): name.rpartition(".")[0] for name, weight in module.named_parameters()}
        self.has_squeezed, self.modules = False, [""]
        self._alive: weakref.WeakValueDictionary[int, _Value] = weakref.WeakValueDictionary()
        self._memories: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()

    def value(self, node: fx.Node, example: Any) -> _Value:
        value = _Value(node, self)
        self._alive[id(value)] = value
        self.rebind(value, node, example)
        return value

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any) -> Any:
        return self.record(target, *args, **kwargs)

    def record(self, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
        """Call `function` on the example, and add it to the graph."""
        examples, options = mapped(lambda x: x.example if isinstance(x, _Value) else x, (args, kwargs))
        tensors = [each for each in leaves((examples, options)) if isinstance(each, Tensor)]
        versions = [tensor._version for tensor in tensors]
        result = function(*examples, **options)
        changed = [tensor for tensor, version in zip(tensors, versions, strict=True) if tensor._version != version]
        first = args[0] if args and isinstance(args[0], _Value) else None
        if changed and (first is None or not any(tensor is first.example for tensor in changed)):
            raise TraceError("it writes into a buffer, or with `out=`")
        name = function.name if isinstance(function, Method) else getattr(function, "__name__", "")
        if not changed and first is not None and result is first.example and (name in _IDLE or "dropout" in name):
            return first
        args, kwargs = mapped(self.node_of, (args, kwargs))
        node = self.graph.create_node(
            "call_function", OnACopy(function) if changed else function, args, kwargs, "value"
        )
        self.has_squeezed |= name_of(node) == "squeeze"
        if function in _WATCHED and tensors:
            owners = (self.owners.get(tensor.data_ptr()) for tensor in tensors)
            node.meta["module"] = next((name for name in owners if name is not None), self.modules[-1])
            node.meta.update(has_zeros=bool((tensors[0].abs() < 0.5).any()), takes_signs=is_signs(tensors[0]))
        is_of_sizes = not isinstance(result, Tensor) and all("size" in x.meta for x in node.all_input_nodes)
        if function is shape_of or is_of_sizes:
            node.meta["size"] = result
        if changed and first is not None:
            return self._after_a_change(first, node)
        value = self.value(node, result)
        if first is not None and (name in _MAY_NOT_COPY or value.memories & first.memories):
            value.memories |= first.memories
        return value

    def copy_of(self, constant: Tensor) -> _Value:
        return self.value(self.graph.call_function(torch.clone, (constant,)), constant.clone())

    def _after_a_change(self, value: _Value, node: fx.Node) -> _Value:
        memories = value.memories
        for other in list(self._alive.values()):
            other.is_stale |= other is not value and bool(other.memories & memories)
        self.rebind(value, node, value.example)
        value.memories = memories
        return value

    def rebind(self, value: _Value, node: fx.Node, example: Any) -> None:
        """From now on `value` stands for `node`, under all names that the model's code has for it."""
        value.node, value.example = node, example
        tensors = [x for x in leaves(example) if isinstance(x, Tensor)]
        value.memories = {self._memories.setdefault(x.untyped_storage(), object()) for x in tensors}
        if isinstance(example, Tensor):
            node.meta.update(shape=tuple(example.shape), dtype=example.dtype, memories=value.memories)

    @staticmethod
    def node_of(value: Any) -> Any:
        if not isinstance(value, _Value):
            return value
        if value.is_stale:
            raise TraceError("it changes a tensor in place through a view of it")
        return value.node

    def to_bool(self, value: Any) -> bool:
        if "size" not in value.node.meta:
            raise TraceError("it branches on the values of a tensor")
        self.record(expect, value, outcome := bool(value.example))
        return outcome

    def iter(self, value: Any) -> Iterator[Any]:
        if not isinstance(value.example, torch.Size):
            length = value.shape[0] if isinstance(value.example, Tensor) else self.record(len, value)
            self.record(expect, length == len(value.example), True)
        return (value[index] for index in range(len(value.example)))


def trace(module: nn.Module, example: Sequence[Any], *, is_fixed: bool = False) -> fx.Graph:
    """The graph of `module`, with a placeholder for each tensor among its arguments. Nobody else may use it meanwhile.

    Raises:
        Exception: Whatever the model's code raises when it meets a proxy, or a `TraceError` with a reason.
    """
    tracer = _Tracer(module, is_fixed)
    graph = tracer.graph
    arguments = [tracer.value(graph.placeholder("input"), x.clone()) if isinstance(x, Tensor) else x for x in example]
    with ExitStack() as hooks:
        for name, inner in module.named_modules():
            hooks.enter_context(inner.register_forward_pre_hook(lambda *_, name=name: tracer.modules.append(name)))
            hooks.enter_context(inner.register_forward_hook(lambda *_: tracer.modules.__delitem__(-1)))
            if isinstance(inner, IntegerInput):
                options = float(inner.step), round(float(inner.low)), round(float(inner.high))
                vars(inner)["forward"] = lambda x, options=options: tracer.record(rounded_input, x, *options)
                hooks.callback(vars(inner).pop, "forward")
        output = module(*arguments)
    if any(x.is_stale or x.node.op != "placeholder" for x in arguments if isinstance(x, _Value)):
        raise TraceError("it changes its input in place")
    if other := [x for x in leaves(output) if not isinstance(x, _Value | Tensor | int | float | str | None)]:
        raise TraceError(f"it returns a {type(other[0]).__name__}")
    output = mapped(lambda x: tracer.copy_of(x) if isinstance(x, Tensor) else x, output)  # the caller may change it
    graph.output(mapped(tracer.node_of, output))
    return graph
