"""Count a model's multiply-adds with torch's own counter, by module and by the bits of what is multiplied."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from lightning_utils.binary.probe import is_signs
from lightning_utils.scheme.detection import find_levels, snap
from lightning_utils.scheme.inputs import FixedInput
from lightning_utils.scheme.layout import Layout
from lightning_utils.scheme.levels import Levels
from lightning_utils.scheme.notes import levels_of

_CONVOLUTIONS = [getattr(functional, f"conv{kind}{n}d") for kind in ("", "_transpose") for n in (1, 2, 3)]
_PRODUCTS = [functional.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__]
# The functions that apply a weight, with the position of their input. The weight comes next.
_INPUT_POSITION = {**dict.fromkeys([*_CONVOLUTIONS, *_PRODUCTS], 0), torch.addmm: 1}


@dataclass(frozen=True)
class Product:
    """One use of a weight, as it was computed with: a stranger's layer may quantize in its `forward`."""

    weight: Tensor
    levels: Levels | None
    input_bits: int
    multiply_adds: int

    @property
    def weight_bits(self) -> int:
        return 8 * self.weight.element_size() if self.levels is None else self.levels.bits

    @property
    def is_binary(self) -> bool:
        return self.input_bits == 1 and self.levels is not None and self.levels.is_signs


@dataclass
class Operations:
    """Each module's own multiply-adds, without those of the modules that it calls, and its uses of weights."""

    total: Counter[nn.Module] = field(default_factory=Counter)
    products: dict[nn.Module, list[Product]] = field(default_factory=dict)


class _Attribution(TorchFunctionMode):
    """Charge what each function adds to the counter to the innermost running module, or to the weight's own."""

    def __init__(self, counter: FlopCounterMode, model: nn.Module, inputs: Mapping[nn.Module, FixedInput]) -> None:
        super().__init__()
        self.counter, self.running, self.operations = counter, [model], Operations()
        self.input_bits = {layer: fixed.scheme()["bits"] for layer, fixed in inputs.items()}
        self.owners: dict[Tensor, nn.Module] = {
            x: module for module in reversed([*model.modules()]) for x in module.parameters(recurse=False)
        }

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, before = kwargs or {}, self.counter.get_total_flops()
        result = function(*args, **kwargs)
        if added := (self.counter.get_total_flops() - before) // 2:
            for x, weight, count in _operands(function, args, kwargs, added):
                self._note(x, weight, count)
                added -= count
            self.operations.total[self.running[-1]] += added
        return result

    def _note(self, x: Tensor, weight: Tensor, count: int) -> None:
        running = self.running[-1]
        has_its_own = any(weight is own for own in running.parameters(recurse=False))
        module = running if has_its_own else self.owners.get(weight, running)
        levels = levels_of(weight) if weight in self.owners else _levels_but_for_rounding(weight)
        self.operations.total[module] += count
        bits = self.input_bits.get(running) or _bits_of_input(x)
        self.operations.products.setdefault(module, []).append(Product(weight, levels, bits, count))

    def enter(self, module: nn.Module, args: Any) -> None:
        self.running.append(module)

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self.running.pop()


def _operands(function: Any, args: Any, kwargs: dict[str, Any], count: int) -> list[tuple[Tensor, Tensor, int]]:
    """The input, the weight and the multiply-adds of each use of a weight in a call."""
    if function is functional.multi_head_attention_forward and args[5] is not None:
        (query, key, value, width), projections, last = args[:4], args[5], args[11]
        inputs = query.numel() + key.numel() + value.numel()
        return [(query, projections, inputs * width), (query[:0], last, query.numel() * width)]
    if function not in _INPUT_POSITION:
        return []
    given = dict(zip(("input", "weight"), args[_INPUT_POSITION[function] :], strict=False)) | kwargs
    is_a_weight = "input" in given and "weight" in given and (function in _CONVOLUTIONS or given["weight"].ndim == 2)
    return [(given["input"], given["weight"], count)] if is_a_weight else []


def _levels_but_for_rounding(x: Tensor, layout: Layout | None = None) -> Levels | None:
    """A straight-through sum misses the levels a little."""
    forms = [x, snap(x, x), *([snap(x.T, x.T).T] if layout is None and x.ndim == 2 else [])]
    found = filter(None, (find_levels(form, layout) for form in forms))
    return min(found, key=lambda levels: levels.count, default=None)


def _bits_of_input(x: Tensor) -> int:
    """As the example shows them: with one scale for all, or for each sample or place in a sequence."""
    if not x.numel():
        return 8 * x.element_size()
    if is_signs(x):
        return 1
    for rows in (x.reshape(1, -1), x.flatten(0, 1) if x.ndim == 3 else x.reshape(len(x), -1)):
        levels = _levels_but_for_rounding(rows, Layout())
        if levels is not None and (levels.integers is not None or (levels.count == 2 and len(rows) == 1)):
            return levels.bits
    return 8 * x.element_size()


@contextmanager
def count_operations(model: nn.Module, inputs: Mapping[nn.Module, FixedInput]) -> Iterator[Operations]:
    """Count what `model` computes inside the block. `inputs` has the quantizers that we know of."""
    with ExitStack() as stack:
        # The counter knows neither the CPU's fused attention nor its fused recurrent layers.
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        attribution = _Attribution(stack.enter_context(FlopCounterMode(display=False)), model, inputs)
        for module in model.modules():
            stack.enter_context(module.register_forward_pre_hook(attribution.enter))
            stack.enter_context(module.register_forward_hook(attribution.leave))
        yield stack.enter_context(attribution).operations
