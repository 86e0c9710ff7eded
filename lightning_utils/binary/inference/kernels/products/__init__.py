"""The ways to multiply pixels with filters, and which of them suits a layer on a target."""

from functools import cache

from lightning_utils.binary.inference.kernels.products.base import Band, Layer, Product
from lightning_utils.binary.inference.kernels.products.floats import Depthwise, Real
from lightning_utils.binary.inference.kernels.products.integers import (
    DotBytes,
    PairedBytes,
    Shorts,
    SmallBytes,
    pairs_that_fit,
)
from lightning_utils.binary.inference.kernels.products.signs import BytePopcount, Mismatches, WordPopcount
from lightning_utils.binary.inference.kernels.products.tables import Tables, WideTables, planes_of
from lightning_utils.binary.inference.target import Target
from lightning_utils.scheme.levels import SIGNS

__all__ = ["Band", "Layer", "Product", "product_for"]
_LEAST_USES_OF_A_TABLE = 128  # below which building it takes longer than it saves


@cache
def product_for(target: Target, layer: Layer) -> Product:
    """The fastest that is exact."""
    return _kind(layer, target.features)(target, layer)


def _kind(layer: Layer, features: tuple[str, ...]) -> type[Product]:
    integers, has_shuffles, has_dots = layer.integers, "avx2" in features, "avx512vnni" in features
    largest = 0 if integers is None else max(-integers[0], integers[-1]) * (layer.top or 0)
    if 1 < layer.groups == layer.inputs == layer.outputs and largest * layer.taps < 2**24:
        return Depthwise
    if integers is None:
        return Real
    if layer.groups == 1 and layer.takes_signs and integers == SIGNS:
        if "avx512vpopcntdq" in features:
            return WordPopcount
        return Mismatches if has_shuffles and layer.inputs * layer.taps <= Mismatches.MOST_WEIGHTS else BytePopcount
    if not has_shuffles or integers[0] < -128 or integers[-1] > 127:
        return Shorts
    bits, nibbles = planes_of(layer)
    if layer.groups == 1 and bits * nibbles <= 2 - has_dots and layer.taps * layer.outputs >= _LEAST_USES_OF_A_TABLE:
        return WideTables if "avx512vbmi" in features else Tables
    if has_dots:
        return DotBytes
    return SmallBytes if pairs_that_fit(layer) >= 8 else PairedBytes if pairs_that_fit(layer) else Shorts
