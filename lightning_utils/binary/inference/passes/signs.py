"""Tell a sign by what it does, since people write it in many ways, and often with a gradient's detour around it."""

from collections.abc import Iterator

import torch
from torch import Tensor, fx

from lightning_utils.binary.inference.ops import Sign
from lightning_utils.binary.inference.tracing import mapped

_MOST_NODES = 40  # that one way of writing a sign may take
_MAGNITUDES = (1e-30, 1e-3, 0.3, 1.0, 1.7, 30.0, 1e3)


def sign_before(result: fx.Node) -> tuple[fx.Node, Sign] | None:
    """The nearest node of which `result` is the sign, and what that sign makes of zero."""
    found = None
    for source, nodes in _regions(result):
        sign = _as_a_sign(source, nodes) if source.meta["dtype"] == torch.float32 else None
        if sign is not None and not sign.may_stray:
            return source, sign
        if sign is not None and found is None:  # in `sign(sign(x) + 0.1)`, a better one lies further on
            found = source, sign
    return found


def _regions(result: fx.Node) -> Iterator[tuple[fx.Node, list[fx.Node]]]:
    """Each earlier node of the same shape from which alone `result` follows, with the nodes between them in order."""
    inputs = {result}
    nodes: list[fx.Node] = []
    for _ in range(_MOST_NODES):
        latest = max(inputs)
        if latest.op != "call_function" or latest.meta.get("shape") != result.meta["shape"] or "module" in latest.meta:
            return
        nodes = [latest, *nodes]
        inputs = (inputs - {latest}) | set(latest.all_input_nodes)
        if len(inputs) == 1 and (source := next(iter(inputs))).meta.get("shape") == result.meta["shape"]:
            yield source, nodes
        if not inputs:
            return


def _as_a_sign(source: fx.Node, nodes: list[fx.Node]) -> Sign | None:
    """Try the nodes on a small map: of mixed values, and filled with one value after the other."""
    _, channels, *sides = source.meta["shape"]
    mixed = torch.randn(2, channels, *[3] * len(sides), generator=torch.Generator().manual_seed(0))
    probes = (torch.full_like(mixed, sign * size) for size in _MAGNITUDES for sign in (1, -1))
    if not (_gives(source, nodes, mixed, mixed.sign()) and all(_gives(source, nodes, x, x.sign()) for x in probes)):
        return None
    zeros = torch.zeros_like(mixed)
    return next((Sign(value) for value in (1, -1, 0) if _gives(source, nodes, zeros, zeros + value)), None)


def _gives(source: fx.Node, nodes: list[fx.Node], x: Tensor, expected: Tensor) -> bool:
    values = {source: x}
    for node in nodes:
        args, kwargs = mapped(
            lambda each: values[each] if isinstance(each, fx.Node) else each, (node.args, node.kwargs)
        )
        try:
            values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        except (RuntimeError, IndexError, ValueError):  # it is tied to the example's size, which no sign is
            return False
    result = values[nodes[-1]]
    # `x + (sign(x) - x)` misses by a rounding error of `x`.
    return result.shape == x.shape and bool(((result - expected).abs() <= 1e-6 * (1 + x.abs())).all())
