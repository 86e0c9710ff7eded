"""Low-bit training for one call of `fit`, `validate`, `test` or `predict`."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder

from lightning_utils._common.errors import warn
from lightning_utils._common.progress import run_progress
from lightning_utils.binary import QuantizedTraining
from lightning_utils.binary.selection import Selection
from lightning_utils.binary.training.layers import Layers
from lightning_utils.binary.training.plan import Plan
from lightning_utils.binary.training.record import Record
from lightning_utils.callbacks.module_hook import ModuleHook
from lightning_utils.callbacks.quantize import files, notices
from lightning_utils.callbacks.quantize.averaging import QuantizerAverage
from lightning_utils.callbacks.quantize.monitors import forget_scores, without_early_stopping
from lightning_utils.runs.averages import give_averages_the_inputs


class Stage:
    """One training object, and what ties it to the Trainer's checkpoints, weight averaging and monitors.

    Args:
        trainer: The Trainer.
        module: Its module.
        plan: What the callback was asked to do.
        record: What an earlier stage left for this module.
        keep_real: Whether the module and its checkpoints keep the latent weights.
    """

    def __init__(
        self, trainer: Trainer, module: LightningModule, plan: Plan, record: Record | None, keep_real: bool
    ) -> None:
        self.trainer, self.module, self.keep_real = trainer, module, keep_real
        self.is_fit, self.average = trainer.state.fn == "fit", QuantizerAverage(trainer)
        self.training = QuantizedTraining._of(module, plan, record and replace(record, is_resumed=False))
        # A schedule-free optimizer's `eval` and `train` move the weights, so they must find the latent ones.
        is_moved = any(callable(getattr(optimizer, "eval", None)) for optimizer in trainer.optimizers)
        self.must_bake = record is not None and bool(record.real) and (self.is_fit or is_moved)
        if record is not None and self.must_bake:
            record.put_latent(module)
        self._calibrated, self._default, self._scores = 0, set[str](), dict[str, Any]()
        self._hooks, self._before_start = ExitStack(), ExitStack()
        self._hooks.enter_context(self.training._listed())
        self._hooks.enter_context(self._before_start)
        saving = ModuleHook(module, "on_save_checkpoint", before=self._save_average, after=self._save)
        self._hooks.enter_context(saving.installed())
        self._hooks.enter_context(ModuleHook(module, "on_load_checkpoint", before=self._load).installed())

    @property
    def layers(self) -> Layers:
        return self.training._attached("a hook")

    @property
    def is_tuned(self) -> bool:
        """Whether the Tuner trains before the stage starts, which it does without callbacks."""
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        return self.is_fit and any(isinstance(other, BatchSizeFinder | LearningRateFinder) for other in callbacks)

    def attach(self) -> None:
        """Attach to the layers, once they and the optimizers exist."""
        training, record = self.training, self.training.record
        training.optimizers = list(self.trainer.optimizers) if self.is_fit else []
        training.progress = record.progress if record is not None else 0.0 if self.is_fit else 1.0
        training.attach()
        if not self.is_fit:
            self._leave_a_quantized_model_alone()
            notices.check_evaluation(training, self.layers)
            return
        notices.check_training(self.layers, self.trainer)
        self.average.start(self.layers)
        self._calibrated, self._default = self._count_calibrated(), notices.trained_by_default(training)
        self._before_start.close()
        if not training.moment.started:
            self._before_start.enter_context(without_early_stopping(self.trainer))
        if self.is_tuned:
            self.layers.begin_batch()

    def attach_for_tuner(self) -> None:
        """Attach before there are optimizers, for the first steps of a run."""
        training, training.optimizers = self.training, []
        training.attach()
        if training.record is None:
            training.progress, training.moment.started = 0.0, not training.plan.start
        self.layers.begin_batch()

    def _leave_a_quantized_model_alone(self) -> None:
        """With no optimizers and no record, the default selection may hold more layers than were trained."""
        training, plan = self.training, self.training.plan
        baked = [name for weight in self.layers.weights if weight.is_baked for name in weight.layers]
        if training.record is None and plan.selection.layers is None and baked and self.layers.quantizing():
            warn(
                f"Part of the model is quantized already, so all of it is scored as it is, with real weights in "
                f"{', '.join(x.name for x in self.layers.quantizing())}. To quantize those too, name them in `layers`."
            )
            rules = {name: self.layers.by_name[name].weight.template for name in baked}  # type: ignore[union-attr]
            training.plan = replace(plan, selection=Selection.of(baked), weights=rules, activations={})
            training.attach()

    def finish(self, interrupted: bool) -> Record | None:
        """Bake if this stage has trained, take everything off the module, and return the newest record."""
        training = self.training
        with self._hooks, ExitStack() as cleanup:
            cleanup.callback(give_averages_the_inputs, self.trainer, self.module)
            cleanup.callback(training.detach)
            if not self.must_bake or (interrupted and training._undo()):
                return training.record
            if training.layers is None:
                training.optimizers = []
                training.attach()
            if interrupted and self.layers.sharded:  # baking shards needs all ranks, and only one may have failed
                return training.record
            training.bake()
            if self.keep_real and training.record is not None and training.record.real:
                training.restore()
            assert training.record is not None
            return replace(training.record, averaging=self.average.state() if self.is_fit else self.average.saved)

    # Training

    def before_batch(self, batch_idx: int) -> None:
        had_started = self.training.moment.started
        self.training.progress = run_progress(self.trainer, batch_idx // self.trainer.accumulate_grad_batches)
        self.training.project()
        if self.training.moment.started and not had_started:
            self._before_start.close()
            forget_scores(self.trainer)
            self.average.restart()

    def after_batch(self, batch_idx: int) -> bool:
        """Return whether the batch has calibrated an input."""
        self.training._end_batch()
        window, place = divmod(batch_idx + 1, self.trainer.accumulate_grad_batches)
        ends_a_short_window = place > 0 and batch_idx + 1 == self.trainer.num_training_batches
        self.training.progress = run_progress(self.trainer, window + ends_a_short_window)
        earlier, self._calibrated = self._calibrated, self._count_calibrated()
        if self._calibrated > earlier:
            self.average.restart()
        return self._calibrated > earlier

    def _count_calibrated(self) -> int:
        return sum(input.is_calibrated for input in self.layers.inputs)

    def after_epoch(self) -> None:
        if late := notices.trained_by_default(self.training) - self._default - self.layers.by_name.keys():
            self._default |= late
            warn(
                f"These layers began to train after {self.training.plan.callback} had made its choice, so they are "
                f"real: {', '.join(sorted(late))}. Name them in `layers` to have them quantized, or in `exclude`."
            )

    # Evaluation

    def before_validation(self) -> None:
        self.training._end_batch()
        self._scores = {name: score.clone() for name, score in self.trainer.callback_metrics.items()}
        for layer in self.layers.all:
            layer.is_used_elsewhere = False

    def before_evaluation_batch(self, batch_idx: int) -> None:
        """Hooks may have swapped other weights in, as weight averaging does. A step may read them in any method."""
        if batch_idx == 0:
            self.layers.review(self.training.record, None if self.is_fit else self.layers.weights)
        self.training.moment.in_forward = True

    def after_validation(self) -> None:
        if self.is_fit:
            notices.check_validation(self.layers, self._scores, self.trainer)

    # Checkpoints

    def _save_average(self, checkpoint: dict[str, Any]) -> None:
        """An average is latent, so it is baked before the module's own hook can rename it."""
        if files.UNAVERAGED in checkpoint:
            files.keep_unaveraged_latent(self.training, checkpoint)
            averaging = self.average.state()
            with self.average.as_validated():
                files.add_to_checkpoint(self.training, checkpoint, self.keep_real, averaging)

    def _save(self, checkpoint: dict[str, Any]) -> None:
        if files.KEY in checkpoint:
            return
        with ExitStack() as stack:
            for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
                if hasattr(type(callback), "_as_validated"):
                    stack.enter_context(callback._as_validated(self.trainer, self.module))
            files.add_to_checkpoint(self.training, checkpoint, self.keep_real, self.average.state())

    def _load(self, checkpoint: dict[str, Any]) -> None:
        """The Tuner and FSDP2 load after `attach`."""
        training, was_attached = self.training, self.training.layers is not None
        training.detach()
        training.record = record = files.record_in(checkpoint, training, self.is_fit)
        if record is not None:
            training._count, self.average.saved = record.steps, record.averaging
        files.prepare_to_load(training, checkpoint, self.is_fit, self.keep_real)
        give_averages_the_inputs(self.trainer, self.module)
        if was_attached and self.is_fit and not training.optimizers:
            self.attach_for_tuner()
        elif was_attached:
            self.attach()
