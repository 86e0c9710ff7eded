"""What the callback says, and what it refuses, as a stage starts and goes on."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BaseFinetuning, StochasticWeightAveraging
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy

from lightning_utils._common.errors import UsageError, warn
from lightning_utils.binary import QuantizedTraining
from lightning_utils.binary.training.layers import Layers
from lightning_utils.binary.training.optimizers import parameters_of
from lightning_utils.binary.training.plan import Plan
from lightning_utils.scheme.layout import weighted_layers
from lightning_utils.scheme.levels import bits_for


def check_trainer(trainer: Trainer, plan: Plan) -> None:
    """Stop the strategies that hide the latent weights from us, and a second callback."""
    if isinstance(strategy := trainer.strategy, FSDPStrategy | DeepSpeedStrategy):
        raise UsageError(
            f"{plan.callback} cannot work under {type(strategy).__name__}, which flattens the filters or keeps its own "
            'master weights. Use DDP (`strategy="ddp"`), or ModelParallelStrategy with `fully_shard`.'
        )
    if sum(isinstance(getattr(each, "_plan", None), Plan) for each in trainer.callbacks) > 1:  # type: ignore[attr-defined]
        raise UsageError("A Trainer takes one Quantize or BinarizeWeights. Give Quantize a mapping by layer instead.")


def check_training(layers: Layers, trainer: Trainer) -> None:
    """Refuse or warn of what would train otherwise than the user expects."""
    if (learned := next((part for part in layers.parts if list(part.quantizer.parameters())), None)) is None:
        return
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, BaseFinetuning):
            raise UsageError(
                f"{type(callback).__name__} takes only the module's own parameters in an optimizer, and the quantizer "
                f"{learned.template} has others. Use a quantizer without parameters, or unfreeze by hand."
            )
        if isinstance(callback, StochasticWeightAveraging):
            warn(
                "StochasticWeightAveraging does not average the quantizer's own parameters, which keep their last "
                "values. WeightAveraging averages them too."
            )


def check_evaluation(training: QuantizedTraining, layers: Layers) -> None:
    """Refuse or warn where a score would not be what the user takes it for."""
    record, plan = training.record, training.plan
    if not layers.moment.started:
        warn(f"These weights are from before {plan.callback}'s `start`, so they are scored in float.")
        return
    if layers.inputs and not any(input.validated() for input in layers.inputs):
        raise UsageError(
            "The inputs have no calibrated steps, and the images to be scored must not choose them. Pass a "
            "`ckpt_path`, or score `quantize(model, training_batches, ...)`."
        )
    for input in layers.inputs:
        stated = input.quantizer.integer_levels() if input._is_ours else None
        if stated and input.fixed and (bits := input.fixed.scheme()["bits"]) != bits_for(len(stated[0])):
            raise UsageError(
                f"The input of {input.name!r} is fixed at {bits} bits, so {input.template} cannot be honoured. Score "
                "the model without this callback, or calibrate it again with `quantize`."
            )
    is_in_doubt = record is None and plan.selection.layers is None and layers.quantizing()
    if is_in_doubt and len(found := plan.selection.trained_networks(layers.model, [])) > 1:
        warn(
            f"The module holds several networks ({', '.join(found)}), and no optimizer tells which of them were "
            "trained, so all are quantized. Pass `ckpt_path`, or choose with `layers`."
        )
    learned = [weight.template for weight in layers.quantizing() if weight.quantizer.state_dict()]
    if learned and not (record and record.quantizers):
        warn(
            f"The quantizer {learned[0]} has its starting parameters, not those that were trained with these latent "
            "weights. To score what was validated, pass a full checkpoint of their run as `ckpt_path`."
        )


def check_validation(layers: Layers, before: dict[str, Any], trainer: Trainer) -> None:
    """A validation that has logged a score must have used the quantized network. `before` are the earlier scores."""
    if any(layer.is_used_elsewhere for layer in layers.all):
        return
    logged = trainer.callback_metrics
    if scores := [name for name, x in logged.items() if not (name in before and x.equal(before[name]))]:
        raise UsageError(
            f"The validation used none of the selected layers, such as {layers.all[0].name!r}, so {scores[0]!r} is not "
            "a score of the low-bit network. For a moving average, use Lightning's WeightAveraging, or name its layers "
            "in `layers` too. If it is meant so, call `quantized_weights(self)` in the validation."
        )


def trained_by_default(training: QuantizedTraining) -> set[str]:
    """The layers that the default selection would take now."""
    model, selection = training.model, training.plan.selection
    if selection.layers is not None:
        return set()
    layers = selection.by_default(model, list(map(parameters_of, training.optimizers))) - selection.excluded(model)
    return {name for name, layer in weighted_layers(model).items() if layer in layers}
