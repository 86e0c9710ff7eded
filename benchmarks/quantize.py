"""A published ResNet-20 on all of CIFAR-10's test images, after calibration alone or after some epochs of training.

python benchmarks/quantize.py WEIGHTS CIFAR10_DIR [--bits 8 4] [--epochs N --folder RUNS] [--zero] [--steps N]

WEIGHTS are Yerlan Idelbayev's for `resnet20`. A run in RUNS goes on from where it was stopped.
"""

import argparse
from functools import partial

import torch
from common import describe_machine, quiet_trainer
from torch import Tensor, nn
from torch.nn import functional

import lightning_utils as lu
from lightning_utils.binary import IntegerQuantizer, quantize
from lightning_utils.checkpoints import load_weights
from lightning_utils.objectives import Distillation
from lightning_utils.schedules import CosineSchedule

STATISTICS = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}  # ImageNet's, which its author used
RATES = {1: 2e-3, 2: 2e-3, 3: 1e-3}  # Adam's by the bits, and 5e-4 for more


class Residual(nn.Module):
    """Two convolutions, and a shortcut that drops pixels and adds channels of zeros where the width doubles."""

    def __init__(self, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(width // stride, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        branch = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        if branch.shape != x.shape:
            x = functional.pad(x[..., ::2, ::2], [0] * 4 + [x.shape[1] // 2] * 2)
        return branch.add_(x).relu_()


def published(path: str) -> nn.Module:
    """The network with its weights."""
    net = nn.Sequential()
    net.conv1, net.bn1, net.relu = nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU(inplace=True)
    for stage, (width, stride) in enumerate([(16, 1), (32, 2), (64, 2)], 1):
        net.add_module(f"layer{stage}", nn.Sequential(*[Residual(width, each) for each in (stride, 1, 1)]))
    net.pool, net.flatten, net.linear = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    load_weights(net, path)
    return net.to(memory_format=torch.channels_last)


def trained(args: argparse.Namespace, data: lu.ImageDataModule, bits: int) -> lu.ImageClassifier:
    """Adam along a cosine, with the float network as the teacher."""
    model = lu.ImageClassifier(
        published(args.weights),
        10,
        optimizer=partial(torch.optim.Adam, lr=RATES.get(bits, 5e-4)),
        lr_scheduler=CosineSchedule(),
        objective=Distillation(published(args.weights), temperature=4, **STATISTICS),
        **STATISTICS,
    )
    trainer = quiet_trainer(max_epochs=args.epochs, max_steps=args.steps, limit_val_batches=0)
    trainer.callbacks.append(lu.Quantize(weights=IntegerQuantizer(bits, zero=args.zero or None), activations=bits))
    saver = lu.TemplateCheckpoint(f"{args.folder}/{bits}/%.pt", every_n_train_steps=100, keep_last=1)
    trainer.callbacks.append(saver)
    trainer.fit(model, data, ckpt_path="last")
    return model


def main() -> None:
    """Print top-1 for each width. The first and the last layer stay real."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights")
    parser.add_argument("data")
    parser.add_argument("--bits", type=int, nargs="+", default=[8, 4], help="of both the weights and the inputs")
    parser.add_argument("--epochs", type=int, default=0)
    parser.add_argument("--steps", type=int, default=-1, help="stop after so many, and score training images")
    parser.add_argument("--folder", default="runs/quantize")
    parser.add_argument("--zero", action="store_true", help="make 0 a level at two bits too")
    args = parser.parse_args()
    describe_machine()
    for bits in args.bits:
        torch.manual_seed(0)
        data = lu.CIFAR10DataModule(args.data, batch_size=128, val_split=0, download=False)
        if args.epochs:
            model = trained(args, data, bits)
        else:
            model = lu.ImageClassifier(published(args.weights), 10, **STATISTICS)
            model = quantize(model, data, weights=IntegerQuantizer(bits), activations=bits, verbose=False)
        images = data.test_dataloader() if args.steps < 0 else torch.utils.data.DataLoader(data.dataset_train, 128)
        (scores,) = quiet_trainer(limit_test_batches=79).test(model, images, verbose=False)
        print(f"{bits} / {bits}: top-1 {scores['test_top1']:.2%}, loss {scores['test_loss']:.3f}", flush=True)


if __name__ == "__main__":
    main()
