"""Turn the many ways to write an operation into one of `ops`."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx

from lightning_utils.binary.inference.ops import CURVES, Affine, Clamp, Combine, Curve, Op, PReLU
from lightning_utils.binary.inference.passes import shapes
from lightning_utils.binary.inference.passes.editing import UnknownOptionError, arguments, insert, is_a_map, replace
from lightning_utils.binary.inference.passes.shapes import Found
from lightning_utils.binary.inference.tracing import name_of


def recognize_operations(graph: fx.Graph) -> None:
    """Replace each node that is one of `ops`, or two in a row, by those."""
    for node in list(graph.nodes):
        if is_a_map(node) and (recognize := _BY_NAME.get(name_of(node))):
            with suppress(UnknownOptionError):
                _replace(node, *recognize(node) or ([], []))


def _replace(node: fx.Node, ops: list[Op], inputs: list[fx.Node]) -> None:
    if not ops or not all(map(is_a_map, inputs)):
        return
    for op in ops:
        shape = op.output_shape(*(x.meta["shape"] for x in inputs))
        inputs = [insert(node, op, *inputs, like=node)]
        inputs[0].meta["shape"] = shape
    if shape == node.meta["shape"]:  # and not broadcast, in which case nothing uses the new nodes
        replace(node, inputs[0])


def _unexpanded(value: Any, other: Any) -> Any:
    """Arithmetic with `other` broadcasts by itself."""
    is_expanded = (
        isinstance(value, fx.Node) and name_of(value) in ("expand_as", "type_as") and value.args[1:] == (other,)
    )
    return value.args[0] if is_expanded else value


def _by_channel(value: Any, node: fx.Node) -> Tensor | None:
    """If `value` is a constant that differs at most from channel to channel of `node`, its value for each."""
    if not isinstance(value, Tensor | int | float):
        return None
    shape, value = node.meta["shape"], torch.as_tensor(value, dtype=torch.float32)
    sizes = [1] * (len(shape) - value.ndim) + list(value.shape)
    return value.flatten().expand(shape[1]).clone() if value.numel() == sizes[1] else None


def _arithmetic(node: fx.Node) -> Found:
    if len(node.args) != 2 or node.kwargs:
        return None
    name, left, right = name_of(node), _unexpanded(*node.args), _unexpanded(*node.args[::-1])
    if name.startswith("r"):  # as in `__radd__`
        name, left, right = name[1:], right, left
    if (constant := _by_channel(right, node)) is not None:
        x, is_left = left, False
    elif (constant := _by_channel(left, node)) is not None:
        x, is_left = right, True
    else:
        return _of_two_maps(name, left, right, node.meta["shape"])
    ones, zeros = torch.ones_like(constant), torch.zeros_like(constant)
    forms = {
        "add": (ones, constant),
        "sub": (-ones, constant) if is_left else (ones, -constant),
        "mul": (constant, zeros),
    }
    if name not in forms and is_left:
        return None
    return [Affine(*forms.get(name, (1 / constant, zeros)))], [x]


def _of_two_maps(name: str, left: Any, right: Any, shape: tuple[int, ...]) -> Found:
    if name not in ("add", "mul") or not (is_a_map(left) and is_a_map(right)):
        return None
    left, right = (left, right) if left.meta["shape"] == shape else (right, left)
    fits = left.meta["shape"] == shape and right.meta["shape"] in (shape, (*shape[:2], *[1] * len(shape[2:])))
    return ([Combine(name == "add")], [left, right]) if fits else None


def _batch_norm(node: fx.Node) -> Found:
    if node.target is not torch.nn.functional.batch_norm:  # torch's own has its arguments in another order
        return None
    x, *tensors, is_training, _, eps = arguments(
        node, "input", "running_mean", "running_var", "weight", "bias", training=False, momentum=0.1, eps=1e-5
    )
    mean, variance, weight, bias = tensors
    if is_training or any(isinstance(each, fx.Node) for each in tensors):
        return None
    gain = (1 if weight is None else weight) / (variance + eps).sqrt()
    return [Affine(gain, (0 if bias is None else bias) - mean * gain)], [x]


def _clamp(node: fx.Node) -> Found:
    name = name_of(node)
    if name == "hardtanh":
        x, *limits = arguments(node, "input", min_val=-1.0, max_val=1.0)
    elif name in ("relu", "relu6"):
        x, limits = arguments(node, "input")[0], [0.0, 6.0 if name == "relu6" else None]
    else:
        x, *limits = arguments(node, "input", "min", "max")
    low, high = (
        default if limit is None else limit for limit, default in zip(limits, (-math.inf, math.inf), strict=True)
    )
    return (
        ([Clamp(float(low), float(high))], [x]) if all(isinstance(each, int | float) for each in (low, high)) else None
    )


def _prelu(node: fx.Node) -> Found:
    x, slope = arguments(node, "input", **({"weight": None} if name_of(node) == "prelu" else {"negative_slope": 0.01}))
    if isinstance(slope, fx.Node):
        return None
    return [PReLU(torch.as_tensor(slope, dtype=torch.float32).flatten().expand(node.meta["shape"][1]).clone())], [x]


def _curve(node: fx.Node) -> Found:
    x, approximate = arguments(node, "input", "approximate")
    return [Curve("gelu_tanh" if approximate == "tanh" else name_of(node))], [x]


_BY_NAME: dict[str, Callable[[fx.Node], Found]] = {
    **dict.fromkeys(("add", "sub", "mul", "div", "truediv", "radd", "rsub", "rmul"), _arithmetic),
    **dict.fromkeys(("relu", "relu6", "hardtanh", "clamp", "clip"), _clamp),
    **dict.fromkeys(("prelu", "leaky_relu"), _prelu),
    **dict.fromkeys(CURVES, _curve),
    "batch_norm": _batch_norm,
    **shapes.BY_NAME,
}
