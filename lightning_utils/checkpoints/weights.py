"""Load weights from the files that research scripts save."""

import os
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from lightning_utils._common.errors import UsageError
from lightning_utils.checkpoints.description import Description
from lightning_utils.checkpoints.reading import is_safetensors, read_checkpoint, read_safetensors
from lightning_utils.checkpoints.state import load_state

PACKED_FORMAT = "lightning_utils.packed"
_CONTAINERS = ("state_dict", "model", "model_state_dict", "net")


def state_dict_in(content: Any, path: object) -> Mapping[str, Any]:
    """Find the state dict in what `torch.save` has stored."""
    if isinstance(content, Mapping):
        for candidate in (*(content.get(name) for name in _CONTAINERS), content):
            if isinstance(candidate, Mapping) and any(isinstance(v, Tensor) for v in candidate.values()):
                return candidate
    if isinstance(content, nn.Module):
        return content.state_dict()
    held = f"the keys {list(content)[:10]}" if isinstance(content, Mapping) else f"a {type(content).__name__}"
    raise UsageError(f"{path} holds {held}, but no state dict, bare or under one of {_CONTAINERS}.")


def load_weights(model: nn.Module, path: str | os.PathLike[str], *, weights_only: bool = True) -> None:
    """Load the weights at a path or a URL into `model`, from any device. Only `weights_only=False` runs pickled code.

    The file is one of safetensors, or holds a state dict, bare or under "state_dict", "model", "model_state_dict" or
    "net". Its keys and the model's may or may not start with `module.`, `_orig_mod.` or `net.`. A `WideResNet` also
    takes the layer names of TRADES, Rice et al. and RobustBench.

    Raises:
        UsageError: If the file is damaged or for another variant of the network, or keys are missing, unexpected or of
            another shape. They are named, and the model is unchanged.

    >>> import torch
    >>> from lightning_utils.models import ConvNet
    >>> torch.save({"state_dict": torch.nn.DataParallel(ConvNet()).state_dict(), "epoch": 3}, "theirs.pt")
    >>> load_weights(ConvNet(), "theirs.pt")
    """
    content: Any
    state: Mapping[str, Any]
    if is_safetensors(path):
        content, (state, metadata) = {}, read_safetensors(path)
        if metadata.get("format") == PACKED_FORMAT or any(key.endswith((":signs", ":codes")) for key in state):
            raise UsageError(f"{path} is a packed file. Open it with `lightning_utils.binary.load_packed`.")
    else:
        state = state_dict_in(content := read_checkpoint(path, weights_only), path)
    load_state(model, state, Description.find(content if isinstance(content, Mapping) else {}, state), path)
