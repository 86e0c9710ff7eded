"""One layer's input with its quantizer."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_utils._common.errors import UsageError
from lightning_utils.binary.activation import BinaryActivation
from lightning_utils.binary.quantizers import IntegerActivation, Quantizer
from lightning_utils.binary.training.part import Moment, Part, same_random_numbers_afterwards
from lightning_utils.binary.training.record import shapes
from lightning_utils.scheme.inputs import FixedInput, IntegerInput, OwnInput, SignInput, input_of
from lightning_utils.scheme.levels import SIGNS


class QuantizedInput(Part):
    """The input stays as the layer had it until a training batch has calibrated the quantizer."""

    role = "input_quantizer"

    def __init__(self, name: str, layer: nn.Module, template: Quantizer, moment: Moment) -> None:
        super().__init__(name, layer, template, moment)
        self.shape: list[int] | None = None  # of the values that calibrated it
        self.fixed = input_of(layer)  # while there is one, it takes the quantizer's place
        self.step_mode = layer.training  # an attack calls the layer in another, with other statistics
        self._in_another_mode: Tensor | None = None
        self.on_calibration: Callable[[], None] = lambda: None
        self._is_ours = type(template) is IntegerActivation or type(self._rule()) is BinaryActivation

    @property
    def is_calibrated(self) -> bool:
        return self.shape is not None

    def _rule(self) -> Any:
        return getattr(self.quantizer, "function", self.quantizer)

    def __call__(self, x: Tensor) -> Tensor:
        moment, training = self.moment, self.layer.training
        if self.shape is None and moment.in_step and moment.started:
            if training == self.step_mode:
                torch.compiler.disable(self.calibrate)(x)
            elif training or torch.is_grad_enabled():
                self._in_another_mode = x.detach()
        if self.fixed is not None:
            return self.fixed(x)
        if self.shape is None:
            return x
        if not (training or self._is_ours) and self.quantizer.integer_levels() is not None:
            return self.as_fixed()(x)  # so that the user's arithmetic and a file's cannot round apart
        if self.parameter.device != self.device:
            self.device = self.parameter.device
            self.quantizer.to(self.device)
        return self.call(x, training)

    def calibrate_late(self) -> None:
        """If the step itself has switched the layer's mode for all its calls, the last of those must do."""
        x, self._in_another_mode = self._in_another_mode, None
        if x is not None and self.shape is None:
            self.calibrate(x)

    @torch.no_grad()
    def calibrate(self, x: Tensor) -> None:
        if not x.isfinite().all():
            raise UsageError(f"The input of {self.name!r} is not finite, so no step fits it. Check the data and rate.")
        self.set_up(self.quantizer, x)
        self.shape, self.fixed = list(x.shape), None
        self.on_calibration()
        if isinstance(fixed := self.as_fixed(), SignInput) and not fixed.shift.ndim:
            refuse_constant_signs(f"The input of {self.name!r}", x)
        elif isinstance(fixed, IntegerInput) and not self._is_ours:
            with same_random_numbers_afterwards(self.device):
                differs = (self.call(x, training=False) - fixed(x)).abs() > fixed.step / 4
            if differs.float().mean() > 0.01:
                raise UsageError(
                    f"For layer {self.name!r}, {self.template} does not give the nearest of its `integer_levels`. "
                    "Correct them, or return None."
                )

    def as_fixed(self) -> FixedInput:
        """What stays on the layer, and computes as evaluation does now."""
        with torch.inference_mode(False), torch.no_grad():
            none = torch.zeros((), device=self.device, dtype=self.dtype)
            if type(rule := self._rule()) is BinaryActivation:
                return SignInput(none if rule.shift is None else rule.shift)
            if (stated := self.quantizer.integer_levels()) == (SIGNS, None):
                return SignInput(none)
            if stated is None or stated[1] is None or stated[0].step != 1 or stated[1].numel() > 1:
                return OwnInput(self.quantizer, self.dtype)
            return IntegerInput(stated[1].to(none), stated[0][0], stated[0][-1])

    def validated(self) -> FixedInput | None:
        """What evaluation applies to the input now, if anything."""
        return self.as_fixed() if self.fixed is None and self.is_calibrated else self.fixed

    def stored(self) -> dict[str, Any]:
        state = {key: value.to("cpu", copy=True) for key, value in self.quantizer.state_dict().items()}
        fixed = self.validated() or self.as_fixed()
        return {"shape": self.shape, "state": state, "fixed": {key: x.cpu() for key, x in fixed.state_dict().items()}}

    def load(self, stored: Mapping[str, Any]) -> None:
        """Go on from `stored`, unless that is another quantizer's. `setup` first makes the tensors to load into."""
        if self.shape is None:
            with same_random_numbers_afterwards(self.device):
                shape = [2] if self._is_ours else stored["shape"]
                self.set_up(self.quantizer, torch.rand(shape, device=self.device))
        if shapes(stored["state"]) == shapes(self.quantizer.state_dict()):
            self.quantizer.load_state_dict(stored["state"])
            self.shape = stored["shape"]


def refuse_constant_signs(what: str, x: Tensor) -> None:
    """A few values may all be positive by chance, and all are 0 after a layer that is initialized so."""
    if x.numel() >= 32 and x.min() >= 0 < x.max():
        raise UsageError(
            f"{what} is never negative, as after a ReLU, so its signs are all +1 and carry nothing. Take the sign "
            "after a BatchNorm or a Hardtanh, or give that input two bits or more."
        )
