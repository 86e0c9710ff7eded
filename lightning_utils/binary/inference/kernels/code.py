"""A few words for writing loops over vectors in LLVM's intermediate form. Addresses are plain integers."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

Value = Any  # a value of llvmlite, or an int for a constant as wide as an address
I1, I8, I16, I32, I64, F32 = *(ir.IntType(bits) for bits in (1, 8, 16, 32, 64)), ir.FloatType()


def vector(element: ir.Type, count: int) -> ir.VectorType:
    """The type of a vector."""
    return ir.VectorType(element, count)


def filled(kind: ir.VectorType, number: float) -> ir.Constant:
    """A constant vector."""
    return ir.Constant(kind, [number] * kind.count)


def rounded_up(number: int, multiple: int) -> int:
    """The least multiple of `multiple` that is not below `number`."""
    return -(-number // multiple) * multiple


def _on_numbers(name: str, fold: Callable[[int, int], int], neutral: int | None = None) -> Any:
    def method(code: "Code", a: Value, b: Value) -> Value:
        if isinstance(b, int) and (isinstance(a, int) or b == neutral):
            return fold(a, b) if isinstance(a, int) else a
        return getattr(ir.IRBuilder, name)(code, code.number(a), code.number(b))

    return method


class Code(ir.IRBuilder):
    """Appends instructions to a new function, whose first argument is as wide as an address.

    Arithmetic on Python's integers is done at once, so a kernel whose sizes are known gets no code for them.
    """

    add, sub, mul = (_on_numbers(name, getattr(operator, name), name == "mul") for name in ("add", "sub", "mul"))
    udiv, urem = _on_numbers("udiv", operator.floordiv, 1), _on_numbers("urem", operator.mod)
    shl, lshr = _on_numbers("shl", operator.lshift, 0), _on_numbers("lshr", operator.rshift, 0)

    def __init__(self, function: ir.Function) -> None:
        super().__init__(function.append_basic_block())
        function.attributes.add("nounwind")
        self.index = function.args[0].type

    def number(self, value: Value) -> Value:
        return self.index(value) if isinstance(value, int) else value

    def at(self, base: Value, *terms: tuple[Value, Value]) -> Value:
        """`base`, plus the product of each pair."""
        for index, stride in terms:
            base = self.add(base, self.mul(index, stride))
        return base

    def _place(self, kind: ir.Type, address: Value, offset: int) -> tuple[Value, int]:
        """A pointer and its alignment, which a microcontroller needs for floats."""
        pointer = self.gep(self.inttoptr(address, I8.as_pointer()), [self.index(offset)], inbounds=True)
        return self.bitcast(pointer, kind.as_pointer()), 4 if getattr(kind, "element", kind) == F32 else 1

    def read(self, kind: ir.Type, address: Value, offset: int = 0) -> Value:
        pointer, alignment = self._place(kind, address, offset)
        return self.load(pointer, align=alignment)

    def read_index(self, address: Value, offset: int = 0) -> Value:
        """An `int32` of a table."""
        return self.sext(self.read(I32, address, offset), self.index)

    def write(self, value: Value, address: Value, offset: int = 0) -> None:
        self.store(value, *self._place(value.type, address, offset))

    def prefetch(self, address: Value) -> None:
        """Into the second-level cache. Any address will do."""
        self.intrinsic("prefetch.p0", ir.VoidType(), self.inttoptr(address, I8.as_pointer()), I32(0), I32(2), I32(1))

    def intrinsic(self, name: str, result: ir.Type, *inputs: Value) -> Value:
        signature = ir.FunctionType(result, [value.type for value in inputs])
        return self.call(self.module.declare_intrinsic(f"llvm.{name}", fnty=signature), inputs)

    def divided_up(self, a: Value, b: Value) -> Value:
        """The quotient of two positive numbers, rounded up."""
        return self.udiv(self.at(a, (b, 1), (-1, 1)), b)

    def is_less(self, a: Value, b: Value) -> Value:
        return self.icmp_signed("<", self.number(a), self.number(b))

    def smaller(self, a: Value, b: Value) -> Value:
        if isinstance(a, int) and isinstance(b, int):
            return min(a, b)
        return self.select(self.is_less(a, b), self.number(a), self.number(b))

    def pick(self, first: Value, second: Value, lanes: Sequence[int]) -> Value:
        """A vector of these `lanes` of both."""
        return self.shuffle_vector(first, second, ir.Constant(vector(I32, len(lanes)), list(lanes)))

    def widened(self, values: Value, count: int) -> Value:
        """A vector of `count` lanes, with zeros after these."""
        lanes = values.type.count
        if lanes == count:
            return values
        return self.pick(values, ir.Constant(values.type, None), [min(lane, lanes) for lane in range(count)])

    def spread(self, number: Value, count: int) -> Value:
        """A vector that holds `number` in each lane."""
        single = self.insert_element(ir.Constant(vector(number.type, 1), None), number, I32(0))
        return self.pick(single, single, [0] * count)

    def chunks(self, total: int, size: int, carried: list[Value] | None = None) -> Iterator[tuple[Value, int]]:
        """The start and the length of each chunk. The caller's block is written once for all full ones."""
        full, rest = divmod(total, size)
        if full:
            with self.loop(full, carried) as index:
                yield self.mul(index, size), size
        if rest:
            yield full * size, rest

    @contextmanager
    def loop(self, count: Value, carried: list[Value] | None = None) -> Iterator[Value]:
        """Repeat the block `count` times, which must be at least once.

        The block may replace the items of `carried`, and finds them again in its next round, as does the code after it.
        """
        if isinstance(count, int) and count == 1:
            yield 0
            return
        carried = [] if carried is None else carried
        before, body, starts = self.block, self.append_basic_block(), [*map(self.number, [0, *carried])]
        self.branch(body)
        self.position_at_end(body)
        index, *carried[:] = joins = [self.phi(value.type) for value in starts]
        yield index
        ends = [self.add(index, 1), *map(self.number, carried)]
        for join, start, end in zip(joins, starts, ends, strict=True):
            join.add_incoming(start, before)
            join.add_incoming(end, self.block)
        self.cbranch(self.icmp_signed("!=", ends[0], self.number(count)), body, after := self.append_basic_block())
        self.position_at_end(after)
