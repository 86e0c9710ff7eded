"""Count a model's multiply-adds with torch's own counter, by module, and tell the binary ones from the others."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from lightning_utils.binary.probe import is_signs
from lightning_utils.scheme.detection import find_levels

_CONVOLUTIONS = [getattr(functional, f"conv{kind}{n}d") for kind in ("", "_transpose") for n in (1, 2, 3)]
# The functions that apply a weight, with the position of their input. The weight comes next.
_INPUT_POSITION = {**dict.fromkeys([*_CONVOLUTIONS, functional.linear], 0), torch.addmm: 1}


@dataclass
class Operations:
    """Each module's own multiply-adds, without those of the modules that it calls, and the binary ones among them."""

    total: Counter[nn.Module] = field(default_factory=Counter)
    binary: Counter[nn.Module] = field(default_factory=Counter)


class _Attribution(TorchFunctionMode):
    """Charge what each function adds to the counter to the innermost running module."""

    def __init__(self, counter: FlopCounterMode, model: nn.Module) -> None:
        super().__init__()
        self.counter, self.running, self.operations = counter, [model], Operations()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, before = kwargs or {}, self.counter.get_total_flops()
        result = function(*args, **kwargs)
        if added := (self.counter.get_total_flops() - before) // 2:
            self.operations.total[self.running[-1]] += added
            if function in _INPUT_POSITION and _is_binary(args[_INPUT_POSITION[function] :], kwargs):
                self.operations.binary[self.running[-1]] += added
        return result

    def enter(self, module: nn.Module, args: Any) -> None:
        self.running.append(module)

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self.running.pop()


def _is_binary(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    operands = dict(zip(("input", "weight"), args, strict=False)) | kwargs
    if not {"input", "weight"} <= operands.keys() or not is_signs(operands["input"]):
        return False
    levels = find_levels(operands["weight"])
    return levels is not None and levels.is_signs


@contextmanager
def count_operations(model: nn.Module) -> Iterator[Operations]:
    """Count what `model` computes inside the block."""
    with ExitStack() as stack:
        # The counter knows neither the CPU's fused attention nor its fused recurrent layers.
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        attribution = _Attribution(stack.enter_context(FlopCounterMode(display=False)), model)
        for module in model.modules():
            stack.enter_context(module.register_forward_pre_hook(attribution.enter))
            stack.enter_context(module.register_forward_hook(attribution.leave))
        yield stack.enter_context(attribution).operations
