"""What becomes of each layer, in words."""

from collections.abc import Collection

from torch import nn
from torch.nn.parameter import is_lazy
from torchmetrics import Metric

from lightning_utils.binary.quantizers import Quantizer, XNORQuantizer
from lightning_utils.binary.quantizers.xnor import can_centre
from lightning_utils.binary.training.distributed import is_sharded
from lightning_utils.binary.training.layers import Layers
from lightning_utils.binary.training.plan import Plan
from lightning_utils.binary.training.weight import QuantizedWeight
from lightning_utils.scheme.inputs import input_of
from lightning_utils.scheme.layout import Layout, weight_of, weighted_layers
from lightning_utils.scheme.notes import levels_of

Lines = dict[str, list[str]]  # the names that follow each title


def report_weights(layers: Layers, plan: Plan, kept: Collection[QuantizedWeight] = ()) -> str:
    """The `kept` ones are low-bit already, and are used as they are."""
    lines: Lines = {}
    when = "" if layers.moment.started else f", after {plan.start:.0%} of the run,"
    for weight in (weight for weight in layers.weights if weight not in kept):
        kind = "Binary weights" if isinstance(weight.template, XNORQuantizer) else f"Weights by {weight.template}"
        lines.setdefault(f"{kind}{when} in", []).extend(weight.layers)
    taken = {name for weight in layers.weights for name in weight.layers}
    others = {name: layer for name, layer in weighted_layers(layers.model).items() if name not in taken}
    low_bit = [name for name, x in others.items() if _is_low_bit(x)]
    lines["Real weights in"] = [name for name in others if name not in low_bit] or ["none"]
    lines["Already quantized, and used as they are"] = [x.name for x in layers.weights if x in kept] + low_bit
    lines["Real, and of a kind that cannot be quantized"] = _other_weights(layers)
    lines["Flipped by the optimizer, with no latent weights"] = [x.name for x in layers.weights if x.is_flipped]
    centred = [x for x in layers.weights if _centres(x.template) and not x.is_flipped and x not in kept]
    narrow = [weight.name for weight in centred if not can_centre(weight.filters())]
    lines["Not centred, with one or two input channels a filter"] = narrow
    return _text(lines)


def report_inputs(layers: Layers) -> str:
    """Only a batch shows which layers are called, so this follows the first."""
    lines: Lines = {}
    for input in (input for input in layers.inputs if input.is_calibrated):
        lines.setdefault(f"Inputs by {input.template} in", []).append(input.name)
    calibrated = {input.layer for input in layers.inputs if input.is_calibrated}
    fixed = {name: x for name, x in weighted_layers(layers.model).items() if input_of(x) and x not in calibrated}
    lines["Inputs that were quantized already, in"] = list(fixed)
    uncalled = [x.name for x in layers.all if x.name in layers.with_inputs and x.module not in calibrated]
    lines["Real inputs, as the layer was only read or not used, in"] = [x for x in uncalled if x not in fixed]
    return _text(lines)


def _is_low_bit(layer: nn.Module) -> bool:
    weight = weight_of(layer)
    return not (is_lazy(weight) or is_sharded(weight)) and levels_of(weight, Layout.of(layer)) is not None


def _centres(quantizer: Quantizer) -> bool:
    return isinstance(quantizer, XNORQuantizer) and quantizer.mean_center


def _other_weights(layers: Layers) -> list[str]:
    """Those of embeddings, recurrent layers and modules that are none of torch's."""
    known = {weight_of(layer) for layer in weighted_layers(layers.model).values()}
    known.update(x for module in layers.model.modules() if isinstance(module, Metric) for x in module.parameters())
    weights = ((name, x) for name, x in layers.model.named_parameters() if x not in known and not is_lazy(x))
    return [name for name, weight in weights if sum(size > 1 for size in weight.size()) > 1]


def _text(lines: Lines) -> str:
    return "\n".join(f"{title}: {', '.join(names)}" for title, names in lines.items() if names)
