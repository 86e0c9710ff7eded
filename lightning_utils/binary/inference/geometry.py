"""For one size of image: how a step is cut into bands, and the small tables that its kernel follows."""

import numpy as np
import torch
from torch.nn import functional

from lightning_utils.binary.inference.kernels.code import rounded_up
from lightning_utils.binary.inference.kernels.products import Product
from lightning_utils.binary.inference.ops import OtherInputError, Pair, Window

Fields = dict[str, int | np.ndarray]  # as in `kernel.FIELDS`


def map_fields(windows: list[np.ndarray], images: int, parts: int) -> Fields:
    """For a step with no convolution, from its pooling's windows along the height and the width."""
    rows, columns = windows
    return {
        "height": len(rows),
        "width": len(columns),
        "band_images": 1,
        "band_rows": len(rows) if images % parts == 0 else -(-len(rows) // parts),
        "row_windows": rows.astype(np.int32),
        "column_windows": columns.astype(np.int32),
    }


def _axis(window: Window, axis: int, length: int, count: int) -> tuple[np.ndarray, int, np.ndarray, np.ndarray]:
    """For `count` outputs along an axis: the source of each padded place, their stride, and each one's padded taps.

    Those come as the patterns that occur, and for each output the number of its pattern.
    """
    numbers = torch.arange(1, length + 1, dtype=torch.float64, device="cpu")[None]
    try:
        sources = functional.pad(numbers, window.sides(axis), window.padding_mode)[0].numpy().astype(np.int32) - 1
    except RuntimeError as error:
        raise OtherInputError("the image is smaller than its padding") from error
    stride = window.stride[axis]
    sources = sources[: (count - 1) * stride + window.span[axis]]
    if window.size[axis] == 1:  # what the stride passes over is not prepared
        sources, stride = sources[::stride].copy(), 1
    is_padded = sources[np.arange(count)[:, None] * stride + np.arange(window.size[axis]) * window.dilation[axis]] < 0
    is_new = np.append(True, (is_padded[1:] != is_padded[:-1]).any(1))
    return sources, stride, is_padded[is_new], is_new.cumsum() - 1


def lead_of(fields: Fields, input_row: int, output_row: int) -> int:
    """How far an input must start ahead of an output, so that no band writes over a row that a later one reads."""
    sources, windows, rows = (np.asarray(fields[name]) for name in ("source_rows", "row_windows", "band_rows"))
    lowest = np.minimum.accumulate(np.where(sources < 0, sources.max(), sources)[::-1])[::-1]
    starts = np.arange(int(rows), len(windows), int(rows))
    return int(
        (starts * output_row - lowest[windows[starts, 0] * fields["stride"]].astype(int) * input_row).max(initial=0)
    )


def convolution_fields(
    product: Product, window: Window, by_tap: np.ndarray, size: Pair, windows: list[np.ndarray], images: int, parts: int
) -> Fields:
    """For an input of this `size`. `by_tap` has each filter's sum at each tap."""
    rows, columns = (int(each[-1, 1]) for each in windows)
    source_rows, stride, row_patterns, row_borders = _axis(window, 0, size[0], rows)
    source_columns, step, column_patterns, column_borders = _axis(window, 1, size[1], columns)
    if not product.has_borders:
        row_patterns, row_borders = row_patterns[:1], 0 * row_borders
        column_patterns, column_borders = column_patterns[:1], 0 * column_borders
    row_size, pixel = len(source_columns) * product.pixel_size, product.pitch

    # A band is some rows of one image, or some whole images. All are about equal, and their number suits the parts.
    height = len(windows[0])
    bytes_of_an_image = len(source_rows) * row_size + rows * columns * pixel + product.scratch_size(rows * columns)
    bands = rounded_up(-(-images * bytes_of_an_image // product.target.band_size), parts)
    band_images, band_rows = max(-(-images // bands), 1), -(-height // -(-bands // images))
    ends = windows[0][np.minimum(np.arange(0, height, band_rows) + band_rows, height) - 1, 1]
    rows = int((ends - windows[0][::band_rows, 0]).max())
    image_size = ((rows - 1) * stride + window.span[0]) * row_size

    image, y, x = np.ogrid[:band_images, :rows, :columns]
    places = (image * image_size + y * stride * row_size + x * step * product.pixel_size).ravel()
    places = np.pad(places, (0, -len(places) % product.rows))
    y, x = np.ogrid[: window.size[0], : window.size[1]]
    taps = (y * window.dilation[0] * row_size + x * window.dilation[1] * product.pixel_size).ravel()
    is_padded = (row_patterns[:, None, :, None] | column_patterns[None, :, None, :]).reshape(-1, len(taps))
    baselines = np.zeros((len(is_padded), product.pitch // product.sum_size), f"i{product.sum_size}")
    baselines[:, : len(by_tap)] = product.baselines(by_tap, is_padded)
    sums_offset = rounded_up(band_images * image_size, 64)
    extra_offset = sums_offset + rounded_up(len(places) * product.pitch, 64)
    return {
        **map_fields(windows, images, parts),
        "band_images": band_images,
        "band_rows": band_rows,
        "columns": columns,
        "stride": stride,
        "span": window.span[0],
        "prepared_width": len(source_columns),
        "source_rows": source_rows,
        "source_columns": source_columns,
        "blank": product.blank(),
        "row_borders": (row_borders * len(column_patterns) * product.pitch).astype(np.int32),
        "column_borders": (column_borders * product.pitch).astype(np.int32),
        "baselines": baselines,
        "places": places.astype(np.int32),
        "offsets": product.offsets(taps).astype(np.int32),
        "starts": product.starts().astype(np.int32),
        "scratch_size": extra_offset + rounded_up(product.scratch_size(len(places)), 64),
        "sums_offset": sums_offset,
        "extra_offset": extra_offset,
    }
