"""Run a graph. Unlike a `GraphModule`, a program can be copied and pickled with any callable in it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, fx

from lightning_utils.binary.inference.tracing import mapped


class _Slot:
    """Stands for the result of an earlier instruction."""

    def __init__(self, index: int) -> None:
        self.index = index


class _Instruction(NamedTuple):
    function: Callable
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_flat: bool  # no slot lies within another argument
    last_uses: list[int]


class Program:
    """The graph's nodes, as a list of calls."""

    def __init__(self, graph: fx.Graph) -> None:
        *nodes, output = graph.nodes
        slots = {node: _Slot(index) for index, node in enumerate(nodes)}

        def with_slots(value: Any) -> Any:
            return mapped(lambda each: slots[each] if isinstance(each, fx.Node) else each, value)

        self.instructions = [
            _Instruction(
                node.target,
                with_slots(node.args),
                with_slots(node.kwargs),
                not node.kwargs and not any(isinstance(x, tuple | list | dict | slice) for x in node.args),
                [slots[source].index for source in node.all_input_nodes if max(source.users) is node],
            )
            for node in nodes
            if node.op == "call_function"
        ]
        self.output = with_slots(output.args[0])

    def __call__(self, *inputs: Tensor) -> Any:
        values: list[Any] = list(inputs)

        def value_of(argument: Any) -> Any:
            return values[argument.index] if type(argument) is _Slot else argument

        for function, args, kwargs, is_flat, last_uses in self.instructions:
            if is_flat:
                values.append(function(*map(value_of, args)))
            else:
                values.append(function(*mapped(value_of, args), **mapped(value_of, kwargs)))
            for index in last_uses:
                values[index] = None
        return mapped(value_of, self.output)
