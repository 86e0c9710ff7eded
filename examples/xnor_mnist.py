"""Train a narrow XNOR-Net on MNIST, store it at one bit a weight, and run it by popcount.

python examples/xnor_mnist.py --data_dir data
"""

import argparse
from functools import partial
from pathlib import Path

import torch
from lightning.pytorch import Trainer, seed_everything

from lightning_utils import BinarizeWeights, ImageClassifier, MNISTDataModule
from lightning_utils.binary import accelerate, binary_summary, load_packed, save_packed
from lightning_utils.models import XNORNet
from lightning_utils.schedules import CosineSchedule

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data_dir", default="data")
parser.add_argument("--cache_dir")
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--out", type=Path, default="runs/xnor_mnist.safetensors")
args = parser.parse_args()

seed_everything(42)
data = MNISTDataModule(args.data_dir, cache_dir=args.cache_dir, batch_size=64, val_split=0)


def build() -> ImageClassifier:
    """An untrained classifier."""
    net = XNORNet(num_classes=data.num_classes, in_channels=data.in_channels, width=32, gradient="polynomial")
    return ImageClassifier(
        net,
        data.num_classes,
        mean=data.mean,
        std=data.std,
        optimizer=partial(torch.optim.Adam, lr=3e-3),
        lr_scheduler=CosineSchedule(),
        label_smoothing=0.1,
    )


trained = build()
trainer = Trainer(
    max_epochs=args.epochs, devices=1, callbacks=[BinarizeWeights()], logger=False, enable_checkpointing=False
)
trainer.fit(trained, data)
images, labels = zip(*data.test_dataloader(), strict=True)
print(binary_summary(trained, images[0][:1]))

save_packed(trained, args.out)
print(f"{args.out} has {args.out.stat().st_size:,} bytes.")
loaded = build()
load_packed(loaded, args.out)
models = {"trained": trained.eval(), "loaded": loaded.eval(), "accelerated": accelerate(loaded, images[0])}

with torch.inference_mode():
    predicted = {name: torch.cat([model(batch).argmax(1) for batch in images]) for name, model in models.items()}
for name, classes in predicted.items():
    top1, changed = (classes == torch.cat(labels)).float().mean(), (classes != predicted["trained"]).sum()
    print(f"{name}: test top-1 {top1:.4f}, {changed} predictions changed")
