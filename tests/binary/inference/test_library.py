"""Exported object files give the bits of `accelerate` on every target, and C programs can use them."""

import ctypes
import random
import shutil
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import unicorn
import wasmtime
from PIL import Image
from torch import nn
from torchvision import transforms as v1
from torchvision.transforms import v2

import lightning_utils as lu
from lightning_utils.binary import BinaryActivation, export_library, export_onnx, quantize
from lightning_utils.binary.inference import target
from lightning_utils.checkpoints import atomic
from lightning_utils.cli import main
from lightning_utils.models import CompactNet, ConvNet
from lightning_utils.scheme.levels import SIGNS
from tests.binary.inference import test_published, test_random_networks
from tests.binary.inference.helpers import accelerated, with_integers
from tests.binary.inference.strangers import Function, with_statistics
from tests.binary.inference.systems import SYSTEMS, Native, zig
from tests.binary.inference.test_kernels import INPUTS, WEIGHTS, drawn_convolution
from tests.binary.inference.test_whole_networks import Gated
from tests.helpers import ROOT, assert_identical, trainer

pytestmark = [
    pytest.mark.skipif(not Path("/proc").exists(), reason="the tests link for Linux"),
    pytest.mark.filterwarnings("ignore:The accelerated model differs"),
]
RUNNABLE = [name for name in SYSTEMS if name != "x86-64-linux" or "avx2" in target.available()]
needs_cc = pytest.mark.skipif(not (shutil.which("cc") and shutil.which("c++")), reason="there is no C compiler")


def pixels(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def assert_same_bits(model, images, names=RUNNABLE):
    expected = accelerated(model, images / 255)(images / 255)
    for name in names:
        export_library(model, images / 255, "net.o", target=name)
        assert torch.equal(SYSTEMS[name]("net.o")(images), expected), name


def tiny(widths=(8, 16), size=12, **options):
    model = lu.ImageClassifier(CompactNet(widths=widths), 10, mean=[0.5] * 3, std=[0.2] * 3)
    images = pixels(2, 3, size, size)
    return quantize(
        model, [images / 255], weights=1, activations=4, binary_first=True, verbose=False, **options
    ), images


@pytest.mark.parametrize("seed", range(6))
def test_a_drawn_network(seed):
    torch.manual_seed(seed)
    pick = random.Random(seed).choice
    drawn = test_random_networks.Drawn(pick)
    for block in drawn.blocks:
        block.sign = block.sign if isinstance(block.sign, nn.Identity) else BinaryActivation()
    net = nn.Sequential(nn.Conv2d(3, drawn.channels, 1), *drawn.blocks, nn.Flatten())
    assert_same_bits(net.eval(), pixels(2, 3, pick([5, 7, 12]), pick([2, 9])), RUNNABLE[1:])


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(16))
def test_a_drawn_layer(seed):
    pick = random.Random(seed).choice
    layer, levels = drawn_convolution(pick), INPUTS[seed % len(INPUTS)] if seed % 5 else None
    with_integers(layer, WEIGHTS[seed % len(WEIGHTS)] if seed % 10 else SIGNS, levels, step=1 / len(levels or "-"))
    centre = Function(lambda x: 2 * x - 0.7)
    net = nn.Sequential(centre, *[BinaryActivation()] * (levels is None), layer, nn.Flatten())
    assert_same_bits(net, pixels(2, layer.in_channels, 9, 9), RUNNABLE[2:])


@pytest.mark.parametrize(
    ("weights", "inputs"), [(SIGNS, range(16)), (range(-8, 8), range(256)), (range(-128, 128), range(256))]
)
def test_nothing_overflows_at_the_largest_values(weights, inputs):
    layer = with_integers(nn.Linear(2184, 130, bias=False), weights, inputs, step=1e-3)
    layer.weight[0], layer.weight[1] = weights[0], weights[-1]
    assert_same_bits(
        nn.Sequential(nn.Flatten(), layer), torch.full((1, 3, 26, 28), 255, dtype=torch.uint8), RUNNABLE[2:]
    )


def test_curves_gates_depthwise_layers_and_a_batch_size_in_the_code():
    depthwise = nn.Conv2d(3, 3, 3, groups=3), nn.GELU(), nn.AvgPool2d(3, 1, 1), nn.Tanh()
    net, images = nn.Sequential(nn.Conv2d(1, 3, 1), *depthwise, Gated()), pixels(3, 1, 9, 11)
    assert_same_bits(small := quantize(net, [images / 255], weights=3, activations=5, verbose=False), images)
    export_library(nn.Sequential(small, Function(lambda x: x.view(len(x), -1))), images / 255, "net.o")
    torch.testing.assert_close(Native("net.o")(images), small(images / 255), atol=0.02, rtol=0)


