"""Checks for the numbers that users pass, which also turn NumPy's into plain ones."""

import math
import numbers
import unicodedata

from lightning_utils._common.errors import UsageError, WrongTypeError


def whole_number(name: str, value: object, minimum: int | None = 1) -> int:
    """Return `value` as an `int`, or raise an error that names the argument."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise WrongTypeError(f"`{name}` must be a whole number, got {value!r}.")
    if minimum is not None and int(value) < minimum:
        raise UsageError(f"`{name}` must be at least {minimum}, got {value}.")
    return int(value)


def real_number(name: str, value: object, maximum: float = math.inf) -> float:
    """Return `value` as a finite `float` between 0 and `maximum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise WrongTypeError(f"`{name}` must be a number, got {value!r}.")
    if not (0 <= float(value) <= maximum and math.isfinite(value)):
        allowed = "finite and not negative" if maximum == math.inf else f"between 0 and {maximum:g}"
        raise UsageError(f"`{name}` must be {allowed}, got {value}.")
    return float(value)


def number_or_fraction(name: str, value: object) -> float:
    """Like `real_number`, but `value` may also be text such as "8/255", as an attack's budget often is."""
    if isinstance(value, str):
        numerator, _, denominator = value.partition("/")
        try:
            value = float(numerator) / float(denominator if "/" in value else 1)
        except (ValueError, ZeroDivisionError):
            raise UsageError(f"`{name}` must be a number, or a fraction such as 8/255, got {value!r}.") from None
    return real_number(name, value)


def name_of(value: object) -> str:
    """A class's name as text, in the one form in which accents compare equal. macOS stores them in another."""
    return unicodedata.normalize("NFC", str(value))


def check_size(name: str, size: object) -> None:
    """Raise unless `size` is a count, or a fraction between 0 and 1."""
    if isinstance(size, bool) or not isinstance(size, numbers.Real):
        raise WrongTypeError(f"`{name}` must be a fraction or a count, got {size!r}.")
    if not 0 <= float(size) <= (math.inf if isinstance(size, numbers.Integral) else 1):
        raise UsageError(f"`{name}` must be a fraction between 0 and 1, or a whole count, got {size}.")
