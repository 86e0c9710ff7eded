"""Average the quantizers' own parameters and buffers as WeightAveraging does the model's."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import nn

from lightning_utils.binary.training.layers import Layers
from lightning_utils.binary.training.record import Record, shapes


class _Quantizers(LightningModule):
    def __init__(self, layers: Layers) -> None:
        super().__init__()
        self.quantizers = nn.ModuleList(weight.quantizer for weight in layers.weights)
        self.inputs = nn.ModuleDict({_key(input.name): input.quantizer for input in layers.inputs})


def _key(name: str) -> str:
    return f".{name}".replace(".", "/")


def with_averaged_quantizers(record: Record) -> Record:
    """`record` with the averages in the place of the quantizers' present state, if it has any."""
    if record.averaging is None:
        return record
    averages = record.averaging["state_dict"]
    quantizers = {
        layer: {key: averages[f"quantizers.{place}.{key}"] for key in state}
        for place, (layer, state) in enumerate(record.quantizers.items())
    }
    inputs = {
        layer: {**stored, "state": {key: averages[f"inputs.{_key(layer)}.{key}"] for key in stored["state"]}}
        for layer, stored in record.inputs.items()
    }
    return replace(record, quantizers=quantizers, inputs=inputs)


class QuantizerAverage:
    """A copy of the Trainer's WeightAveraging that works on the quantizers. It is idle if they have no state."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.saved: dict[str, Any] | None = None  # from a checkpoint, for `start` to go on from
        self._averaging: WeightAveraging | None = None

    def start(self, layers: Layers) -> None:
        self._quantizers, self._averaging = _Quantizers(layers), None
        found = [other for other in self.trainer.callbacks if isinstance(other, WeightAveraging)]  # type: ignore[attr-defined]
        if not found or not (self._quantizers.state_dict() or layers.inputs):
            return
        self._averaging = copy.copy(found[0])
        self.call("setup", "fit")
        if self.saved is not None and shapes(self.saved["state_dict"]) == shapes(self._quantizers.state_dict()):
            self._load(self.saved)

    def restart(self) -> None:
        """Take the quantizers' present values as their average, since they have just been set up anew."""
        if (state := self.state()) is not None:
            self.call("setup", "fit")
            self._load({**state, "state_dict": state["current_model_state"]})

    def call(self, hook: str, *args: Any) -> None:
        """Run one of the hooks. It is the base class's, since a subclass's may expect the user's module."""
        if self._averaging is not None:
            getattr(WeightAveraging, hook)(self._averaging, self.trainer, self._quantizers, *args)

    @contextmanager
    def as_validated(self) -> Iterator[None]:
        """Give the quantizers their averages inside the block."""
        self.call("on_validation_epoch_start")
        try:
            yield
        finally:
            self.call("on_validation_epoch_end")

    def state(self) -> dict[str, Any] | None:
        if self._averaging is None:
            return None
        self.call("on_save_checkpoint", state := {"state_dict": self._quantizers.state_dict()})
        return copy.deepcopy(state)

    def _load(self, state: dict[str, Any]) -> None:
        self.call("on_load_checkpoint", state)
