"""XNOR and popcount on packed bits, compiled by numba once and cached.

A set bit stands for -1, so a dot product of n signs is `n - 2 * popcount(x ^ w)`. Activations are packed
along the channels into 32-bit words. Weights are laid out as (block, word, LANES): one vector holds the
same word of LANES output channels.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, prange, types
from numba.core import cgutils
from numba.extending import intrinsic

u64 = np.uint64
LANES = 16
ROUND = 8  # words that the adder tree takes at a time
_MOST_ROUNDS = 31  # after which a byte's count could overflow
_TILE = 32  # output pixels whose patches are gathered together, to reuse a block of weights in the cache

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_WORDS, _BYTES = ir.VectorType(_I32, LANES), ir.VectorType(_I8, 4 * LANES)
_HALVES = ir.VectorType(ir.IntType(16), 2 * LANES)


def _addresses(context: Any, builder: Any, signature: Any, args: Any, count: int) -> list[Any]:
    """The pointers that the first `count` pairs of (array, flat offset) among `args` stand for."""
    arrays = [context.make_array(signature.args[2 * i])(context, builder, args[2 * i]) for i in range(count)]
    return [builder.gep(array.data, [args[2 * i + 1]]) for i, array in enumerate(arrays)]


def _load(builder: Any, pointer: Any, kind: ir.VectorType) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=4)


@intrinsic
def _add_mismatches(
    typing: Any, patch: Any, patch_at: Any, weights: Any, weights_at: Any, out: Any, out_at: Any, rounds: Any
) -> Any:
    """Add `popcount(patch ^ weights)` over `rounds * ROUND` words to LANES counts.

    Without a vector popcount instruction, counting costs several times as much as logic. So carry-save
    adders (Harley and Seal) first reduce eight words to one whose bits weigh 8. Words come in pairs
    (a, a ^ b), which makes an adder of the first level three instructions where there is ternary logic.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        patch, weights, out = _addresses(context, builder, signature, args, 3)
        ctpop = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(_BYTES, [_BYTES]), f"llvm.ctpop.v{4 * LANES}i8"
        )

        # LLVM finds only some of AVX-512's shortcuts by itself.
        has_avx512 = "+avx512bw" in context.codegen().magic_tuple()[2].split(",")

        def x86(name: str, result: Any, *inputs: Any) -> Any:
            kind = ir.FunctionType(result, [value.type for value in inputs])
            return builder.call(
                cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.avx512.{name}.512"), inputs
            )

        def ternary(table: int, *inputs: Any) -> Any:
            return x86("pternlog.d", _WORDS, *inputs, _I32(table))

        def constant(value: int) -> Any:
            return ir.Constant(_WORDS, [value] * LANES)

        def count(words: Any) -> Any:
            return builder.bitcast(builder.call(ctpop, [builder.bitcast(words, _BYTES)]), _WORDS)

        def add_bytes(words: Any) -> Any:
            if has_avx512:  # two multiply-adds by 1
                halves = x86("pmaddubs.w", _HALVES, builder.bitcast(words, _BYTES), ir.Constant(_BYTES, [1] * 64))
                return x86("pmaddw.d", _WORDS, halves, ir.Constant(_HALVES, [1] * 32))
            halves = builder.add(
                *(builder.and_(w, constant(0x00FF00FF)) for w in (words, builder.lshr(words, constant(8))))
            )
            return builder.add(builder.and_(halves, constant(0xFFFF)), builder.lshr(halves, constant(16)))

        def operands(at: Any) -> tuple[Any, Any]:
            word = builder.load(builder.gep(patch, [at]))
            spread = builder.insert_element(ir.Constant(_WORDS, ir.Undefined), word, _I32(0))
            weight = _load(builder, builder.gep(weights, [builder.mul(at, _I64(LANES))]), _WORDS)
            return builder.shuffle_vector(spread, spread, constant(0)), weight

        def add(level: Any, a: Any, *flips: Any) -> Any:
            """Add a and b to `level` and return the carry, where the two `flips` xor to `a ^ b`."""
            before = builder.load(level)
            after = ternary(0x96, *flips, before) if has_avx512 else builder.xor(before, builder.xor(*flips))
            builder.store(after, level)
            if has_avx512:
                return ternary(0xD4, a, before, after)
            # If the sum changed, a and b differed and the old sum decides. Otherwise a equals b.
            changed = builder.xor(before, after)
            return builder.or_(builder.and_(changed, before), builder.and_(builder.not_(changed), a))

        ones, twos, fours, eights = (cgutils.alloca_once_value(builder, constant(0)) for _ in range(4))
        with cgutils.for_range(builder, args[6]) as loop:
            first = builder.mul(loop.index, _I64(ROUND))
            words = [operands(builder.add(first, _I64(i))) for i in range(ROUND)]
            carries = [add(ones, builder.xor(*words[i]), *words[i + 1]) for i in range(0, ROUND, 2)]
            for level in (twos, fours):
                carries = [add(level, a, b, a) for a, b in zip(carries[::2], carries[1::2], strict=True)]
            builder.store(builder.add(builder.load(eights), count(carries[0])), eights)
        low = count(builder.load(fours))
        for level in (twos, ones):
            low = builder.add(builder.add(low, low), count(builder.load(level)))
        total = builder.add(add_bytes(low), builder.shl(add_bytes(builder.load(eights)), constant(3)))
        builder.store(
            builder.add(_load(builder, out, _WORDS), total), builder.bitcast(out, _WORDS.as_pointer()), align=4
        )

    return types.void(patch, types.intp, weights, types.intp, out, types.intp, types.intp), generate


