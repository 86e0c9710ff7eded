"""Every private name of Lightning's Trainer and its loops that we rely on. A test pins each of them.

A state is whole between two batches and between two epochs: all hooks, validations and schedulers of the one have run,
and none of the next. Lightning has no hook at those points, so `WholePoints` wraps the loops' own methods.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NoReturn, Protocol

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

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


def names_averaged_over_the_epoch(trainer: Trainer) -> list[str]:
    """What training has logged with `on_epoch=True` since the epoch began, whose running sums no checkpoint holds."""
    results = trainer.fit_loop.epoch_loop._results.result_metrics
    return sorted({result.meta.name for result in results if result.meta.on_epoch and not result.has_reset})


def collect_checkpoint(trainer: Trainer, weights_only: bool) -> dict[str, Any]:
    """What `save_checkpoint` would write."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only)


def requeue_file(trainer: Trainer) -> str | None:
    """The newest file that Lightning has written for a requeue by SLURM."""
    return trainer._checkpoint_connector._hpc_resume_path


def steps_and_batches(checkpoint: dict[str, Any]) -> tuple[int, int]:
    """How far a checkpoint is. The batches tell apart the states in one accumulation window."""
    progress = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.batch_progress")
    return checkpoint["global_step"], progress["total"]["processed"] if progress else 0


def choosing_the_checkpoint(trainer: Trainer, choose: Callable[[Any, bool | None], Any]) -> Any:
    """A block in which the Trainer opens `choose(path, weights_only)` in the place of `path`."""
    connector = trainer._checkpoint_connector
    resume_start = connector.resume_start

    def open_chosen(checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
        resume_start(choose(checkpoint_path, weights_only), weights_only=weights_only)

    return _replaced(connector, "resume_start", open_chosen)


def write_position(checkpoint: dict[str, Any], epoch: int, is_open: bool) -> None:
    """Set the checkpoint's counters to where the run goes on, so that it resumes well even without our callback.

    An epoch `is_open` until its last batch and hook, so that a higher limit goes on inside one that a stop cut short.
    """
    loop = checkpoint["loops"]["fit_loop"]
    checkpoint["epoch"], ended = epoch, epoch + (not is_open)
    counts = {"ready": ended + is_open, "started": ended + is_open, "processed": ended, "completed": ended}
    loop["epoch_progress"] = {"total": counts, "current": dict(counts)}
    if not is_open:
        loop["epoch_loop.batch_progress"].update(current=dict.fromkeys(counts, 0), is_last_batch=False)


def count_resumed_epoch_once(trainer: Trainer) -> None:
    """From a file of an epoch's last hook, and with `max_steps` set, Lightning would end that epoch again."""
    if trainer.fit_loop.restarted_on_epoch_end:
        progress: Any = trainer.fit_loop.epoch_progress
        progress.total.processed -= 1
        progress.current.processed -= 1


class Observer(Protocol):
    """The calls that `WholePoints` makes as a fit runs."""

    def before_the_loop(self) -> Point | None:
        """All is loaded. Returns the last point that the run has passed, if it resumes from a whole state."""

    def after_the_start_hooks(self) -> None:
        """The hooks of the run's start are over."""

    def on_whole(self, point: Point) -> None:
        """The state is whole."""

    def on_failure(self) -> None:
        """An exception ends the loop. Unlike `on_exception`, this is called in spawned processes too."""


class Signals:
    """Puts SIGTERM and SLURM's requeue signal off until the state is whole. Lightning acts in the middle of a step."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._connector = trainer, trainer._signal_connector
        self._requeue: Any = self._connector._slurm_sigusr_handler_fn
        self.terminated, self.requeued, self._requeue_signal = False, False, 0

    @contextmanager
    def put_off(self) -> Iterator[None]:
        """Enter this before the Trainer registers its handlers."""
        with (
            _replaced(self._connector, "_sigterm_notifier_fn", self._note_sigterm),
            _replaced(self._connector, "_slurm_sigusr_handler_fn", self._note_requeue),
            # This asks the first rank for a SIGTERM before each batch. We ask all ranks, once for each step.
            _replaced(self._trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda: None),
        ):
            yield

    def _note_sigterm(self, signum: int, frame: Any) -> None:
        is_first, launcher = not self.terminated, self._trainer.strategy.launcher
        self.terminated = True
        if is_first and launcher is not None:
            launcher.kill(signum)  # which passes the signal on to the other ranks

    def _note_requeue(self, signum: int, frame: Any) -> None:
        self.requeued, self._requeue_signal = True, signum

    def terminate(self) -> NoReturn:
        """Stop as Lightning does on SIGTERM."""
        self._connector.received_sigterm = True
        raise SIGTERMException

    def requeue(self) -> None:
        """Let Lightning save its requeue file and call `scontrol`."""
        self.requeued = False
        self._requeue(self._requeue_signal, None)


class WholePoints:
    """Tells `observer` of each whole state of a fit, and resumes from one exactly where it was."""

    def __init__(self, trainer: Trainer, observer: Observer) -> None:
        self._trainer, self._observer = trainer, observer
        self._fit, self._epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._resumed_at: Point | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Enter this before the loop runs."""
        wrappers: list[tuple[Any, str, Callable[..., None]]] = [
            (self._fit, "run", self._run),
            (self._fit, "on_run_start", self._start_run),
            (self._fit, "on_advance_end", self._end_epoch),
            (self._epoch, "on_run_start", self._start_epoch),
            (self._epoch, "on_advance_end", self._end_batch),
        ]
        with ExitStack() as stack:
            for loop, name, wrapper in wrappers:
                stack.enter_context(_replaced(loop, name, _around(getattr(loop, name), wrapper)))
            yield

    def _run(self, run: Callable[[], None]) -> None:
        fit, self._resumed_at = self._fit, self._observer.before_the_loop()
        try:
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
        fit = self._fit
        if self._resumed_at is not None and not fit.restarted_mid_epoch:
            # Lightning restores a loader, and with it the order of later epochs, only inside an epoch.
            fit._restarting = True
            fit._load_combined_loader_states()
            self._forget_restart()
        self._observer.after_the_start_hooks()

    def _start_epoch(self, start: Callable[[Any], None], fetcher: Any) -> None:
        start(fetcher)
        if self._resumed_at is not None:
            self._forget_restart()

    def _forget_restart(self) -> None:
        """Clear Lightning's restart flags, which would make it skip schedulers. A whole state has nothing half done."""
        self._resumed_at = None
        for loop in (self._fit, self._epoch, self._epoch.val_loop):
            loop.on_iteration_done()

    def _end_batch(self, end: Callable[[Any], None], fetcher: Any) -> None:
        end(fetcher)
        self._epoch.on_iteration_done()
        self._observer.on_whole("batch")

    def _end_epoch(self, end: Callable[[], None]) -> None:
        end()
        self._observer.on_whole("epoch")


def _around(method: Callable[..., None], wrapper: Callable[..., None]) -> Callable[..., None]:
    return lambda *args: wrapper(method, *args)


@contextmanager
def _replaced(owner: Any, name: str, method: Callable[..., Any]) -> Iterator[None]:
    earlier = vars(owner).get(name)
    setattr(owner, name, method)
    try:
        yield
    finally:
        delattr(owner, name)
        if earlier is not None:
            setattr(owner, name, earlier)
