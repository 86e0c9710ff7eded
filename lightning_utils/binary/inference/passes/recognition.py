"""Turn the many ways to write an operation into one of `ops`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from lightning_utils.binary.inference.ops import Add, Affine, Clamp, PadChannels, Pool, PReLU, pair
from lightning_utils.binary.inference.passes.editing import arguments, insert, is_a_map, replace
from lightning_utils.binary.inference.tracing import name_of

Found = tuple[Any, ...] | None  # the operation and its inputs
_MOST_POOLED = 16  # pixels in a window


def recognize_operations(graph: fx.Graph) -> None:
    """Replace each node that is an `Affine`, a `Clamp`, a `PReLU`, an `Add`, a `Pool` or a `PadChannels` by that."""
    for node in list(graph.nodes):
        if is_a_map(node) and (recognize := _BY_NAME.get(name_of(node))) and (found := recognize(node)):
            op, *inputs = found
            if all(is_a_map(x) and op.output_shape(x.meta["shape"]) == node.meta["shape"] for x in inputs):
                replace(node, insert(node, op, *inputs, like=node))


def _by_channel(value: Any, node: fx.Node) -> Tensor | None:
    """If `value` is a constant that differs at most from channel to channel of `node`, its value for each."""
    while isinstance(value, fx.Node) and name_of(value) in ("expand_as", "expand", "type_as"):
        value = value.args[0]
    if not isinstance(value, Tensor | int | float):
        return None
    shape, value = node.meta["shape"], torch.as_tensor(value, dtype=torch.float32)
    sizes = [1] * (len(shape) - value.ndim) + list(value.shape)
    return value.flatten().expand(shape[1]).clone() if value.numel() == sizes[1] else None


def _arithmetic(node: fx.Node) -> Found:
    if len(node.args) != 2 or node.kwargs:
        return None
    name, (left, right) = name_of(node), node.args
    if name.startswith("r"):  # as in `__radd__`
        name, left, right = name[1:], right, left
    if (constant := _by_channel(right, node)) is not None:
        x, is_left = left, False
    elif (constant := _by_channel(left, node)) is not None:
        x, is_left = right, True
    else:
        return (Add(), left, right) if name == "add" and left is not right else None
    ones, zeros = torch.ones_like(constant), torch.zeros_like(constant)
    forms = {
        "add": (ones, constant),
        "sub": (-ones, constant) if is_left else (ones, -constant),
        "mul": (constant, zeros),
    }
    if name not in forms and is_left:
        return None
    return Affine(*forms.get(name, (1 / constant, zeros))), x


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
    return Affine(gain, (0 if bias is None else bias) - mean * gain), x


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
    return (Clamp(float(low), float(high)), x) if all(isinstance(each, int | float) for each in (low, high)) else None


def _prelu(node: fx.Node) -> Found:
    x, slope = arguments(node, "input", **({"weight": None} if name_of(node) == "prelu" else {"negative_slope": 0.01}))
    if isinstance(slope, fx.Node):
        return None
    return PReLU(torch.as_tensor(slope, dtype=torch.float32).flatten().expand(node.meta["shape"][1]).clone()), x


def _pool(node: fx.Node) -> Found:
    if is_max := name_of(node) == "max_pool2d":
        x, *options = arguments(node, "input", "kernel_size", "stride", padding=0, dilation=1, ceil_mode=False)
        size, stride, padding, dilation, ceil_mode = options
    else:
        x, *options = arguments(
            node,
            "input",
            "kernel_size",
            "stride",
            padding=0,
            ceil_mode=False,
            count_include_pad=True,
            divisor_override=None,
        )
        size, stride, padding, ceil_mode, _, divisor = options
    if node.all_input_nodes != [x] or len(node.meta["shape"]) != 4 or math.prod(size := pair(size)) > _MOST_POOLED:
        return None
    # The kernels fill a window that overhangs the map by repeating the pixel at its edge.
    is_plain = (
        pair(dilation) == (1, 1) if is_max else not (any(pair(padding)) or divisor or (ceil_mode and max(size) > 2))
    )
    return (Pool(is_max, size, pair(stride or size), pair(padding), bool(ceil_mode)), x) if is_plain else None


def _strided_slice(node: fx.Node) -> Found:
    x, index = arguments(node, "input", "index")
    if node.all_input_nodes != [x] or not isinstance(index, tuple) or len(node.meta["shape"]) != 4 or len(index) < 3:
        return None
    *whole, rows, columns = index
    if whole not in ([...], [slice(None)] * 2) or not all(isinstance(each, slice) for each in (rows, columns)):
        return None
    if any(each.start or each.stop is not None for each in (rows, columns)):
        return None
    return Pool(True, (1, 1), (rows.step or 1, columns.step or 1)), x


def _pad_channels(node: fx.Node) -> Found:
    x, sides, mode, value = arguments(node, "input", "pad", mode="constant", value=None)
    spatial = 2 * (len(node.meta["shape"]) - 2)
    if node.all_input_nodes != [x] or mode != "constant" or value or len(sides) != spatial + 2:
        return None
    return None if any(sides[:spatial]) or min(sides) < 0 else (PadChannels(*sides[spatial:]), x)


_BY_NAME: dict[str, Callable[[fx.Node], Found]] = {
    **dict.fromkeys(("add", "sub", "mul", "div", "truediv", "radd", "rsub", "rmul"), _arithmetic),
    **dict.fromkeys(("relu", "relu6", "hardtanh", "clamp", "clip"), _clamp),
    **dict.fromkeys(("prelu", "leaky_relu"), _prelu),
    **dict.fromkeys(("max_pool2d", "avg_pool2d"), _pool),
    "batch_norm": _batch_norm,
    "getitem": _strided_slice,
    "pad": _pad_channels,
}
