"""Fit a state dict to a model, whatever wraps either, and load all of it or nothing."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from lightning_utils._common.errors import UsageError
from lightning_utils.checkpoints.description import Description, remember
from lightning_utils.checkpoints.networks import without_wrappers
from lightning_utils.checkpoints.trained_on import marks_of
from lightning_utils.scheme import inputs
from lightning_utils.scheme.layout import is_weighted
from lightning_utils.scheme.notes import notes_by_key, set_note

NORMALIZATION = ("normalize.mean", "normalize.std")


def by_plain_key(keys: Iterable[str]) -> dict[str, str]:
    """Map each key without its wrappers to the key, unless that would make two keys the same."""
    compiled = {str(key).replace("_orig_mod.", ""): key for key in keys}
    plain = {without_wrappers(short): key for short, key in compiled.items()}
    if len(plain) == len(compiled):
        return plain
    return {short.removeprefix("module."): key for short, key in compiled.items()}


def under_our_names(model: nn.Module, state: Mapping[str, Any]) -> Mapping[str, Any]:
    """A network may know other people's names for its layers, which its `translate_state` turns into its own."""
    for module in model.modules():
        if hasattr(type(module), "translate_state"):
            state = module.translate_state(state)  # type: ignore[operator]
    return state


def _listed(items: list[str]) -> str:
    return ", ".join(items[:20]) + (f" and {len(items) - 20} more" if len(items) > 20 else "")


def _normalization_entries(model: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that a network with `takes_normalization` gains by loading `state`, if the model has none yet."""
    ours, theirs = by_plain_key(model.state_dict()), by_plain_key(state)
    if NORMALIZATION[0] in ours or not set(NORMALIZATION) <= theirs.keys():
        return {}
    takers = [name for name, module in model.named_modules() if getattr(type(module), "takes_normalization", False)]
    return {f"{name}.{key}".lstrip("."): state[theirs[key]] for name in takers[:1] for key in NORMALIZATION}


def _input_entries(model: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    """The quantized inputs of `state` that the model has a layer for, under the keys that it would give them."""
    layers = {name: x for name, x in model.named_modules(remove_duplicate=False) if is_weighted(x)}
    ours = by_plain_key(f"{name}.weight".lstrip(".") for name in layers)
    theirs = {key: plain for plain, key in by_plain_key(state).items()}
    found: dict[str, Any] = {}
    for name, entries in inputs.entries_in(state).items():
        if (key := ours.get(theirs.get(f"{name}.weight".lstrip("."), ""))) is not None:
            found |= inputs.keyed(key.rpartition(".")[0], entries)
    return found


def put_inputs(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Give `model` the quantized inputs of a state dict and no others, so that it can load that.

    A layer in training has its own way to take them.
    """
    entries, found = inputs.entries_in(_input_entries(model, state)), {}
    for name, layer in model.named_modules():
        if is_weighted(layer) and "_patched" not in vars(layer) and (name in entries or inputs.input_of(layer)):
            found[layer] = inputs.from_entries(entries[name], name, inputs.input_of(layer)) if name in entries else None
    inputs.set_inputs(model, found)


def put_notes(model: nn.Module, description: Description) -> None:
    """Let the parameters state the levels that a file does. A note counts only while the values are on them."""
    notes = {without_wrappers(key): note for key, note in notes_by_key(description.scheme).items()}
    for key, parameter in model.named_parameters():
        set_note(parameter, notes.get(without_wrappers(key)))


def _keys_of_another_head(present: Mapping[str, Any], missing: list[str], misshaped: Mapping[str, tuple]) -> list[str]:
    """The keys at fault, if they are only those of a last layer that is absent or has another number of outputs."""
    # Another width of an inner layer would show in the inputs of the next.
    changes = {(got[:1], want[:1]) if got[1:] == want[1:] else None for got, want in misshaped.values()}
    last = next((key for key in reversed(list(present)) if getattr(present[key], "ndim", 0) > 1), "")
    in_last = {key for key in present if key.rpartition(".")[0] == last.rpartition(".")[0]}
    if misshaped:
        return list(misshaped) if len(changes) == 1 and None not in changes and not missing else []
    return missing if set(missing) == in_last != set(present) else []


def load_state(
    model: nn.Module, state: Mapping[str, Any], description: Description, source: object, *, new_head: bool = False
) -> list[str]:
    """Load all of `state` into `model`, or change nothing.

    With `new_head`, a last layer that is absent or has other outputs is left as it is, and its keys are returned.
    """
    description.check_network(model, source)
    state, present = under_our_names(model, state), model.state_dict()
    present = inputs.without_inputs(present)
    present.update(_normalization_entries(model, state) | _input_entries(model, state))
    ours, theirs = by_plain_key(present), by_plain_key(state)
    # BatchNorm's step counter is absent from old files, and evaluation does not use it.
    missing = [key for plain, key in ours.items() if plain not in theirs and "num_batches_tracked" not in key]
    unexpected = [str(key) for plain, key in theirs.items() if plain not in ours]
    matched = {key: state[theirs[plain]] for plain, key in ours.items() if plain in theirs}
    shapes = {
        key: (tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__, tuple(present[key].shape))
        for key, value in matched.items()
        if isinstance(present[key], Tensor) and not nn.parameter.is_lazy(present[key])
    }
    misshaped = {key: (got, want) for key, (got, want) in shapes.items() if got != want}
    head = _keys_of_another_head(present, missing, misshaped) if new_head and not unexpected else []
    if not head and (missing or unexpected or misshaped):
        raise UsageError(
            _misfit_message(f"{source} does not fit this {type(model).__name__}", missing, unexpected, misshaped)
        )
    present.update({key: value for key, value in matched.items() if key not in head})
    put_inputs(model, present)
    model.load_state_dict(present)
    put_notes(model, description)
    for module in model.modules():
        if hasattr(type(module), "_preparation"):  # an ImageClassifier
            module._preparation = description.data  # type: ignore[assignment]
    remember(model, description, marks_of(model))
    return head


def _misfit_message(title: str, missing: list[str], unexpected: list[str], misshaped: Mapping[str, tuple]) -> str:
    shapes = [f"{key} is {got} in the file and {want} in the model" for key, (got, want) in misshaped.items()]
    problems = {"missing": missing, "unexpected": unexpected, "wrong shape": shapes}
    lines = [
        f"{title}, which is unchanged.",
        *(f"  {kind}: {_listed(keys)}" for kind, keys in problems.items() if keys),
    ]
    if any(key.endswith(NORMALIZATION) for key in missing):
        lines.append("The file holds no normalization. If yours is the one it was trained with, load into `model.net`.")
    if any(key.endswith(NORMALIZATION) for key in unexpected):
        lines.append("The file holds its normalization: load into an ImageClassifier that has `mean` and `std`.")
    return "\n".join(lines)
