"""Find the convolutions and Linear layers, and in which integers each can be computed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from lightning_utils.binary.inference.ops import Affine, Conv, Encode, Round, Sign, Window
from lightning_utils.binary.inference.passes import editing
from lightning_utils.binary.inference.passes.editing import arguments, insert, insert_shape
from lightning_utils.binary.inference.passes.signs import sign_before
from lightning_utils.binary.inference.tracing import name_of, rounded_input
from lightning_utils.scheme.detection import snap
from lightning_utils.scheme.layout import Layout
from lightning_utils.scheme.levels import SIGNS, bits_for
from lightning_utils.scheme.notes import levels_of

_LONGEST_CHEAP_PATCH = 256  # beyond which torch's float convolution is the faster


@dataclass
class _Layer:
    """Its `weight` times `scale` is the layer's, and the result of `encode` times `step` is the layer's input."""

    node: fx.Node
    source: fx.Node
    weight: Tensor
    bias: Tensor | None
    window: Window
    groups: int
    seen: dict[str, Any]  # the `meta` that tells of `source` on the example
    scale: Tensor | float = 1.0
    encode: Encode | None = None
    step: float = 1.0

    @property
    def products(self) -> int:
        return self.weight[0].numel() * torch.Size(self.node.meta["shape"]).numel()

    def find_input(self) -> None:
        if self.source.target is rounded_input:
            source, step, low, high = arguments(self.source, "input", "step", "low", "high")
            gains = torch.full([self.weight.shape[1] * self.groups], 1 / step)
            if (rounding := Round(gains, low, high)).top <= 255:
                self.source, self.encode, self.step = source, rounding, step
        elif found := sign_before(self.source):
            self.source, self.encode = found[0], replace(found[1], meets_zeros=self.seen["has_zeros"])
        elif self.seen["takes_signs"]:
            self.encode = Sign(None)

    def find_integers(self) -> str:
        """Take the weights as integers if the input is, and return the layer's line of the report."""
        if (found := _as_integers(self.weight)) is None:
            return "float: its weights are not low-bit, or their levels are uneven"
        if self.encode is None:
            return "float: its inputs are neither signs nor quantized"
        if int(found[0].flatten(1).abs().sum(1).max()) * self.encode.top >= 2**31:
            return "float: its sums could exceed 32 bits"
        self.weight, self.scale = found[0].to(torch.int16), found[1]
        integers = Conv(self.weight).integers or SIGNS
        if isinstance(self.encode, Sign) and not self.encode.meets_zeros:
            is_popcount = integers == SIGNS and self.groups == 1
            return "popcount" if is_popcount else f"integers: {bits_for(len(integers))} / 1 bits"
        return f"integers: {bits_for(len(integers))} / {bits_for(self.encode.top + 1)} bits"

    def replace(self) -> None:
        """Its node becomes an `Encode`, a `Conv` and an `Affine`. Further dimensions of features join the batch."""
        node, x, outputs = self.node, self.source, len(self.weight)
        is_linear, shape = self.weight.ndim == 2, node.meta["shape"]
        if is_reshaped := is_linear and len(shape) != 2:
            leading, x = insert_shape(node, x), insert(node, torch.reshape, x, (-1, self.weight.shape[1]), like=x)
            x.meta["shape"] = rows, _ = torch.Size(shape[:-1]).numel(), self.weight.shape[1]
            node.meta["shape"] = rows, outputs
        if self.encode is not None:
            x = insert(node, self.encode, x, like=x)
        weight = self.weight.detach()[..., None, None] if is_linear else self.weight.detach()
        x = insert(node, Conv(weight, self.window, self.groups), x, like=node)
        offset = torch.zeros(outputs) if self.bias is None else self.bias.detach()
        x = insert(node, Affine(torch.ones(outputs) * self.scale * self.step, offset), x, like=node)
        if is_reshaped:
            x = insert(node, _with_leading, x, leading, like=node)
            x.meta["shape"] = shape
        editing.replace(node, x)


def _with_leading(x: Tensor, shape: torch.Size) -> Tensor:
    return x.reshape(*shape[:-1], x.shape[1])


def find_layers(graph: fx.Graph, *, has_torch: bool = True) -> dict[str, str]:
    """Make a `Conv` of each layer, and return a line of the report for each by its name.

    Where most of the work is real, the large real layers are left to torch, which fuses its multiplications and sums.
    """
    layers, report = list(_layers(graph)), {}
    for layer in layers:
        layer.find_input()
        report[layer.node.meta["module"]] = layer.find_integers()
    real = sum(layer.products for layer in layers if layer.weight.is_floating_point())
    is_mostly_real = has_torch and real > sum(layer.products for layer in layers) / 2
    for layer in reversed(layers):  # so that no source has been replaced yet
        if is_mostly_real and layer.weight.is_floating_point() and layer.weight[0].numel() > _LONGEST_CHEAP_PATCH:
            if layer.weight.ndim == 4 and len(layer.node.args) > 1:
                layer.node.update_arg(1, layer.weight.contiguous(memory_format=torch.channels_last))
        else:
            layer.replace()
    return report


def _as_integers(weight: Tensor) -> tuple[Tensor, Tensor] | None:
    """The integers and each filter's scale. Signs may miss by the rounding of `w + (sign(w) - w).detach()`."""
    sizes = weight.flatten(1).abs()
    if sizes.shape[1] > 1 and (sizes.amin(1) >= sizes.amax(1) * (1 - 1e-5)).all() and weight.amin() < 0 < weight.amax():
        return torch.where(weight < 0, -1, 1), sizes.median(1).values
    if (levels := levels_of(weight, Layout())) is None or levels.integers is None:
        levels = levels_of(weight := snap(weight, weight), Layout())
    if levels is None or levels.integers is None or levels.scales is None:
        return None
    integers = levels.codes(weight).long() * levels.integers.step + levels.integers.start
    if levels.zero_points is not None:
        integers -= levels.zero_points.long().view(-1, *[1] * (weight.ndim - 1))
    return integers, levels.scales.flatten()


def _layers(graph: fx.Graph) -> Iterator[_Layer]:
    """The layers of float32 with constant weights."""
    for node in list(graph.nodes):
        if name_of(node) not in ("conv2d", "linear") or node.meta["dtype"] != torch.float32:
            continue
        source, weight, bias, *options, groups = arguments(
            node, "input", "weight", "bias", stride=1, padding=0, dilation=1, groups=1
        )
        if node.all_input_nodes != [source] or weight.ndim not in (2, len(source.meta["shape"])) or weight.ndim == 3:
            continue
        window = Window.of(weight.shape[2:], *options) if weight.ndim == 4 else Window()
        if weight.ndim == 4 and (padded := _padding_before(source)) and not any(window.padding):
            window = replace(window, padding=padded[1], padding_mode=padded[2])
            yield _Layer(node, padded[0], weight, bias, window, groups, source.meta)
        elif weight.ndim > 1 and weight.numel():
            yield _Layer(node, source, weight, bias, window, groups, node.meta)


def _padding_before(node: fx.Node) -> tuple[Any, ...] | None:
    """The input, the sides and the mode, if `node` pads a map as a convolution can."""
    if name_of(node) != "pad":
        return None
    source, sides, mode, value = arguments(node, "input", "pad", mode="constant", value=None)
    is_plain = node.all_input_nodes == [source] and len(sides) == 4 and min(sides) >= 0 and not value
    return (source, tuple(sides), mode) if is_plain else None
