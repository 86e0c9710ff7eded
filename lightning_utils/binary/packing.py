"""Files that hold each low-bit weight at that many bits. docs/inference.md describes the format."""

import json
import math
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_utils._common.errors import UsageError
from lightning_utils.binary.helpers import as_validated
from lightning_utils.binary.training.distributed import is_sharded
from lightning_utils.checkpoints.atomic import atomic_write
from lightning_utils.checkpoints.description import KEY, Description
from lightning_utils.checkpoints.formats import Format
from lightning_utils.checkpoints.reading import read_safetensors
from lightning_utils.checkpoints.state import load_state
from lightning_utils.checkpoints.weights import PACKED_FORMAT
from lightning_utils.scheme.inputs import entries_in
from lightning_utils.scheme.layout import Layout
from lightning_utils.scheme.levels import Levels
from lightning_utils.scheme.notes import FLOATS, levels_of, name_of, notes_by_key, scheme_of, without_scales

_SUFFIXES = ("signs", "middle", "codes", "scales", "zero_points", "levels")
PACKED = Format("The packed file", [lambda old: {**old, "tied": "{}", "notes": "{}"}, dict])  # 3 adds codes


@dataclass(frozen=True, repr=False)
class PackingReport:
    """The keys of the weights that a packed file holds with two levels, three or more, and the `bits` of each."""

    binary: list[str]
    ternary: list[str]
    more_levels: list[str]
    bits: dict[str, int]

    def __repr__(self) -> str:
        kinds = {"Binary, at one bit": self.binary, "Ternary, at two bits": self.ternary}
        kinds |= {f"At {n} bits": [key for key in self.more_levels if self.bits[key] == n] for n in range(2, 9)}
        lines = [f"{kind}: {', '.join(keys)}" for kind, keys in kinds.items() if keys]
        return "\n".join([*lines, "All else is stored as it is."])


def packed_parts(weight: Tensor, levels: Levels) -> dict[str, Tensor]:
    """What a packed file holds in the place of `weight`, by the suffix of its key."""
    codes, filters = levels.codes(weight).cpu().numpy(), len(levels.layout.by_filter(weight))
    if levels.count > 3:
        bits = {"codes": np.unpackbits(codes.reshape(-1, 1), axis=1)[:, 8 - levels.bits :]}
    else:
        bits = {"signs": codes == 0} | ({"middle": codes == 1} if levels.count == 3 else {})
    parts = {name: torch.from_numpy(np.packbits(each, axis=None)) for name, each in bits.items()}
    if levels.count > 3 and levels.scales is not None:
        zero_points = {} if levels.zero_points is None else {"zero_points": levels.zero_points.flatten().short()}
        return {**parts, **zero_points, "scales": levels.scales.flatten().cpu().clone()}
    if levels.count > 3:
        return {**parts, "levels": levels.table.cpu().clone()}
    table = levels.table.cpu().expand(filters, -1)
    if torch.equal(table, -table.flip(1)):
        return {**parts, "scales": table[:, -1].abs()}
    return {**parts, "levels": table[:, [0, -1, 1][: levels.count]].contiguous()}


