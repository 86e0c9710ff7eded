"""Checkpoints named by a `%` template."""

import os
import posixpath
import time
from datetime import timedelta
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lightning_utils._arguments import whole_number
from lightning_utils._requirements import refuse_mixed_imports
from lightning_utils.callbacks.checkpoint.internals import ExtensibleCheckpoint
from lightning_utils.callbacks.checkpoint.io import (
    AtomicCheckpointIO,
    exists,
    is_beyond,
    is_default,
    newest_file,
    on_rank_zero,
)
from lightning_utils.checkpoints.atomic import remove_partials
from lightning_utils.checkpoints.formats import Format
from lightning_utils.checkpoints.path import CheckpointPath, local_path, state_file
from lightning_utils.checkpoints.weights import read_checkpoint

STATE = Format("The checkpoint's TemplateCheckpoint state")


class TemplateCheckpoint(ExtensibleCheckpoint):
    """A ModelCheckpoint that names its files by a template, saves them safely and resumes from the newest.

    `ckpt_path="last"` starts afresh in an empty folder and otherwise goes on from the newest file.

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
        save_on_exception: Save when an exception stops training.
        every_n_train_steps: Save after every so many optimizer steps.
        train_time_interval: Save after every so much training time.
        every_n_epochs: Save after every so many epochs. With no trigger given, after each.
        save_on_train_epoch_end: Save when the epoch ends, as opposed to when validation ends.
        verbose: Report each ranking by `monitor`.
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
            raise ValueError(f'`unit` must be "step" or "epoch", got {unit!r}.')
        if unit == "epoch" and (every_n_train_steps or train_time_interval is not None):
            raise ValueError(
                'With `unit="epoch"`, a step or time trigger would give several files one name. '
                'Use `every_n_epochs`, or `unit="step"`.'
            )
        if keep_last is not None and (monitor is not None or save_top_k != -1):
            raise ValueError(
                "`keep_last` would delete files that `monitor` and `save_top_k` keep. Use `save_last=True` "
                "beside those, or a second TemplateCheckpoint with another template."
            )
        if monitor is not None and save_last == "link":
            raise ValueError('With `monitor`, `save_last="link"` would not be the newest state. Use `save_last=True`.')
        if monitor is None and save_top_k == 1:
            keep_last, save_top_k = 1, -1
        given = CheckpointPath(template, validate=False)
        folder = os.path.realpath(given.folder) if local_path(given.folder) else given.folder
        self._files = CheckpointPath(posixpath.join(folder, given.name), validate=False)
        self._last_path = posixpath.join(folder, given.name.replace("%", "last"))
        self._has_fitted = False
        super().__init__(
            dirpath=folder,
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
        self._saved: list[int] = []  # the numbers that this run wrote
        self._superseded: list[str] = []  # an earlier run's files, to go after the first good save
        self._every_n_steps, self._interval, self._due_at = every_n_train_steps, train_time_interval, 0.0
        self._number = self._step = 0
        self._old_score: Tensor | None = None
        self._training = self._evaluating = self._pending = self._saved_at_stop = False
        self._resumed_from = ""

    @property
    def state_key(self) -> str:
        return f"{super().state_key}{self._files.name!r}"

    @property
    def best_model_path(self) -> str:
        """The best file. Before any `fit`, the best one that the newest file knows of."""
        if not (self._best_model_path or self._has_fitted) and (latest := self._files.latest()):
            if self.monitor is None:
                return latest
            state = read_checkpoint(state_file(latest)).get("callbacks", {}).get(self.state_key, {})
            return self._rebased(state.get("best_model_path", ""))
        return self._best_model_path

    @best_model_path.setter
    def best_model_path(self, path: str) -> None:
        self._best_model_path = path

    def format_checkpoint_name(
        self, metrics: dict[str, Tensor], filename: str | None = None, ver: int | None = None, prefix: str | None = None
    ) -> str:
        return self._last_path if filename == self.CHECKPOINT_NAME_LAST else self._files.path(self._number)

    # Starting

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        refuse_mixed_imports(self, trainer)
        self._has_fitted |= stage == "fit"
        self._training = False
        if sum(other._files.template == self._files.template for other in _ours(trainer)) > 1:
            raise ValueError(f"Two callbacks write to {self._files.template}. Give each its own template.")
        if self.save_last == "link" and local_path(self._files.folder) is None:
            raise ValueError('`save_last="link"` needs a local folder. Use `save_last=True`.')
        if is_default(trainer.strategy.checkpoint_io):
            trainer.strategy.checkpoint_io = AtomicCheckpointIO()
        if stage == "fit" and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            on_rank_zero(trainer, lambda: CheckpointPath(self._files.template))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._mark_step_done(trainer)
        self._count_resumed_epoch_once(trainer)
        self._step = self._ranked_at = trainer.global_step
        self._pending = self._saved_at_stop = False
        self._due_at = time.monotonic() + (self._interval or timedelta()).total_seconds()
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        self._superseded = on_rank_zero(trainer, lambda: self._files_ahead(trainer))
        if self._superseded and not self.overwrite:
            raise FileExistsError(
                f"This run starts at step {trainer.global_step}, but {self._superseded[-1]} is further on. Pass "
                '`ckpt_path="last"` to resume, `overwrite=True` to replace the later files, or another template.'
            )
        if trainer.global_step == 0:
            self._saved, self.last_model_path = [], ""
            self._rank({}, "")
        if trainer.is_global_zero and local_path(self._files.folder):
            last = os.path.basename(self._last_path)
            remove_partials(self._files.folder, lambda name: name == last or self._files.step(name) is not None)
        self._training = True

    def _files_ahead(self, trainer: Trainer) -> list[str]:
        def is_ahead(path: str) -> bool:
            return is_beyond(trainer.strategy.checkpoint_io, path, trainer.global_step)

        start = trainer.global_step if self.unit == "step" else trainer.current_epoch
        ahead = [self._files.path(number) for number in self._files.steps() if number > start]
        # Lightning may resume inside the epoch that a file counts as complete.
        if self.unit == "epoch" and ahead[:1] == [self._files.path(start + 1)] and not is_ahead(ahead[0]):
            del ahead[0]
        return [self._last_path, *ahead] if exists(self._last_path) and is_ahead(self._last_path) else ahead

    def _find_last(self, trainer: Trainer) -> str | None:
        # Lightning would choose among callbacks by file time, which a copy changes. So all give one answer.
        fitting, plugin = trainer.state.fn == "fit", trainer.strategy.checkpoint_io
        callbacks = [other for other in _ours(trainer) if not (fitting and other.save_weights_only)] or [self]
        # Of two files of one step, one that was ranked holds the newer ranking, so those come first.
        callbacks.sort(key=lambda callback: callback.monitor is None)
        newest = newest_file(plugin, [(other._files, other._last_path) for other in callbacks])
        if newest is None and not fitting and len(_ours(trainer)) == len(trainer.checkpoint_callbacks):
            raise FileNotFoundError(
                f'`ckpt_path="last"` found no file that matches {self._files.template}. '
                "Run `fit` first, or correct the template."
            )
        return newest

    # Saving

    def _count(self, trainer: Trainer) -> None:
        self._number = trainer.global_step if self.unit == "step" else trainer.current_epoch + 1

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._old_score = trainer.callback_metrics.get(self.monitor) if self.monitor else None

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # Lightning's own step and time triggers rank by stale scores, and miss steps under manual optimization.
        previous, self._step = self._step, trainer.global_step
        if not self._training or self._step == previous:  # no file can hold an accumulation window's gradients
            return
        due = bool(self._every_n_steps and self._step // self._every_n_steps > previous // self._every_n_steps)
        if self._interval is not None and trainer.strategy.broadcast(time.monotonic() >= self._due_at):
            due, self._due_at = True, time.monotonic() + self._interval.total_seconds()
        # A run that stops in mid-epoch is saved here, before Lightning counts the epoch as over.
        if not trainer.is_last_batch and self._is_stopping(trainer):
            due = self._saved_at_stop = True
        self._save(trainer, due)

    def _is_stopping(self, trainer: Trainer) -> bool:
        # `should_stop` stays set while `min_epochs` keeps the run going.
        return trainer.global_step == trainer.max_steps or (trainer.should_stop and not self._saved_at_stop)

    def _save(self, trainer: Trainer, due: bool) -> None:
        """Save if that is due. With a monitor, the numbered file waits for a score of these very weights."""
        self._count(trainer)
        self._pending = (self._pending or due) and self._ranked_at != trainer.global_step
        score = trainer.callback_metrics.get(self.monitor) if self.monitor else None
        if self._pending and (self.monitor is None or (score is not None and score is not self._old_score)):
            self._pending = False
            self._save_now(trainer, numbered=True)
        elif due and not self._is_step_done(trainer):
            self._save_now(trainer, numbered=False)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._training:
            self._count(trainer)
            super().on_validation_end(trainer, pl_module)
            self._save(trainer, due=False)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._training:
            self._count(trainer)
            super().on_train_epoch_end(trainer, pl_module)
            is_last = trainer.current_epoch + 1 == trainer.max_epochs or trainer.global_step == trainer.max_steps
            self._save(trainer, due=is_last or trainer.should_stop)
            if self._pending and self.monitor not in trainer.callback_metrics:
                self._save_now(trainer, numbered=True)  # which reports the missing name

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._training = False
        if self._saved:
            best = f" The best by {self.monitor} is {os.path.basename(self.best_model_path)}." if self.monitor else ""
            rank_zero_info(f"Checkpoints are in {self._files.folder}, as {self._files.name}.{best}")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._training:
            self._training = False
            self._count(trainer)
            super().on_exception(trainer, pl_module, exception)

    def _needs_epoch_end(self, trainer: Trainer) -> bool:
        return self.unit == "epoch" and trainer.val_check_interval != 1.0

    def _before_save(self, path: str) -> None:
        if path != self._last_path and self._number not in self._saved:
            self._saved.append(self._number)

    def _after_save(self, trainer: Trainer, path: str) -> None:
        unwanted: list[str] = []
        for callback in _ours(trainer):  # or "last" could find the old run through a callback that saves less often
            unwanted += reversed(callback._superseded)
            callback._superseded = []
        if self.keep_last is not None:
            unwanted += [self._files.path(number) for number in self._saved[: -self.keep_last]]
            del self._saved[: -self.keep_last]
        for other in unwanted:
            if other != path:
                trainer.strategy.remove_checkpoint(other)

    # State

    def state_dict(self) -> dict[str, Any]:
        return STATE.stamp({**super().state_dict(), "saved": list(self._saved)})

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._resumed_from = str(trainer.ckpt_path)
        self._evaluating = trainer.state.fn != "fit"

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state_dict = STATE.read(state_dict)
        if self._evaluating:  # evaluating an early file must not make the callback forget the later ones
            return
        folder = self._files.folder
        moved = not exists(state_dict["dirpath"]) or os.path.realpath(os.path.dirname(self._resumed_from)) == folder
        if state_dict["dirpath"] != folder and not moved:  # a new run that branches off; the old files are not its own
            return
        on_disk = set(self._files.steps())
        self._saved = [number for number in state_dict["saved"] if number in on_disk]
        scores = {
            path: score for path, score in state_dict["best_k_models"].items() if self._files.step(path) in on_disk
        }
        self._rank(
            {self._rebased(path): score for path, score in scores.items()}, self._rebased(state_dict["best_model_path"])
        )
        self.last_model_path = self._rebased(state_dict["last_model_path"])

    def _rebased(self, path: str) -> str:
        return path and posixpath.join(self._files.folder, os.path.basename(path))

    def _rank(self, scores: dict[str, Tensor], newest: str) -> None:
        order = sorted(scores, key=lambda path: float(scores[path]), reverse=self.mode == "max")
        self.best_k_models = scores
        self.best_model_path = order[0] if order else newest
        self.best_model_score = scores[order[0]] if order else None
        self.kth_best_model_path = order[-1] if order else ""
        self.kth_value = scores[order[-1]] if order else torch.tensor(torch.inf if self.mode == "min" else -torch.inf)


def _ours(trainer: Trainer) -> list[TemplateCheckpoint]:
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, TemplateCheckpoint)]
