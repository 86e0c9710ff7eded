"""The operations after the sums of a pixel: in registers, a vector of channels at a time."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

from llvmlite import ir

from lightning_utils.binary.inference.kernels.code import (
    F32,
    I8,
    I16,
    I32,
    Code,
    Value,
    filled,
    rounded_up,
    vector,
)
from lightning_utils.binary.inference.kernels.curves import CURVES, ROUNDER, clamp, magnitude
from lightning_utils.binary.inference.ops import (
    Affine,
    Clamp,
    Combine,
    Curve,
    Op,
    Pair,
    Pool,
    Pooling,
    PReLU,
    Round,
    Sign,
)

Kind = tuple[Any, ...]  # all that the code depends on of an operation: its class, and then its options
HAS_A_ZERO, HAS_NO_CODE = 0, 1  # an image's two flags: a sign was 0, or a value such as NaN met an `Encode`


def kind_of(op: Op) -> Kind:
    """Operations of one kind differ only in their constants and windows, and share their code."""
    if isinstance(op, Pooling):
        is_small = isinstance(op, Pool) and op.is_max and math.prod(op.size) <= 9
        return (Pooling, op.is_max, op.size) if is_small else (Pooling, op.is_max)  # type: ignore[attr-defined]
    if isinstance(op, Round):
        return Round, op.low, op.high, op.zero_point
    return type(op), *(vars(op).values() if isinstance(op, Clamp | Combine | Curve | Sign) else ())


class Source(NamedTuple):
    """A pixel's window of sums or floats. Without pooling it is one pixel."""

    address: Value
    element: ir.Type
    strides: tuple[Value, Value]  # from row to row, and from column to column
    size: tuple[Value, Value]
    divisor: Value
    pixels: Sequence[Value] = ()  # the addresses of all, if no loop is written for them


def _unrolled(code: Code, source: Source, size: Pair) -> list[Value]:
    """A window that overhangs the map repeats the pixel at its edge, which changes no maximum."""
    rows, columns = (
        [0, *(code.mul(code.smaller(i, code.sub(inside, 1)), stride) for i in range(1, length))]
        for length, inside, stride in zip(size, source.size, source.strides, strict=True)
    )
    return [code.at(source.address, (row, 1), (column, 1)) for row in rows for column in columns]


@dataclass(frozen=True)
class Epilogue:
    """A `trunk`, whose result may be kept, and from its end `branches`, each with the bits in which it is stored.

    It `is_finite` if it starts from integers, has no shortcut and only finite constants. It then looks for no NaN.
    """

    channels: int
    trunk: tuple[Kind, ...] = ()
    keeps_floats: bool = True
    branches: tuple[tuple[int, tuple[Kind, ...]], ...] = ()
    is_finite: bool = False

    @property
    def floats(self) -> int:
        """The number of its shortcuts and outputs that hold floats. Those of the branches follow them."""
        return sum(kind[0] is Combine for kind in self.trunk) + self.keeps_floats

    @property
    def maps(self) -> int:
        return self.floats + len(self.branches)

    @property
    def pooling(self) -> int | None:
        """Its place in the trunk."""
        return next((place for place, kind in enumerate(self.trunk) if kind[0] is Pooling), None)

    def write(
        self, code: Code, lanes: int, source: Source, maps: Sequence[Value], constants: Value, flags: Value
    ) -> None:
        """Finish all channels of one pixel, which lies at these addresses in the `maps`."""
        if self.pooling == 0 and (size := self.trunk[0][2:]):
            source = source._replace(pixels=_unrolled(code, source, *size))
        for channel, count in code.chunks(self.channels, lanes):
            rows = (code.at(constants, (channel, 4), (row, 4 * self.channels)) for row in itertools.count())
            is_finite = self.is_finite or flags is None
            _Vector(code, channel, vector(F32, count), iter(maps), rows, flags, is_finite).finish(self, source)


