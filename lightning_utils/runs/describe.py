"""The callback that describes a run. Our classifier, DataModules, TemplateCheckpoint and command each bring one."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities import CombinedLoader

from lightning_utils._common.batches import served_by
from lightning_utils._common.errors import UsageError
from lightning_utils._lightning.modules import logs_hyperparameters
from lightning_utils._lightning.names import check_lightning, wrapped
from lightning_utils.binary.training.record import KEY as BINARY
from lightning_utils.binary.weights_file import WeightsFile
from lightning_utils.checkpoints.description import KEY, Description, Preparation, recall, remember
from lightning_utils.checkpoints.state import by_plain_key, put_inputs, put_notes
from lightning_utils.checkpoints.trained_on import Marks, marks_of
from lightning_utils.runs.averages import give_averages_the_inputs
from lightning_utils.runs.differences import check_same_experiment
from lightning_utils.runs.settings import Settings, settings_of_optimizers, settings_of_run, stored_settings


class DescribeRun(Callback):
    """Writes the description into checkpoints, gives loggers the settings, and refuses a file of another experiment."""

    def __init__(self) -> None:
        self.is_restart = False  # whether the user has asked for "last"
        self.takes_its_own_seed = False  # as opposed to going on with a named checkpoint's random numbers
        self.further: Settings = {}  # what only the command line knows
        self.on_open: list[Callable[[dict[str, Any]], None]] = []  # each gets a checkpoint before it is loaded
        self.settings: Settings | None = None
        self.stored: Settings = {}  # those of the checkpoint
        self.known = Description()  # of the weights that the stage begins with
        self._present = Description()  # of those that the model has
        self._marks: Marks = {}  # of the weights as the stage began
        self._source: object = None
        self._wrappers: ExitStack | None = None

    @property
    def is_resumed(self) -> bool:
        """Whether the weights are from `ckpt_path`."""
        return self._source is not None

    @classmethod
    def find(cls, trainer: Trainer) -> "DescribeRun | None":
        return next((each for each in trainer.callbacks if isinstance(each, cls)), None)  # type: ignore[attr-defined]

    @classmethod
    def of(cls, trainer: Trainer) -> "DescribeRun":
        """The one of a Trainer whose stage is being set up. It joins the callbacks if it is not among them."""
        if (found := cls.find(trainer)) is None:
            trainer.callbacks.append(found := cls())  # type: ignore[attr-defined]
        found.setup(trainer, trainer.lightning_module, str(trainer.state.fn and trainer.state.fn.value))
        return found

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._wrappers is not None:
            return
        check_lightning(trainer, "progress")
        own, kept = Description.of(pl_module), recall(pl_module)
        inner = recall(pl_module.net) if own.is_classifier else Description()  # type: ignore[arg-type]
        self._present = Description(data=own.data or kept.data, trained_on=kept.trained_on or inner.trained_on)
        self.stored, self._source, self.known = {}, None, replace(self._present, data=inner.data or self._present.data)
        self._marks = marks_of(pl_module)
        if stage == "fit":
            self.settings = settings_of_run(trainer, trainer.strategy.broadcast(chosen_seed())) | self.further
        self._wrappers = ExitStack()
        # A callback's own hook comes after the weights are loaded, and not at all for a file of weights alone.
        self._wrappers.enter_context(wrapped(trainer.strategy, "load_checkpoint", self._opener(trainer)))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._wrappers is not None:
            self._wrappers.close()
            if trainer.state.fn == "fit" or self.is_resumed:
                with suppress(RuntimeError):  # the device may have failed, and its own error must stand
                    self._remember(pl_module)
        self._wrappers, self.on_open, self.is_restart = None, [], False

    def _remember(self, pl_module: LightningModule) -> None:
        """Only the weights that this stage has changed count, so that a reset of those is noticed."""
        is_classifier, marks = Description.of(pl_module).is_classifier, marks_of(pl_module)
        changed = {name: values for name, values in marks.items() if self._marks.get(name) != values}
        remember(pl_module, self._present, changed or marks)
        if is_classifier:  # whose network may be put into another
            inner = {name.removeprefix("net."): x for name, x in (changed or marks).items() if name.startswith("net.")}
            statistics = [buffer.tolist() for buffer in pl_module.normalize.buffers()]  # type: ignore[union-attr]
            remember(pl_module.net, self._present, inner, statistics or None)  # type: ignore[arg-type]

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")

    def _opener(self, trainer: Trainer) -> Callable[..., dict[str, Any]]:
        def open_and_check(
            load: Callable[..., dict[str, Any]], path: Any, *args: Any, **options: Any
        ) -> dict[str, Any]:
            checkpoint = load(path, *args, **options)
            if os.path.basename(path).startswith((".lr_find", ".scale_batch_size")):  # the Tuner's way back
                return checkpoint
            description = Description.find(checkpoint, state := checkpoint.get("state_dict", {}))
            description.check_network(trainer.lightning_module, path)
            self.stored, self._source = stored_settings(checkpoint, description), path
            self.known = self._present = description
            if trainer.state.fn == "fit":
                self._compare()
            else:
                self.settings = description.settings
            for edit in self.on_open:
                edit(checkpoint)
            _settle_absent_callbacks(trainer, WeightsFile(path, state, checkpoint, description))
            _look_through_compile(trainer, checkpoint, path)
            if "state_dict" in checkpoint and not _quantizes(trainer):  # which has a part in that
                put_inputs(trainer.lightning_module, checkpoint["state_dict"])
                give_averages_the_inputs(trainer, trainer.lightning_module)
            put_notes(trainer.lightning_module, description)
            return checkpoint

        return open_and_check

    def _compare(self) -> None:
        assert self.settings is not None
        check_same_experiment(self.stored, self.settings, self._source, is_restart=self.is_restart)
        self.settings |= {
            x: self.stored[x] for x in ("seed", "weights") if x in self.stored and self.settings.get(x) is None
        }

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self.settings is not None
        self.settings |= settings_of_optimizers(trainer)
        self._compare()
        data = trainer.datamodule  # type: ignore[attr-defined]
        is_ours = hasattr(type(data), "_description")
        self._present = data._description() if is_ours else Description(trained_on=self.known.trained_on)
        remember(pl_module, self._present)
        if Description.of(pl_module).is_classifier:
            pl_module._preparation = self._present.data  # type: ignore[assignment]
        hidden = tuple(
            f"{key}." for key, part in (("model", pl_module), ("data", data)) if not logs_hyperparameters(part)
        )
        if trainer.enable_autolog_hparams:
            shown = {key: value for key, value in self.settings.items() if not key.startswith(hidden)}
            for logger in trainer.loggers:
                logger.log_hyperparams(dict(shown))

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        data, trained_on = self._present.data, self._present.trained_on
        checkpoint[KEY] = replace(
            Description.to_store(pl_module), data=data, trained_on=trained_on, settings=self.settings
        ).stored()

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" or self._present.data is None:
            return
        loaders: dict[Any, Any] = {"validate": trainer.val_dataloaders, "test": trainer.test_dataloaders}
        for loader in CombinedLoader(loaders.get(trainer.state.fn, trainer.predict_dataloaders)).flattened:
            if (served := served_by(loader)) is not None:
                check_normalization(self._present.data, served.statistics)

    on_validation_start = on_predict_start = on_test_start


def _quantizes(trainer: Trainer) -> bool:
    return any(hasattr(callback, "keep_real") for callback in trainer.callbacks)  # type: ignore[attr-defined]


def _settle_absent_callbacks(trainer: Trainer, file: WeightsFile) -> None:
    """Lightning warns of each callback whose state has no owner. Ours are not needed, unless the weights are real."""
    callbacks, states = trainer.callbacks, file.rest.get("callbacks", {})  # type: ignore[attr-defined]
    if trainer.state.fn != "fit" and not _quantizes(trainer):
        file.to_score()
    for key in states.keys() - {callback.state_key for callback in callbacks}:
        if str(key).startswith(("BinarizeWeights", "Quantize", "TemplateCheckpoint")):
            del states[key]


def _look_through_compile(trainer: Trainer, checkpoint: dict[str, Any], path: object) -> None:
    """`torch.compile(net)` renames the weights, and with them all state that goes by their names."""
    state, keys = checkpoint.get("state_dict", {}), dict(trainer.lightning_module.named_parameters())
    was_compiled, is_compiled = (any("_orig_mod." in key for key in each) for each in (state, keys))
    if was_compiled == is_compiled or not (state and keys) or isinstance(trainer.strategy, ModelParallelStrategy):
        return
    if trainer.state.fn == "fit":
        raise UsageError(
            f"The network of {path} was {'' if was_compiled else 'not '}wrapped by `torch.compile`, which renames its "
            "weights. Do the same to go on. `net.compile()` renames nothing, so it can be turned on at any start."
        )
    put_inputs(trainer.lightning_module, state)
    ours = by_plain_key(trainer.lightning_module.state_dict())
    checkpoint["state_dict"] = {ours.get(plain, key): state[key] for plain, key in by_plain_key(state).items()}
    checkpoint.pop(BINARY, None)


def check_normalization(trained: Preparation, statistics: Any) -> None:
    """Refuse images that come normalized with `statistics`, or with none, to a model that was trained otherwise."""
    if statistics is not None and not trained.is_normalized:
        raise UsageError(
            "These images come normalized, and the model was trained on images that did not. Drop the DataModule's "
            "`normalize=True`, or its Normalize transform."
        )
    if statistics is None and trained.is_normalized:
        now = "are not normalized"
    elif (
        statistics is None
        or trained.statistics is None
        or all(np.allclose(np.ravel(x), y, atol=1e-3) for x, y in zip(statistics, trained.statistics, strict=True))
    ):
        return
    else:
        now = f"are normalized with {np.round(np.broadcast_arrays(*statistics), 4).tolist()}"
    values = [np.round(each, 4).tolist() for each in trained.statistics or []]
    raise UsageError(
        f"These images {now}, and the model was trained on images that its loader had normalized. Use the run's data "
        f"with its `normalize=True`, or give other data `Normalize({str(values)[1:-1] or '...'})` as a transform."
    )


def chosen_seed() -> int | None:
    """The seed of torch's generator, or None if nobody chose it: one that torch draws itself is far larger."""
    return seed if (seed := torch.initial_seed()) < 2**32 else None
