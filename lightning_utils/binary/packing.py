"""Files with one bit for each binary weight, and two for each ternary one. docs/inference.md describes the format."""

import json
import math
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_utils._common.errors import UsageError, warn
from lightning_utils.binary.helpers import as_validated
from lightning_utils.binary.training.distributed import is_sharded
from lightning_utils.checkpoints.atomic import atomic_write
from lightning_utils.checkpoints.description import KEY, Description
from lightning_utils.checkpoints.formats import Format
from lightning_utils.checkpoints.reading import read_safetensors
from lightning_utils.checkpoints.state import load_state
from lightning_utils.checkpoints.weights import PACKED_FORMAT
from lightning_utils.scheme.detection import Levels, find_levels, has_many_levels
from lightning_utils.scheme.layout import Layout

PACKED = Format("The packed file", [lambda old: {**old, "tied": "{}", "notes": "{}"}])


@dataclass(frozen=True, repr=False)
class PackingReport:
    """The keys of the weights that a packed file holds at one bit, at two, and as they are for their many levels."""

    binary: list[str]
    ternary: list[str]
    more_levels: list[str]

    def __repr__(self) -> str:
        kinds = {
            "Binary, at one bit": self.binary,
            "Ternary, at two bits": self.ternary,
            "With more than three levels, stored as they are": self.more_levels,
        }
        lines = [f"{kind}: {', '.join(keys)}" for kind, keys in kinds.items() if keys]
        return "\n".join([*lines, "All else is stored as it is."])


def packed_parts(weight: Tensor, levels: Levels) -> dict[str, Tensor]:
    """What a packed file holds in the place of `weight`, by the suffix of its key."""
    layout, filters = levels.layout, levels.layout.by_filter(weight)

    def one_bit_each(mask: Tensor) -> Tensor:
        return torch.from_numpy(np.packbits(layout.as_stored(mask.view(filters.shape)).cpu().numpy(), axis=None))

    rows = filters.flatten(1)
    parts = {"signs": one_bit_each(rows.signbit() if levels.is_signs else rows == levels.low)}
    if levels.middle is not None:
        parts["middle"] = one_bit_each(rows == levels.middle)
    if levels.is_symmetric:
        return {**parts, "scales": levels.high.abs().flatten()}
    return {**parts, "levels": torch.cat([x for x in (levels.low, levels.high, levels.middle) if x is not None], 1)}


def _unpack(parts: Mapping[str, Tensor], shape: list[int], transposed: bool, groups: int) -> Tensor:
    layout, count = Layout(transposed, groups), math.prod(shape)

    def mask(name: str) -> Tensor:
        if parts[name].shape != (math.ceil(count / 8),):
            raise UsageError(f"{parts[name].numel()} bytes of {name} do not fit the shape {shape}")
        return layout.by_filter(torch.from_numpy(np.unpackbits(parts[name].numpy(), count=count)).view(shape)).bool()

    is_low = mask("signs")
    if "scales" in parts:
        table = torch.stack([-parts["scales"], parts["scales"], torch.zeros_like(parts["scales"])], 1)
    else:
        table = parts["levels"]
    low, high, *middle = (column.view(len(is_low), *[1] * (len(shape) - 1)) for column in table.unbind(1))
    filters = torch.where(is_low, low, high)
    return layout.as_stored(torch.where(mask("middle"), middle[0], filters) if "middle" in parts else filters)


def _checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None) -> str:
    """A CRC of the whole file. Version 1, with `metadata=None`, covers only each tensor's name and bytes."""
    others = sorted((name, text) for name, text in (metadata or {}).items() if name != "crc32")
    checksum = zlib.crc32("".join(name + text for name, text in others).encode())
    for key in sorted(tensors):
        tensor = tensors[key]
        title = key if metadata is None else f"{key}{tensor.dtype}{list(tensor.shape)}"
        checksum = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, zlib.crc32(title.encode(), checksum))
    return str(checksum)


def _first_of_each_tie(state: Mapping[str, Tensor]) -> dict[str, str]:
    """For each key whose tensor is that of an earlier key, the earlier key. A checkpoint may hold them as copies."""
    candidates: dict[tuple, list[str]] = {}
    tied = {}
    for key, value in state.items():
        if value.ndim > 1:
            alike = candidates.setdefault((value.shape, value.dtype, value.device), [])
            if first := next((other for other in alike if _are_identical(state[other], value)), None):
                tied[key] = first
            else:
                alike.append(key)
    return tied


def _are_identical(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one, other) and (not one.is_floating_point() or torch.equal(one.signbit(), other.signbit()))


