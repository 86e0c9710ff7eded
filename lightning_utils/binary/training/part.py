"""What a quantized weight and a quantized input have in common."""

import copy
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_utils._common.errors import UsageError, WrongTypeError
from lightning_utils.binary.progress import FollowsProgress
from lightning_utils.binary.quantizers import Quantizer
from lightning_utils.scheme.layout import weight_of


@dataclass(eq=False)
class Moment:
    """Where a run is. All its weights and inputs share one.

    Args:
        progress: The share of the run that is done, if that is known.
        started: Whether the run is past `start`.
        in_step: Whether a training batch is being computed, as opposed to a validation's.
        in_forward: Whether the model is computing, so that whoever reads a weight must get the quantized one.
    """

    progress: float | None = None
    started: bool = True
    in_step: bool = False
    in_forward: bool = False


class Part:
    """A layer's weight or its input, with its own copy of the quantizer `template`."""

    role: str  # what the quantizer is called in the names of its parameters

    def __init__(self, name: str, layer: nn.Module, template: Quantizer, moment: Moment) -> None:
        self.name, self.layer, self.template, self.moment = name, layer, template, moment
        # Where the last call computed. Lightning moves the model before the run ends, and FSDP2 may cast it.
        self.device, self.dtype = self.parameter.device, self.parameter.dtype
        self.quantizer = self.new_quantizer()

    @property
    def parameter(self) -> nn.Parameter:
        """The layer's weight."""
        return weight_of(self.layer)

    def new_quantizer(self) -> Quantizer:
        """A copy of the template that is not set up."""
        with torch.inference_mode(False):
            quantizer = copy.deepcopy(self.template).to(self.device, self.dtype)
        for module in quantizer.modules():
            if isinstance(module, FollowsProgress):
                module.progress = self.moment.progress
            if isinstance(module, Quantizer) and module.name == "":
                module.name = self.name
        return quantizer

    def set_up(self, quantizer: Quantizer, values: Tensor) -> Quantizer:
        with torch.inference_mode(False), torch.no_grad(), _without_autocast(values.device):
            quantizer.setup(values.detach().to(self.dtype, copy=True))
            return quantizer.to(self.device, self.dtype)

    def call(self, values: Tensor, training: bool) -> Tensor:
        """The quantizer's result. It runs outside autocast, as baking does, which must give the same."""
        if self.quantizer.training != training:
            self.quantizer.train(training)
        with _without_autocast(values.device):
            quantized = self.quantizer(values)
        if not isinstance(quantized, Tensor) or not self._fits(quantized.dtype, values.dtype):
            raise WrongTypeError(
                f"For layer {self.name!r}, the quantizer {self.template} must return a tensor of {values.dtype}, but "
                f"returned {getattr(quantized, 'dtype', type(quantized).__name__)}. Cast it to its argument's `dtype`."
            )
        if quantized.shape != values.shape:
            raise UsageError(
                f"For layer {self.name!r}, the quantizer {self.template} must return its argument's shape, "
                f"{tuple(values.shape)}, but returned {tuple(quantized.shape)}."
            )
        return quantized

    def _fits(self, result: torch.dtype, argument: torch.dtype) -> bool:
        return result in (argument, self.dtype)  # under autocast, an input has another dtype than the parameters


def _without_autocast(device: torch.device) -> Any:
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()


def same_random_numbers_afterwards(device: torch.device) -> Any:
    """A block whose random draws do not change those of the run."""
    if device.type == "cpu":
        return torch.random.fork_rng([])
    return torch.random.fork_rng([device], device_type=device.type)
