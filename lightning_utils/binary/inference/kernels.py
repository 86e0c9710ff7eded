"""XNOR and popcount on packed bits, compiled by numba once and cached.

A set bit stands for -1, so a dot product of n signs is `n - 2 * popcount(x ^ w)`. Activations are packed
along the channels into 32-bit words. Weights are laid out as (block, word, LANES): one vector holds the
same word of LANES output channels.
"""

import numpy as np
from numba import njit, prange

from lightning_utils.binary.inference.vectors import LANES, ROUND, copy_words, pack_word, write_pooled

_TILE = 32  # output pixels whose patches are gathered together, to reuse a block of weights in the cache


@njit(parallel=True, cache=True)
def pack(x: np.ndarray, gain: np.ndarray, offset: np.ndarray, bits: np.ndarray) -> int:
    """Pack the signs of `x * gain + offset` (pixels x channels) into `bits`. Returns 0 if all of `x` is -1 or 1."""
    pixels, channels = x.shape
    strays = 0
    for pixel in prange(pixels):
        for word in range(channels // 32):
            both = pack_word(x, pixel * channels + 32 * word, gain, 32 * word, offset, 32 * word)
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
    affine: np.ndarray,
    out: np.ndarray,
    threads: int,
) -> None:
    """Fill `out` (images x pixels x channels) with a binary convolution, max-pooled over windows.

    Args:
        bits: The packed input, (images, pixels, words).
        weights: The packed weights, (blocks, words of a patch, LANES).
        sources: For each output pixel, place in its pooling window and tap: the input pixel, or -1 for padding.
        border: For each output pixel and place in its window: its pattern of padded taps.
        baseline: The sums if no bit differed, (blocks, patterns, LANES). Padding is read as +1, and this takes
            that back.
        affine: The channels' scales and biases, (blocks, 2, LANES).
        out: The result.
        threads: Into how many parts to cut the work.
    """
    images, pixels, channels = out.shape
    _, window, taps = sources.shape
    blocks, length, _ = weights.shape
    _, area, depth = bits.shape
    tile, total, patterns = max(1, _TILE // window), images * pixels, baseline.shape[1]
    # With few pixels, as in a Linear layer at batch 1, the threads share out the channels instead.
    by_channel = total < tile * threads
    for thread in prange(threads):
        start, stop = (0, total) if by_channel else (total * thread // threads, total * (thread + 1) // threads)
        low, high = (blocks * thread // threads, blocks * (thread + 1) // threads) if by_channel else (0, blocks)
        pairs = np.zeros((tile * window * length + LANES) // 2, np.uint64)  # a copy may run on into the spare words
        patches = pairs.view(np.uint32)
        for begin in range(start, stop, tile):
            outputs, (image, first) = min(tile, stop - begin), divmod(begin, pixels)
            pixel = first
            for i in range(outputs):
                for place in range(window):
                    for tap in range(taps):
                        source, at = sources[pixel, place, tap], (i * window + place) * length + tap * depth
                        for word in range(0, depth, LANES):
                            count = depth - word if source >= 0 else 0
                            copy_words(bits, (image * area + source) * depth + word, patches, at + word, count)
                image, pixel = (image, pixel + 1) if pixel + 1 < pixels else (image + 1, 0)
            for pair in range(np.uint64(outputs * window * length // 2)):  # from (a, b) to (a, a ^ b)
                pairs[pair] ^= pairs[pair] << np.uint64(32)
            for block in range(low, high):
                pixel, lane = first, block * LANES
                for i in range(outputs):
                    write_pooled(
                        patches, i * window * length,
                        weights, lane * length,
                        border, pixel * window,
                        baseline, lane * patterns,
                        affine, lane * 2,
                        out, (begin + i) * channels + lane,
                        window, length // ROUND, channels - lane,
                    )  # fmt: skip
                    pixel = pixel + 1 if pixel + 1 < pixels else 0
