"""A table of what is binary in a model, and what that saves."""

import html
from dataclasses import astuple, dataclass
from typing import Any

from torch import Tensor, nn

from lightning_utils.binary.helpers import as_validated
from lightning_utils.binary.operations import count_operations
from lightning_utils.binary.packing import packed_parts
from lightning_utils.binary.probe import as_arguments, probe
from lightning_utils.scheme.detection import find_levels, has_many_levels
from lightning_utils.scheme.layout import is_weighted, weight_of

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
    bops: int
    flops: int
    more_levels: list[str]

    @property
    def ops(self) -> float:
        """The work for one sample, where 64 binary multiply-adds count as one."""
        return self.bops / 64 + self.flops

    def _cells(self) -> list[list[str]]:
        sums = [sum(getattr(row, name) for row in self.rows) for name in ("parameters", "bytes", "multiply_adds")]
        rows = [*map(astuple, self.rows), ("total", "", None, None, *sums)]
        return [[f"{cell:,}" if isinstance(cell, int) else cell or "" for cell in row] for row in rows]

    def _caption(self) -> list[str]:
        size = sum(row.bytes for row in self.rows)
        lines = [
            f"{self.float_bytes / max(size, 1):.1f}x smaller than in float; "
            f"{self.bops / max(self.bops + self.flops, 1):.1%} of the multiply-adds are binary.",
            f"For one sample: {self.bops:,} bops, {self.flops:,} flops, {self.ops:,.0f} ops.",
        ]
        if self.more_levels:
            lines.append(f"With more than three levels, and stored as they are: {', '.join(self.more_levels)}")
        return lines

    def __repr__(self) -> str:
        rows = [list(_HEADER), *self._cells()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        layout = "  ".join(f"{{:{'<' if i < 2 else '>'}{width}}}" for i, width in enumerate(widths))
        lines = [layout.format(*row) for row in rows]
        rule = "-" * len(lines[0])
        return "\n".join([lines[0], rule, *lines[1:-1], rule, lines[-1], *self._caption()])

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Any) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        body = "".join(line("td", row) for row in self._cells())
        caption = "".join(f"<p>{html.escape(text)}</p>" for text in self._caption())
        return f"<table><thead>{line('th', _HEADER)}</thead><tbody>{body}</tbody></table>{caption}"


def binary_summary(model: nn.Module, example_input: Tensor | tuple[Any, ...]) -> Summary:
    """List each layer's weight and input precision, parameters, packed bytes and multiply-adds.

    Precision is read from the values, so call it during or after `fit`, or inside `binarized(model)`. Multiply-adds
    are counted by torch's `FlopCounterMode`, for the whole example, and listed under the module that computes them.

    Returns:
        A table with a list of `rows`, and these counts for one sample, along the example's first dimension: `bops`,
        the multiply-adds whose weights and inputs are both binary; `flops`, the others; and `ops`, which is
        `bops / 64 + flops`.

    >>> import torch
    >>> from lightning_utils.binary import binarized
    >>> from lightning_utils.models import XNORNet
    >>> with binarized(XNORNet(width=8).eval()) as net:
    ...     summary = binary_summary(net, torch.rand(1, 3, 32, 32))
    >>> summary.ops == summary.bops / 64 + summary.flops
    True
    """
    with as_validated(model):
        with count_operations(model) as operations:
            usage, _ = probe(model, example_input)
        stored = {id(value) for value in model.state_dict(keep_vars=True).values()}
        rows, float_bytes, more_levels = [], 0, []
        for name, module in model.named_modules():
            # A shared tensor counts where it first appears.
            parameters = [tensor for tensor in module.parameters(recurse=False) if id(tensor) in stored]
            tensors = parameters + [tensor for tensor in module.buffers(recurse=False) if id(tensor) in stored]
            stored -= set(map(id, tensors))
            size, use, work = sum(tensor.nbytes for tensor in tensors), usage[module], operations.total[module]
            float_bytes += size
            weight_bits = input_bits = None
            if is_weighted(module):
                weight, bits = weight_of(module), 8 * weight_of(module).element_size()
                levels = find_levels(weight)
                weight_bits = bits if levels is None else levels.bits
                input_bits = (1 if use.binary_input else bits) if use.calls else None
                if levels is not None and any(weight is tensor for tensor in parameters):
                    size += sum(part.nbytes for part in packed_parts(weight.detach(), levels).values()) - weight.nbytes
                more_levels += [name] if has_many_levels(weight) else []
            elif not tensors and not work:
                continue
            count = sum(tensor.numel() for tensor in parameters)
            rows.append(Row(name, type(module).__name__, weight_bits, input_bits, count, size, work))
    samples = next((max(len(x), 1) for x in as_arguments(example_input) if isinstance(x, Tensor) and x.ndim > 1), 1)
    bops, total = operations.binary.total(), operations.total.total()
    return Summary(rows, float_bytes, bops // samples, (total - bops) // samples, more_levels)
