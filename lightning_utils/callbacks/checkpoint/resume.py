"""Go on from a checkpoint as the unbroken run would have, and say where that cannot be."""

from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch import callbacks as stock
from lightning.pytorch.utilities import rank_zero_info

from lightning_utils._common.errors import warn
from lightning_utils._lightning import loop
from lightning_utils._lightning.checkpoints import take_loader_states
from lightning_utils.callbacks.checkpoint import loaders
from lightning_utils.callbacks.checkpoint.flags import Flags
from lightning_utils.callbacks.checkpoint.position import own_state, position_in, restore_dtypes, restore_rank
from lightning_utils.runs.describe import DescribeRun

_INEXACT_CALLBACKS = {
    stock.StochasticWeightAveraging: "keeps part of its state out of the checkpoint; WeightAveraging does not",
    stock.BatchSizeFinder: "searches again at each start",
    stock.LearningRateFinder: "searches again at each start",
}


class Resume:
    """Takes from a checkpoint, as it is opened, what Lightning would not restore or not restore well."""

    def __init__(self, trainer: Trainer, checkpoint: dict[str, Any], run: DescribeRun) -> None:
        self._trainer, self.position = trainer, position_in(checkpoint)
        self._optimizer_states = checkpoint.get("optimizer_states", [])
        self._has_same_precision = run.stored.get("trainer.precision") == trainer.precision
        self._loader_states = take_loader_states(checkpoint) if self.position["point"] else []
        self._mine = (
            own_state(trainer, self.position["ranks"]) if self.position["point"] else {"loaders": [], "sums": {}}
        )
        self.sums = dict(self._mine["sums"]) if trainer.global_rank < len(self.position.get("ranks", [])) else {}
        self._sanity_steps = trainer.num_sanity_val_steps  # type: ignore[attr-defined]
        if self.position["point"]:  # the unbroken run has no such check here, and WeightAveraging's swap may round
            trainer.num_sanity_val_steps = 0  # type: ignore[attr-defined]
        seeds = run.stored.get("seed"), (run.settings or {}).get("seed")
        is_other_seed = None not in seeds and seeds[0] != seeds[1]  # in a file that the user has named
        self._is_reseeded = is_other_seed and run.takes_its_own_seed
        if is_other_seed and not self._is_reseeded and run.settings is not None:
            run.settings["seed"] = seeds[0]
            rank_zero_info(f"The checkpoint's run goes on, and so do the random numbers of its seed, {seeds[0]}.")
        if self._is_reseeded:
            rank_zero_info(f"The checkpoint's run had the seed {seeds[0]}. From here on, it is {seeds[1]}.")
            self._loader_states, self._mine = [], {**self._mine, "loaders": []}
            state = checkpoint.get(type(trainer.datamodule).__qualname__)  # type: ignore[attr-defined]
            if isinstance(state, dict) and "run_seed" in state:
                state["run_seed"] = None

    def after_the_start_hooks(self, flags: Flags) -> None:
        trainer, position = self._trainer, self.position
        trainer.num_sanity_val_steps = self._sanity_steps  # type: ignore[attr-defined]
        if not self._is_reseeded and (reasons := list(self._reasons_not_to_be_exact())):
            warn(f"Resuming from {trainer.ckpt_path} may not be exact: {'; '.join(reasons)}.")
        restore_dtypes(trainer, self._optimizer_states, self._has_same_precision)
        self._optimizer_states = []
        if position["point"] is None:
            return
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, stock.GradientAccumulationScheduler):  # it acts only as an epoch starts
                callback.on_train_epoch_start(trainer, trainer.lightning_module)
        flags.set(position["switches"])
        loaders.load_states(trainer, self._loader_states, self._mine["loaders"])
        if position["last_reload"] is not None:
            loop.set_last_reload(trainer, position["last_reload"])
        self.restore_rank()

    def restore_rank(self) -> None:
        restore_rank(self._trainer, self.position["ranks"], with_random_state=not self._is_reseeded)

    def before_an_open_epoch(self, restart_loaders: Callable[[], object]) -> None:
        loaders.go_on_in_the_epoch(self._trainer, self._mine["loaders"], restart_loaders)

    def _reasons_not_to_be_exact(self) -> Iterator[str]:
        trainer, position = self._trainer, self.position
        if position["point"] is None:
            yield "it was not saved by a TemplateCheckpoint of 0.2 or later, so it may be from the middle of a step"
            return
        if len(position["ranks"]) != trainer.world_size:
            lost = ", and the gradients of its unfinished step are lost" if position["is_in_a_window"] else ""
            yield f"it was saved by {len(position['ranks'])} processes and is resumed by {trainer.world_size}{lost}"
        elif position["is_in_a_window"] and position["ranks"][0]["gradients"] is None:
            yield "it was saved in an accumulation window, without the sharded gradients so far"
        if trainer.world_size > 2 and trainer.strategy.root_device.type == "cpu":
            yield "more than two processes add up the gradients of a first step in another order"
        yield from loaders.reasons_not_to_be_exact(trainer, self._mine["loaders"], position["is_epoch_open"])
        if lost_means := position.get("epoch_means"):
            yield f"this epoch's mean of {', '.join(lost_means)} (`on_epoch=True`) covers only the batches that remain"
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            yield from (
                f"{kind.__name__} {why}" for kind, why in _INEXACT_CALLBACKS.items() if isinstance(callback, kind)
            )
