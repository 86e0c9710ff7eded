"""Read a file of `torch.save` or of safetensors, and tell a damaged one from one that may not be read."""

import argparse
import errno
import io
import json
import re
import zipfile
import zlib
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from lightning_utils._common.errors import UsageError
from lightning_utils._common.files import AnyPath, local_path, open_file

_ZIP, _PICKLE, _ONNX = b"PK", b"\x80", b"\x08[\x01-\x1f][\x12:][^\x00]"
_OBJECTS = b"\x7fELF", b"\0asm"
# The attribute that marks a zip member as a folder. If damage sets it, torch leaves that tensor uninitialized.
_IS_FOLDER = 0x10
_TRUST = "Save `model.state_dict()` instead or, if you trust the file, set `weights_only` to false"


def open_seekable(path: AnyPath) -> IO[bytes]:
    """A file in which one can seek, which not every server allows."""
    if local := local_path(path):
        return open(local, "rb")
    with open_file(path) as file:
        return io.BytesIO(file.read())


def is_intact_archive(file: IO[bytes]) -> bool:
    """Whether a file of `torch.save` passes its checksums, which `torch.load` does not look at."""
    try:
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            if any(member.external_attr & _IS_FOLDER and not member.is_dir() for member in members):
                return False
            return not any(member.CRC for member in members) or archive.testzip() is None
    except (zipfile.BadZipFile, EOFError, ValueError, NotImplementedError, RuntimeError, OverflowError, zlib.error):
        return False
    except OSError as error:
        if error.errno == errno.EINVAL:  # a damaged offset lies before the file's start
            return False
        raise


def is_safetensors(path: AnyPath) -> bool:
    """Whether the file begins as that format does: with the length of a header, and then with the header."""
    with open_file(path) as file:
        return file.read(9)[5:] == b"\0\0\0{"


def _refuse_exports(start: bytes, path: AnyPath) -> None:
    if start.startswith(_OBJECTS):
        raise UsageError(
            f"{path} is compiled code, which holds no state dict. Pass the file that it was exported from."
        )
    if re.match(_ONNX, start):
        raise UsageError(f"{path} is an ONNX file, which holds no state dict. Score it with `lightning-utils compare`.")


def is_onnx(path: AnyPath) -> bool:
    """Whether the file begins as that format does: with its version, and then the name of what has written it."""
    with open_file(path) as file:
        return bool(re.match(_ONNX, file.read(8)))


def read_safetensors(path: AnyPath) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata."""
    from safetensors import SafetensorError
    from safetensors.torch import load

    with open_seekable(path) as file:
        _refuse_exports(content := file.read(), path)
    try:
        tensors = load(content)
    except SafetensorError as error:
        raise UsageError(
            f"{path} is damaged, or is no safetensors file ({error}). Copy it again; for a checkpoint, use "
            "`load_weights`."
        ) from error
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return tensors, header.get("__metadata__") or {}


def _harmless_globals() -> list[Any]:
    """Plain data that scripts store beside their weights: NumPy scores and parsed arguments."""
    scalar, reconstruct = np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]
    allowed: list[Any] = [argparse.Namespace, np.dtype, np.ndarray]
    allowed += {type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}
    for core in ("numpy.core", "numpy._core"):
        allowed += [(scalar, f"{core}.multiarray.scalar"), (reconstruct, f"{core}.multiarray._reconstruct")]
    return allowed


def read_checkpoint(path: AnyPath, weights_only: bool = True) -> Any:
    """Read a `torch.save` file onto the CPU."""
    # Leaving `safe_globals` removes its entries, also those that the user had allowed before.
    known = torch.serialization.get_safe_globals()
    allowed = [entry for entry in _harmless_globals() if entry not in known]
    with open_seekable(path) as file, torch.serialization.safe_globals(allowed):
        _refuse_exports(first := file.read(8), path)
        start = first[:2]
        if not (is_intact_archive(file) if start == _ZIP else start.startswith(_PICKLE)):
            raise UsageError(f"{path} is damaged, or was not written by `torch.save`. Copy it again.")
        if start == _ZIP and any(name.endswith("/constants.pkl") for name in zipfile.ZipFile(file).namelist()):
            raise UsageError(f"{path} is a TorchScript program. Save `torch.jit.load(path).state_dict()`.")
        file.seek(0)
        try:
            return torch.load(file, map_location="cpu", weights_only=weights_only)
        except (MemoryError, OSError):
            raise
        except Exception as error:
            if not weights_only:  # the file's own code may have failed
                raise
            raise UsageError(f"{path} {_why_refused(file, start == _ZIP, error)}.") from error


def _why_refused(file: IO[bytes], is_archive: bool, error: Exception) -> str:
    if not is_archive:
        return (
            "is a pickle with no checksums, as torch wrote before 1.6. It is damaged, or `weights_only` loading "
            f"refuses it, as torch 2.16 does all such files. {_TRUST}"
        )
    with zipfile.ZipFile(file) as archive:
        if not (pickles := [name for name in archive.namelist() if name.endswith("/data.pkl")]):
            return "is a zip archive, but was not written by `torch.save`. If it holds the file, unpack it"
        protocol = archive.open(pickles[0]).read(2)[1]
    if "PytorchStreamReader" in str(error):  # which reads fields of the archive that `zipfile` passes over
        return "is damaged. Copy it again"
    if protocol != torch.serialization.DEFAULT_PROTOCOL:
        return f"is intact, but was saved with `pickle_protocol={protocol}`, which `weights_only` cannot read. {_TRUST}"
    file.seek(0)
    if refused := sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file)):
        return (
            f"holds a pickled {', '.join(refused[:5])}, which `weights_only` loading refuses because it could run "
            f"code. {_TRUST} or allow that class with `torch.serialization.add_safe_globals`"
        )
    return f"is intact, but holds something that this version of torch does not load under `weights_only`. {_TRUST}"
