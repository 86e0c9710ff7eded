"""A file of weights of any kind: a checkpoint, a state dict or a packed file."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from lightning_utils._common.errors import UsageError
from lightning_utils.binary.packing import is_packed, unpacked
from lightning_utils.binary.training.record import KEY, Record
from lightning_utils.checkpoints.description import Description, remember
from lightning_utils.checkpoints.reading import is_safetensors, read_checkpoint, read_safetensors
from lightning_utils.checkpoints.state import NORMALIZATION, by_plain_key, load_state, under_our_names
from lightning_utils.checkpoints.trained_on import marks_of
from lightning_utils.checkpoints.weights import state_dict_in


@dataclass(frozen=True)
class WeightsFile:
    """What such a file holds.

    Args:
        path: Where it is.
        state: Its state dict, in which low-bit weights are baked unless their run had `keep_real`.
        rest: All that a checkpoint holds, or the notes of a packed file.
        description: What it says of itself.
    """

    path: str | os.PathLike[str]
    state: Mapping[str, Any]
    rest: Mapping[str, Any]
    description: Description

    @classmethod
    def read(cls, path: str | os.PathLike[str], weights_only: bool = True) -> "WeightsFile":
        """The kind of file is told from its content."""
        state: Mapping[str, Any]
        if not is_safetensors(path):
            content = read_checkpoint(path, weights_only)
            state, rest = state_dict_in(content, path), content if isinstance(content, Mapping) else {}
            return cls(path, state, rest, Description.find(rest, state))
        state, metadata = read_safetensors(path)
        if not is_packed(state, metadata):
            return cls(path, state, {}, Description())
        state, rest = unpacked(state, metadata, path)
        description = Description.find(rest, state)
        if "description" not in rest and all(key.startswith(("net.", "normalize.")) for key in state):
            description = replace(description, is_classifier=True)  # as far as a file of 0.1 or 0.2 shows
        return cls(path, state, rest, description)

    @property
    def _record(self) -> Record | None:
        record = Record.read(self.rest) if KEY in self.rest else None
        return record if record is not None and record.belongs_to(self.state) else None

    def to_train(self) -> "WeightsFile":
        """With the latent weights in the place of baked ones, where the file has them."""
        return self if (record := self._record) is None else replace(self, state={**self.state, **record.real})

    def to_score(self) -> "WeightsFile":
        """Itself, if its state dict is what its run validated."""
        if (record := self._record) is not None and not all(record.is_baked(x, self.state[x]) for x in record.real):
            raise UsageError(
                f"{self.path} is from a run with `keep_real=True`, so its weights are not those that were validated. "
                "Open it as `ckpt_path` with the run's callback, or save it after that callback's `bake`."
            )
        return self

    @property
    def normalization(self) -> tuple[list[float], list[float]] | None:
        """The mean and std that the weights include, as our layer or as RobustBench's buffers."""
        keys = {key.removeprefix("model."): full for key, full in by_plain_key(self.state).items()}
        for names in (NORMALIZATION, ("mu", "sigma")):
            if set(names) <= keys.keys():
                mean, std = (self.state[keys[name]].flatten().tolist() for name in names)
                return mean, std
        return None

    @property
    def shows_its_normalization(self) -> bool:
        """Whether it has one, or is known to have none. Of a network alone, one cannot know what stood before it."""
        return self.normalization is not None or self.description.is_classifier

    def load_without_normalization(self, net: nn.Module, *, new_head: bool = False) -> list[str]:
        """Load into `net` as `load_state` does, but for a normalization that `net` has no layer for."""
        state = given = dict(under_our_names(net, self.state))
        if NORMALIZATION[0] not in by_plain_key(net.state_dict()):
            state = {key: state[key] for plain, key in by_plain_key(state).items() if plain not in NORMALIZATION}
        head = load_state(net, state, self.description, self.path, new_head=new_head)
        if len(state) < len(given):
            remember(net, self.description, marks_of(net), self.normalization)
        return head
