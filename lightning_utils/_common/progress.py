"""How far a Trainer's run is."""

import math

from lightning.pytorch import Trainer


def run_progress(trainer: Trainer, steps_in_epoch: int, ahead: float = 0.0) -> float | None:
    """The share of the run's optimizer steps that is done, or None if their number is unknown.

    It comes from the Trainer's position, since callbacks may change the batch size or the accumulation on the way.

    Args:
        trainer: A Trainer that is fitting.
        steps_in_epoch: The accumulation windows that the present epoch has completed.
        ahead: A fraction of a step to add, such as 0.5 for the middle of the next one.
    """
    shares = [(trainer.global_step + ahead) / trainer.max_steps] if trainer.max_steps > 0 else []
    if trainer.max_epochs is not None and trainer.max_epochs > 0 and trainer.num_training_batches < math.inf:
        per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        shares.append((trainer.current_epoch * per_epoch + steps_in_epoch + ahead) / (per_epoch * trainer.max_epochs))
    return min(max(shares), 1.0) if shares else None
