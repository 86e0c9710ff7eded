"""Gather operations into steps."""

import operator

from torch import fx

from lightning_utils.binary.inference.ops import Add, Affine, Clamp, Conv, Op, PadChannels, Pool, PReLU, Sign
from lightning_utils.binary.inference.passes.editing import insert
from lightning_utils.binary.inference.step import Step

_BY_VALUE = (Affine, Clamp, PReLU)


def fuse_steps(graph: fx.Graph) -> None:
    """Each `Conv` takes in the operations after it, as far as nothing else needs their results. Then the rest do."""
    for kind in (Conv, Op):
        for node in graph.nodes:  # which skips those that a step has taken in
            if isinstance(node.target, kind):
                _fuse_from(node)


def reuse_shortcuts(graph: fx.Graph) -> None:
    """Let a step write over its shortcut, if another step has made that and nothing needs it afterwards."""
    for node in graph.nodes:
        if not (isinstance(step := node.target, Step) and step.keeps_floats and len(node.args) > 1):
            continue
        shortcut = node.args[1]
        is_ours = shortcut.target is operator.getitem and isinstance(shortcut.args[0].target, Step)
        # Any other user might hold a view of it.
        is_free = all(isinstance(user.target, Step) and user <= node for user in shortcut.users)
        step.overwrites_shortcut = is_ours and is_free and node.args.count(shortcut) == 1


def _fuse_from(first: fx.Node) -> None:
    source, trunk = first.args[0], []
    if not (branches := [_branch(first)] if _branch(first) else []):
        trunk = _trunk(first)
        is_padded = isinstance(trunk[-1].target, PadChannels)
        branches = [branch for user in trunk[-1].users if not is_padded and (branch := _branch(user))]
    keeps_floats = bool(trunk) and len(trunk[-1].users) > len(branches)
    conv = first.target if isinstance(first.target, Conv) else None
    step = Step(
        (first if conv else source).meta["shape"][1],
        conv,
        [node.target for node in trunk if node.target is not conv],
        keeps_floats,
        [[node.target for node in branch] for branch in branches],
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
    return isinstance(op, (*_BY_VALUE, Add)) or (isinstance(op, PadChannels) and Add not in kinds)


def _branch(node: fx.Node) -> list[fx.Node]:
    """The nodes from `node` to a sign, if they lead nowhere else."""
    branch = [node]
    while isinstance(branch[-1].target, _BY_VALUE) and len(branch[-1].users) == 1:
        branch.extend(branch[-1].users)
    return branch if isinstance(branch[-1].target, Sign) else []
