"""What the callback says, and what it refuses, as a stage starts and ends."""

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BaseFinetuning, StochasticWeightAveraging
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, Strategy

from lightning_utils._common.errors import UsageError, warn
from lightning_utils.binary import XNORQuantizer
from lightning_utils.binary.quantizers.xnor import can_centre
from lightning_utils.binary.selection import trained_networks
from lightning_utils.binary.training.weight import QuantizedWeight
from lightning_utils.binary.training.weights import Weights
from lightning_utils.scheme.layout import weighted_layers


def refuse_strategy(strategy: Strategy) -> None:
    """Stop the strategies that hide the real weights from us."""
    if isinstance(strategy, FSDPStrategy | DeepSpeedStrategy):
        raise UsageError(
            f"BinarizeWeights cannot work under {type(strategy).__name__}, which flattens the filters or keeps its own "
            'master weights. Use DDP (`strategy="ddp"`), or ModelParallelStrategy with `fully_shard`.'
        )


def describe(weights: Weights) -> str:
    """Which layers are quantized, and how."""
    plan, template = weights.plan, weights.plan.template()
    kind = "Binary weights" if isinstance(template, XNORQuantizer) else f"Weights by {template}"
    when = "" if weights.started else f", after {plan.start:.0%} of the run,"
    real = [name for name in weighted_layers(weights.model) if name not in weights.selected]
    lines = [f"{kind}{when} in: {', '.join(weights.selected)}", f"Real weights in: {', '.join(real) or 'none'}"]
    if flipped := [weight for weight in weights.all if weight.is_flipped]:
        lines.append(f"Flipped by the optimizer, with no real weights to centre or clamp: {_names(flipped)}")
    elif isinstance(template, XNORQuantizer) and template.mean_center:
        narrow = [weight for weight in weights.all if not can_centre(weight.filters())]
        lines += [f"Not centred, with one or two input channels a filter: {_names(narrow)}"] if narrow else []
    kept = [weight for weight in weights.all if weight.is_baked and weight not in weights.trained()]
    if weights.record is None and kept:
        lines.append(f"Already quantized, and used as they are: {_names(kept)}")
    return "\n".join(lines)


def check_training(weights: Weights, trainer: Trainer) -> None:
    """Refuse or warn of what would train otherwise than the user expects."""
    for callback in trainer.callbacks if weights.quantizer_parameters() else ():  # type: ignore[attr-defined]
        if isinstance(callback, BaseFinetuning):
            raise UsageError(
                f"{type(callback).__name__} takes only the module's own parameters in an optimizer, and the quantizer "
                f"{weights.plan.template()} has others. Use a quantizer without parameters, or unfreeze by hand."
            )
        if isinstance(callback, StochasticWeightAveraging):
            warn(
                "StochasticWeightAveraging does not average the quantizer's own parameters, which keep their last "
                "values. WeightAveraging averages them too."
            )


def check_evaluation(weights: Weights) -> None:
    """Warn where a score would not be what the user takes it for."""
    record, is_default = weights.record, weights.plan.selection.layers is None
    if not weights.started:
        warn("These weights are from before BinarizeWeights' `start`, so they are scored in float.")
    if record is None and is_default and weights.quantizing():
        if any(weight.is_baked for weight in weights.all):
            warn(
                f"Part of the model is quantized already, so all of it is scored as it is, with real weights in "
                f"{_names(weights.quantizing())}. To quantize those too, name them in `layers`."
            )
            weights.release_all()
        elif len(found := trained_networks(weights.model, [])) > 1:
            warn(
                f"The module holds several networks ({', '.join(found)}), and no optimizer tells which of them were "
                "trained, so all are quantized. Pass `ckpt_path`, or choose with `layers`."
            )
    if not (record and record.quantizers) and any(weight.quantizer.state_dict() for weight in weights.quantizing()):
        warn(
            f"The quantizer {weights.plan.template()} has its starting parameters, not those that were trained with "
            "these real weights. To score what was validated, pass `ckpt_path`."
        )


def _names(weights: list[QuantizedWeight]) -> str:
    return ", ".join(name for weight in weights for name in weight.layers)
