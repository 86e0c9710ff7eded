"""The innermost loops of the kernels, as LLVM vector code. An array argument comes with a flat offset into it.

numba's cache watches only `kernels.py`, so touch that file after a change here.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 16
ROUND = 8  # a patch has a multiple of this many words
_MOST_STEPS = 31  # of two rounds each, after which a byte's count could overflow

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_WORDS, _FLOATS = ir.VectorType(_I32, LANES), ir.VectorType(ir.FloatType(), LANES)
_BYTES, _HALVES = ir.VectorType(_I8, 4 * LANES), ir.VectorType(ir.IntType(16), 2 * LANES)


def _constant(value: int) -> Any:
    return ir.Constant(_WORDS, [value] * LANES)


class _Vectors:
    """Writes operations on vectors of LANES words."""

    def __init__(self, context: Any, builder: Any) -> None:
        self.context, self.builder = context, builder
        # LLVM finds only some of AVX-512's shortcuts by itself.
        self.has_avx512 = "+avx512bw" in context.codegen().magic_tuple()[2].split(",")

    def addresses(self, signature: Any, args: Any, count: int) -> list[Any]:
        """The pointers that the first `count` pairs of (array, flat offset) among `args` stand for."""
        context, builder = self.context, self.builder
        arrays = [context.make_array(signature.args[2 * i])(context, builder, args[2 * i]) for i in range(count)]
        return [builder.gep(array.data, [args[2 * i + 1]]) for i, array in enumerate(arrays)]

    def call(self, name: str, result: Any, *inputs: Any) -> Any:
        kind = ir.FunctionType(result, [value.type for value in inputs])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, f"llvm.{name}"), inputs)

    def pointer(self, address: Any, kind: ir.VectorType) -> Any:
        return self.builder.bitcast(address, kind.as_pointer())

    def load(self, address: Any, kind: ir.VectorType = _WORDS) -> Any:
        return self.builder.load(self.pointer(address, kind), align=4)

    def spread(self, word: Any) -> Any:
        first = self.builder.insert_element(ir.Constant(_WORDS, ir.Undefined), word, _I32(0))
        return self.builder.shuffle_vector(first, first, _constant(0))

    def first_lanes(self, count: Any) -> Any:
        lanes = ir.Constant(_WORDS, list(range(LANES)))
        return self.builder.icmp_signed("<", lanes, self.spread(self.builder.trunc(count, _I32)))

    def count_bits(self, words: Any) -> Any:
        """The set bits of each byte."""
        counts = self.call(f"ctpop.v{4 * LANES}i8", _BYTES, self.builder.bitcast(words, _BYTES))
        return self.builder.bitcast(counts, _WORDS)

    def sum_bytes(self, words: Any) -> Any:
        builder = self.builder
        if self.has_avx512:  # two multiply-adds by 1
            ones = ir.Constant(_BYTES, [1] * 4 * LANES), ir.Constant(_HALVES, [1] * 2 * LANES)
            halves = self.call("x86.avx512.pmaddubs.w.512", _HALVES, builder.bitcast(words, _BYTES), ones[0])
            return self.call("x86.avx512.pmaddw.d.512", _WORDS, halves, ones[1])
        even, odd = (builder.and_(w, _constant(0x00FF00FF)) for w in (words, builder.lshr(words, _constant(8))))
        halves = builder.add(even, odd)
        return builder.add(builder.and_(halves, _constant(0xFFFF)), builder.lshr(halves, _constant(16)))

    def add_bits(self, level: Any, a: Any, *flips: Any) -> Any:
        """Add the bits a and b to those in `level` and return the carry, where the two `flips` xor to `a ^ b`."""
        builder = self.builder
        before = builder.load(level)
        if self.has_avx512:
            after = self.call("x86.avx512.pternlog.d.512", _WORDS, *flips, before, _I32(0x96))
            carry = self.call("x86.avx512.pternlog.d.512", _WORDS, a, before, after, _I32(0xD4))
        else:  # If the sum changed, a and b differed and the old sum decides. Otherwise a equals b.
            changed = builder.xor(*flips)
            after = builder.xor(before, changed)
            carry = builder.or_(builder.and_(changed, before), builder.and_(builder.not_(changed), a))
        builder.store(after, level)
        return carry

    def mismatches(self, patch: Any, weights: Any, rounds: Any) -> Any:
        """`popcount(patch ^ weights)` over `rounds * ROUND` words, for each lane of the weights.

        Without a vector popcount instruction, counting costs several times as much as logic. So carry-save
        adders (Harley and Seal) first reduce sixteen words to one whose bits weigh 16. Words come in pairs
        (a, a ^ b), which makes an adder of the first level three instructions where there is ternary logic.
        """
        builder = self.builder
        *levels, sixteens, total = (cgutils.alloca_once_value(builder, _constant(0)) for _ in range(6))

        def operands(at: Any) -> tuple[Any, Any]:
            word = builder.load(builder.gep(patch, [at]))
            return self.spread(word), self.load(builder.gep(weights, [builder.mul(at, _I64(LANES))]))

        def carry_of(first: Any, depth: int) -> Any:
            """Add `2**depth` words to the lowest `depth` levels."""
            if depth == 1:
                a, flips = operands(first), operands(builder.add(first, _I64(1)))
                return self.add_bits(levels[0], builder.xor(*a), *flips)
            a, b = (carry_of(builder.add(first, _I64(at)), depth - 1) for at in (0, 2 ** (depth - 1)))
            return self.add_bits(levels[depth - 1], a, b, a)

        odd, length = builder.and_(rounds, _I64(1)), builder.mul(rounds, _I64(ROUND))
        with builder.if_then(builder.trunc(odd, ir.IntType(1))):
            builder.store(carry_of(_I64(0), 3), levels[3])
        stretch = _I64(2 * ROUND * _MOST_STEPS)
        with cgutils.for_range_slice(builder, builder.mul(odd, _I64(ROUND)), length, stretch) as (start, _):
            stop = self.call("smin.i64", _I64, builder.add(start, stretch), length)
            builder.store(_constant(0), sixteens)
            with cgutils.for_range_slice(builder, start, stop, _I64(2 * ROUND)) as (first, _):
                builder.store(builder.add(builder.load(sixteens), self.count_bits(carry_of(first, 4))), sixteens)
            builder.store(builder.add(builder.load(total), self.sum_bytes(builder.load(sixteens))), total)
        rest = self.count_bits(builder.load(levels[3]))
        for level in levels[2::-1]:
            rest = builder.add(builder.add(rest, rest), self.count_bits(builder.load(level)))
        return builder.add(self.sum_bytes(rest), builder.shl(builder.load(total), _constant(4)))


def _signature(result: Any, *arrays: Any, numbers: int = 0) -> Any:
    return result(*(kind for array in arrays for kind in (array, types.intp)), *[types.intp] * numbers)


@intrinsic
def pack_word(_: Any, x: Any, x_at: Any, gain: Any, gain_at: Any, offset: Any, offset_at: Any) -> Any:
    """For 32 floats: the bits of `not x * gain + offset >= 0`, and in the upper half those of `abs(x) != 1`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vectors, floats = _Vectors(context, builder), ir.VectorType(ir.FloatType(), 32)
        x, gain, offset = (vectors.load(at, floats) for at in vectors.addresses(signature, args, 3))
        zero, one = (ir.Constant(floats, [value] * 32) for value in (0.0, 1.0))
        negative = builder.fcmp_unordered("<", builder.fadd(builder.fmul(x, gain), offset), zero)
        other = builder.fcmp_unordered("!=", builder.fmul(x, x), one)
        low, high = (builder.zext(builder.bitcast(bits, _I32), _I64) for bits in (negative, other))
        return builder.or_(low, builder.shl(high, _I64(32)))

    return _signature(types.int64, x, gain, offset), generate


