"""Products of bytes or of 16-bit integers, for any widths. None of them saturates."""

import numpy as np
from llvmlite import ir

from lightning_utils.binary.inference.kernels.code import I16, I32, Code, Value, filled, vector
from lightning_utils.binary.inference.kernels.products.base import Layer, Product, add_to, as_bytes, as_shorts


def pairs_that_fit(layer: Layer) -> int:
    """How many sums of two products 16 bits hold."""
    assert layer.integers
    assert layer.top
    return 32767 // (2 * layer.top * max(-layer.integers[0], layer.integers[-1], 1))


def dot_of_bytes(code: Code, total: Value, unsigned: Value, signed: Value) -> Value:
    """VNNI: add four products to each lane."""
    operands = (code.bitcast(each, total.type) for each in (unsigned, signed))
    return code.intrinsic("x86.avx512.vpdpbusd.512", total.type, total, *operands)


def _dot_of_shorts(code: Code, a: Value, b: Value) -> Value:
    """Two products for each lane of 32 bits."""
    count = a.type.count
    if name := {16: "x86.avx2.pmadd.wd", 32: "x86.avx512.pmaddw.d.512"}.get(count):
        return code.intrinsic(name, vector(I32, count // 2), a, b)
    products = code.mul(*(code.sext(each, vector(I32, count)) for each in (a, b)))
    return code.add(*(code.pick(products, products, range(first, count, 2)) for first in (0, 1)))


class Shorts(Product):
    """The portable one, and that for 8-bit weights on 8-bit inputs without VNNI."""

    word_channels = 2

    def encoded(self, words: np.ndarray) -> np.ndarray:
        return words.astype(np.int16)

    def converted(self, code: Code, values: Value) -> Value:
        return code.zext(values, vector(I16, values.type.count))

    def term(self, code: Code, partial: Value | None, word: Value, weights: Value) -> Value:
        return code.add(partial, _dot_of_shorts(code, as_shorts(code, word), as_shorts(code, weights)))


class NarrowShorts(Shorts):
    """With the weights as bytes in memory, which WebAssembly widens as it loads them."""

    @property
    def vector_size(self) -> int:
        return self.target.width // 2

    def encoded(self, words: np.ndarray) -> np.ndarray:
        return words.astype(np.int8)

    def term(self, code: Code, partial: Value | None, word: Value, weights: Value) -> Value:
        wide = code.sext(as_bytes(code, weights), vector(I16, 8))
        return code.add(partial, code.intrinsic("wasm.dot", vector(I32, 4), as_shorts(code, word), wide))


class LaneShorts(NarrowShorts):
    """Arm multiplies half of a vector by one lane of another, and adds the wider products."""

    def encoded(self, words: np.ndarray) -> np.ndarray:
        return words.reshape(len(words), -1, self.lanes, 2).swapaxes(2, 3).astype(np.int8)

    def term(self, code: Code, partial: Value | None, word: Value, weights: Value) -> Value:
        wide, word, kind = code.sext(as_bytes(code, weights), vector(I16, 8)), as_shorts(code, word), vector(I32, 4)
        for half in (0, 1):
            operands = code.pick(wide, wide, range(4 * half, 4 * half + 4)), code.pick(word, word, [half] * 4)
            partial = code.add(partial, code.intrinsic("aarch64.neon.smull.v4i32", kind, *operands))
        return partial


class DotBytes(Product):
    """For x86 with VNNI."""

    word_channels = 4

    def encoded(self, words: np.ndarray) -> np.ndarray:
        return words.astype(np.int8)

    def term(self, code: Code, partial: Value | None, word: Value, weights: Value) -> Value:
        return dot_of_bytes(code, partial, word, weights)


class PairedBytes(DotBytes):
    """For other x86, where a pair of products fits 16 bits. It is widened at once."""

    def pairs(self, code: Code, word: Value, weights: Value) -> Value:
        name = "x86.avx2.pmadd.ub.sw" if self.target.width == 32 else "x86.avx512.pmaddubs.w.512"
        return code.intrinsic(name, vector(I16, 2 * self.lanes), as_bytes(code, word), as_bytes(code, weights))

    def term(self, code: Code, partial: Value | None, word: Value, weights: Value) -> Value:
        pairs = self.pairs(code, word, weights)
        return code.add(partial, _dot_of_shorts(code, pairs, filled(pairs.type, 1)))


class SmallBytes(PairedBytes):
    """Where many pairs fit, they are widened only after as many."""

    @property
    def longest(self) -> int:  # type: ignore[override]
        return pairs_that_fit(self.layer)

    def opened(self, code: Code, sums: Value) -> list[Value]:
        return [ir.Constant(vector(I16, 2 * self.lanes), None)]

    def term(self, code: Code, partial: Value | None, word: Value, weights: Value) -> Value:
        return code.add(partial, self.pairs(code, word, weights))

    def close(self, code: Code, totals: list[Value], sums: Value, plane: Value) -> None:
        add_to(code, sums, _dot_of_shorts(code, totals[0], filled(totals[0].type, 1)))
