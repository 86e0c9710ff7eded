"""The scheme in plain values: as a note on a baked parameter, and as a part of a file's description."""

import copy
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lightning_utils.scheme.detection import find_levels
from lightning_utils.scheme.inputs import entries_in, from_entries
from lightning_utils.scheme.layout import Layout
from lightning_utils.scheme.levels import Levels

Model = TypeVar("Model", bound=nn.Module)
Note = dict[str, Any]
Scheme = dict[str, dict[str, Note | None]]  # by layer, a note on its "weights" and one on its "input"
FLOATS = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32, "float64": torch.float64}
_NOTE = "_levels"  # an attribute of a parameter


def name_of(dtype: torch.dtype) -> str:
    """A key of `FLOATS`."""
    return str(dtype).removeprefix("torch.")


def note_of(levels: Levels) -> Note:
    """Uneven levels are noted by their bits alone, and are found again from the values."""
    if levels.integers is None or levels.scales is None or levels.zero_points is not None:
        return {"bits": levels.bits}
    integers = [levels.integers.start, levels.integers.stop, levels.integers.step]
    layout = vars(levels.layout) if levels.layout.transposed else {}
    scales = {"scales": levels.scales.flatten().tolist(), "dtype": name_of(levels.scales.dtype)}
    return {"bits": levels.bits, "integers": integers, **scales, **layout}


def noted_levels(note: Note | None, weight: Tensor) -> Levels | None:
    """The levels in `note`, if `weight` is still exactly on them."""
    if note is None or "scales" not in note or type(weight) not in (Tensor, nn.Parameter):
        return None
    layout = Layout(note.get("transposed", False), note.get("groups", 1))
    scales = torch.tensor(note["scales"], dtype=FLOATS[note["dtype"]]).view(-1, 1)
    levels = Levels.even(layout, range(*note["integers"]), scales, dtype=weight.dtype)
    return levels if levels.hold(weight.cpu()) else None


def set_note(parameter: Tensor, note: Note | Levels | None) -> Note | None:
    """Put a note on a parameter, and return the one that it had."""
    note = note_of(note) if isinstance(note, Levels) else note
    earlier = vars(parameter).pop(_NOTE, None)
    vars(parameter).update({} if note is None else {_NOTE: note})
    return earlier


def copy_with_notes(model: Model) -> Model:
    """A deep copy, whose parameters would otherwise lose their notes."""
    copied = copy.deepcopy(model)
    for source, parameter in zip(model.parameters(), copied.parameters(), strict=True):
        set_note(parameter, vars(source).get(_NOTE))
    return copied


def levels_of(weight: Tensor, layout: Layout | None = None, note: Note | None = None) -> Levels | None:
    """The levels of a weight: as `note` or its own states them, or else as its values show."""
    return noted_levels(note or vars(weight).get(_NOTE), weight) or find_levels(weight, layout)


def scheme_of(levels: Mapping[str, Levels], state: Mapping[str, Any]) -> Scheme:
    """From the levels of weights by their keys, and the quantized inputs in a state dict."""
    scheme: Scheme = {}
    for key, each in levels.items():
        scheme[key.rpartition(".")[0]] = {"weights": {"key": key, **note_of(each)}, "input": None}
    for name, entries in entries_in(state).items():
        note = {"bits": None} if "is_own" in entries else from_entries(entries, name).scheme()
        scheme.setdefault(name, {"weights": None})["input"] = note
    return scheme


def scheme_of_model(model: nn.Module) -> Scheme:
    """What the model's parameters and layers state."""
    parameters = model.named_parameters(remove_duplicate=False)
    levels = {key: found for key, x in parameters if (found := noted_levels(vars(x).get(_NOTE), x))}
    return scheme_of(levels, dict(model.named_buffers(remove_duplicate=False)))


def without_scales(scheme: Scheme) -> Scheme:
    """For a file that has them as tensors."""
    for note in notes_by_key(scheme := copy.deepcopy(scheme)).values():
        for name in ("scales", "dtype"):
            note.pop(name, None)
    return scheme


def notes_by_key(scheme: Scheme) -> dict[str, Note]:
    """The notes on the weights, by their keys in the state dict."""
    return {note["key"]: note for layer in scheme.values() if (note := layer["weights"])}