@intrinsic
def copy_words(_: Any, source: Any, source_at: Any, out: Any, out_at: Any, count: Any) -> Any:
    """Write LANES words: the first `count` from `source`, and then zeros."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vectors = _Vectors(context, builder)
        source, out = (vectors.pointer(at, _WORDS) for at in vectors.addresses(signature, args, 2))
        mask = vectors.first_lanes(args[4])
        words = vectors.call(f"masked.load.v{LANES}i32.p0", _WORDS, source, _I32(4), mask, _constant(0))
        builder.store(words, out, align=4)

    return _signature(types.void, source, out, numbers=1), generate


@intrinsic
def write_pooled(
    _: Any,
    patches: Any,
    patches_at: Any,
    weights: Any,
    weights_at: Any,
    border: Any,
    border_at: Any,
    baseline: Any,
    baseline_at: Any,
    affine: Any,
    affine_at: Any,
    out: Any,
    out_at: Any,
    window: Any,
    rounds: Any,
    count: Any,
) -> Any:
    """Write `count` channels, at most LANES, of one output pixel: the highest of `window` dot products, scaled."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vectors, (window, rounds, count) = _Vectors(context, builder), args[12:]
        patches, weights, border, baseline, affine, out = vectors.addresses(signature, args, 6)
        best = cgutils.alloca_once_value(builder, _constant(-(2**31)))
        with cgutils.for_range(builder, window) as place:  # no scale is negative, so the integer sums can be pooled
            patch = builder.gep(patches, [builder.mul(place.index, builder.mul(rounds, _I64(ROUND)))])
            differing = vectors.mismatches(patch, weights, rounds)
            pattern = builder.sext(builder.load(builder.gep(border, [place.index])), _I64)
            most = vectors.load(builder.gep(baseline, [builder.mul(pattern, _I64(LANES))]))
            dot = builder.sub(most, builder.add(differing, differing))
            builder.store(vectors.call(f"smax.v{LANES}i32", _WORDS, builder.load(best), dot), best)
        alpha, bias = (vectors.load(builder.gep(affine, [_I64(at)]), _FLOATS) for at in (0, LANES))
        result = builder.fadd(builder.fmul(builder.sitofp(builder.load(best), _FLOATS), alpha), bias)
        store = f"masked.store.v{LANES}f32.p0"
        vectors.call(store, ir.VoidType(), result, vectors.pointer(out, _FLOATS), _I32(4), vectors.first_lanes(count))

    return _signature(types.void, patches, weights, border, baseline, affine, out, numbers=3), generate
