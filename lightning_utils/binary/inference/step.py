"""A fused step: a convolution or a map, the operations that follow it, and the floats and signs that it writes."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_utils._requirements import import_extra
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

_MOST_PLANS = 32
_LEAST_FOR_A_THREAD = 20_000  # in the units of `_Plan.work`, about ten microseconds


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
    arguments: bytes  # those of the kernel's that are the same in each call
    tables: tuple[Any, ...]  # which the arguments point to


@dataclass(eq=False)
class Step:
    """Calling it with its input and its shortcuts returns the floats, if it keeps them, and then each branch's Bits.

    Args:
        channels: Those that the operations work on.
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
    def _to_the_trunks_end(self) -> list[Op]:
        return [self.conv, *self.trunk] if self.conv else self.trunk

    def __repr__(self) -> str:
        chains = self._to_the_trunks_end, *self.branches
        trunk, *branches = (" > ".join(type(op).__name__ for op in ops) for ops in chains)
        return f"Step({trunk}: {', '.join(['floats'] * self.keeps_floats + branches)})"

    def __call__(self, source: Any, *shortcuts: Tensor) -> list[Any]:
        images, size = source.shape[0], source.shape[1:]
        plan = self._plans.get(size) or self._plan(size)
        shape, is_bits = (images, *plan.shape), isinstance(source, Bits)
        if any(each.shape != shape for each in shortcuts):
            raise OtherInputError("a shortcut is broadcast")
        data, tensors = source.data if is_bits else _channels_last(source), [_channels_last(x) for x in shortcuts]
        redone = sorted(source.strays) if is_bits else []
        exact = self.in_float(source.in_float(redone), *(each[redone] for each in shortcuts)) if redone else None
        outputs = [torch.empty(images, *plan.bits_shape, dtype=torch.uint8, device="cpu") for _ in self.branches]
        if self.keeps_floats:
            outputs.insert(0, tensors[0] if self.overwrites_shortcut else self._new_floats(shape, plan.strides))
        strays = self._run(plan, images, data, tensors + outputs)
        results: list[Any] = outputs[: self.keeps_floats] + [Bits(x, shape, {}) for x in outputs[self.keeps_floats :]]
        if exact is not None:
            self._correct(results, redone, exact)
        if others := sorted(set(strays) - set(redone)):
            if self.keeps_floats:
                self._correct(results, others, results[0][others])
            else:
                inputs = source.in_float(others) if is_bits else source[others]
                self._correct(results, others, self.in_float(inputs, *(each[others] for each in shortcuts)))
        return results

    def in_float(self, x: Tensor, *shortcuts: Tensor) -> Tensor:
        """The trunk's result, by plain torch."""
        remaining = iter(shortcuts)
        for op in self._to_the_trunks_end:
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

    @staticmethod
    def _run(plan: _Plan, images: int, data: Tensor, tensors: Sequence[Tensor]) -> list[int]:
        """Run the kernel, and return the images that had a stray sign."""
        if not (total := images * plan.pixels):
            return []
        parts = max(min(torch.get_num_threads(), total * plan.work // _LEAST_FOR_A_THREAD, total), 1)
        size = parts * plan.kernel.scratch_size
        scratch = torch.zeros(size + images, dtype=torch.uint8, device="cpu")
        start = scratch.data_ptr()
        head = struct.pack("5q", parts, total, data.data_ptr(), start, start + size)
        plan.kernel.run(
            parts, head + plan.arguments + struct.pack(f"{len(tensors)}q", *(x.data_ptr() for x in tensors))
        )
        return np.flatnonzero(scratch.numpy()[size:]).tolist() if plan.kernel.recipe.may_stray else []

    def _plan(self, size: Shape) -> _Plan:
        shape = (0, *size)
        for op in self._to_the_trunks_end:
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
            struct.pack("7q", pixels, math.prod(size[1:]), *(0 if x is None else x.data_ptr() for x in tables)),
            tables,
        )
        # Other threads keep the dict, and so the tables, that they have.
        self._plans = {**(self._plans if len(self._plans) < _MOST_PLANS else {}), size: plan}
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
    if (weights := filters.arranged.get(product)) is None:
        rows = filters.values.flatten(1).contiguous().numpy().view(np.uint8)
        rows = np.pad(rows, [(0, product.padded_outputs - len(rows)), (0, product.patch_size - rows.shape[1])])
        ordered = np.ascontiguousarray(product.arrange(rows)).reshape(-1).view(np.uint8)
        # The copy starts at a cache line, so that no vector straddles two.
        weights = filters.arranged[product] = torch.from_numpy(ordered).clone()
    return weights
