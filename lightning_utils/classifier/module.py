"""A LightningModule for image classification."""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.parsing import collect_init_args
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LambdaLR, LRScheduler, OneCycleLR, ReduceLROnPlateau
from torchmetrics import MetricCollection

from lightning_utils._common.arguments import real_number, whole_number
from lightning_utils._common.batches import CropBatch, images_of, scores_over_views
from lightning_utils._common.checks import PendingChecks
from lightning_utils._common.errors import UsageError, WrongTypeError, warn
from lightning_utils._common.progress import run_progress
from lightning_utils._common.scores import scores_of
from lightning_utils._lightning.loop import batches_done
from lightning_utils.attacks.base import Attack, run_attack
from lightning_utils.attacks.gradient import weakened
from lightning_utils.binary.bop import ModelParameters
from lightning_utils.binary.helpers import binary_parameter_groups
from lightning_utils.metrics.counts import checked_labels
from lightning_utils.metrics.loss import MeanLoss
from lightning_utils.metrics.topk import TopKAccuracy
from lightning_utils.models.normalize import NormalizeByChannelMeanStd, normalizes
from lightning_utils.objectives import Objective
from lightning_utils.schedules import Schedule

_NEVER = 2**62  # a scheduler's `frequency`, in epochs, at which Lightning never steps it
_IGNORED_LABEL = -100  # the label that `cross_entropy` skips


def _arguments_not_to_save(frame: Any) -> list[str]:
    """The arguments that would make a checkpoint unloadable: live objects, and what a subclass does not take."""
    levels = collect_init_args(frame, [], classes=(ImageClassifier,))
    ours, given = levels[0], levels[-1]
    objects = ["net", "optimizer", "lr_scheduler", "attack", "objective"]
    passed_on = {id(ours[name]) for name in objects if ours[name] is not None}
    live = [
        k for k, v in given.items() if isinstance(v, nn.Module | Attack | Schedule | Objective) or id(v) in passed_on
    ]
    return [*objects, *live, *(name for level in levels for name in level if name not in given)]


def _lacks_its_length(make: Callable) -> bool:
    """Whether a scheduler takes `total_steps` or `epochs`, as OneCycleLR does, and has been given neither."""
    defaults = {name: parameter.default for name, parameter in inspect.signature(make).parameters.items()}
    options = defaults | getattr(make, "keywords", {})  # the command line's partial has no signature of its own
    return all(options.get(name, 0) is None for name in ("total_steps", "epochs"))


def _check_objective(objective: object, label_smoothing: float, has_warmup_without_attack: bool) -> None:
    if not callable(objective) or isinstance(objective, type):
        raise WrongTypeError(f"`objective` must be a callable (model, images, labels) -> loss, got {objective!r}.")
    if label_smoothing:
        raise UsageError("`label_smoothing` is for the cross-entropy, which `objective` replaces. Leave one out.")
    if has_warmup_without_attack:
        raise UsageError("`attack_warmup_epochs` is for the classifier's own `attack`, and not for an objective's.")


