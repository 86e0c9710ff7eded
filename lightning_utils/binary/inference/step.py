"""A fused step: a convolution or a map, the operations that follow it, and the floats and signs that it writes."""

import ctypes
import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_utils._common.requirements import import_extra
from lightning_utils.binary.inference.geometry import geometry_of
from lightning_utils.binary.inference.ops import (
    Add,
    Conv,
    Filters,
    Op,
    OtherInputError,
    Pool,
    Shape,
    Window,
    packed,
    pair,
    unpacked,
)

if TYPE_CHECKING:
    from lightning_utils.binary.inference.kernels.kernel import Kernel
    from lightning_utils.binary.inference.kernels.products import Product

_MOST_CACHED_PLANS = 32
_CACHE_LINE = 64  # bytes
_NO_BYTES = torch.empty(0, dtype=torch.uint8, device="cpu")
_LEAST_WORK_FOR_A_THREAD = 20_000  # in the units of `_Plan.work`, about ten microseconds


class Bits(NamedTuple):
    """Signs, with eight channels to a byte and the channels last.

    Where an image has other values than -1 and 1, as the 0 of `torch.sign`, `strays` has its number and its floats.
    """

    data: Tensor
    shape: Shape
    strays: dict[int, Tensor]

    def in_float(self, images: Sequence[int]) -> Tensor:
        """The values of some images."""
        values = unpacked(self.data[images], self.shape[1]).movedim(-1, 1)
        return torch.stack([self.strays.get(image, each) for image, each in zip(images, values, strict=True)])


