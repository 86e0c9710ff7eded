"""The callback, which wires the phases of `QuantizedTraining` to Lightning's hooks."""

import uuid
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn

from lightning_utils._common.errors import WrongStateError
from lightning_utils._common.requirements import refuse_mixed_imports
from lightning_utils._lightning.spawn import call_in_main_process
from lightning_utils.binary import QuantizedTraining
from lightning_utils.binary.selection import Selection
from lightning_utils.binary.training.plan import Activations, Plan, Weights
from lightning_utils.binary.training.record import KEY, STATE, Record, tensors_of
from lightning_utils.binary.training.report import report_inputs, report_weights
from lightning_utils.callbacks.quantize import notices
from lightning_utils.callbacks.quantize.files import add_to_next_checkpoint
from lightning_utils.callbacks.quantize.stage import Stage
from lightning_utils.scheme.inputs import keyed
from lightning_utils.scheme.layout import weighted_layers


class Quantize(Callback):
    """Train any LightningModule with weights and inputs of 1 to 8 bits.

    The layers compute with quantized values, and the optimizer updates the latent weights behind them. After `fit`,
    and in every state dict, the weights are baked: they are the quantized ones. The latent ones are kept beside them,
    for resuming and for `restore`. Quantized inputs stay on their layers. A Trainer takes one such callback.

    Args:
        weights: A number of bits, a `Quantizer` or a function. Or a mapping to those from names or globs of layers,
            in which the first match wins, and None or no match leaves a layer as it is.
        activations: The same for each selected layer's input. The first quantized training batch calibrates it.
        layers: Module names or globs. By default, every convolution, Linear layer and attention that is trained, but
            for each network's first and last. A layer that a mapping names exactly is selected too.
        exclude: Module names or globs to leave real.
        binary_first: Let the default selection include the first layers.
        binary_last: Let the default selection include the last layers.
        start: Train in float for this share of the run.
        keep_real: Leave the latent weights in the model and in a checkpoint's `state_dict`. They then need this
            callback, or its `bake`, to score as validated.

    >>> four_bits = Trainer(max_epochs=10, callbacks=[Quantize(weights=4, activations=4)])
    >>> mixed = Trainer(max_epochs=10, callbacks=[Quantize(weights={"net.conv1": 8, "*": 2}, start=0.5)])
    """

    def __init__(
        self,
        *,
        weights: Weights = None,
        activations: Activations = None,
        layers: str | list[str] | tuple[str, ...] | None = None,
        exclude: str | list[str] | tuple[str, ...] = (),
        binary_first: bool = False,
        binary_last: bool = False,
        start: float = 0.0,
        keep_real: bool = False,
    ) -> None:
        selection = Selection.of(layers, exclude, binary_first, binary_last)
        self._follow(Plan.of(selection, weights, activations, start), keep_real)

    def _follow(self, plan: Plan, keep_real: bool) -> None:
        self._plan, self.keep_real = plan, bool(keep_real)
        self._record: Record | None = None  # what the last run or checkpoint has left
        self._stage: Stage | None = None  # from `setup` to `teardown`
        self._announced: set[str] = set()
        self._name = uuid.uuid4().hex  # by which a spawned process finds the one that it is a copy of

    def restore(self, model: nn.Module) -> None:
        """Put the latent weights back into the model that `fit` left baked. Its inputs stay quantized."""
        model = getattr(model, "_orig_mod", model)  # the Trainer too looks through `torch.compile`
        if self._stage is not None or (self.keep_real and not self._has_record_of(model)):
            return
        self._record_of(model, "restore").put_latent(model)

    def bake(self, model: nn.Module) -> None:
        """Put the validated weights into the model that `restore` or `keep_real` left with latent ones."""
        if self._stage is not None:
            raise WrongStateError("During a run, use `with binarized(model):` in the place of `bake`.")
        model = getattr(model, "_orig_mod", model)
        with QuantizedTraining._of(model, self._plan, self._record_of(model, "bake")):
            pass

    def _settings(self) -> dict[str, Any]:
        plan = self._plan
        rules = {"rule": plan.weights["*"]} if plan.callback == "BinarizeWeights" else {}
        rules = rules or {"rules": {"weights": plan.weights, "activations": plan.activations}}  # type: ignore[dict-item]
        return {plan.callback: True} | {f"{plan.callback}.{name}": x for name, x in (plan.options() | rules).items()}

    def _has_record_of(self, model: nn.Module) -> bool:
        return self._record is not None and self._record.belongs_to(tensors_of(model))

    def _record_of(self, model: nn.Module, action: str) -> Record:
        if self._record is not None and self._has_record_of(model):
            return self._record
        cause = (
            "the latent weights that it kept do not binarize to this model's present weights"
            if self._record is not None and self._record.real
            else "it has not trained in this process (`ddp_spawn` and `ddp_notebook` train in others)"
        )
        raise WrongStateError(
            f"{self._plan.callback} cannot {action}: {cause}. A checkpoint has the latent weights: "
            f"`model.load_state_dict(torch.load(path)[{KEY!r}]['real'], strict=False)`."
        )

    @property
    def _running(self) -> Stage:
        if self._stage is None:
            raise WrongStateError(f"{self._plan.callback} is not set up. Pass it to the Trainer before the run starts.")
        return self._stage

    # Attaching and detaching

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        refuse_mixed_imports(self, trainer)
        notices.check_trainer(trainer, self._plan)
        self._finish()
        record = self._record
        if record is not None and not self._has_record_of(pl_module):
            is_alike = stage != "fit" and record.candidates == list(weighted_layers(pl_module))
            record = record.without_weights() if is_alike else None
        self._stage = Stage(trainer, pl_module, self._plan, record, self.keep_real)
        if self._stage.is_tuned:
            built_late = is_overridden("configure_model", pl_module) or is_overridden("setup", pl_module)
            with suppress(ValueError) if built_late else nullcontext():
                self._stage.attach_for_tuner()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._running.attach()
        layers, training = self._running.layers, self._running.training
        trained = layers.trained(training.optimizers)
        kept = [weight for weight in layers.weights if weight.is_baked and weight not in trained]
        self._announce(report_weights(layers, training.plan, kept if training.record is None else []))
        if any(input.is_calibrated for input in layers.inputs) or not (layers.inputs and training.optimizers):
            self._announce(report_inputs(layers))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self.on_fit_start(trainer, pl_module)
        self._running.before_validation()

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_fit_start(trainer, pl_module)

    on_predict_start = on_test_start

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._running.must_bake = True  # which waits for `teardown`, since other hooks may still move the weights

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._finish()
        if stage == "fit" and self._record is not None and self._record.inputs:
            inputs_alone = replace(self._record, real={}, baked={}, quantizers={}, averaging=None)
            call_in_main_process(trainer, self, "_put_inputs", inputs_alone.stored())

    def _put_inputs(self, pl_module: LightningModule, stored: dict[str, Any]) -> None:
        """After `ddp_spawn`, Lightning brings back only the keys that the module has."""
        training = QuantizedTraining._of(pl_module, self._plan, record := Record.read({KEY: stored}))
        state = {key: x for name, each in record.inputs.items() for key, x in keyed(name, each["fixed"]).items()}
        training._put_inputs(tensors_of(pl_module) | state)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._finish(interrupted=True)

    def _finish(self, interrupted: bool = False) -> None:
        stage, self._stage = self._stage, None
        if stage is not None and (record := stage.finish(interrupted)) is not None and (record.real or record.inputs):
            self._record = record

    def _announce(self, message: str) -> None:
        if message and message not in self._announced:
            self._announced.add(message)
            rank_zero_info(message)

    # Training

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._running.must_bake = True

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._running.before_batch(batch_idx)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._running.training.synchronize()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._running.after_batch(batch_idx):
            self._announce(report_inputs(self._running.layers))
        self._running.average.call("on_train_batch_end", outputs, batch, batch_idx)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._running.average.call("on_train_epoch_end")
        self._running.after_epoch()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._running.training._end_batch()
        self._running.average.call("on_train_end")
        self._running.training._warn_if_never_started()

    # Evaluation

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._running.average.call("on_validation_epoch_start")

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._running.before_evaluation_batch(batch_idx)

    def on_validation_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        self._running.training._end_batch()

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._running.average.call("on_validation_epoch_end")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._running.after_validation()

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """Only a version. Any state makes Lightning warn whoever loads the checkpoint without this callback."""
        return STATE.stamp({})

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Cover saves that come after the run: `trainer.save_checkpoint`, and those on an exception."""
        if self._stage is None and self._record is not None and self._has_record_of(pl_module):
            add_to_next_checkpoint(pl_module, self._plan, self._record, self.keep_real)
