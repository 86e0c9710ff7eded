"""Find the convolutions and Linear layers that the kernels take."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, fx

from lightning_utils.binary.inference.ops import Conv, Filters, Sign, Window, scale_and_bias
from lightning_utils.binary.inference.passes.editing import arguments, insert, is_a_map, replace_by_chain
from lightning_utils.binary.inference.passes.signs import sign_before
from lightning_utils.binary.inference.tracing import name_of

# The largest share of zeros that `torch.sign` may give on the example. An image with a zero is computed in float.
_MOST_ZEROS = 1e-4
_LONGEST_REAL_PATCH = 256  # beyond which torch's convolution is the faster


@dataclass(frozen=True)
class _Layer:
    node: fx.Node
    source: fx.Node
    weight: Tensor
    bias: Tensor | None
    window: Window
    seen: dict[str, Any]  # the `meta` that tells of `source` on the example

    def replace(self, source: fx.Node, *, as_signs: bool) -> None:
        conv = Conv(Filters.of(self.weight, as_signs=as_signs), self.window)
        replace_by_chain(self.node, source, [conv, scale_and_bias(self.weight, self.bias, as_signs=as_signs)])


def find_binary_layers(graph: fx.Graph) -> None:
    """A layer with binary weights and binary inputs becomes a `Sign`, a `Conv` of bits, and an `Affine`."""
    signs: dict[fx.Node, fx.Node] = {}
    for layer in _layers(graph):
        if not _are_signs(layer.weight):
            continue
        meta, given = layer.seen, layer.source
        source, sign = sign_before(given) or (given, Sign(None))
        if (sign.of_zero is None and not meta["takes_signs"]) or (sign.of_zero == 0 and meta["zeros"] > _MOST_ZEROS):
            continue
        if given not in signs:
            signs[given] = insert(layer.node, sign, source, like=given)
        layer.replace(signs[given], as_signs=True)


def find_small_real_layers(graph: fx.Graph) -> None:
    """A first layer or a 1x1 shortcut becomes a `Conv` too. It does little arithmetic, so that fusing gains much."""
    for layer in _layers(graph):
        if layer.weight.ndim == 4 and layer.weight[0].numel() <= _LONGEST_REAL_PATCH:
            layer.replace(layer.source, as_signs=False)


def _are_signs(weight: Tensor) -> bool:
    """Whether each filter is a scale times -1 and 1, but for the rounding of `w + (sign(w) - w).detach()`."""
    smallest, largest = weight.flatten(1).abs().aminmax(dim=1)
    return weight[0].numel() > 1 and bool(
        (smallest >= largest * (1 - 1e-5)).all() and weight.amin() < 0 < weight.amax()
    )


def _layers(graph: fx.Graph) -> Iterator[_Layer]:
    """The layers of float32 with constant weights and no groups."""
    for node in list(graph.nodes):
        if name_of(node) not in ("conv2d", "linear"):
            continue
        source, weight, bias, *options, groups = arguments(
            node, "input", "weight", "bias", stride=1, padding=0, dilation=1, groups=1
        )
        if (
            not is_a_map(source)
            or node.all_input_nodes != [source]
            or groups != 1
            or len(source.meta["shape"]) != weight.ndim
        ):
            continue
        window = Window.of(weight.shape[2:], *options) if weight.ndim == 4 else Window()
        if (padded := _padding_before(source)) and not any(window.padding):
            window = replace(window, padding=padded[1], padding_mode=padded[2])
            yield _Layer(node, padded[0], weight, bias, window, source.meta)
        else:
            yield _Layer(node, source, weight, bias, window, node.meta)


def _padding_before(node: fx.Node) -> tuple[Any, ...] | None:
    """The input, the sides and the mode, if `node` pads a map as a convolution can."""
    if name_of(node) != "pad" or len(node.meta["shape"]) != 4:
        return None
    source, sides, mode, value = arguments(node, "input", "pad", mode="constant", value=None)
    is_plain = node.all_input_nodes == [source] and len(sides) == 4 and min(sides) >= 0 and not value
    return (source, tuple(sides), mode) if is_plain else None
