"""Numbers for tables and progress lines."""

import math
from typing import SupportsFloat

from lightning_utils._common.arguments import whole_number


def sigfig(value: SupportsFloat, digits: int = 3, width: int = 5) -> str:
    """Write `value` with `digits` significant digits: in `width` characters where it fits, else scientifically.

    Zeros fill the width, so those after the first `digits` say nothing of the value. A minus sign comes on top
    of the width, so that a number and its negative look alike.

    >>> [sigfig(1.234 * 10**power) for power in range(-2, 6)]
    ['1.23e-02', '0.123', '1.230', '12.30', '123.0', '1230.', '12300', '1.23e+05']
    """
    digits, width, number = whole_number("digits", digits), whole_number("width", width), float(value)
    if not math.isfinite(number):
        return str(number).rjust(width)
    sign, scientific = "-" if number < 0 else "", f"{abs(number):.{digits - 1}e}"
    # Working on the rounded digits as text keeps a carry, as from 999.6, and adds no binary noise.
    mantissa, _, exponent = scientific.partition("e")
    figures, point = mantissa.replace(".", ""), int(exponent) + 1
    integer = figures[:point].ljust(point, "0") if point > 0 else "0"
    fraction = figures[point:] if point > 0 else "0" * -point + figures
    if number == 0:
        fraction = ""
    if len(integer) + bool(fraction) + len(fraction) > width:
        return sign + scientific
    return sign + f"{integer}.{fraction}".ljust(width, "0")[:width]
