"""Products for a microcontroller, which has no vectors but works on the bytes and halves of a word."""

import numpy as np

from lightning_utils.binary.inference.kernels.code import I16, I32, Code, Value, vector
from lightning_utils.binary.inference.kernels.products.base import Band, Product
from lightning_utils.binary.inference.kernels.products.tables import Tables, planes_of

_GROUPS = 4  # of eight tables, which are built before the outputs pass


class WordBytes(Product):
    """Two instructions multiply four bytes, as two pairs of halves."""

    word_channels = 4

    @property
    def largest_tile(self) -> tuple[int, int]:
        return 2, 4

    def encoded(self, words: np.ndarray) -> np.ndarray:
        return words.astype(np.int8)

    def term(self, code: Code, partial: Value | None, word: Value, weights: Value) -> Value:
        total, word, weights = (code.bitcast(each, I32) for each in (partial, word, weights))
        for shift in (0, 8):
            codes, signed = (code.intrinsic("fshr.i32", I32, each, each, I32(shift)) for each in (word, weights))
            halves = code.intrinsic("arm.uxtb16", I32, codes), code.intrinsic("arm.sxtb16", I32, signed)
            total = code.intrinsic("arm.smlad", I32, *halves, total)
        return code.bitcast(total, vector(I32, 1))


class WordTables(Tables):
    """Each entry of a table is a word, with a byte for each of four pixels. The weights stay at their bits.

    A prepared pixel keeps its codes as nibbles, and the tables are built for a part of four patches at a time.
    """

    word_size, depth = 2, 8

    @property
    def lanes(self) -> int:
        return 1

    @property
    def vectors(self) -> int:  # type: ignore[override]
        return self.layer.outputs

    @property
    def rows(self) -> int:
        return 4

    @property
    def _plane_size(self) -> int:
        return 2 * -(-self.layer.inputs // 4)

    def scratch_size(self, pixels: int) -> int:
        return 64 * min(self.words, 8 * _GROUPS)

    def offsets(self, taps: np.ndarray) -> np.ndarray:
        return Product.offsets(self, taps)

    def encoded(self, words: np.ndarray) -> np.ndarray:
        """For each part of the patch, each bit and each output: the nibbles of that part."""
        nibbles = self._nibbles(words)[: planes_of(self.layer)[0], :, :, 0].swapaxes(1, 2)
        packed = nibbles[..., ::2] | nibbles[..., 1::2] << 4
        return np.concatenate(
            [packed[..., i : i + 4 * _GROUPS].ravel() for i in range(0, self.words // 2, 4 * _GROUPS)]
        )

    def prepare(self, code: Code, pixel: Value, prepared: Value) -> None:
        total, nibbles = [I32(0)], planes_of(self.layer)[1]
        for channel, count in code.chunks(self.layer.inputs, 4, total):
            target = code.add(prepared, code.lshr(channel, 1))
            if self.stored_bits == 4 and count == 4:
                code.write(codes := code.read(I16, code.add(pixel, code.lshr(channel, 1))), target)
                codes = code.or_(codes := code.zext(codes, I32), code.shl(codes, 12))
                codes = code.and_(codes, I32(0x0F0F0F0F))
            else:
                codes = code.bitcast(code.widened(self.read(code, pixel, channel, count), 4), I32)
                for nibble in range(nibbles):
                    pairs = code.and_(code.lshr(codes, 4 * nibble), I32(0x0F0F0F0F))
                    pairs = code.and_(code.or_(pairs, code.lshr(pairs, 4)), I32(0x00FF00FF))
                    code.write(code.trunc(code.or_(pairs, code.lshr(pairs, 8)), I16), target, nibble * self._plane_size)
            total[0] = code.intrinsic("arm.usada8", I32, codes, I32(0), total[0])
        code.write(total[0], prepared, self._tables_size)

    def multiply(self, code: Code, band: Band) -> None:
        (bits, nibbles), outputs = planes_of(self.layer), self.layer.outputs
        with code.loop(code.divided_up(band.pixels, 4)) as tile, code.loop(nibbles) as nibble:
            prepared = code.at(band.prepared, (nibble, self._plane_size))
            sums = code.at(band.sums, (tile, 4 * self.pitch))
            with code.loop(-(-self.words // (8 * _GROUPS)), weights := [band.weights]) as part:
                groups = code.smaller(_GROUPS, code.at(self.words // 8, (part, -_GROUPS)))
                patches = [code.add(prepared, self._place(code, band, tile, row)) for row in range(4)]
                self._build(
                    code, patches, code.at(band.offsets, (part, 32 * _GROUPS)), code.mul(groups, 8), band.scratch
                )
                with code.loop(bits, weights) as bit, code.loop(outputs, weights) as output:
                    factor = code.number(self._factor(code, code.at(bit, (nibble, bits))))
                    totals = self._totals(code, band.scratch, weights, groups)
                    for row in range(4):
                        found = code.lshr(totals[row % 2], 16) if row > 1 else code.and_(totals[row], I32(0xFFFF))
                        place, kind = code.at(sums, (output, self.sum_size)), self.sum_type
                        total = code.add(
                            code.read(kind, place, row * self.pitch), code.trunc(code.mul(found, factor), kind)
                        )
                        code.write(total, place, row * self.pitch)

    def _build(self, code: Code, patches: list[Value], offsets: Value, words: Value, tables: Value) -> None:
        with code.loop(words) as word:
            offset = code.read_index(code.at(offsets, (word, 4)))
            a, b, c, d = (code.zext(code.read(I16, code.add(patch, offset)), I32) for patch in patches)
            even, odd = code.or_(a, code.shl(c, 16)), code.or_(b, code.shl(d, 16))
            entries = [I32(0)]
            for shift in (0, 8):
                halves = (code.and_(code.lshr(each, shift), I32(0x00FF00FF)) for each in (even, odd))
                two = code.or_(next(halves), code.shl(next(halves), 8))  # channels, with a byte for each pixel
                for channel in (code.and_(code.lshr(two, 4 * nibble), I32(0x0F0F0F0F)) for nibble in (0, 1)):
                    entries += [code.add(entry, channel) for entry in entries]
            for place, entry in enumerate(entries):
                code.write(entry, code.at(tables, (word, 64)), 4 * place)

    def _totals(self, code: Code, tables: Value, weights: list[Value], groups: Value) -> list[Value]:
        """Two totals, with a half each for the even pixels and for the odd ones. `weights` moves on."""
        with code.loop(groups, carried := [weights[0], tables, I32(0), I32(0)]):
            nibbles = code.read(I32, carried[0])
            for first in (0, 4):
                places = (
                    code.at(carried[1], (code.and_(code.lshr(nibbles, 4 * i), I32(15)), 4))
                    for i in range(first, first + 4)
                )
                a, b, c, d = (code.read(I32, place, 64 * i) for i, place in enumerate(places, first))
                found = code.add(code.add(a, b), code.add(c, d))
                for total, shift in ((2, 0), (3, 8)):
                    carried[total] = code.add(carried[total], code.and_(code.lshr(found, shift), I32(0x00FF00FF)))
            carried[:2] = code.add(carried[0], 4), code.add(carried[1], 512)
        weights[0] = carried[0]
        return carried[2:]


class ShortWordTables(WordTables):
    """Where 16 bits hold any sum, which halves the memory of a band."""

    sum_type, sum_size = I16, 2
