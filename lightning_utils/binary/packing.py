"""Files with one bit for each binary weight. docs/inference.md describes the format."""

import json
import math
import os
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_utils.binary.rule import Filters, find_filters
from lightning_utils.checkpoints.atomic import atomic_write
from lightning_utils.checkpoints.formats import Format
from lightning_utils.checkpoints.weights import load_state

FORMAT = "lightning_utils.packed"
PACKED = Format("The packed file")


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    checksum = 0
    for key in sorted(tensors):
        for part in (key.encode(), tensors[key].reshape(-1).view(torch.uint8).numpy().data):
            checksum = zlib.crc32(part, checksum)
    return str(checksum)


def pack_state(state: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Write a state dict, with its binary weights packed."""
    from safetensors.torch import save

    tensors, packed = {}, {}
    for key, value in state.items():
        if not isinstance(value, Tensor):
            raise ValueError(f"A packed file holds only tensors, but {key!r} is a {type(value).__name__}.")
        tensor = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        filters = find_filters(tensor) if key.endswith("weight") else None
        if filters is None:
            tensors[key] = tensor
            continue
        viewed = filters.view(tensor)
        tensors[f"{key}:signs"] = torch.from_numpy(np.packbits(tensor.signbit().numpy(), axis=None))
        tensors[f"{key}:scales"] = viewed.abs().amax(filters.dims(viewed)).flatten()
        packed[key] = {"shape": list(tensor.shape), "transposed": filters.transposed, "groups": filters.groups}
    if not packed:
        raise ValueError(
            "There are no binary weights to pack. Train with BinarizeWeights first; with `keep_real=True`, "
            "call `save_packed` inside `with binarized(model):`."
        )
    metadata = PACKED.stamp({"format": FORMAT, "packed": json.dumps(packed), "crc32": _checksum(tensors)})
    with atomic_write(os.path.expanduser(path)) as file:
        file.write(save(tensors, {name: str(value) for name, value in metadata.items()}))


def save_packed(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Save the state dict of `model` with one bit for each binary weight, and all else as it is.

    The binary layers are found from the weights themselves. The file is written whole or not at all.
    """
    pack_state(model.state_dict(), path)


def _unpack(signs: Tensor, scales: Tensor, shape: list[int], transposed: bool, groups: int) -> Tensor:
    if signs.shape != (math.ceil(math.prod(shape) / 8),):
        raise ValueError(f"{signs.numel()} bytes of signs do not fit the shape {shape}")
    filters = Filters(transposed, groups)
    negative = filters.view(torch.from_numpy(np.unpackbits(signs.numpy(), count=math.prod(shape))).view(shape)).bool()
    alpha = scales.view([1 if dim in filters.dims(negative) else size for dim, size in enumerate(negative.shape)])
    return filters.unview(torch.where(negative, -alpha, alpha))


def load_packed(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Load a file of `save_packed` into a plain model, which then gives bit-identical results.

    Raises:
        ValueError: If the file is damaged, foreign, newer or for another model. The model is unchanged.
    """
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(os.path.expanduser(path), "pt") as file:
            metadata, keys = file.metadata() or {}, file.keys()
            tensors = {key: file.get_tensor(key) for key in keys} if metadata.get("format") == FORMAT else {}
    except SafetensorError as error:
        raise ValueError(
            f"{path} is cut short, or is no safetensors file ({error}). "
            "Copy it again; for a checkpoint, use `load_weights`."
        ) from error
    if metadata.get("format") != FORMAT:
        raise ValueError(f"{path} is a safetensors file, but was not written by `save_packed`.")
    metadata = PACKED.read(metadata, path)
    try:
        if metadata["crc32"] != _checksum(tensors):
            raise ValueError("its checksum differs")
        for key, layout in json.loads(metadata["packed"]).items():
            tensors[key] = _unpack(tensors.pop(f"{key}:signs"), tensors.pop(f"{key}:scales"), **layout)
    except (ValueError, KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged ({error}). Copy or export it again.") from error
    load_state(model, tensors, path)
