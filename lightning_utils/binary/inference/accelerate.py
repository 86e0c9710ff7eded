"""Make a copy of a model whose low-bit layers run on integers."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.fx.proxy import TraceError

from lightning_utils._common.errors import WrongStateError, warn
from lightning_utils._common.requirements import import_extra
from lightning_utils.binary.helpers import as_validated
from lightning_utils.binary.inference.network import leaves
from lightning_utils.binary.probe import as_arguments, copies
from lightning_utils.scheme.layout import is_weighted, weighted_layers
from lightning_utils.scheme.notes import copy_with_notes

if TYPE_CHECKING:
    from lightning_utils.binary.inference.forward import Traced

Calls = dict[nn.Module, tuple[Any, ...]]


@torch.inference_mode(False)
@torch.no_grad()
def accelerate(model: nn.Module, example_input: Tensor | tuple[Any, ...], *, verbose: bool = True) -> nn.Module:
    """Return a copy of `model` for inference on the CPU, with its low-bit layers on integers.

    A convolution or a Linear layer qualifies if its weights have 1 to 8 bits, and its inputs are signs or have been
    quantized by `Quantize` or `quantize`. It is fused with what surrounds it, and most networks then run with nothing
    left to torch. Where a model cannot be traced, its parts are taken one by one. This needs the `fast` extra.

    Args:
        model: Any float32 model. It is not changed.
        example_input: A typical batch, or a tuple of arguments. Later batches may have other sizes.
        verbose: Print the report.

    Returns:
        The copy. Its `popcount_report` maps each layer's name to "popcount", to "integers: " and its bits, or to
        "float: " and the reason. It also names each part that could not be traced, or that leaves work to torch.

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
    from lightning_utils.binary.inference.forward import FusedForward

    with as_validated(model):
        fast = copy_with_notes(model).cpu().eval().requires_grad_(False)
    example = tuple(item.detach().cpu() if isinstance(item, Tensor) else item for item in as_arguments(example_input))
    (tried := copy_with_notes(fast))(*copies(example))  # a call may change a model's state, so another copy gets them
    report = {name: f"float: {_why_not(layer)}" for name, layer in weighted_layers(fast).items()}
    found = list(_traced(tried, {tried: example}, report))
    traces = {fast.get_submodule(name): traced for name, traced, _ in found}

    # Each low-bit layer can run by itself too, for a call that its owner's network does not cover.
    low_bit = [layer for name, layer in weighted_layers(fast).items() if is_low_bit(report[name])]
    forwards = {part: FusedForward(part, vars(part).get("forward")) for part in [*low_bit, *traces]}
    for part, forward in forwards.items():
        vars(part)["forward"] = forward
    vars(fast)["popcount_report"] = report
    fast.register_state_dict_pre_hook(_refuse_state_dict)
    for part, traced in traces.items():
        forwards[part].adopt(traced)
    if verbose:
        width = max(map(len, report), default=0)
        print("\n".join(f"{name or 'model':<{width}}  {outcome}" for name, outcome in report.items()))
    if not traces:
        warn(
            "No layer has both low-bit weights and low-bit inputs, so the copy is no faster. Low-bit weights alone "
            "make a model smaller, not faster: give it such inputs with `quantize(model, batches, activations=4)`."
        )
    for name, traced, arguments in found:
        result = fast.get_submodule(name)(*copies(arguments))  # this first call compiles the kernels
        if not any(x.startswith("integers") for x in traced.report.values()):  # where some value is always at an edge
            _warn_if_different(result, tried.get_submodule(name)(*copies(arguments)))
    return fast


def _refuse_state_dict(*_: Any) -> None:
    raise WrongStateError("An accelerated model has no state dict. Save the original, with `save_packed`.")


def is_low_bit(outcome: str) -> bool:
    """Whether a line of the report is that of a layer on integers."""
    return outcome.startswith(("popcount", "integers"))


def _why_not(layer: nn.Module) -> str:
    """What holds of a layer that no pass has met."""
    if not isinstance(layer, nn.Conv2d | nn.Linear):
        return f"there is no kernel for {type(layer).__name__}"
    if layer._forward_hooks or layer._forward_pre_hooks:
        return "it has hooks"
    if layer.weight.dtype != torch.float32:
        return f"it is {layer.weight.dtype}, not float32"
    return "it was not called on the example"


def _calls_within(module: nn.Module, example: tuple[Any, ...]) -> Calls:
    """The outermost parts that `module` calls without keywords, and the arguments of the first such call."""
    calls: Calls = {}
    running: list[nn.Module] = []

    def before(part: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not (running or kwargs):
            calls.setdefault(part, copies(args))
        if running or not kwargs:
            running.append(part)

    def after(part: nn.Module, *_: Any) -> None:
        if running and running[-1] is part:
            running.pop()

    with ExitStack() as hooks:
        for part in list(module.modules())[1:]:
            hooks.enter_context(part.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(part.register_forward_hook(after))
        module(*copies(example))
    return calls


def _traced(model: nn.Module, calls: Calls, report: dict[str, str]) -> Iterator[tuple[str, "Traced", tuple[Any, ...]]]:
    """Trace each of these parts of `model` whole or, where that fails, the parts within it.

    Those with a low-bit layer come back, by their names and with their arguments.
    """
    from lightning_utils.binary.inference.forward import Traced

    names = {module: name for name, module in model.named_modules()}
    for part, example in calls.items():
        if not any(weight.ndim > 1 for weight in part.parameters()):
            continue
        try:
            traced = Traced.of(part, example)
        except Exception as error:  # the model's code can fail on a proxy in any way
            yield from _traced(model, _calls_within(part, example), report)
            reason = str(error).partition("\n")[0]
            reason = reason if isinstance(error, TraceError) else f"the tracer does not support its code ({reason})"
            report[names[part]] = f"float: {reason}" if is_weighted(part) else f"not fused as a whole: {reason}"
            continue
        layers = {f"{names[part]}.{name}".strip("."): outcome for name, outcome in traced.report.items()}
        report.update({name: outcome for name, outcome in layers.items() if name in report or is_low_bit(outcome)})
        if any(map(is_low_bit, layers.values())):
            if left := traced.network.left_to_torch:
                report.setdefault(names[part], f"left to torch: {', '.join(dict.fromkeys(left))}")
            yield names[part], traced, example


def _warn_if_different(result: Any, expected: Any) -> None:
    for ours, theirs in zip(leaves(result), leaves(expected), strict=True):
        if not (isinstance(theirs, Tensor) and theirs.is_floating_point() and theirs.numel()):
            continue
        if (difference := (ours - theirs).abs().max()) > 1e-3 * theirs.abs().max():
            warn(
                f"The accelerated model differs from the float one by up to {difference:.3g} on the example. The "
                "usual cause is a value at a sign's threshold, where rounding decides; the sums of bits are exact."
            )
