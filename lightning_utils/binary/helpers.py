"""Ask which layers are binary, and see them so for a moment. Without options, each follows a running training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from lightning_utils._common.errors import UsageError
from lightning_utils.binary.quantizers import Quantizer, XNORQuantizer
from lightning_utils.binary.quantizers.xnor import scaled_signs
from lightning_utils.binary.selection import Patterns, Selection
from lightning_utils.binary.training.baking import baked_for_now
from lightning_utils.binary.training.plan import Plan
from lightning_utils.binary.training.running import run_of
from lightning_utils.binary.training.weights import Weights
from lightning_utils.scheme.layout import Layout, weight_of, weighted_layers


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

    With no options, and while a `BinarizeWeights` runs on the model, they are the ones that it has chosen.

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
    if selection != Selection.of() or (run := run_of(model)) is None:
        return selection.choose(model)
    if run.weights is not None:
        chosen = run.weights.layers_in_use()
    else:  # the optimizers are being made, and `model` is what one of them will train
        names = run.plan.layer_names(run.model, [set(model.parameters())], run.record)
        chosen = set(map(run.model.get_submodule, names))
    return {name: layer for name, layer in weighted_layers(model).items() if layer in chosen}


def binary_parameter_groups(
    model: nn.Module,
    *,
    layers: Patterns | None = None,
    exclude: Patterns = (),
    binary_first: bool = False,
    binary_last: bool = False,
) -> list[dict[str, Any]]:
    """Return two optimizer groups: the real parameters, and the binary weights with no weight decay.

    Decay pulls real weights towards zero, where noise flips their signs. The selection is that of
    `binary_layers`. The second group has `"binary": True`, by which `Bop` knows it.

    >>> import torch
    >>> from torch import nn
    >>> net = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 2))
    >>> optimizer = torch.optim.SGD(binary_parameter_groups(net), lr=0.1, weight_decay=5e-4)
    >>> [(len(group["params"]), group["weight_decay"]) for group in optimizer.param_groups]
    [(5, 0.0005), (1, 0.0)]
    """
    selection = binary_layers(model, layers=layers, exclude=exclude, binary_first=binary_first, binary_last=binary_last)
    binary = {weight_of(layer) for layer in selection.values()}
    return [
        {"params": [p for p in model.parameters() if p not in binary]},
        {"params": [p for p in model.parameters() if p in binary], "weight_decay": 0.0, "binary": True},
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

    With no options, and while a `BinarizeWeights` runs on the model, they are the weights that it validates.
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
    run = run_of(model) if (selection, scale, quantizer) == (Selection.of(), True, None) else None
    if run is not None and run.weights is not None:
        with as_validated(model):
            yield model
        return
    if run is not None:
        names = list(binary_layers(model))
        selection, quantizer = Selection.of(names), run.plan.quantizer
    weights = Weights(model, [], Plan.of(selection, quantizer or XNORQuantizer(scale=scale)), progress=1.0)
    for weight in weights.all:
        weight.quantizing |= not scale  # taking the scale off is a change also for binary weights
    if any(list(weight.quantizer.parameters()) for weight in weights.quantizing()):
        raise UsageError(
            f"The parameters of {quantizer} are learned, and only its run has them. Use that callback's `bake`."
        )
    with baked_for_now(weights, weights.quantizing()):
        yield model


@contextmanager
def as_validated(model: nn.Module) -> Iterator[None]:
    """Inside the block, the weights of `model` are those that it computes with, also during training."""
    run = run_of(model)
    if run is None or run.weights is None:
        yield
        return
    with baked_for_now(run.weights, run.weights.quantizing()):
        yield
