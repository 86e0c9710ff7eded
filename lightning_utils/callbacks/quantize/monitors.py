"""Keep the scores of the float network from standing against those of the quantized one."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_utils._lightning.names import wrapped


@contextmanager
def without_early_stopping(trainer: Trainer) -> Iterator[None]:
    """Inside the block, no EarlyStopping looks at a score. Its options are left alone, as checkpoints store them."""
    with ExitStack() as stack:
        for callback in trainer.early_stopping_callbacks:
            for hook in ("on_validation_end", "on_train_epoch_end"):
                stack.enter_context(wrapped(callback, hook, _skip))
        yield


def _skip(*args: object) -> None:
    pass


def forget_scores(trainer: Trainer) -> None:
    """Make all that follows a monitored score start afresh."""
    rank_zero_info(
        f"Low-bit training starts at step {trainer.global_step}. Earlier scores no longer count as the best."
    )
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if not isinstance(callback, ModelCheckpoint | EarlyStopping) or callback.monitor is None:
            continue
        worst = torch.tensor(math.inf if callback.mode == "min" else -math.inf, device=trainer.lightning_module.device)
        if isinstance(callback, EarlyStopping):
            callback.best_score, callback.wait_count = worst, 0
            continue
        # The files stay ranked, but last, so that the next ones replace them as `save_top_k` says.
        callback.best_k_models = dict.fromkeys(callback.best_k_models, worst)
        callback.kth_value, callback.best_model_score, callback.best_model_path = worst, None, ""
        # A save before the next validation would be ranked by the float network's last score.
        if callback.monitor in trainer.callback_metrics:
            trainer.callback_metrics[callback.monitor] = _worst_that_does_not_stop(trainer, callback.monitor, worst)
    for config in trainer.lr_scheduler_configs:
        if isinstance(config.scheduler, ReduceLROnPlateau):
            config.scheduler.best, config.scheduler.num_bad_epochs = config.scheduler.mode_worse, 0


def _worst_that_does_not_stop(trainer: Trainer, monitor: str, score: Tensor) -> Tensor:
    """The nearest to an infinite `score` on which no EarlyStopping ends the run."""
    for callback in trainer.early_stopping_callbacks:
        if callback.monitor == monitor:
            limit = callback.divergence_threshold
            score = score.nan_to_num() if limit is None else torch.full_like(score, limit)
    return score
