"""Signs times signs. A set bit stands for -1, so that a sum of `n` products is `n - 2 * mismatches`."""

import math

import numpy as np
from llvmlite import ir

from lightning_utils.binary.inference.kernels.code import I8, I16, I32, Code, Value, filled, rounded_up, vector
from lightning_utils.binary.inference.kernels.products.base import Band, Product, add_to, as_bytes, as_shorts
from lightning_utils.binary.inference.kernels.products.tables import halves_interleaved, repeated, shuffle


class WordPopcount(Product):
    """For a CPU that counts the bits of each word of a vector."""

    word_channels, has_borders = 32, True

    @property
    def stored_bits(self) -> int:
        return 1

    def baselines(self, by_tap: np.ndarray, is_padded: np.ndarray) -> np.ndarray:
        """Padding is read as +1, so what it adds is taken off beforehand."""
        return self.layer.inputs * self.layer.taps - is_padded.astype(int) @ by_tap.T

    def encoded(self, words: np.ndarray) -> np.ndarray:
        return np.packbits(words < 0, axis=-1, bitorder="little")

    def prepare(self, code: Code, pixel: Value, prepared: Value) -> None:
        for start, count in code.chunks(-(-self.layer.inputs // 8), self.target.width):
            bits = code.read(vector(I8, count), code.add(pixel, start))
            code.write(code.widened(bits, rounded_up(count, self.word_size)), code.add(prepared, start))

    def opened(self, code: Code, sums: Value) -> list[Value]:
        return [ir.Constant(vector(I32, self.lanes), None)]

    def term(self, code: Code, partial: Value | None, word: Value, weights: Value) -> Value:
        return code.add(partial, code.intrinsic(f"ctpop.v{self.lanes}i32", word.type, code.xor(word, weights)))

    def close(self, code: Code, totals: list[Value], sums: Value, plane: Value) -> None:
        add_to(code, sums, totals[0], -2)


class BytePopcount(WordPopcount):
    """The portable one counts the bits of each byte, which Arm does in one instruction.

    A prepared word fills a vector already, which saves the inner loop that step.
    """

    word_size, longest = 16, 255 // 8

    @property
    def largest_tile(self) -> tuple[int, int]:
        return (4, 24) if self.target.registers == 32 else super().largest_tile

    def prepare(self, code: Code, pixel: Value, prepared: Value) -> None:
        for start, count in code.chunks(-(-self.layer.inputs // 8), 4):
            bits = code.bitcast(code.widened(code.read(vector(I8, count), code.add(pixel, start)), 4), I32)
            code.write(code.spread(bits, 4), code.at(prepared, (start, 4)))

    def word(self, code: Code, address: Value) -> Value:
        return code.read(vector(I32, 4), address)

    def term(self, code: Code, partial: Value | None, word: Value, weights: Value) -> Value:
        differing = as_bytes(code, code.xor(word, weights))
        counts = code.intrinsic(f"ctpop.v{self.target.width}i8", differing.type, differing)
        return code.bitcast(code.add(as_bytes(code, partial), counts), word.type)

    def close(self, code: Code, totals: list[Value], sums: Value, plane: Value) -> None:
        (total,) = totals
        for shift, mask in ((8, 0x00FF00FF), (16, 0xFFFF)):
            halves = total, code.lshr(total, filled(total.type, shift))
            total = code.add(*(code.and_(half, filled(total.type, mask)) for half in halves))
        add_to(code, sums, total, -2)


class Mismatches(WordPopcount):
    """For a CPU without a vector popcount, by its byte shuffle.

    The weights are nibbles, one to a byte. The nibbles of two patches choose one of 256 tables, in which entry `w`
    holds the first patch's mismatches with `w` in its low half, and the second's in its high half. Three entries can be
    added before a half overflows, and 21 such triples before a byte does.
    """

    sum_type, sum_size, longest = I16, 2, 21
    MOST_WEIGHTS = 32767  # of a filter, so that its sum fits

    @property
    def word_size(self) -> int:  # type: ignore[override]
        return math.gcd(-(-self.layer.inputs // 8), 8)

    @property
    def word_channels(self) -> int:  # type: ignore[override]
        return 8 * self.word_size

    @property
    def rows(self) -> int:
        return 2

    @property
    def lanes(self) -> int:
        return self.target.width

    @property
    def largest_tile(self) -> tuple[int, int]:
        return 4, 8

    @property
    def _triples(self) -> int:
        return -(-2 * self.words * self.word_size // 3)

    @property
    def _pair_size(self) -> int:
        """The bytes of a pair's choices of a table."""
        return 6 * self._triples + 4

    def scratch_size(self, pixels: int) -> int:
        return pixels // 2 * self._pair_size

    def encoded(self, words: np.ndarray) -> np.ndarray:
        packed = super().encoded(words).swapaxes(1, 2)
        nibbles = np.stack([packed & 15, packed >> 4], 2).reshape(-1, words.shape[1])
        rest = [(0, 3 * self._triples - len(nibbles)), (0, 0)]
        return halves_interleaved(np.pad(nibbles, rest, constant_values=128), self.lanes)

    def multiply(self, code: Code, band: Band) -> None:
        pairs, triples = code.divided_up(band.pixels, 2), self._triples
        with code.loop(pairs) as pair:
            self._choose_tables(code, band, pair)
        tables = code.ptrtoint(_mismatch_tables(code.module), code.index)
        length = -(-triples // -(-triples // self.longest))
        for first, vectors in code.chunks(-(-self.layer.outputs // self.lanes), self.vectors):
            with code.loop(-(-triples // length)) as stretch:
                count = code.smaller(length, code.at(triples, (stretch, -length)))
                filters = code.at(
                    band.weights, (first, 3 * triples * self.lanes), (stretch, 3 * length * vectors * self.lanes)
                )
                with code.loop(pairs) as pair:  # while these weights are in the first-level cache
                    self._prefetch(code, band, code.mul(pair, 2), first, vectors)
                    choices = code.at(band.scratch, (pair, self._pair_size), (stretch, 6 * length))
                    sums = code.at(band.sums, (pair, 2 * self.pitch), (first, 2 * self.lanes))
                    self._subtract(code, self._look_up(code, tables, choices, filters, count, vectors), sums)

    def _choose_tables(self, code: Code, band: Band, pair: Value) -> None:
        """For each nibble of two patches, the offset of their table."""
        size, choices = self.word_size, code.at(band.scratch, (pair, self._pair_size))
        patches = [code.add(band.prepared, code.read_index(code.at(band.places, (pair, 8)), row)) for row in (0, 4)]
        kind = vector(I16, 2 * size)
        with code.loop(self.words) as word:
            offset, halves = code.read_index(code.at(band.offsets, (word, 4))), []
            for row, patch in enumerate(patches):
                both = code.zext(code.read(vector(I8, size), code.add(patch, offset)), vector(I32, size))
                both = code.or_(both, code.shl(both, filled(both.type, 12)))  # each nibble starts a word of 16 bits
                halves.append(code.shl(code.and_(as_shorts(code, both), filled(kind, 15)), filled(kind, 4 + 4 * row)))
            code.write(code.or_(*halves), code.at(choices, (word, 4 * size)))
        code.write(I32(0), choices, 4 * size * self.words)  # for the rest of the last triple

    def _look_up(
        self, code: Code, tables: Value, choices: Value, filters: Value, triples: Value, vectors: int
    ) -> list[Value]:
        """For each vector, two totals of bytes: of the triples' sums, and of those sums moved down by a nibble."""
        kind = vector(I8, self.lanes)
        with code.loop(triples, carried := [choices, filters, *[ir.Constant(kind, None)] * (2 * vectors)]):
            choices, filters = carried[:2]
            offsets = (code.zext(code.read(I16, choices, 2 * i), code.index) for i in range(3))
            three = [repeated(code, code.read(vector(I8, 16), code.add(tables, each)), self.lanes) for each in offsets]
            for column in range(vectors):
                nibbles = [code.read(kind, filters, (i * vectors + column) * self.lanes) for i in range(3)]
                a, b, c = (shuffle(code, self.target, *each) for each in zip(three, nibbles, strict=True))
                shorts = as_shorts(code, found := code.add(code.add(a, b), c))
                moved = as_bytes(code, code.lshr(shorts, filled(shorts.type, 4)))
                for place, each in enumerate([found, moved], 2 + 2 * column):
                    carried[place] = code.add(carried[place], each)
            carried[:2] = code.add(choices, 6), code.add(filters, 3 * vectors * self.lanes)
        return [as_shorts(code, total) for total in carried[2:]]

    def _subtract(self, code: Code, totals: list[Value], sums: Value) -> None:
        """Each byte of the totals is one count plus 16 times the next, so they come apart from the highest down."""
        kind = totals[0].type
        for column, (plain, moved) in enumerate(zip(totals[::2], totals[1::2], strict=True)):
            count = code.lshr(moved, filled(kind, 8))
            lower = [code.lshr(plain, filled(kind, 8)), moved, plain]
            for row, half in ((1, 1), (0, 1), (1, 0), (0, 0)):
                add_to(code, code.add(sums, row * self.pitch + (2 * column + half) * self.lanes), count, -2)
                if lower:
                    count = code.and_(code.sub(lower.pop(0), code.shl(count, filled(kind, 4))), filled(kind, 255))


def _mismatch_tables(module: ir.Module) -> ir.GlobalVariable:
    if "tables" in module.globals:
        return module.globals["tables"]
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
