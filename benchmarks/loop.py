"""Our loader, classifier and Trainer against a bare PyTorch loop, on random images that are already on the device.

python benchmarks/loop.py [--device cuda] [--steps 50] [--batch-size 256] [--rounds 3]
"""

import argparse
import copy
import statistics
import tempfile
import time
import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from common import describe_machine, quiet_trainer
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.nn import functional

from lightning_utils import CIFAR10DataModule, ImageClassifier
from lightning_utils.models import ConvNet, PreActResNet

GOAL = 0.1  # the share of time that we may add
NETWORKS = [ConvNet, PreActResNet]


def sgd(parameters: Iterable) -> torch.optim.Optimizer:
    """Both sides' optimizer."""
    return torch.optim.SGD(parameters, lr=0.01, momentum=0.9)


def write_cifar(folder: Path, count: int) -> tuple[Tensor, Tensor]:
    """Write `count` random training images in CIFAR-10's binary form, and return them with their labels."""
    records = np.random.RandomState(0).randint(256, size=(count, 1 + 3 * 32 * 32), dtype=np.uint8)
    records[:, 0] = np.arange(count) % 10
    for number, part in enumerate(np.array_split(records, 5), 1):
        part.tofile(folder / f"data_batch_{number}.bin")
    records[:10].tofile(folder / "test_batch.bin")
    return torch.tensor(records[:, 1:]).view(-1, 3, 32, 32), torch.tensor(records[:, 0]).long()


def crop_and_flip(images: Tensor) -> Tensor:
    """CIFAR-10's usual augmentation, with a draw for each image, made on the images' device."""
    count, device = len(images), images.device
    rows, columns = torch.randint(9, (2, count, 1), device=device) + torch.arange(32, device=device)
    columns = torch.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1), columns)
    source = (40 * rows[:, :, None] + columns[:, None, :]).view(count, 1, -1).expand(-1, 3, -1)
    return functional.pad(images, [4] * 4).flatten(2).gather(2, source).view_as(images)


class BareLoop:
    """Training with no DataLoader, no Trainer and no logging."""

    def __init__(self, net: nn.Module, images: Tensor, labels: Tensor, batch_size: int) -> None:
        self.net, self.images, self.labels, self.batch_size = net, images, labels, batch_size
        self.optimizer = sgd(net.parameters())

    def epoch(self) -> None:
        for rows in torch.randperm(len(self.labels), device=self.labels.device).split(self.batch_size):
            self.optimizer.zero_grad()
            functional.cross_entropy(self.net(crop_and_flip(self.images[rows]) / 255), self.labels[rows]).backward()
            self.optimizer.step()


class InTurns(Callback):
    """Times each of the Trainer's epochs, and one of the bare loop after it, so that a drift hits both alike."""

    def __init__(self, bare: BareLoop) -> None:
        self.bare = bare
        self.seconds: list[tuple[float, float]] = []

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.start = now()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        between = now()
        self.bare.epoch()
        self.seconds.append((between - self.start, now() - between))


def now() -> float:
    """The time, once the device has done all that it was given."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def summary(seconds: list[tuple[float, float]], count: int) -> str:
    """The medians over rounds of our time and the bare loop's, each for `count` images, and the verdict."""
    ours, bare = (count / statistics.median(times) for times in zip(*seconds, strict=True))
    added = statistics.median(a / b - 1 for a, b in seconds)
    verdict = "within" if added <= GOAL else "beyond"
    return (
        f"ours {ours:,.0f} images/s, bare {bare:,.0f}; we take {added:+.1%} of time, {verdict} the goal of {GOAL:.0%}"
    )


def main() -> None:
    """Print a line for each network."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=50, help="in an epoch")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3, help="epochs to time, after one that warms up")
    args = parser.parse_args()
    describe_machine(args.device)
    warnings.filterwarnings("ignore", ".*not the official")
    count = args.steps * args.batch_size
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # Windows keeps a file that is mapped
        images, labels = (tensor.to(args.device) for tensor in write_cifar(Path(folder), count))
        for make in NETWORKS:
            net = make().to(args.device)
            turns = InTurns(BareLoop(copy.deepcopy(net), images, labels, args.batch_size))
            data = CIFAR10DataModule(folder, batch_size=args.batch_size, val_split=0, device=args.device)
            trainer = quiet_trainer(accelerator=args.device, max_epochs=1 + args.rounds, callbacks=[turns])
            trainer.fit(ImageClassifier(net, 10, optimizer=sgd), data)
            print(f"{type(net).__name__}, batch {args.batch_size}: {summary(turns.seconds[1:], count)}", flush=True)


if __name__ == "__main__":
    main()
