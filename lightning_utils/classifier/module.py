"""A LightningModule for image classification."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchmetrics import MetricCollection

from lightning_utils._common.arguments import real_number, whole_number
from lightning_utils._common.batches import CropBatch, Served, images_of, scores_over_views, served_by
from lightning_utils._common.checks import PendingChecks
from lightning_utils._common.errors import UsageError, WrongTypeError
from lightning_utils._common.plain import plain
from lightning_utils._common.scores import scores_of
from lightning_utils._lightning.modules import is_built_from_a_config
from lightning_utils.attacks.base import Attack, run_attack
from lightning_utils.attacks.gradient import weakened
from lightning_utils.checkpoints.description import KEY, Description, remember
from lightning_utils.checkpoints.networks import networks_in_model
from lightning_utils.checkpoints.state import put_inputs, put_notes
from lightning_utils.checkpoints.trained_on import marks_of
from lightning_utils.classifier import optimization
from lightning_utils.classifier.arguments import arguments_not_to_save, check_objective
from lightning_utils.classifier.modes import Modes
from lightning_utils.classifier.optimization import TimmScheduler, with_plain_options
from lightning_utils.data.preparation import prepared
from lightning_utils.metrics.counts import checked_labels
from lightning_utils.metrics.loss import MeanLoss
from lightning_utils.metrics.topk import TopKAccuracy
from lightning_utils.models.normalize import NormalizeByChannelMeanStd, normalizes, refuse_to_normalize_twice
from lightning_utils.objectives import Objective
from lightning_utils.runs.describe import DescribeRun
from lightning_utils.runs.settings import layers_without_weights
from lightning_utils.schedules import Schedule

_IGNORED_LABEL = -100  # the label that `cross_entropy` skips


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
        lr_scheduler: A schedule that spans the run, such as CosineSchedule, or what makes a scheduler of torch,
            timm or transformers from the optimizer. By default the rate is constant.
        lr_interval: When such a scheduler steps. By default those that count steps, such as OneCycleLR, do at each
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

    __jit_unused_properties__ = [  # noqa: RUF012
        *LightningModule.__jit_unused_properties__,
        *("_pending_checks", "_attached", "_served", "class_names"),
    ]
    _preparation = None  # of the last `fit` or file, as a Preparation

    def __init__(
        self,
        net: nn.Module,
        num_classes: int,
        *,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        optimizer: Callable[[Iterable], Optimizer] = torch.optim.Adam,
        lr_scheduler: Schedule | Callable[[Optimizer], LRScheduler | TimmScheduler] | None = None,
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
        if lr_interval == "epoch" and isinstance(lr_scheduler, Schedule):
            raise UsageError(f"{type(lr_scheduler).__name__} changes the rate at each step. Leave `lr_interval` out.")
        if objective is not None:
            check_objective(objective, label_smoothing, bool(attack_warmup_epochs) and attack is None)
        self.normalize: nn.Module = nn.Identity()
        if mean is not None and std is not None:
            if normalizes(net):
                raise UsageError(
                    "`net` has a normalization layer, so `mean` and `std` would normalize twice. Leave them out."
                )
            self.normalize = NormalizeByChannelMeanStd(mean, std)
            mean, std = self.normalize.mean.tolist(), self.normalize.std.tolist()
        self.net = net
        # The arguments are rebound to plain types, which `save_hyperparameters` reads for the loggers.
        self.num_classes = num_classes = whole_number("num_classes", num_classes)
        self.label_smoothing = label_smoothing = real_number("label_smoothing", label_smoothing, 1)
        self.attack_warmup_epochs = attack_warmup_epochs = real_number("attack_warmup_epochs", attack_warmup_epochs)
        self.attack, self.objective = attack, objective
        self._binary_group, self._lr_interval = plain(binary_group), lr_interval
        self._make_optimizer, self._lr_scheduler = with_plain_options(optimizer), with_plain_options(lr_scheduler)
        self.save_hyperparameters(ignore=arguments_not_to_save(inspect.currentframe(), ImageClassifier))
        if is_built_from_a_config(self.hparams):
            self.save_hyperparameters()
        self.hparams.update(plain(dict(self.hparams)))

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

    @property
    def class_names(self) -> list[str] | None:
        """The name of each score, if they are known from the last `fit` or from the file that was loaded."""
        return vars(self).get("_class_names") or (self._preparation and list(self._preparation.class_names))

    @class_names.setter
    def class_names(self, names: list[str]) -> None:
        self._class_names = names

    def prepare(self, image: Image.Image) -> Tensor:
        """Return an image as `(C, H, W)`: decoded, resized and normalized as the test images of its training were."""
        return prepared(image, self._preparation).to(self.device).type(self.dtype)

    def _check_range(self, images: Tensor) -> None:
        # Our DataModules refuse to normalize twice. Other data is judged by its first batch.
        if not self._range_checked and isinstance(self.normalize, NormalizeByChannelMeanStd):
            refuse_to_normalize_twice(images, self.normalize, "ImageClassifier's `mean` and `std`")
            self._range_checked = True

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

    @property
    def _attached(self) -> Trainer | None:
        with suppress(RuntimeError):
            return self.trainer
        return None

    @property
    def _served(self) -> Served | None:
        """How the training images come, for an attack or an objective."""
        return served_by(getattr(self._attached, "train_dataloader", None))

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        images, labels = batch[:2]
        if not (labels.is_cpu or labels.is_cuda or labels.is_floating_point()):
            with self._pending_checks.collecting():  # Apple's cross-entropy takes any label in silence
                checked_labels("labels", labels.masked_fill(labels == _IGNORED_LABEL, 0), self.num_classes)
        if self.attack is not None:
            epochs = self.current_epoch + (batch_idx + 1) / self.trainer.num_training_batches
            fraction = epochs / self.attack_warmup_epochs if self.attack_warmup_epochs else 1.0
            with self._pending_checks.collecting():
                images = run_attack(weakened(self.attack, fraction), self, images, labels, self._served)
        loss = self._training_loss(images, labels)
        # With `prog_bar=True`, Lightning would wait for the device at every step, even if no bar is shown.
        self.log("train_loss", loss, prog_bar=loss.is_cpu, batch_size=len(images))
        if not loss.is_cpu and self._attached is not None:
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
        optimizer = optimization.optimizer_for(self, self._make_optimizer, self._binary_group)
        if self.attack_warmup_epochs and self.attack is None:
            raise UsageError("`attack_warmup_epochs` is for an `attack`. Pass one, or set it to 0.")
        if self._lr_scheduler is None and self._lr_interval is not None:
            raise UsageError("`lr_interval` is for an `lr_scheduler`. Pass one, or leave it out.")
        if self._lr_scheduler is None:
            return optimizer
        config = optimization.scheduler_config(self._lr_scheduler, optimizer, self._lr_interval, self)
        return {"optimizer": optimizer, "lr_scheduler": config}

    def on_train_start(self) -> None:
        optimization.check_plateau_has_a_loss(self.trainer)

    def on_validation_end(self) -> None:
        for scheduler in optimization.stepped_by_each_validation(self.trainer):
            self.lr_scheduler_step(scheduler, self.trainer.callback_metrics["val_loss"])

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if hasattr(scheduler, "step_update"):
            optimization.step_timms(scheduler, self.trainer, metric)
        else:
            super().lr_scheduler_step(scheduler, metric)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        optimizers = getattr(self._attached, "optimizers", [])
        if any(getattr(optimizer, "is_second_order", False) for optimizer in optimizers):  # as timm marks Adahessian
            kwargs = {"create_graph": True, **kwargs}
        super().backward(loss, *args, **kwargs)

    def configure_callbacks(self) -> Sequence[Callback]:
        present = set(map(type, getattr(self._attached, "callbacks", [])))
        return [kind() for kind in (Modes, DescribeRun) if kind not in present]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Callbacks are not asked for a file of weights alone.
        if KEY not in checkpoint:
            checkpoint[KEY] = Description.to_store(self).stored()
        for modes in (each for each in getattr(self._attached, "callbacks", []) if isinstance(each, Modes)):
            modes.on_save_checkpoint(self.trainer, self, checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        description = Description.find(checkpoint, checkpoint.get("state_dict", {}))
        description.check_network(self, "The checkpoint")
        if "state_dict" in checkpoint:
            put_inputs(self, checkpoint["state_dict"])
        put_notes(self, description)
        self._preparation = description.data
        remember(self, description, marks_of(self, checkpoint.get("state_dict", {})))

    def _settings(self) -> dict[str, Any]:
        """What decides the weights, beside the hyperparameters. Those of a config may describe `net` further."""
        net = self.hparams.get("net")
        options = {**net.get("init_args", {}), **net.get("dict_kwargs", {})} if isinstance(net, dict) else {}
        options |= networks_in_model(self.net).get("", {}).get("arguments", {})
        return {
            "net": type(getattr(self.net, "_orig_mod", self.net)).__name__,
            **{f"net.{name}": value for name, value in options.items()},
            "net.layers_without_weights": layers_without_weights(self.net),
            "lr_scheduler": self._lr_scheduler,
            "attack": self.attack,
            "objective": self.objective,
        }
