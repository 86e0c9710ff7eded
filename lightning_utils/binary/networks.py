"""Tell apart the networks in a module that holds several, such as a student and its teacher."""

from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise

from torch import Tensor, nn

from lightning_utils.scheme.layout import Layout, is_weighted, weight_of

Layers = list[nn.Module]


def parts(model: nn.Module, layers: Sequence[nn.Module]) -> dict[str, Layers]:
    """Group `layers` by submodule, at the outermost level that has several with layers. A Sequential stays whole."""
    name, left = "", set(layers)
    while not isinstance(model, nn.Sequential):
        children = dict(_children(model, name))
        held = {}
        for child_name, child in children.items():
            inside = left.intersection(child.modules())
            left -= inside
            held[child_name] = [layer for layer in layers if layer in inside]
        held = {child_name: inside for child_name, inside in held.items() if inside}
        if left or not held:  # `model` is itself one of the layers
            break
        if len(held) > 1:
            return held
        (name,) = held
        model, left = children[name], set(layers)
    return {name: list(layers)}


def _children(model: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in model.named_children():
        path = f"{prefix}.{name}" if prefix else name
        yield from _children(child, path) if isinstance(child, nn.ModuleList | nn.ModuleDict) else [(path, child)]


def networks(model: nn.Module, layers: Layers, optimized: Sequence[Collection[Tensor]]) -> dict[str, Layers]:
    """The networks that `layers` make up, by name. Parts are one network unless something shows that they are not.

    Args:
        model: The module that holds them.
        layers: The layers that may be trained, in the order of `model.modules()`.
        optimized: The parameters of each optimizer, where they are known.
    """
    if len(named := parts(model, layers)) == 1:
        return named
    optimizers = {
        name: {frozenset(i for i, held in enumerate(optimized) if is_among(layer, held)) for layer in part}
        for name, part in named.items()
    }
    owners = dict.fromkeys(map(frozenset, optimizers.values()))
    groups = [{name: part for name, part in named.items() if optimizers[name] == owner} for owner in owners]
    # An optimizer that has only single layers, or some of a part's, has a share of a network.
    if any(len(owner) > 1 for owner in owners) or any(max(map(len, group.values())) == 1 for group in groups):
        return {" + ".join(named): layers}
    found: dict[str, Layers] = {}
    for group in groups:
        if min(map(len, group.values())) > 1 and _are_alternatives(list(group.values())):
            # One in eval mode, beside one in training mode, is a teacher or an average.
            found |= {name: part for name, part in group.items() if any(layer.training for layer in part)} or group
        else:
            found[" + ".join(group)] = [layer for part in group.values() for layer in part]
    return found


def is_among(layer: nn.Module, parameters: Collection[Tensor]) -> bool:
    """Whether `parameters` holds the weight of `layer`, or what a computed weight is made from."""
    return any(parameter in parameters for name, parameter in layer.named_parameters() if not name.endswith("bias"))


def are_normalized(model: nn.Module) -> set[nn.Module]:
    """The layers whose output a normalization takes, as far as the order and the sizes of the modules show."""
    leaves = [x for x in model.modules() if is_weighted(x) or "Norm" in type(x).__name__]
    found = {layer for layer, following in pairwise(leaves) if is_weighted(layer) and not is_weighted(following)}
    for parent in (x for x in model.modules() if not isinstance(x, nn.Sequential)):
        sizes = {getattr(child, "num_features", None) for child in parent.children()}
        found |= {child for child in parent.children() if is_weighted(child) and _channels(child)[1] in sizes}
    return found


def _are_alternatives(group: list[Layers]) -> bool:
    """Whether all take the same input and give the same output, and none could feed another."""
    if any(nn.parameter.is_lazy(weight_of(layer)) for part in group for layer in part):
        return False
    ends = {(_channels(part[0])[0], _channels(part[-1])[1]) for part in group}
    outputs = {_channels(layer)[1] for part in group for layer in part}
    return len(ends) == 1 and ends.pop()[0] not in outputs


def _channels(layer: nn.Module) -> tuple[int, int]:
    """The layer's inputs and outputs."""
    (first, second), groups = weight_of(layer).shape[:2], getattr(layer, "groups", 1)
    return (first, second * groups) if Layout.of(layer).transposed else (second * groups, first)