@dataclass
class _Vector:
    """Some lanes of one pixel, from the `channel` on. It takes maps and constants in the order of the operations."""

    code: Code
    channel: Value
    kind: ir.VectorType
    maps: Iterator[Value]
    constants: Iterator[Value]
    flags: Value
    is_finite: bool

    def finish(self, epilogue: Epilogue, source: Source) -> None:
        trunk, place = epilogue.trunk, epilogue.pooling
        if place is None:
            x = self._through(trunk, self._start(source.address, source.element))
        elif source.pixels:
            x = self._through(trunk[1:], self._largest(source))
        else:
            x = self._through(trunk[place + 1 :], self._pooled(source, trunk[:place], is_max=trunk[place][1]))
        if epilogue.keeps_floats:
            self.code.write(x, self._in_next_map(32))
        for bits, (*kinds, (op, *options)) in epilogue.branches:
            encode = self._signs if op is Sign else self._codes
            self._store(encode(self._through(kinds, x), bits, *options), bits)

    def _sums(self, address: Value, element: ir.Type) -> Value:
        size = {I8: 1, I16: 2}.get(element, 4)
        return self.code.read(vector(element, self.kind.count), self.code.at(address, (self.channel, size)))

    def _start(self, address: Value, element: ir.Type) -> Value:
        x = self._sums(address, element)
        return x if element == F32 else (self.code.uitofp if element == I8 else self.code.sitofp)(x, self.kind)

    def _constant(self) -> Value:
        return self.code.read(self.kind, next(self.constants))

    def _in_next_map(self, bits: int) -> Value:
        return self.code.add(next(self.maps), self.code.lshr(self.code.mul(self.channel, bits), 3))

    def _through(self, kinds: Sequence[Kind], x: Value) -> Value:
        code = self.code
        for op, *options in kinds:
            if op is Affine:
                x = code.fadd(code.fmul(x, self._constant()), self._constant())
            elif op is PReLU:
                x = code.select(code.fcmp_ordered(">", x, filled(self.kind, 0)), x, code.fmul(x, self._constant()))
            elif op is Combine:
                x = (code.fadd if options[0] else code.fmul)(x, code.read(self.kind, self._in_next_map(32)))
            else:
                x = clamp(code, x, *options) if op is Clamp else CURVES[options[0]](code, x)
        return x

    def _largest(self, source: Source) -> Value:
        code, values = self.code, [self._sums(address, source.element) for address in source.pixels]
        if source.element != F32:
            return code.sitofp(reduce(lambda a, b: code.select(code.icmp_signed(">", b, a), b, a), values), self.kind)
        largest = reduce(lambda a, b: code.select(code.fcmp_ordered(">", b, a), b, a), values)
        if self.is_finite:
            return largest
        has_nan = reduce(code.or_, map(partial(code.fcmp_unordered, "uno"), values[::2], [*values[1::2], values[0]]))
        return code.select(has_nan, filled(self.kind, math.nan), largest)

    def _pooled(self, source: Source, before: Sequence[Kind], *, is_max: bool) -> Value:
        """Each row of the window is reduced first, which keeps a large mean accurate."""
        code, nothing = self.code, filled(self.kind, -math.inf if is_max else 0)

        def joined(result: Value, x: Value) -> Value:
            if not is_max:
                return code.fadd(result, x)
            larger = code.select(code.fcmp_ordered(">", x, result), x, result)
            return larger if self.is_finite else code.select(code.fcmp_unordered("uno", x, x), x, larger)

        with code.loop(source.size[0], total := [nothing]) as row:
            start = code.at(source.address, (row, source.strides[0]))
            with code.loop(source.size[1], part := [total[0] if is_max else nothing]) as column:
                x = self._start(code.at(start, (column, source.strides[1])), source.element)
                part[0] = joined(part[0], self._through(before, x))
            total[0] = part[0] if is_max else code.fadd(total[0], part[0])
        if is_max:
            return total[0]
        return code.fdiv(total[0], code.spread(code.sitofp(code.number(source.divisor), F32), self.kind.count))

    def _codes(self, x: Value, bits: int, low: int, high: int, zero_point: int) -> Value:
        code, count = self.code, self.kind.count
        x = code.fmul(x, self._constant())
        if not self.is_finite:
            self._flag(HAS_NO_CODE, code.fcmp_unordered("uno", x, x))
        nearest = code.fadd(clamp(code, x, low, high), filled(self.kind, ROUNDER))
        integers = code.trunc(code.bitcast(nearest, vector(I32, count)), vector(I8, count))
        return code.add(integers, filled(integers.type, zero_point))

    def _signs(self, x: Value, bits: int, of_zero: int | None, meets_zeros: bool, is_total: bool) -> Value:
        """A bit is set for -1."""
        code, zero, codes = self.code, filled(self.kind, 0), vector(I8, self.kind.count)
        relation, size = ("!=", 1.0) if of_zero is None else (">", Sign.LARGEST)
        if of_zero is None or not (self.is_finite or is_total):
            self._flag(HAS_NO_CODE, code.fcmp_unordered(relation, magnitude(code, x), filled(self.kind, size)))
        if bits == 1:
            if of_zero == 0:
                self._flag(HAS_A_ZERO, code.fcmp_ordered("==", x, zero))
            return code.fcmp_unordered("<=" if of_zero == -1 else "<", x, zero)
        first, second = {1: (">=", ">="), -1: (">", ">")}.get(of_zero or 0, (">=", ">"))
        return code.add(*(code.zext(code.fcmp_ordered(each, x, zero), codes) for each in (first, second)))

    def _flag(self, flag: int, lanes: Value) -> None:
        code = self.code
        found = code.bitcast(lanes, ir.IntType(lanes.type.count))
        with code.if_then(code.icmp_unsigned("!=", found, found.type(0)), likely=False):
            code.write(I8(1), self.flags, flag)

    def _store(self, codes: Value, bits: int) -> None:
        """In whole bytes, with zeros beyond the lanes and the first channel in the lowest bits."""
        code = self.code
        codes = code.widened(codes, count := rounded_up(self.kind.count, 8 // bits))
        if bits == 1:
            codes = code.bitcast(codes, ir.IntType(count))
        elif bits == 4:
            pairs = code.bitcast(codes, vector(I16, count // 2))
            codes = code.trunc(code.or_(pairs, code.lshr(pairs, filled(pairs.type, 4))), vector(I8, count // 2))
        code.write(codes, self._in_next_map(bits))