def pack_state(state: Mapping[str, Any], path: str | os.PathLike[str], description: Description) -> PackingReport:
    """Write a state dict, with its binary and ternary weights packed."""
    from safetensors.torch import save

    for key, value in state.items():
        if not isinstance(value, Tensor):
            raise UsageError(f"A packed file holds only tensors, but {key!r} is a {type(value).__name__}.")
        if is_sharded(value):
            raise UsageError(
                f"{key!r} is sharded over the processes. Save a checkpoint with `save_distributed_checkpoint=False`, "
                "and pack that with `lightning-utils export`."
            )
    tensors, packed, report, tied = {}, {}, PackingReport([], [], []), _first_of_each_tie(state)
    for key, value in state.items():
        if key in tied:
            for keys in vars(report).values():
                if tied[key] in keys:
                    keys.append(key)
            continue
        tensor = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        if (levels := find_levels(tensor) if key.endswith("weight") else None) is None:
            tensors[key] = tensor
            if key.endswith("weight") and has_many_levels(tensor):
                report.more_levels.append(key)
            continue
        tensors.update({f"{key}:{suffix}": part for suffix, part in packed_parts(tensor, levels).items()})
        packed[key] = {"shape": list(tensor.shape), **vars(levels.layout)}
        (report.binary if levels.bits == 1 else report.ternary).append(key)
    if not packed and not report.more_levels:
        raise UsageError(
            "There are no binary weights to pack. Train with BinarizeWeights first, and past its `start`. With "
            "`keep_real=True` the model and its checkpoints are real: in Python, call the callback's `bake(model)` and "
            "then `save_packed`."
        )
    notes = {KEY: description.to_hand_on().stored()}
    described = {name: json.dumps(each) for name, each in (("packed", packed), ("tied", tied), ("notes", notes))}
    metadata = {name: str(value) for name, value in PACKED.stamp({"format": PACKED_FORMAT, **described}).items()}
    with atomic_write(path) as file:
        file.write(save(tensors, {**metadata, "crc32": _checksum(tensors, metadata)}))
    return report


def save_packed(model: nn.Module, path: str | os.PathLike[str]) -> PackingReport:
    """Save the state dict of `model` with one bit for each binary weight, two for a ternary one, and all else as it is.

    The levels are found from the weights themselves; during training, from those that are validated. The file, at a
    path or a URL, is written whole or not at all. It says which of our networks it holds and, for a classifier, what
    the classes are and how images are prepared.

    Returns:
        A report that prints, with the keys of the `binary` and `ternary` weights, and of those with `more_levels`.

    >>> from lightning_utils.binary import binarized
    >>> from torch import nn
    >>> net = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 2))
    >>> with binarized(net):
    ...     save_packed(net, "net.safetensors").binary
    ['1.weight']
    """
    with as_validated(model):
        report = pack_state(model.state_dict(), path, Description.of(model))
    if report.more_levels:
        warn(
            f"These weights have more than three levels, so they are stored as they are: "
            f"{', '.join(report.more_levels)}."
        )
    return report


def load_packed(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Load a file of `save_packed` into a plain model, which then gives bit-identical results.

    Raises:
        UsageError: If the file is damaged, foreign, newer or for another model. The model is unchanged.

    >>> from lightning_utils.binary import binarized
    >>> from torch import nn
    >>> net = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 2))
    >>> with binarized(net):
    ...     report = save_packed(net, "net.safetensors")
    >>> load_packed(net, "net.safetensors")
    >>> len(net[1].weight[0].abs().unique())
    1
    """
    tensors, metadata = read_safetensors(path)
    if not is_packed(tensors, metadata):
        raise UsageError(f"{path} is a safetensors file, but was not written by `save_packed`. Use `load_weights`.")
    state, notes = unpacked(tensors, metadata, path)
    load_state(model, state, Description.find(notes, state), path)


def is_packed(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> bool:
    """Whether a safetensors file is one of ours, even if damage has changed one of the marks of that."""
    has_our_fields = {"packed", "crc32"} <= metadata.keys()
    return metadata.get("format") == PACKED_FORMAT or has_our_fields or any(key.endswith(":signs") for key in tensors)


def unpacked(
    tensors: Mapping[str, Tensor], metadata: Mapping[str, str], path: object
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The state dict and the notes of a packed file."""
    state, version, checksum = dict(tensors), metadata.get("version"), metadata.get("crc32")
    if metadata.get("format") != PACKED_FORMAT:
        raise UsageError(f"{path} is damaged (the name of its format has changed). Copy or export it again.")
    fields = PACKED.read(metadata, path)
    try:
        if checksum != _checksum(tensors, None if version == "1" else metadata):
            raise UsageError("its checksum differs")
        for key, described in json.loads(fields["packed"]).items():
            suffixes = [name for name in ("signs", "middle", "scales", "levels") if f"{key}:{name}" in state]
            state[key] = _unpack({suffix: state.pop(f"{key}:{suffix}") for suffix in suffixes}, **described)
        state.update({key: state[first] for key, first in json.loads(fields["tied"]).items()})
        return state, json.loads(fields["notes"])
    except (ValueError, LookupError, TypeError, RuntimeError, AttributeError) as error:
        raise UsageError(f"{path} is damaged ({error}). Copy or export it again.") from error
