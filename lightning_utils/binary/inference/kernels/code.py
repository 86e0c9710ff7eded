"""A few words for writing loops over vectors in LLVM's intermediate form. Addresses are plain integers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

Value = Any  # a value of llvmlite, or an int for a constant of 64 bits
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


def _value(number: Value) -> Value:
    return I64(number) if isinstance(number, int) else number


class Code(ir.IRBuilder):
    """Appends instructions to a function."""

    def at(self, base: Value, *terms: tuple[Value, Value]) -> Value:
        """`base`, plus the product of each pair."""
        for index, stride in terms:
            base = self.add(_value(base), self.mul(_value(index), _value(stride)))
        return _value(base)

    def read(self, kind: ir.Type, address: Value, offset: int = 0) -> Value:
        return self.load(self.inttoptr(self.add(address, I64(offset)), kind.as_pointer()), align=1)

    def read_index(self, address: Value, offset: int = 0) -> Value:
        """An `int32` of a table."""
        return self.sext(self.read(I32, address, offset), I64)

    def write(self, value: Value, address: Value, offset: int = 0) -> None:
        self.store(value, self.inttoptr(self.add(address, I64(offset)), value.type.as_pointer()), align=1)

    def prefetch(self, address: Value) -> None:
        """Into the second-level cache. Any address will do."""
        self.intrinsic("prefetch.p0", ir.VoidType(), self.inttoptr(address, I8.as_pointer()), I32(0), I32(2), I32(1))

    def intrinsic(self, name: str, result: ir.Type, *inputs: Value) -> Value:
        signature = ir.FunctionType(result, [value.type for value in inputs])
        return self.call(self.module.declare_intrinsic(f"llvm.{name}", fnty=signature), inputs)

    def divided_up(self, a: Value, b: Value) -> Value:
        """The quotient of two positive numbers, rounded up."""
        return self.udiv(self.at(a, (b, 1), (-1, 1)), _value(b))

    def smaller(self, a: Value, b: Value) -> Value:
        return self.select(self.icmp_signed("<", _value(a), _value(b)), _value(a), _value(b))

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
        """The start and the length of each chunk. The caller's block is written once for all whole ones."""
        whole, rest = divmod(total, size)
        if whole:
            with self.loop(whole, carried) as index:
                yield self.mul(index, I64(size)), size
        if rest:
            yield I64(whole * size), rest

    @contextmanager
    def loop(self, count: Value, carried: list[Value] | None = None) -> Iterator[Value]:
        """Repeat the block `count` times, and at least once.

        The block may replace the items of `carried`, and finds them again in its next round, as does the code after it.
        """
        if isinstance(count, int) and count == 1:
            yield I64(0)
            return
        carried = [] if carried is None else carried
        before, body, starts = self.block, self.append_basic_block(), [I64(0), *carried]
        self.branch(body)
        self.position_at_end(body)
        index, *carried[:] = joins = [self.phi(value.type) for value in starts]
        yield index
        ends = [self.add(index, I64(1)), *carried]
        for join, start, end in zip(joins, starts, ends, strict=True):
            join.add_incoming(start, before)
            join.add_incoming(end, self.block)
        self.cbranch(self.icmp_signed("<", ends[0], _value(count)), body, after := self.append_basic_block())
        self.position_at_end(after)
