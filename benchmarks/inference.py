"""`accelerate` against float32 and int8 on the same threads, and the sizes and speeds of exported files.

python benchmarks/inference.py [--threads 2] [--batches 16] [--only ResNet "1 / 4"] [--against 84f5f78] [--files]

To hold all three to AVX2 on a newer CPU, see `only_avx2.c`.
"""

import argparse
import copy
import ctypes
import importlib
import logging
import re
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime
import torch
import torchvision
from common import describe_machine, package_at, race
from peers import in_onnxruntime, int8
from torch import Tensor, nn
from torch.nn import functional

from lightning_utils.binary import (
    BinaryActivation,
    TernaryQuantizer,
    accelerate,
    binarized,
    export_onnx,
    quantize,
    save_packed,
)
from lightning_utils.binary.inference import jit, target
from lightning_utils.models import CompactNet, PreActResNet, XNORNet


def peak_megabytes(work: Callable[[], object]) -> float:
    """By how much a call raises the process's memory at most. Linux only."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    work()
    after = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return (int(after[1]) - int(before[1])) / 1e3


class Residual(nn.Module):
    """Sign, convolution and BatchNorm, with a shortcut around them that pools and pads. The float twin has no sign."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.sign, self.extra = BinaryActivation(), (outputs - inputs) // 2
        self.conv, self.norm = nn.Conv2d(inputs, outputs, 3, outputs // inputs, 1, bias=False), nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        out = self.norm(self.conv(self.sign(x)))
        out += functional.pad(functional.avg_pool2d(x, 2), (0, 0, 0, 0, self.extra, self.extra)) if self.extra else x
        return functional.hardtanh(out, inplace=True)


def resnet(widths: tuple[int, ...], layers: int) -> nn.Module:
    """So many residual layers at each width."""
    outputs = [width for width in widths for _ in range(layers)]
    stem = [nn.Conv2d(3, widths[0], 3, padding=1, bias=False), nn.BatchNorm2d(widths[0])]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10)]
    return nn.Sequential(*stem, *map(Residual, [widths[0], *outputs], outputs), *head)


def ordinary(model: nn.Module) -> nn.Module:
    """The float32 network of the same shape. Where a sign is the only activation, a ReLU in place stands for it."""
    twin = copy.deepcopy(model).to(memory_format=torch.channels_last)
    for name, module in list(twin.named_modules()):
        if isinstance(module, BinaryActivation):
            twin.set_submodule(name, nn.ReLU(inplace=True) if isinstance(model, XNORNet) else nn.Identity())
    return twin


def convolution(channels: int) -> nn.Module:
    """One 3x3 layer."""
    return nn.Sequential(nn.Conv2d(channels, channels, 3, padding=1, bias=False))


BITS = {
    "1 / 4": (1, 4),
    "2 / 4": (2, 4),
    "ternary / 4": (TernaryQuantizer(), 4),
    "1 / 8": (1, 8),
    "4 / 4": (4, 4),
    "8 / 8": (8, 8),
}
WORK: list[tuple[str, Callable[[], nn.Module], tuple[int, int, int], list[str]]] = [
    ("3x3, 128 channels", partial(convolution, 128), (128, 16, 16), ["1 / 4"]),
    ("3x3, 256 channels", partial(convolution, 256), (256, 16, 16), [*BITS, "1 / 1"]),
    ("3x3, 512 channels", partial(convolution, 512), (512, 8, 8), ["1 / 4", "1 / 1"]),
    ("CompactNet", CompactNet, (3, 32, 32), ["1 / 4", "4 / 4"]),
    ("ResNet-18 at 224", torchvision.models.resnet18, (3, 224, 224), ["1 / 4"]),
    ("MobileNetV2 at 224", torchvision.models.mobilenet_v2, (3, 224, 224), ["4 / 4"]),
    ("XNORNet", XNORNet, (3, 32, 32), ["1 / 1"]),
    ("ResNet-18 at 32", partial(resnet, (64, 128, 256, 512), 4), (3, 32, 32), ["1 / 1"]),
    ("ResNet-20", partial(resnet, (16, 32, 64), 6), (3, 32, 32), ["1 / 1"]),
]


