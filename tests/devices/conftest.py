"""The `gpu` fixture: each device other than the CPU that this process can use."""

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

from tests.devices import simulation
from tests.helpers import trainer

IS_SIMULATED = bool(os.environ.get(simulation.SWITCH))
REAL = [pytest.param("cuda", marks=pytest.mark.cuda), *["mps"] * torch.backends.mps.is_available()]


@dataclass
class GPU:
    device: torch.device
    trainer_options: Callable[[], dict]
    waits: Callable[[], int]  # how often the host has waited so far

    def trainer(self, *callbacks, **options):
        return trainer(*callbacks, **self.trainer_options(), **options)


@pytest.fixture(params=[simulation.NAME] if IS_SIMULATED else REAL)
def gpu(request):
    if request.param == simulation.NAME:
        device = simulation.install()
        with simulation.running():
            yield GPU(
                device,
                lambda: {"strategy": simulation.Strategy(), "accelerator": "auto"},
                lambda: len(simulation.waits),
            )
    elif request.param == "mps":  # which cannot tell when it waits
        yield GPU(torch.device("mps"), lambda: {"accelerator": "mps"}, lambda: 0)
    else:
        with (
            warnings.catch_warnings(record=True) as caught,
            torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False),
        ):
            warnings.filterwarnings("always", ".*synchronizing CUDA operation")
            torch.cuda.set_sync_debug_mode("warn")
            yield GPU(
                torch.device("cuda", 0),
                lambda: {"accelerator": "cuda"},
                lambda: sum("synchronizing CUDA operation" in str(warning.message) for warning in caught),
            )
            torch.cuda.set_sync_debug_mode("default")
