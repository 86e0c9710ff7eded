"""The operations that can be fused, whatever code they were written in. Calling one computes it with plain torch.

They work on maps of shape (N, C, H, W), or on features of shape (N, C).
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

Pair = tuple[int, int]
Shape = tuple[int, ...]


class OtherInputError(Exception):
    """A call differs from the example in a way that the fused form does not cover, so the model's own code runs."""


def pair(value: Any) -> Pair:
    """A layer's option for the height and for the width."""
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def _along_channels(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.ndim - 2))


class Op:
    """The base of these operations."""

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        raise NotImplementedError

    def output_shape(self, shape: Shape) -> Shape:
        """The shape of the result, from that of the first input."""
        return shape

    def by_channel(self) -> list[Tensor]:
        """Its constants that have a value for each channel."""
        return [value for value in vars(self).values() if isinstance(value, Tensor)]


@dataclass(eq=False)
class Affine(Op):
    """`x * gain + offset`: a BatchNorm, a scale, a bias or a learned shift."""

    gain: Tensor
    offset: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return x * _along_channels(self.gain, x) + _along_channels(self.offset, x)

    def then(self, other: "Affine") -> "Affine":
        """Both as one."""
        return Affine(self.gain * other.gain, self.offset * other.gain + other.offset)


@dataclass(eq=False)
class Clamp(Op):
    """A ReLU, a hardtanh or a clamp."""

    low: float
    high: float

    def __call__(self, x: Tensor) -> Tensor:
        return x.clamp(self.low, self.high)


@dataclass(eq=False)
class PReLU(Op):
    """`x` where it is positive, and `slope * x` elsewhere."""

    slope: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return functional.prelu(x, self.slope)


class Add(Op):
    """The sum with a shortcut of the same shape."""

    def __call__(self, x: Tensor, shortcut: Tensor) -> Tensor:
        return x + shortcut


@dataclass(frozen=True)
class Sign(Op):
    """-1 below zero, 1 above it, and `of_zero` at zero. With None it only checks that its input is signs."""

    of_zero: int | None

    @property
    def may_stray(self) -> bool:
        """Whether it can give other values than -1 and 1, which no bit can hold."""
        return not self.of_zero

    def __call__(self, x: Tensor) -> Tensor:
        if self.may_stray:
            return x if self.of_zero is None else x.sign()
        return torch.where(x >= 0 if self.of_zero == 1 else x > 0, 1.0, -1.0)


@dataclass(frozen=True)
class Pool(Op):
    """The maximum or the average of each window. With a window of one pixel it is a strided slice."""

    is_max: bool
    size: Pair
    stride: Pair
    padding: Pair = (0, 0)
    ceil_mode: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        pool = functional.max_pool2d if self.is_max else functional.avg_pool2d
        return pool(x, self.size, self.stride, self.padding, ceil_mode=self.ceil_mode)

    def output_shape(self, shape: Shape) -> Shape:
        sides = []
        for length, size, stride, padding in zip(shape[2:], self.size, self.stride, self.padding, strict=True):
            count = (length + 2 * padding - size + (stride - 1) * self.ceil_mode) // stride + 1
            sides.append(count - ((count - 1) * stride >= length + padding))  # no window starts beyond the map
        return *shape[:2], *sides


@dataclass(frozen=True)
class PadChannels(Op):
    """Channels of zeros on both sides."""

    before: int
    after: int

    def __call__(self, x: Tensor) -> Tensor:
        return functional.pad(x, (0, 0) * (x.ndim - 2) + (self.before, self.after))

    def output_shape(self, shape: Shape) -> Shape:
        return shape[0], self.before + shape[1] + self.after, *shape[2:]


@dataclass(frozen=True)
class Window:
    """Which pixels a convolution reads. The padding is left, right, top and bottom, as for `functional.pad`."""

    size: Pair = (1, 1)
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: tuple[int, ...] = (0, 0, 0, 0)
    padding_mode: str = "constant"

    @classmethod
    def of(cls, size: Any, stride: Any, padding: Any, dilation: Any, padding_mode: str = "zeros") -> "Window":
        """From the options of a `Conv2d`."""
        size, dilation = pair(size), pair(dilation)
        if isinstance(padding, str):
            totals = [step * (taps - 1) * (padding == "same") for step, taps in zip(dilation, size, strict=True)]
        else:
            totals = [2 * side for side in pair(padding)]
        sides = tuple(side for total in reversed(totals) for side in (total // 2, total - total // 2))
        return cls(size, pair(stride), dilation, sides, "constant" if padding_mode == "zeros" else padding_mode)

    @property
    def span(self) -> Pair:
        """The height and the width that it covers."""
        return pair([(taps - 1) * step + 1 for taps, step in zip(self.size, self.dilation, strict=True)])


@dataclass(eq=False, repr=False)
class Filters:
    """A layer's weights, as (outputs, height, width, inputs): real ones, or one bit each that is set for -1."""

    values: Tensor
    inputs: int
    arranged: dict[Any, Tensor] = field(default_factory=dict)  # for each kernel that has run them

    @classmethod
    def of(cls, weight: Tensor, *, as_signs: bool) -> "Filters":
        """From the weight of a `Conv2d` or a `Linear`."""
        values = (weight if weight.ndim == 4 else weight[..., None, None]).detach().permute(0, 2, 3, 1)
        return cls(packed(values) if as_signs else values.clone(), weight.shape[1])

    @property
    def are_signs(self) -> bool:
        return self.values.dtype == torch.uint8

    def in_float(self) -> Tensor:
        """As (outputs, inputs, height, width)."""
        return (unpacked(self.values, self.inputs) if self.are_signs else self.values).permute(0, 3, 1, 2)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "arranged": {}}


@dataclass(eq=False)
class Conv(Op):
    """A convolution with no bias, or a Linear layer on features."""

    filters: Filters
    window: Window = field(default_factory=Window)

    def __call__(self, x: Tensor) -> Tensor:
        if x.ndim == 2:
            return self(x[..., None, None]).flatten(1)
        window = self.window
        padded = functional.pad(x, window.padding, window.padding_mode)
        return functional.conv2d(padded, self.filters.in_float(), None, window.stride, 0, window.dilation)

    def output_shape(self, shape: Shape) -> Shape:
        window, (left, right, top, bottom) = self.window, self.window.padding
        sides = zip(shape[2:], (top + bottom, left + right), window.span, window.stride, strict=False)
        return shape[0], len(self.filters.values), *((n + extra - span) // step + 1 for n, extra, span, step in sides)


def scale_and_bias(weight: Tensor, bias: Tensor | None, *, as_signs: bool) -> Affine:
    """What follows the `Conv` of a layer's `Filters`."""
    scale = weight.detach().abs().flatten(1).median(1).values if as_signs else torch.ones(len(weight))
    return Affine(scale, torch.zeros(len(weight)) if bias is None else bias.detach().clone())


def window_of(layer: nn.Conv2d | nn.Linear) -> Window:
    """The pixels that a layer reads."""
    if isinstance(layer, nn.Linear):
        return Window()
    return Window.of(layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.padding_mode)


def packed(signs: Tensor) -> Tensor:
    """Eight of the last dimension to a byte, the first in the lowest bit, which is set for a negative value."""
    return torch.from_numpy(np.ascontiguousarray(np.packbits((signs < 0).numpy(), axis=-1, bitorder="little")))


def unpacked(bits: Tensor, count: int) -> Tensor:
    """The inverse of `packed`, as -1 and 1."""
    return (
        torch.from_numpy(np.unpackbits(bits.numpy(), axis=-1, count=count, bitorder="little")).float().mul_(-2).add_(1)
    )
