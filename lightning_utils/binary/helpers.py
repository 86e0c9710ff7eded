"""Ask which layers are quantized and how, and see them so for a moment. Each can follow a running training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from lightning_utils._common.errors import UsageError
from lightning_utils.binary.networks import are_normalized
from lightning_utils.binary.quantizers import Quantizer, XNORQuantizer
from lightning_utils.binary.quantizers.xnor import scaled_signs
from lightning_utils.binary.selection import Patterns, Selection
from lightning_utils.binary.training.patches import PatchedLayer
from lightning_utils.binary.training.plan import Plan
from lightning_utils.binary.training.session import QuantizedTraining, training_of
from lightning_utils.scheme.inputs import FixedInput, input_of
from lightning_utils.scheme.layout import Layout, weight_of, weighted_layers
from lightning_utils.scheme.notes import levels_of


def binarize(weight: Tensor, *, scale: bool = True, transposed: bool = False, groups: int = 1) -> Tensor:
    """Return `sign(weight) * alpha`, where `alpha` is each filter's mean magnitude and 0 counts as +1.

    The result carries no gradient. Weights that are already binary come back bit for bit.

    Args:
        weight: The weight of a convolution or a Linear layer.
        scale: With False, `alpha` is 1.
        transposed: The weight is a transposed convolution's, whose first dimension is the input.
        groups: The groups of that transposed convolution.

    >>> import torch
    >>> binarize(torch.tensor([[0.5, -1.0, 0.0], [-0.25, 0.25, 0.25]])).tolist()
    [[0.5, -0.5, 0.5], [-0.25, 0.25, 0.25]]
    """
    if weight.ndim < 2 or not weight.is_floating_point():
        raise UsageError(
            "`weight` must be a floating-point tensor with a dimension for outputs and one for inputs, "
            f"got {weight.dtype} of shape {tuple(weight.shape)}."
        )
    layout = Layout(transposed, groups)
    return layout.as_stored(scaled_signs(layout.by_filter(weight.detach()), scale))


def binary_layers(
    model: nn.Module,
    *,
    layers: Patterns | None = None,
    exclude: Patterns = (),
    binary_first: bool = False,
    binary_last: bool = False,
) -> dict[str, nn.Module]:
    """Return the layers that `BinarizeWeights` would choose with the same options, by name.

    With no options, and while one of our callbacks runs on the model, they are those whose weights it quantizes.

    Args:
        model: Any module.
        layers: Module names or globs; a container stands for the layers inside it. By default, every
            trainable convolution and Linear layer outside a metric, but for each network's first and last.
        exclude: Names or globs to leave real.
        binary_first: Let the default selection include the first layers.
        binary_last: Let the default selection include the last layers.

    >>> list(binary_layers(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2))))
    ['1']
    """
    selection = Selection.of(layers, exclude, binary_first, binary_last)
    if selection != Selection.of() or (training := training_of(model)) is None:
        return selection.choose(model)
    if training.layers is not None:
        chosen = {layer for weight in training.layers.weights for layer in weight.layers.values()}
    else:  # the optimizers are being made, and `model` is what one of them will train
        rules = training.plan.choose(training.model, [set(model.parameters())], training.record)
        chosen = {training.model.get_submodule(name) for name, (rule, _) in rules.items() if rule is not None}
    return {name: layer for name, layer in weighted_layers(model).items() if layer in chosen}


def layer_quantizers(model: nn.Module, *, inputs: bool = False) -> dict[str, nn.Module]:
    """Return the quantizer of each layer's weights or, with `inputs`, of its input, by the layer's name.

    They are those of the training that runs on `model`. Afterwards only those of the inputs remain, as they were fixed.

    >>> import torch
    >>> net = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 2))
    >>> with QuantizedTraining(net, torch.optim.Adam(net.parameters()), weights=4):
    ...     layer_quantizers(net)
    {'1': IntegerQuantizer(bits=4, zero=True)}
    """
    found: dict[nn.Module, Any] = {layer: input_of(layer) for layer in model.modules() if inputs}
    for layer in _layers_in_training(model):
        if (part := layer.input if inputs else layer.weight) is not None:
            found[layer.module] = getattr(part.quantizer, "function", None)
            if not isinstance(found[layer.module], nn.Module):
                found[layer.module] = part.quantizer
    return {name: found[layer] for name, layer in weighted_layers(model).items() if found.get(layer) is not None}


def quantized_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return the weights that the quantized layers compute with now, by name. A penalty on them can join the loss.

    During training each call runs the quantizers, and the gradient goes through them. Otherwise these are the
    parameters that hold low-bit values.

    >>> import torch
    >>> net = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 2))
    >>> with QuantizedTraining(net, torch.optim.Adam(net.parameters()), weights=4):
    ...     sum(weight.abs().mean() for weight in quantized_weights(net).values()).backward()
    >>> net[1].weight.grad.shape
    torch.Size([8, 8])
    """
    layers = weighted_layers(model)
    if not (in_training := {layer.module: layer for layer in _layers_in_training(model)}):
        return {name: weight_of(x) for name, x in layers.items() if levels_of(weight_of(x), Layout.of(x))}
    chosen = {name: in_training[layer] for name, layer in layers.items() if layer in in_training}
    present = {name: (layer, layer.present_weight()) for name, layer in chosen.items()}
    return {name: weight for name, (layer, weight) in present.items() if layer.weight is not None}