@intrinsic
def _pack_word(typing: Any, x: Any, x_at: Any, gain: Any, gain_at: Any, offset: Any, offset_at: Any) -> Any:
    """For 32 floats: the bits of `not x * gain + offset >= 0`, and in the upper half those of `abs(x) != 1`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        floats = ir.VectorType(ir.FloatType(), 32)
        x, gain, offset = (_load(builder, at, floats) for at in _addresses(context, builder, signature, args, 3))
        negative = builder.fcmp_unordered(
            "<", builder.fadd(builder.fmul(x, gain), offset), ir.Constant(floats, [0.0] * 32)
        )
        other = builder.fcmp_unordered("!=", builder.fmul(x, x), ir.Constant(floats, [1.0] * 32))
        low, high = (builder.zext(builder.bitcast(bits, _I32), _I64) for bits in (negative, other))
        return builder.or_(low, builder.shl(high, _I64(32)))

    return types.int64(x, types.intp, gain, types.intp, offset, types.intp), generate


@njit(parallel=True, cache=True)
def pack(x: np.ndarray, gain: np.ndarray, offset: np.ndarray, bits: np.ndarray) -> int:
    """Pack the signs of `x * gain + offset` (pixels x channels) into `bits`. Returns 0 if all of `x` is -1 or 1."""
    pixels, channels = x.shape
    strays = 0
    for pixel in prange(pixels):
        for word in range(channels // 32):
            both = _pack_word(x, pixel * channels + 32 * word, gain, 32 * word, offset, 32 * word)
            bits[pixel, word] = both & 0xFFFFFFFF
            strays += (both >> 32) != 0
        if channels % 32:
            rest = 0
            for channel in range(channels - channels % 32, channels):
                rest |= (0 if x[pixel, channel] * gain[channel] + offset[channel] >= 0 else 1) << (channel % 32)
                strays += abs(x[pixel, channel]) != 1
            bits[pixel, channels // 32] = rest
    return strays


@njit(parallel=True, cache=True)
def convolve(
    bits: np.ndarray,
    weights: np.ndarray,
    sources: np.ndarray,
    border: np.ndarray,
    baseline: np.ndarray,
    alpha: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
    threads: int,
) -> None:
    """Fill `out` (images x pixels x channels) with a binary convolution, max-pooled over windows.

    Args:
        bits: The packed input, (images, pixels, words).
        weights: The packed weights, (blocks, words of a patch, LANES).
        sources: For each output pixel, place in its pooling window and tap: the input pixel, or -1 for padding.
        border: For each output pixel and place in its window: its row of `baseline`.
        baseline: For each pattern of padded taps and each channel: the sum if no bit differed. Padding is
            read as +1, and this takes that back.
        alpha: Each channel's scale.
        bias: Each channel's bias.
        out: The result.
        threads: Into how many parts to cut the work.
    """
    images, pixels, channels = out.shape
    _, window, taps = sources.shape
    blocks, length, _ = weights.shape
    depth, rounds = bits.shape[2], length // ROUND
    tile = max(1, _TILE // window)
    # With few pixels, as in a Linear layer at batch 1, the threads share out the channels instead.
    by_channel = images * pixels < tile * threads
    for thread in prange(threads):
        start, stop = (
            (0, images * pixels)
            if by_channel
            else (images * pixels * thread // threads, images * pixels * (thread + 1) // threads)
        )
        low, high = (blocks * thread // threads, blocks * (thread + 1) // threads) if by_channel else (0, blocks)
        # Flat, unsigned indices below: slices cost reference counts, and signed ones a check that stops vectorizing.
        first, width = u64(low * LANES), u64(max(min(high * LANES, channels) - low * LANES, 0))
        patches = np.zeros((tile * window, length), np.uint32)
        counts = np.zeros((tile * window, blocks * LANES), np.int32)
        best = np.empty(blocks * LANES, np.int32)
        for begin in range(start, stop, tile):
            outputs = min(tile, stop - begin)
            for i in range(outputs):
                image, pixel = divmod(begin + i, pixels)
                for place in range(window):
                    row = u64(i * window + place)
                    for tap in range(taps):
                        source, at = sources[pixel, place, tap], u64(tap * depth)
                        keep = np.uint32(0xFFFFFFFF if source >= 0 else 0)
                        for word in range(u64(depth)):
                            patches[row, at + word] = bits[u64(image), u64(max(source, 0)), word] & keep
                    for word in range(u64(taps * depth // 2)):
                        patches[row, word + word + u64(1)] ^= patches[row, word + word]
                    if taps * depth % 2:
                        patches[row, taps * depth] = patches[row, taps * depth - 1]
            for block in range(low, high):
                for done in range(0, rounds, _MOST_ROUNDS):
                    at_word, chunk = done * ROUND, min(_MOST_ROUNDS, rounds - done)
                    at_weight = (block * length + at_word) * LANES
                    for r in range(outputs * window):
                        at_count = (r * blocks + block) * LANES
                        _add_mismatches(patches, r * length + at_word, weights, at_weight, counts, at_count, chunk)
            for i in range(outputs):
                image, pixel = divmod(begin + i, pixels)
                best[:] = np.iinfo(np.int32).min
                for place in range(window):  # no alpha is negative, so pooling the integer sums is the same
                    row, pattern = u64(i * window + place), u64(border[pixel, place])
                    for c in range(first, first + width):
                        best[c] = max(best[c], np.int32(baseline[pattern, c] - 2 * counts[row, c]))
                        counts[row, c] = 0
                for c in range(first, first + width):
                    out[u64(image), u64(pixel), c] = np.float32(best[c]) * alpha[c] + bias[c]
