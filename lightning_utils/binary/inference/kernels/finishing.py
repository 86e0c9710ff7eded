"""The fused operations on a pixel's sums: in registers, a vector of channels at a time."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from lightning_utils.binary.inference.kernels.code import F32, I1, I8, I64, Code, Value, filled, vector
from lightning_utils.binary.inference.kernels.machine import Machine
from lightning_utils.binary.inference.ops import Add, Affine, Clamp, Op, PadChannels, Pool, PReLU, Sign

Kind = tuple[Any, ...]  # all that the code depends on of an operation: its class, and then its options
Row = Callable[[Value], tuple[Value, Value | None]]  # for a place in the pooling window: its values, and their baseline


def kind_of(op: Op) -> Kind:
    """Operations of one kind differ only in their constants, and share their code."""
    if isinstance(op, Pool):
        return Pool, op.is_max, math.prod(op.size)
    return type(op), *(vars(op).values() if isinstance(op, Clamp | Sign | PadChannels) else ())


@dataclass(frozen=True)
class Recipe:
    """The operations of a step: a `trunk`, whose result may be kept, and from its end `branches` that end in signs."""

    channels: int
    trunk: tuple[Kind, ...]
    keeps_floats: bool
    branches: tuple[tuple[Kind, ...], ...]

    @property
    def window(self) -> int:
        """The pixels that are pooled into one."""
        return next((kind[2] for kind in self.trunk if kind[0] is Pool), 1)

    @property
    def tensors(self) -> int:
        """The number of shortcuts and outputs."""
        return self.trunk.count((Add,)) + self.keeps_floats + len(self.branches)


class Finishing:
    """Writes the code of a `Recipe`."""

    def __init__(
        self, code: Code, machine: Machine, recipe: Recipe, given: Mapping[str, Value], tensors: Sequence[Value]
    ) -> None:
        self.code, self.recipe, self.given, self.tensors = code, recipe, given, tensors
        self.lanes = max(machine.width // 4, 8)  # the signs of a vector fill whole bytes

    def finish(self, pixel: Value, image: Value, row: Row, sum_type: ir.Type = F32) -> None:
        """Finish all channels of one output pixel."""
        code, (vectors, rest) = self.code, divmod(self.recipe.channels, self.lanes)
        rows = [row(I64(place)) for place in range(self.recipe.window)]
        if vectors:
            with code.loop(vectors) as index:
                _Vector(self, pixel, image, code.mul(index, I64(self.lanes)), self.lanes).finish(rows, sum_type)
        if rest:
            _Vector(self, pixel, image, I64(vectors * self.lanes), rest).finish(rows, sum_type)


class _Vector:
    """So many `lanes` of one pixel, from the `channel` on. It takes constants and tensors in the recipe's order."""

    def __init__(self, owner: Finishing, pixel: Value, image: Value, channel: Value, lanes: int) -> None:
        self.code, self.recipe, self.given = owner.code, owner.recipe, owner.given
        self.pixel, self.image, self.channel, self.kind = pixel, image, channel, vector(F32, lanes)
        self._tensors, self._constants = iter(owner.tensors), itertools.count()

    def finish(self, rows: Sequence[tuple[Value, Value | None]], sum_type: ir.Type) -> None:
        values, padding = [self._start(*row, sum_type) for row in rows], (0, 0)
        for op, *options in self.recipe.trunk:
            if op is Pool:
                values = [self._pooled(values, is_max=options[0])]
            elif op is PadChannels:
                padding = options[0], options[1]
            else:
                values = self._apply(op, options, values)
        if self.recipe.keeps_floats:
            self.code.write(values[0], self._in_next_tensor(sum(padding)), 4 * padding[0])
        for *kinds, (_, of_zero) in self.recipe.branches:
            branch = values
            for op, *options in kinds:
                branch = self._apply(op, options, branch)
            self._write_signs(branch[0], of_zero)

    def _start(self, address: Value, baseline: Value | None, sum_type: ir.Type) -> Value:
        code = self.code
        if baseline is None:
            return code.read(self.kind, code.at(address, (self.channel, 4)))
        counts = code.read(vector(sum_type, self.kind.count), code.at(address, (self.channel, sum_type.width // 8)))
        mismatches = code.sitofp(code.zext(counts, vector(ir.IntType(32), self.kind.count)), self.kind)
        return code.multiply_add(
            mismatches, filled(self.kind, -2), code.read(self.kind, code.at(baseline, (self.channel, 4)))
        )

    def _next_constant(self) -> Value:
        address = self.code.at(self.given["constants"], (self.channel, 4))
        return self.code.read(self.kind, address, 4 * self.recipe.channels * next(self._constants))

    def _in_next_tensor(self, more_channels: int = 0) -> Value:
        return self.code.at(
            next(self._tensors), (self.pixel, 4 * (self.recipe.channels + more_channels)), (self.channel, 4)
        )

    def _apply(self, op: type[Op], options: Sequence[Any], values: list[Value]) -> list[Value]:
        """As in torch, a NaN stays one."""
        code = self.code
        if op is Affine:
            gain, offset = self._next_constant(), self._next_constant()
            return [code.multiply_add(x, gain, offset) for x in values]
        if op is PReLU:
            slope, zero = self._next_constant(), filled(self.kind, 0)
            return [code.select(code.fcmp_ordered(">", x, zero), x, code.fmul(x, slope)) for x in values]
        if op is Add:
            return [code.fadd(values[0], code.read(self.kind, self._in_next_tensor()))]
        for beyond, limit in zip("<>", options, strict=True):  # a Clamp
            if math.isfinite(limit):
                bound = filled(self.kind, limit)
                values = [code.select(code.fcmp_ordered(beyond, x, bound), bound, x) for x in values]
        return values

    def _pooled(self, values: list[Value], *, is_max: bool) -> Value:
        code, (result, *others) = self.code, values
        for x in others:
            if is_max:
                larger = code.select(code.fcmp_ordered(">", x, result), x, result)
                result = code.select(code.fcmp_unordered("uno", x, x), x, larger)
            else:
                result = code.fadd(result, x)
        return result if is_max else code.fmul(result, filled(self.kind, 1 / len(values)))

    def _write_signs(self, x: Value, of_zero: int | None) -> None:
        code, zero = self.code, filled(self.kind, 0)
        address = code.at(next(self._tensors), (self.pixel, -(-self.recipe.channels // 8)))
        negative = code.fcmp_unordered("<=" if of_zero == -1 else "<", x, zero)
        code.write(self._as_bits(negative), code.add(address, code.lshr(self.channel, I64(3))))
        if of_zero:
            return
        if of_zero is None:
            size = code.intrinsic(f"fabs.v{self.kind.count}f32", self.kind, x)
            strays = self._as_bits(code.fcmp_unordered("!=", size, filled(self.kind, 1)))
        else:
            strays = self._as_bits(code.fcmp_unordered("==", x, zero))
        with code.if_then(code.icmp_unsigned("!=", strays, strays.type(0)), likely=False):
            code.write(I8(1), code.add(self.given["strays"], self.image))

    def _as_bits(self, flags: Value) -> Value:
        """An integer of whole bytes, with zeros beyond the lanes."""
        lanes = self.kind.count
        bits = -(-lanes // 8) * 8
        whole = self.code.pick(flags, ir.Constant(vector(I1, lanes), None), [min(i, lanes) for i in range(bits)])
        return self.code.bitcast(whole, ir.IntType(bits))
