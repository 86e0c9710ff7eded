"""Read a batch of CIFAR's Python version without letting it run anything."""

import io
import pickle
import pickletools
from typing import Any

import numpy as np

from lightning_utils._common.errors import UsageError
from lightning_utils.data.sources.files import damaged

_ALLOWED = {("numpy.core.multiarray", "_reconstruct"), ("numpy", "ndarray"), ("numpy", "dtype")}


class _Recorded:
    """Stands in for NumPy's `_reconstruct`, `ndarray` and `dtype`, and only notes what they were given."""

    state: Any = None

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def array(self) -> np.ndarray:
        _, shape, dtype, fortran, data = self.state
        numbers = np.dtype(_text(dtype.state[1]) + _text(dtype.args[0]))
        if numbers.kind not in "iu":
            raise UsageError(f"it holds an array of {numbers}, not of integers")
        return np.frombuffer(data, numbers).reshape(shape, order="F" if fortran else "C")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module.replace("._core", ".core"), name) in _ALLOWED:
            return _Recorded
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not allowed in a CIFAR batch")


def _text(value: bytes | str) -> str:
    return value.decode("latin1") if isinstance(value, bytes) else value


def read_pickle(data: bytes, where: str) -> dict[str, Any]:
    """The entries of a batch, with arrays rebuilt from the bytes that are really there."""
    try:
        # This pass fails on a length beyond the file's end, for which the unpickler would allocate first.
        for opcode, argument, _ in pickletools.genops(data):
            if opcode.name.endswith("PUT") and int(argument or 0) > len(data):
                raise UsageError(f"it claims {argument} objects")
        batch = _Unpickler(io.BytesIO(data), encoding="bytes").load()
        return {_text(key): value.array() if isinstance(value, _Recorded) else value for key, value in batch.items()}
    except Exception as error:  # a damaged pickle raises errors of every kind
        raise damaged(where, error, data[:512]) from error
