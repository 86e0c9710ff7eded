"""One step as a function: for a band of rows at a time, prepare the input, multiply, and finish the sums.

A band's sums stay in the cache, so no map is written before the step's last operation. The code depends on the
channels and the kinds of operation, but on no size of an image and on no weight: those come in its record.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from llvmlite import ir

from lightning_utils.binary.inference.kernels.code import F32, I8, Code, Value, vector
from lightning_utils.binary.inference.kernels.epilogue import Epilogue, Source
from lightning_utils.binary.inference.kernels.products import Band, Product
from lightning_utils.binary.inference.target import Target

# What a kernel is told of its call. An array stands for its address.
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


class Map(NamedTuple):
    """Where a kernel finds its input, a shortcut, an output or its scratch."""

    address: Value
    image: Value  # the bytes from one to the next
    row: Value
    column: Value


class Record(Protocol):
    """A call, as read from memory or as constants. It computes one `part` of the bands of so many `images`."""

    images: Value
    part: Value
    parts: Value
    flags: Value | None  # two bytes for each image. None where no input can raise one

    def field(self, name: str) -> Value: ...

    def map(self, number: int) -> Map:
        """The input is the first. The shortcuts, the outputs and any scratch follow."""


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
    source_bits: int = 32  # of the map that it starts from: 8 are an image's pixels

    def write(self, code: Code, record: Record) -> None:
        """Write the body of a function."""
        _Writer(self, code, record).write()


class _Writer:
    def __init__(self, kernel: Kernel, code: Code, record: Record) -> None:
        self.kernel, self.code, self.record = kernel, code, record
        self._field, self._map = record.field, record.map

    def _entry(self, table: Value, index: Value, size: int = 1, place: int = 0) -> Value:
        return self.code.read_index(self.code.at(table, (index, 4 * size)), 4 * place)

    @contextmanager
    def _each(self, indices: _Range, carried: list[Value] | None = None) -> Iterator[Value]:
        with self.code.loop(indices.count, carried) as index:
            yield self.code.add(indices.start, index)

    def write(self) -> None:
        """The bands are shared out evenly among the parts."""
        code, height = self.code, self._field("height")
        sizes = self._field("band_images"), self._field("band_rows")
        in_an_image = code.divided_up(height, sizes[1])
        bands = code.mul(code.divided_up(self.record.images, sizes[0]), in_an_image)
        first, end = (
            code.udiv(code.mul(bands, x), self.record.parts) for x in (self.record.part, code.add(self.record.part, 1))
        )
        with code.if_then(code.is_less(first, end)), self._each(_Range(first, code.sub(end, first))) as band:
            starts = code.mul(code.udiv(band, in_an_image), sizes[0]), code.mul(code.urem(band, in_an_image), sizes[1])
            images, rows = (
                _Range(start, code.smaller(size, code.sub(total, start)))
                for start, size, total in zip(starts, sizes, (self.record.images, height), strict=True)
            )
            if (product := self.kernel.product) is None:
                self._finish(self._map(0), F32 if self.kernel.source_bits == 32 else I8, images, rows)
            else:
                self._finish(self._sums(product, images, rows), product.sum_type, images, rows)
        code.ret_void()

    def _sums(self, product: Product, images: _Range, outputs: _Range) -> Map:
        """Compute the rows of the convolution that these rows of the output pool."""
        code, windows, columns = self.code, self._field("row_windows"), self._field("columns")
        top = self._entry(windows, outputs.start, 3)
        last = code.at(outputs.start, (outputs.count, 1), (-1, 1))
        rows = _Range(top, code.sub(self._entry(windows, last, 3, 1), top))
        scratch = self._map(1 + self.kernel.epilogue.maps)
        prepared = code.at(scratch.address, (self.record.part, self._field("scratch_size")))
        self._prepare(product, images, rows, prepared)
        sums, extra = (code.add(prepared, self._field(name)) for name in ("sums_offset", "extra_offset"))
        area, tables = code.mul(rows.count, columns), map(self._field, ("places", "offsets", "starts", "weights"))
        maps = range(1, 1 + self.kernel.epilogue.floats) if self.kernel.prefetches else []
        floats = [code.at(x.address, (images.start, x.image), (top, x.row)) for x in map(self._map, maps)]
        band = Band(code.mul(images.count, area), prepared, *tables, sums, extra, floats)  # type: ignore[call-arg]
        self._start(product, images, rows, band)
        product.multiply(code, band)
        strides = [code.mul(each, product.pitch) for each in (area, columns, 1)]
        return Map(code.sub(sums, code.at(0, (images.start, strides[0]), (top, strides[1]))), *strides)

    def _prepare(self, product: Product, images: _Range, rows: _Range, prepared: Value) -> None:
        code, source, stride, blank = self.code, self._map(0), self._field("stride"), self._field("blank")
        padded = _Range(code.mul(rows.start, stride), code.at(self._field("span"), (code.sub(rows.count, 1), stride)))
        source_rows, source_columns, width = map(self._field, ("source_rows", "source_columns", "prepared_width"))
        with self._each(images, target := [prepared]) as image, self._each(padded, target) as y:
            row = self._entry(source_rows, y)
            start = code.at(source.address, (image, source.image), (row, source.row))
            with code.loop(width, target) as x:
                column = self._entry(source_columns, x)
                is_padding = code.is_less(code.or_(row, column), 0)
                pixel = code.select(is_padding, blank, code.at(start, (column, source.column)))
                product.prepare(code, pixel, target[0])
                target[0] = code.add(target[0], product.pixel_size)

    def _start(self, product: Product, images: _Range, rows: _Range, band: Band) -> None:
        """Fill the sums with all that does not depend on both a pixel's codes and a filter."""
        code, pixel = self.code, [0]
        by_row, by_column = self._field("row_borders"), self._field("column_borders")
        baselines, width = self._field("baselines"), self._field("columns")
        with self._each(images, pixel), self._each(rows, pixel) as y:
            in_the_row = code.add(baselines, self._entry(by_row, y))
            with code.loop(width, pixel) as x:
                baseline = code.add(in_the_row, self._entry(by_column, x))
                sums = code.at(band.sums, (pixel[0], product.pitch))
                patch = code.add(band.prepared, self._entry(band.places, pixel[0]))
                shared = product.for_all_outputs(code, patch, band.offsets)
                for start, size in code.chunks(product.pitch, 2 * self.kernel.target.width):
                    kind = vector(ir.IntType(8 * product.sum_size), size // product.sum_size)
                    values = code.read(kind, code.add(baseline, start))
                    if shared is not None:
                        values = code.add(values, code.spread(code.trunc(shared, kind.element), kind.count))
                    code.write(values, code.add(sums, start))
                pixel[0] = code.add(pixel[0], 1)

    def _finish(self, source: Map, element: ir.Type, images: _Range, rows: _Range) -> None:
        code, epilogue = self.code, self.kernel.epilogue
        maps = [self._map(number) for number in range(1, 1 + epilogue.maps)]
        constants, width = map(self._field, ("constants", "width"))
        lanes = self.kernel.target.width // 2  # two registers, whose codes fill whole bytes
        windows = {
            name: self._field(name) for name in ("row_windows", "column_windows") if epilogue.pooling is not None
        }

        def window(name: str, index: Value) -> tuple[Value, Value, Value]:
            if epilogue.pooling is None:
                return index, 1, 1
            start, end, divisor = (self._entry(windows[name], index, 3, place) for place in range(3))
            return start, code.sub(end, start), divisor

        with self._each(images) as image, self._each(rows) as y:
            top, height, row_divisor = window("row_windows", y)
            flags = self.record.flags and code.at(self.record.flags, (image, 2))
            row = code.at(source.address, (image, source.image), (top, source.row))
            pixels = [code.at(each.address, (image, each.image), (y, each.row)) for each in maps]
            with code.loop(width, pixels) as x:
                left, length, divisor = window("column_windows", x)
                address, strides = code.at(row, (left, source.column)), (source.row, source.column)
                pixel = Source(address, element, strides, (height, length), code.mul(row_divisor, divisor))
                epilogue.write(code, lanes, pixel, pixels, constants, flags)
                pixels[:] = [code.add(address, each.column) for address, each in zip(pixels, maps, strict=True)]