@pytest.mark.filterwarnings("ignore:.*not the official")
@pytest.mark.parametrize("name", ["cnv", "resnet20"])
def test_a_published_network(name, samples, cache):
    images, labels = next(iter(lu.CIFAR10DataModule(samples, cache_dir=cache, batch_size=100).test_dataloader()))
    if name == "cnv":
        net = test_published.loaded(test_published.cnv(), samples / "weights/finn-cnv-cifar10.safetensors")
        model = nn.Sequential(Function(lambda x: 2 * x - 1), net)
    else:
        model = test_published.resnet20(samples, images)
    images = (images * 255).round().byte()
    assert_same_bits(model, images[:1], [*RUNNABLE[2:], "native"])
    assert (Native("net.o")(images).argmax(1) == labels).float().mean() > 0.7


def test_the_guards_notice_a_workspace_that_is_too_small():
    model, images = tiny()
    for name, error in (("cortex-m4", (unicorn.UcError, AssertionError)), ("wasm32", Exception)):
        export_library(model, images / 255, "net.o", target=name)
        (library := SYSTEMS[name]("net.o")).numbers["WORKSPACE_BYTES"] //= 2
        with pytest.raises(error):
            library(images[:1])


def test_threads_call_it_at_once():
    model, _ = tiny((32, 32), 32)
    export_library(model, (images := pixels(40, 3, 32, 32)) / 255, "net.o")
    library = Native("net.o")

    def score(image):
        scores, workspace = torch.empty(10), ctypes.create_string_buffer(library.numbers["WORKSPACE_BYTES"])
        library.function(image.data_ptr(), scores.data_ptr(), workspace)
        return scores

    with ThreadPoolExecutor(4) as pool:
        assert_identical(torch.stack([*pool.map(score, images.permute(0, 2, 3, 1).contiguous())]), library(images))


@needs_cc
@pytest.mark.parametrize("compiler", [["cc", "-std=c99"], ["c++", "-xc++"]])
def test_two_networks_in_one_program_and_any_text_in_the_names(compiler):
    names = ['say "hi"', "back\\", "*/ #error", "new\nline", "??/", "ü1", "猫", "%s", "", "/*"]
    model, images = tiny()
    export_library(model, images / 255, "7 ü*.o", class_names=names)
    export_library(model, images / 255, "sub/other-net.o")
    Path("main.c").write_text("""#include <stdio.h>
#include <stdlib.h>
#include "7 ü*.h"
#include "sub/other-net.h"
int main(void) {
    static uint8_t pixels[NET_7_HEIGHT * NET_7_WIDTH * NET_7_CHANNELS];
    float a[NET_7_CLASSES], b[OTHER_NET_CLASSES];
    net_7_run(pixels, a, malloc(NET_7_WORKSPACE_BYTES));
    other_net_run(pixels, b, malloc(OTHER_NET_WORKSPACE_BYTES));
    for (int i = 0; i < 10; i++) printf("%s|", net_7_class_names[i]);
    return a[3] != b[3];
}""")
    subprocess.run(
        [*compiler, "-Wall", "-Wextra", "-pedantic", "-Werror", "main.c", "-xnone", "7 ü*.o", "sub/other-net.o"],
        check=True,
    )
    assert subprocess.check_output(["./a.out"]).decode().split("|") == [*names, ""]


@pytest.mark.parametrize(
    ("layers", "options", "message"),
    [
        ([nn.LayerNorm(4), Function(torch.exp)], {}, "layer_norm, exp, which only torch can run"),
        ([Function(torch.sign)], {}, "signs that may be 0.*BinaryActivation"),
        ([Function(lambda x: x if x.sum() > 0 else -x)], {}, "cannot be traced.*branches"),
        ([Function(lambda x: x * torch.nan)], {}, "not finite"),
        ([], {"target": "avr"}, "no target 'avr'.*cortex-m4"),
        ([], {"path": "net.so"}, "ends in .o"),
        ([], {"path": "mine.o"}, "mine.h is no exported header"),
        ([], {"path": "theirs.o"}, "theirs.o is no exported object file"),
        ([], {"class_names": "abc"}, "3 `class_names`"),
        ([], {"example_input": torch.full((2, 3, 4, 4), -0.5)}, "from -0.5 to -0.5.*NormalizeByChannelMeanStd"),
        ([], {"example_input": torch.full((2, 3, 4, 4), 255.0)}, "pixels from 0 to 1"),
        ([], {"example_input": np.ones((2, 3, 4, 4))}, "got ndarray"),
    ],
)
def test_what_is_refused(layers, options, message):
    for name in (own := ("mine.h", "theirs.o")):
        Path(name).write_text("int mine;")
    net = with_statistics(nn.Sequential(*layers, with_integers(nn.Conv2d(3, 4, 4), SIGNS), nn.Flatten()))
    with pytest.raises(lu.UsageError, match=message):
        export_library(net, **{"example_input": torch.rand(2, 3, 4, 4), "path": "net.o", **options})
    assert {path.name: path.read_text() for path in Path().iterdir()} == dict.fromkeys(own, "int mine;")


