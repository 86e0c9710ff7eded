"""The callback: its options, and its hooks, which hand over to the job."""

import os
from datetime import timedelta
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lightning_utils._common.arguments import whole_number
from lightning_utils._common.errors import UsageError, warn
from lightning_utils._common.monitors import direction_of
from lightning_utils._common.plain import plain
from lightning_utils._common.requirements import refuse_mixed_imports
from lightning_utils._lightning.checkpoints import FindsLastItself
from lightning_utils.callbacks.checkpoint.files import Files
from lightning_utils.callbacks.checkpoint.io import on_rank_zero
from lightning_utils.callbacks.checkpoint.job import Job
from lightning_utils.callbacks.checkpoint.newest import plain_values
from lightning_utils.callbacks.checkpoint.series import Series
from lightning_utils.callbacks.checkpoint.triggers import Triggers
from lightning_utils.checkpoints.formats import Format
from lightning_utils.checkpoints.path import CheckpointPath
from lightning_utils.runs.tables import keep_earlier_rows

# Version 1 wrote its files at once, from inside the hooks, so none were still due.
STATE = Format("The checkpoint's TemplateCheckpoint state", [lambda old: {**old, "triggers": None, "due": {}}])


class TemplateCheckpoint(FindsLastItself):
    """A ModelCheckpoint that names its files by a template, saves them safely and resumes from the newest.

    `ckpt_path="last"` starts afresh in an empty folder and otherwise goes on from the newest state. Files are
    written between batches or epochs, so that a job which is killed and run again ends as if it had not been.

    Args:
        template: A path or an fsspec URL with one `%` in its file name, such as "runs/model.%.pt".
        unit: Whether `%` counts completed optimizer steps or completed epochs.
        keep_last: Keep only this run's newest files. By default, all are kept.
        overwrite: Allow a run that starts below the highest number in the folder. The files beyond its
            starting point are deleted after its first good save.
        monitor: A logged name by which to rank the files.
        mode: Whether the lowest or the highest value of `monitor` is best: "min" or "max". It may be left out for a
            name that ends as a loss's or an accuracy's does.
        save_top_k: Keep only this many of the best files; -1 keeps all.
        save_last: Also keep the newest state in a file with "last" in place of the number.
        save_weights_only: Leave out the optimizers' state. Such files cannot be resumed.
        save_on_exception: When SIGTERM or an exception stops training, save the state after a recent step.
        every_n_train_steps: Save after every so many optimizer steps.
        train_time_interval: Save after every so much training time.
        every_n_epochs: Save after every so many epochs. With no trigger given, after each.
        save_on_train_epoch_end: Save when the epoch ends, as opposed to when validation ends.
        verbose: Report each ranking by `monitor`.

    >>> from lightning.pytorch import Trainer
    >>> every_100_steps = TemplateCheckpoint("runs/model.%.pt", every_n_train_steps=100, keep_last=2)
    >>> best = TemplateCheckpoint("runs/best.%.pt", unit="epoch", monitor="val_top1", save_top_k=1)
    >>> trainer = Trainer(callbacks=[every_100_steps, best])
    """

    def __init__(
        self,
        template: str | os.PathLike,
        *,
        unit: Literal["step", "epoch"] = "step",
        keep_last: int | None = None,
        overwrite: bool = False,
        monitor: str | None = None,
        mode: str | None = None,
        save_top_k: int = -1,
        save_last: bool | Literal["link"] | None = None,
        save_weights_only: bool = False,
        save_on_exception: bool = False,
        every_n_train_steps: int | None = None,
        train_time_interval: timedelta | None = None,
        every_n_epochs: int | None = None,
        save_on_train_epoch_end: bool | None = None,
        verbose: bool = False,
    ) -> None:
        if unit not in ("step", "epoch"):
            raise UsageError(f'`unit` must be "step" or "epoch", got {unit!r}.')
        if unit == "epoch" and (every_n_train_steps or train_time_interval is not None):
            raise UsageError(
                'With `unit="epoch"`, a step or time trigger would give several files one name. '
                'Use `every_n_epochs`, or `unit="step"`.'
            )
        if keep_last is not None and (monitor is not None or save_top_k != -1):
            raise UsageError(
                "`keep_last` would delete files that `monitor` and `save_top_k` keep. Use `save_last=True` "
                "beside those, or a second TemplateCheckpoint with another template."
            )
        if monitor is not None and save_last == "link":
            raise UsageError('With `monitor`, `save_last="link"` would not be the newest state. Use `save_last=True`.')
        if monitor is None and save_top_k == 1:
            keep_last, save_top_k = 1, -1
        self.files, monitor = Files(template), plain(monitor)
        if save_last == "link" and not self.files.is_local:
            raise UsageError('`save_last="link"` needs a local folder. Use `save_last=True`.')
        self._has_fitted = self._wants_last = False
        super().__init__(
            dirpath=self.files.folder,
            monitor=monitor,
            mode=_mode(monitor, plain(mode)),
            save_top_k=save_top_k,
            save_last=save_last,
            save_weights_only=save_weights_only,
            save_on_exception=save_on_exception,
            every_n_train_steps=every_n_train_steps,
            train_time_interval=train_time_interval,
            every_n_epochs=every_n_epochs,
            save_on_train_epoch_end=save_on_train_epoch_end,
            verbose=verbose,
            enable_version_counter=False,
        )
        self.unit, self.overwrite = unit, overwrite
        self.keep_last = None if keep_last is None else whole_number("keep_last", keep_last)
        counts_epochs = unit == "epoch"
        triggers = Triggers(
            plain(every_n_train_steps),
            train_time_interval,
            self.every_n_epochs or 0,
            save_on_train_epoch_end,
            counts_epochs,
        )
        self._series = Series(self, self.files, triggers, self.keep_last, overwrite)
        self._job: Job | None = None  # from `setup` to `teardown`; all TemplateCheckpoints share the first one's

    @property
    def state_key(self) -> str:
        return f"{super().state_key}{self.files.name!r}"

    @property
    def best_model_path(self) -> str:
        """The best file. Before any `fit`, the best one that the newest file knows of."""
        if self._best_model_path or self._has_fitted or not (latest := self.files.latest()):
            return self._best_model_path
        if self.monitor is None:
            return latest
        states = plain_values(latest).get("callbacks", {})
        key = self.files.key_among(states) or ""
        is_ranked_alike = f"'monitor': {self.monitor!r}, 'mode': {self.mode!r}" in key
        return self.files.in_folder(states[key]["best_model_path"]) if is_ranked_alike else ""

    @best_model_path.setter
    def best_model_path(self, path: str) -> None:
        self._best_model_path = path

    def format_checkpoint_name(
        self, metrics: dict[str, Tensor], filename: str | None = None, ver: int | None = None, prefix: str | None = None
    ) -> str:
        number = self._series.number(int(metrics.get("step", 0)), int(metrics.get("epoch", 0)))
        return self.files.last if filename == self.CHECKPOINT_NAME_LAST else self.files.path(number)

    def _on_asked_for_last(self, trainer: Trainer) -> None:
        self._wants_last = True
        keep_earlier_rows(trainer)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        refuse_mixed_imports(self, trainer)
        self._has_fitted |= stage == "fit"
        ours = [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, TemplateCheckpoint)]
        if sum(other.files.template == self.files.template for other in ours) > 1:
            raise UsageError(f"Two callbacks write to {self.files.template}. Give each its own template.")
        series = [callback._series for callback in ours]
        self._job = Job(trainer, series, self._wants_last) if self is ours[0] else ours[0]._job
        if stage == "fit" and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            on_rank_zero(trainer, lambda: CheckpointPath(self.files.template))

    @property
    def _led(self) -> Job | None:
        """The job of a fit, if this is its first TemplateCheckpoint, so that what concerns all is done once."""
        job = self._job
        if job is None or job.series[0] is not self._series or job.trainer.fast_dev_run:  # type: ignore[attr-defined]
            return None
        return job if job.trainer.state.fn == "fit" else None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if job := self._led:
            job.watch()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if job := self._led:
            job.start()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if job := self._led:
            job.before_batch()

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Any) -> None:
        if job := self._led:
            job.add_earlier_sums()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if job := self._led:
            job.after_batch()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if job := self._led:
            job.requeue_if_validating()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (job := self._led) and not trainer.sanity_checking:
            job.after_validation()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if job := self._led:
            job.check_boundary_has_come()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._series.saved:
            best = self.monitor and self.best_model_path
            ranking = f" The best by {self.monitor} is {os.path.basename(best)}." if best else ""
            rank_zero_info(f"Checkpoints are in {self.files.folder}, as {self.files.name}.{ranking}")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        job, self._job, self._wants_last = self._job, None, False
        if job is not None and job.series[0] is self._series:
            job.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if job := self._led:
            job.add_to(checkpoint)

    def state_dict(self) -> dict[str, Any]:
        return STATE.stamp({**super().state_dict(), **self._series.state(self._job.trainer if self._job else None)})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state, job, series = STATE.read(state_dict), self._job, self._series
        if job is None:
            books = series.books_in(state, "", None)
        elif job.trainer.state.fn == "fit":
            source, reader = str(job.trainer.ckpt_path), job.reader if job.wants_last else None
            books = on_rank_zero(job.trainer, lambda: series.books_in(state, source, reader))
        else:  # evaluating an early file must not make us forget the later ones
            return
        if books is not None:
            series.load(state, *books)


def _mode(monitor: str | None, mode: str | None) -> str:
    usual = "min" if monitor is None else direction_of(monitor)
    if mode is None and usual is None:
        raise UsageError(f'Say whether the highest {monitor} is best, by `mode="max"`, or the lowest, by `mode="min"`.')
    if monitor is not None and mode in ("min", "max") and usual not in (None, mode):
        warn(f"With `mode={mode!r}`, the best file is that of the {mode}imal {monitor}. If not meant, drop it.")
    return mode or str(usual)
