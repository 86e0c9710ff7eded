"""Whether the lowest or the highest value of a logged score is best."""

import re
from collections.abc import Callable

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lightning_utils._common.errors import UsageError
from lightning_utils._lightning.checkpoints import FindsLastItself

_LOW, _HIGH = "loss|err|error|mse|rmse|mae|nll|perplexity", r"acc|accuracy|top\d+|f1|auc|auroc|precision|recall|iou"
_NAME = re.compile(rf"(?:.*[\W_])?(?:({_LOW})|{_HIGH})(?:_step|_epoch)?(?:/dataloader_idx_\d+)?")


def direction_of(monitor: str) -> str | None:
    """The `mode` for a name that ends as a loss's or an accuracy's does, and otherwise None."""
    if (match := _NAME.fullmatch(monitor.lower())) is None or re.search(r"(?<![a-z])(neg|minus)|^-", monitor.lower()):
        return None
    return "min" if match[1] else None if re.search("loss|err", monitor.lower()) else "max"


def refuse_to_keep_the_worst(trainer: Trainer, is_our_accuracy: Callable[[str], object]) -> None:
    """Lightning's own callbacks take the lowest value for the best unless they are told otherwise."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        is_stock = isinstance(callback, EarlyStopping | ModelCheckpoint) and not isinstance(callback, FindsLastItself)
        if is_stock and callback.monitor and callback.mode == "min" and is_our_accuracy(callback.monitor):
            kind, name = type(callback).__name__, callback.monitor
            raise UsageError(f'{kind} would take the lowest {name} for the best. Give it `mode="max"`.')