@pytest.mark.parametrize("failing", ["net.o", "net.h"])
def test_no_half_of_a_pair_is_left(failing, monkeypatch):
    def replace(source, path, replace=atomic.os.replace):
        if path.name == failing:
            raise OSError("failed")
        replace(source, path)

    monkeypatch.setattr(atomic.os, "replace", replace)
    with pytest.raises(OSError, match="failed"):
        export_library(tiny()[0], torch.rand(1, 3, 8, 8), "net.o")
    assert not list(Path().iterdir())


@needs_cc
def test_from_the_shell_to_the_c_example_with_the_loaders_normalization():
    model = lu.ImageClassifier(ConvNet(in_channels=1, width=8), 10)
    saver = lu.TemplateCheckpoint("m.%.pt")
    trainer(lu.Quantize(weights=4, activations=8), saver, max_steps=9).fit(model, lu.DigitsDataModule(normalize=True))
    main(["export", "m.9.pt", "net.o"])
    assert "BILINEAR" in Path("net.h").read_text()
    subprocess.run(["cc", "-Wall", "-Werror", "-I.", ROOT / "examples/c/classify.c", "net.o"], check=True)
    for size in ((8, 8), (50, 31), (5, 13)):
        (image := Image.fromarray(pixels(*size, 3).numpy())).save("image.ppm")
        Path("image.ppm").write_bytes(Path("image.ppm").read_bytes().replace(b"\n", b"\n# a comment\n", 1))
        score, label = model.eval()(model.prepare(image)[None])[0].max(0)
        name, _, printed = subprocess.check_output(["./a.out", "image.ppm"], text=True).split()
        assert (name, float(printed[:-1])) == (str(label.item()), pytest.approx(score.item(), abs=0.02))
    assert subprocess.run(["./a.out", "net.h"], capture_output=True, check=False).returncode == 1
    Path("image.ppm").write_bytes(b"P5\r\n8 8\r\n255\r\n" + bytes(64))
    assert b"more bytes" in subprocess.run(["./a.out", "image.ppm"], capture_output=True, check=False).stderr
    for words, message in (
        ("export m.9.pt net.wasm --target wasm32", "no use for target.*NAME.o"),
        ("export m.9.pt net.wasm", "would be a packed file"),
        ("export net.o net.onnx", "compiled code"),
    ):
        with pytest.raises(lu.UsageError, match=message):
            main(words.split())


