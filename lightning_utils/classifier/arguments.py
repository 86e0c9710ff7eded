"""Check the classifier's arguments, and choose those that a checkpoint can hold."""

from typing import Any

from lightning.pytorch.utilities.parsing import collect_init_args
from torch import nn

from lightning_utils._common.errors import UsageError, WrongTypeError
from lightning_utils.attacks.base import Attack
from lightning_utils.objectives import Objective
from lightning_utils.schedules import Schedule


def arguments_not_to_save(frame: Any, kind: type) -> list[str]:
    """The arguments that would make a checkpoint unloadable: live objects, and what a subclass does not take."""
    levels = collect_init_args(frame, [], classes=(kind,))
    ours, given = levels[0], levels[-1]
    objects = ["net", "optimizer", "lr_scheduler", "attack", "objective"]
    passed_on = {id(ours[name]) for name in objects if ours[name] is not None}
    live = [
        k for k, v in given.items() if isinstance(v, nn.Module | Attack | Schedule | Objective) or id(v) in passed_on
    ]
    return [*objects, *live, *(name for level in levels for name in level if name not in given)]


def check_objective(objective: object, label_smoothing: float, has_warmup_without_attack: bool) -> None:
    """Refuse what is no objective, and the options that it would override."""
    if not callable(objective) or isinstance(objective, type):
        raise WrongTypeError(f"`objective` must be a callable (model, images, labels) -> loss, got {objective!r}.")
    if label_smoothing:
        raise UsageError("`label_smoothing` is for the cross-entropy, which `objective` replaces. Leave one out.")
    if has_warmup_without_attack:
        raise UsageError("`attack_warmup_epochs` is for the classifier's own `attack`, and not for an objective's.")
