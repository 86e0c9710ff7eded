"""Test top-1 on MNIST for every low-bit method, as a table for the docs.

python benchmarks/methods.py DATA_DIR [--epochs 2] [--only Bop]
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch
from common import describe_machine, quiet_trainer
from lightning.pytorch import seed_everything

from lightning_utils import BinarizeWeights, ImageClassifier, MNISTDataModule, binary
from lightning_utils.models import ConvNet, XNORNet
from lightning_utils.schedules import CosineSchedule

ADAM = partial(torch.optim.Adam, lr=3e-3)
BOP = partial(binary.Bop, lr=3e-3, adaptivity=1e-3, threshold=1e-6)
CONVNET = partial(ConvNet, width=24)

# By name: the network, the callback's options and the optimizer.
METHODS = {
    "float": (CONVNET, None, ADAM),
    "`XNORQuantizer`": (CONVNET, {}, ADAM),
    "`XNORQuantizer`, `start=0.4`": (CONVNET, {"start": 0.4}, ADAM),
    "`LearnedScaleQuantizer`": (CONVNET, {"quantizer": binary.LearnedScaleQuantizer()}, ADAM),
    "`IRNetQuantizer(t_min=0.1)`": (CONVNET, {"quantizer": binary.IRNetQuantizer(t_min=0.1)}, ADAM),
    "`ReCUQuantizer`": (CONVNET, {"quantizer": binary.ReCUQuantizer()}, ADAM),
    "`TernaryQuantizer`": (CONVNET, {"quantizer": binary.TernaryQuantizer()}, ADAM),
    "`BitNetQuantizer`": (CONVNET, {"quantizer": binary.BitNetQuantizer()}, ADAM),
    # Weights of size 1 need a BatchNorm after them, and the head has none.
    "`Bop`, convolutions only": (CONVNET, {"exclude": "net.head"}, BOP),
    "`Bop`, with latent weights in the head": (CONVNET, {}, BOP),
    "IR-Net, fully binary": (
        partial(XNORNet, width=16, gradient="irnet"),
        {"quantizer": binary.IRNetQuantizer()},
        ADAM,
    ),
    "ReCU, fully binary": (partial(XNORNet, width=16, gradient="recu"), {"quantizer": binary.ReCUQuantizer()}, ADAM),
}


def main() -> None:
    """Print the table. Each score is that of the packed file, in a model with no callback."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir")
    parser.add_argument("--cache_dir")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--only", default="", help="train only the methods with this in their name")
    args = parser.parse_args()
    describe_machine()
    print("| method | top-1 | packed bytes |\n| --- | --- | --- |")
    for name, (network, options, optimizer) in METHODS.items():
        if args.only not in name:
            continue
        seed_everything(0, verbose=False)
        data = MNISTDataModule(args.data_dir, cache_dir=args.cache_dir, batch_size=128, val_split=0)
        build = partial(ImageClassifier, num_classes=10, mean=data.mean, std=data.std)
        model = build(network(in_channels=1), optimizer=optimizer, lr_scheduler=CosineSchedule(), label_smoothing=0.1)
        callbacks = [] if options is None else [BinarizeWeights(**options)]
        quiet_trainer(max_epochs=args.epochs, callbacks=callbacks).fit(model, data)
        size = ""
        if options is not None:
            with tempfile.TemporaryDirectory() as folder:
                binary.save_packed(model, path := Path(folder, "model.safetensors"))
                binary.load_packed(model := build(network(in_channels=1)), path)
                size = f"{path.stat().st_size:,}"
        top1 = quiet_trainer().test(model, data, verbose=False)[0]["test_top1"]
        print(f"| {name} | {top1:.4f} | {size} |", flush=True)


if __name__ == "__main__":
    main()
