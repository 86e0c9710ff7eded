"""A network as plain data. Calling it is the reference interpreter, which every target is held to."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any, Literal, NamedTuple

from torch import Tensor, fx

from lightning_utils.binary.inference.ops import Combine, Conv, Op, OtherInputError, Shape


def mapped(function: Callable, value: Any) -> Any:
    """`value`, with `function` applied to all that its tuples, lists, dicts and slices hold."""
    if type(value) is tuple or isinstance(value, list):
        return (list if isinstance(value, list) else tuple)(mapped(function, each) for each in value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(mapped(function, each) for each in value))
    if type(value) in (dict, fx.immutable_collections.immutable_dict):
        return {key: mapped(function, each) for key, each in value.items()}
    if type(value) is slice:
        return slice(*mapped(function, (value.start, value.stop, value.step)))
    return function(value)


def leaves(value: Any) -> list[Any]:
    """All that `mapped` would visit."""
    found: list[Any] = []
    mapped(found.append, value)
    return found


@dataclass(frozen=True, eq=False)
class Value:
    """An input or a result. A "size" follows from shapes alone, so it is known as soon as those are."""

    kind: Literal["floats", "integers", "size", "other"]


def _filled(template: Any, values: dict[Value, Any]) -> Any:
    if type(template) is Value:
        return values[template]
    return mapped(lambda each: values[each] if type(each) is Value else each, template)


@dataclass(eq=False)
class Opaque(Op):
    """What is left to torch, or to Python's arithmetic on sizes. Its `inputs` stand within `args` and `kwargs`."""

    name: str
    function: Callable
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: tuple[Value, ...]

    def __call__(self, *given: Any) -> Any:
        args, kwargs = _filled((self.args, self.kwargs), dict(zip(self.inputs, given, strict=True)))
        return self.function(*args, **kwargs)


@dataclass(eq=False, repr=False)
class Step(Op):
    """What one kernel does. From its input and its shortcuts it gives the floats, if kept, and each branch's integers.

    Args:
        channels: The number of channels that the operations work on.
        conv: The convolution. Without one, the operations start from the input.
        trunk: The operations that follow, with at most one pooling.
        keeps_floats: Whether their result is needed as it is.
        branches: Further operations on that result, which each end in an `Encode`.
    """

    channels: int
    conv: Conv | None = None
    trunk: list[Op] = field(default_factory=list)
    keeps_floats: bool = True
    branches: list[list[Op]] = field(default_factory=list)

    def __repr__(self) -> str:
        trunk, *branches = (" > ".join(type(op).__name__ for op in ops) for ops in (self._ops, *self.branches))
        return f"Step({trunk}: {', '.join(['floats', *branches] if self.keeps_floats else branches)})"

    @property
    def _ops(self) -> list[Op]:
        return [self.conv, *self.trunk] if self.conv else self.trunk

    def __call__(self, x: Tensor, *shortcuts: Tensor) -> list[Tensor]:
        x = _through(self._ops, x, shortcuts)
        coded = [_through(branch, x, ()) for branch in self.branches]
        return [x, *coded] if self.keeps_floats else coded

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        remaining = iter(others)
        for op in self._ops:
            shape = op.output_shape(shape, *[next(remaining)] if isinstance(op, Combine) else [])
            if min(shape[1:]) < 1:
                raise OtherInputError("the image is too small")
        if shape[1] != self.channels:
            raise OtherInputError("the channels differ")
        return shape


def _through(ops: Iterable[Op], x: Tensor, shortcuts: Sequence[Tensor]) -> Tensor:
    remaining = iter(shortcuts)
    for op in ops:
        x = op(x, next(remaining)) if isinstance(op, Combine) else op(x)
    return x


class Node(NamedTuple):
    """`op` gives one value, or a list if it `gives_many`. The nodes of one `stretch` need no torch in between."""

    op: Callable
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    gives_many: bool
    stretch: int | None


@dataclass(frozen=True)
class Network:
    """The `result` is a value, or tuples, lists and dicts of them."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    result: Any

    def __call__(self, *inputs: Any) -> Any:
        values = dict(zip(self.inputs, inputs, strict=True))
        for node, finished in zip(self.nodes, self._last_uses, strict=True):
            given = node.op(*[values[value] for value in node.inputs])
            values.update(zip(node.outputs, given if node.gives_many else [given], strict=True))
            for value in finished:
                del values[value]
        return _filled(self.result, values)

    @property
    def outputs(self) -> list[Value]:
        """The values in the result."""
        return [value for value in leaves(self.result) if type(value) is Value]

    @cached_property
    def _last_uses(self) -> list[set[Value]]:
        later, finished = {*self.outputs}, []
        for node in reversed(self.nodes):
            finished.append({*node.inputs} - later)
            later.update(node.inputs)
        return finished[::-1]

    @property
    def left_to_torch(self) -> list[str]:
        """The names of the operations that no kernel runs."""
        return [node.op.name for node in self.nodes if isinstance(node.op, Opaque) and node.stretch is None]

    def with_stretches(self, replaced: Callable[["Network"], Callable]) -> "Network":
        """Each stretch that computes more than sizes becomes one node, which calls what `replaced` makes of it."""
        nodes, done = list[Node](), 0
        for stretch, group in groupby(self.nodes, lambda node: node.stretch):
            done += len(members := tuple(group))
            if all(isinstance(node.op, Opaque) for node in members):
                nodes += members
                continue
            made = [value for node in members for value in node.outputs]
            later = {*self.outputs, *(value for node in self.nodes[done:] for value in node.inputs)}
            inputs = tuple(dict.fromkeys(value for node in members for value in node.inputs if value not in made))
            outputs = tuple(value for value in made if value in later)
            nodes.append(Node(replaced(Network(inputs, members, outputs)), inputs, outputs, True, stretch))
        return Network(self.inputs, tuple(nodes), self.result)
