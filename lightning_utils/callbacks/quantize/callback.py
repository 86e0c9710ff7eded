"""The callback, which wires the phases of `QuantizedTraining` to Lightning's hooks."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn

from lightning_utils._common.errors import UsageError, WrongStateError
from lightning_utils._common.requirements import refuse_mixed_imports
from lightning_utils.binary import Quantizer, XNORQuantizer
from lightning_utils.binary.quantizers.xnor import GradientRule
from lightning_utils.binary.selection import Selection
from lightning_utils.binary.training.plan import Plan
from lightning_utils.binary.training.record import KEY, STATE, Record
from lightning_utils.callbacks.quantize import notices
from lightning_utils.callbacks.quantize.stage import Stage, add_to_next_checkpoint, training_of
from lightning_utils.scheme.layout import weighted_layers

_XNOR_DEFAULTS = {"scale": True, "mean_center": True, "clamp": True, "gradient": "normalized"}


class BinarizeWeights(Callback):
    """Train with binary, ternary or other low-bit weights. The default is XNOR-Net's rule (Rastegari et al., 2016).

    Forward and backward passes use the quantized weights, and the optimizer updates the real ones. After `fit`, and in
    a checkpoint's `state_dict`, the weights are baked: they are the quantized ones. The real ones are kept beside them,
    for resuming and for `restore`. A Trainer takes one such callback, with all the `layers`.

    Args:
        quantizer: A `Quantizer`, or a function from real weights to quantized ones. By default, `XNORQuantizer`.
        start: Keep the weights real for this share of the run.
        layers: Module names or globs. By default, every convolution and Linear layer that is trained, but for each
            network's first and last.
        exclude: Module names or globs to leave real.
        binary_first: Let the default selection include the first layers.
        binary_last: Let the default selection include the last layers.
        scale: For the default quantizer. Multiply the signs by each filter's mean magnitude.
        mean_center: For the default quantizer. Before each step, subtract the mean over the input channels.
        clamp: For the default quantizer. Before each step, clamp the real weights to [-1, 1].
        gradient: For the default quantizer. The factor on the gradient; see `XNORQuantizer`.
        keep_real: Leave the real weights in the model and in the `state_dict`. They then need this
            callback, or its `bake`, to score as validated.

    >>> from lightning.pytorch import Trainer
    >>> from lightning_utils.binary import TernaryQuantizer
    >>> binary = Trainer(max_epochs=10, callbacks=[BinarizeWeights()])
    >>> ternary_halfway = Trainer(max_epochs=10, callbacks=[BinarizeWeights(quantizer=TernaryQuantizer(), start=0.5)])
    """

    def __init__(
        self,
        *,
        layers: str | list[str] | tuple[str, ...] | None = None,
        exclude: str | list[str] | tuple[str, ...] = (),
        binary_first: bool = False,
        binary_last: bool = False,
        scale: bool = True,
        mean_center: bool = True,
        clamp: bool = True,
        gradient: GradientRule = "normalized",
        keep_real: bool = False,
        quantizer: Quantizer | Callable | None = None,
        start: float = 0.0,
    ) -> None:
        given = {"scale": scale, "mean_center": mean_center, "clamp": clamp, "gradient": gradient}
        changed: dict[str, Any] = {name: value for name, value in given.items() if value != _XNOR_DEFAULTS[name]}
        if changed and quantizer is not None:
            options = ", ".join(f"{name}={value!r}" for name, value in changed.items())
            raise UsageError(
                f"`{options}` is for the default quantizer, and `quantizer` replaces that. Leave one of them out, "
                f"or pass `quantizer=XNORQuantizer({options})`."
            )
        selection = Selection.of(layers, exclude, binary_first, binary_last)
        self.keep_real = bool(keep_real)
        self._plan = Plan.of(selection, XNORQuantizer(**changed) if changed else quantizer, start)
        self._record: Record | None = None  # what the last run or checkpoint has left
        self._stage: Stage | None = None  # from `setup` to `teardown`
        self._announced = ""

    def restore(self, model: nn.Module) -> None:
        """Put the real weights back into the model that `fit` left baked."""
        model = getattr(model, "_orig_mod", model)  # the Trainer too looks through `torch.compile`
        if self._stage is not None or (self.keep_real and not self._has_record_of(model)):
            return
        self._record_of(model, "restore").put_real(model.state_dict())

    def bake(self, model: nn.Module) -> None:
        """Put the validated weights into the model that `restore` or `keep_real` left real."""
        if self._stage is not None:
            raise WrongStateError("During a run, use `with binarized(model):` in the place of `bake`.")
        model = getattr(model, "_orig_mod", model)
        with training_of(model, [], self._plan, self._record_of(model, "bake")):
            pass

    def _settings(self) -> dict[str, Any]:
        options = {f"BinarizeWeights.{name}": value for name, value in self._plan.options().items()}
        return {"BinarizeWeights": True, **options, "BinarizeWeights.rule": self._plan.template()}

    def _has_record_of(self, model: nn.Module) -> bool:
        return self._record is not None and self._record.belongs_to(model.state_dict())

    def _record_of(self, model: nn.Module, action: str) -> Record:
        if self._record is not None and self._has_record_of(model):
            return self._record
        cause = (
            "the real weights that it kept do not binarize to this model's present weights"
            if self._record is not None and self._record.real
            else "it has not trained in this process (`ddp_spawn` and `ddp_notebook` train in others)"
        )
        raise WrongStateError(
            f"BinarizeWeights cannot {action}: {cause}. A checkpoint has the real weights: "
            f"`model.load_state_dict(torch.load(path)[{KEY!r}]['real'], strict=False)`."
        )

    @property
    def _running(self) -> Stage:
        if self._stage is None:
            raise WrongStateError("BinarizeWeights has not been set up. Pass it to the Trainer before the run starts.")
        return self._stage

    # Attaching and detaching

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        refuse_mixed_imports(self, trainer)
        notices.refuse_strategy(trainer.strategy)
        self._finish()
        record = self._record
        if record is not None and not self._has_record_of(pl_module):
            is_alike = stage != "fit" and record.candidates == list(weighted_layers(pl_module))
            record = record.without_weights() if is_alike else None
        self._stage = Stage(trainer, pl_module, self._plan, record, self.keep_real)
        # The Tuner trains without callbacks, before the stage starts.
        callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
        if stage == "fit" and any(isinstance(other, BatchSizeFinder | LearningRateFinder) for other in callbacks):
            built_late = is_overridden("configure_model", pl_module) or is_overridden("setup", pl_module)
            with suppress(ValueError) if built_late else nullcontext():
                self._stage.attach_for_tuner()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._running.attach()
        self._announce()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self.on_fit_start(trainer, pl_module)
        self._running.watch.before_validation()

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_fit_start(trainer, pl_module)

    on_predict_start = on_test_start

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._running.must_bake = True
        self._finish()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._finish()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._finish(interrupted=True)

    def _finish(self, interrupted: bool = False) -> None:
        stage, self._stage = self._stage, None
        if stage is not None and (record := stage.finish(interrupted)) is not None and record.real:
            self._record = record

    def _announce(self) -> None:
        if (message := notices.describe(self._running.weights)) != self._announced:
            self._announced = message
            rank_zero_info(message)

    # Training

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._running.must_bake = True

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._running.before_batch(batch_idx)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        self._running.watch.before_backward(loss)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._running.training.synchronize()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._running.after_batch(batch_idx)
        self._running.average.call("on_train_batch_end", outputs, batch, batch_idx)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._running.average.call("on_train_epoch_end")
        self._running.watch.after_epoch()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._running.average.call("on_train_end")
        self._running.weights.warn_if_never_started()

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._running.average.call("on_validation_epoch_start")

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._running.before_evaluation_batch(batch_idx)

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._running.average.call("on_validation_epoch_end")
        self._running.watch.after_validation(trainer.sanity_checking)

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """Only a version. Any state makes Lightning warn whoever loads the checkpoint without this callback."""
        return STATE.stamp({})

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Cover saves that come after the run: `trainer.save_checkpoint`, and those on an exception."""
        if self._stage is None and self._record is not None and self._has_record_of(pl_module):
            add_to_next_checkpoint(pl_module, self._plan, self._record, self.keep_real)
