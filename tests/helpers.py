import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from torch import nn
from torch.utils.data import DataLoader

ROOT = Path(__file__).parents[1]
STORED = ROOT / "tests" / "stored"
TWO_RANKS = {"devices": 2, "strategy": "ddp_fork"}
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


def trainer(*callbacks, **options):
    defaults = {
        "accelerator": "cpu",
        "devices": 1,
        "max_epochs": -1 if "max_steps" in options else 1,
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in callbacks),
    }
    return Trainer(callbacks=list(callbacks), **{**defaults, **options})


def python(code, *args, **options):
    command = [sys.executable, "-c", code, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, **options)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


class Stranger(LightningModule):
    """A module that knows nothing of the package."""

    def __init__(self, net=None, optimizer=sgd):
        super().__init__()
        self.net, self.make_optimizer = small_net() if net is None else net, optimizer

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", nn.functional.cross_entropy(self(batch[0]), batch[1]), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def small_net(channels=3, classes=4):
    return nn.Sequential(
        *(nn.Conv2d(channels, 6, 3, padding=1), nn.Tanh(), nn.Conv2d(6, 5, 3), nn.BatchNorm2d(5), nn.Tanh()),
        *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(20, 8), nn.Tanh(), nn.Linear(8, classes)),
    )


def batches(count=5, shape=(3, 6, 6), size=8, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    return [
        (torch.rand(size, *shape, generator=generator, dtype=dtype), torch.randint(4, (size,), generator=generator))
        for _ in range(count)
    ]


def loader(items=None):
    return DataLoader(batches() if items is None else items, batch_size=None)


def snapshot(module):
    return {key: value.clone() for key, value in module.state_dict().items()}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def is_binary(weight):
    magnitude = weight.detach().abs().flatten(1)
    return bool((magnitude == magnitude[:, :1]).all())


class Crash(Callback):
    def __init__(self, step, error=None):
        self.step, self.error = step, error or RuntimeError("crash")

    def on_before_backward(self, trainer, pl_module, loss):
        if trainer.global_step == self.step:
            raise self.error
