"""When to save, and what the callback remembers of that."""

import os
import time
from dataclasses import asdict
from datetime import timedelta
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lightning_utils._common.arguments import whole_number
from lightning_utils._common.errors import ExistingFileError, UsageError
from lightning_utils._common.files import local_path
from lightning_utils._common.requirements import refuse_mixed_imports
from lightning_utils._lightning import loop as _loop
from lightning_utils.callbacks.checkpoint.files import Files
from lightning_utils.callbacks.checkpoint.internals import Due
from lightning_utils.callbacks.checkpoint.io import AtomicCheckpointIO, exists, is_default, on_rank_zero, plain_values
from lightning_utils.callbacks.checkpoint.job import Job
from lightning_utils.callbacks.checkpoint.writer import Writer
from lightning_utils.checkpoints.formats import Format
from lightning_utils.checkpoints.path import CheckpointPath

# Version 1 wrote its files at once, from inside the hooks, so none were still due.
STATE = Format("The checkpoint's TemplateCheckpoint state", [lambda old: {**old, "triggers": None, "due": {}}])


class TemplateCheckpoint(Writer):
    """A ModelCheckpoint that names its files by a template, saves them safely and resumes from the newest.

    `ckpt_path="last"` starts afresh in an empty folder and otherwise goes on from the newest state. Files are
    written only where the state is whole, so that a job which is killed and run again ends as if it had not been.

    Args:
        template: A path or an fsspec URL with one `%` in its file name, such as "runs/model.%.pt".
        unit: Whether `%` counts completed optimizer steps or completed epochs.
        keep_last: Keep only this run's newest files. By default, all are kept.
        overwrite: Allow a run that starts below the highest number in the folder. The files beyond its
            starting point are deleted after its first good save.
        monitor: A logged name by which to rank the files.
        mode: Whether the lowest or the highest value of `monitor` is best.
        save_top_k: Keep only this many of the best files; -1 keeps all.
        save_last: Also keep the newest state in a file with "last" in place of the number.
        save_weights_only: Leave out the optimizers' state. Such files cannot be resumed.
        save_on_exception: When SIGTERM or an exception stops training, save a recent whole state.
        every_n_train_steps: Save after every so many optimizer steps.
        train_time_interval: Save after every so much training time.
        every_n_epochs: Save after every so many epochs. With no trigger given, after each.
        save_on_train_epoch_end: Save when the epoch ends, as opposed to when validation ends.
        verbose: Report each ranking by `monitor`.

    >>> from lightning.pytorch import Trainer
    >>> every_100_steps = TemplateCheckpoint("runs/model.%.pt", every_n_train_steps=100, keep_last=2)
    >>> best = TemplateCheckpoint("runs/best.%.pt", unit="epoch", monitor="val_top1", mode="max", save_top_k=1)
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
        mode: str = "min",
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
        self.files = Files(template)
        self._has_fitted = False
        super().__init__(
            dirpath=self.files.folder,
            monitor=monitor,
            mode=mode,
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
        self._saved, self._superseded, self._due = [], [], Due()
        self._every_n_steps, self._interval, self._next_timed_save = every_n_train_steps, train_time_interval, 0.0
        self._number = self._step = 0
        self._old_score: Tensor | None = None  # the monitored score as the batch began, which is of earlier weights
        self._training = self._saved_at_stop = False
        self._pending = False  # a numbered file is due, and waits for a score of the present weights
        self._resumed_triggers: dict[str, Any] | None = None
        self._job: Job | None = None  # from `setup` to `teardown`; all TemplateCheckpoints share the first one's

    @property
    def state_key(self) -> str:
        return f"{super().state_key}{self.files.name!r}"

    @property
    def best_model_path(self) -> str:
        """The best file. Before any `fit`, the best one that the newest file knows of."""
        if not (self._best_model_path or self._has_fitted) and (latest := self.files.latest()):
            if self.monitor is None:
                return latest
            state = plain_values(latest).get("callbacks", {}).get(self.state_key, {})
            return self.files.in_folder(state.get("best_model_path", ""))
        return self._best_model_path

    @best_model_path.setter
    def best_model_path(self, path: str) -> None:
        self._best_model_path = path

    def format_checkpoint_name(
        self, metrics: dict[str, Tensor], filename: str | None = None, ver: int | None = None, prefix: str | None = None
    ) -> str:
        return self.files.last if filename == self.CHECKPOINT_NAME_LAST else self.files.path(self._number)

    # Starting and ending

    def _any_file(self, trainer: Trainer) -> str | None:
        return next(iter(self.files.newest()), None) or _loop.requeue_file(trainer)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        refuse_mixed_imports(self, trainer)
        self._has_fitted |= stage == "fit"
        self._training, self._due, self._resumed_triggers = False, Due(), None
        ours = _template_checkpoints(trainer)
        if sum(other.files.template == self.files.template for other in ours) > 1:
            raise UsageError(f"Two callbacks write to {self.files.template}. Give each its own template.")
        if self.save_last == "link" and local_path(self.files.folder) is None:
            raise UsageError('`save_last="link"` needs a local folder. Use `save_last=True`.')
        if is_default(trainer.strategy.checkpoint_io):
            trainer.strategy.checkpoint_io = AtomicCheckpointIO()
        self._job = Job(trainer, ours, self._asked_for_last) if self is ours[0] else ours[0]._job
        if stage == "fit" and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            on_rank_zero(trainer, lambda: CheckpointPath(self.files.template))

    def _job_if_leader(self) -> Job | None:
        """The job if this is the Trainer's first TemplateCheckpoint, so that what concerns all is done once."""
        return self._job if self._job is not None and self._job.writers[0] is self else None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (job := self._job_if_leader()) and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            job.watch()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        _loop.count_resumed_epoch_once(trainer)
        self._step = self._ranked_at = self._done_at = self._written_at = trainer.global_step
        self._pending = self._saved_at_stop = False
        self._next_timed_save = time.monotonic() + (self._interval or timedelta()).total_seconds()
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        self._superseded = on_rank_zero(trainer, lambda: self._files_ahead(trainer))
        if self._superseded and not self.overwrite:
            raise ExistingFileError(
                f"This run starts at step {trainer.global_step}, but {self._superseded[-1]} is further on. Pass "
                '`ckpt_path="last"` to resume, `overwrite=True` to replace the later files, or another template.'
            )
        if trainer.global_step == 0 and self._resumed_triggers is None:
            self._saved, self.last_model_path = [], ""
            self._set_ranking({}, "")
        if trainer.is_global_zero:
            self.files.remove_partials()
        self._training = True

    def _files_ahead(self, trainer: Trainer) -> list[str]:
        """The files of an earlier run that lie beyond the point at which this run starts."""
        assert self._job is not None
        reader, files, step = self._job.reader, self.files, trainer.global_step
        if self._asked_for_last and not all(other.save_weights_only for other in _template_checkpoints(trainer)):
            return []  # any later files are weights alone, which the restarted job writes again
        start = step if self.unit == "step" else trainer.current_epoch
        ahead = [files.path(number) for number in files.steps() if number > start]
        # A run may resume inside the epoch that a file counts as complete.
        if self.unit == "epoch" and ahead[:1] == [files.path(start + 1)] and not reader.is_beyond(ahead[0], step):
            del ahead[0]
        return [files.last, *ahead] if exists(files.last) and reader.is_beyond(files.last, step) else ahead

    def _restore_triggers(self, trainer: Trainer) -> None:
        if (triggers := self._resumed_triggers) is not None:
            self._done_at, self._ranked_at = triggers["done_at"], triggers["ranked_at"]
            self._pending, self._saved_at_stop = triggers["pending"], triggers["saved_at_stop"]
            self._old_score = None if triggers["has_new_score"] else self._score(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._training = False
        if self._saved:
            best = f" The best by {self.monitor} is {os.path.basename(self.best_model_path)}." if self.monitor else ""
            rank_zero_info(f"Checkpoints are in {self.files.folder}, as {self.files.name}.{best}")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if job := self._job_if_leader():
            job.close()
        self._job, self._due, self._training, self._asked_for_last = None, Due(), False, False

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")

    # Triggers

    def _score(self, trainer: Trainer) -> Tensor | None:
        return trainer.callback_metrics.get(self.monitor) if self.monitor else None

    def _has_new_score(self, trainer: Trainer) -> bool:
        return (score := self._score(trainer)) is not None and score is not self._old_score

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._old_score = self._score(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # Lightning's own step and time triggers rank by stale scores, and miss steps under manual optimization.
        previous, self._step = self._step, trainer.global_step
        if not self._training or self._step == previous:
            return
        due = bool(self._every_n_steps and self._step // self._every_n_steps > previous // self._every_n_steps)
        if self._interval is not None and trainer.strategy.broadcast(time.monotonic() >= self._next_timed_save):
            due, self._next_timed_save = True, time.monotonic() + self._interval.total_seconds()
        if not trainer.is_last_batch and self._is_stopping(trainer):
            due = self._saved_at_stop = True
        self._save(trainer, due)

    def _is_stopping(self, trainer: Trainer) -> bool:
        # `should_stop` stays set while `min_epochs` keeps the run going.
        return trainer.global_step == trainer.max_steps or (trainer.should_stop and not self._saved_at_stop)

    def _save(self, trainer: Trainer, due: bool) -> None:
        """Save if that is due. With a monitor, the numbered file waits for a score of these very weights."""
        self._number = self.number(trainer.global_step, trainer.current_epoch)
        self._pending = (self._pending or due) and self._ranked_at != trainer.global_step
        if self._pending and (self.monitor is None or self._has_new_score(trainer)):
            self._pending = False
            self._make_due(trainer, numbered=True)
        elif due and self._done_at != trainer.global_step:
            self._make_due(trainer, numbered=False)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._training:
            self._number = self.number(trainer.global_step, trainer.current_epoch)
            super().on_validation_end(trainer, pl_module)
            self._save(trainer, due=False)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._training:
            self._number = self.number(trainer.global_step, trainer.current_epoch)
            super().on_train_epoch_end(trainer, pl_module)
            is_last = trainer.current_epoch + 1 == trainer.max_epochs or trainer.global_step == trainer.max_steps
            self._save(trainer, due=is_last or trainer.should_stop)
            if self._pending and self.monitor not in trainer.callback_metrics:
                self._make_due(trainer, numbered=True)  # which reports the missing name

    def _needs_epoch_end(self, trainer: Trainer) -> bool:
        return self.unit == "epoch" and trainer.val_check_interval != 1.0

    # State

    def state_dict(self) -> dict[str, Any]:
        triggers = {"done_at": self._done_at, "ranked_at": self._ranked_at, "pending": self._pending}
        triggers["saved_at_stop"] = self._saved_at_stop
        triggers["has_new_score"] = self._job is not None and self._has_new_score(self._job.trainer)
        ours = {"saved": list(self._saved), "triggers": triggers, "due": asdict(self._due)}
        return STATE.stamp({**super().state_dict(), **ours})

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if job := self._job_if_leader():
            job.add_to(checkpoint)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if job := self._job_if_leader():
            job.load(checkpoint)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state, files = STATE.read(state_dict), self.files
        trainer = self._job and self._job.trainer
        if trainer and trainer.state.fn != "fit":  # evaluating an early file must not make us forget the later ones
            return
        source = str(trainer and trainer.ckpt_path)
        is_from_here = os.path.realpath(os.path.dirname(source)) == files.folder
        moved = self._asked_for_last or is_from_here or not exists(state["dirpath"])
        if state["dirpath"] != files.folder and not moved:  # a new run that branches off; the old files are not its own
            return
        self._resumed_triggers = state["triggers"]
        if self._asked_for_last and self._job is not None:
            self._take_over_unfinished(Due(**state["due"]), source, self._job.reader)
        present = {*files.steps(), *map(files.step, self._due.writes)}
        own = [files.step(source)] if is_from_here else []  # a file saved on an exception does not list itself
        self._saved = [
            number for number in dict.fromkeys([*state["saved"], *own]) if number in present and number is not None
        ]
        scores = {files.in_folder(path): x for path, x in state["best_k_models"].items() if files.step(path) in present}
        self._set_ranking(scores, files.in_folder(state["best_model_path"]))
        self.last_model_path = files.in_folder(state["last_model_path"])


def _template_checkpoints(trainer: Trainer) -> list[TemplateCheckpoint]:
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, TemplateCheckpoint)]
