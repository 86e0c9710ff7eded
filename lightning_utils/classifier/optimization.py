"""Make the classifier's optimizer and scheduler: ours, torch's, timm's or those of transformers."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, runtime_checkable

from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LambdaLR, OneCycleLR, ReduceLROnPlateau

from lightning_utils._common.errors import UsageError
from lightning_utils._common.plain import plain
from lightning_utils._common.progress import run_progress
from lightning_utils._lightning.loop import batches_done
from lightning_utils.binary.bop import ModelParameters
from lightning_utils.binary.helpers import binary_parameter_groups
from lightning_utils.schedules import Schedule

_NEVER = 2**62  # a scheduler's `frequency`, in epochs, at which Lightning never steps it


@runtime_checkable
class TimmScheduler(Protocol):
    """One of timm's. It is told the number of the epoch and of the step, and follows one of the two."""

    def step_update(self, num_updates: int, metric: float | None = None) -> None:
        """Set the rate for the next step."""


def with_plain_options(make: Any) -> Any:
    """A `partial` whose options can be loaded from the state of what it makes."""
    return partial(make.func, *make.args, **plain(make.keywords)) if type(make) is partial else make


def optimizer_for(model: nn.Module, make: Callable, binary_group: dict[str, Any] | None) -> Optimizer:
    """The optimizer, with a group of its own for the binary weights if there are options for one."""
    if binary_group is None:
        return make(ModelParameters(model))
    real, binary = binary_parameter_groups(model)
    optimizer = make([real, {**binary_group, "params": binary["params"], "binary": True}])
    # A group takes any key, and the optimizer would ignore one that it does not know.
    if unknown := binary_group.keys() - optimizer.defaults.keys():
        raise UsageError(
            f"`binary_group` has {sorted(unknown)}, but the options of {type(optimizer).__name__} are "
            f"{sorted(optimizer.defaults)}."
        )
    return optimizer


def scheduler_config(
    make: Schedule | Callable, optimizer: Optimizer, interval: str | None, model: LightningModule
) -> dict:
    """Make the scheduler, and return it as `configure_optimizers` must."""
    if isinstance(make, Schedule):
        return {"scheduler": LambdaLR(optimizer, partial(_next_factor, make, model)), "interval": "step"}
    defaults = {name: parameter.default for name, parameter in inspect.signature(make).parameters.items()}
    options = defaults | getattr(make, "keywords", {})  # the command line's partial has no signature of its own
    lacks_its_length = all(options.get(name, 0) is None for name in ("total_steps", "epochs"))  # as OneCycleLR may
    scheduler = make(optimizer, **({"total_steps": _total_steps(model.trainer)} if lacks_its_length else {}))
    scheduler = scheduler[0] if isinstance(scheduler, tuple) else scheduler  # timm's factory adds the epochs
    if _follows_the_loss(scheduler):
        if getattr(scheduler, "lr_scheduler", scheduler).mode != "min":
            raise UsageError('ReduceLROnPlateau follows `val_loss` here, so it needs `mode="min"`.')
        # Lightning can count only epochs or batches, so for any other rhythm `on_validation_end` steps it.
        epochs = None if interval == "step" else model.trainer.check_val_every_n_epoch
        plateau = {"monitor": "val_loss", "reduce_on_plateau": True, "frequency": epochs or _NEVER}
        return {"scheduler": scheduler, "interval": "epoch", **plateau}
    counts_steps = isinstance(scheduler, OneCycleLR | CyclicLR) or not getattr(scheduler, "t_in_epochs", True)
    options |= getattr(getattr(scheduler, "lr_lambdas", [None])[0], "keywords", {})  # as transformers makes it
    counts_steps |= not {"num_warmup_steps", "num_training_steps"}.isdisjoint(options)
    return {"scheduler": scheduler, "interval": interval or ("step" if counts_steps else "epoch")}


def _next_factor(schedule: Schedule, model: LightningModule, steps_taken: int) -> float:
    """The factor at the middle of the next step, so that neither the first nor the last has rate 0."""
    trainer = model.trainer
    if not steps_taken:
        return float(schedule.factor(min((trainer.global_step + 0.5) / _total_steps(trainer), 1.0)))
    steps_in_epoch = (batches_done(trainer) - 1) // trainer.accumulate_grad_batches + 1
    return float(schedule.factor(run_progress(trainer, steps_in_epoch, ahead=0.5) or 0.0))


def _total_steps(trainer: Trainer) -> int:
    total = trainer.estimated_stepping_batches
    if not 0 <= total < math.inf:
        raise UsageError("A schedule that spans the run needs its length: set `max_epochs` or `max_steps`.")
    return max(int(total), 1)


def check_plateau_has_a_loss(trainer: Trainer) -> None:
    """Refuse a scheduler that waits for a `val_loss` which never comes."""
    data, configs = getattr(trainer, "datamodule", None), trainer.lr_scheduler_configs
    on_plateau = any(config.reduce_on_plateau and config.monitor == "val_loss" for config in configs)
    if on_plateau and (not trainer.enable_validation or (data is not None and data.val_dataloader() == [])):
        raise UsageError(
            "ReduceLROnPlateau follows `val_loss`, but this run does not validate. Give it validation data, with "
            "`val_split` and `limit_val_batches` above 0, or choose a schedule such as CosineSchedule."
        )


def stepped_by_each_validation(trainer: Trainer) -> list[Any]:
    """The schedulers to step now that a validation has ended."""
    is_in_training = trainer.state.fn == "fit" and not trainer.sanity_checking
    return [
        config.scheduler for config in trainer.lr_scheduler_configs if is_in_training and config.frequency == _NEVER
    ]


def _follows_the_loss(scheduler: Any) -> bool:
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
