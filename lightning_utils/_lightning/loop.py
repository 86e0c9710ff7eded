"""The Trainer's loop: where it is, and its boundaries.

A boundary lies between two batches or between two epochs: all hooks, validations and schedulers of the one have run,
and none of the next. Lightning has no hook there, so `Boundaries` wraps the loops' own methods.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, Protocol

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_utils._lightning.names import wrapped

Point = Literal["batch", "epoch"]


def batches_done(trainer: Trainer) -> int:
    """The batches of the present epoch that have been trained on. A resumed run repeats one that had only begun."""
    progress: Any = trainer.fit_loop.epoch_loop.batch_progress
    return progress.current.processed


def set_batches_done(trainer: Trainer, count: int) -> None:
    """Move a resumed run to another place in its epoch, before it goes on."""
    progress: Any = trainer.fit_loop.epoch_loop.batch_progress
    shift = count - progress.current.processed
    for name, value in progress.current.state_dict().items():
        setattr(progress.current, name, value + shift)


def is_epoch_over(trainer: Trainer) -> bool:
    """Whether no batch of this epoch follows, also because the run stops."""
    return trainer.fit_loop.epoch_loop.done


def is_epoch_cut_short(trainer: Trainer) -> bool:
    """Whether the epoch that has just ended had batches left."""
    return not trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def logged_steps(trainer: Trainer) -> int:
    """The step under which loggers get the next batch's values."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def last_reload(trainer: Trainer) -> float:
    """The epoch in which the training loader was last made."""
    return trainer.fit_loop._last_train_dl_reload_epoch


def set_last_reload(trainer: Trainer, epoch: float) -> None:
    """Let a resumed run make its next loader when the unbroken one would."""
    trainer.fit_loop._last_train_dl_reload_epoch = epoch


def running_sums(trainer: Trainer) -> dict[str, list[Tensor]]:
    """The sum and the count behind each value that training logs with `on_epoch=True`. No checkpoint holds them."""
    found = _running(trainer).items()
    return {name: [each.value, getattr(each, "cumulated_batch_size", each.value)] for name, each in found}


def epoch_means(trainer: Trainer) -> dict[str, Tensor]:
    """What those will be logged as, if no batch follows. All ranks must call this together."""
    means = [(each, each.compute()) for each in _running(trainer).values()]
    return {name: mean for each, mean in means for name in (each.meta.name, each.meta.forked_name(False))}


def add_running_sums(trainer: Trainer, earlier: dict[str, list[Tensor]]) -> None:
    """Move those of the `earlier` sums into the loop that it has begun again since the restart."""
    for name, each in _running(trainer).items():
        if name in earlier:
            value, count = (tensor.to(each.value.device) for tensor in earlier.pop(name))
            is_extreme = each.meta.is_max_reduction or each.meta.is_min_reduction
            each.value = each.meta.reduce_fx(value, each.value) if is_extreme else value + each.value
            if each.meta.is_mean_reduction:
                each.cumulated_batch_size = count + each.cumulated_batch_size


def _running(trainer: Trainer) -> dict[str, Any]:
    results = trainer.fit_loop.epoch_loop._results.result_metrics
    return {x.meta.name: x for x in results if x.is_tensor and x.meta.on_epoch and not x.has_reset}


def count_resumed_epoch_once(trainer: Trainer) -> None:
    """From a file of an epoch's last hook, and with `max_steps` set, Lightning would end that epoch again."""
    if trainer.fit_loop.restarted_on_epoch_end:
        progress: Any = trainer.fit_loop.epoch_progress
        progress.total.processed -= 1
        progress.current.processed -= 1


class Observer(Protocol):
    """The calls that `Boundaries` makes as a fit runs."""

    def before_the_loop(self) -> Point | None:
        """All is loaded. Returns the boundary that the run resumes from, if it is one."""

    def after_the_start_hooks(self) -> None:
        """The hooks of the run's start are over."""

    def before_an_open_epoch(self, restart_loaders: Callable[[], object]) -> None:
        """A resumed run is about to go on inside an epoch. `restart_loaders` begins a new pass over them."""

    def on_boundary(self, point: Point) -> None:
        """A batch or an epoch is over."""

    def on_failure(self) -> None:
        """An exception ends the loop. Unlike `on_exception`, this is called in spawned processes too."""


class Boundaries:
    """Tells `observer` of each boundary of a fit, and resumes from one exactly where it was."""

    def __init__(self, trainer: Trainer, observer: Observer) -> None:
        self._trainer, self._observer = trainer, observer
        self._fit, self._epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._resumed_at: Point | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Enter this before the loop runs."""
        with (
            wrapped(self._fit, "run", self._run),
            wrapped(self._fit, "on_run_start", self._start_run),
            wrapped(self._fit, "on_advance_end", self._end_epoch),
            wrapped(self._epoch, "on_run_start", self._start_epoch),
            wrapped(self._epoch, "on_advance_end", self._end_batch),
        ):
            yield

    def _run(self, run: Callable[[], None]) -> None:
        fit, self._resumed_at = self._fit, self._observer.before_the_loop()
        try:
            with ExitStack() as self._until_resumed:
                if self._resumed_at is not None:
                    fit.setup_data()
                if self._resumed_at is not None and self._trainer.limit_train_batches != 0 and fit.done:
                    self._end_again()
                else:
                    run()
        except BaseException:
            self._observer.on_failure()
            raise

    def _end_again(self) -> None:
        """Lightning would skip a finished run, and with it the last hooks, in which a weight average takes over."""
        fit, point = self._fit, self._resumed_at
        fit.reset()
        fit.on_run_start()
        was_open = fit.restarted_mid_epoch
        self._forget_restart()
        if point == "batch" and is_epoch_over(self._trainer):
            fit.on_advance_end()
        elif point == "epoch" and was_open:
            fit.epoch_progress.increment_processed()
            fit.epoch_progress.increment_completed()
        fit.on_run_end()

    def _start_run(self, start: Callable[[], None]) -> None:
        start()
        if self._resumed_at is not None and not self._fit.restarted_mid_epoch:
            self._forget_restart()
        self._observer.after_the_start_hooks()
        if self._resumed_at is not None:  # the observer resumes the loaders, and says which it cannot
            self._until_resumed.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch")

    def _start_epoch(self, start: Callable[[Any], None], fetcher: Any) -> None:
        if self._resumed_at is not None:
            self._observer.before_an_open_epoch(lambda: iter(fetcher))
        start(fetcher)
        if self._resumed_at is not None:
            self._forget_restart()

    def _forget_restart(self) -> None:
        """Clear Lightning's restart flags, which would make it skip schedulers. At a boundary nothing is half done."""
        self._resumed_at = None
        self._until_resumed.close()
        for loop in (self._fit, self._epoch, self._epoch.val_loop):
            loop.on_iteration_done()

    def _end_batch(self, end: Callable[[Any], None], fetcher: Any) -> None:
        end(fetcher)
        self._epoch.on_iteration_done()
        self._observer.on_boundary("batch")

    def _end_epoch(self, end: Callable[[], None]) -> None:
        end()
        self._observer.on_boundary("epoch")
