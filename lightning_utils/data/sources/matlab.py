"""Read the numeric arrays of a MATLAB 5 file. SciPy's reader trusts the file, and a changed byte can crash it."""

import math
import struct
import zlib
from collections.abc import Collection, Iterator

import numpy as np

from lightning_utils._common.errors import UsageError
from lightning_utils.data.sources.files import OVER_THE_LIMIT, damaged, is_out_of_proportion

_HEADER_BYTES = 128
_HEAD_BYTES = 4096  # of a variable, which hold its size and its name
_MATRIX, _COMPRESSED = 14, 15
_DTYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}
_NUMERIC_CLASSES = range(6, 16)


def read_matlab(data: bytes, where: str, names: Collection[str]) -> dict[str, np.ndarray]:
    """Those of the variables `names` that are real and numeric, each in the dtype that it is stored in."""
    order = {b"\0\1IM": "<", b"\1\0MI": ">"}.get(data[_HEADER_BYTES - 4 : _HEADER_BYTES])
    try:
        if order is None:
            raise UsageError("it is no MATLAB file of version 5 to 7")
        variables = {}
        for kind, body in _elements(memoryview(data)[_HEADER_BYTES:], order):
            if kind == _COMPRESSED:
                head = memoryview(zlib.decompressobj().decompress(body[:_HEAD_BYTES], _HEAD_BYTES))
                if _header(_elements(head[8:], order), order)[2] not in names:
                    continue
                kind, body = next(_elements(_inflated(body, struct.unpack_from(f"{order}2I", head)[1] + 8), order))
            if kind != _MATRIX:
                raise UsageError(f"it is damaged: a variable has the type {kind}")
            variables.update({name: values for name, values in _variable(body, order).items() if name in names})
    except (ValueError, struct.error, zlib.error) as error:
        raise damaged(where, error, data[:512]) from error
    return variables


def _elements(data: memoryview, order: str) -> Iterator[tuple[int, memoryview]]:
    """The type and the bytes of each element. A short one keeps its length in the upper half of its type."""
    start = 0
    while start < len(data):
        kind, length = struct.unpack_from(f"{order}2I", data, start)
        kind, length, header = (kind & 0xFFFF, kind >> 16, 4) if kind >> 16 else (kind, length, 8)
        if start + header + length > len(data):
            raise UsageError("it is cut short or damaged")
        yield kind, data[start + header : start + header + length]
        start += header + length if kind == _COMPRESSED else 8 * math.ceil((header + length) / 8)


def _inflated(body: memoryview, size: int) -> memoryview:
    if is_out_of_proportion(size, len(body)):
        raise UsageError(f"a variable would inflate to {size:,} bytes, {OVER_THE_LIMIT}")
    stream = zlib.decompressobj()
    data = stream.decompress(body, size + 1)
    if not stream.eof:
        raise UsageError("a variable is cut short or damaged")
    return memoryview(data)


def _header(elements: Iterator[tuple[int, memoryview]], order: str) -> tuple[np.ndarray, np.ndarray, str]:
    """A variable's flags, its shape and its name."""
    flags, shape, name = (_numbers(*next(elements, (0, memoryview(b""))), order) for _ in range(3))
    if len(flags) != 2 or flags.dtype.kind != "u" or shape.dtype.kind != "i":
        raise UsageError("it is damaged: a variable has no proper header")
    return flags, shape, name.tobytes().decode("latin1")


def _variable(body: memoryview, order: str) -> dict[str, np.ndarray]:
    flags, shape, name = _header(elements := _elements(body, order), order)
    if flags[0] & 0xFF not in _NUMERIC_CLASSES or flags[0] & 0x800:  # text, a structure, or complex numbers
        return {}
    values = _numbers(*next(elements, (0, body)), order)
    if min(shape, default=0) < 0 or math.prod(shape.tolist()) != len(values):
        raise UsageError(f"its header claims the sizes {shape.tolist()}, which is not what it holds")
    return {name: values.reshape(shape, order="F")}


def _numbers(kind: int, body: memoryview, order: str) -> np.ndarray:
    if kind not in _DTYPES:
        raise UsageError(f"it is damaged: it has numbers of the type {kind}")
    return np.frombuffer(body, order + _DTYPES[kind])
