"""What the passes share."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import fx


def arguments(node: fx.Node, *names: str, **defaults: Any) -> list[Any]:
    """A node's arguments by position, however they were passed. Those of `names` have None as their default."""
    wanted = {**dict.fromkeys(names), **defaults}
    return list({**wanted, **dict(zip(wanted, node.args, strict=False)), **node.kwargs}.values())[: len(wanted)]


def operands(node: fx.Node) -> Sequence[fx.Node]:
    """The arguments of an operation or a step of ours, which are all nodes."""
    return cast(Sequence[fx.Node], node.args)


def is_a_map(value: Any) -> bool:
    """Whether `value` is a node of float32 in the shape (N, C, H, W) or (N, C)."""
    return (
        isinstance(value, fx.Node) and value.meta.get("dtype") == torch.float32 and len(value.meta["shape"]) in (2, 4)
    )


def insert(before: fx.Node, target: Callable, *args: Any, like: fx.Node | None = None) -> fx.Node:
    """A new node, whose result has the shape of that of `like`."""
    with before.graph.inserting_before(before):
        node = before.graph.create_node("call_function", target, args, name=type(target).__name__.lower())
    node.meta.update({} if like is None else like.meta)
    return node


def replace(node: fx.Node, by: fx.Node) -> None:
    """Let all users of `node` take `by`, and remove it."""
    node.replace_all_uses_with(by)
    node.graph.erase_node(node)


def replace_by_chain(node: fx.Node, source: fx.Node, ops: Sequence[Callable]) -> None:
    """Replace `node` by these operations on `source`, which each give its shape."""
    for op in ops:
        source = insert(node, op, source, like=node)
    replace(node, source)
