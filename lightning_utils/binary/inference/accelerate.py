"""Swap a model's fully binary layers for popcount ones."""

import copy
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from lightning_utils._requirements import import_extra
from lightning_utils.binary.activation import BinaryActivation
from lightning_utils.binary.inference.layers import PopcountLayer, pair
from lightning_utils.binary.layout import Layout, weight_of, weighted_layers
from lightning_utils.binary.levels import find_levels
from lightning_utils.binary.probe import Usage, probe, run


def accelerate(model: nn.Module, example_input: Tensor | tuple[Any, ...], *, verbose: bool = True) -> nn.Module:
    """Return a copy of `model` for inference on the CPU, with its fully binary layers as XNOR and popcount.

    A Conv2d or Linear layer qualifies if its weights are binary and all its inputs were -1 or 1 on the
    example. The copy's `popcount_report` maps each layer's name to what became of it. This needs the
    `fast` extra, and the first call on a machine compiles the kernels.

    Args:
        model: Any float32 model. It is not changed.
        example_input: A typical batch, or a tuple of arguments. Later batches may have other sizes.
        verbose: Print the report.
    """
    import_extra("numba", "fast")
    # The holder lets the model itself be a layer to replace.
    holder = nn.ModuleDict({"model": copy.deepcopy(model).cpu().eval().requires_grad_(False)})
    arguments = example_input if isinstance(example_input, tuple) else (example_input,)
    example = tuple(item.cpu() if isinstance(item, Tensor) else item for item in arguments)
    usage, expected = probe(holder["model"], example)

    layers = weighted_layers(holder["model"])
    reasons = {layer: _why_float(layer, usage[layer]) for layer in layers.values()}
    chosen = {layer for layer, reason in reasons.items() if reason is None}
    for parent in list(holder.modules()):
        if type(parent).forward is nn.Sequential.forward and isinstance(parent, nn.Sequential):
            _fold(parent, chosen, usage)
    replacements: dict[nn.Module, PopcountLayer] = {}
    for name, module in list(holder.named_modules(remove_duplicate=False)):
        if module in chosen and isinstance(module, nn.Conv2d | nn.Linear):
            if module not in replacements:
                replacements[module] = PopcountLayer(module)
            holder.set_submodule(name, replacements[module])

    fast = holder["model"]
    report = {name: f"float: {reasons[layer]}" if reasons[layer] else "popcount" for name, layer in layers.items()}
    vars(fast)["popcount_report"] = report
    if verbose:
        width = max(map(len, report), default=0)
        print("\n".join(f"{name:<{width}}  {outcome}" for name, outcome in report.items()))
    if not chosen:
        warnings.warn(
            "No layer has both binary weights and binary inputs, so the copy is no faster. "
            "Binary weights alone make a model smaller, not faster.",
            stacklevel=2,
        )
        return fast
    result = _run_in_best_layout(fast, example)
    if isinstance(expected, Tensor) and (difference := (result - expected).abs().max()) > 1e-3 * expected.abs().max():
        warnings.warn(
            f"The accelerated model differs from the float one by up to {difference:.3g} on the example. The usual "
            "cause is a sum at a sign's threshold, where the float layer's rounding decides; popcount is exact.",
            stacklevel=2,
        )
    return fast


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def _is_plain(module: nn.Module, *kinds: type[nn.Module]) -> bool:
    is_stock = any(isinstance(module, kind) and type(module).forward is kind.forward for kind in kinds)
    return is_stock and not _has_hooks(module)


def _why_float(layer: nn.Module, usage: Usage) -> str | None:
    weight = weight_of(layer)
    if not isinstance(layer, nn.Conv2d | nn.Linear):
        return f"there is no kernel for {type(layer).__name__}"
    if not usage.calls:
        return "it was not called on the example"
    if (levels := find_levels(weight, Layout())) is None or not levels.is_signs:
        return "its weights are not binary"
    if not usage.binary_input:
        return "its inputs are not all -1 or 1"
    if getattr(layer, "groups", 1) != 1:
        return "there is no kernel for grouped convolutions"
    if weight.dtype != torch.float32:
        return f"it is {weight.dtype}, not float32"
    return None if _is_plain(layer, nn.Conv2d, nn.Linear) else "it has hooks, or a forward of its own"


def _fold(sequence: nn.Sequential, chosen: set[nn.Module], usage: dict[nn.Module, Usage]) -> None:
    """Merge BatchNorm, sign, layer and max-pool where they follow each other.

    In a Sequential that runs as a whole, nothing else can see the values between them.
    """
    modules, calls = list(sequence), usage[sequence].calls

    def mergeable(position: int, *kinds: type[nn.Module]) -> Any:
        if not (calls and 0 <= position < len(modules)):
            return None
        module = modules[position]
        return module if usage[module].calls == calls and _is_plain(module, *kinds) else None

    for position in range(len(modules)):
        layer = mergeable(position, nn.Conv2d, nn.Linear)
        if layer not in chosen:
            continue
        threshold = None
        sign = mergeable(position - 1, BinaryActivation)
        # The channels of a shift or a norm must be the layer's inputs, unlike those before a Linear layer on sequences.
        if sign and (sign.shift is None or usage[sign].input_ndim == layer.weight.ndim):
            sequence[position - 1] = nn.Identity()
            shift = torch.zeros(layer.weight.shape[1]) if sign.shift is None else sign.shift
            threshold = torch.ones(layer.weight.shape[1]), shift
            norm = mergeable(position - 2, nn.BatchNorm1d, nn.BatchNorm2d)
            if norm and norm.running_mean is not None and usage[norm].input_ndim == layer.weight.ndim:
                sequence[position - 2] = nn.Identity()
                gain = (1 if norm.weight is None else norm.weight) / (norm.running_var + norm.eps).sqrt()
                threshold = gain, (0 if norm.bias is None else norm.bias) - norm.running_mean * gain + shift
        pool = mergeable(position + 1, nn.MaxPool2d) if isinstance(layer, nn.Conv2d) else None
        if pool and _tiles(pool):
            sequence[position + 1] = nn.Identity()
        else:
            pool = None
        sequence[position] = PopcountLayer(layer, threshold, pool)


def _tiles(pool: nn.MaxPool2d) -> bool:
    simple = pair(pool.padding) == (0, 0) and pair(pool.dilation) == (1, 1) and not pool.return_indices
    return simple and pair(pool.kernel_size) == pair(pool.stride)


def _run_in_best_layout(model: nn.Module, example: tuple[Any, ...]) -> Any:
    """Keep activations channels-last, as the kernels want them, unless the model calls `view` on them."""
    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    for convolution in convolutions:
        weight = convolution.weight
        weight.data = torch.empty_like(weight, memory_format=torch.channels_last).copy_(weight)
    try:
        return run(model, example)
    except RuntimeError:
        for convolution in convolutions:
            convolution.weight.data = convolution.weight.clone(memory_format=torch.contiguous_format)
        for module in model.modules():
            if isinstance(module, PopcountLayer):
                module.channels_last = False
        return run(model, example)
