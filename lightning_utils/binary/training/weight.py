"""One weight with its quantizer, and the layers that compute with it."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from lightning_utils._common.errors import UsageError, WrongTypeError
from lightning_utils.binary.quantizers import Quantizer, straight_through
from lightning_utils.binary.training.distributed import copy_from_first_rank, is_sharded, whole, write
from lightning_utils.binary.training.overrides import Method, State, override
from lightning_utils.scheme.detection import count_magnitudes, find_levels, snap
from lightning_utils.scheme.layout import Layout, weight_of


class QuantizedWeight:
    """A real weight and its own copy of a quantizer. Layers that share the weight share this too.

    Args:
        layers: The layers by name.
        keys: The weight's keys in the model's state dict.
        template: The quantizer to copy.
        progress: The run's progress so far.
    """

    def __init__(
        self, layers: Mapping[str, nn.Module], keys: list[str], template: Quantizer, progress: float | None
    ) -> None:
        self.layers, self.template = dict(layers), template
        self.name, self.layer = next(iter(layers.items()))
        self.keys = keys
        self.layout = Layout.of(self.layer)
        self.quantizer = self.new_quantizer(progress)
        self.quantizing = True  # False while the layers compute with the parameter as it is
        self.is_baked = False  # the parameter holds quantized values
        self.is_flipped = False  # its optimizer flips signs, and keeps no real weights
        self.called = False
        self.misses_levels = False  # the quantizer misses its levels by rounding, so evaluation must snap to them
        self.times_in_state_dict = 0  # how often a state dict has taken the real weight, for a warning
        # Where the last call computed. Lightning moves the model before the run ends, and FSDP2 may cast it.
        self.device, self.dtype = self.parameter.device, self.parameter.dtype
        self._parameter_for_copies: nn.Parameter | None = None

    @property
    def parameter(self) -> nn.Parameter:
        return weight_of(self.layer)

    @property
    def projects(self) -> bool:
        return not self.is_flipped and type(self.quantizer).project_ is not Quantizer.project_

    def filters(self) -> Tensor:
        """The whole real weight as (filters, inputs, *kernel)."""
        return self.layout.by_filter(whole(self.parameter))

    def new_quantizer(self, progress: float | None) -> Quantizer:
        """A copy of the template that is set up for the present weights."""
        with torch.inference_mode(False), torch.no_grad():
            quantizer, filters = copy.deepcopy(self.template), self.filters().clone()
            quantizer.progress = progress
            quantizer.setup(filters)
            copy_from_first_rank(quantizer.to(filters), filters.device)
        return quantizer

    def project(self) -> None:
        real = whole(self.parameter)
        filters = self.layout.by_filter(real)
        with torch.no_grad():
            self.quantizer.project_(filters)
        if self.layout.transposed or is_sharded(self.parameter):
            write(self.parameter, self.layout.as_stored(filters))

    def quantize(self, real: Tensor, training: bool) -> Tensor:
        """The weight for one call of a layer."""
        if is_sharded(real):
            raise UsageError(
                f"Layer {self.name!r} computes with a part of its weight, as under tensor parallelism, and a quantizer "
                "needs all of it. Shard it with `fully_shard` alone, or exclude it."
            )
        if (real.device, real.dtype) != (self.device, self.dtype):
            self.device, self.dtype = real.device, real.dtype
            self.quantizer.to(real)
        if self.quantizer.training != training:
            self.quantizer.train(training)
        filters = self.layout.by_filter(real)
        # Baking happens outside autocast, and must give the same. A frozen layer's quantizer is frozen too.
        with _without_autocast(real.device), nullcontext() if real.requires_grad else torch.no_grad():
            quantized = self._checked(self.quantizer(filters), filters)
            if self.misses_levels and not training:
                quantized = straight_through(snap(quantized.detach(), filters.detach()), quantized)
        quantized = self.layout.as_stored(quantized)
        return quantized.contiguous() if real.is_contiguous() else quantized

    def rehearse(self, filters: Tensor, training: bool) -> Tensor:
        """Call the quantizer, and leave its buffers and its mode as they were."""
        quantizer, was_training = self.quantizer, self.quantizer.training
        buffers = {name: buffer.clone() for name, buffer in quantizer.named_buffers()}
        try:
            with _without_autocast(filters.device):
                return self._checked(functional_call(quantizer.train(training), buffers, (filters,)), filters)
        finally:
            quantizer.train(was_training)

    def baked_values(self, real: Tensor | None = None) -> Tensor:
        """The quantized form that evaluation computes with, of the whole parameter or of `real` in its place."""
        real = whole(self.parameter) if real is None else real.detach()
        with torch.no_grad(), same_random_numbers_afterwards(self.device):
            filters = self.layout.by_filter(real.to(self.device, self.dtype, copy=True))
            quantized = snap(self.rehearse(filters, training=False), filters)
        return torch.empty_like(real).copy_(self.layout.as_stored(quantized))

    def looks_baked(self, values: Tensor) -> bool:
        """Whether `values` are binary or ternary already, or have no more levels than the quantizer would leave."""
        if self.is_flipped and bool((values.abs() == 1).all()):  # that is their real form
            return False
        if find_levels(values, self.layout):
            return True
        filters = self.layout.by_filter(values.to(self.device, self.dtype))
        count = count_magnitudes(filters)
        if not 1 < count < 0.9 * filters[0].numel():
            return False
        with torch.no_grad(), same_random_numbers_afterwards(self.device):
            return count <= 1.1 * count_magnitudes(self.rehearse(filters.clone(), training=False))

    def _checked(self, quantized: Any, filters: Tensor) -> Tensor:
        if not isinstance(quantized, Tensor) or quantized.dtype != filters.dtype:
            raise WrongTypeError(
                f"For layer {self.name!r}, the quantizer {self.template} must return a tensor of {filters.dtype}, but "
                f"returned {getattr(quantized, 'dtype', type(quantized).__name__)}. Cast it with `.to(weight.dtype)`."
            )
        if quantized.shape != filters.shape:
            raise UsageError(
                f"For layer {self.name!r}, the quantizer {self.template} must return the weight's shape, "
                f"{tuple(filters.shape)}, but returned {tuple(quantized.shape)}."
            )
        return quantized

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Make the layers compute with the quantized weight inside the block."""
        with ExitStack() as stack:
            for layer in self.layers.values():
                stack.enter_context(override(layer, "forward", _Forward(self, layer), self._bake_into_copy))
                stack.enter_context(override(layer, "state_dict", _StateDict(self, layer)))
            yield

    def _bake_into_copy(self, state: State) -> None:
        """A copy has a plain `forward`, so it needs the baked weight to compute the same."""
        if self.quantizing:
            # One parameter serves all layers, so that their copies share it too.
            if self._parameter_for_copies is None:
                self._parameter_for_copies = nn.Parameter()
            self._parameter_for_copies.data = self.baked_values()
            self._parameter_for_copies.requires_grad_(self.parameter.requires_grad)
            state["_parameters"] = {**state["_parameters"], "weight": self._parameter_for_copies}


