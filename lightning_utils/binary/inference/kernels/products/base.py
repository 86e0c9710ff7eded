"""What all products share: how a pixel is prepared, how the weights lie, and the loops around a tile of sums.

A *word* is the piece of a prepared pixel that one instruction multiplies with a vector of weights, whose lanes are the
outputs. No patch is copied: a table has each word's offset from the first pixel of its patch.
"""

import itertools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from lightning_utils.binary.inference.kernels.code import (
    F32,
    I8,
    I16,
    I32,
    Code,
    Value,
    filled,
    rounded_up,
    vector,
)
from lightning_utils.binary.inference.target import Target

_CACHED_WEIGHTS = 12_288  # bytes that stay in the first-level cache while the pixels pass


@dataclass(frozen=True)
class Layer:
    """What a product's code depends on of its convolution. No size of an image is among it.

    Args:
        integers: The range of the weights, or None for real ones.
        top: The largest code of an input, or None for floats.
        takes_signs: Whether the inputs are all -1 or 1.
        is_single: Whether there is only one pixel to compute, as for a Linear layer at batch 1.
    """

    inputs: int
    outputs: int
    taps: int
    groups: int
    integers: range | None
    top: int | None
    zero_point: int
    takes_signs: bool
    is_single: bool


class Band(NamedTuple):
    """The addresses that a product works on, for so many `pixels` of the output."""

    pixels: Value
    prepared: Value
    places: Value  # for each of those pixels, the offset of its patch within `prepared`
    offsets: Value  # for each word of a patch
    starts: Value  # for each block of outputs, the offset of its group's first word
    weights: Value
    sums: Value
    scratch: Value
    floats: list[Value]  # the same pixels in the maps that the epilogue then reads or writes


