"""Where the maps between the steps lie. One takes the place of another whose last reader has run."""

import math
from dataclasses import dataclass

from lightning_utils.binary.inference.kernels.code import rounded_up
from lightning_utils.binary.inference.kernels.kernel import WORKSPACE
from lightning_utils.binary.inference.ops import Pair, Shape, pair


@dataclass(eq=False)
class Buffer:
    """The memory of a map, with its channels last and so many `bits` for each.

    Args:
        first: The number of the first call that writes it, and `last` that of the last that reads it.
        offset: Within the workspace of one image.
        over: A shortcut that the same call reads, pixel for pixel, and whose place it may take.
    """

    shape: Shape
    bits: int = 32
    slot: int = WORKSPACE
    first: int = 0
    last: int = 0
    offset: int = 0
    over: "Buffer | None" = None

    @property
    def sides(self) -> Pair:
        """The height and the width. Features are one pixel."""
        return pair(self.shape[2:] or 1)

    @property
    def pixel_size(self) -> int:
        return -(-self.shape[1] * self.bits // 8)

    @property
    def size(self) -> int:
        """The bytes of one image."""
        return math.prod(self.sides) * self.pixel_size

    @property
    def end(self) -> int:
        return self.offset + rounded_up(self.size, 64)


def place(buffers: list[Buffer]) -> int:
    """Give each buffer, in the order of their writing, the lowest offset that is free. Return the bytes of all."""
    alive: list[Buffer] = []
    for buffer in buffers:
        alive = [other for other in alive if other.last >= buffer.first]
        if (over := buffer.over) in alive and over.last == buffer.first:
            buffer.offset = over.offset
        else:
            for other in sorted(alive, key=lambda other: other.offset):
                if other.offset < buffer.end:
                    buffer.offset = max(buffer.offset, other.end)
        alive.append(buffer)
    return max((buffer.end for buffer in buffers), default=0)
