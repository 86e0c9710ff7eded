"""Robust accuracy for any classifier."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader, rank_zero_info
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from lightning_utils._common.arguments import whole_number
from lightning_utils._common.batches import Served, images_and_labels, served_by
from lightning_utils._common.checks import PendingChecks, check_range
from lightning_utils._common.devices import seeded
from lightning_utils._common.errors import UsageError, WrongTypeError, warn
from lightning_utils._common.monitors import refuse_to_keep_the_worst
from lightning_utils._common.requirements import refuse_mixed_imports
from lightning_utils._common.scores import as_logits, scores_of
from lightning_utils.attacks import PGD, AdvertorchAttack, AutoAttack
from lightning_utils.attacks.base import Attack, have_one_budget, run_attack
from lightning_utils.attacks.masking import (
    ADD_SQUARE,
    check_no_binary_activations,
    check_plain_cross_entropy,
    collecting_doubts,
)
from lightning_utils.callbacks.spread import SpreadSample
from lightning_utils.metrics.topk import is_right


class AdversarialEvaluation(Callback):
    """Log `val_<name>_top1` and `test_<name>_top1`: the fraction of images that are right both clean and attacked.

    The module's `forward` must map images to scores. Batches are `(images, labels, ...)`, or dicts with keys such as
    "image" and "label". The images lie in [0, 1], unless one of our DataModules has normalized them.

    In `test`, a figure that is known to overstate robustness is refused. In validation it gets a warning.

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
        self._served: list[Served | None] = []
        # In a test: why the attack's gradients mislead, and for each dataloader and batch which images withstood it.
        self._doubts: list[str] = []
        self._withstood: list[list[Tensor]] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        refuse_mixed_imports(self, trainer)
        names = [other.name for other in trainer.callbacks if isinstance(other, AdversarialEvaluation)]  # type: ignore[attr-defined]
        if names.count(self.name) > 1:
            raise UsageError(f"Two AdversarialEvaluation callbacks are called {self.name!r}. Give each its own `name`.")
        if not is_overridden("forward", pl_module):
            raise WrongTypeError(
                f"AdversarialEvaluation needs {type(pl_module).__name__} to have a `forward` from images to scores."
            )
        if stage == "fit":
            refuse_to_keep_the_worst(trainer, lambda name: name.partition("/")[0] == f"val_{self.name}_top1")

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loaders = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        self._reset(trainer.val_dataloaders, pl_module.device)
        if trainer.state.fn == "fit" and (limit := self.max_val_batches) is not None:
            self._samples = [SpreadSample(limit, count) if limit < count else None for count in loaders]

    def on_test_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._reset(trainer.test_dataloaders, pl_module.device)

    def _reset(self, loaders: Any, device: torch.device) -> None:
        combined = loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders, "sequential")
        self._served = [served_by(loader) for loader in combined.flattened]
        self._counts = [torch.zeros(4, dtype=torch.long, device=device) for _ in self._served]
        self._samples, self._withstood = [None for _ in self._served], [[] for _ in self._served]
        self._checks, self._doubts = PendingChecks(), []

    @property
    def _refusal(self) -> str:
        return f"test_{self.name}_top1 would be too high, so it is not logged."

    @property
    def _needs_gradients(self) -> bool:
        return getattr(self.attack, "needs_gradients", True)

    def _helpers(self, trainer: Trainer) -> list["AdversarialEvaluation"]:
        """The evaluations beside this one whose attacks need no gradients and, as far as is known, have its budget."""
        others = [x for x in trainer.callbacks if isinstance(x, AdversarialEvaluation) and not x._needs_gradients]  # type: ignore[attr-defined]
        return [other for other in others if have_one_budget(other.attack, self.attack)]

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
        with seeded(seed, images.device), self._checks.collecting(), self._judging(trainer):
            with trainer.precision_plugin.forward_context():
                before = scores_of(pl_module(images))
                if trainer.testing and batch_idx == 0 and getattr(self.attack, "noise_draws", 1) == 1:
                    self._refuse_noise(before, scores_of(pl_module(images)))
            # Outside autocast: coarse gradients would weaken the attack.
            attacked = run_attack(self.attack, pl_module, images, labels, self._served[loader])
            check_range(attacked.isnan().any().float(), self._verify_no_nan)
            with trainer.precision_plugin.forward_context():
                after = scores_of(pl_module(attacked))
            was_right = is_right(before, labels)
            robust, change = was_right & is_right(after, labels), _margin(after, labels) - _margin(before, labels)
            if self._needs_gradients and not isinstance(self.attack, PGD | AdvertorchAttack):
                check_plain_cross_entropy(before, robust, undoes_softmax=isinstance(self.attack, AutoAttack))
            if self._needs_gradients and not isinstance(self.attack, Attack):  # an `Attack` checks that itself
                check_no_binary_activations(pl_module)
            if batch_idx == 0:  # most mistakes show at once, and an attack on all batches may take hours
                self._checks.run()
        if trainer.testing:
            self._withstood[loader].append(robust)
        kinds = [torch.ones_like(robust), robust, was_right & (change < 0), was_right & (change > 0)]
        self._counts[loader] += torch.stack(kinds).sum(1).to(pl_module.device)

    @contextmanager
    def _judging(self, trainer: Trainer) -> Iterator[None]:
        """In a test, a doubt about the gradients is a refusal, unless an attack that needs none runs too."""
        with collecting_doubts(self._doubts) if trainer.testing else nullcontext():
            yield
        is_covered = not self._needs_gradients or self._helpers(trainer)
        if doubts := [each for each in self._doubts if not (is_covered and each.endswith(ADD_SQUARE))]:
            causes = [each.removesuffix(f" {ADD_SQUARE}") for each in doubts]
            remedy = f" {ADD_SQUARE}" if causes != doubts else ""
            raise UsageError(" ".join([self._refusal, *causes]) + remedy)

    def _refuse_noise(self, scores: Tensor, again: Tensor) -> None:
        if (scores - again).abs().amax() > 1e-3 * scores.abs().amax():
            raise UsageError(
                f"{self._refusal} The model draws noise: it gives the same images other scores each time, so an attack "
                "must average over that. Use `PGD(noise_draws=20)`, or turn the noise off in eval mode."
            )

    def _verify_no_nan(self, _: float, has_nan: float) -> None:
        if has_nan:
            raise UsageError(f"{self.attack!r} returned images with NaN, so robust accuracy has no meaning.")

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for loader, sample in enumerate(self._samples):
            if sample is not None:
                for part in sample.rest():
                    self._attack(trainer, pl_module, *part, -1, loader)
        with self._judging(trainer):
            self._checks.run()
        if self._needs_gradients and _on_any_rank(trainer, self._doubts):
            for helper in self._helpers(trainer):
                rank_zero_info(
                    f"Gradients mislead here, so test_{self.name}_top1 counts only images that withstand "
                    f"{helper.name} too."
                )
                for counts, ours, theirs in zip(self._counts, self._withstood, helper._withstood, strict=True):
                    ours[:] = map(torch.logical_and, ours, theirs)
                    counts[1] = sum(each.sum() for each in ours)
        counts = trainer.strategy.reduce(torch.stack(self._counts), reduce_op="sum")
        for index, (total, robust, harmed, helped) in enumerate(counts.tolist()):
            suffix = f"/dataloader_idx_{index}" if len(counts) > 1 else ""
            name = f"{'test' if trainer.testing else 'val'}_{self.name}_top1{suffix}"
            if robust and not trainer.sanity_checking:
                self._check_effect(trainer, name, harmed, helped)
            if total:
                pl_module.log(name, robust / total, prog_bar=True, sync_dist=True, add_dataloader_idx=False)

    def _check_effect(self, trainer: Trainer, name: str, harmed: int, helped: int) -> None:
        """AutoAttack and the attacks that need no gradient return an image unchanged where they fail."""
        may_do_nothing = isinstance(self.attack, AutoAttack) or not self._needs_gradients or self._doubts
        if getattr(self.attack, "eps", None) == 0 or (helped <= harmed and (harmed or may_do_nothing)):
            return
        message = (
            f"{self.attack!r} {'helps the model on more images than it harms' if helped else 'harms no image'}, so "
            f"{name} says nothing of robustness. Check its budget, and that it leads away from the labels that it gets."
        )
        is_beyond_chance = helped - harmed >= 3 * math.sqrt(helped + harmed)
        if trainer.testing and not may_do_nothing and is_beyond_chance:
            raise UsageError(message)
        warn(message)

    on_test_epoch_end = on_validation_epoch_end


def _on_any_rank(trainer: Trainer, found: object) -> bool:
    return trainer.testing and trainer.strategy.reduce_boolean_decision(bool(found), all=False)


def _margin(scores: Tensor, labels: Tensor) -> Tensor:
    """By how much each label's score exceeds all others together. Unlike the loss, it does not saturate."""
    logits, own = as_logits(scores), labels.long().clamp(0, scores.shape[1] - 1)[:, None]
    return logits.gather(1, own)[:, 0] - logits.scatter(1, own, -torch.inf).logsumexp(1)
