"""A table of what is binary in a model, and what that saves."""

import html
import math
from dataclasses import astuple, dataclass
from typing import Any

from torch import Tensor, nn

from lightning_utils.binary.forward import BinaryForward
from lightning_utils.binary.probe import probe
from lightning_utils.binary.rule import Filters, find_filters
from lightning_utils.binary.selection import LAYER_TYPES

_HEADER = ("layer", "type", "weight bits", "input bits", "parameters", "bytes", "multiply-adds")


@dataclass(frozen=True)
class Row:
    """One layer. `bytes` is what a packed file needs for its parameters and buffers."""

    name: str
    type: str
    weight_bits: int | None
    input_bits: int | None
    parameters: int
    bytes: int
    multiply_adds: int


@dataclass(frozen=True, repr=False)
class Summary:
    """The rows of `binary_summary`, which print as a table, in a notebook too."""

    rows: list[Row]
    float_bytes: int

    def _cells(self) -> list[list[str]]:
        sums = [sum(getattr(row, name) for row in self.rows) for name in ("parameters", "bytes", "multiply_adds")]
        rows = [*map(astuple, self.rows), ("total", "", None, None, *sums)]
        return [[f"{cell:,}" if isinstance(cell, int) else cell or "" for cell in row] for row in rows]

    def _caption(self) -> str:
        size, work = sum(row.bytes for row in self.rows), sum(row.multiply_adds for row in self.rows)
        binary = sum(row.multiply_adds for row in self.rows if row.weight_bits == row.input_bits == 1)
        return (
            f"{self.float_bytes / max(size, 1):.1f}x smaller than in float; "
            f"{binary / max(work, 1):.1%} of the multiply-adds are binary."
        )

    def __repr__(self) -> str:
        rows = [list(_HEADER), *self._cells()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        layout = "  ".join(f"{{:{'<' if i < 2 else '>'}{width}}}" for i, width in enumerate(widths))
        lines = [layout.format(*row) for row in rows]
        rule = "-" * len(lines[0])
        return "\n".join([lines[0], rule, *lines[1:-1], rule, lines[-1], self._caption()])

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Any) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        body = "".join(line("td", row) for row in self._cells())
        return f"<table><thead>{line('th', _HEADER)}</thead><tbody>{body}</tbody></table><p>{self._caption()}</p>"


def binary_summary(model: nn.Module, example_input: Tensor | tuple[Any, ...]) -> Summary:
    """List each layer's weight and input precision, parameters, packed bytes and multiply-adds.

    Precision is read from the values, so call it after `fit` or inside `binarized(model)`. Multiply-adds are
    those of the convolutions and Linear layers that are called, for the whole example; attention is not counted.
    The result has a list of `rows`.
    """
    usage, _ = probe(model, example_input)
    stored = {id(value) for value in model.state_dict(keep_vars=True).values()}
    rows, float_bytes = [], 0
    for name, module in model.named_modules():
        # A shared tensor counts where it first appears.
        parameters = [tensor for tensor in module.parameters(recurse=False) if id(tensor) in stored]
        tensors = parameters + [tensor for tensor in module.buffers(recurse=False) if id(tensor) in stored]
        stored -= set(map(id, tensors))
        size, use = sum(tensor.nbytes for tensor in tensors), usage[module]
        float_bytes += size
        weight_bits = input_bits = None
        if isinstance(module, LAYER_TYPES):
            weight, bits = module.weight, 8 * module.weight.element_size()
            binary = isinstance(vars(module).get("forward"), BinaryForward) or find_filters(weight) is not None
            weight_bits = 1 if binary else bits
            input_bits = (1 if use.binary_input else bits) if use.calls else None
            if binary and any(weight is tensor for tensor in parameters):
                scales = weight.shape[1] * Filters.of(module).groups if Filters.of(module).transposed else len(weight)
                size += math.ceil(weight.numel() / 8) + scales * weight.element_size() - weight.nbytes
        elif not tensors:
            continue
        count = sum(tensor.numel() for tensor in parameters)
        rows.append(Row(name, type(module).__name__, weight_bits, input_bits, count, size, use.multiply_adds))
    return Summary(rows, float_bytes)
