"""A single layer on packed bits, which takes the place of a float one in any model."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_utils._common.errors import UsageError, WrongStateError, WrongTypeError
from lightning_utils.binary.inference.ops import Conv, Filters, OtherInputError, Sign, scale_and_bias, window_of
from lightning_utils.binary.inference.step import Step


def is_channels_last(x: Tensor) -> bool:
    """Whether a convolution would keep the channels of `x` last."""
    return x.ndim == 4 and x.stride(1) == 1 and x.stride(3) > 1


class PopcountLayer(nn.Module):
    """A Conv2d or a Linear layer with binary weights. An image with other values than -1 and 1 is computed in float."""

    def __init__(self, layer: nn.Conv2d | nn.Linear) -> None:
        super().__init__()
        self.is_linear, self.shape = isinstance(layer, nn.Linear), tuple(layer.weight.shape)
        self.channels_last = is_channels_last(layer.weight)
        for name in ("in_features", "out_features", "in_channels", "out_channels", "kernel_size", "stride"):
            setattr(self, name, getattr(layer, name, None))  # a model's `forward` may read them
        conv = Conv(Filters.of(layer.weight, as_signs=True), window_of(layer))
        self._pack = Step(self.shape[1], keeps_floats=False, branches=[[Sign(None)]])
        self._convolve = Step(self.shape[0], conv, [scale_and_bias(layer.weight, layer.bias, as_signs=True)])

    def get_extra_state(self) -> Any:
        raise WrongStateError("An accelerated model has no state dict. Save the original, with `save_packed`.")

    def extra_repr(self) -> str:
        return f"weight={self.shape}"

    def forward(self, x: Tensor) -> Tensor:
        outputs, inputs = self.shape[:2]
        if not x.is_cpu or x.dtype != torch.float32:
            raise WrongTypeError(f"An accelerated model takes float32 on the CPU, got {x.dtype} on {x.device}.")
        has_its_dimensions = x.ndim > 0 if self.is_linear else x.ndim in (3, 4)
        if not has_its_dimensions or x.shape[-1 if self.is_linear else -3] != inputs:
            raise UsageError(f"This layer takes {inputs} input channels, got shape {tuple(x.shape)}.")
        if x.requires_grad and torch.is_grad_enabled():
            raise WrongStateError("An accelerated model has no gradient. Train or attack the original.")
        if self.is_linear:
            return self._compute(x.reshape(-1, inputs)).view(*x.shape[:-1], outputs)
        if x.ndim == 3:
            return self.forward(x[None])[0]
        result = self._compute(x)
        return result if self.channels_last or is_channels_last(x) else result.contiguous()

    def _compute(self, x: Tensor) -> Tensor:
        try:
            return self._convolve(*self._pack(x))[0]
        except OtherInputError as error:
            raise UsageError(f"{self} cannot take an input of shape {tuple(x.shape)}: {error}.") from None
