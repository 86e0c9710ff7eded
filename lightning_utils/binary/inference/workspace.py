"""Where the maps between the steps lie, and their scratch. Two share a place if no call needs both."""

import math
from dataclasses import dataclass

from lightning_utils.binary.inference.kernels.code import rounded_up
from lightning_utils.binary.inference.ops import Pair, Shape, pair

# A map's address is an offset from that of its slot. The network's inputs and outputs have the slots after these.
CONSTANT, WORKSPACE, FLAGS, FIRST_TENSOR = range(4)


@dataclass(eq=False)
class Buffer:
    """The memory of a map, with its channels last and so many `bits` for each.

    Args:
        first: The number of the first call that writes it, and `last` that of the last that reads it.
        offset: Within the workspace.
        over: A shortcut that the same call reads, pixel for pixel, and whose place it may take.
        behind: An input that the same call is the last to read, and by how many bytes that must start ahead.
    """

    shape: Shape
    bits: int = 32
    slot: int = WORKSPACE
    first: int = 0
    last: int = 0
    offset: int = 0
    over: "Buffer | None" = None
    behind: "tuple[Buffer, int] | None" = None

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


def place(sizes: dict[Buffer, int]) -> int:
    """Give each buffer of so many bytes the lowest offset that is free, the largest first. Return the bytes of all."""
    chains: dict[Buffer, list[Buffer]] = {}  # of buffers that take each other's place
    for buffer in sorted(sizes, key=lambda buffer: buffer.first):
        takes_over = (over := buffer.over) in chains and over.last == buffer.first
        chains[buffer] = [*chains.pop(over), buffer] if takes_over and over else [buffer]
    placed: list[tuple[Buffer, Buffer]] = []  # the first and the last of each chain
    for last, chain in sorted(chains.items(), key=lambda each: -sizes[each[0]]):
        offset, size = 0, rounded_up(sizes[last], 64)
        for other, others_last in sorted(placed, key=lambda each: each[0].offset):
            if other.first <= last.last and chain[0].first <= others_last.last and other.offset < offset + size:
                lead = other.behind[1] if other.behind and other.behind[0] is last else sizes[other]
                offset = max(offset, other.offset + rounded_up(lead, 64))
        placed.append((chain[0], last))
        for buffer in chain:
            buffer.offset = offset
    return max((buffer.offset + rounded_up(size, 64) for buffer, size in sizes.items()), default=0)
