"""What all TemplateCheckpoints of a Trainer do together: find the newest state, go on from it, and save new ones."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities import rank_zero_info

from lightning_utils._common.errors import ExistingFileError, MissingFileError, UsageError
from lightning_utils._lightning import checkpoints, loop
from lightning_utils._lightning.loop import Point
from lightning_utils._lightning.names import check_lightning, refuse_version, wrapped
from lightning_utils._lightning.signals import Signals
from lightning_utils.callbacks.checkpoint.fallback import Fallback
from lightning_utils.callbacks.checkpoint.flags import Flags
from lightning_utils.callbacks.checkpoint.io import on_rank_zero, remove_all, use_our_plugin
from lightning_utils.callbacks.checkpoint.loaders import resumable
from lightning_utils.callbacks.checkpoint.newest import Reader, newest_state
from lightning_utils.callbacks.checkpoint.position import KEY, POSITION, position_in, state_of_each_rank, steps_behind
from lightning_utils.callbacks.checkpoint.resume import Resume
from lightning_utils.callbacks.checkpoint.series import Series
from lightning_utils.callbacks.checkpoint.steps import Steps
from lightning_utils.callbacks.checkpoint.triggers import Boundary
from lightning_utils.checkpoints.path import exists
from lightning_utils.runs.describe import DescribeRun
from lightning_utils.runs.tables import drop_rows_from


class Job:
    """One stage of a Trainer, from `setup` to `close`.

    Args:
        trainer: The Trainer.
        series: One for each of its TemplateCheckpoints.
        wants_last: Whether the user has passed `ckpt_path="last"`.
    """

    def __init__(self, trainer: Trainer, series: Sequence[Series], wants_last: bool) -> None:
        check_lightning(trainer, "restarts")
        use_our_plugin(trainer)
        self.trainer, self.series, self.wants_last = trainer, series, wants_last
        self.reader = Reader(trainer.strategy.checkpoint_io)
        self.run: str | None = trainer.strategy.broadcast(secrets.token_hex(8))  # the same for all starts of one job
        self._described = DescribeRun.of(trainer)
        self._described.is_restart |= wants_last
        self._described.on_open.append(self._open)
        self._steps = Steps(trainer, max(each.done_at for each in series))
        self._resume: Resume | None = None
        self._position: dict[str, Any] = {"point": None}  # what a checkpoint gets that is saved now
        self._has_chosen = False  # only the first file is chosen, since the Tuner opens its own afterwards
        self._is_running = self._awaits_boundary = self._has_validated = self._has_ever_validated = False
        self._has_requeued = False  # during a validation, on the first rank alone
        self._fallback, self._signals = Fallback(), Signals(trainer, self.requeue_if_validating)
        self._wrappers = ExitStack()
        self._wrappers.enter_context(checkpoints.choosing_the_checkpoint(trainer, self._choose))
        self._wrappers.enter_context(wrapped(trainer.strategy, "process_dataloader", self._process_loader))

    def watch(self) -> None:
        """Follow the loop of a fit. The Tuner runs that loop too, so this comes after it."""
        self._wrappers.enter_context(loop.Boundaries(self.trainer, self).watching())
        self._wrappers.enter_context(self._signals.put_off())

    def close(self) -> None:
        self._wrappers.close()
        for series in self.series:
            series.stop()
            series.files.release()

    def _process_loader(self, process: Callable[[Any], Any], loader: Any) -> Any:
        return resumable(process(loader), self.trainer) if self.trainer.training else process(loader)

    # Starting

    def _choose(self, path: Any, weights_only: bool | None) -> Any:
        """The file to open in the place of `path`: for `ckpt_path="last"`, the newest state of all the job's files."""
        trainer, is_fit = self.trainer, self.trainer.state.fn == "fit"
        self.reader = Reader(trainer.strategy.checkpoint_io, weights_only)
        if not self.wants_last or self._has_chosen:
            return path
        self._has_chosen = True
        usable = [each for each in self.series if not (is_fit and each.callback.save_weights_only)] or self.series
        # Of two files of 0.1 from one step, one that was ranked holds the newer ranking, so those come first.
        templates = [each.files for each in sorted(usable, key=lambda each: each.callback.monitor is None)]
        others, requeued = checkpoints.last_files_of_other_callbacks(trainer), checkpoints.requeue_file(trainer)
        newest = on_rank_zero(trainer, lambda: newest_state(self.reader, templates, others, requeued))
        if newest is None and not is_fit:
            raise MissingFileError(
                f'`ckpt_path="last"` found no file that matches {templates[0].template}. '
                "Run `fit` first, or correct the template."
            )
        if newest is not None and self._on_any_rank(not exists(newest))[0]:
            raise MissingFileError(f"Not every node has {newest}. Copy it to each, or use a disk that they share.")
        return newest

    def _open(self, checkpoint: dict[str, Any]) -> None:
        trainer, states = self.trainer, checkpoint.get("callbacks", {})
        if trainer.precision == "64-true":  # Lightning would load the weights into float32, and convert them afterwards
            trainer.precision_plugin.convert_module(trainer.lightning_module)
        for series in self.series:  # a state's key holds the options of saving, which may have changed
            if (key := series.files.key_among(states)) and series.callback.state_key not in states:
                states[series.callback.state_key] = states.pop(key)
        if trainer.state.fn == "fit":
            self._resume = Resume(trainer, checkpoint, self._described)
            self._steps.uncounted = self._resume.position["uncounted_steps"]
            # A file that the user names may be the start of a branch, beside which the old run's files are stale.
            self.run = self._resume.position["run"] if self.wants_last else self.run

    def before_the_loop(self) -> Point | None:
        self._is_running, self._flags = True, Flags(self.trainer.lightning_module)
        self._steps.start()
        if self._resume is None or self._resume.position["point"] is None:
            return None
        # A job that was told to stop stays stopped if its command is only run again. Naming a file overrides that.
        if self._resume.position["should_stop"] and self.wants_last:
            self.trainer.should_stop = True
            rank_zero_info("This job was told to stop, and stays so. To go on anyway, name its file as `ckpt_path`.")
        return self._resume.position["point"]

    def start(self) -> None:
        """Take the templates, unless they hold the files of another run."""
        trainer, step = self.trainer, self._steps.count
        if not self._is_running:
            refuse_version("it does not call `fit_loop.run`")
        loop.count_resumed_epoch_once(trainer)
        for series in self.series:
            series.start(step)
            series.superseded = on_rank_zero(trainer, lambda series=series: self._files_ahead(series))  # type: ignore[misc]
            if series.superseded and (self.wants_last or not series.overwrite):
                remedy = 'Pass `ckpt_path="last"` to resume, `overwrite=True` to replace the later files, or'
                raise ExistingFileError(
                    f"This run starts at step {step}, but {series.superseded[-1]} is further on. "
                    f"{'Another job has just saved it. Use' if self.wants_last else remedy} another template."
                )
        for series in self.series:
            on_rank_zero(trainer, series.files.claim)
        if self.wants_last:
            is_in_a_window = self._resume is not None and self._resume.position.get("is_in_a_window", False)
            drop_rows_from(trainer, loop.logged_steps(trainer) + is_in_a_window)

    def _files_ahead(self, series: Series) -> list[str]:
        """The files of another run that lie beyond the point at which this one starts."""
        reader, files, step = self.reader, series.files, self._steps.count
        is_weights_only = [each.callback.save_weights_only for each in (series, *self.series)]
        if self.wants_last and is_weights_only[0] and not all(is_weights_only):
            return []  # the restarted job writes them again
        start = self.trainer.current_epoch if series.triggers.counts_epochs else step
        ahead = [files.path(number) for number in files.steps() if number > start]
        # A run may resume inside the epoch that a file counts as complete.
        if (
            series.triggers.counts_epochs
            and ahead[:1] == [files.path(start + 1)]
            and not reader.is_beyond(ahead[0], step)
        ):
            del ahead[0]
        ahead = [files.last, *ahead] if exists(files.last) and reader.is_beyond(files.last, step) else ahead
        return [path for path in ahead if not (self.wants_last and position_in(reader.read(path))["run"] == self.run)]

    def after_the_start_hooks(self) -> None:
        if (resume := self._resume) is None:
            return
        resume.after_the_start_hooks(self._flags)
        if resume.position["point"] is None:
            return
        for series in self.series:
            series.resume(self.trainer)
        if self._has_work():  # the kill came between two files of one state
            self._position = resume.position
            self._write_and_remove()
            self._position = {"point": None}
            resume.restore_rank()

    def before_an_open_epoch(self, restart_loaders: Callable[[], object]) -> None:
        assert self._resume is not None
        self._resume.before_an_open_epoch(restart_loaders)

    # Following the run

    def before_batch(self) -> None:
        self.check_boundary_has_come()
        self._steps.before_batch()
        for series in self.series:
            series.old_score = series.score(self.trainer)

    def add_earlier_sums(self) -> None:
        """As soon as a value is logged, since LBFGS logs it again in that batch, and the order of a sum rounds."""
        if self._resume is not None:
            loop.add_running_sums(self.trainer, self._resume.sums)

    def after_batch(self) -> None:
        self._awaits_boundary = True

    def check_boundary_has_come(self) -> None:
        if self._awaits_boundary and self._is_running:
            refuse_version("it does not call `epoch_loop.on_advance_end`")

    def after_validation(self) -> None:
        self._has_validated = self._has_ever_validated = True

    def on_boundary(self, point: Point) -> None:
        trainer, at = self.trainer, self._boundary(point)
        for series in self.series:
            series.plan(trainer, at, self._has_ever_validated)
        is_in_a_window = point == "batch" and at.step == at.previous_step and not at.is_epoch_over
        if point == "batch" and (is_in_a_window or at.is_epoch_over) and not self._has_work():
            return
        is_terminated, wants_requeue, has_requeued, copy_is_too_slow = self._on_any_rank(
            self._signals.is_terminated, self._signals.wants_requeue, self._has_requeued, self._fallback.is_too_slow()
        )
        if has_requeued:
            wants_requeue = self._signals.wants_requeue = self._has_requeued = False
        if is_in_a_window:
            is_terminated = wants_requeue = False
        for series in self.series:
            if is_terminated and series.callback.save_on_exception:
                series.plan_last_file(at)
        kinds = set() if copy_is_too_slow or is_terminated or is_in_a_window else self._kinds_to_copy(point)
        if wants_requeue or kinds or self._has_work():
            with self._saving_at(at, is_in_a_window):
                self._write_and_remove()
                self._fallback.renew(trainer, kinds)
                if wants_requeue:
                    self._signals.requeue(lambda path: type(trainer).save_checkpoint(trainer, path, False))
        for series in self.series:
            series.check_monitor(trainer)
        if is_terminated:
            self._signals.terminate()

    def _boundary(self, point: Point) -> Boundary:
        trainer, previous, has_validated = self.trainer, self._steps.count, self._has_validated
        self._awaits_boundary = self._has_validated = False
        if point == "batch":
            self._steps.after_batch()
        self.add_earlier_sums()
        self._resume = self._resume if point == "batch" else None
        epoch = trainer.current_epoch - (point == "epoch")
        ends = epoch + 1 == trainer.max_epochs or trainer.global_step == trainer.max_steps or trainer.should_stop
        is_over = point == "epoch" or loop.is_epoch_over(trainer)
        return Boundary(point, self._steps.count, previous, epoch, has_validated, is_over, point == "epoch" and ends)

    # Saving

    def add_to(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[KEY] = POSITION.stamp({**self._position, "run": self.run, "uncounted_steps": self._steps.uncounted})
        if self._position["point"] is not None:
            checkpoints.write_position(checkpoint, self._position["epoch"], self._position["is_epoch_open"])

    def _has_work(self) -> bool:
        return any(series.has_work() for series in self.series)

    def _write_and_remove(self) -> None:
        """Do all that is due. Each file lists the rest, so that a restart can finish what a kill cuts short."""
        trainer = self.trainer
        if not self._has_work():
            return
        for logger in trainer.loggers:  # or a restart would leave a gap in what they hold
            logger.save()
        has_writes = any(series.due.writes for series in self.series)
        for series in self.series:
            series.write(trainer, self._steps.count)
        named = None if self.wants_last else str(trainer.ckpt_path)
        for series in self.series:
            spared = series.files.in_folder(named) if named and series.files.holds(named) else None
            if unwanted := series.unwanted(has_writes, spared):
                on_rank_zero(trainer, series.files.check_claim)
                remove_all(trainer, unwanted)

    @contextmanager
    def _saving_at(self, at: Boundary, is_in_a_window: bool) -> Iterator[None]:
        """Inside the block, each checkpoint that is collected gets the position from which to resume exactly."""
        trainer = self.trainer
        # A Timer decides again from its own state, so that a higher `max_time` extends the job.
        timers = [callback for callback in trainer.callbacks if isinstance(callback, Timer)]  # type: ignore[attr-defined]
        is_out_of_time = any((left := timer.time_remaining()) is not None and left <= 0 for timer in timers)
        is_open = at.point == "batch" or loop.is_epoch_cut_short(trainer)
        # Under manual optimization, any optimizer may be in the middle of accumulating.
        needs_gradients = is_in_a_window or not trainer.lightning_module.automatic_optimization
        self._position = {
            "point": at.point,
            "epoch": at.epoch,
            "is_epoch_open": is_open,
            "is_in_a_window": is_in_a_window,
            "should_stop": bool(trainer.should_stop) and not is_out_of_time,
            "switches": self._flags.changed(),
            "last_reload": loop.last_reload(trainer),
            "ranks": state_of_each_rank(
                trainer, with_gradients=needs_gradients and self._is_replicated(), is_in_an_epoch=at.point == "batch"
            ),
        }
        try:
            yield
        finally:
            self._position = {"point": None}

    # Saving away from a boundary, from a copy

    def _kinds_to_copy(self, point: Point) -> set[bool]:
        """The values of `weights_only` for which a copy of the present state may be needed."""
        trainer, cluster = self.trainer, getattr(self.trainer.strategy, "cluster_environment", None)
        kinds = {each.callback.save_weights_only for each in self.series if each.callback.save_on_exception}
        may_requeue = SLURMEnvironment.detect() and getattr(cluster, "auto_requeue", True)
        if may_requeue and trainer.enable_validation and self._is_validation_near(point):
            kinds.add(False)
        return kinds if self._is_replicated() else set()

    def _is_validation_near(self, point: Point) -> bool:
        trainer, every = self.trainer, self.trainer.val_check_batch
        if not isinstance(every, int) or trainer.check_val_every_n_epoch is None:
            return True
        return (
            every - (loop.batches_done(trainer) if point == "batch" else 0) % every <= trainer.accumulate_grad_batches
        )

    def requeue_if_validating(self) -> None:
        """A validation may outlast the time that SLURM gives, so the first rank requeues from its copy at once."""
        trainer = self.trainer
        if self._signals.wants_requeue and trainer.evaluating and trainer.is_global_zero:
            copied, self._has_requeued = self._fallback.checkpoints.get(False), True
            self._signals.requeue(lambda path: copied and trainer.strategy.checkpoint_io.save_checkpoint(copied, path))

    def on_failure(self) -> None:
        for series in self.series:
            copied = self._fallback.checkpoints.get(series.callback.save_weights_only)
            if series.callback.save_on_exception and copied:
                with suppress(OSError, UsageError):  # the run's own error is the one to report
                    series.write_copy(self.trainer, copied, steps_behind(copied))

    def _is_replicated(self) -> bool:
        """Whether the first rank has the whole model, and can write it without the others."""
        return isinstance(self.trainer.strategy, SingleDeviceStrategy | DDPStrategy)

    def _on_any_rank(self, *flags: bool) -> Sequence[bool]:
        if self.trainer.world_size == 1:
            return flags
        counts = torch.tensor(flags, dtype=torch.long, device=self.trainer.strategy.root_device)
        return self.trainer.strategy.reduce(counts, reduce_op="sum").bool().tolist()
