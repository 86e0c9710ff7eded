"""A file of weights of any kind: a checkpoint, a state dict or a packed file."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from lightning_utils._common.errors import UsageError
from lightning_utils.binary.packing import is_packed, unpacked
from lightning_utils.binary.training.record import KEY, Record
from lightning_utils.checkpoints.reading import is_safetensors, read_checkpoint, read_safetensors
from lightning_utils.checkpoints.state import NORMALIZATION, by_plain_key, under_our_names
from lightning_utils.checkpoints.weights import state_dict_in


@dataclass(frozen=True)
class WeightsFile:
    """What such a file holds.

    Args:
        path: Where it is.
        state: Its state dict, in which low-bit weights are baked unless their run had `keep_real`.
        rest: All that a checkpoint holds, or the notes of a packed file.
    """

    path: str | os.PathLike[str]
    state: Mapping[str, Any]
    rest: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, path: str | os.PathLike[str], weights_only: bool = True) -> "WeightsFile":
        """The kind of file is told from its content."""
        if is_safetensors(path):
            tensors, metadata = read_safetensors(path)
            return cls(path, *unpacked(tensors, metadata, path)) if is_packed(tensors, metadata) else cls(path, tensors)
        content = read_checkpoint(path, weights_only)
        return cls(path, state_dict_in(content, path), content if isinstance(content, Mapping) else {})

    @property
    def _record(self) -> Record | None:
        record = Record.read(self.rest) if KEY in self.rest else None
        return record if record is not None and record.belongs_to(self.state) else None

    def to_train(self) -> "WeightsFile":
        """With the real weights in the place of baked ones, where the file has them."""
        return self if (record := self._record) is None else replace(self, state={**self.state, **record.real})

    def to_score(self) -> "WeightsFile":
        """Itself, if its state dict is what its run validated."""
        if (record := self._record) is not None and not all(record.is_baked(x, self.state[x]) for x in record.real):
            raise UsageError(
                f"{self.path} is from a run with `keep_real=True`, so its weights are not those that were validated. "
                "Open it as `ckpt_path` with the run's BinarizeWeights, or save it after that callback's `bake`."
            )
        return self

    def apart_from_normalization(self, net: nn.Module) -> tuple[dict[str, Any], tuple[Tensor, Tensor] | None]:
        """The state dict for `net`, and the mean and std that the file holds for the images before they reach it."""
        state = dict(under_our_names(net, self.state))
        keys = by_plain_key(state)
        if not set(NORMALIZATION) <= keys.keys() or NORMALIZATION[0] in by_plain_key(net.state_dict()):
            return state, None
        mean, std = (state.pop(keys[name]) for name in NORMALIZATION)
        return state, (mean, std)
