"""The operations that the engine knows, whatever code they were written in. Calling one computes it with plain torch.

They work on maps of shape (N, C, H, W), or on features of shape (N, C).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

Pair = tuple[int, int]
Shape = tuple[int, ...]
CURVES: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "hardswish": functional.hardswish,
    "hardsigmoid": functional.hardsigmoid,
    "pixels": lambda x: x / 255,
}


class OtherInputError(Exception):
    """A call differs from the example in a way that the traced network does not cover."""


def pair(value: Any) -> Pair:
    """A layer's option for the height and for the width."""
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


class Op:
    """The base of these operations."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        """The shape of the result, from those of the inputs."""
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
        shape = -1, *[1] * (x.ndim - 2)
        return x * self.gain.view(shape) + self.offset.view(shape)

    def then(self, other: "Affine") -> "Affine":
        """Both as one."""
        return Affine(self.gain * other.gain, self.offset * other.gain + other.offset)


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class Curve(Op):
    """One of `CURVES`."""

    name: str

    def __call__(self, x: Tensor) -> Tensor:
        return CURVES[self.name](x)


@dataclass(frozen=True)
class Combine(Op):
    """The sum or the product with a shortcut of the same shape, or with a gate of one pixel."""

    is_sum: bool

    def __call__(self, x: Tensor, other: Tensor) -> Tensor:
        return x + other if self.is_sum else x * other

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        if others[0] not in (shape, (*shape[:2], *[1] * len(shape[2:]))):
            raise OtherInputError("a shortcut is broadcast")
        return shape


class Encode(Op):
    """Gives the integers that a `Conv` takes. They are stored as codes from 0 to `top`, less the `zero_point`."""

    zero_point: int
    top: int


@dataclass(frozen=True)
class Sign(Encode):
    """-1 below zero, 1 above it, and `of_zero` at zero. With None it only checks that its input is signs."""

    of_zero: int | None
    meets_zeros: bool = False  # if not, and it does all the same, that image is run again as if this were set
    is_total: bool = False  # whether the model's code is this sign at any size too, and gives -1 for NaN

    zero_point, top = 1, 2
    LARGEST = 2.0**20  # beyond which `x + (sign(x) - x)` is soon no sign

    def __call__(self, x: Tensor) -> Tensor:
        if not self.of_zero:
            return x if self.of_zero is None else x.sign()
        return torch.where(x >= 0 if self.of_zero == 1 else x > 0, 1.0, -1.0)


@dataclass(eq=False)
class Round(Encode):
    """`round(clamp(x * gain, low, high))`, with ties to the even."""

    gain: Tensor
    low: int
    high: int

    def __post_init__(self) -> None:
        self.zero_point = max(-self.low, 0)  # padding needs a code for 0
        self.top = max(self.high, 0) + self.zero_point

    def __call__(self, x: Tensor) -> Tensor:
        return (x * self.gain.view(-1, *[1] * (x.ndim - 2))).clamp(self.low, self.high).round()


class Pooling(Op):
    """The maximum or the mean of each window."""

    is_max: bool

    def windows(self, axis: int, length: int) -> np.ndarray:
        """A row for each window along the height or the width: its start, its end, and what a mean divides by."""
        raise NotImplementedError

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        return *shape[:2], *(len(self.windows(axis, length)) for axis, length in enumerate(shape[2:]))


@dataclass(frozen=True)
class Pool(Pooling):
    """With windows of a fixed size. With one of a single pixel it is a strided slice."""

    is_max: bool = True
    size: Pair = (1, 1)
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    ceil_mode: bool = False
    counts_padding: bool = True

    def __call__(self, x: Tensor) -> Tensor:
        if self.is_max:
            return functional.max_pool2d(x, self.size, self.stride, self.padding, ceil_mode=self.ceil_mode)
        return functional.avg_pool2d(x, self.size, self.stride, self.padding, self.ceil_mode, self.counts_padding)

    def windows(self, axis: int, length: int) -> np.ndarray:
        size, stride, padding = self.size[axis], self.stride[axis], self.padding[axis]
        last = length + padding - size + (stride - 1) * self.ceil_mode
        starts = np.arange(-padding, min(last + 1, length), stride)  # no window starts beyond the map
        ends = np.minimum(starts + size, length + padding)
        inside = np.maximum(starts, 0), np.minimum(ends, length)
        return np.stack([*inside, ends - starts if self.counts_padding else inside[1] - inside[0]], 1)


@dataclass(frozen=True)
class AdaptivePool(Pooling):
    """With a fixed size of the result, which is one pixel for global pooling."""

    is_max: bool
    size: Pair = (1, 1)

    def __call__(self, x: Tensor) -> Tensor:
        return (functional.adaptive_max_pool2d if self.is_max else functional.adaptive_avg_pool2d)(x, self.size)

    def windows(self, axis: int, length: int) -> np.ndarray:
        edges, count = np.arange(self.size[axis] + 1) * length, self.size[axis]
        starts, ends = edges[:-1] // count, -(-edges[1:] // count)
        return np.stack([starts, ends, ends - starts], 1)


class Move(Op):
    """Only puts values in other places."""


@dataclass(frozen=True)
class Concat(Move):
    """The channels of its inputs side by side, with channels of zeros `before` and `after` them."""

    before: int = 0
    after: int = 0

    def __call__(self, *maps: Tensor) -> Tensor:
        return functional.pad(torch.cat(maps, 1), (0, 0) * (maps[0].ndim - 2) + (self.before, self.after))

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        if any((other[0], other[2:]) != (shape[0], shape[2:]) for other in others):
            raise OtherInputError("maps of different sizes are joined")
        return shape[0], self.before + sum(each[1] for each in (shape, *others)) + self.after, *shape[2:]


@dataclass(frozen=True)
class Flatten(Move):
    """All of an image as features or, `as_map`, as the channels of one pixel."""

    as_map: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        return x.reshape(self.output_shape(x.shape))

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        flat = shape[0], math.prod(shape[1:])
        return (*flat, 1, 1) if self.as_map else flat


@dataclass(frozen=True)
class Window:
    """Which pixels a convolution reads. The padding is left, right, top and bottom, as for `functional.pad`."""

    size: Pair = (1, 1)
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: tuple[int, ...] = (0, 0, 0, 0)
    padding_mode: str = "constant"

    @classmethod
    def of(cls, size: Any, stride: Any, padding: Any, dilation: Any) -> "Window":
        """From the options of `conv2d`."""
        size, dilation = pair(size), pair(dilation)
        if isinstance(padding, str):
            totals = [step * (taps - 1) * (padding == "same") for step, taps in zip(dilation, size, strict=True)]
        else:
            totals = [2 * side for side in pair(padding)]
        sides = tuple(side for total in reversed(totals) for side in (total // 2, total - total // 2))
        return cls(size, pair(stride), dilation, sides)

    @property
    def span(self) -> Pair:
        """The height and the width that it covers."""
        return pair([(taps - 1) * step + 1 for taps, step in zip(self.size, self.dilation, strict=True)])

    def sides(self, axis: int) -> Pair:
        """The padding before and after the height or the width."""
        return pair(self.padding[2 - 2 * axis : 4 - 2 * axis])


@dataclass(eq=False, repr=False)
class Conv(Op):
    """A convolution with no bias, or a Linear layer on features.

    Args:
        weight: As (outputs, inputs of a group, height, width). It is of integers only behind an `Encode`.
    """

    weight: Tensor
    window: Window = field(default_factory=Window)
    groups: int = 1

    def __call__(self, x: Tensor) -> Tensor:
        if x.ndim == 2:
            return self(x[..., None, None]).flatten(1)
        window, exact = self.window, torch.float32 if self.integers is None else torch.float64
        padded, weight = functional.pad(x, window.padding, window.padding_mode).to(exact), self.weight.to(exact)
        return functional.conv2d(padded, weight, None, window.stride, 0, window.dilation, self.groups).float()

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        window = self.window
        if shape[1] != self.weight.shape[1] * self.groups:
            raise OtherInputError("the channels differ")
        sides = ((n + sum(window.sides(i)) - window.span[i]) // window.stride[i] + 1 for i, n in enumerate(shape[2:]))
        return shape[0], len(self.weight), *sides

    @cached_property
    def integers(self) -> range | None:
        """The shortest range that holds all of the weights, unless they are real."""
        if self.weight.is_floating_point():
            return None
        low, high = int(self.weight.min()), int(self.weight.max())
        return range(low, high + 1, 2 if bool((self.weight & 1).all()) else 1)
