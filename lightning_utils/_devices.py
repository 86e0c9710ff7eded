"""What differs between the CPU and other devices."""

import numpy as np
import torch
from torch import Tensor


def is_on_cpu(tensor: Tensor) -> bool:
    """Whether to use a form that is tuned for the CPU. What `torch.fx` traces has no device, and gets that form."""
    return not isinstance(tensor, Tensor) or tensor.is_cpu


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Send a small array to `device` without waiting for it."""
    tensor = torch.from_numpy(array)
    if device.type in ("cpu", "mps"):  # Apple's GPU might read the array after it has been freed
        return tensor.to(device)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