def fixed_inputs(model: nn.Module) -> dict[nn.Module, FixedInput]:
    """What evaluation applies to each layer's input, also during training."""
    found = {layer: input_of(layer) for layer in model.modules()}
    found |= {layer.module: layer.input.validated() for layer in _layers_in_training(model) if layer.input is not None}
    return {layer: fixed for layer, fixed in found.items() if fixed is not None}


def _layers_in_training(model: nn.Module) -> list[PatchedLayer]:
    training = training_of(model)
    return [] if training is None or training.layers is None else training.layers.all


class BinaryWeights(list):
    """The weights of a binary group. `unnormalized` are those of default layers that no normalization follows."""

    unnormalized: frozenset[Tensor] = frozenset()


def binary_parameter_groups(
    model: nn.Module,
    *,
    layers: Patterns | None = None,
    exclude: Patterns = (),
    binary_first: bool = False,
    binary_last: bool = False,
) -> list[dict[str, Any]]:
    """Return two optimizer groups: the real parameters, and the binary weights with no weight decay.

    Decay pulls latent weights towards zero, where noise flips their signs. The selection is that of
    `binary_layers`. The second group has `"binary": True`, by which `Bop` knows it.

    >>> import torch
    >>> from torch import nn
    >>> net = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 2))
    >>> optimizer = torch.optim.SGD(binary_parameter_groups(net), lr=0.1, weight_decay=5e-4)
    >>> [(len(group["params"]), group["weight_decay"]) for group in optimizer.param_groups]
    [(5, 0.0005), (1, 0.0)]
    """
    selection = binary_layers(model, layers=layers, exclude=exclude, binary_first=binary_first, binary_last=binary_last)
    chosen, training = {weight_of(layer) for layer in selection.values()}, training_of(model)
    binary = BinaryWeights(parameter for parameter in model.parameters() if parameter in chosen)
    if layers is None and (training is None or training.plan.selection.layers is None):
        binary.unnormalized = frozenset(map(weight_of, set(selection.values()) - are_normalized(model)))
    return [
        {"params": [parameter for parameter in model.parameters() if parameter not in chosen]},
        {"params": binary, "weight_decay": 0.0, "binary": True},
    ]


@contextmanager
def binarized(
    model: nn.Module,
    *,
    layers: Patterns | None = None,
    exclude: Patterns = (),
    binary_first: bool = False,
    binary_last: bool = False,
    scale: bool = True,
    quantizer: Quantizer | Callable[[Tensor], Tensor] | None = None,
) -> Iterator[nn.Module]:
    """Give `model` binary weights inside the block, and its real ones back afterwards, whatever happens.

    With no options, and while one of our callbacks runs on the model, they are the weights that it validates.
    Otherwise the selection is that of `binary_layers`, and the rule is `quantizer` at the end of its run, or by
    default `binarize` with `scale`. Nothing is centred or clamped, and baked weights stay as they are.

    >>> from torch import nn
    >>> net = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 2))
    >>> with binarized(net):
    ...     len(net[1].weight[0].abs().unique())
    1
    >>> len(net[1].weight[0].abs().unique())
    8
    """
    selection = Selection.of(layers, exclude, binary_first, binary_last)
    if quantizer is not None and not scale:
        raise UsageError("`scale` is an option of the default rule. Leave it out beside `quantizer`.")
    running = training_of(model) if (selection, scale, quantizer) == (Selection.of(), True, None) else None
    if running is not None and running.layers is not None:
        with as_validated(model):
            yield model
        return
    plan = Plan.binary(selection, quantizer or XNORQuantizer(scale=scale))
    if running is not None:
        plan = Plan(Selection.of(list(binary_layers(model))), {"*": running.plan.weights.get("*")}, {}, 0.0)
    chosen = QuantizedTraining._of(model, plan, None)._choose([])
    if not scale:
        for weight in chosen.weights:
            weight.take_as(baked=False)  # taking the scale off is a change also for binary weights
    if any(list(weight.quantizer.parameters()) for weight in chosen.quantizing()):
        raise UsageError(
            f"The parameters of {plan.weights['*']} are learned, and only its run has them. Use that callback's "
            "`bake`, or `quantize` for a calibrated copy."
        )
    with chosen.baked_for_now():
        yield model


@contextmanager
def as_validated(model: nn.Module) -> Iterator[None]:
    """Inside the block, the weights of `model` are those that it computes with, also during training."""
    if (training := training_of(model)) is None or training.layers is None:
        yield
        return
    training.layers.review(training.record)
    with training.layers.baked_for_now():
        yield
