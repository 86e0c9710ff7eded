"""What all TemplateCheckpoints of a Trainer do together: find the newest state, go on from it, and save whole ones."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, Timer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities import rank_zero_info

from lightning_utils._common.errors import MissingFileError, warn
from lightning_utils._lightning import loop as _loop
from lightning_utils._lightning.loop import Point
from lightning_utils.callbacks.checkpoint import exactness
from lightning_utils.callbacks.checkpoint.fallback import Fallback
from lightning_utils.callbacks.checkpoint.files import Reader, newest_state
from lightning_utils.callbacks.checkpoint.internals import last_files_of_other_callbacks
from lightning_utils.callbacks.checkpoint.io import on_rank_zero
from lightning_utils.callbacks.checkpoint.position import KEY, POSITION, chosen_seed, restore_rank, state_of_each_rank
from lightning_utils.callbacks.checkpoint.flags import Switches
from lightning_utils.callbacks.checkpoint.writer import Writer


class Job:
    """One stage of a Trainer, from `setup` to `close`.

    Args:
        trainer: The Trainer.
        writers: Its TemplateCheckpoints.
        wants_last: Whether the user has passed `ckpt_path="last"`.
    """

    def __init__(self, trainer: Trainer, writers: Sequence[Writer], wants_last: bool) -> None:
        self.trainer, self.writers, self.wants_last = trainer, writers, wants_last
        self.reader = Reader(trainer.strategy.checkpoint_io)
        self.run: str | None  # the same for all starts of one job, or None for one that 0.1 began
        self.run, self.seed = trainer.strategy.broadcast((secrets.token_hex(8), chosen_seed()))
        self.resumed: dict[str, Any] | None = None  # the position in the checkpoint
        self._whole: dict[str, Any] = {"point": None}  # the position to store in a checkpoint that is saved now
        self._has_chosen = False  # only the first file is chosen, since the Tuner opens its own afterwards
        self._step = 0  # the global step before the latest batch
        self._fallback, self._signals = Fallback(), _loop.Signals(trainer)
        self._wrappers = ExitStack()
        self._wrappers.enter_context(_loop.choosing_the_checkpoint(trainer, self._choose))

    def watch(self) -> None:
        """Follow the loop of a fit. The Tuner runs that loop too, so this comes after it."""
        self._wrappers.enter_context(_loop.WholePoints(self.trainer, self).watching())
        self._wrappers.enter_context(self._signals.put_off())

    def close(self) -> None:
        self._wrappers.close()

    # Resuming

    def _choose(self, path: Any, weights_only: bool | None) -> Any:
        """The file to open in the place of `path`: for `ckpt_path="last"`, the newest state of all the job's files."""
        trainer, fitting = self.trainer, self.trainer.state.fn == "fit"
        self.reader = Reader(trainer.strategy.checkpoint_io, weights_only)
        if not self.wants_last or self._has_chosen:
            return path
        self._has_chosen = True
        writers = [writer for writer in self.writers if not (fitting and writer.save_weights_only)] or self.writers
        # Of two files of 0.1 from one step, one that was ranked holds the newer ranking, so those come first.
        templates = [writer.files for writer in sorted(writers, key=lambda writer: writer.monitor is None)]
        others, requeued = last_files_of_other_callbacks(trainer), _loop.requeue_file(trainer)
        newest = on_rank_zero(trainer, lambda: newest_state(self.reader, templates, others, requeued))
        if newest is None and not fitting and len(self.writers) == len(trainer.checkpoint_callbacks):
            raise MissingFileError(
                f'`ckpt_path="last"` found no file that matches {templates[0].template}. '
                "Run `fit` first, or correct the template."
            )
        return newest

    def load(self, checkpoint: dict[str, Any]) -> None:
        position = POSITION.read(checkpoint[KEY]) if KEY in checkpoint else {"point": None}
        fitting, seeds = self.trainer.state.fn == "fit", (self.seed, position.get("seed"))
        if (fitting or self.wants_last) and None not in seeds and seeds[0] != seeds[1]:
            warn(
                f"This run has the seed {seeds[0]}, but {self.trainer.ckpt_path} is from a run with the seed "
                f"{seeds[1]}. The random numbers and the results are that run's. Give each seed its own template."
            )
        if not fitting:
            return
        self.resumed = position
        # A file that the user names may be the start of a branch, beside which the old run's files are stale.
        self.run = position.get("run") if self.wants_last else self.run
        self.seed = position.get("seed", self.seed)

    def before_the_loop(self) -> Point | None:
        trainer, position = self.trainer, self.resumed
        self._step, self._switches = trainer.global_step, Switches(trainer.lightning_module)
        if position is None or position["point"] is None:
            return None
        # A job that was told to stop stays stopped if its command is only run again. Naming a file overrides that.
        if position["should_stop"] and self.wants_last:
            trainer.should_stop = True
            rank_zero_info(
                "This job was told to stop, and stays so. To go on all the same, name its file as `ckpt_path`."
            )
        return position["point"]

    def after_the_start_hooks(self) -> None:
        trainer, position, self.resumed = self.trainer, self.resumed, None
        if position is None:
            return
        if reasons := list(exactness.reasons(trainer, position)):
            warn(f"Resuming from {trainer.ckpt_path} may not be exact: {'; '.join(reasons)}.")
        if position["point"] is None:
            return
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, GradientAccumulationScheduler):  # it acts only as an epoch starts
                callback.on_train_epoch_start(trainer, trainer.lightning_module)
        self._switches.set(position["switches"])
        restore_rank(trainer, position["ranks"])
        for writer in self.writers:
            writer.on_resumed(trainer)
        if self._has_work():  # the kill came between two files of one state
            self._whole = position
            self._write_and_remove()
            self._whole = {"point": None}
            restore_rank(trainer, position["ranks"])

    # Saving

    def add_to(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[KEY] = POSITION.stamp({**self._whole, "run": self.run, "seed": self.seed})
        if self._whole["point"] is not None:
            _loop.write_position(checkpoint, self._whole["epoch"], self._whole["is_epoch_open"])

    def on_whole(self, point: Point) -> None:
        trainer, writers = self.trainer, self.writers
        is_in_a_window = point == "batch" and trainer.global_step == self._step and not _loop.is_epoch_over(trainer)
        self._step = trainer.global_step
        if is_in_a_window and not self._has_work():
            return
        # After an epoch's last batch, files wait for the epoch's end. A ranked one does not, since the hooks in
        # between could change the weights that were scored.
        has_ranked_work = any(writer.has_work() and writer.monitor is not None for writer in writers)
        if point == "batch" and _loop.is_epoch_over(trainer) and not has_ranked_work:
            return
        on_exception = [writer for writer in writers if writer.save_on_exception]
        terminated, requeued, copy_is_too_slow = self._on_any_rank(
            self._signals.terminated, self._signals.requeued, not self._fallback.is_affordable()
        )
        if is_in_a_window:
            terminated = requeued = False
        for writer in on_exception if terminated else ():
            writer.save_before_stopping(trainer, point)
        kinds = {writer.save_weights_only for writer in on_exception}
        renews = kinds and self._is_replicated() and not (copy_is_too_slow or terminated or is_in_a_window)
        if requeued or renews or self._has_work():
            with self._as_whole(point, is_in_a_window):
                self._write_and_remove()
                if renews:
                    self._fallback.renew(trainer, kinds)
                if requeued:
                    self._signals.requeue()
        if terminated:
            self._signals.terminate()

    def _has_work(self) -> bool:
        return any(writer.has_work() for writer in self.writers)

    def _write_and_remove(self) -> None:
        """Do all that is due. Each file lists the rest, so that a restart can finish what a kill cuts short."""
        trainer = self.trainer
        if not self._has_work():
            return
        for logger in trainer.loggers:  # or a restart would leave a gap in what they hold
            logger.save()
        has_written = any([writer.write_due(trainer) for writer in self.writers])  # noqa: C419
        for writer in self.writers:
            writer.remove_due(trainer, has_written)

    @contextmanager
    def _as_whole(self, point: Point, is_in_a_window: bool) -> Iterator[None]:
        """Inside the block, each checkpoint that is collected gets the position from which to resume exactly."""
        trainer = self.trainer
        # A Timer decides again from its own state, so that a higher `max_time` extends the job.
        timers = [callback for callback in trainer.callbacks if isinstance(callback, Timer)]  # type: ignore[attr-defined]
        is_out_of_time = any((left := timer.time_remaining()) is not None and left <= 0 for timer in timers)
        self._whole = {
            "point": point,
            "epoch": trainer.current_epoch - (point == "epoch"),
            "is_epoch_open": point == "batch" or _loop.is_epoch_cut_short(trainer),
            "is_in_a_window": is_in_a_window,
            "should_stop": bool(trainer.should_stop) and not is_out_of_time,
            "epoch_means": _loop.names_averaged_over_the_epoch(trainer) if point == "batch" else [],
            "switches": self._switches.changed(),
            "ranks": state_of_each_rank(trainer, with_gradients=is_in_a_window and self._is_replicated()),
        }
        try:
            yield
        finally:
            self._whole = {"point": None}

    def on_failure(self) -> None:
        for writer in self.writers:
            if writer.save_on_exception and (checkpoint := self._fallback.checkpoints.get(writer.save_weights_only)):
                writer.write_fallback(self.trainer, checkpoint)

    def _is_replicated(self) -> bool:
        """Whether the first rank has the whole model, and can write it without the others."""
        return isinstance(self.trainer.strategy, SingleDeviceStrategy | DDPStrategy)

    def _on_any_rank(self, *flags: bool) -> Sequence[bool]:
        if self.trainer.world_size == 1:
            return flags
        counts = torch.tensor(flags, dtype=torch.long, device=self.trainer.strategy.root_device)
        return self.trainer.strategy.reduce(counts, reduce_op="sum").bool().tolist()