def low_bit(model: nn.Module, bits: str, images: Tensor) -> nn.Module:
    """A network's first and last layer stay real. `CompactNet`'s first is its fixed one."""
    options: Any = {"layers": "*"} if images.shape[1] > 3 else {"binary_first": isinstance(model, CompactNet)}
    if bits in BITS:
        return quantize(model, [images[:4]], weights=BITS[bits][0], activations=BITS[bits][1], verbose=False, **options)
    with binarized(model, **options):
        return copy.deepcopy(model)


def compare(
    title: str, model: nn.Module, shape: tuple[int, ...], bits: str, options: argparse.Namespace, scratch: Path
) -> None:
    """Time one model, from floats to floats."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d) and norm.affine:
            nn.init.normal_(norm.bias, std=0.3)
    images = torch.rand(max(*options.batches, 4), *shape).to(memory_format=torch.channels_last)
    if shape[0] > 3 and bits == "1 / 1":
        images.round_().mul_(2).sub_(1)
    small, floats = low_bit(model, bits, images), ordinary(model)
    jit.compiled_kernel.cache_clear()
    start, models = time.perf_counter(), {"float32": floats, "ours": accelerate(small, images[:1], verbose=False)}
    print(f"{title}, {bits}: accelerate, with compiling and the first call, takes {time.perf_counter() - start:.2f} s")
    if options.against and bits == "1 / 1":
        models[options.against] = importlib.import_module("earlier.binary").accelerate(small, images[:1], verbose=False)
    if options.files:
        export_onnx(small, images[:1], scratch / "ours.onnx")
    for batch in options.batches:
        x = images[:batch]
        work, array = {name: partial(each, x) for name, each in models.items()}, x.contiguous().numpy()
        work["int8"] = partial(int8(floats, [x], scratch), array)
        if options.files:
            work["our ONNX"] = partial(in_onnxruntime(scratch / "ours.onnx"), array)
        with torch.inference_mode():
            seconds = race(work, rounds=options.rounds, repeat=16 // batch if shape[1] < 100 else 1)
            memory = [f"{peak_megabytes(work[name]):.0f}" for name in ("float32", "ours") if sys.platform == "linux"]
        cells = [
            f"{name} {1e3 * taken:7.2f} ms ({seconds['float32'] / taken:4.1f}x)" for name, taken in seconds.items()
        ]
        print(f"  batch {batch:>2}: {'  '.join(cells)}  peak MB {' and '.join(memory)}", flush=True)


def compare_files(scratch: Path) -> None:
    """The sizes of a binary PreActResNet-18 in each format."""
    x = torch.rand(2, 3, 32, 32)
    with binarized(PreActResNet(18).eval()) as net:
        torch.save(net.state_dict(), scratch / "float.pt")
        save_packed(net, scratch / "packed.pt")
        torch.onnx.export(net, (x,), scratch / "float.onnx", input_names=["images"], dynamo=False)
        export_onnx(net, x, scratch / "packed.onnx")
    for title, suffix in (("packed file", "pt"), ("ONNX", "onnx")):
        whole, packed = ((scratch / f"{name}.{suffix}").stat().st_size for name in ("float", "packed"))
        print(f"{title}: {whole:,} bytes in float, {packed:,} packed, {whole / packed:.1f}x smaller")


def main() -> None:
    """Print sizes, then times."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", nargs="+", default=[], help="texts that a row's title must all have")
    parser.add_argument("--against", help="a git revision, whose engine then runs the fully binary rows too")
    parser.add_argument("--files", action="store_true", help="also export each model, and run that in ONNX Runtime")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    describe_machine()
    print(f"kernel: {target.chosen().name}; torch's: {torch.backends.cpu.get_cpu_capability()}")
    print(f"ONNX Runtime {onnxruntime.__version__}")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    onnxruntime.set_default_logger_severity(3)
    torch.manual_seed(0)
    if options.against:
        package_at(options.against)
    with tempfile.TemporaryDirectory() as folder:
        if options.files:
            compare_files(Path(folder))
        for title, make, shape, widths in WORK:
            for bits in widths:
                if all(text in f"{title}, {bits}" for text in options.only):
                    compare(title, make().eval(), shape, bits, options, Path(folder))


if __name__ == "__main__":
    main()
