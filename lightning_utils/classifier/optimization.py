"""Tell Lightning how to step the schedulers that people use: torch's, timm's and those of transformers."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from lightning.pytorch import Trainer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR, ReduceLROnPlateau

from lightning_utils._common.plain import plain

NEVER = 2**62  # a scheduler's `frequency`, in epochs, at which Lightning never steps it


class TimmScheduler(Protocol):
    """One of timm's. It is told the number of the epoch and of the step, and follows one of the two."""

    def step_update(self, num_updates: int, metric: float | None = None) -> None:
        """Set the rate for the next step."""


def with_plain_options(make: Any) -> Any:
    """A `partial` whose options can be loaded from the state of what it makes."""
    return partial(make.func, *make.args, **plain(make.keywords)) if type(make) is partial else make


def scheduler_config(
    make: Callable, optimizer: Optimizer, interval: str | None, trainer: Trainer, total_steps: Callable[[], int]
) -> dict[str, Any]:
    """Make the scheduler, and return it as `configure_optimizers` must."""
    defaults = {name: parameter.default for name, parameter in inspect.signature(make).parameters.items()}
    options = defaults | getattr(make, "keywords", {})  # the command line's partial has no signature of its own
    lacks_its_length = all(options.get(name, 0) is None for name in ("total_steps", "epochs"))  # as OneCycleLR may
    scheduler = make(optimizer, **({"total_steps": total_steps()} if lacks_its_length else {}))
    scheduler = scheduler[0] if isinstance(scheduler, tuple) else scheduler  # timm's factory adds the epochs
    if follows_the_loss(scheduler):
        # Lightning can count only epochs or batches, so for any other rhythm `on_validation_end` steps it.
        epochs = None if interval == "step" else trainer.check_val_every_n_epoch
        plateau = {"monitor": "val_loss", "reduce_on_plateau": True, "frequency": epochs or NEVER}
        return {"scheduler": scheduler, "interval": "epoch", **plateau}
    counts_steps = isinstance(scheduler, OneCycleLR | CyclicLR) or not getattr(scheduler, "t_in_epochs", True)
    counts_steps |= not {"num_warmup_steps", "num_training_steps"}.isdisjoint(options)
    return {"scheduler": scheduler, "interval": interval or ("step" if counts_steps else "epoch")}


def follows_the_loss(scheduler: Any) -> bool:
    """Whether it is ReduceLROnPlateau, or timm's wrapper of that."""
    return isinstance(getattr(scheduler, "lr_scheduler", scheduler), ReduceLROnPlateau)


def step_timms(scheduler: Any, trainer: Trainer, metric: Any) -> None:
    """Tell it how many epochs or steps are done. With `lr_interval="step"`, one that counts epochs counts steps."""
    (config,) = (each for each in trainer.lr_scheduler_configs if each.scheduler is scheduler)
    done = trainer.global_step if config.interval == "step" else trainer.current_epoch + 1
    if getattr(scheduler, "t_in_epochs", True):
        scheduler.step(done, metric)
    else:
        scheduler.step_update(done, metric)
