"""The ways to multiply pixels with filters, and which of them suits a layer on a target."""

from functools import cache

from lightning_utils.binary.inference.kernels.products.base import Band, Layer, Product
from lightning_utils.binary.inference.kernels.products.floats import Depthwise, Real
from lightning_utils.binary.inference.kernels.products.integers import (
    DotBytes,
    LaneShorts,
    NarrowShorts,
    PairedBytes,
    Shorts,
    SmallBytes,
    pairs_that_fit,
)
from lightning_utils.binary.inference.kernels.products.scalars import ShortWordTables, WordBytes, WordTables
from lightning_utils.binary.inference.kernels.products.signs import BytePopcount, Mismatches, WordPopcount
from lightning_utils.binary.inference.kernels.products.tables import Tables, WideTables, planes_of
from lightning_utils.binary.inference.target import Target
from lightning_utils.scheme.levels import SIGNS

__all__ = ["Band", "Layer", "Product", "product_for"]
_LEAST_USES_OF_A_TABLE = 128  # below which building it takes longer than it saves


@cache
def product_for(target: Target, layer: Layer) -> Product:
    """The fastest that is exact."""
    return _kind(layer, target)(target, layer)


def _kind(layer: Layer, target: Target) -> type[Product]:
    integers, features, is_plain = layer.integers, target.features, layer.groups == 1
    largest = 0 if integers is None else max(-integers[0], integers[-1]) * (layer.top or 0)
    if 1 < layer.groups == layer.inputs == layer.outputs and largest * layer.taps < 2**24:
        return Depthwise
    if integers is None:
        return Real
    bits, nibbles = planes_of(layer)
    fits_a_byte, has_dots = -128 <= integers[0] <= integers[-1] < 128, "avx512vnni" in features
    if "dsp" in features:
        if is_plain and bits <= 4:
            return ShortWordTables if largest * layer.inputs * layer.taps < 2**15 else WordTables
        return WordBytes if fits_a_byte else Shorts
    if is_plain and layer.takes_signs and integers == SIGNS:
        if "avx512vpopcntdq" in features:
            return WordPopcount
        if "neon" in features or not target.shuffle:
            return BytePopcount
        if layer.inputs * layer.taps <= Mismatches.MOST_WEIGHTS:
            return Mismatches
    if not (target.shuffle and fits_a_byte):
        return Shorts
    most_planes = 1 if has_dots else 2 if "avx2" in features else 4
    if is_plain and bits * nibbles <= most_planes and layer.taps * layer.outputs >= _LEAST_USES_OF_A_TABLE:
        return WideTables if "avx512vbmi" in features else Tables
    if "avx2" not in features:
        return LaneShorts if "neon" in features else NarrowShorts
    if has_dots:
        return DotBytes
    return SmallBytes if pairs_that_fit(layer) >= 8 else PairedBytes if pairs_that_fit(layer) else Shorts