@dataclass(frozen=True)
class Product(ABC):
    """Adds to the sums of a band, which start from the `baselines`."""

    target: Target
    layer: Layer

    word_channels, word_size = 1, 4  # the channels in a word, and its bytes
    sum_type, sum_size = I32, 4
    depth = 1  # words whose products are added up before they join the totals
    planes = 1  # passes over a patch
    longest = 2**31  # times that the totals can be added to
    has_borders = False  # whether the baselines depend on which taps are padded

    @property
    def lanes(self) -> int:
        """The outputs that a vector of weights serves."""
        return self.target.width // 4

    @property
    def vector_size(self) -> int:
        """The bytes of a vector of weights in memory."""
        return self.target.width

    def scratch_size(self, pixels: int) -> int:
        """The bytes that it needs beside the prepared pixels and the sums."""
        return 0

    @property
    def largest_tile(self) -> tuple[int, int]:
        """How many vectors of weights are taken at a time, and how many totals there may be."""
        return 4, 20 if self.target.registers == 32 else 9

    @cached_property
    def vectors(self) -> int:
        """The vectors of weights in a block of outputs."""
        needed = max(self.layer.outputs // self.layer.groups // self.lanes, 1)
        return -(-needed // -(-needed // self.largest_tile[0]))

    @property
    def rows(self) -> int:
        """The pixels that are taken at a time."""
        most = 8 if self.target.width > 4 else 4
        return 1 if self.layer.is_single else min(self.largest_tile[1] // self.vectors, most)

    @property
    def pitch(self) -> int:
        """The bytes of a pixel's sums."""
        return rounded_up(self.layer.outputs, self.lanes) * self.sum_size

    @property
    def stored_bits(self) -> int:
        """Those of a channel in the map that it reads."""
        if self.layer.top is None:
            return 32
        return 4 if self.layer.top < 16 and self.target.packs_nibbles else 8

    @property
    def pixel_size(self) -> int:
        """The bytes of a prepared pixel."""
        return -(-self.layer.inputs // self.word_channels) * self.word_size

    @cached_property
    def _first_words(self) -> tuple[list[int], int]:
        """For each block of outputs the first word of a pixel that its groups read, and how many any block reads."""
        layer, block = self.layer, self.vectors * self.lanes
        inputs, outputs = layer.inputs // layer.groups, layer.outputs // layer.groups
        firsts = np.arange(0, layer.outputs, block)
        ends = -(-((np.minimum(firsts + block, layer.outputs) - 1) // outputs + 1) * inputs // self.word_channels)
        count = int((ends - (starts := firsts // outputs * inputs // self.word_channels)).max())
        return np.minimum(starts, ends[-1] - count).tolist(), count

    @property
    def words(self) -> int:
        """Those of a patch, in each plane."""
        return rounded_up(self._first_words[1] * self.layer.taps, self.depth)

    def offsets(self, taps: np.ndarray) -> np.ndarray:
        """From the offsets of the taps. Each word runs through all taps, so that its neighbours are still cached."""
        offsets = (np.arange(self._first_words[1])[:, None] * self.word_size + taps).ravel()
        return np.pad(offsets, (0, self.words - len(offsets)))

    def starts(self) -> np.ndarray:
        return np.array(self._first_words[0]) * self.word_size

    def blank(self) -> np.ndarray:
        """A stored pixel of padding."""
        byte = self.layer.zero_point * {4: 17, 8: 1}.get(self.stored_bits, 0)
        return np.full(-(-self.layer.inputs * self.stored_bits // 8), byte, np.uint8)

    def baselines(self, by_tap: np.ndarray, is_padded: np.ndarray) -> np.ndarray:
        """For each pattern of padded taps, what the sums start from. `by_tap` has each filter's sum at each tap."""
        return np.broadcast_to(-self.layer.zero_point * by_tap.sum(1), (len(is_padded), len(by_tap)))

    def arrange(self, weight: np.ndarray) -> np.ndarray:
        """The bytes of the weights, (outputs, taps, inputs of a group), in the order in which they are read."""
        layer, (firsts, count), blocks = self.layer, self._first_words, []
        block, width = self.vectors * self.lanes, weight.shape[2]
        for first, start in zip(range(0, layer.outputs, block), firsts, strict=True):
            outputs = np.arange(first, min(first + block, layer.outputs))
            wide = self._unused((rounded_up(len(outputs), self.lanes), layer.taps, count * self.word_channels), weight)
            groups = outputs // (layer.outputs // layer.groups)
            for group in np.unique(groups):
                channel = group * width - start * self.word_channels
                wide[outputs[groups == group] - first, :, channel : channel + width] = weight[outputs[groups == group]]
            by_word = wide.reshape(len(wide), layer.taps, count, -1).transpose(2, 1, 0, 3)
            words = by_word.reshape(-1, len(wide), self.word_channels)
            blocks.append(np.ascontiguousarray(self.encoded(words)).reshape(-1).view(np.uint8))
        return np.concatenate(blocks)

    def _unused(self, shape: tuple[int, ...], weight: np.ndarray) -> np.ndarray:
        return np.zeros(shape, weight.dtype)

    @abstractmethod
    def encoded(self, words: np.ndarray) -> np.ndarray:
        """A block's weights as its vectors, from (words, outputs, channels of a word)."""

    def read(self, code: Code, pixel: Value, channel: Value, count: int) -> Value:
        """So many stored channels, as floats or as a code in each byte."""
        if self.stored_bits == 32:
            return code.read(vector(F32, count), code.at(pixel, (channel, 4)))
        if self.stored_bits == 8:
            return code.read(vector(I8, count), code.add(pixel, channel))
        pairs = code.read(vector(I8, -(-count // 2)), code.add(pixel, code.lshr(channel, 1)))
        halves = code.and_(pairs, filled(pairs.type, 15)), code.lshr(pairs, filled(pairs.type, 4))
        return code.pick(*halves, [lane // 2 + lane % 2 * pairs.type.count for lane in range(count)])

    def prepare(self, code: Code, pixel: Value, prepared: Value) -> None:
        """Turn a stored pixel into its words."""
        size = self.word_size // self.word_channels
        for channel, count in code.chunks(self.layer.inputs, max(self.target.width // size, 8)):
            values = self.converted(code, self.read(code, pixel, channel, count))
            code.write(code.widened(values, rounded_up(count, self.word_channels)), code.at(prepared, (channel, size)))

    def converted(self, code: Code, values: Value) -> Value:
        """The channels as they are within words."""
        return values

    def for_all_outputs(self, code: Code, patch: Value, offsets: Value) -> Value | None:
        """What is added to all sums of a pixel."""
        return None

    def word(self, code: Code, address: Value) -> Value:
        return code.spread(code.read(I32, address), self.lanes)

    @abstractmethod
    def term(self, code: Code, partial: Value | None, word: Value, weights: Value) -> Value:
        """Add the product of two vectors to the `partial` sum. At a `depth` of 1 that is the total."""

    def opened(self, code: Code, sums: Value) -> list[Value]:
        """The totals of a vector of outputs at the start."""
        return [code.read(vector(self.sum_type, self.lanes), sums)]

    def joined(self, code: Code, totals: list[Value], partial: Value) -> list[Value]:
        """The totals, after `depth` words more."""
        return [partial]

    def close(self, code: Code, totals: list[Value], sums: Value, plane: Value) -> None:
        code.write(totals[0], sums)

    def multiply(self, code: Code, band: Band) -> None:
        """For each block of outputs and each stretch of its weights that the cache holds, pass over all pixels."""
        width, steps = self.vector_size, self.words // self.depth
        most = min(self.longest, max(_CACHED_WEIGHTS // (self.depth * self.vectors * width), 1))
        length = -(-steps // (stretches := -(-steps // most)))
        stretches, tiles = -(-steps // length), code.divided_up(band.pixels, self.rows)
        for first, vectors in code.chunks(-(-self.layer.outputs // self.lanes), self.vectors):
            block = code.at(band.weights, (first, self.planes * self.words * width))
            start = code.read_index(code.at(band.starts, (code.udiv(first, self.vectors), 4)))
            sums, prepared = code.at(band.sums, (first, self.lanes * self.sum_size)), code.add(band.prepared, start)
            with code.loop(self.planes) as plane, code.loop(stretches) as stretch:
                word = code.at(0, (plane, self.words), (stretch, length * self.depth))
                count = code.smaller(length, code.at(steps, (stretch, -length))) if steps % length else length
                offsets, weights = code.at(band.offsets, (word, 4)), code.at(block, (word, vectors * width))
                with code.loop(tiles) as tile:
                    patches = [code.add(prepared, self._place(code, band, tile, row)) for row in range(self.rows)]
                    self._prefetch(code, band, code.mul(tile, self.rows), first, vectors)
                    here = code.at(sums, (tile, self.rows * self.pitch))
                    targets = [
                        code.add(here, row * self.pitch + column * self.lanes * self.sum_size)
                        for row in range(self.rows)
                        for column in range(vectors)
                    ]
                    results = self._tile(code, patches, offsets, weights, targets, count)
                    for totals, target in zip(results, targets, strict=True):
                        self.close(code, totals, target, plane)

    def _prefetch(self, code: Code, band: Band, pixel: Value, first: Value, vectors: int) -> None:
        """Those maps then come from memory while the products are computed."""
        for address in band.floats:
            start = code.at(address, (pixel, 4 * self.layer.outputs), (first, 4 * self.lanes))
            for row, line in itertools.product(range(self.rows), range(0, 4 * vectors * self.lanes, 64)):
                code.prefetch(code.add(start, 4 * row * self.layer.outputs + line))

    def _place(self, code: Code, band: Band, tile: Value, row: int) -> Value:
        """A last tile may run beyond the pixels. Floats repeat the last one there, since stale bytes would be slow."""
        pixel = code.at(row, (tile, self.rows))
        pixel = code.smaller(pixel, code.sub(band.pixels, 1)) if self.sum_type == F32 else pixel
        return code.read_index(code.at(band.places, (pixel, 4)))

    def _tile(
        self, code: Code, patches: list[Value], offsets: Value, weights: Value, sums: list[Value], steps: Value
    ) -> list[list[Value]]:
        """The innermost loop, with all totals in registers."""
        vectors, width = len(sums) // len(patches), self.vector_size
        carried = [offsets, weights, *(total for each in sums for total in self.opened(code, each))]
        size = (len(carried) - 2) // len(sums)

        def totals() -> list[list[Value]]:
            return [carried[start : start + size] for start in range(2, len(carried), size)]

        with code.loop(steps, carried):
            offsets, weights = carried[:2]
            partials = [each[0] if self.depth == 1 else None for each in totals()]
            for step in range(self.depth):
                offset = code.read_index(offsets, 4 * step)
                columns = [
                    code.read(vector(I32, width // 4), weights, (step * vectors + i) * width) for i in range(vectors)
                ]
                for row, patch in enumerate(patches):
                    word = self.word(code, code.add(patch, offset))
                    for place, column in enumerate(columns, row * vectors):
                        partials[place] = self.term(code, partials[place], word, column)
            carried[2:] = [x for each in zip(totals(), partials, strict=True) for x in self.joined(code, *each)]
            carried[:2] = code.add(offsets, 4 * self.depth), code.add(weights, self.depth * vectors * width)
        return totals()


def as_bytes(code: Code, values: Value) -> Value:
    """The same bits, as a vector of bytes."""
    return code.bitcast(values, vector(I8, values.type.count * values.type.element.width // 8))


def as_shorts(code: Code, values: Value) -> Value:
    """The same bits, as a vector of 16-bit integers."""
    return code.bitcast(values, vector(I16, values.type.count * values.type.element.width // 16))


def add_to(code: Code, sums: Value, values: Value, factor: Value = 1) -> None:
    """Add a vector of integers, times `factor`, to those in memory."""
    kind: ir.VectorType = values.type
    factor = (
        filled(kind, factor) if isinstance(factor, int) else code.spread(code.trunc(factor, kind.element), kind.count)
    )
    code.write(code.add(code.read(kind, sums), code.mul(values, factor)), sums)
