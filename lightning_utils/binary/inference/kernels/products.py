"""The product of a chunk of patches with all filters, in the way that suits the CPU.

A patch is all that one output pixel reads. For signs, a set bit stands for -1 and the product counts the mismatches, so
that the sum of `n` products is `n - 2 * mismatches`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from llvmlite import ir

from lightning_utils.binary.inference.kernels.code import F32, I8, I16, I32, I64, Code, Value, filled, vector
from lightning_utils.binary.inference.kernels.machine import Machine


def rounded_up(number: int, multiple: int) -> int:
    """The least multiple of `multiple` that is not below `number`."""
    return -(-number // multiple) * multiple


@dataclass(frozen=True)
class Product(ABC):
    """For patches and filters of `size` bytes, and so many `outputs`."""

    machine: Machine
    size: int
    outputs: int

    sum_type = I32
    sum_size = 4
    scratch_size = 0

    @property
    @abstractmethod
    def rows(self) -> int:
        """The patches that it takes at a time."""

    @property
    @abstractmethod
    def lanes(self) -> int:
        """The outputs that one vector of weights serves."""

    @property
    @abstractmethod
    def patch_size(self) -> int:
        """The bytes from one patch to the next. Those beyond `size` must be zero."""

    @property
    def vectors(self) -> int:
        """The vectors of weights that it takes at a time."""
        needed = -(-self.outputs // self.lanes)
        blocks = -(-needed // 4)  # of at most four vectors, which are then made as equal as can be
        return -(-needed // blocks)

    @property
    def padded_outputs(self) -> int:
        """The sums from one patch to the next."""
        return rounded_up(self.outputs, self.vectors * self.lanes)

    @abstractmethod
    def arrange(self, filters: np.ndarray) -> np.ndarray:
        """Put the bytes of the filters, (padded_outputs, patch_size), in the order in which they are read."""

    @abstractmethod
    def multiply(self, code: Code, patches: Value, groups: Value, weights: Value, sums: Value, scratch: Value) -> None:
        """Write the sums of `groups * rows` patches."""

    def _blocks(self, filters: np.ndarray) -> np.ndarray:
        """From (outputs, items) to (blocks, items, outputs of a block)."""
        return filters.reshape(-1, self.vectors * self.lanes, filters.shape[1]).swapaxes(1, 2)


class _ByWord(Product):
    """Each lane belongs to an output. A patch's next 32 bits are spread over all, and the sums stay in registers."""

    longest_stretch = 2**31  # words, after which the sums must leave the registers

    @property
    def rows(self) -> int:
        return min(8, (self.machine.registers - self.vectors - 2) // self.vectors // 2 * 2)

    @property
    def lanes(self) -> int:
        return self.machine.width // 4

    @property
    def patch_size(self) -> int:
        return rounded_up(self.size, 4)

    def arrange(self, filters: np.ndarray) -> np.ndarray:
        return self._blocks(filters.view(np.uint32))

    @abstractmethod
    def accumulate(self, code: Code, total: Value, word: Value, weights: Value) -> Value:
        """Add the product of two vectors."""

    def widened(self, code: Code, total: Value) -> Value:
        """The sums that `total` stands for."""
        return total

    def multiply(self, code: Code, patches: Value, groups: Value, weights: Value, sums: Value, scratch: Value) -> None:
        block_size, words = self.vectors * self.machine.width, self.patch_size // 4
        with code.loop(self.padded_outputs * 4 // block_size) as block, code.loop(groups) as group:
            first = code.at(patches, (group, self.rows * self.patch_size))
            filters = code.at(weights, (block, words * block_size))
            target = code.at(sums, (group, self.rows * self.padded_outputs * 4), (block, block_size))
            stretches, length = divmod(words - 1, self.longest_stretch)
            self._stretch(code, first, filters, target, I64(0), length + 1, is_first=True)
            if stretches:
                with code.loop(stretches) as stretch:
                    start = code.at(length + 1, (stretch, self.longest_stretch))
                    self._stretch(code, first, filters, target, start, self.longest_stretch, is_first=False)

    def _stretch(
        self, code: Code, patches: Value, filters: Value, sums: Value, start: Value, length: int, *, is_first: bool
    ) -> None:
        kind, width = vector(self.sum_type, self.lanes), self.machine.width
        places = [(row, column) for row in range(self.rows) for column in range(self.vectors)]
        totals = [ir.Constant(kind, None)] * len(places)
        with code.loop(length, totals) as index:
            words = code.at(patches, (start, 4), (index, 4))
            here = code.at(filters, (start, self.vectors * width), (index, self.vectors * width))
            columns = [code.read(kind, here, column * width) for column in range(self.vectors)]
            for place, (row, column) in enumerate(places):
                if column == 0:
                    word = code.spread(code.read(self.sum_type, words, row * self.patch_size), self.lanes)
                totals[place] = self.accumulate(code, totals[place], word, columns[column])
        for (row, column), total in zip(places, totals, strict=True):
            offset, total = row * self.padded_outputs * 4 + column * width, self.widened(code, total)
            code.write(total if is_first else code.add(total, code.read(kind, sums, offset)), sums, offset)


class Real(_ByWord):
    """Multiply and add floats, for a first layer or a 1x1 shortcut."""

    sum_type = F32

    def accumulate(self, code: Code, total: Value, word: Value, weights: Value) -> Value:
        return code.multiply_add(word, weights, total)


class WordPopcount(_ByWord):
    """For a CPU that counts the bits of each word of a vector."""

    def accumulate(self, code: Code, total: Value, word: Value, weights: Value) -> Value:
        return code.add(total, code.intrinsic(f"ctpop.v{self.lanes}i32", total.type, code.xor(word, weights)))


class BytePopcount(_ByWord):
    """The portable one counts the bits of each byte, which Arm does in one instruction."""

    longest_stretch = 255 // 8

    def accumulate(self, code: Code, total: Value, word: Value, weights: Value) -> Value:
        kind = vector(I8, self.machine.width)
        counts = code.intrinsic(f"ctpop.v{kind.count}i8", kind, code.bitcast(code.xor(word, weights), kind))
        return code.bitcast(code.add(code.bitcast(total, kind), counts), total.type)

    def widened(self, code: Code, total: Value) -> Value:
        for shift, mask in ((8, 0x00FF00FF), (16, 0xFFFF)):
            halves = total, code.lshr(total, filled(total.type, shift))
            total = code.add(*(code.and_(half, filled(total.type, mask)) for half in halves))
        return total


class Tables(Product):
    """For x86 without a vector popcount, whose byte shuffle looks up 32 or 64 bytes at once in a table of 16.

    The weights are nibbles, one to a byte. The nibbles of two patches choose one of 256 tables, in which entry `w`
    holds the first patch's mismatches with `w` in its low half, and the second's in its high half. Three entries can be
    added before a half overflows, and 21 such triples before a byte does.
    """

    sum_type, sum_size = I16, 2
    LONGEST = 2**16 // 8 - 1  # bytes of a patch, so that its sum fits
    _TRIPLES = 21

    @property
    def rows(self) -> int:
        return 2

    @property
    def lanes(self) -> int:
        return self.machine.width

    @property
    def patch_size(self) -> int:
        return rounded_up(self.size, 3)

    @property
    def scratch_size(self) -> int:  # type: ignore[override]
        """For each patch, half of a pair's choices of a table."""
        return 2 * self.patch_size

    def arrange(self, filters: np.ndarray) -> np.ndarray:
        blocks = self._blocks(np.stack([filters & 15, filters >> 4], 2).reshape(len(filters), -1))
        # The first half of a vector's outputs lies in its even bytes, and the second in its odd ones.
        return blocks.reshape(*blocks.shape[:2], -1, 2, self.lanes // 2).swapaxes(3, 4)

    def multiply(self, code: Code, patches: Value, groups: Value, weights: Value, sums: Value, scratch: Value) -> None:
        with code.loop(groups) as pair:
            self._choose_tables(
                code, code.at(patches, (pair, 2 * self.patch_size)), code.at(scratch, (pair, 2 * self.scratch_size))
            )
        block_size, triples = self.vectors * self.lanes, 2 * self.patch_size // 3
        tables = code.ptrtoint(_mismatch_tables(code.module), I64)
        stretches, length = divmod(triples - 1, self._TRIPLES)

        def over_all_pairs(start: Value, count: int, is_first: bool) -> None:
            with code.loop(groups) as pair:  # while these weights are in the first-level cache
                choices = code.at(scratch, (pair, 2 * self.scratch_size), (start, 3 * 2))
                filters = code.at(weights, (block, 3 * triples * block_size), (start, 3 * block_size))
                target = code.at(sums, (pair, 2 * self.padded_outputs * 2), (block, block_size * 2))
                self._store(code, self._look_up(code, tables, choices, filters, count), target, is_first)

        with code.loop(self.padded_outputs // block_size) as block:
            over_all_pairs(0, length + 1, is_first=True)
            if stretches:
                with code.loop(stretches) as stretch:
                    over_all_pairs(code.at(length + 1, (stretch, self._TRIPLES)), self._TRIPLES, is_first=False)

    def _choose_tables(self, code: Code, patches: Value, choices: Value) -> None:
        """For each nibble of two patches, the offset of their table. The end runs over into the next pair's place."""
        kind = vector(I16, 16)
        with code.loop(-(-self.patch_size // 8)) as index:
            here, halves = code.at(patches, (index, 8)), []
            for row in (0, 1):
                both = code.zext(code.read(vector(I8, 8), here, row * self.patch_size), vector(I32, 8))
                both = code.or_(both, code.shl(both, filled(both.type, 12)))  # each nibble starts a word of 16 bits
                halves.append(
                    code.shl(code.and_(code.bitcast(both, kind), filled(kind, 15)), filled(kind, 4 + 4 * row))
                )
            code.write(code.or_(*halves), code.at(choices, (index, 32)))

    def _look_up(self, code: Code, tables: Value, choices: Value, filters: Value, triples: int) -> list[Value]:
        """For each vector, two totals of bytes: of the triples' sums, and of those sums moved down by a nibble."""
        kind, words = vector(I8, self.lanes), vector(I16, self.lanes // 2)
        shuffle = "x86.avx2.pshuf.b" if self.lanes == 32 else "x86.avx512.pshuf.b.512"
        totals = [ir.Constant(kind, None)] * (2 * self.vectors)
        with code.loop(triples, totals) as index:
            chosen, here = code.at(choices, (index, 6)), code.at(filters, (index, 3 * self.vectors * self.lanes))
            three = [
                code.read(vector(I8, 16), code.add(tables, code.zext(code.read(I16, chosen, 2 * i), I64)))
                for i in range(3)
            ]
            three = [code.pick(table, table, [lane % 16 for lane in range(self.lanes)]) for table in three]
            for column in range(self.vectors):
                nibbles = [code.read(kind, here, (i * self.vectors + column) * self.lanes) for i in range(3)]
                a, b, c = (code.intrinsic(shuffle, kind, *each) for each in zip(three, nibbles, strict=True))
                found = code.add(code.add(a, b), c)
                moved = code.bitcast(code.lshr(code.bitcast(found, words), filled(words, 4)), kind)
                totals[2 * column] = code.add(totals[2 * column], found)
                totals[2 * column + 1] = code.add(totals[2 * column + 1], moved)
        return [code.bitcast(total, words) for total in totals]

    def _store(self, code: Code, totals: list[Value], sums: Value, is_first: bool) -> None:
        """Each byte of the totals is one count plus 16 times the next, so they come apart from the highest down."""
        kind = totals[0].type
        for column, (plain, moved) in enumerate(zip(totals[::2], totals[1::2], strict=True)):
            count = code.lshr(moved, filled(kind, 8))
            lower = [code.lshr(plain, filled(kind, 8)), moved, plain]
            for row, half in ((1, 1), (0, 1), (1, 0), (0, 0)):
                offset = 2 * (row * self.padded_outputs + column * self.lanes + half * kind.count)
                code.write(count if is_first else code.add(count, code.read(kind, sums, offset)), sums, offset)
                if lower:
                    count = code.and_(code.sub(lower.pop(0), code.shl(count, filled(kind, 4))), filled(kind, 255))


def _mismatch_tables(module: ir.Module) -> ir.GlobalVariable:
    entries = bytearray(
        (first ^ weight).bit_count() + 16 * (second ^ weight).bit_count()
        for second in range(16)
        for first in range(16)
        for weight in range(16)
    )
    tables = ir.GlobalVariable(module, ir.ArrayType(I8, len(entries)), "tables")
    tables.initializer, tables.global_constant = ir.Constant(tables.value_type, entries), True
    tables.linkage, tables.align = "private", 64
    return tables


def product_for(machine: Machine, size: int, outputs: int, *, of_signs: bool) -> Product:
    """The fastest kind of product that the machine can run."""
    if not of_signs:
        return Real(machine, size, outputs)
    if "avx512vpopcntdq" in machine.features:
        return WordPopcount(machine, size, outputs)
    return (Tables if machine.features and size <= Tables.LONGEST else BytePopcount)(machine, size, outputs)
