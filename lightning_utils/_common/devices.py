"""What differs between the CPU and other devices."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor


def is_on_cpu(tensor: Tensor) -> bool:
    """Whether to use a form that is tuned for the CPU. What `torch.fx` traces has no device, and gets that form."""
    return tensor.is_cpu if isinstance(tensor, Tensor) else True


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Send a small array to `device` without waiting for it."""
    tensor = torch.from_numpy(array)
    if device.type in ("cpu", "mps"):  # Apple's GPU might read the array after it has been freed
        return tensor.to(device)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def random_state() -> dict[str, Any]:
    """That of torch's generator on the CPU, NumPy's and Python's, in types that `weights_only` loads."""
    generator = np.random.get_state(legacy=False)
    numpy = {**generator, "state": {name: np.asarray(x).tolist() for name, x in generator["state"].items()}}
    return {"torch": torch.get_rng_state(), "numpy": numpy, "python": random.getstate()}


def set_random_state(state: Mapping[str, Any]) -> None:
    """The inverse of `random_state`."""
    torch.set_rng_state(state["torch"])
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch on the CPU and on `device` inside the block, and put those, NumPy's and Python's generators back."""
    on_cpu, states = device.type == "cpu", (np.random.get_state(), random.getstate())
    with torch.random.fork_rng([] if on_cpu else [device], device_type="cuda" if on_cpu else device.type):
        (torch.default_generator.manual_seed if on_cpu else torch.manual_seed)(seed)
        try:
            yield
        finally:
            np.random.set_state(states[0])
            random.setstate(states[1])
