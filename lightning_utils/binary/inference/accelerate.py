"""Make a copy of a model whose fully binary layers run on packed bits."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.proxy import TraceError

from lightning_utils._common.errors import warn
from lightning_utils._common.requirements import import_extra
from lightning_utils.binary.inference.fused import FusedForward
from lightning_utils.binary.inference.layers import PopcountLayer
from lightning_utils.binary.inference.passes import PASSES
from lightning_utils.binary.inference.program import Program
from lightning_utils.binary.inference.step import Step
from lightning_utils.binary.inference.tracing import leaves, trace
from lightning_utils.binary.probe import Usage, as_arguments, probe
from lightning_utils.scheme.detection import find_levels
from lightning_utils.scheme.layout import Layout, is_weighted, weight_of, weighted_layers


@torch.inference_mode(False)
@torch.no_grad()
def accelerate(model: nn.Module, example_input: Tensor | tuple[Any, ...], *, verbose: bool = True) -> nn.Module:
    """Return a copy of `model` for inference on the CPU, with its fully binary layers on packed bits.

    A convolution or a Linear layer qualifies if its weights are binary and its inputs are signs. It is fused with what
    surrounds it: scales, BatchNorm, shortcuts, clamps, PReLU, pooling and the next sign. Where a part of the model
    cannot be traced, its layers are swapped one by one. This needs the `fast` extra.

    Args:
        model: Any float32 model. It is not changed.
        example_input: A typical batch, or a tuple of arguments. Later batches may have other sizes.
        verbose: Print the report.

    Returns:
        The copy. Its `popcount_report` maps each layer's name to "popcount" or to why it stays in float, and the name
        of each part that could not be traced to the reason.

    >>> import torch
    >>> from lightning_utils.binary import binarized
    >>> from lightning_utils.models import XNORNet
    >>> with binarized(XNORNet(width=8).eval()) as net:
    ...     fast = accelerate(net, torch.rand(1, 3, 32, 32), verbose=False)
    >>> list(fast.popcount_report.values()).count("popcount")
    5
    >>> fast(torch.rand(64, 3, 32, 32)).shape
    torch.Size([64, 10])
    """
    import_extra("llvmlite", "fast")
    fast = copy.deepcopy(model).cpu().eval().requires_grad_(False)
    example = tuple(item.detach().cpu() if isinstance(item, Tensor) else item for item in as_arguments(example_input))
    usage, expected = probe(fast, _copies(example))
    reasons = {name: _why_float(layer, usage[layer]) for name, layer in weighted_layers(fast).items()}
    report = {name: f"float: {reason}" if reason else "popcount" for name, reason in reasons.items()}

    swapped = {fast.get_submodule(name) for name, reason in reasons.items() if reason is None}
    forwards = [] if fast in swapped else list(_fuse(fast, {fast: example}, report))
    fast = _with_popcount_layers(fast, swapped)
    for forward in forwards:
        vars(forward.module)["forward"] = forward
    vars(fast)["popcount_report"] = report
    if verbose:
        width = max(map(len, report), default=0)
        print("\n".join(f"{name or 'model':<{width}}  {outcome}" for name, outcome in report.items()))
    if "popcount" in report.values():
        _warn_if_different(fast(*_copies(example)), expected)  # this first call also compiles the kernels
    else:
        warn(
            "No layer has both binary weights and binary inputs, so the copy is no faster. "
            "Binary weights alone make a model smaller, not faster."
        )
    return fast


def _copies(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(x.clone() if isinstance(x, Tensor) else x for x in arguments)


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def _why_float(layer: nn.Module, usage: Usage) -> str | None:
    """Why a layer cannot be swapped. In a graph, one with a `forward` of its own may turn out binary all the same."""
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
    is_stock = type(layer).forward in (nn.Conv2d.forward, nn.Linear.forward)
    return None if is_stock and not _has_hooks(layer) else "it has hooks, or a forward of its own"


def _with_popcount_layers(model: nn.Module, layers: set[nn.Module]) -> nn.Module:
    replacements = {layer: PopcountLayer(layer).eval() for layer in layers}  # type: ignore[arg-type]
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if name and module in replacements:
            model.set_submodule(name, replacements[module])
    return replacements.get(model, model)


Calls = dict[nn.Module, tuple[Any, ...]]


def _calls_within(module: nn.Module, example: tuple[Any, ...]) -> Calls:
    """The outermost parts that `module` calls without keywords, and the arguments of the first such call."""
    calls: Calls = {}
    running: list[nn.Module] = []

    def before(part: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not (running or kwargs):
            calls.setdefault(part, _copies(args))
        if running or not kwargs:
            running.append(part)

    def after(part: nn.Module, *_: Any) -> None:
        if running and running[-1] is part:
            running.pop()

    with ExitStack() as hooks:
        for part in list(module.modules())[1:]:
            hooks.enter_context(part.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(part.register_forward_hook(after))
        module(*_copies(example))
    return calls


def _fuse(model: nn.Module, calls: Calls, report: dict[str, str]) -> Iterator[FusedForward]:
    """Fuse each of these parts of `model` whole or, where that fails, the parts within it."""
    names = {module: name for name, module in model.named_modules()}
    for part, example in calls.items():
        if not any(weight.ndim > 1 for weight in part.parameters()):
            continue
        try:
            graph = _checked_graph(part, example)
        except Exception as error:  # the model's code can fail on a proxy in any way
            yield from _fuse(model, _calls_within(part, example), report)
            if not is_weighted(part):
                report[names[part]] = f"not fused as a whole: {str(error).partition(chr(10))[0]}"
            continue
        for apply in PASSES:
            apply(graph)
        if binary := [
            node.meta["module"] for node in graph.nodes if isinstance(node.target, Step) and node.target.is_binary
        ]:
            report.update({f"{names[part]}.{name}".strip("."): "popcount" for name in binary})
            yield FusedForward(part, graph, example)


def _checked_graph(module: nn.Module, example: tuple[Any, ...]) -> fx.Graph:
    if any(map(_has_hooks, module.modules())):
        raise TraceError("it has hooks")
    if not all(isinstance(x, Tensor | int | float | str | None) for x in example):
        raise TraceError("it takes other arguments than tensors, numbers and text")
    expected, graph = module(*_copies(example)), trace(module, example)
    result = Program(graph)(*(x for x in example if isinstance(x, Tensor)))
    try:
        torch.testing.assert_close(result, expected, equal_nan=True)
    except (AssertionError, TypeError):
        raise TraceError("its graph gives another result, as if it kept a state or drew random numbers") from None
    return graph


def _warn_if_different(result: Any, expected: Any) -> None:
    for ours, theirs in zip(leaves(result), leaves(expected), strict=True):
        if not (isinstance(theirs, Tensor) and theirs.is_floating_point() and theirs.numel()):
            continue
        if (difference := (ours - theirs).abs().max()) > 1e-3 * theirs.abs().max():
            warn(
                f"The accelerated model differs from the float one by up to {difference:.3g} on the example. The "
                "usual cause is a value at a sign's threshold, where rounding decides; the sums of bits are exact."
            )
