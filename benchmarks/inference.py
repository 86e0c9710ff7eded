"""The sizes of packed files, and popcount inference against float32 and int8, on the same threads.

python benchmarks/inference.py [--threads 2] [--batches 16] [--only ResNet]

To hold both us and torch to AVX2, set LIGHTNING_UTILS_KERNEL=avx2 ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2.
"""

import argparse
import copy
import ctypes
import logging
import re
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import onnxruntime
import torch
from common import describe_machine, race
from onnxruntime import quantization
from torch import Tensor, nn
from torch.nn import functional

from lightning_utils.binary import BinaryActivation, accelerate, binarized, export_onnx, save_packed
from lightning_utils.binary.inference.kernels import machine
from lightning_utils.binary.inference.kernels.kernel import kernel_for
from lightning_utils.models import PreActResNet, XNORNet


def in_onnxruntime(path: Path, x: Tensor) -> Callable[[], object]:
    """A call of an ONNX file, on as many threads as torch has."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow whoever runs next
    session, feed = onnxruntime.InferenceSession(path, options), {"images": x.contiguous().numpy()}
    return lambda: session.run(None, feed)


def int8(model: nn.Module, x: Tensor, scratch: Path) -> Callable[[], object]:
    """ONNX Runtime's static quantization of the same model, from float input to float output."""

    class Calibration(quantization.CalibrationDataReader):
        batches = iter([{"images": x.contiguous().numpy()}])

        def get_next(self) -> dict | None:
            return next(self.batches, None)

    torch.onnx.export(model, (x,), scratch / "float.onnx", input_names=["images"], dynamo=False)
    types = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QInt8}
    quantization.quantize_static(
        scratch / "float.onnx", scratch / "int8.onnx", Calibration(), per_channel=True, **types
    )
    return in_onnxruntime(scratch / "int8.onnx", x)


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


WORK = {  # the model, and the shape of an image
    "3x3, 256 channels": (lambda: nn.Conv2d(256, 256, 3, padding=1, bias=False), (256, 16, 16)),
    "3x3, 512 channels": (lambda: nn.Conv2d(512, 512, 3, padding=1, bias=False), (512, 8, 8)),
    "XNORNet": (XNORNet, (3, 32, 32)),
    "ResNet-18": (lambda: resnet((64, 128, 256, 512), 4), (3, 32, 32)),
    "ResNet-20": (lambda: resnet((16, 32, 64), 6), (3, 32, 32)),
}


def compare(title: str, batches: list[int], scratch: Path) -> None:
    """Time one model. Ours packs its input in every call."""
    make, shape = WORK[title]
    model, is_a_layer = make().eval(), shape[0] > 3
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            nn.init.normal_(norm.bias, std=0.3)
    with binarized(model, layers="*" if is_a_layer else None):
        images = torch.rand(max(batches), *shape).to(memory_format=torch.channels_last)
        images = images.round_().mul_(2).sub_(1) if is_a_layer else images
        kernel_for.cache_clear()
        start, fast = time.perf_counter(), accelerate(model, images[:1], verbose=False)
        print(f"{title}: accelerate, with compiling and the first call, takes {time.perf_counter() - start:.2f} s")
        floats = ordinary(model)
    for batch in batches:
        x = images[:batch]
        work = {"float32": partial(floats, x), "ours": partial(fast, x), "int8": int8(floats, x, scratch)}
        with torch.inference_mode():
            seconds = race(work, rounds=9, repeat=16 // batch + 1)
            memory = [f"{peak_megabytes(work[name]):.0f}" for name in ("float32", "ours") if sys.platform == "linux"]
        cells = [
            f"{name} {1e3 * taken:7.2f} ms ({seconds['float32'] / taken:4.1f}x)" for name, taken in seconds.items()
        ]
        print(f"  batch {batch:>2}: {'  '.join(cells)}  peak MB {' and '.join(memory)}", flush=True)


def compare_files(scratch: Path) -> None:
    """The sizes of a binary PreActResNet-18 in each format, and its speed in ONNX Runtime."""
    x = torch.rand(16, 3, 32, 32)
    with binarized(PreActResNet(18).eval()) as net:
        torch.save(net.state_dict(), scratch / "float.pt")
        save_packed(net, scratch / "packed.pt")
        torch.onnx.export(net, (x,), scratch / "float.onnx", input_names=["images"], dynamo=False)
        export_onnx(net, x, scratch / "packed.onnx")
    for title, suffix in (("packed file", "pt"), ("ONNX", "onnx")):
        whole, packed = ((scratch / f"{name}.{suffix}").stat().st_size for name in ("float", "packed"))
        print(f"{title}: {whole:,} bytes in float, {packed:,} packed, {whole / packed:.1f}x smaller")
    seconds = race({name: in_onnxruntime(scratch / f"{name}.onnx", x) for name in ("float", "packed")}, rounds=9)
    print(f"ONNX Runtime {onnxruntime.__version__}: packed takes {seconds['packed'] / seconds['float']:.2f}x the time")


def main() -> None:
    """Print sizes, then times."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16, 64])
    parser.add_argument("--only", default="", help="a part of a row's title, or `files`")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    describe_machine()
    print(f"kernel: {machine.chosen().name}; torch's: {torch.backends.cpu.get_cpu_capability()}")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    onnxruntime.set_default_logger_severity(3)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if options.only in "files":
            compare_files(scratch)
        for title in WORK:
            if options.only in title:
                compare(title, options.batches, scratch)


if __name__ == "__main__":
    main()
