"""Mu-law companding, by torchaudio's formula. Arrays go through torch, so that the two cannot disagree."""

import math
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from lightning_utils._common.arguments import whole_number
from lightning_utils._common.errors import UsageError, WrongTypeError
from lightning_utils.functional.arrays import as_tensor

Values = TypeVar("Values", Tensor, np.ndarray)


def _as_tensor(values: Tensor | np.ndarray) -> Tensor:
    return values.detach() if isinstance(values, Tensor) else as_tensor(np.asanyarray(values))


def _widest_float(values: Tensor) -> torch.dtype:
    return torch.float32 if values.device.type == "mps" else torch.float64


def mu_law_encode(x: Values, n_quanta: int) -> Values:
    """Turn a signal in [-1, 1] into `int64` codes from 0 to `n_quanta - 1`. Values outside are clamped.

    With `mu = n_quanta - 1`, the signal is compressed to `sign(x) * ln(1 + mu * abs(x)) / ln(1 + mu)`, and that is cut
    into equal steps. An array gives an array and a tensor a tensor, of the same shape.

    >>> mu_law_encode(torch.tensor([-1.0, 0.0, 0.1, 1.0, 7.0]), 256)
    tensor([  0, 128, 203, 255, 255])
    """
    mu, signal = whole_number("n_quanta", n_quanta, 2) - 1, _as_tensor(x)
    if not signal.is_floating_point():
        raise WrongTypeError(
            f"`x` must be floating-point in [-1, 1], got {signal.dtype}. Divide PCM samples by their range."
        )
    if signal.isnan().any():
        raise UsageError("`x` holds NaN, which has no code. Replace it first, as `nan_to_num` does.")
    signal = signal.to(_widest_float(signal)).clamp(-1, 1)
    companded = signal.sign() * (mu * signal.abs()).log1p() / math.log1p(mu)
    codes = ((companded + 1) / 2 * mu + 0.5).long().clamp(0, mu)
    return codes if isinstance(x, Tensor) else codes.numpy()


def mu_law_decode(codes: Values, n_quanta: int) -> Values:
    """Turn codes from 0 to `n_quanta - 1` back into a `float32` signal in [-1, 1].

    With `mu = n_quanta - 1` and `y = 2 * code / mu - 1`, that is `sign(y) * ((1 + mu) ** abs(y) - 1) / mu`.

    >>> mu_law_decode(np.array([0, 255]), 256)
    array([-1.,  1.], dtype=float32)
    """
    mu, levels = whole_number("n_quanta", n_quanta, 2) - 1, _as_tensor(codes)
    levels = levels.to(_widest_float(levels))
    if len(bad := levels[~((levels >= 0) & (levels <= mu) & (levels % 1 == 0))]):
        raise UsageError(f"`codes` must be whole numbers from 0 to {mu}, got {bad[0]:g}. Check `n_quanta`.")
    companded = levels / mu * 2 - 1
    signal = (companded.sign() * (companded.abs() * math.log1p(mu)).expm1() / mu).clamp(-1, 1).float()
    return signal if isinstance(codes, Tensor) else signal.numpy()
