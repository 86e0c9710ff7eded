"""One fused step as a function: for a chunk of pixels at a time, gather the patches, multiply, and finish the sums.

A chunk's sums stay in the cache, so no map is written before the step's last operation. The code depends on the
channels and the kinds of operation, but on no image size and no weight: those come in tables.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from llvmlite import ir

from lightning_utils.binary.inference.kernels.code import I8, I64, Code, Value
from lightning_utils.binary.inference.kernels.finishing import Finishing, Recipe
from lightning_utils.binary.inference.kernels.machine import Compiled, Machine
from lightning_utils.binary.inference.kernels.products import Product, product_for, rounded_up

# What a call passes, each as an `int64`. The addresses of the shortcuts and then of the outputs follow.
ARGUMENTS = (
    "parts",  # into how many the work is cut
    "total",  # output pixels of all images
    "input",
    "scratch",
    "strays",  # a byte for each image, which is set if a sign was not -1 or 1
    "pixels",  # output pixels of an image
    "area",  # its input pixels
    "sources",  # for each output pixel, place in its pooling window and tap: the input pixel, or -1 for padding
    "borders",  # for each output pixel and place: its row of `baselines`
    "baselines",  # for each pattern of padded taps: the sums if no bit differed. Padding is read as +1
    "weights",
    "constants",  # a row of channels for each constant of the operations
)
_CHUNK = 48  # patches, which share each block of weights while that is in the cache
_SLACK = 64  # bytes beyond each part of the scratch, which a vector may run into


@dataclass(frozen=True)
class Layer:
    """What a kernel's code depends on of its convolution."""

    inputs: int
    taps: int
    of_signs: bool

    @property
    def pixel_size(self) -> int:
        """The bytes of an input pixel."""
        return -(-self.inputs // 8) if self.of_signs else 4 * self.inputs


class Kernel:
    """The compiled code for a `recipe`, which starts from the sums of a `layer` or, without one, from a map."""

    def __init__(self, machine: Machine, layer: Layer | None, recipe: Recipe) -> None:
        self.machine, self.layer, self.recipe = machine, layer, recipe
        self.product: Product | None = None
        self.chunk, self.scratch_size = _CHUNK, 0
        if layer is not None:
            product = product_for(machine, layer.taps * layer.pixel_size, recipe.channels, of_signs=layer.of_signs)
            self.product, whole = product, product.rows // math.gcd(product.rows, recipe.window)
            self.chunk = max(_CHUNK // recipe.window // whole, 1) * whole
            sizes = product.patch_size, product.padded_outputs * product.sum_size, product.scratch_size
            self._sizes = [rounded_up(self.chunk * recipe.window * size + _SLACK, 64) for size in sizes]
            self.scratch_size = sum(self._sizes)
        self.run = Compiled(self._module(), machine)

    def _module(self) -> ir.Module:
        function = ir.Function(module := ir.Module(), ir.FunctionType(ir.VoidType(), [I64] * 3), "kernel")
        function.attributes.add("nounwind")
        self._code = code = Code(function.append_basic_block())
        first_part, end_part, arguments = function.args
        values = [code.read(I64, arguments, 8 * i) for i in range(len(ARGUMENTS) + self.recipe.tensors)]
        self._given: dict[str, Any] = dict(zip(ARGUMENTS, values, strict=False))
        self._finishing = Finishing(code, self.machine, self.recipe, self._given, values[len(ARGUMENTS) :])
        with code.loop(code.sub(end_part, first_part)) as index:
            part, total = code.add(first_part, index), self._given["total"]
            start, stop = (code.sdiv(code.mul(x, total), self._given["parts"]) for x in (part, code.add(part, I64(1))))
            scratch = code.at(self._given["scratch"], (part, self.scratch_size))
            if self.product is None:
                self._from_a_map(start, code.sub(stop, start))
            else:
                with code.loop(code.sdiv(code.at(stop, (start, -1), (self.chunk - 1, 1)), I64(self.chunk))) as chunk:
                    begin = code.at(start, (chunk, self.chunk))
                    self._from_sums(self.product, begin, code.smaller(self.chunk, code.sub(stop, begin)), scratch)
        code.ret_void()
        del self._code, self._given, self._finishing
        return module

    @contextmanager
    def _each_pixel(self, begin: Value, count: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Loop over `count` output pixels: the number of the round, the image, and the pixel within it."""
        code, pixels = self._code, self._given["pixels"]
        position = [code.sdiv(begin, pixels), code.srem(begin, pixels)]
        with code.loop(count, position) as index:
            image, pixel = position
            yield index, image, pixel
            is_last = code.icmp_signed("==", following := code.add(pixel, I64(1)), pixels)
            position[:] = code.add(image, code.zext(is_last, I64)), code.select(is_last, I64(0), following)

    def _from_a_map(self, begin: Value, count: Value) -> None:
        code, given, window = self._code, self._given, self.recipe.window
        with self._each_pixel(begin, count) as (index, image, pixel):

            def row(place: Value) -> tuple[Value, None]:
                source = code.read_index(code.at(given["sources"], (pixel, 4 * window), (place, 4)))
                in_batch = code.at(source, (image, given["area"]))
                return code.at(given["input"], (in_batch, 4 * self.recipe.channels)), None

            self._finishing.finish(code.add(begin, index), image, row)

    def _from_sums(self, product: Product, begin: Value, count: Value, patches: Value) -> None:
        code, given, window = self._code, self._given, self.recipe.window
        sums = code.add(patches, I64(self._sizes[0]))
        self._gather(product, begin, count, patches)
        groups = code.sdiv(code.at(product.rows - 1, (count, window)), I64(product.rows))
        product.multiply(code, patches, groups, given["weights"], sums, code.add(sums, I64(self._sizes[1])))
        with self._each_pixel(begin, count) as (index, image, pixel):

            def row(place: Value) -> tuple[Value, Value | None]:
                address = code.at(sums, (code.at(place, (index, window)), product.padded_outputs * product.sum_size))
                if not (self.layer and self.layer.of_signs):
                    return address, None
                border = code.read_index(code.at(given["borders"], (pixel, 4 * window), (place, 4)))
                return address, code.at(given["baselines"], (border, 4 * self.recipe.channels))

            self._finishing.finish(code.add(begin, index), image, row, product.sum_type)

    def _gather(self, product: Product, begin: Value, count: Value, patches: Value) -> None:
        """Copy each patch's pixels side by side. The scratch comes as zeros, which the patches' ends keep."""
        assert self.layer is not None
        code, given, window = self._code, self._given, self.recipe.window
        taps, size = self.layer.taps, self.layer.pixel_size
        zeros = ir.GlobalVariable(code.module, ir.ArrayType(I8, size), "zeros")
        zeros.initializer, zeros.linkage, zeros.global_constant = ir.Constant(zeros.value_type, None), "private", True
        padding, unrolled = code.ptrtoint(zeros, I64), taps if taps <= 9 else 1
        with self._each_pixel(begin, count) as (index, image, pixel), code.loop(window) as place:
            first = code.at(given["input"], (code.mul(image, given["area"]), size))
            with code.loop(taps // unrolled) as tap:
                sources = code.at(given["sources"], (pixel, 4 * window * taps), (place, 4 * taps), (tap, 4))
                patch = code.at(patches, (code.at(place, (index, window)), product.patch_size), (tap, size))
                for step in range(unrolled):
                    source = code.read_index(sources, 4 * step)
                    address = code.select(
                        code.icmp_signed("<", source, I64(0)), padding, code.at(first, (source, size))
                    )
                    code.copy(address, code.add(patch, I64(step * size)), size)


kernel_for = cache(Kernel)
