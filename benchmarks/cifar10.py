"""Top-1 on all of CIFAR-10's test images against the time for an image: in float, in int8 and at our widths.

python benchmarks/cifar10.py RESNET20_WEIGHTS CIFAR10_DIR [--picture docs/images/cifar10.png]
"""

import argparse
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import torch
from common import describe_machine, race
from peers import int8
from quantize import STATISTICS, published
from torch import Tensor, nn

import lightning_utils as lu
from lightning_utils.binary import accelerate, load_packed, quantize
from lightning_utils.models import CompactNet

KEPT, BATCH = Path(__file__).parents[1] / "examples/weights", 16
FLOAT, INT8, OURS = COLOURS = {"PyTorch, float32": "0.45", "ONNX Runtime, int8": "#e08214", "our engine": "#2166ac"}


@dataclass
class Point:
    """One network in one runtime. `form` turns a batch into what `score` takes, and is not timed."""

    name: str
    runtime: str
    score: Callable[[Any], Any]
    form: Callable[[Tensor], Any] = lambda x: x.contiguous(memory_format=torch.channels_last)
    top1: float = 0.0
    milliseconds: float = 0.0


def points(weights: str, data: lu.ImageDataModule, scratch: Path) -> Iterator[Point]:
    """`cifar10_binary` has float inputs, so it is the float network of the shape of `cifar10_fast`."""
    batches = [images for images, _ in islice(data.train_dataloader(), 64)]

    def in_engine(name: str, model: nn.Module) -> Point:
        return Point(name, OURS, accelerate(model, batches[0][:1], verbose=False))

    resnet = lu.ImageClassifier(published(weights), 10, **STATISTICS).eval()
    binary = lu.ImageClassifier(CompactNet(), 10, mean=data.mean, std=data.std).eval()
    load_packed(binary, KEPT / "cifar10_binary.safetensors")
    for name, model in (("ResNet-20", resnet), ("cifar10_binary", binary)):
        yield Point(name, FLOAT, model.to(memory_format=torch.channels_last))
        yield Point(name, INT8, int8(model, [x[:BATCH] for x in batches], scratch), lambda x: x.contiguous().numpy())
    for bits in (8, 4):
        small = quantize(resnet, batches, weights=bits, activations=bits, verbose=False)
        yield in_engine(f"ResNet-20, {bits} / {bits}", small)
    for name in ("cifar10_fast", "cifar10_tiny"):
        yield in_engine(f"{name}, 1 / 4", lu.load_model(KEPT / f"{name}.safetensors"))


def draw(measured: list[Point], path: str) -> None:
    """A colour for each runtime."""
    figure, axes = plt.subplots(figsize=(7.2, 3.9), layout="constrained")
    for runtime, colour in COLOURS.items():
        places = [(point.milliseconds, point.top1) for point in measured if point.runtime == runtime]
        axes.scatter(*zip(*places, strict=True), s=50, color=colour, label=runtime, zorder=2)
    axes.set(xscale="log", xlabel=f"milliseconds for an image, on one thread at batch {BATCH}")
    axes.set(ylabel="CIFAR-10 top-1, %")
    axes.margins(0.16)
    axes.xaxis.set(major_locator=plt.LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter="")
    axes.grid(color="0.92")
    axes.legend(loc="lower right")
    for point in measured:
        is_below = point.name == "cifar10_binary"  # or it would cover its neighbours
        style = {"color": COLOURS[point.runtime], "size": 9, "ha": "center", "va": "top" if is_below else "bottom"}
        place, offset = (point.milliseconds, point.top1), (0, -7 if is_below else 6)
        axes.annotate(point.name.replace(", ", "\n"), place, offset, textcoords="offset points", **style)
    figure.savefig(path, dpi=120)


def main() -> None:
    """Print a row for each point."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", help="Yerlan Idelbayev's for `resnet20`")
    parser.add_argument("data")
    parser.add_argument("--picture")
    args = parser.parse_args()
    torch.set_num_threads(1)
    describe_machine()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    data = lu.CIFAR10DataModule(args.data, batch_size=128, val_split=0, download=False)
    images, labels = map(torch.cat, zip(*data.test_dataloader(), strict=True))
    with tempfile.TemporaryDirectory() as folder:
        measured = list(points(args.weights, data, Path(folder)))
    with torch.inference_mode():
        work = {str(i): partial(point.score, point.form(images[:BATCH])) for i, point in enumerate(measured)}
        for point, seconds in zip(measured, race(work, rounds=31, repeat=3).values(), strict=True):
            scores = torch.cat([torch.as_tensor(point.score(point.form(x))) for x in images.split(BATCH)])
            point.top1 = 100 * float((scores.argmax(1) == labels).double().mean())
            point.milliseconds = 1e3 * seconds / BATCH
            print(f"{point.name:<20} {point.runtime:<19} {point.top1:.2f}%  {point.milliseconds:.3f} ms", flush=True)
    if args.picture:
        draw(measured, args.picture)


if __name__ == "__main__":
    main()
