"""What the passes share."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import fx

from lightning_utils.binary.inference.tracing import expect, shape_of

_NUMPYS = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input"}  # names that torch takes too


class UnknownOptionError(Exception):
    """A call has an option that might change what it computes."""


def arguments(node: fx.Node, *names: str, **defaults: Any) -> list[Any]:
    """A node's arguments by position, however they were passed. Those of `names` have None as their default."""
    wanted = {**dict.fromkeys(names), **defaults}
    options = {_NUMPYS.get(name, name): x for name, x in node.kwargs.items()}
    if any(x is not None and x is not False for name, x in options.items() if name not in (*wanted, "inplace")):
        raise UnknownOptionError
    return list({**wanted, **dict(zip(wanted, node.args, strict=False)), **options}.values())[: len(wanted)]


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


def insert_size(before: fx.Node, target: Callable, *args: Any) -> fx.Node:
    """A new node that follows from shapes alone."""
    (node := insert(before, target, *args)).meta["size"] = None
    return node


def insert_shape(before: fx.Node, of: fx.Node) -> fx.Node:
    """A new node that gives the shape `of` another."""
    return insert_size(before, shape_of, of)


def insert_check(before: fx.Node, left: Any, right: Any) -> None:
    """The graph holds only where these sizes are equal."""
    insert_size(before, expect, insert_size(before, operator.eq, left, right), True)


def replace(node: fx.Node, by: fx.Node) -> None:
    """Let all users of `node` take `by`, and remove it."""
    node.replace_all_uses_with(by)
    node.graph.erase_node(node)
