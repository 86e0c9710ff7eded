"""Weights of few bits times integer inputs, by look-ups in tables of 16.

Four channels of a pixel have a table, with at place `w` the sum of the codes whose bit is set in `w`. It is built once
for each input pixel, and all taps and outputs share it. An entry is at most 60, so four add up within a byte. Each
further bit of the weights, and a second nibble of the inputs, is a further plane.
"""

import numpy as np
from llvmlite import ir

from lightning_utils.binary.inference.kernels.code import I8, I16, I32, I64, Code, Value, filled, rounded_up, vector
from lightning_utils.binary.inference.kernels.products.base import Layer, Product, add_to, as_bytes, as_shorts
from lightning_utils.binary.inference.kernels.products.integers import dot_of_bytes
from lightning_utils.binary.inference.target import Target


def planes_of(layer: Layer) -> tuple[int, int]:
    """The bits of the weights, and the nibbles of the inputs."""
    assert layer.integers
    assert layer.top
    return max((len(layer.integers) - 1).bit_length(), 1), 1 + (layer.top > 15)


def shuffle(code: Code, target: Target, table: Value, places: Value) -> Value:
    """Look each byte up among the 16 around it in `table`. A place from 128 on gives 0."""
    assert target.shuffle is not None
    return code.intrinsic(target.shuffle, table.type, table, places)


def _added_up(code: Code, target: Target, codes: Value) -> Value:
    """Four lanes with the same sum as these 16 bytes."""
    if "avx2" in target.features:
        codes = code.intrinsic("x86.sse2.psad.bw", vector(I64, 2), codes, filled(codes.type, 0))
        return code.bitcast(codes, vector(I32, 4))
    for kind in (vector(I16, 8), vector(I32, 4)):
        halves = (code.pick(codes, codes, range(first, 2 * kind.count, 2)) for first in (0, 1))
        codes = code.add(*(code.zext(half, kind) for half in halves))
    return codes


def repeated(code: Code, table: Value, width: int) -> Value:
    """A vector full of these 16 bytes."""
    return code.pick(table, table, [lane % 16 for lane in range(width)])


