"""Store weights at their bits, with the standard operators that unpack them as the file loads."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from lightning_utils.binary.inference.onnx.editing import Editor, array_of
from lightning_utils.scheme.detection import find_levels, snap
from lightning_utils.scheme.layout import Layout
from lightning_utils.scheme.levels import Levels

_FEWEST_WEIGHTS = 256  # below which the operators take more room than they save


@dataclass(frozen=True)
class LowBit:
    """A weight and its levels. A BatchNorm that has been folded in leaves each filter as many as it had."""

    weight: Tensor
    levels: Levels

    @classmethod
    def of(cls, value: ir.Value | None, layout: Layout | None = None) -> "LowBit | None":
        if (array := array_of(value)) is None or array.ndim < 2 or array.dtype.kind != "f" or not array.size:
            return None
        weight = torch.tensor(array)
        levels = find_levels(weight, layout) or find_levels(weight := snap(weight, weight), layout)
        if (
            levels is not None
            and levels.integers is None
            and (even := find_levels(near := snap(weight, weight), layout))
        ):
            weight, levels = (near, even) if even.integers and even.bits <= levels.bits else (weight, levels)
        return None if levels is None else cls(weight, levels)

    def by_filter(self, edit: Editor, column: Tensor) -> ir.Value:
        """A constant with a value for each filter, which broadcasts over the weight."""
        layout = self.levels.layout
        values = layout.as_stored(
            column.reshape(-1, *[1] * (self.weight.ndim - 1)).expand_as(layout.by_filter(self.weight))
        )
        for dim in range(values.ndim):
            first = values.narrow(dim, 0, 1)
            values = first if bool((values == first).all()) else values
        return edit.constant(values.numpy())

    def codes(self, edit: Editor) -> ir.Value:
        """As `int32`. Their bits are stored in groups of 8, 4, 2 or 1, and a table has the groups of each byte."""
        codes, parts, done = self.levels.codes(self.weight).numpy().ravel(), [], 0
        for bits in (bits for bits in (8, 4, 2, 1) if self.levels.bits & bits):
            shifts, mask = np.arange(0, 8, bits, dtype=np.uint8), 2**bits - 1
            groups = np.pad(codes >> done & mask, (0, -len(codes) % len(shifts))).reshape(-1, len(shifts))
            part = edit.node("Cast", edit.constant((groups << shifts).sum(1), np.uint8), to=ir.DataType.INT32)
            if bits < 8:
                table = edit.constant((np.arange(256)[:, None] >> shifts & mask) << done, np.uint8)
                part = edit.node("Gather", edit.node("Cast", table, to=ir.DataType.INT32), part)
            if groups.size > len(codes):
                flat = edit.node("Reshape", part, edit.constant([-1]))
                part = edit.node("Slice", flat, edit.constant([0]), edit.constant([len(codes)]))
            parts.append(edit.node("Reshape", part, edit.constant(self.weight.shape)))
            done += bits
        while len(parts) > 1:
            parts.append(edit.node("Add", parts.pop(), parts.pop()))
        return parts[0]

    @property
    def lowest(self) -> Tensor:
        """For even levels, each filter's integer at code 0."""
        assert self.levels.integers is not None
        zero_points = torch.zeros(1, 1) if self.levels.zero_points is None else self.levels.zero_points
        return (self.levels.integers.start - zero_points).to(self.weight.dtype)

    def integers(self, edit: Editor) -> ir.Value:
        """For even levels, as floats."""
        assert self.levels.integers is not None
        x = edit.node("Cast", self.codes(edit), to=ir.tensor(self.lowest.numpy()).dtype)
        if (step := self.levels.integers.step) != 1:
            x = edit.node("Mul", x, edit.constant(step, self.lowest.numpy().dtype))
        return edit.node("Add", x, self.by_filter(edit, self.lowest))

    def values(self, edit: Editor) -> ir.Value:
        if self.levels.scales is not None:
            return edit.node("Mul", self.integers(edit), self.by_filter(edit, self.levels.scales))
        rows = torch.arange(len(table := self.levels.table), dtype=torch.int32) * self.levels.count
        places = edit.node("Add", self.codes(edit), self.by_filter(edit, rows))
        return edit.node("Gather", edit.constant(table.flatten().numpy()), places)


def pack_weights(edit: Editor) -> int:
    """Pack the low-bit weights that are still in use as floats, and return their number."""
    used = [x for x in edit.graph.initializers.values() if x.uses() and np.asarray(array_of(x)).size >= _FEWEST_WEIGHTS]
    found = {value: low_bit for value in used if (low_bit := LowBit.of(value))}
    edit.place = edit.graph[0]
    for value, low_bit in found.items():
        value.replace_all_uses_with(low_bit.values(edit))
    return len(found)
