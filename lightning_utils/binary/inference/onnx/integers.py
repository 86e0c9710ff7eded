"""Write a convolution between two quantized inputs so that a runtime computes it in integers, and no other layer.

Such a convolution takes its bias as a whole number of its sum's units. To make that unit finer, each filter's integers
are multiplied by the factor that moves the fewest thresholds of the next codes, which is usually none.
"""

import numpy as np
import onnx_ir as ir
import torch

from lightning_utils.binary.inference.onnx.editing import Editor, array_of, only_user
from lightning_utils.binary.inference.onnx.weights import LowBit
from lightning_utils.scheme.layout import Layout

_KEEP_THE_ORDER = ("Relu", "Clip", "MaxPool")  # so that rounding before them gives the codes of rounding after them
_MOST_CHANGED = 5e-4  # the share of a layer's codes that the rounding of its bias may move to the next level


def _scalars(node: ir.Node) -> list[float]:
    return [float(np.asarray(array_of(value))) for value in node.inputs[1:]]


def _top(clip: ir.Node | None) -> int:
    """The largest code, from the node between a `QuantizeLinear` and its `DequantizeLinear`."""
    return int(_scalars(clip)[1]) if clip is not None and clip.op_type == "Clip" else 255


def use_integers(edit: Editor) -> int:
    """Return the number of integer convolutions."""
    inputs = [
        node for node in edit.graph if node.op_type == "DequantizeLinear" and array_of(node.inputs[1]) is not None
    ]
    others = [node for node in inputs if not _has_rewritten(edit, node)]
    for node in others:  # ONNX Runtime would round the weights of a float layer that directly follows it
        edit.place, (codes, step, zero_point) = node, node.inputs
        integers = edit.node("DequantizeLinear", codes, edit.constant(1, np.asarray(array_of(step)).dtype), zero_point)
        node.outputs[0].replace_all_uses_with(edit.node("Mul", integers, step))
    return len(inputs) - len(others)


def _has_rewritten(edit: Editor, before: ir.Node) -> bool:
    if (conv := only_user(before.outputs[0])) is None or conv.op_type != "Conv":
        return False
    after = only_user(conv.outputs[0])
    while after is not None and after.op_type in _KEEP_THE_ORDER:
        after = only_user(after.outputs[0])
    if after is None or after.op_type != "QuantizeLinear" or (low_bit := LowBit.of(conv.inputs[1], Layout())) is None:
        return False
    if low_bit.levels.scales is None or before.inputs[0] is None:
        return False

    # Without VNNI, ONNX Runtime adds two products of a signed weight in 16 bits. Unsigned weights never saturate.
    step, (next_step, next_zero) = _scalars(before)[0], _scalars(after)
    scales = low_bit.levels.scales.double().expand(len(low_bit.weight), 1).numpy()[:, 0]
    scales = np.where(scales == 0, next_step / step / 1000, scales)
    integers = np.rint(low_bit.weight.flatten(1).numpy() / scales[:, None])
    # A filter that a BatchNorm has negated may reach 128. ONNX Runtime 1.23 needs one zero point for all of them.
    if np.abs(integers).max() > 128 or np.ptp(integers) > 255:
        return False
    limit = min(127, 32767 // (2 * _top(before.inputs[0].producer())))
    is_signed = np.abs(integers).max() <= limit
    bias = np.zeros(len(scales)) if (given := array_of([*conv.inputs, None][2])) is None else given / (step * scales)
    edges = (np.arange(_top(only_user(after.outputs[0]))) + 0.5 - next_zero) * next_step / (step * scales[:, None])
    factors, moved = _factors(bias, edges, (limit if is_signed else 127) // np.abs(integers).max(1).clip(1, 127))
    if (moved * step * scales / next_step).mean() > _MOST_CHANGED or np.abs(bias * factors).max() >= 2**30:
        return False

    zero_points = np.full(len(scales), np.int8(0) if is_signed else np.uint8(127 if integers.max() == 128 else 128))
    edit.place = conv
    is_alive = torch.from_numpy(np.abs(integers).max(1) > 0)
    x = edit.node("Mul", low_bit.integers(edit), low_bit.by_filter(edit, torch.from_numpy(factors).float() * is_alive))
    if not is_signed:
        x = edit.node("Add", x, low_bit.by_filter(edit, torch.from_numpy(zero_points).float()))
    x, units = edit.node("Cast", x, to=ir.tensor(zero_points).dtype), (scales / factors).astype(np.float32)
    weight = edit.node("DequantizeLinear", x, edit.constant(units), edit.constant(zero_points), axis=0)
    rounded = edit.constant(np.rint(bias * factors), np.int32), edit.constant(units * np.float32(step))
    inputs = before.outputs[0], weight, edit.node("DequantizeLinear", *rounded, axis=0)
    result = edit.node("Conv", *inputs, **conv.attributes)
    first = only_user(conv.outputs[0])
    if first is not None and first.op_type == "Relu" and next_zero == 0:  # the codes start at 0 anyway
        first.outputs[0].replace_all_uses_with(conv.outputs[0])
        edit.graph.remove(first, safe=True)
    if only_user(conv.outputs[0]) is not after:
        result = edit.node(
            "DequantizeLinear", edit.node("QuantizeLinear", result, *after.inputs[1:]), *after.inputs[1:]
        )
    conv.outputs[0].replace_all_uses_with(result)
    edit.graph.remove(conv, safe=True)
    return True


def _factors(bias: np.ndarray, edges: np.ndarray, largest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each filter the best factor, and the share of its `edges` that the rounded `bias` then moves past a sum."""
    factors = np.minimum(np.arange(1, largest.max() + 1), largest[:, None].clip(1))
    near = np.rint(bias[:, None] * factors) / factors
    moved = np.stack([(np.ceil(edges - each[:, None]) != np.ceil(edges - bias[:, None])).mean(1) for each in near.T], 1)
    best = np.arange(len(bias)), (moved + 1e-6 * np.abs(near - bias[:, None])).argmin(1)
    return factors[best], moved[best]
