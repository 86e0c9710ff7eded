"""Robust accuracy for any classifier."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from lightning_utils._common.arguments import whole_number
from lightning_utils._common.batches import images_and_labels
from lightning_utils._common.checks import PendingChecks, check_range
from lightning_utils._common.devices import seeded
from lightning_utils._common.errors import UsageError, WrongTypeError, warn
from lightning_utils._common.requirements import refuse_mixed_imports
from lightning_utils._common.scores import are_probabilities, as_logits, scores_of
from lightning_utils.attacks.base import Attack, run_attack
from lightning_utils.attacks.masking import verify_no_softmax, warn_of_binary_activations
from lightning_utils.callbacks.spread import SpreadSample
from lightning_utils.metrics.topk import is_right


class AdversarialEvaluation(Callback):
    """Log `val_<name>_top1` and `test_<name>_top1`: the fraction of images that are right both clean and attacked.

    The module's `forward` must map images in [0, 1] to scores. Batches are `(images, labels, ...)`, or dicts
    with keys such as "image" and "label".

    Args:
        attack: Any callable `(model, images, labels) -> images`.
        name: The middle of the logged names. Several of these callbacks need different ones.
        max_val_batches: During `fit`, attack only as many images on each rank as so many validation batches hold.
            They are spread over all batches, so that data that is sorted by class is sampled fairly.

    >>> from lightning.pytorch import Trainer
    >>> from lightning_utils.attacks import PGD
    >>> trainer = Trainer(callbacks=[AdversarialEvaluation(PGD("8/255", steps=10), max_val_batches=4)])
    """

    def __init__(self, attack: Attack | Callable, *, name: str = "robust", max_val_batches: int | None = None) -> None:
        if not callable(attack) or isinstance(attack, type):
            raise WrongTypeError(
                f"`attack` must be a callable (model, images, labels) -> images, such as PGD(), got {attack!r}."
            )
        self.attack, self.name = attack, name
        self.max_val_batches = None if max_val_batches is None else whole_number("max_val_batches", max_val_batches)
        # For each dataloader: all images, the robust ones, and right ones whose margin the attack lowered or raised.
        self._counts: list[Tensor] = []
        self._samples: list[SpreadSample | None] = []
        self._checks = PendingChecks()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        refuse_mixed_imports(self, trainer)
        names = [other.name for other in trainer.callbacks if isinstance(other, AdversarialEvaluation)]  # type: ignore[attr-defined]
        if names.count(self.name) > 1:
            raise UsageError(f"Two AdversarialEvaluation callbacks are called {self.name!r}. Give each its own `name`.")
        if not is_overridden("forward", pl_module):
            raise WrongTypeError(
                f"AdversarialEvaluation needs {type(pl_module).__name__} to have a `forward` from images to scores."
            )

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loaders = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        self._reset(len(loaders), pl_module.device)
        if trainer.state.fn == "fit" and (limit := self.max_val_batches) is not None:
            self._samples = [SpreadSample(limit, count) if limit < count else None for count in loaders]

    def on_test_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._reset(len(trainer.num_test_batches), pl_module.device)

    def _reset(self, loaders: int, device: torch.device) -> None:
        self._counts = [torch.zeros(4, dtype=torch.long, device=device) for _ in range(loaders)]
        self._samples = [None] * loaders
        self._checks = PendingChecks()

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        images, labels = images_and_labels(batch, "AdversarialEvaluation")
        sample = self._samples[dataloader_idx]
        for part in [(images, labels)] if sample is None else sample.add(images, labels):
            self._attack(trainer, pl_module, *part, batch_idx, dataloader_idx)

    on_test_batch_end = on_validation_batch_end

    def _attack(
        self, trainer: Trainer, pl_module: LightningModule, images: Tensor, labels: Tensor, batch_idx: int, loader: int
    ) -> None:
        if not len(images):
            return
        # Random starts repeat from one evaluation to the next, and do not disturb the training's draws.
        seed = (torch.initial_seed() + batch_idx * trainer.world_size + trainer.global_rank) % 2**63
        with seeded(seed, images.device), self._checks.collecting():
            # Outside autocast: coarse gradients would weaken the attack.
            attacked = run_attack(self.attack, pl_module, images, labels)
            check_range(attacked.isnan().any().float(), self._verify_no_nan)
            with trainer.precision_plugin.forward_context():
                before, after = scores_of(pl_module(images)), scores_of(pl_module(attacked))
            if not isinstance(self.attack, Attack):  # an `Attack` makes these two checks itself
                check_range(are_probabilities(before).float(), verify_no_softmax)
                warn_of_binary_activations(pl_module)
            was_right = is_right(before, labels)
            robust, change = was_right & is_right(after, labels), _margin(after, labels) - _margin(before, labels)
        kinds = [torch.ones_like(robust), robust, was_right & (change < 0), was_right & (change > 0)]
        self._counts[loader] += torch.stack(kinds).sum(1).to(pl_module.device)
        if batch_idx == 0:  # most mistakes show at once, and an attack on all batches may take hours
            self._checks.run()

    def _verify_no_nan(self, _: float, has_nan: float) -> None:
        if has_nan:
            raise UsageError(f"{self.attack!r} returned images with NaN, so robust accuracy has no meaning.")

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for loader, sample in enumerate(self._samples):
            for part in sample.rest() if sample is not None else ():
                self._attack(trainer, pl_module, *part, -1, loader)
        self._checks.run()
        counts = trainer.strategy.reduce(torch.stack(self._counts), reduce_op="sum")
        for index, (total, robust, harmed, helped) in enumerate(counts.tolist()):
            suffix = f"/dataloader_idx_{index}" if len(counts) > 1 else ""
            name = f"{'test' if trainer.testing else 'val'}_{self.name}_top1{suffix}"
            if robust and (helped > harmed or not harmed) and not trainer.sanity_checking:
                warn(
                    f"{self.attack!r} {'helps the model on more images than it harms' if helped else 'harms no image'}"
                    f", so {name} may say nothing of robustness. Check its budget, and that it leads away from the "
                    "labels that it is given."
                )
            if total:
                pl_module.log(name, robust / total, prog_bar=True, sync_dist=True, add_dataloader_idx=False)

    on_test_epoch_end = on_validation_epoch_end


def _margin(scores: Tensor, labels: Tensor) -> Tensor:
    """By how much each label's score exceeds all others together. Unlike the loss, it does not saturate."""
    logits, own = as_logits(scores), labels.long().clamp(0, scores.shape[1] - 1)[:, None]
    return logits.gather(1, own)[:, 0] - logits.scatter(1, own, -torch.inf).logsumexp(1)
