"""Load weights from the files that research scripts save."""

import argparse
import os
import pickle
import re
from collections.abc import Iterable, Mapping
from typing import Any

import fsspec
import numpy as np
import torch
from torch import Tensor, nn

from lightning_utils.checkpoints.path import local_path

_CONTAINERS = ("state_dict", "model", "model_state_dict", "net")
_WRAPPERS = re.compile(r"^((module|net)\.)+")


def _harmless_globals() -> list[Any]:
    """Plain data that scripts store beside their weights: NumPy scores and parsed arguments."""
    scalar, reconstruct = np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]
    allowed: list[Any] = [argparse.Namespace, np.dtype, np.ndarray]
    allowed += {type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}
    for core in ("numpy.core", "numpy._core"):
        allowed += [(scalar, f"{core}.multiarray.scalar"), (reconstruct, f"{core}.multiarray._reconstruct")]
    return allowed


def read_checkpoint(path: str | os.PathLike[str], weights_only: bool = True) -> Any:
    """Read a `torch.save` file onto the CPU."""
    local = local_path(path)
    # Leaving `safe_globals` removes its entries, also those that the user had allowed before.
    known = torch.serialization.get_safe_globals()
    allowed = [entry for entry in _harmless_globals() if entry not in known]
    with open(local, "rb") if local else fsspec.open(os.fspath(path)) as file:
        try:
            with torch.serialization.safe_globals(allowed):
                return torch.load(file, map_location="cpu", weights_only=weights_only)
        except Exception as error:
            if not weights_only:  # the file's own code may have failed
                raise
            if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
                raise ValueError(
                    f"{path} holds a pickled {found[1]}, which `weights_only` loading refuses because it could "
                    "run code. Save `model.state_dict()` instead or, if you trust the file, set `weights_only` to "
                    "false or allow that class with `torch.serialization.add_safe_globals`."
                ) from error
            raise ValueError(f"{path} is damaged, or was not written by `torch.save`. Copy it again.") from error


def read_state_dict(path: str | os.PathLike[str], weights_only: bool = True) -> dict[str, Any]:
    """Find the state dict in a `torch.save` file."""
    content = read_checkpoint(path, weights_only)
    if isinstance(content, Mapping):
        for candidate in (*(content.get(name) for name in _CONTAINERS), content):
            if isinstance(candidate, Mapping) and any(isinstance(v, Tensor) for v in candidate.values()):
                return dict(candidate)
    held = f"the keys {list(content)[:10]}" if isinstance(content, Mapping) else f"a {type(content).__name__}"
    raise ValueError(f"{path} holds {held}, but no state dict, bare or under one of {_CONTAINERS}.")


def _by_plain_key(keys: Iterable[str]) -> dict[str, str]:
    """Map each key without its wrappers to the key, unless that would make two keys the same."""
    compiled = {str(key).replace("_orig_mod.", ""): key for key in keys}
    plain = {_WRAPPERS.sub("", short): key for short, key in compiled.items()}
    if len(plain) == len(compiled):
        return plain
    return {short.removeprefix("module."): key for short, key in compiled.items()}


def _listed(items: list[str]) -> str:
    return ", ".join(items[:20]) + (f" and {len(items) - 20} more" if len(items) > 20 else "")


def load_state(model: nn.Module, state: Mapping[str, Any], source: object) -> None:
    """Load all of `state` into `model`, whatever wraps either, or change nothing."""
    present = model.state_dict()
    ours, theirs = _by_plain_key(present), _by_plain_key(state)
    # BatchNorm's step counter is absent from old files, and evaluation does not use it.
    missing = [key for plain, key in ours.items() if plain not in theirs and "num_batches_tracked" not in key]
    unexpected = [str(key) for plain, key in theirs.items() if plain not in ours]
    matched = {key: state[theirs[plain]] for plain, key in ours.items() if plain in theirs}
    shapes = {
        key: (tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__, tuple(present[key].shape))
        for key, value in matched.items()
        if isinstance(present[key], Tensor) and not nn.parameter.is_lazy(present[key])
    }
    misshaped = [
        f"{key} is {got} in the file and {want} in the model" for key, (got, want) in shapes.items() if got != want
    ]
    problems = {"missing": missing, "unexpected": unexpected, "wrong shape": misshaped}
    if any(problems.values()):
        lines = [f"{source} does not fit this {type(model).__name__}, which is unchanged."]
        lines += [f"  {kind}: {_listed(keys)}" for kind, keys in problems.items() if keys]
        if any(key.endswith("normalize.mean") for key in missing):
            lines.append(
                "The file holds no normalization. If yours is the one it was trained with, load into `model.net`."
            )
        if any(key.endswith("normalize.mean") for key in unexpected):
            lines.append("The file holds its normalization: load into an ImageClassifier that has `mean` and `std`.")
        raise ValueError("\n".join(lines))
    present.update(matched)
    model.load_state_dict(present)


def load_weights(model: nn.Module, path: str | os.PathLike[str], *, weights_only: bool = True) -> None:
    """Load the weights in `path` into `model`, from any device. Only `weights_only=False` runs pickled code.

    The file holds a state dict, bare or under "state_dict", "model", "model_state_dict" or "net". Its keys
    and the model's may or may not start with `module.`, `_orig_mod.` or `net.`.

    Raises:
        ValueError: If keys are missing, unexpected or of another shape. They are named, and the model is
            unchanged.
    """
    load_state(model, read_state_dict(path, weights_only), path)
