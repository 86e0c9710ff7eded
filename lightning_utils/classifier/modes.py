"""Put the classifier's network, and an optimizer that has modes too, in the right mode."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from lightning_utils._common.monitors import refuse_to_keep_the_worst
from lightning_utils.checkpoints.description import Description
from lightning_utils.checkpoints.formats import Format

KEY = "training_weights"  # in a checkpoint
FORMAT = Format("The checkpoint's training weights")


class Modes(Callback):
    """A schedule-free optimizer trains at one point and is evaluated at another, to which its `eval` moves the weights.

    Its `train` moves them back only to within rounding. So they are put back from a copy, and neither a validation
    nor a save changes the run.
    """

    def __init__(self) -> None:
        self._optimizer: Any = None  # while one with modes is training
        self._training_weights: list[Tensor] | None = None  # while the model has the others

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._optimizer = self._training_weights = None
        if stage != "fit" or not Description.of(pl_module).is_classifier:  # the Trainer may be used again
            return
        refuse_to_keep_the_worst(trainer, lambda name: name in ("val_top1", "val_top5"))
        if not any(module.training for module in pl_module.get_submodule("net").modules()):
            pl_module.training = True
            for name in ("normalize", "net", "val_metrics", "test_metrics", "val_loss", "test_loss"):
                _train_unless_frozen(pl_module.get_submodule(name))

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._training_weights = FORMAT.read(checkpoint[KEY])["weights"] if KEY in checkpoint else None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        has_modes = (
            x for x in trainer.optimizers if all(callable(getattr(x, name, None)) for name in ("train", "eval"))
        )
        self._optimizer = next(has_modes, None)
        self.on_validation_end(trainer, pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._optimizer is not None:
            self._optimizer.train()  # in case a subclass switches it too
            self._training_weights = [weight.detach().clone() for weight in self._weights()]
            self._optimizer.eval()

    @torch.no_grad()
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._optimizer is not None:
            self._optimizer.train()
            for weight, value in zip(self._weights(), self._training_weights or [], strict=False):
                weight.copy_(value)
            self._training_weights = None

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._optimizer is not None and self._training_weights is None:
            self._optimizer.eval()
        self._optimizer = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Give a checkpoint the weights that are validated, and the others beside them."""
        if self._optimizer is None or KEY in checkpoint:
            return
        with self._as_validated(trainer, pl_module):
            if "optimizer_states" in checkpoint:
                checkpoint[KEY] = FORMAT.stamp({"weights": self._training_weights})
            state = checkpoint["state_dict"] = copy.copy(checkpoint["state_dict"])
            state.update({key: value.clone() for key, value in state.items() if isinstance(value, Tensor)})

    @contextmanager
    def _as_validated(self, trainer: Trainer, pl_module: LightningModule) -> Iterator[None]:
        """`Quantize` bakes inside this block too, since the optimizer moves its steps as well."""
        if is_training := self._training_weights is None:
            self.on_validation_start(trainer, pl_module)
        try:
            yield
        finally:
            if is_training:
                self.on_validation_end(trainer, pl_module)

    def _weights(self) -> list[Tensor]:
        return [weight for group in self._optimizer.param_groups for weight in group["params"]]


def _train_unless_frozen(module: nn.Module) -> None:
    """Pretrained networks arrive in eval mode. A part whose weights are all frozen keeps its statistics too."""
    weights = list(module.parameters())
    if not weights or any(weight.requires_grad for weight in weights):
        module.training = True
        for child in module.children():
            _train_unless_frozen(child)
