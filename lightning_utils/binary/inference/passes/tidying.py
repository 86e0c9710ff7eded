"""Passes that remove what stands between operations that could be fused."""

import torch
from torch import fx

from lightning_utils.binary.inference.ops import Affine, Clamp, Conv, Op, Pool
from lightning_utils.binary.inference.passes.editing import insert_shape, insert_size, operands, replace
from lightning_utils.binary.inference.tracing import Method, expect, name_of, shape_of

_COPIES = {"contiguous", "clone", "detach", "to", "float", "type_as"}
_ROUNDS = 2.0**16  # an offset from here on rounds its sum noticeably, which may be its purpose
_VIEWS = {"view": "reshape", "view_as": "reshape_as"}


def forget_the_layout(graph: fx.Graph) -> None:
    """Fused steps put the channels last. So copies and changes of layout go, and `view` becomes `reshape`."""
    ends = [*graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes]
    callers = {memory for node in ends for memory in node.meta.get("memories", ())}
    for node in list(graph.nodes):
        name, source = name_of(node), node.args[0] if node.args else None
        if not isinstance(source, fx.Node) or node.meta.get("dtype", 0) != source.meta.get("dtype"):
            continue
        if name == "clone" and all(callers & each.meta.get("memories", set()) for each in (node, source)):
            continue  # the caller gets both, and may change one
        if name in _COPIES or (node.target is getattr and node.args[1] == "data"):
            replace(node, source)
        elif name in _VIEWS and not isinstance(node.args[-1], torch.dtype):
            node.target = Method(_VIEWS[name])


def remove_unused(graph: fx.Graph) -> None:
    """Remove all that leads to no output and no check."""
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and node.target is not expect:
            graph.erase_node(node)


def move_shape_queries(graph: fx.Graph) -> None:
    """Work out the shape of an operation's result from that of its input, since a fused step may never write it."""
    for node in reversed(list(graph.nodes)):
        queries = [user for user in node.users if user.target is shape_of]
        if queries and isinstance(node.target, Op):
            shape, *others = (insert_shape(node, source) for source in operands(node))
            if type(node.target).output_shape is not Op.output_shape:
                shape = insert_size(node, torch.Size, insert_size(node, node.target.output_shape, shape, *others))
            for query in queries:
                replace(query, shape)


def pool_first(graph: fx.Graph) -> None:
    """A maximum goes ahead of what keeps the order of values, which then has fewer to work on.

    A real filter whose gain is negative is negated for that.
    """
    for node in list(graph.nodes):
        while isinstance(node.target, Pool) and node.target.is_max and _keeps_the_order(before := operands(node)[0]):
            before.target, node.target, before.meta["shape"] = node.target, before.target, node.meta["shape"]
            node = before


def _keeps_the_order(node: fx.Node) -> bool:
    if len(node.users) > 1 or not isinstance(op := node.target, Affine | Clamp):
        return False
    if isinstance(op, Clamp) or (op.gain > 0).all():
        return True
    source, signs = operands(node)[0], op.gain.sign()
    conv = source.target
    if not (isinstance(conv, Conv) and conv.integers is None and len(source.users) == 1 and signs.all()):
        return False
    source.target = Conv(conv.weight * signs.view(-1, 1, 1, 1), conv.window, conv.groups)
    node.target = Affine(op.gain.abs(), op.offset)
    return True


def merge_affines(graph: fx.Graph) -> None:
    """A scale, a bias, a BatchNorm and a shift in a row become one multiply-add."""
    for node in list(graph.nodes):
        if not isinstance(node.target, Affine):
            continue
        source = operands(node)[0]
        if (
            isinstance(source.target, Affine)
            and len(source.users) == 1
            and (source.target.offset.abs() < _ROUNDS).all()
        ):
            source.target = source.target.then(node.target)
            replace(node, source)
