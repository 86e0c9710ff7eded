"""One step as a function: for a band of rows at a time, prepare the input, multiply, and finish the sums.

A band's sums stay in the cache, so no map is written before the step's last operation. The code depends on the
channels and the kinds of operation, but on no size of an image and on no weight: those come in its record.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir

from lightning_utils.binary.inference.kernels.code import F32, I32, I64, Code, Value, vector
from lightning_utils.binary.inference.kernels.epilogue import Epilogue, Source
from lightning_utils.binary.inference.kernels.products import Band, Product
from lightning_utils.binary.inference.target import Target

# A record has an `int64` for each of these, and then five for each map: its slot, and as for `_Map`.
FIELDS = (
    "height",  # of the output
    "width",
    "band_images",  # more than one only where a band has all rows
    "band_rows",
    "row_windows",  # for each row of the output, three `int32` as from `Pooling.windows`
    "column_windows",
    "constants",  # a row of channels for each constant of the operations
    # The rest is for a convolution.
    "columns",  # of its result that are needed
    "stride",  # in rows
    "span",
    "prepared_width",
    "source_rows",  # for each padded row, that of the input, or -1 for `blank`
    "source_columns",
    "blank",
    "row_borders",  # for each row and column of its result, offsets into `baselines`, which add up
    "column_borders",
    "baselines",
    "places",
    "offsets",
    "starts",
    "weights",
    "scratch_size",  # for each part. It starts with the prepared pixels
    "sums_offset",
    "extra_offset",
)
# A map's address is an offset from that of its slot. The network's inputs and outputs have the slots after these.
ABSOLUTE, WORKSPACE, SCRATCH, FLAGS, FIRST_TENSOR = range(5)
SIGNATURE = ir.FunctionType(ir.VoidType(), [I64] * 5)  # the record, the slots' addresses, images, part, parts


class _Map(NamedTuple):
    address: Value
    image: Value  # the bytes from one to the next
    row: Value
    column: Value


class _Range(NamedTuple):
    start: Value
    count: Value  # type: ignore[assignment]


@dataclass(frozen=True)
class Kernel:
    """An `epilogue`, which starts from the sums of a `product` or, without one, from a map of floats."""

    target: Target
    product: Product | None
    epilogue: Epilogue
    prefetches: bool = False  # its maps of floats, which pays for those that are not in the workspace

    def write(self, function: ir.Function) -> None:
        """Give a function of `SIGNATURE` its body."""
        function.attributes.add("nounwind")
        _Writer(self, function).write()


class _Writer:
    def __init__(self, kernel: Kernel, function: ir.Function) -> None:
        self.kernel, self.code = kernel, Code(function.append_basic_block())
        self.record, self.slots, self.images, self.part, self.parts = function.args

    def _field(self, name: str) -> Value:
        return self.code.read(I64, self.record, 8 * FIELDS.index(name))

    def _entry(self, table: Value, index: Value, size: int = 1, place: int = 0) -> Value:
        return self.code.read_index(self.code.at(table, (index, 4 * size)), 4 * place)

    def _slot(self, slot: Value) -> Value:
        return self.code.read(I64, self.code.at(self.slots, (slot, 8)))

    def _map(self, number: int) -> _Map:
        slot, offset, *strides = (
            self.code.read(I64, self.record, 8 * (len(FIELDS) + 5 * number + i)) for i in range(5)
        )
        return _Map(self.code.add(self._slot(slot), offset), *strides)

    @contextmanager
    def _each(self, indices: _Range, carried: list[Value] | None = None) -> Iterator[Value]:
        with self.code.loop(indices.count, carried) as index:
            yield self.code.add(indices.start, index)

    def write(self) -> None:
        """The bands are shared out evenly among the parts."""
        code, height = self.code, self._field("height")
        sizes = self._field("band_images"), self._field("band_rows")
        in_an_image = code.divided_up(height, sizes[1])
        bands = code.mul(code.divided_up(self.images, sizes[0]), in_an_image)
        first, end = (code.udiv(code.mul(bands, x), self.parts) for x in (self.part, code.add(self.part, I64(1))))
        with code.if_then(code.icmp_signed("<", first, end)), self._each(_Range(first, code.sub(end, first))) as band:
            starts = code.mul(code.udiv(band, in_an_image), sizes[0]), code.mul(code.urem(band, in_an_image), sizes[1])
            images, rows = (
                _Range(start, code.smaller(size, code.sub(total, start)))
                for start, size, total in zip(starts, sizes, (self.images, height), strict=True)
            )
            if (product := self.kernel.product) is None:
                self._finish(self._map(0), F32, images, rows)
            else:
                self._finish(self._sums(product, images, rows), product.sum_type, images, rows)
        code.ret_void()

    def _sums(self, product: Product, images: _Range, outputs: _Range) -> _Map:
        """Compute the rows of the convolution that these rows of the output pool."""
        code, windows, columns = self.code, self._field("row_windows"), self._field("columns")
        top = self._entry(windows, outputs.start, 3)
        rows = _Range(
            top, code.sub(self._entry(windows, code.at(outputs.start, (outputs.count, 1), (-1, 1)), 3, 1), top)
        )
        prepared = code.at(self._slot(SCRATCH), (self.part, self._field("scratch_size")))
        self._prepare(product, images, rows, prepared)
        sums, extra = (code.add(prepared, self._field(name)) for name in ("sums_offset", "extra_offset"))
        area, tables = code.mul(rows.count, columns), map(self._field, ("places", "offsets", "starts", "weights"))
        maps = range(1, 1 + self.kernel.epilogue.floats) if self.kernel.prefetches else []
        floats = [code.at(x.address, (images.start, x.image), (top, x.row)) for x in map(self._map, maps)]
        band = Band(code.mul(images.count, area), prepared, *tables, sums, extra, floats)  # type: ignore[call-arg]
        self._start(product, images, rows, band)
        product.multiply(code, band)
        strides = [code.mul(each, I64(product.pitch)) for each in (area, columns, I64(1))]
        return _Map(code.sub(sums, code.at(0, (images.start, strides[0]), (top, strides[1]))), *strides)

    def _prepare(self, product: Product, images: _Range, rows: _Range, prepared: Value) -> None:
        code, source, stride, blank = self.code, self._map(0), self._field("stride"), self._field("blank")
        padded = _Range(
            code.mul(rows.start, stride), code.at(self._field("span"), (code.sub(rows.count, I64(1)), stride))
        )
        source_rows, source_columns, width = map(self._field, ("source_rows", "source_columns", "prepared_width"))
        with self._each(images, target := [prepared]) as image, self._each(padded, target) as y:
            row = self._entry(source_rows, y)
            start = code.at(source.address, (image, source.image), (row, source.row))
            with code.loop(width, target) as x:
                column = self._entry(source_columns, x)
                is_padding = code.icmp_signed("<", code.or_(row, column), I64(0))
                product.prepare(
                    code, code.select(is_padding, blank, code.at(start, (column, source.column))), target[0]
                )
                target[0] = code.add(target[0], I64(product.pixel_size))

    def _start(self, product: Product, images: _Range, rows: _Range, band: Band) -> None:
        """Fill the sums with all that does not depend on both a pixel's codes and a filter."""
        code, pixel = self.code, [I64(0)]
        by_row, by_column, baselines, width = map(
            self._field, ("row_borders", "column_borders", "baselines", "columns")
        )
        with self._each(images, pixel), self._each(rows, pixel) as y:
            in_the_row = code.add(baselines, self._entry(by_row, y))
            with code.loop(width, pixel) as x:
                baseline, sums = (
                    code.add(in_the_row, self._entry(by_column, x)),
                    code.at(band.sums, (pixel[0], product.pitch)),
                )
                patch = code.add(band.prepared, self._entry(band.places, pixel[0]))
                shared = product.for_all_outputs(code, patch, band.offsets)
                for start, count in code.chunks(product.pitch // 4, self.kernel.target.width // 2):
                    values = code.read(vector(I32, count), code.at(baseline, (start, 4)))
                    values = values if shared is None else code.add(values, code.spread(shared, count))
                    code.write(values, code.at(sums, (start, 4)))
                pixel[0] = code.add(pixel[0], I64(1))

    def _finish(self, source: _Map, element: ir.Type, images: _Range, rows: _Range) -> None:
        code, epilogue = self.code, self.kernel.epilogue
        maps = [self._map(number) for number in range(1, 1 + epilogue.floats + len(epilogue.branches))]
        by_row, by_column, constants, width = map(self._field, ("row_windows", "column_windows", "constants", "width"))
        lanes = max(self.kernel.target.width // 2, 8)  # two registers, whose signs fill whole bytes

        def window(table: Value, index: Value) -> tuple[Value, Value, Value]:
            if epilogue.pooling is None:
                return index, I64(1), I64(1)
            start, end, divisor = (self._entry(table, index, 3, place) for place in range(3))
            return start, code.sub(end, start), divisor

        with self._each(images) as image, self._each(rows) as y:
            top, height, row_divisor = window(by_row, y)
            flags = code.at(self._slot(FLAGS), (image, 2))
            row = code.at(source.address, (image, source.image), (top, source.row))
            pixels = [code.at(each.address, (image, each.image), (y, each.row)) for each in maps]
            with code.loop(width, pixels) as x:
                left, length, divisor = window(by_column, x)
                address, strides = code.at(row, (left, source.column)), (source.row, source.column)
                pixel = Source(address, element, strides, (height, length), code.mul(row_divisor, divisor))
                epilogue.write(code, lanes, pixel, pixels, constants, flags)
                pixels[:] = [code.add(address, each.column) for address, each in zip(pixels, maps, strict=True)]