def trained_on_photographs(**options):
    for number in range(12):
        Path(f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels(20, 25, 3).numpy()).save(f"photos/{number % 2}/{number}.png")
    net = nn.Sequential(nn.Conv2d(3, 2, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    data = lu.ImageFolderDataModule("photos", val_split=0, test_split=2, **options)
    trainer(max_steps=1).fit(model := lu.ImageClassifier(net, 2), data)
    return model, data.dataset_test[0][0][None]


PRINT_THE_PIXELS = """#include <stdio.h>
#include "picture.h"
int main(void) {
    static uint8_t bytes[37 * 50 * 3], pixels[NET_HEIGHT * NET_WIDTH * 3];
    Picture picture = {bytes, 50, fread(bytes, 50 * 3, 37, stdin), 3};
    prepare(&picture, pixels);
    return !fwrite(pixels, sizeof pixels, 1, stdout);
}"""


@needs_cc
@pytest.mark.parametrize(
    "options",
    [
        {"image_size": (12, 9), "cache_size": (17, 16)},
        {"image_size": 15, "augment": [v2.RandomCrop(12)]},
        {"image_size": 12, "augment": [v2.RandomCrop(15, padding=2)]},
        {"image_size": 12, "cache_size": 16, "augment": [v2.Resize((10, 14)), v2.RandomCrop(9)]},
    ],
)
def test_the_c_example_prepares_a_picture_as_the_loader_does(options):
    model, example = trained_on_photographs(**options)
    export_library(model, example, "net.o")
    Path("main.c").write_text(PRINT_THE_PIXELS)
    subprocess.run(["cc", "-I.", f"-I{ROOT}/examples/c", "main.c"], check=True)
    picture = Image.fromarray(pixels(37, 50, 3).numpy())
    expected = (model.prepare(picture) * 255).round().permute(1, 2, 0).flatten()
    printed = subprocess.check_output(["./a.out"], input=picture.tobytes())
    torch.testing.assert_close(torch.tensor(list(printed)).float(), expected, atol=2, rtol=0)
    with pytest.raises(lu.UsageError, match=r"\[20, 20\] pixels, and the model was trained for"):
        export_library(model, torch.rand(1, 3, 20, 20), "net.o")


@needs_cc
@pytest.mark.parametrize(
    "options",
    [
        {"augment": [v2.Resize(8, v2.InterpolationMode.BICUBIC)]},
        {f"{x}_transforms": v1.Compose([v1.CenterCrop(8), v1.ToTensor()]) for x in ("train", "test")},
    ],
)
def test_the_c_example_refuses_a_step_that_it_lacks(options):
    export_library(*trained_on_photographs(image_size=12, **options), "net.o")
    done = subprocess.run(["cc", "-I.", ROOT / "examples/c/classify.c", "net.o"], capture_output=True, check=False)
    assert b"a step that picture.h lacks" in done.stderr


@pytest.mark.parametrize("route", ["fit", "file", "quantize"])
@torch.no_grad()
def test_a_network_alone_gets_the_normalization_that_stood_before_it(route):
    net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Flatten(), nn.Linear(144, 10, bias=False))
    model = lu.ImageClassifier(net, 10, mean=[0.3], std=[0.2])
    with torch.enable_grad():
        trainer(lu.TemplateCheckpoint("m.%.pt"), max_steps=1).fit(model, lu.DigitsDataModule())
    normalized = ((images := pixels(4, 1, 8, 8)) / 255 - 0.3) / 0.2
    if route == "file":
        net = lu.load_model("m.1.pt", net=nn.Sequential(nn.Conv2d(1, 4, 3), *net[1:])).net
    if route == "quantize":
        net = quantize(net, [normalized], weights=8, layers="*", verbose=False)
    export_library(net, normalized, "net.o")
    torch.testing.assert_close(Native("net.o")(images), net(normalized), atol=1e-4, rtol=0)
    if route == "quantize":
        export_onnx(net, normalized, "net.onnx")
        (scores,) = onnxruntime.InferenceSession("net.onnx").run(None, {"images": normalized.numpy()})
        torch.testing.assert_close(torch.tensor(scores), net(normalized), atol=1e-4, rtol=0)


def test_the_web_pages_module_prepares_a_picture_and_names_the_classes():
    model, images = tiny()
    export_library(model, images / 255, "net.o", target="wasm32", class_names=list("abcdefghiü"))
    flags = "-target wasm32-freestanding -msimd128 -O2 -nostdlib -Wl,--no-entry -I."
    zig("cc", *flags.split(), ROOT / "examples/web/glue.c", "net.o", "-o", "net.wasm")
    store = wasmtime.Store()
    net = wasmtime.Instance(store, wasmtime.Module.from_file(store.engine, "net.wasm"), []).exports(store)
    memory, picture = net["memory"], Image.fromarray(images[0].permute(1, 2, 0).numpy())
    memory.write(store, picture.convert("RGBA").tobytes(), start := memory.grow(store, 1) * 2**16)
    net["take"](store, start, 12, 12)
    scores = np.frombuffer(memory.read(store, net["classify"](store))[:40], np.float32)
    assert_identical(torch.tensor(scores), accelerated(model, images / 255)(images / 255)[0])
    assert memory.read(store, net["class_name"](store, 9))[:3] == "ü\0".encode()


def test_the_bare_metal_example_runs_from_its_reset_vector():
    model, images = tiny()
    export_library(model, images / 255, "net.o", target="cortex-m4")
    folder, cpu = ROOT / "examples/cortex-m4", ["-target", "thumb-freestanding-eabihf", "-mcpu=cortex_m4+vfp4d16sp"]
    zig("cc", *cpu, "-Os", "-I.", "-c", folder / "main.c", "-o", "main.o")
    zig("ld.lld", "-T", folder / "link.ld", "--oformat=binary", "main.o", "net.o", "-o", "net.bin")
    machine, (*_, stack, _) = SYSTEMS["cortex-m4"].machine(None)
    for start in (0x0800_0000, 0x2000_0000, 0xE000_0000):
        machine.mem_map(start, 2**16)
    machine.mem_write(0x0800_0000, flash := Path("net.bin").read_bytes())
    machine.mem_write(0x2000_0000 + 44, images[0].permute(1, 2, 0).numpy().tobytes())
    top, reset = struct.unpack_from("<2I", flash)
    machine.reg_write(stack, top)
    machine.emu_start(reset, 0)  # until it sleeps
    mailbox, expected = machine.mem_read(0x2000_0000, 44), accelerated(model, images / 255)(images / 255)[0]
    assert_identical(torch.tensor(np.frombuffer(mailbox, np.float32, offset=4)), expected)
    assert mailbox[0] == expected.argmax()
    assert machine.mem_read(0xE000_ED88, 4)[2] == 0xF0
