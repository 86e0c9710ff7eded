"""Check a DataModule's options, and describe them for a checkpoint."""

from typing import Any, Literal

import torch

from lightning_utils._arguments import whole_number
from lightning_utils.data.facts import Facts
from lightning_utils.data.loading.dataset import find_normalization
from lightning_utils.data.splits.draw import check_size
from lightning_utils.data.splits.plan import resolve_classes

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
_OPTIONS = "classes coarse extra normalize seed split_by stratified test_split train_size val_size val_split"


def check_options(module: Any, facts: Facts) -> None:
    """Raise for all that is wrong whatever the files hold."""
    for option in ("val_split", "test_split"):
        if getattr(module, option, None) is not None:
            check_size(option, getattr(module, option))
    for split in SPLITS:
        if (size := getattr(module, f"{split}_size")) is not None:
            whole_number(f"{split}_size", size)
        if (transform := getattr(module, f"{split}_transforms")) is not None and not callable(transform):
            raise TypeError(f"`{split}_transforms` must be one callable. Wrap a list in `Compose`.")
        if module.normalize and find_normalization(transform):
            raise ValueError(
                f"`normalize=True` and the Normalize in `{split}_transforms` would normalize twice. Drop one."
            )
    if isinstance(module.classes, str | int):
        raise TypeError(f"`classes` must be a list of labels or names, as in [{module.classes!r}].")
    if facts.class_names is not None:
        resolve_classes(module.classes, facts.class_names)
    if module.device != "auto" and torch.device(module.device).type != "cpu" and needs_cpu(module):
        raise ValueError(f"Workers and per-image transforms run on the CPU, so `device={module.device!r}` cannot work.")


def needs_cpu(module: Any) -> bool:
    """Whether batches are made by workers or by per-image transforms."""
    return module.num_workers > 0 or any(getattr(module, f"{split}_transforms") is not None for split in SPLITS)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def options_of(module: object) -> dict[str, Any]:
    """The options that decide what a DataModule trains on, in types that load under `weights_only`."""
    return {name: _plain(getattr(module, name)) for name in _OPTIONS.split() if hasattr(module, name)}