class _Plan(NamedTuple):
    """What a step needs for inputs of one size."""

    kernel: "Kernel"
    shape: Shape  # of an image of the output
    strides: Shape  # of the output, which has its channels last
    bits_shape: Shape
    pixels: int
    work: int  # for each output pixel
    arguments: tuple[int, ...]  # those of the kernel's that are the same in each call
    tables: tuple[Any, ...]  # which the arguments point to

    def run(self, images: int, data: Tensor, tensors: list[Tensor]) -> list[int]:
        """Run the kernel on the input `data`, with the shortcuts and outputs. Return the images with a stray sign."""
        total = images * self.pixels
        parts = min(torch.get_num_threads(), total * self.work // _LEAST_WORK_FOR_A_THREAD or 1, total)
        # A byte for each image, and from the next cache line on the kernel's scratch.
        memory = bytearray(images + _CACHE_LINE + parts * self.kernel.scratch_size)
        strays = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        scratch = (strays + images + _CACHE_LINE) & -_CACHE_LINE
        addresses = [parts, total, data.data_ptr(), scratch, strays, *self.arguments, *map(Tensor.data_ptr, tensors)]
        self.kernel.run(parts, array("q", addresses).tobytes())
        return [image for image in range(images) if memory[image]] if any(memory[:images]) else []


@dataclass(eq=False)
class Step:
    """Calling it with its input and its shortcuts returns the floats, if it keeps them, and then each branch's Bits.

    Args:
        channels: The number of channels that the operations work on.
        conv: The convolution, whose input is Bits if it is binary. Without one, the input is a map.
        trunk: The operations that follow.
        keeps_floats: Whether their result is needed as it is.
        branches: Further operations on that result, which each end in a Sign.
        overwrites_shortcut: The first shortcut is needed no longer, so the floats take its place.
    """

    channels: int
    conv: Conv | None = None
    trunk: list[Op] = field(default_factory=list)
    keeps_floats: bool = True
    branches: list[list[Op]] = field(default_factory=list)
    overwrites_shortcut: bool = False

    def __post_init__(self) -> None:
        self._plans: dict[Shape, _Plan] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_plans": {}}

    @property
    def is_binary(self) -> bool:
        """Whether it multiplies bits."""
        return self.conv is not None and self.conv.filters.are_signs

    @property
    def _conv_and_trunk(self) -> list[Op]:
        return [self.conv, *self.trunk] if self.conv else self.trunk

    def __repr__(self) -> str:
        chains = self._conv_and_trunk, *self.branches
        trunk, *branches = (" > ".join(type(op).__name__ for op in ops) for ops in chains)
        return f"Step({trunk}: {', '.join(['floats'] * self.keeps_floats + branches)})"

    def __call__(self, source: Any, *shortcuts: Tensor) -> list[Any]:
        if isinstance(source, Bits) and source.strays:
            return self._with_stray_inputs(source, shortcuts)
        results, strays = self._run(source, shortcuts)
        if strays:
            self._correct(results, strays, self._trunk_of(strays, results, source, shortcuts))
        return results

    def _with_stray_inputs(self, source: Bits, shortcuts: Sequence[Tensor]) -> list[Any]:
        """Compute the images with stray signs in float. That comes first, as the kernel may overwrite a shortcut."""
        images = sorted(source.strays)
        _check_shapes(shortcuts, (source.shape[0], *self._plan_for(source.shape[1:]).shape))
        exact = self.in_float(source.in_float(images), *(each[images] for each in shortcuts))
        results, strays = self._run(source, shortcuts)
        self._correct(results, images, exact)
        if others := sorted(set(strays) - set(images)):
            self._correct(results, others, self._trunk_of(others, results, source, shortcuts))
        return results

    def _trunk_of(self, images: list[int], results: list[Any], source: Any, shortcuts: Sequence[Tensor]) -> Tensor:
        """The trunk's floats for some images: from the results if it keeps them, and otherwise computed again."""
        if self.keeps_floats:
            return results[0][images]
        inputs = source.in_float(images) if isinstance(source, Bits) else source[images]
        return self.in_float(inputs, *(each[images] for each in shortcuts))

    def in_float(self, x: Tensor, *shortcuts: Tensor) -> Tensor:
        """The trunk's result, by plain torch."""
        remaining = iter(shortcuts)
        for op in self._conv_and_trunk:
            x = op(x, next(remaining)) if isinstance(op, Add) else op(x)
        return x

    def _correct(self, results: list[Any], images: list[int], trunk: Tensor) -> None:
        """Replace what the kernel has written for some images by what follows from their exact `trunk`."""
        if self.keeps_floats:
            results[0][images] = trunk
        for bits, branch in zip(results[self.keeps_floats :], self.branches, strict=True):
            signs = Step(self.channels, trunk=branch).in_float(trunk)
            bits.data[images] = packed(signs.movedim(1, -1))
            bits.strays.update({image: x for image, x in zip(images, signs, strict=True) if (x.abs() != 1).any()})

    def _new_floats(self, shape: Shape, strides: Shape) -> Tensor:
        floats = torch.empty_strided(shape, strides, dtype=torch.float32, device="cpu")
        return floats if shape[1] == self.channels else floats.zero_()

    def _run(self, source: Any, shortcuts: Sequence[Tensor]) -> tuple[list[Any], list[int]]:
        """The kernel's results, and the images in which it met a stray sign. Python's overhead matters here."""
        whole = source.shape
        plan = self._plan_for(whole[1:])
        _check_shapes(shortcuts, shape := (whole[0], *plan.shape))
        data = source.data if isinstance(source, Bits) else _channels_last(source)
        tensors = [*map(_channels_last, shortcuts)]
        results: list[Any] = []
        if self.keeps_floats:
            tensors.append(tensors[0] if self.overwrites_shortcut else self._new_floats(shape, plan.strides))
            results.append(tensors[-1])
        for _ in self.branches:
            tensors.append(_NO_BYTES.new_empty(whole[0], *plan.bits_shape))
            results.append(Bits(tensors[-1], shape, {}))
        return results, plan.run(whole[0], data, tensors) if whole[0] else []

    def _plan_for(self, size: Shape) -> _Plan:
        if (known := self._plans.get(size)) is not None:
            return known
        shape = (0, *size)
        for op in self._conv_and_trunk:
            if min((shape := op.output_shape(shape))[1:]) < 1:
                raise OtherInputError("the image is too small")
        if (
            size[0] != (self.conv.filters.inputs if self.conv else self.channels)
            or len(size) not in (1, 3)
            or 0 in size
        ):
            raise OtherInputError("the channels differ")
        kernel, conv = self._kernel(), self.conv
        pool = next((op for op in self.trunk if isinstance(op, Pool)), None)
        geometry = geometry_of(pair(size[1:] or 1), conv.window if conv else Window(), pool)
        constants = [x for ops in (self.trunk, *self.branches) for op in ops for x in op.by_channel()]
        tables = (
            torch.from_numpy(geometry.sources),
            torch.from_numpy(geometry.borders),
            _baselines(conv.filters, geometry.patterns) if conv and self.is_binary else None,
            _arranged(conv.filters, kernel.product) if conv and kernel.product else None,
            torch.stack(constants).float() if constants else None,
        )
        pixels, channels, sides = math.prod(shape[2:]), shape[1], shape[2:]
        work = kernel.recipe.window * self.channels * (1 + (kernel.product.size if kernel.product else 0) / 16) / 2
        plan = _Plan(
            kernel,
            shape[1:],
            (pixels * channels, 1, *((sides[1] * channels, channels) if sides else ())),
            (*sides, -(-channels // 8)),
            pixels,
            math.ceil(work),
            (pixels, math.prod(size[1:]), *(0 if x is None else x.data_ptr() for x in tables)),
            tables,
        )
        # The dict is replaced and not edited, so that other threads keep the tables that they are using.
        self._plans = {**(self._plans if len(self._plans) < _MOST_CACHED_PLANS else {}), size: plan}
        return plan

    def _kernel(self) -> "Kernel":
        import_extra("llvmlite", "fast")
        from lightning_utils.binary.inference.kernels import finishing, kernel, machine

        trunk, *branches = (tuple(map(finishing.kind_of, ops)) for ops in (self.trunk, *self.branches))
        layer = None
        if (conv := self.conv) is not None:
            layer = kernel.Layer(conv.filters.inputs, math.prod(conv.window.size), conv.filters.are_signs)
        return kernel.kernel_for(
            machine.chosen(), layer, finishing.Recipe(self.channels, trunk, self.keeps_floats, tuple(branches))
        )


def _check_shapes(shortcuts: Sequence[Tensor], shape: Shape) -> None:
    for shortcut in shortcuts:
        if shortcut.shape != shape:
            raise OtherInputError("a shortcut is broadcast")


def _channels_last(x: Tensor) -> Tensor:
    if x.dtype != torch.float32 or not x.is_cpu:
        raise OtherInputError("it is not float32 on the CPU")
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x.contiguous()


def _baselines(filters: Filters, patterns: np.ndarray) -> Tensor:
    """For each pattern of padded taps: the number of weights, less those that the padding has added as +1."""
    set_bits = np.array([byte.bit_count() for byte in range(256)], np.uint8)[filters.values.numpy()]
    by_tap = filters.inputs - 2 * set_bits.sum(3, dtype=np.int64).reshape(len(set_bits), -1)
    return torch.tensor(
        filters.inputs * by_tap.shape[1] - patterns.astype(np.int64) @ by_tap.T, dtype=torch.float32
    ).contiguous()


def _arranged(filters: Filters, product: "Product") -> Tensor:
    """The filters' bytes in the order in which `product` reads them. The result is cached."""
    if (weights := filters.arranged.get(product)) is None:
        rows = filters.values.flatten(1).contiguous().numpy().view(np.uint8)
        rows = np.pad(rows, [(0, product.padded_outputs - len(rows)), (0, product.patch_size - rows.shape[1])])
        ordered = np.ascontiguousarray(product.arrange(rows)).reshape(-1).view(np.uint8)
        # The copy starts at a cache line, so that no vector straddles two.
        weights = filters.arranged[product] = torch.from_numpy(ordered).clone()
    return weights
