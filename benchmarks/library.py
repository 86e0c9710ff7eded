"""An exported `CompactNet` on each target: times from C and in node, and what emulators count.

python benchmarks/library.py [--only x86 start aarch64 wasm m4] [--node-modules FOLDER]

FOLDER is where `npm install onnxruntime-web` has run. The x86 rows need `cc`.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import warnings
from contextlib import chdir
from pathlib import Path

import torch
from common import describe_machine, race
from llvmlite import binding
from torch import nn

sys.path.append(str(ROOT := Path(__file__).resolve().parents[1]))

import lightning_utils as lu
from lightning_utils.binary import accelerate, export_library, export_onnx, quantize
from lightning_utils.binary.inference import jit, schedule, target
from lightning_utils.binary.inference.forward import Traced
from lightning_utils.binary.inference.library import objects
from tests.binary.inference.systems import CortexM4, zig

IMAGES = torch.randint(256, (8, 3, 32, 32), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
TIMER = """#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include "net.h"
int main(void) {
    static uint8_t pixels[3072]; float scores[NET_CLASSES]; void *workspace = malloc(NET_WORKSPACE_BYTES);
    for (int i = 0; i < 3072; i++) pixels[i] = rand();
    net_run(pixels, scores, workspace);
    struct timespec a, b; clock_gettime(CLOCK_MONOTONIC, &a);
    for (int i = 0; i < 200; i++) net_run(pixels, scores, workspace);
    clock_gettime(CLOCK_MONOTONIC, &b);
    printf("%.9f", (b.tv_sec - a.tv_sec + 1e-9 * (b.tv_nsec - a.tv_nsec)) / 200);
}"""
NODE = """const ort = require("onnxruntime-web"), fs = require("fs");
ort.env.wasm.numThreads = 1;
(async () => {
  const net = (await WebAssembly.instantiate(fs.readFileSync("net.wasm"))).instance.exports;
  const start = net.memory.grow(99) * 65536;
  new Uint8Array(net.memory.buffer, start, 3072).forEach((_, i, bytes) => (bytes[i] = 256 * Math.random()));
  const session = await ort.InferenceSession.create(fs.readFileSync("float.onnx"));
  const images = new ort.Tensor("float32", Float32Array.from({ length: 3072 }, Math.random), [1, 3, 32, 32]);
  const work = [() => net.net_run(start, start + 4096, start + 8192), () => session.run({ images })], times = [[], []];
  for (let round = 0; round < 30; round++) for (const i of [0, 1]) {
    const before = performance.now();
    for (let n = 0; n < 20; n++) await work[i]();
    times[i].push((performance.now() - before) / 20);
  }
  console.log(...times.map((each) => each.slice(9).sort((a, b) => a - b)[10]), ort.env.versions.web);
})();"""
IN_PYTHON = """import numpy, onnxruntime
onnxruntime.InferenceSession("float.onnx").run(None, {"images": numpy.zeros((1, 3, 32, 32), "f")})"""
MEASURE = """#include <stdio.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>
int main(int count, char **words) {
    if (!fork()) execv(words[1], words + 1);
    struct rusage usage; int status; wait3(&status, 0, &usage);
    printf("\\n%ld", usage.ru_maxrss);
    return status != 0;
}"""


def networks(*widths: int) -> tuple[nn.Module, nn.Module]:
    """In float, and at 1 / 4."""
    model = lu.ImageClassifier(lu.models.CompactNet(widths=widths), 10, mean=[0.5] * 3, std=[0.25] * 3).eval()
    return model, quantize(model, [IMAGES / 255], weights=1, activations=4, binary_first=True, verbose=False)


def output_of(*words: object, **options: object) -> str:
    """Of a command that must succeed."""
    return subprocess.check_output(list(map(str, words)), text=True, **options)


def x86(_: argparse.Namespace) -> None:
    """One image from C, and by `accelerate`."""
    Path("timer.c").write_text(TIMER)
    for widths in ((64, 160, 256), (16, 32, 64)):
        export_library(small := networks(*widths)[1], x := IMAGES[:1] / 255, "net.o")
        output_of("cc", "-O2", "timer.c", "net.o", "-o", "timer")
        fast, x, rounds = accelerate(small, x, verbose=False), x.contiguous(memory_format=torch.channels_last), []
        with torch.inference_mode():
            rounds = [(float(output_of("./timer")), race({"": lambda f=fast, x=x: f(x)}, 1, 200)[""]) for _ in range(9)]
        in_c, in_python = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"x86, {widths}: {1e3 * in_c:.3f} ms from C, {1e3 * in_python:.3f} by accelerate, {in_python / in_c:.2f}x"
        )


def start(_: argparse.Namespace) -> None:
    """A whole process that classifies one image. A small parent starts it, since a child inherits the peak memory."""
    model, small = networks(64, 160, 256)
    export_library(small, IMAGES / 255, "net.o")
    export_onnx(model, IMAGES / 255, "float.onnx")
    Path("image.ppm").write_bytes(b"P6 32 32 255\n" + bytes(3072))
    Path("measure.c").write_text(MEASURE)
    output_of("cc", "-O2", "measure.c", "-o", "measure")
    output_of("cc", "-O2", "-I.", ROOT / "examples/c/classify.c", "net.o", "-o", "classify")
    for name, words in (
        ("C", ["./classify", "image.ppm"]),
        ("ONNX Runtime in Python", [sys.executable, "-c", IN_PYTHON]),
    ):
        seconds = race({"": lambda words=words: output_of("./measure", *words)}, 9)[""]
        print(f"start, {name}: {1e3 * seconds:.1f} ms, {int(output_of('./measure', *words).split()[-1]) / 1e3:.1f} MB")


def aarch64(_: argparse.Namespace) -> None:
    """The innermost loop of a fully binary convolution, from its assembly."""
    x, system = torch.ones(1, 256, 16, 16), next(each for each in target.OTHER_SYSTEMS if "aarch64" in each.name)
    layer = quantize(
        nn.Sequential(nn.Conv2d(256, 256, 3)), [x.normal_()], weights=1, activations=1, layers="*", verbose=False
    )
    module = objects.module_of(schedule.lower(Traced.of(layer, [x]).network, [x.shape], system), system, "run")
    blocks = jit.machine_for(system).emit_assembly(binding.parse_assembly(str(module))).split("\n.LBB")
    names = re.findall(
        r"^\t([a-z][\w.]*)", max(blocks, key=lambda x: x.count("\tcnt")).partition("\tb.")[0], re.MULTILINE
    )
    rounds = names.count("cnt") / 4
    print(f"aarch64: {(len(names) + 1) / rounds:.1f} instructions for 512 products, with the loads and the loop")


def wasm(options: argparse.Namespace) -> None:
    """One image in node, on one thread."""
    model, small = networks(64, 160, 256)
    export_library(small, IMAGES / 255, "net.o", target="wasm32")
    export_onnx(model, IMAGES / 255, "float.onnx")
    zig("wasm-ld", "--no-entry", "--export=net_run", "net.o", "-o", "net.wasm")
    environment = {**os.environ, "NODE_PATH": str(options.node_modules / "node_modules")}
    ours, theirs, version = output_of("node", "-e", NODE, env=environment).split()
    print(
        f"wasm: {float(ours):.2f} ms, and {float(theirs):.2f} in float by onnxruntime-web {version}, "
        f"{float(theirs) / float(ours):.1f}x"
    )


def m4(_: argparse.Namespace) -> None:
    """The kept tiny network, and a narrower one."""
    _on_m4("cifar10_tiny", lu.load_model(ROOT / "examples/weights/cifar10_tiny.safetensors"))
    _on_m4("(32, 64, 128)", networks(32, 64, 128)[1])


def _on_m4(name: str, model: nn.Module) -> None:
    """Thumb's instructions have 2 or 4 bytes, which their first half tells."""
    export_library(model, IMAGES / 255, "net.o", target="cortex-m4")
    library, lengths, total = CortexM4("net.o"), {}, [0]

    def count(machine: object, address: int, size: int, _: object) -> None:
        if (address, size) not in lengths:
            code, place, lengths[address, size] = machine.mem_read(address, size), 0, 0
            while place < size:
                place += 4 if code[place + 1] >= 0xE8 else 2
                lengths[address, size] += 1
        total[0] += lengths[address, size]

    library.on_block = count
    library(IMAGES[:1])
    ram = library.numbers["WORKSPACE_BYTES"] + library.stack_bytes
    print(
        f"cortex-m4, {name}: {len(library.image) / 1024:.1f} KiB of flash, {ram / 1024:.1f} of RAM, "
        f"{total[0] / 1e6:.1f} million instructions"
    )


def main() -> None:
    """Print each row."""
    rows = {row.__name__: row for row in (x86, start, aarch64, wasm, m4)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=rows, default=rows)
    parser.add_argument("--node-modules", type=lambda path: Path(path).resolve(), default=Path.cwd())
    options = parser.parse_args()
    torch.set_num_threads(1)
    describe_machine()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for name in options.only:
            rows[name](options)


if __name__ == "__main__":
    main()