class ImageClassifier(LightningModule):
    """Train `net`, and log `train_loss` and the `val_` and `test_` `loss`, `top1` and `top5`.

    `forward` maps images `(N, C, H, W)` to scores `(N, num_classes)`. It normalizes the images first, so that inputs
    and attack budgets are in pixel units.

    Args:
        net: A network from images to scores. It may return them as `logits` of a mapping or an object, or first in a
            tuple.
        num_classes: The number of scores.
        mean: Each channel's mean. Leave it out, with `std`, if the images come normalized.
        std: Each channel's standard deviation.
        optimizer: Makes the optimizer from the parameters.
        lr_scheduler: A schedule that spans the run, such as CosineSchedule, or what makes one of torch's
            schedulers from the optimizer. By default the rate is constant.
        lr_interval: When one of torch's schedulers steps. By default OneCycleLR and CyclicLR do at each
            step, and the others at each epoch.
        label_smoothing: The share of the training target that is spread over all classes.
        attack: Train on the images that this attack returns.
        attack_warmup_epochs: Raise the attack's budget linearly from zero over this many epochs.
        binary_group: Give the binary weights an optimizer group with these options, such as `{"weight_decay": 0.0}`.
            The options that it leaves out are the optimizer's.
        objective: What training minimizes in place of the cross-entropy: `Distillation`, `TRADES`, or any callable
            `(model, images, labels) -> loss`. Validation and test report the cross-entropy all the same.

    >>> from functools import partial
    >>> from lightning_utils.models import ConvNet
    >>> from lightning_utils.schedules import CosineSchedule
    >>> sgd = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
    >>> model = ImageClassifier(ConvNet(), num_classes=10, optimizer=sgd, lr_scheduler=CosineSchedule())
    >>> model(torch.rand(2, 3, 32, 32)).shape
    torch.Size([2, 10])
    """

    __jit_unused_properties__ = [*LightningModule.__jit_unused_properties__, "_pending_checks"]  # noqa: RUF012

    def __init__(
        self,
        net: nn.Module,
        num_classes: int,
        *,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        optimizer: Callable[[Iterable], Optimizer] = torch.optim.Adam,
        lr_scheduler: Schedule | Callable[[Optimizer], LRScheduler] | None = None,
        lr_interval: Literal["step", "epoch"] | None = None,
        label_smoothing: float = 0.0,
        attack: Attack | Callable | None = None,
        attack_warmup_epochs: float = 0.0,
        binary_group: dict[str, Any] | None = None,
        objective: Objective | Callable | None = None,
    ) -> None:
        super().__init__()
        if (mean is None) != (std is None):
            raise UsageError("Pass both `mean` and `std`, or neither.")
        if not callable(optimizer):
            raise WrongTypeError(
                "`optimizer` must make an optimizer, as `functools.partial(torch.optim.SGD, lr=0.1)` does."
            )
        if lr_interval not in (None, "step", "epoch"):
            raise UsageError(f'`lr_interval` must be "step" or "epoch", got {lr_interval!r}.')
        if objective is not None:
            _check_objective(objective, label_smoothing, bool(attack_warmup_epochs) and attack is None)
        self.normalize: nn.Module = nn.Identity()
        if mean is not None and std is not None:
            if normalizes(net):
                raise UsageError(
                    "`net` has a normalization layer, so `mean` and `std` would normalize twice. Leave them out."
                )
            self.normalize = NormalizeByChannelMeanStd(mean, std)
            mean, std = self.normalize.mean.tolist(), self.normalize.std.tolist()
        self.net = net
        # The arguments are rebound to plain types, which `save_hyperparameters` reads and `weights_only` can load.
        self.num_classes = num_classes = whole_number("num_classes", num_classes)
        self.label_smoothing = label_smoothing = real_number("label_smoothing", label_smoothing, 1)
        self.attack_warmup_epochs = attack_warmup_epochs = real_number("attack_warmup_epochs", attack_warmup_epochs)
        self.attack, self.objective = attack, objective
        if binary_group is not None:
            binary_group = {name: x.tolist() if isinstance(x, np.generic) else x for name, x in binary_group.items()}
        self._binary_group = binary_group
        self._make_optimizer, self._lr_scheduler, self._lr_interval = optimizer, lr_scheduler, lr_interval
        self.save_hyperparameters(ignore=_arguments_not_to_save(inspect.currentframe()))
        if "_instantiator" in self.hparams:  # LightningCLI describes those objects in plain dicts
            self.save_hyperparameters()
        self.hparams.update({k: v.tolist() for k, v in self.hparams.items() if isinstance(v, np.ndarray | np.generic)})

        metrics = MetricCollection({f"top{k}": TopKAccuracy(num_classes, k) for k in (1, 5)})
        self.val_metrics, self.test_metrics = metrics.clone("val_"), metrics.clone("test_")
        self.val_loss, self.test_loss = MeanLoss(), MeanLoss()
        self._range_checked = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name in ("_binary_group", "objective"):  # which a module that 0.1 pickled lacks
            setattr(self, name, getattr(self, name, None))

    def forward(self, images: Tensor) -> Tensor:
        output = self.net(self.normalize(images))
        if not torch.jit.is_scripting():
            return scores_of(output)
        # A script compiles only the branch for the type that the network has.
        elif isinstance(output, Tensor):
            return output
        elif torch.jit.isinstance(output, dict[str, Tensor]):
            return output["logits"]
        else:  # A script cannot ask whether a tuple has names, so a plain one is left to `method="trace"`.
            return output.logits

    def _check_range(self, images: Tensor) -> None:
        # Our DataModules refuse to normalize twice. Other data is judged by its first batch.
        if not self._range_checked and isinstance(self.normalize, NormalizeByChannelMeanStd):
            self._range_checked = True
            if images.amin() < -0.4:
                warn(
                    f"The images reach {images.amin():.2f}, as if they were normalized already, and ImageClassifier "
                    "would normalize them twice. If so, leave out its `mean` and `std`."
                )

    def _scores(self, images: Tensor) -> Tensor:
        self._check_range(images)
        scores = scores_of(self(images))
        if scores.shape[1:] != (self.num_classes,):
            raise UsageError(
                f"`net` gives scores of shape {tuple(scores.shape)}, but `num_classes` is {self.num_classes}."
            )
        return scores.to(torch.promote_types(scores.dtype, torch.float32))

    @cached_property
    def _pending_checks(self) -> PendingChecks:
        return PendingChecks()

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        images, labels = batch[:2]
        if not (labels.is_cpu or labels.is_cuda or labels.is_floating_point()):
            with self._pending_checks.collecting():  # Apple's cross-entropy takes any label in silence
                checked_labels("labels", labels.masked_fill(labels == _IGNORED_LABEL, 0), self.num_classes)
        if self.attack is not None:
            epochs = self.current_epoch + (batch_idx + 1) / self.trainer.num_training_batches
            fraction = epochs / self.attack_warmup_epochs if self.attack_warmup_epochs else 1.0
            with self._pending_checks.collecting():
                images = run_attack(weakened(self.attack, fraction), self, images, labels)
        loss = self._training_loss(images, labels)
        # With `prog_bar=True`, Lightning would wait for the device at every step, even if no bar is shown.
        self.log("train_loss", loss, prog_bar=loss.is_cpu, batch_size=len(images))
        if not loss.is_cpu and self._trainer is not None:
            self._read_from_device(loss, batch_idx)
        return loss

    def _training_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        if self.objective is None:
            return functional.cross_entropy(self._scores(images), labels, label_smoothing=self.label_smoothing)
        self._check_range(images)
        with self._pending_checks.collecting():
            loss = self.objective(self, images, labels)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise WrongTypeError(f"`objective` must return the batch's loss as a tensor of one number, got {got}.")
        return loss

    def _read_from_device(self, loss: Tensor, batch_idx: int) -> None:
        """Make the pending checks at both ends of an epoch, and show the loss there and as often as it is logged."""
        trainer = self.trainer
        at_an_end = batch_idx in (0, trainer.num_training_batches - 1)
        if at_an_end:
            self._pending_checks.run()
        interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
        is_logged = interval and (batch_idx + 1) % (interval * trainer.accumulate_grad_batches) == 0
        if trainer.progress_bar_callback is not None and (at_an_end or is_logged):
            trainer.progress_bar_metrics["train_loss"] = loss.item()

    def on_train_epoch_end(self) -> None:
        self._pending_checks.run()  # some are left if the epoch was cut short, or its length was unknown

    def validation_step(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        self._evaluate(batch, self.val_metrics, self.val_loss)

    def test_step(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        self._evaluate(batch, self.test_metrics, self.test_loss)

    def _evaluate(self, batch: Sequence[Tensor], metrics: MetricCollection, loss: MeanLoss) -> None:
        labels, crops = batch[1], batch[0].shape[1] if isinstance(batch, CropBatch) else 1
        images = batch[0].flatten(0, 1) if crops > 1 else batch[0]
        # A rank gets an empty batch when there are fewer images than ranks, and not every network takes one.
        scores = self._scores(images if len(images) else images.new_zeros(1, *images.shape[1:]))[: len(images)]
        scores = scores.view(-1, crops, self.num_classes).sum(1) if crops > 1 else scores
        metrics.update(scores, labels)
        # Off the CPU the metrics report a label that is no class later, and the loss must not trip over it first.
        labels = labels if labels.is_cpu else labels.clamp(0, self.num_classes - 1)
        loss.update(functional.cross_entropy(scores / crops if crops > 1 else scores, labels, reduction="none"))
        self.log_dict(metrics, prog_bar=True)
        self.log(f"{metrics.prefix}loss", loss)

    def on_validation_epoch_start(self) -> None:
        self._pending_checks.run()
        # Lightning resets them after an epoch, but not after an interrupted one.
        self.val_metrics.reset()
        self.val_loss.reset()

    def on_test_epoch_start(self) -> None:
        self.test_metrics.reset()
        self.test_loss.reset()

    def predict_step(self, batch: Tensor | Sequence[Tensor], batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """Return the scores (logits) of the images. Those of an image's crops are summed."""
        return scores_over_views(self, batch, images_of(batch))[0]

    def configure_optimizers(self) -> Any:
        optimizer, make = self._optimizer(), self._lr_scheduler
        if make is None:
            return optimizer
        if isinstance(make, Schedule):
            spanning = LambdaLR(optimizer, partial(self._next_factor, make))
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": spanning, "interval": "step"}}
        scheduler = make(optimizer, **({"total_steps": self._total_steps()} if _lacks_its_length(make) else {}))
        interval = self._lr_interval or ("step" if isinstance(scheduler, OneCycleLR | CyclicLR) else "epoch")
        config: dict[str, Any] = {"scheduler": scheduler, "interval": interval}
        if isinstance(scheduler, ReduceLROnPlateau):
            # Lightning can count only epochs or batches, so for any other rhythm `on_validation_end` steps it.
            epochs = self.trainer.check_val_every_n_epoch if interval == "epoch" else None
            config.update(monitor="val_loss", interval="epoch", frequency=epochs or _NEVER)
        return {"optimizer": optimizer, "lr_scheduler": config}

    def on_train_start(self) -> None:
        trainer, data = self.trainer, getattr(self.trainer, "datamodule", None)
        on_plateau = any(
            config.reduce_on_plateau and config.monitor == "val_loss" for config in trainer.lr_scheduler_configs
        )
        if on_plateau and (not trainer.enable_validation or (data is not None and data.val_dataloader() == [])):
            raise UsageError(
                "ReduceLROnPlateau follows `val_loss`, but this run does not validate. Give it validation data, with "
                "`val_split` and `limit_val_batches` above 0, or choose a schedule such as CosineSchedule."
            )

    def on_validation_end(self) -> None:
        trainer = self.trainer
        for config in trainer.lr_scheduler_configs if trainer.state.fn == "fit" and not trainer.sanity_checking else ():
            if config.frequency == _NEVER:
                self.lr_scheduler_step(config.scheduler, trainer.callback_metrics["val_loss"])

    def _optimizer(self) -> Optimizer:
        if self._binary_group is None:
            return self._make_optimizer(ModelParameters(self))
        real, binary = binary_parameter_groups(self)
        optimizer = self._make_optimizer([real, {**self._binary_group, "params": binary["params"], "binary": True}])
        # A group takes any key, and the optimizer would ignore one that it does not know.
        if unknown := self._binary_group.keys() - optimizer.defaults.keys():
            raise UsageError(
                f"`binary_group` has {sorted(unknown)}, but the options of {type(optimizer).__name__} are "
                f"{sorted(optimizer.defaults)}."
            )
        return optimizer

    def _next_factor(self, schedule: Schedule, steps_taken: int) -> float:
        """The factor at the middle of the next step, so that neither the first nor the last has rate 0."""
        trainer = self.trainer
        if not steps_taken:
            return schedule.factor(min((trainer.global_step + 0.5) / self._total_steps(), 1.0))
        steps_in_epoch = (batches_done(trainer) - 1) // trainer.accumulate_grad_batches + 1
        return schedule.factor(run_progress(trainer, steps_in_epoch, ahead=0.5) or 0.0)

    def _total_steps(self) -> int:
        total = self.trainer.estimated_stepping_batches
        if not 0 <= total < math.inf:
            raise UsageError("A schedule that spans the run needs its length: set `max_epochs` or `max_steps`.")
        return max(int(total), 1)
