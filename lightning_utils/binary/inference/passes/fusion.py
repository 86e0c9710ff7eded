"""Gather operations into steps."""

import operator
from typing import cast

from torch import fx

from lightning_utils.binary.inference.network import Step
from lightning_utils.binary.inference.ops import (
    Affine,
    Clamp,
    Combine,
    Conv,
    Curve,
    Encode,
    Move,
    Op,
    Pool,
    Pooling,
    PReLU,
)
from lightning_utils.binary.inference.passes.editing import insert, operands

_ELEMENTWISE = (Affine, Clamp, PReLU, Curve)


def number_stretches(graph: fx.Graph) -> None:
    """Note each node's `stretch`: operations of one batch size, and sizes, with nothing left to torch between them."""
    stretch, batch = 0, None
    for node in graph.nodes:
        if isinstance(node.target, Op):
            stretch += batch not in (None, batch := node.meta["shape"][0])
        elif "size" not in node.meta:
            stretch, batch = stretch + 1, None
            continue
        node.meta["stretch"] = stretch


def fuse_steps(graph: fx.Graph) -> None:
    """Each operation takes in those after it, as far as nothing else needs their results.

    Layers of integers choose first, and then real ones.
    """
    for kind, needs_integers in ((Conv, True), (Conv, False), (Op, False)):
        for node in graph.nodes:  # which skips those that a step has taken in
            is_left = isinstance(op := node.target, kind) and not isinstance(op, Step | Move)
            if is_left and (not needs_integers or cast(Conv, op).integers):
                _fuse_from(node)


def _fuse_from(first: fx.Node) -> None:
    source, trunk = operands(first)[0], []
    if to_integers := _branch(first, first):
        branches = [to_integers]
    else:
        trunk = _trunk(first)
        branches = [branch for user in trunk[-1].users if (branch := _branch(user, first))]
    keeps_floats = bool(trunk) and len(trunk[-1].users) > len(branches)
    conv = first.target if isinstance(first.target, Conv) else None
    ops = [[cast(Op, node.target) for node in nodes] for nodes in (trunk[bool(conv) :], *branches)]
    step = Step(first.meta["shape"][1], conv, ops[0], keeps_floats, ops[1:])
    shortcuts = [
        node.args[node.args[0] is previous]
        for previous, node in zip([source, *trunk], trunk, strict=False)
        if isinstance(node.target, Combine)
    ]
    place = (trunk or [first])[-1]
    fused = insert(place, step, source, *shortcuts)
    fused.meta["stretch"] = first.meta["stretch"]
    floats = trunk[-1:] if keeps_floats else []
    for index, result in enumerate(floats + [branch[-1] for branch in branches]):
        result.replace_all_uses_with(insert(place, operator.getitem, fused, index, like=result))
    for node in reversed([*trunk, *(node for branch in branches for node in branch)]):
        node.graph.erase_node(node)


def _trunk(first: fx.Node) -> list[fx.Node]:
    trunk = [first]
    while len(trunk[-1].users) == 1 and _can_follow(trunk, user := next(iter(trunk[-1].users))):
        trunk.append(user)
    return trunk


def _can_follow(trunk: list[fx.Node], node: fx.Node) -> bool:
    op, last = node.target, trunk[-1]
    if node.meta.get("stretch") != last.meta["stretch"]:
        return False
    if isinstance(op, Pooling):  # after a convolution, a window of any size would make a band of the whole map
        is_first = not any(isinstance(each.target, Pooling | Combine) for each in trunk)
        return is_first and (isinstance(op, Pool) or not isinstance(trunk[0].target, Conv))
    if isinstance(op, Combine):
        return (
            node.args.count(last) == 1
            and node.meta["shape"] == last.meta["shape"]
            and (node.args[0] is last or node.meta["shape"][2:] != (1, 1))
        )
    return isinstance(op, _ELEMENTWISE)


def _branch(node: fx.Node, first: fx.Node) -> list[fx.Node]:
    """The nodes from `node` to an `Encode`, if they lead nowhere else and lie in the stretch of `first`."""
    branch = [node]
    while isinstance(branch[-1].target, _ELEMENTWISE) and len(branch[-1].users) == 1:
        branch.extend(branch[-1].users)
    is_one = isinstance(branch[-1].target, Encode) and branch[-1].meta["stretch"] == first.meta["stretch"]
    return branch if is_one else []
