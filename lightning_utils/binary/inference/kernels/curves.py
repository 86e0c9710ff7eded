"""Activations on a vector of floats, from single roundings in a fixed order, so that all targets give the same bits.

As in torch, a NaN stays one.
"""

import math
from collections.abc import Callable, Sequence

from lightning_utils.binary.inference.kernels.code import I32, Code, Value, filled, vector

ROUNDER = 1.5 * 2**23  # added to a small float, it leaves the nearest integer in the lowest bits
# erfc(x) is this polynomial to the power -16, within 3e-7 (Abramowitz and Stegun, 7.1.28).
_ERFC = (1, 0.0705230784, 0.0422820123, 0.0092705272, 0.0001520143, 0.0002765672, 0.0000430638)


def clamp(code: Code, x: Value, low: float, high: float) -> Value:
    """A limit may be infinite."""
    for beyond, limit in (("<", low), (">", high)):
        if math.isfinite(limit):
            x = code.select(code.fcmp_ordered(beyond, x, bound := filled(x.type, limit)), bound, x)
    return x


def magnitude(code: Code, x: Value) -> Value:
    """The absolute values."""
    return code.intrinsic(f"fabs.v{x.type.count}f32", x.type, x)


def _polynomial(code: Code, x: Value, coefficients: Sequence[float]) -> Value:
    """By Estrin's scheme, whose products do not wait for each other."""
    terms = [filled(x.type, each) for each in coefficients]
    while len(terms) > 1:
        pairs = [code.fadd(low, code.fmul(high, x)) for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = pairs + terms[2 * len(pairs) :], code.fmul(x, x)
    return terms[0]


def _sigmoid(code: Code, x: Value, slope: float = 1) -> Value:
    """Of `slope * x`, by `2 ** u` as a power of two times a series in what is left."""
    kind, integers = x.type, vector(I32, x.type.count)
    u = clamp(code, code.fmul(x, filled(kind, -slope / math.log(2))), -100, 100)
    nearest = code.fadd(u, filled(kind, ROUNDER + 127))
    left = code.fsub(u, code.fsub(nearest, filled(kind, ROUNDER + 127)))
    power = code.bitcast(code.shl(code.bitcast(nearest, integers), filled(integers, 23)), kind)
    series = _polynomial(code, left, [math.log(2) ** n / math.factorial(n) for n in range(7)])
    return code.fdiv(filled(kind, 1), code.fadd(code.fmul(series, power), filled(kind, 1)))


def _gelu(code: Code, x: Value) -> Value:
    size = clamp(code, magnitude(code, x), -math.inf, 10)
    power = _polynomial(code, size, [each / 2 ** (n / 2 - 1 / 16) for n, each in enumerate(_ERFC)])
    for _ in range(4):
        power = code.fmul(power, power)
    return code.fsub(clamp(code, x, 0, math.inf), code.fdiv(size, power))


def _gelu_tanh(code: Code, x: Value) -> Value:
    cubic = code.fmul(x, _polynomial(code, code.fmul(x, x), [1, 0.044715]))
    return code.fmul(x, _sigmoid(code, cubic, math.sqrt(8 / math.pi)))


def _hardsigmoid(code: Code, x: Value) -> Value:
    return code.fdiv(clamp(code, code.fadd(x, filled(x.type, 3)), 0, 6), filled(x.type, 6))


CURVES: dict[str, Callable[[Code, Value], Value]] = {
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "silu": lambda code, x: code.fmul(x, _sigmoid(code, x)),
    "sigmoid": _sigmoid,
    "tanh": lambda code, x: _polynomial(code, _sigmoid(code, x, 2), [-1, 2]),
    "hardswish": lambda code, x: code.fmul(x, _hardsigmoid(code, x)),
    "hardsigmoid": _hardsigmoid,
    "pixels": lambda code, x: code.fdiv(x, filled(x.type, 255)),
}
