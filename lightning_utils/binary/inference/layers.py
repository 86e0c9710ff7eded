"""Layers that run on packed bits."""

from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_utils._requirements import import_extra


@cache
def load_kernels() -> ModuleType:
    """Import the kernels, or say how to install what they need."""
    import_extra("numba", "fast")
    from lightning_utils.binary.inference import kernels

    return kernels


def _use_torch_threads() -> int:
    import numba

    wanted = torch.get_num_threads()
    threads = min(wanted, numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(threads)
    if torch.get_num_threads() != wanted:  # the two share OpenMP, whose setting numba overwrites as it starts
        torch.set_num_threads(wanted)
    return threads


def pair(value: Any) -> tuple[int, int]:
    """A layer's option for the height and for the width."""
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


class PopcountLayer(nn.Module):
    """A Conv2d or a Linear layer with binary weights, by XNOR and popcount.

    Args:
        layer: The float layer.
        threshold: A gain and an offset for each input channel. With it, the layer takes the sign of
            `x * gain + offset` itself. Without it, inputs must be -1 or 1; a batch with any other value is
            computed in float.
        pool: A max-pool to apply to the result.
    """

    def __init__(
        self,
        layer: nn.Conv2d | nn.Linear,
        threshold: tuple[Tensor, Tensor] | None = None,
        pool: nn.MaxPool2d | None = None,
    ) -> None:
        super().__init__()
        kernels = load_kernels()
        weight = layer.weight.detach()
        self.is_linear = isinstance(layer, nn.Linear)
        self.stride, self.dilation, self.padding, self.padding_mode = (1, 1), (1, 1), [0, 0, 0, 0], "zeros"
        if isinstance(layer, nn.Conv2d):
            self.stride, self.dilation = pair(layer.stride), pair(layer.dilation)
            self.padding, self.padding_mode = _padding(layer), layer.padding_mode
        else:
            weight = weight[..., None, None]
        self.shape = outputs, inputs, _, _ = tuple(weight.shape)
        self.pool = None if pool is None else (pair(pool.kernel_size), pool.ceil_mode)
        for name in ("in_features", "out_features", "in_channels", "out_channels", "kernel_size"):
            setattr(self, name, getattr(layer, name, None))  # a model's `forward` may read them
        self.takes_sign = threshold is not None
        self.channels_last = True
        gain, offset = threshold or (torch.ones(inputs), torch.zeros(inputs))
        self._gain, self._offset = (values.detach().float().numpy().copy() for values in (gain, offset))
        self._alpha = weight.abs().amax((1, 2, 3)).numpy()
        self._bias = np.zeros(outputs, np.float32) if layer.bias is None else layer.bias.detach().numpy().copy()

        negative = (weight < 0).permute(0, 2, 3, 1).flatten(1, 2).numpy()  # outputs, taps, inputs
        self._tap_sums = inputs - 2 * negative.sum(2)
        bits = np.packbits(np.pad(negative, [(0, 0), (0, 0), (0, -inputs % 32)]), axis=2, bitorder="little")
        words = np.ascontiguousarray(bits).view(np.uint32).reshape(outputs, -1)
        words = np.pad(words, [(0, 0), (0, -words.shape[1] % kernels.ROUND)])
        words[:, 1::2] ^= words[:, ::2]
        # Torch aligns its memory to a cache line, so that no vector straddles two.
        self._weights = torch.tensor(_in_blocks(words.view(np.int32)))
        self._affine = _in_blocks(np.stack([self._alpha, self._bias], 1))
        self._plans: dict[tuple[int, int], tuple[Any, ...]] = {}

    def get_extra_state(self) -> Any:
        raise RuntimeError("An accelerated model has no state dict. Save the original, with `save_packed`.")

    def extra_repr(self) -> str:
        shape = self.shape[:2] if self.is_linear else self.shape
        return f"weight={shape}, takes_sign={self.takes_sign}, pool={self.pool is not None}"

    def forward(self, x: Tensor) -> Tensor:
        outputs, inputs = self.shape[:2]
        if x.device.type != "cpu" or x.dtype != torch.float32:
            raise TypeError(f"An accelerated model takes float32 on the CPU, got {x.dtype} on {x.device}.")
        if x.ndim < (1 if self.is_linear else 3) or x.shape[-1 if self.is_linear else -3] != inputs:
            raise ValueError(f"This layer takes {inputs} input channels, got shape {tuple(x.shape)}.")
        if x.requires_grad and torch.is_grad_enabled():
            raise RuntimeError("An accelerated model has no gradient. Train or attack the original.")
        x = x.detach() if x.requires_grad else x
        if self.is_linear:
            return self._convolve(x.reshape(-1, 1, 1, inputs)).reshape(*x.shape[:-1], outputs)
        if x.ndim == 3:
            return self.forward(x[None])[0]
        if self.padding_mode != "zeros":
            x = functional.pad(x, self.padding, self.padding_mode)
        result = self._convolve(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return result if self.channels_last else result.contiguous()

    def _convolve(self, x: Tensor) -> Tensor:
        """From NHWC to NHWC."""
        kernels, threads = load_kernels(), _use_torch_threads()
        images, height, width, inputs = x.shape
        depth = -(-inputs // 32)
        bits = np.empty((images * height * width, depth), np.uint32)
        strays = kernels.pack(x.contiguous().numpy().reshape(-1, inputs), self._gain, self._offset, bits)
        if strays and not self.takes_sign:
            return self._in_float(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        if (height, width) not in self._plans:
            self._plans = {(height, width): self._plan(height, width)}
        size, sources, border, baseline = self._plans[height, width]
        # NumPy asks for huge pages, which spares a large result thousands of page faults.
        flat = np.empty((images, len(sources), self.shape[0]), np.float32)
        packed = bits.reshape(images, height * width, depth)
        kernels.convolve(packed, self._weights.numpy(), sources, border, baseline, self._affine, flat, threads)
        return torch.from_numpy(flat.reshape(images, *size, self.shape[0]))

    def _plan(self, height: int, width: int) -> tuple[Any, ...]:
        """For one input size: the output's size, and the tables that `convolve` follows."""
        left, right, top, bottom = self.padding if self.padding_mode == "zeros" else [0, 0, 0, 0]
        grid = np.pad(
            np.arange(height * width).reshape(height, width), [(top, bottom), (left, right)], constant_values=-1
        )
        span = [(taps - 1) * step + 1 for taps, step in zip(self.shape[2:], self.dilation, strict=True)]
        patches = np.lib.stride_tricks.sliding_window_view(grid, span)
        patches = patches[:: self.stride[0], :: self.stride[1], :: self.dilation[0], :: self.dilation[1]]
        window, ceil_mode = self.pool or ((1, 1), False)
        size = [-(-n // k) if ceil_mode else n // k for n, k in zip(patches.shape, window, strict=False)]
        # A window that overhangs the edge repeats its last pixel, which leaves the maximum as it is.
        rows, columns = (
            np.minimum(np.arange(n * k), end - 1).reshape(n, k)
            for n, k, end in zip(size, window, patches.shape, strict=False)
        )
        sources = patches[rows[:, None, :, None], columns[None, :, None, :]].reshape(
            size[0] * size[1], window[0] * window[1], -1
        )
        patterns, border = np.unique((sources < 0).reshape(-1, sources.shape[2]), axis=0, return_inverse=True)
        baseline = sources.shape[2] * self.shape[1] - self._tap_sums @ patterns.astype(np.int64).T
        tables = sources, border.reshape(sources.shape[:2]), _in_blocks(baseline)
        return size, *(np.ascontiguousarray(table, np.int32) for table in tables)

    def _in_float(self, x: Tensor) -> Tensor:
        outputs, inputs, height, width = self.shape
        words = self._weights.mT.flatten(0, 1)[:outputs].numpy().copy()
        words[:, 1::2] ^= words[:, ::2]
        words = np.ascontiguousarray(words[:, : height * width * -(-inputs // 32)]).reshape(outputs, height, width, -1)
        negative = torch.from_numpy(np.unpackbits(words.view(np.uint8), axis=3, count=inputs, bitorder="little"))
        weight = (1 - 2 * negative.permute(0, 3, 1, 2).float()) * torch.from_numpy(self._alpha).view(-1, 1, 1, 1)
        x = functional.pad(x, self.padding) if self.padding_mode == "zeros" else x
        result = functional.conv2d(x, weight, torch.from_numpy(self._bias), self.stride, 0, self.dilation)
        return result if self.pool is None else functional.max_pool2d(result, self.pool[0], ceil_mode=self.pool[1])


def _in_blocks(table: np.ndarray) -> np.ndarray:
    """From (channels, n) to (blocks, n, LANES), filled up with zeros."""
    lanes = load_kernels().LANES
    padded = np.pad(table, [(0, -len(table) % lanes), (0, 0)])
    return np.ascontiguousarray(padded.reshape(-1, lanes, table.shape[1]).swapaxes(1, 2))


def _padding(layer: nn.Conv2d) -> list[int]:
    """Left, right, top and bottom."""
    if isinstance(layer.padding, str):
        totals = [
            step * (taps - 1) * (layer.padding == "same")
            for step, taps in zip(layer.dilation, layer.kernel_size, strict=True)
        ]
    else:
        totals = [2 * side for side in layer.padding]
    return [side for total in reversed(totals) for side in (total // 2, total - total // 2)]
