"""What training does to the weights."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_utils._common.arguments import whole_number
from lightning_utils._common.errors import warn
from lightning_utils._common.requirements import refuse_mixed_imports
from lightning_utils.binary.training.distributed import gathered
from lightning_utils.binary.training.layers import Layers
from lightning_utils.binary.training.session import training_of
from lightning_utils.binary.training.weight import QuantizedWeight
from lightning_utils.scheme.detection import find_levels
from lightning_utils.scheme.layout import Layout


class WeightStatistics(Callback):
    """Log the size of each weight and of its gradient, and how the codes of quantized layers move.

    The names are `weight_min/`, `weight_max/`, `weight_mean/`, `grad_min/`, `grad_max/` and `grad_mean/`,
    all of magnitudes, followed by the parameter's name. A quantizer's parameters count as `LAYER.quantizer.NAME`, or as
    `LAYER.input_quantizer.NAME`. Quantized layers add `code_changes/`, the share of weights that are on another level
    than at the previous record, `sign_flips/`, the share that differs from it in being negative, zero or positive, and
    `zeros/`. If their quantizer has a `project_`, they add `at_clamp/`, the share of latent weights at or beyond 1.

    Args:
        every_n_steps: Record at every so many optimizer steps, before clipping and after any unscaling.

    >>> from lightning.pytorch import Trainer
    >>> trainer = Trainer(callbacks=[WeightStatistics(every_n_steps=10)])
    """

    def __init__(self, every_n_steps: int = 50) -> None:
        self.every_n_steps = whole_number("every_n_steps", every_n_steps)
        self._codes: dict[QuantizedWeight, tuple[Tensor, Tensor | None]] = {}
        self._record: dict[str, Tensor] = {}
        self._steps: dict[Optimizer, int] = {}
        self._seen: set[Optimizer] = set()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        refuse_mixed_imports(self, trainer)
        if stage == "fit" and not trainer.loggers:
            warn("WeightStatistics has no logger to write to, so its values reach only `trainer.callback_metrics`.")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._codes = {weight: _signs_and_codes(weight) for weight in _quantizing(pl_module)}
        # `global_step` counts the steps of all optimizers together, so each has a count of its own.
        self._steps = dict.fromkeys(trainer.optimizers, trainer.global_step // max(len(trainer.optimizers), 1))

    @torch.no_grad()
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if optimizer in self._seen:  # LBFGS comes here once for each evaluation
            return
        self._seen.add(optimizer)
        self._steps[optimizer] = self._steps.get(optimizer, 0) + 1
        if self._steps[optimizer] % self.every_n_steps:
            return
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        # Lightning unscales before this hook, except for fused optimizers, which do that as they step.
        scale = scaler.get_scale() if scaler is not None and optimizer.defaults.get("fused") else 1.0
        stepped = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        quantized = {weight.parameter: weight for weight in _quantizing(pl_module)}
        parameters = dict(pl_module.named_parameters())
        layers = _layers(pl_module)
        if layers is not None and layers.moment.started:
            for part in layers.parts:
                parameters.update(part.quantizer.named_parameters(f"{part.name}.{part.role}"))
        for name, weight in parameters.items():
            if weight not in stepped or name.rpartition(".")[2].startswith("bias") or not weight.numel():
                continue
            self._describe("weight", name, gathered(weight))
            if weight.grad is not None:
                self._describe("grad", name, gathered(weight.grad).to_dense().float() / scale)
            if weight in quantized:
                self._describe_levels(name, quantized[weight])

    def _describe_levels(self, name: str, weight: QuantizedWeight) -> None:
        previous = self._codes.get(weight, (None, None))  # there is none at the first record after `start`
        present = self._codes[weight] = _signs_and_codes(weight)
        for kind, before, now in zip(("sign_flips", "code_changes"), previous, present, strict=True):
            if before is not None and now is not None:
                self._record[f"{kind}/{name}"] = (now != before).float().mean()
        self._record[f"zeros/{name}"] = (present[0] == 0).float().mean()
        if weight.projects:
            self._record[f"at_clamp/{name}"] = (gathered(weight.parameter).abs() >= 1).float().mean()

    def _describe(self, kind: str, name: str, values: Tensor) -> None:
        magnitude = values.abs().float()
        for statistic, value in (("min", magnitude.min()), ("max", magnitude.max()), ("mean", magnitude.mean())):
            self._record[f"{kind}_{statistic}/{name}"] = value

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        record, self._record, self._seen = self._record, {}, set()
        if record:
            # `self.log` would reach the loggers only when the Trainer's `log_every_n_steps` agrees.
            trainer.callback_metrics.update(record)
            values = dict(zip(record, torch.stack(list(record.values())).tolist(), strict=True))
            for logger in trainer.loggers:
                logger.log_metrics(values, step=trainer.global_step - 1)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._codes, self._steps = {}, {}


def _layers(module: LightningModule) -> Layers | None:
    return None if (training := training_of(module)) is None else training.layers


def _quantizing(module: LightningModule) -> list[QuantizedWeight]:
    return [] if (layers := _layers(module)) is None else layers.quantizing()


def _signs_and_codes(weight: QuantizedWeight) -> tuple[Tensor, Tensor | None]:
    """Of the quantized weights. A code is the integer where there is one, which a change of scale leaves alone."""
    baked = weight.baked_values()
    filters = weight.layout.by_filter(baked)
    levels = weight.stated_levels(filters) or find_levels(filters, Layout())
    if levels is None or levels.integers is None or levels.zero_points is not None:
        return baked.sign().to(torch.int8), None if levels is None else levels.codes(filters).short()
    return baked.sign().to(torch.int8), levels.codes(filters).short() * levels.integers.step + levels.integers.start
