"""Low-bit weights for one call of `fit`, `validate`, `test` or `predict`."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.optim import Optimizer

from lightning_utils._common.progress import run_progress
from lightning_utils.binary import QuantizedTraining
from lightning_utils.binary.training.plan import Plan
from lightning_utils.binary.training.record import KEY, Record
from lightning_utils.binary.training.running import running
from lightning_utils.binary.training.weights import Weights
from lightning_utils.callbacks.module_hook import ModuleHook
from lightning_utils.callbacks.quantize import notices
from lightning_utils.callbacks.quantize.averaging import QuantizerAverage, with_averaged_quantizers
from lightning_utils.callbacks.quantize.monitors import forget_scores
from lightning_utils.callbacks.quantize.watch import Watch
from lightning_utils.scheme.layout import weighted_layers

UNAVERAGED = "current_model_state"  # where WeightAveraging keeps the weights that are being trained


def training_of(
    model: nn.Module, optimizers: Sequence[Optimizer], plan: Plan, record: Record | None
) -> QuantizedTraining:
    """A training that goes on from `record`. With neither a record nor optimizers, it evaluates a finished run."""
    training = QuantizedTraining(model, optimizers, quantizer=plan.quantizer, start=plan.start, **vars(plan.selection))
    training.record = record
    training.progress = record.progress if record is not None else 0.0 if optimizers else 1.0
    return training


def add_to_checkpoint(
    training: QuantizedTraining, checkpoint: dict[str, Any], keep_real: bool, averaging: dict[str, Any] | None
) -> None:
    """Bake the checkpoint's `state_dict`, and put the real weights beside it."""
    ours = training.state_dict(checkpoint["state_dict"])
    ours[KEY]["averaging"] = averaging
    checkpoint.update({KEY: ours[KEY]} if keep_real else ours)


def add_to_next_checkpoint(module: LightningModule, plan: Plan, record: Record, keep_real: bool) -> None:
    """After a run, apply `add_to_checkpoint` to the checkpoint being collected, once all other hooks have run."""

    def add_once(checkpoint: dict[str, Any]) -> None:
        hook.close()
        saved = record
        if UNAVERAGED in checkpoint:
            checkpoint[UNAVERAGED] = {**checkpoint[UNAVERAGED], **record.real}
            saved = with_averaged_quantizers(record)
        add_to_checkpoint(training_of(module, [], plan, saved), checkpoint, keep_real, record.averaging)

    hook = ExitStack()
    hook.enter_context(ModuleHook(module, "on_save_checkpoint", after=add_once).installed())


