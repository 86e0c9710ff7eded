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

LANES = 16
ROUND = 8  # words that the adder tree takes at a time
_MOST_ROUNDS = 31  # after which a byte's count could overflow
_TILE = 32  # output pixels whose patches are gathered together, to reuse a block of weights in the cache

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_WORDS, _BYTES = ir.VectorType(_I32, LANES), ir.VectorType(_I8, 4 * LANES)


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

        def constant(value: int) -> Any:
            return ir.Constant(_WORDS, [value] * LANES)

        def count(words: Any) -> Any:
            return builder.bitcast(builder.call(ctpop, [builder.bitcast(words, _BYTES)]), _WORDS)

        def add_bytes(words: Any) -> Any:
            halves = builder.add(
                *(builder.and_(w, constant(0x00FF00FF)) for w in (words, builder.lshr(words, constant(8))))
            )
            return builder.add(builder.and_(halves, constant(0xFFFF)), builder.lshr(halves, constant(16)))

        def differing(at: Any) -> Any:
            word = builder.insert_element(
                ir.Constant(_WORDS, ir.Undefined), builder.load(builder.gep(patch, [at])), _I32(0)
            )
            spread = builder.shuffle_vector(word, word, constant(0))
            return builder.xor(spread, _load(builder, builder.gep(weights, [builder.mul(at, _I64(LANES))]), _WORDS))

        def add(level: Any, a: Any, a_xor_b: Any) -> Any:
            before = builder.load(level)
            after = builder.xor(before, a_xor_b)
            builder.store(after, level)
            changed = builder.xor(before, after)
            return builder.or_(builder.and_(changed, before), builder.and_(builder.not_(changed), a))

        ones, twos, fours, eights = (cgutils.alloca_once_value(builder, constant(0)) for _ in range(4))
        with cgutils.for_range(builder, args[6]) as loop:
            first = builder.mul(loop.index, _I64(ROUND))
            words = [differing(builder.add(first, _I64(i))) for i in range(ROUND)]
            carries = [add(ones, *words[i : i + 2]) for i in range(0, ROUND, 2)]
            for level in (twos, fours):
                carries = [add(level, a, builder.xor(a, b)) for a, b in zip(carries[::2], carries[1::2], strict=True)]
            builder.store(builder.add(builder.load(eights), count(carries[0])), eights)
        low = count(builder.load(fours))
        for level in (twos, ones):
            low = builder.add(builder.add(low, low), count(builder.load(level)))
        total = builder.add(add_bytes(low), builder.shl(add_bytes(builder.load(eights)), constant(3)))
        builder.store(
            builder.add(_load(builder, out, _WORDS), total),
            builder.bitcast(out, _WORDS.as_pointer()),
            align=4,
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
        first, last = low * LANES, min(high * LANES, channels)
        patches = np.zeros((tile * window, length), np.uint32)
        counts = np.empty((tile * window, blocks * LANES), np.int32)
        for begin in range(start, stop, tile):
            rows = min(tile, stop - begin) * window
            for row in range(rows):
                image, pixel = divmod(begin + row // window, pixels)
                _gather(bits[image], sources[pixel, row % window], patches[row], taps, depth)
            counts[:rows] = 0
            for block in range(low, high):
                for done in range(0, rounds, _MOST_ROUNDS):
                    at, todo = (block * length + done * ROUND) * LANES, min(_MOST_ROUNDS, rounds - done)
                    for row in range(rows):
                        _add_mismatches(
                            patches,
                            row * length + done * ROUND,
                            weights,
                            at,
                            counts,
                            (row * blocks + block) * LANES,
                            todo,
                        )
            for row in range(0, rows, window):
                image, pixel = divmod(begin + row // window, pixels)
                result = out[image, pixel, first:last]
                for place in range(window):
                    _finish(
                        counts[row + place, first:last],
                        baseline[border[pixel, place], first:last],
                        alpha[first:last],
                        bias[first:last],
                        result,
                        place == 0,
                    )


@njit(cache=True, inline="always")
def _gather(bits: np.ndarray, sources: np.ndarray, patch: np.ndarray, taps: int, depth: int) -> None:
    # Unsigned indices spare the check for negative ones.
    for tap in range(taps):
        source = sources[tap]
        for word in range(depth):
            patch[np.uint64(tap * depth + word)] = bits[np.uint64(source), np.uint64(word)] if source >= 0 else 0
    for pair in range(len(patch) // 2):
        patch[2 * pair + 1] = patch[2 * pair] ^ patch[2 * pair + 1] if 2 * pair + 1 < taps * depth else patch[2 * pair]


@njit(cache=True)
def _finish(
    counts: np.ndarray,
    baseline: np.ndarray,
    alpha: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
    is_first: bool,
) -> None:
    for channel in range(len(out)):
        value = (
            np.float32(np.int32(baseline[channel] - counts[channel] - counts[channel])) * alpha[channel] + bias[channel]
        )
        out[channel] = value if is_first or value > out[channel] else out[channel]
