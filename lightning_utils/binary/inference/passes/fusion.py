"""Gather operations into steps."""

import operator
from typing import cast

from torch import fx

from lightning_utils.binary.inference.ops import Add, Affine, Clamp, Conv, Op, PadChannels, Pool, PReLU, Sign
from lightning_utils.binary.inference.passes.editing import insert, operands
from lightning_utils.binary.inference.step import Step

_ELEMENTWISE = (Affine, Clamp, PReLU)


def fuse_steps(graph: fx.Graph) -> None:
    """Each operation takes in those after it, as far as nothing else needs their results.

    Binary layers choose first, and then real ones.
    """
    for kind, must_be_binary in ((Conv, True), (Conv, False), (Op, False)):
        for node in graph.nodes:  # which skips those that a step has taken in
            if isinstance(op := node.target, kind) and (not must_be_binary or cast(Conv, op).filters.are_signs):
                _fuse_from(node)


def reuse_shortcuts(graph: fx.Graph) -> None:
    """Let a step write over its shortcut, if another step has made that and nothing needs it afterwards."""
    for node in graph.nodes:
        if not (isinstance(step := node.target, Step) and step.keeps_floats and len(node.args) > 1):
            continue
        shortcut = operands(node)[1]
        is_ours = shortcut.target is operator.getitem and isinstance(operands(shortcut)[0].target, Step)
        # Any other user might hold a view of it.
        is_free = all(isinstance(user.target, Step) and user <= node for user in shortcut.users)
        step.overwrites_shortcut = is_ours and is_free and node.args.count(shortcut) == 1


def _fuse_from(first: fx.Node) -> None:
    source, trunk = operands(first)[0], []
    if to_a_sign := _branch(first):
        branches = [to_a_sign]
    else:
        trunk = _trunk(first)
        is_padded = isinstance(trunk[-1].target, PadChannels)
        branches = [branch for user in trunk[-1].users if not is_padded and (branch := _branch(user))]
    keeps_floats = bool(trunk) and len(trunk[-1].users) > len(branches)
    conv = first.target if isinstance(first.target, Conv) else None
    step = Step(
        (first if conv else source).meta["shape"][1],
        conv,
        _operations(trunk[bool(conv) :]),
        keeps_floats,
        list(map(_operations, branches)),
    )
    shortcuts = [
        next(x for x in node.args if x is not previous)
        for previous, node in zip([source, *trunk], trunk, strict=False)
        if isinstance(node.target, Add)
    ]
    place = (trunk or [first])[-1]
    fused = insert(place, step, source, *shortcuts)
    fused.meta["module"] = first.meta.get("module")
    for index, result in enumerate(trunk[-1:] * keeps_floats + [branch[-1] for branch in branches]):
        result.replace_all_uses_with(insert(place, operator.getitem, fused, index, like=result))
    for node in reversed([*trunk, *(node for branch in branches for node in branch)]):
        node.graph.erase_node(node)


def _operations(nodes: list[fx.Node]) -> list[Op]:
    return [node.target for node in nodes if isinstance(node.target, Op)]


def _trunk(first: fx.Node) -> list[fx.Node]:
    trunk = [first]
    while len(trunk[-1].users) == 1 and _can_follow(trunk, user := next(iter(trunk[-1].users))):
        trunk.append(user)
    return trunk


def _can_follow(trunk: list[fx.Node], node: fx.Node) -> bool:
    op, kinds = node.target, {type(each.target) for each in trunk}
    if PadChannels in kinds:
        return False
    if isinstance(op, Pool):  # windows that overlap would repeat the convolution
        overlaps = Conv in kinds and any(size > stride for size, stride in zip(op.size, op.stride, strict=True))
        return not (overlaps or kinds & {Pool, Add})
    return isinstance(op, (*_ELEMENTWISE, Add)) or (isinstance(op, PadChannels) and Add not in kinds)


def _branch(node: fx.Node) -> list[fx.Node]:
    """The nodes from `node` to a sign, if they lead nowhere else."""
    branch = [node]
    while isinstance(branch[-1].target, _ELEMENTWISE) and len(branch[-1].users) == 1:
        branch.extend(branch[-1].users)
    return branch if isinstance(branch[-1].target, Sign) else []