class _Forward:
    """A layer's `forward`, with `weight` shadowed by its quantized form for the length of each call."""

    def __init__(self, weight: QuantizedWeight, layer: nn.Module) -> None:
        self.weight, self.layer, self.forward = weight, layer, Method(layer, "forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer = self.layer
        self.weight.called = True
        if not self.weight.quantizing:
            return self.forward(*args, **kwargs)
        computed = layer.__dict__.get("weight")  # pruning keeps its result here
        try:
            layer.__dict__["weight"] = self.weight.quantize(weight_of(layer), layer.training)
            return self.forward(*args, **kwargs)
        finally:
            layer.__dict__.pop("weight", None)
            if computed is not None:
                layer.__dict__["weight"] = computed


class _StateDict:
    """A layer's `state_dict`, which counts how often it gives out a real weight in place of the quantized one."""

    def __init__(self, weight: QuantizedWeight, layer: nn.Module) -> None:
        self.weight, self.state_dict = weight, Method(layer, "state_dict")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.weight.times_in_state_dict += self.weight.quantizing
        return self.state_dict(*args, **kwargs)


def _without_autocast(device: torch.device) -> Any:
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()


def same_random_numbers_afterwards(device: torch.device) -> Any:
    """A block whose random draws do not change those of the run."""
    if device.type == "cpu":
        return torch.random.fork_rng([])
    return torch.random.fork_rng([device], device_type=device.type)