def _unpack(
    parts: Mapping[str, Tensor],
    shape: list[int],
    transposed: bool,
    groups: int,
    integers: list[int] | None = None,
    dtype: str = "",
) -> Tensor:
    layout, count = Layout(transposed, groups), math.prod(shape)

    def numbers(name: str, bits: int = 1) -> Tensor:
        if parts[name].shape != (math.ceil(count * bits / 8),):
            raise UsageError(f"{parts[name].numel()} bytes of {name} do not fit the shape {shape}")
        digits = np.unpackbits(parts[name].numpy(), count=count * bits).reshape(count, bits)
        return torch.from_numpy(np.packbits(digits, axis=1) >> 8 - bits).view(shape)

    if "codes" in parts:
        if integers is None:
            levels = Levels(layout, parts["levels"])
        else:
            zero_points = parts["zero_points"][:, None] if "zero_points" in parts else None
            levels = Levels.even(layout, range(*integers), parts["scales"][:, None], zero_points, FLOATS[dtype])
        return levels.values(numbers("codes", levels.bits))
    codes, scales = 1 - numbers("signs"), parts.get("scales")
    table = parts["levels"] if scales is None else torch.stack([-scales, scales, torch.zeros_like(scales)], 1)
    return Levels(layout, table).values(codes.masked_fill(numbers("middle").bool(), 2) if "middle" in parts else codes)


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
    """Write a state dict, with its low-bit weights packed."""
    from safetensors.torch import save

    for key, value in state.items():
        if not isinstance(value, Tensor):
            raise UsageError(f"A packed file holds only tensors, but {key!r} is a {type(value).__name__}.")
        if is_sharded(value):
            raise UsageError(
                f"{key!r} is sharded over the processes. Save a checkpoint with `save_distributed_checkpoint=False`, "
                "and pack that with `lightning-utils export`."
            )
    if own := [name for name, entries in entries_in(state).items() if "is_own" in entries]:
        raise UsageError(
            f"The input of {own[0]!r} is quantized by a class or a function that a file cannot hold. Use a Quantizer "
            "that has `integer_levels`."
        )
    found: dict[str, Levels] = {}
    tensors, packed, tied = {}, {}, _first_of_each_tie(state)
    stated = notes_by_key(description.scheme)
    for key, value in state.items():
        if key in tied:
            found |= {key: found[tied[key]]} if tied[key] in found else {}
            continue
        tensor = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        if (levels := levels_of(tensor, note=stated.get(key)) if key.endswith("weight") else None) is None:
            tensors[key] = tensor
            continue
        tensors.update({f"{key}:{suffix}": part for suffix, part in packed_parts(tensor, levels).items()})
        found[key], packed[key] = levels, {"shape": list(tensor.shape), **vars(levels.layout)}
        if levels.count > 3 and (integers := levels.integers) is not None:
            packed[key]["integers"] = [integers.start, integers.stop, integers.step]
            packed[key]["dtype"] = name_of(tensor.dtype)
    if not packed and not entries_in(state):
        raise UsageError(
            "There are no binary weights to pack, nor other low-bit ones. Use `quantize`, or train with Quantize or "
            "BinarizeWeights past its `start`. With `keep_real=True` the model and its checkpoints are real: in "
            "Python, call the callback's `bake(model)` and then `save_packed`."
        )
    scheme = without_scales(scheme_of(found, state))
    notes = {KEY: replace(description.to_hand_on(), scheme=scheme).stored()}
    described = {name: json.dumps(each) for name, each in (("packed", packed), ("tied", tied), ("notes", notes))}
    metadata = {name: str(value) for name, value in PACKED.stamp({"format": PACKED_FORMAT, **described}).items()}
    with atomic_write(path) as file:
        file.write(save(tensors, {**metadata, "crc32": _checksum(tensors, metadata)}))
    kinds = [[key for key, levels in found.items() if min(levels.count, 4) == count] for count in (2, 3, 4)]
    return PackingReport(kinds[0], kinds[1], kinds[2], {key: levels.bits for key, levels in found.items()})


def save_packed(model: nn.Module, path: str | os.PathLike[str]) -> PackingReport:
    """Save the state dict of `model` with each low-bit weight at its 1 to 8 bits, and all else as it is.

    During training, the weights are those that are validated. The file, at a path or a URL, is written whole or not
    at all. It says which of our networks it holds and, for a classifier, what
    the classes are and how images are prepared.

    Returns:
        A report that prints, with the keys of the `binary` and `ternary` weights and of those with `more_levels`, and
        the `bits` of each.

    >>> from lightning_utils.binary import binarized
    >>> from torch import nn
    >>> net = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 2))
    >>> with binarized(net):
    ...     save_packed(net, "net.safetensors").binary
    ['1.weight']
    """
    with as_validated(model):
        return pack_state(model.state_dict(), path, Description.to_store(model))


def load_packed(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Load a file of `save_packed` into a plain model, with any quantized inputs. It then gives bit-identical results.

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
    return (
        metadata.get("format") == PACKED_FORMAT
        or has_our_fields
        or any(key.endswith((":signs", ":codes")) for key in tensors)
    )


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
            suffixes = [name for name in _SUFFIXES if f"{key}:{name}" in state]
            state[key] = _unpack({suffix: state.pop(f"{key}:{suffix}") for suffix in suffixes}, **described)
        state.update({key: state[first] for key, first in json.loads(fields["tied"]).items()})
        notes, tied = json.loads(fields["notes"]), json.loads(fields["tied"])
        for key, note in notes_by_key(notes.get(KEY, {}).get("scheme", {})).items():
            if "integers" in note and (scales := tensors.get(f"{tied.get(key, key)}:scales")) is not None:
                note.update(scales=scales.tolist(), dtype=name_of(scales.dtype))
        return state, notes
    except (ValueError, LookupError, TypeError, RuntimeError, AttributeError) as error:
        raise UsageError(f"{path} is damaged ({error}). Copy or export it again.") from error
