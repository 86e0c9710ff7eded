"""Tell a sign by what it does, since people write it in many ways, and often with a gradient's detour around it.

Only operations on single values count, with single numbers as constants. So a row of values can try them out.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, fx

from lightning_utils.binary.inference.network import leaves, mapped
from lightning_utils.binary.inference.ops import Sign
from lightning_utils.binary.inference.tracing import name_of

_MOST_NODES = 40  # that one way of writing a sign may take
_ON_SINGLE_VALUES = {
    *("sign", "sgn", "signbit", "copysign", "abs", "neg", "pos", "square", "pow", "tanh", "sigmoid", "relu"),
    *("add", "sub", "mul", "div", "truediv", "radd", "rsub", "rmul", "clamp", "clip", "clamp_min", "clamp_max"),
    *("ge", "gt", "le", "lt", "eq", "ne", "and", "or", "invert", "logical_and", "logical_or", "logical_not", "round"),
    *("hardtanh", "where", "masked_fill", "setitem", "ones_like", "zeros_like", "full_like"),
    *("to", "type", "type_as", "float", "int", "detach", "clone"),
}


def sign_before(result: fx.Node) -> tuple[fx.Node, Sign] | None:
    """The nearest node of which `result` is the sign, and what that sign makes of zero."""
    found = None
    for source, nodes in _regions(result):
        sign = _as_a_sign(source, nodes) if source.meta["dtype"] == torch.float32 else None
        if sign is not None and sign.of_zero:
            return source, sign
        if sign is not None and found is None:  # in `sign(sign(x) + 0.1)`, a better one lies further on
            found = source, sign
    return found


def _constants(node: fx.Node) -> list[Tensor]:
    return [torch.as_tensor(x) for x in leaves((node.args, node.kwargs)) if isinstance(x, Tensor | int | float)]


def _is_on_single_values(node: fx.Node) -> bool:
    if name_of(node) == "setitem" and getattr(node.args[1], "meta", {}).get("dtype") != torch.bool:
        return False
    return name_of(node) in _ON_SINGLE_VALUES and all(each.numel() == 1 for each in _constants(node))


def _regions(result: fx.Node) -> Iterator[tuple[fx.Node, list[fx.Node]]]:
    """Each earlier node of the same shape from which alone `result` follows, with the nodes between them in order."""
    inputs = {result}
    nodes: list[fx.Node] = []
    while inputs and len(nodes) < _MOST_NODES:
        if (latest := max(inputs)).meta.get("shape") != result.meta["shape"] or not _is_on_single_values(latest):
            return
        nodes = [latest, *nodes]
        inputs = (inputs - {latest}) | set(latest.all_input_nodes)
        if len(inputs) == 1 and (source := next(iter(inputs))).meta.get("shape") == result.meta["shape"]:
            yield source, nodes


def _as_a_sign(source: fx.Node, nodes: list[fx.Node]) -> Sign | None:
    """Try values of all sizes, and those at and between the constants."""
    constants = torch.tensor([0, 1, *(abs(float(x)) for node in nodes for x in _constants(node))]).unique()
    between = (constants[1:] + constants[:-1]) / 2
    sizes = torch.cat([torch.logspace(-30, 39, 2000), torch.arange(1, 1000) / 250, constants[1:], between])
    values = {source: (x := torch.cat([torch.tensor([0, torch.nan]), sizes, -sizes])).clone()}
    for node in nodes:
        args, kwargs = mapped(
            lambda each: values[each] if isinstance(each, fx.Node) else each, (node.args, node.kwargs)
        )
        values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    result, expected = values[nodes[-1]].flatten(), x.sign()
    expected[:2] = torch.tensor([result[0].sign(), -1])
    # `x + (sign(x) - x)` misses by a rounding error of `x`.
    if not ((result - expected).abs() <= 2e-7 * (5 + x.abs()))[x.abs() <= Sign.LARGEST].all():
        return None
    return Sign(int(expected[0]), is_total=torch.equal(result, expected))
