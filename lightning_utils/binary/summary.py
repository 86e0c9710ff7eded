"""A table of what is low-bit in a model, and what that saves."""

import html
from dataclasses import astuple, dataclass
from typing import Any

from torch import Tensor, nn

from lightning_utils.binary.helpers import as_validated, fixed_inputs
from lightning_utils.binary.operations import Product, count_operations
from lightning_utils.binary.packing import packed_parts
from lightning_utils.binary.probe import as_arguments, probe
from lightning_utils.scheme.layout import Layout, is_weighted, weight_of
from lightning_utils.scheme.notes import levels_of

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
    bit_operations: int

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
        return [
            f"{self.float_bytes / max(size, 1):.1f}x smaller than in float; "
            f"{self.bops / max(self.bops + self.flops, 1):.1%} of the multiply-adds are binary.",
            f"For one sample: {self.bops:,} bops, {self.flops:,} flops, {self.ops:,.0f} ops; "
            f"{self.bit_operations:,} bit operations.",
        ]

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

    The bits are those that a layer states, or else those of the values that it computes with. Multiply-adds are
    counted by torch's `FlopCounterMode`, for the whole example, and listed under the module that computes them.

    Returns:
        A table with a list of `rows`, and these counts for one sample, along the example's first dimension: `bops`,
        the multiply-adds whose weights and inputs are both binary; `flops`, the others; `ops`, which is
        `bops / 64 + flops`; and `bit_operations`, each multiply-add times the bits of its weight and of its input.

    >>> import torch
    >>> from lightning_utils.binary import binarized
    >>> from lightning_utils.models import XNORNet
    >>> with binarized(XNORNet(width=8).eval()) as net:
    ...     summary = binary_summary(net, torch.rand(1, 3, 32, 32))
    >>> summary.ops == summary.bops / 64 + summary.flops
    True
    """
    with as_validated(model):
        with count_operations(model, fixed_inputs(model)) as operations:
            probe(model, example_input)
        stored = {id(value) for value in model.state_dict(keep_vars=True).values()}
        rows, float_bytes, more_levels = [], 0, []
        for name, module in model.named_modules():
            # A shared tensor counts where it first appears.
            parameters = [tensor for tensor in module.parameters(recurse=False) if id(tensor) in stored]
            tensors = parameters + [tensor for tensor in module.buffers(recurse=False) if id(tensor) in stored]
            stored -= set(map(id, tensors))
            size, work = sum(tensor.nbytes for tensor in tensors), operations.total[module]
            float_bytes += size
            if not (tensors or work or is_weighted(module)):
                continue
            products = operations.products.get(module, [])
            product = _widest(module, products)
            if product is not None and product.levels is not None:
                more_levels += [name] if product.levels.count > 3 else []
                if any(tensor.numel() == product.weight.numel() for tensor in parameters):
                    size += sum(x.nbytes for x in packed_parts(product.weight, product.levels).values())
                    size -= product.weight.nbytes
            bits = (
                None if product is None else product.weight_bits,
                max((each.input_bits for each in products), default=None),
            )
            rows.append(Row(name, type(module).__name__, *bits, sum(x.numel() for x in parameters), size, work))
    samples = next((max(len(x), 1) for x in as_arguments(example_input) if isinstance(x, Tensor) and x.ndim > 1), 1)
    used, total = [each for products in operations.products.values() for each in products], operations.total.total()
    bops = sum(x.multiply_adds for x in used if x.is_binary)
    width = 8 * next(model.parameters(), Tensor()).element_size()
    bit_operations = total * width**2 + sum(x.multiply_adds * (x.weight_bits * x.input_bits - width**2) for x in used)
    return Summary(
        rows, float_bytes, bops // samples, (total - bops) // samples, more_levels, bit_operations // samples
    )


def _widest(module: nn.Module, products: list[Product]) -> Product | None:
    """The module's weight as it is used or, in a layer that the example does not reach, as it is stored."""
    if products or not is_weighted(module):
        return max(products, key=lambda product: product.weight_bits, default=None)
    return Product(weight := weight_of(module), levels_of(weight, Layout.of(module)), 0, 0)
