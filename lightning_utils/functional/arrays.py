"""NumPy arrays as tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_utils._common.errors import WrongTypeError


def as_tensor(values: Any) -> Tensor:
    """`torch.as_tensor`, also for arrays that are reversed, read-only or in the other byte order."""
    if isinstance(values, np.ndarray):
        if np.ma.is_masked(values):
            raise WrongTypeError("The array's mask would be lost. Pass its `compressed()` or `filled(...)`.")
        values = values.astype(values.dtype.newbyteorder("="), order="C")
    return torch.as_tensor(values)
