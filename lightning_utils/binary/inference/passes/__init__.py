"""From a traced graph to a `Network`. Each pass changes the graph in place, and keeps what it computes."""

from typing import Any

from torch import fx

from lightning_utils.binary.inference.network import Network, Node, Opaque, Step, Value, mapped
from lightning_utils.binary.inference.ops import Op
from lightning_utils.binary.inference.passes.fusion import fuse_steps, number_stretches
from lightning_utils.binary.inference.passes.layers import find_layers
from lightning_utils.binary.inference.passes.recognition import recognize_operations
from lightning_utils.binary.inference.passes.tidying import (
    forget_the_layout,
    merge_affines,
    move_shape_queries,
    pool_first,
    remove_unused,
)
from lightning_utils.binary.inference.tracing import name_of

PASSES = (
    forget_the_layout,
    find_layers,
    remove_unused,
    recognize_operations,
    remove_unused,
    move_shape_queries,
    merge_affines,
    pool_first,
    merge_affines,
    number_stretches,
    fuse_steps,
)


def optimized(graph: fx.Graph, *, has_torch: bool = True) -> tuple[Network, dict[str, str]]:
    """The network after all passes, and a line of the report for each layer."""
    report: dict[str, str] = {}
    for apply in PASSES:
        report.update((find_layers(graph, has_torch=has_torch) if apply is find_layers else apply(graph)) or {})
    return as_network(graph), report


def as_network(graph: fx.Graph) -> Network:
    """The graph as plain data."""
    values: dict[fx.Node, Value] = {}
    nodes = []

    def with_values(template: Any) -> Any:
        return mapped(lambda each: values[each] if isinstance(each, fx.Node) else each, template)

    for node in graph.nodes:
        op, stretch = node.target, node.meta.get("stretch")
        if isinstance(op, Step):
            outputs = tuple(
                Value("floats" if op.keeps_floats and not i else "integers") for i in range(len(node.users))
            )
            values.update({user: outputs[user.args[1]] for user in node.users})
            nodes.append(Node(op, with_values(node.args), outputs, True, stretch))
        elif node.op != "output" and node not in values:
            values[node] = Value("size" if "size" in node.meta else "floats" if isinstance(op, Op) else "other")
            if isinstance(op, Op):
                nodes.append(Node(op, with_values(node.args), (values[node],), False, stretch))
            elif node.op == "call_function":
                inputs = tuple(values[source] for source in node.all_input_nodes)
                name = name_of(node) or getattr(op, "__name__", "").strip("_")
                opaque = Opaque(name, op, with_values(node.args), with_values(node.kwargs), inputs)
                nodes.append(Node(opaque, inputs, (values[node],), False, stretch))
    inputs = tuple(values[node] for node in graph.nodes if node.op == "placeholder")
    return Network(inputs, tuple(nodes), with_values(graph.output_node().args[0]))
