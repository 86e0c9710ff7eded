"""Fingerprints of tensors and of plain data. Both are SHA-256 in hexadecimal, and stay the same in every release."""

import argparse
import dataclasses
import datetime
import enum
import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_utils._common.errors import WrongTypeError
from lightning_utils.functional.arrays import as_tensor


def _hash(kind: str, *parts: Any) -> bytes:
    hasher = hashlib.sha256(f"{kind}:".encode())
    for part in parts:
        hasher.update(part)
    return hasher.digest()


def _hash_tensor(tensor: Tensor) -> bytes:
    if tensor.is_quantized:  # its bits mean nothing without its scales
        return _hash(str(tensor.dtype), _hash_tensor(tensor.int_repr()), _hash_tensor(tensor.dequantize()))
    dense = tensor.detach().to_dense().cpu().resolve_conj().resolve_neg()
    flat = dense.reshape(-1)
    flat = flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)
    return _hash(f"{dense.dtype}{list(dense.shape)}", flat.view(torch.uint8).numpy() if flat.numel() else b"")


def _as_plain(value: Any) -> Any:
    """`value` as a tensor, a number, a string or a mapping, if it is only another spelling of one."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return as_tensor(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        return value.as_dict() if hasattr(type(value), "as_dict") else vars(value)  # jsonargparse marks some keys
    if isinstance(value, PurePath):
        return value.as_posix()
    if isinstance(value, os.PathLike):
        return getattr(value, "relative", None) or os.fspath(value)  # jsonargparse's path, as it was typed
    return value


def _fields(value: Any) -> dict[str, Any] | None:
    """The fields of an enum, a dataclass or a named tuple, and None for anything else."""
    if isinstance(value, enum.Enum):
        return {"name": value.name, "value": value.value}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value._asdict() if isinstance(value, tuple) and hasattr(value, "_asdict") else None


def _hash_value(value: Any) -> bytes:
    value = _as_plain(value)
    if isinstance(value, Tensor):
        return _hash_tensor(value)
    if (fields := _fields(value)) is not None:  # the class may be all that tells two choices apart
        return _hash("object", _hash_value(type(value).__name__), _hash_value(fields))
    if value is None or isinstance(value, bool | torch.dtype | torch.device | datetime.date | datetime.timedelta):
        return _hash(str(value))
    if isinstance(value, int):
        return _hash("int", hex(value).encode())
    if isinstance(value, float):
        return _hash("float", value.hex().encode())
    if isinstance(value, str):
        return _hash("str", value.encode(errors="surrogatepass"))
    if isinstance(value, bytes | bytearray):
        return _hash("bytes", value)
    if isinstance(value, Mapping):
        return _hash("mapping", *sorted(_hash_value(key) + _hash_value(item) for key, item in value.items()))
    if isinstance(value, Set):
        return _hash("set", *sorted(map(_hash_value, value)))
    if isinstance(value, Sequence):
        return _hash("sequence", *map(_hash_value, value))
    raise WrongTypeError(
        f"A {type(value).__name__} has no stable digest. Describe it by dicts, lists, strings and numbers."
    )


def digest(obj: Any) -> str:
    """A fingerprint of nested plain data, such as a config: the same in every process and for any dict order.

    A tuple counts as a list, a path as a string, parsed arguments as a dict and a NumPy scalar as Python's, as
    they would after a trip through YAML; 1, 1.0 and True all differ. It also takes sets, dates, arrays and
    tensors. Of a dataclass, a named tuple or an enum, the class's name counts too.

    >>> digest({"lr": 0.1, "sizes": (1, 2)}) == digest({"sizes": [1, 2], "lr": 0.1})
    True
    """
    return _hash_value(obj).hex()


def tensor_digest(tensors: Tensor | Iterable[Tensor] | Mapping[str, Any] | nn.Module) -> str:
    """A fingerprint of a tensor, a sequence of them, a state dict, or a module's state dict.

    It depends on the bits, dtypes, shapes and keys, and not on device, memory layout or dict order.

    >>> x = torch.arange(6).view(2, 3)
    >>> tensor_digest(x) == tensor_digest(x.T.contiguous().T), tensor_digest(x) == tensor_digest(x.view(3, 2))
    (True, False)
    """
    if isinstance(tensors, nn.Module):
        return digest(tensors.state_dict())
    if isinstance(tensors, str | bytes) or not isinstance(tensors, Tensor | Iterable):
        raise WrongTypeError(
            f"`tensor_digest` takes tensors, got a {type(tensors).__name__}. For a file, load it first."
        )
    return digest(list(tensors) if isinstance(tensors, Iterator | ValuesView) else tensors)