def halves_interleaved(nibbles: np.ndarray, lanes: int) -> np.ndarray:
    """The first half of each vector's outputs goes to its even bytes, and the second to its odd ones."""
    return nibbles.reshape(*nibbles.shape[:-1], -1, 2, lanes // 2).swapaxes(-1, -2)


class Tables(Product):
    """By a byte shuffle, where each byte is an output."""

    word_channels, word_size, depth, longest = 4, 16, 4, 65535 // 240

    @property
    def lanes(self) -> int:
        return self.target.width

    @property
    def largest_tile(self) -> tuple[int, int]:
        return (2, 6) if "neon" in self.target.features else (2, 4)

    @property
    def planes(self) -> int:  # type: ignore[override]
        return int(np.prod(planes_of(self.layer)))

    @property
    def _integers(self) -> range:
        assert self.layer.integers
        return self.layer.integers

    @property
    def _plane_size(self) -> int:
        return 4 * rounded_up(self.layer.inputs, 16)

    @property
    def _tables_size(self) -> int:
        return self._plane_size * planes_of(self.layer)[1]

    @property
    def pixel_size(self) -> int:
        """The tables, and then the sum of the pixel's codes."""
        return self._tables_size + self.target.width

    def offsets(self, taps: np.ndarray) -> np.ndarray:
        offsets, (bits, nibbles) = super().offsets(taps), planes_of(self.layer)
        return np.concatenate([offsets + nibble * self._plane_size for nibble in range(nibbles) for _ in range(bits)])

    def _unused(self, shape: tuple[int, ...], weight: np.ndarray) -> np.ndarray:
        return np.full(shape, self._integers.start, weight.dtype)

    def _nibbles(self, words: np.ndarray) -> np.ndarray:
        """As (planes, words, outputs, tables of a word)."""
        codes, (bits, nibbles) = (words - self._integers.start) // self._integers.step, planes_of(self.layer)
        codes = np.pad(codes.astype(np.uint8), [(0, self.words - len(codes)), (0, 0), (0, 0)])
        planes = [sum((codes[..., i::4] >> bit & 1) << i for i in range(4)) for bit in range(bits)]
        return np.stack(planes * nibbles)

    def encoded(self, words: np.ndarray) -> np.ndarray:
        return halves_interleaved(self._nibbles(words)[..., 0], self.lanes)

    def prepare(self, code: Code, pixel: Value, prepared: Value) -> None:
        width, total = self.target.width, [ir.Constant(vector(I32, 4), None)]
        kind = vector(I8, width)
        for channel, count in code.chunks(self.layer.inputs, 16, total):
            codes = code.widened(self.read(code, pixel, channel, count), 16)
            total[0] = code.add(total[0], _added_up(code, self.target, codes))
            planes = [codes := repeated(code, codes, width)]
            if planes_of(self.layer)[1] == 2:
                planes = [code.and_(codes, filled(kind, 15)), code.lshr(codes, filled(kind, 4))]
            for plane, nibbles in enumerate(planes):
                for first in range(0, 4 * count, width):
                    lanes = range(first, first + width)
                    places = ([i // 16 * 4 + bit if i >> bit & 1 else -1 for i in lanes] for bit in range(4))
                    a, b, c, d = (shuffle(code, self.target, nibbles, ir.Constant(kind, each)) for each in places)
                    table = code.add(code.add(a, b), code.add(c, d))
                    code.write(table, code.at(prepared, (channel, 4)), first + plane * self._plane_size)
        code.write(code.intrinsic("vector.reduce.add.v4i32", I32, total[0]), prepared, self._tables_size)

    def for_all_outputs(self, code: Code, patch: Value, offsets: Value) -> Value:
        """The look-ups count each weight from the lowest level, which leaves that level times the patch's codes."""
        total, unrolled = [I32(0)], self.layer.taps if self.layer.taps <= 9 else 1
        with code.loop(self.layer.taps // unrolled, total) as tap:
            for step in range(unrolled):
                offset = code.read_index(code.at(offsets, (tap, 4)), 4 * step)
                total[0] = code.add(total[0], code.read(I32, code.add(patch, offset), self._tables_size))
        return code.mul(total[0], I32(self._integers.start))

    def word(self, code: Code, address: Value) -> Value:
        return repeated(code, code.read(vector(I8, 16), address), self.lanes)

    def term(self, code: Code, partial: Value | None, word: Value, weights: Value) -> Value:
        """No byte carries, so any width adds them. Two take turns, or LLVM would regroup the sums and spill them."""
        found = self._look_up(code, word, as_bytes(code, weights))
        if partial is None:
            return found
        kind = vector(I32, found.type.count // 4) if partial.type == found.type else found.type
        return code.add(code.bitcast(partial, kind), code.bitcast(found, kind))

    def _look_up(self, code: Code, tables: Value, places: Value) -> Value:
        return shuffle(code, self.target, tables, places)

    def opened(self, code: Code, sums: Value) -> list[Value]:
        return [ir.Constant(vector(I16, self.lanes // 2), None)] * 2

    def joined(self, code: Code, totals: list[Value], partial: Value) -> list[Value]:
        """One total takes each pair of bytes as a number, and the other its odd byte alone."""
        both = as_shorts(code, partial)
        return [code.add(totals[0], both), code.add(totals[1], code.lshr(both, filled(both.type, 8)))]

    def close(self, code: Code, totals: list[Value], sums: Value, plane: Value) -> None:
        both, odd = totals
        for half, each in enumerate([code.sub(both, code.shl(odd, filled(odd.type, 8))), odd]):
            wide = code.zext(each, vector(I32, self.lanes // 2))
            add_to(code, code.add(sums, 2 * half * self.lanes), wide, self._factor(code, plane))

    def _factor(self, code: Code, plane: Value) -> Value:
        """The planes run through the weights' bits for each nibble."""
        bits = planes_of(self.layer)[0]
        return code.shl(self._integers.step, code.at(code.urem(plane, bits), (code.udiv(plane, bits), 4)))


class WideTables(Tables):
    """With VBMI a look-up reaches four tables. Each output takes one byte from each, which VNNI then adds up."""

    word_channels, word_size, longest = 16, 64, 2**31

    @property
    def lanes(self) -> int:
        return 16

    @property
    def largest_tile(self) -> tuple[int, int]:
        return 2, 8

    def encoded(self, words: np.ndarray) -> np.ndarray:
        return self._nibbles(words) + np.arange(0, 64, 16, dtype=np.uint8)

    def word(self, code: Code, address: Value) -> Value:
        return code.read(vector(I8, 64), address)

    def _look_up(self, code: Code, tables: Value, places: Value) -> Value:
        return code.intrinsic("x86.avx512.permvar.qi.512", tables.type, tables, places)

    opened, close = Product.opened, Product.close

    def joined(self, code: Code, totals: list[Value], partial: Value) -> list[Value]:
        return [dot_of_bytes(code, totals[0], partial, filled(vector(I8, 64), self._integers.step))]