class Stage:
    """The training of one stage, and what ties it to the Trainer's checkpoints, weight averaging and monitors.

    Args:
        trainer: The Trainer.
        module: Its module.
        plan: What the callback was asked to do.
        record: What an earlier stage left for this module.
        keep_real: Whether the module and its checkpoints keep the real weights.
    """

    def __init__(
        self, trainer: Trainer, module: LightningModule, plan: Plan, record: Record | None, keep_real: bool
    ) -> None:
        self.trainer, self.module, self.keep_real = trainer, module, keep_real
        self.fitting = trainer.state.fn == "fit"
        self.training = training_of(module, [], plan, record)
        self.average, self.watch = QuantizerAverage(trainer), Watch(module)
        self.must_bake = False  # a run that fails before it has changed the weights leaves them alone
        if self.fitting and record is not None:
            record.put_real(module.state_dict())
            self.must_bake = True
        self._hooks = ExitStack()
        self._run = self._hooks.enter_context(running(module, plan, record))
        self._hooks.enter_context(ModuleHook(module, "on_save_checkpoint", after=self._save).installed())
        self._hooks.enter_context(ModuleHook(module, "on_load_checkpoint", before=self._load).installed())

    @property
    def weights(self) -> Weights:
        assert self.training.weights is not None, "the stage has started"
        return self.training.weights

    def attach(self) -> None:
        """Attach to the layers, once they and the optimizers exist."""
        self._attach_with(self.trainer.optimizers if self.fitting else [])
        if self.fitting:
            notices.check_training(self.weights, self.trainer)
            self.average.start(self.weights)
        else:
            notices.check_evaluation(self.weights)

    def attach_for_tuner(self) -> None:
        """Attach before there are optimizers, for the first steps of a run."""
        self._attach_with([])
        if self.training.record is None:
            self.training.progress = 0.0
            self.weights.set_started(not self.training.plan.start)

    def _attach_with(self, optimizers: Sequence[Optimizer]) -> None:
        self._detach()
        self.training = training_of(self.module, optimizers, self.training.plan, self.training.record)
        self.training.attach()

    def _detach(self) -> None:
        self.watch.stop()
        self.training.detach()

    def finish(self, interrupted: bool) -> Record | None:
        """Bake if this stage has trained, take everything off the module, and return the newest record."""
        with self._hooks, ExitStack() as cleanup:
            cleanup.callback(self._detach)
            if self.must_bake and self.training.weights is None:
                self._attach_with([])
            # Baking shards needs all ranks, and an exception may have reached only one.
            if self.must_bake and not (interrupted and self.weights.sharded):
                self.training.bake()
                if self.keep_real:
                    self.training.restore()
                assert self.training.record is not None
                return replace(self.training.record, averaging=self.average.state())
        return self.training.record

    def before_batch(self, batch_idx: int) -> None:
        had_started = self.weights.started
        if not self.watch.is_watching:  # only now, since the module's own first hooks may add networks to it
            self.watch.start(self.weights)
        if batch_idx == 1:  # a moving average that began baked has moved by now
            self.weights.review()
        self.training.progress = run_progress(self.trainer, batch_idx // self.trainer.accumulate_grad_batches)
        self.training.project()
        if self.weights.started and not had_started:
            forget_scores(self.trainer)
            self.average.restart()

    def after_batch(self, batch_idx: int) -> None:
        window, place = divmod(batch_idx + 1, self.trainer.accumulate_grad_batches)
        ends_a_short_window = place > 0 and batch_idx + 1 == self.trainer.num_training_batches
        self.training.progress = run_progress(self.trainer, window + ends_a_short_window)

    def before_evaluation_batch(self, batch_idx: int) -> None:
        """Hooks may have swapped other weights in since `attach`, as weight averaging does."""
        if batch_idx == 0:
            self.weights.review(None if self.fitting else self.weights.all)

    def _save(self, checkpoint: dict[str, Any]) -> None:
        averaging = self.average.state()
        with self.average.as_validated():
            add_to_checkpoint(self.training, checkpoint, self.keep_real, averaging)

    def _load(self, checkpoint: dict[str, Any]) -> None:
        # The Tuner and FSDP2 load after `attach`. FSDP2 takes state dicts to do so, and leaves none in the checkpoint.
        was_attached, optimizers = self.training.weights is not None, self.training.optimizers
        for weight in self.weights.all if was_attached else ():
            weight.times_in_state_dict = 0
        self._detach()
        self.training.record = self._run.record = self._record_in(checkpoint)
        if (record := self.training.record) is not None and (self.fitting or self.keep_real):
            if record.belongs_to(checkpoint.get("state_dict", {})):
                checkpoint["state_dict"].update(record.real)
            self.average.saved = record.averaging
        # WeightAveraging would load its real, unaveraged weights over the validated ones.
        if KEY in checkpoint and not self.fitting and UNAVERAGED in checkpoint:
            checkpoint[UNAVERAGED] = checkpoint["state_dict"]
        if was_attached:
            if optimizers:
                self.attach()
            else:
                self._attach_with([])

    def _record_in(self, checkpoint: dict[str, Any]) -> Record | None:
        if KEY not in checkpoint:
            earlier = self.training.record
            return None if self.fitting or earlier is None else earlier.without_weights()
        record = Record.read({"state_dict": self.module.state_dict(), **checkpoint})
        consequence = "Training goes on with the present ones."
        if not self.fitting:
            consequence = "Its selection of layers is used, and any real weights in it get the present quantizer."
        self.training.plan.warn_of_changes(record, consequence)
        return replace(record, candidates=list(weighted_layers(self.module)))
