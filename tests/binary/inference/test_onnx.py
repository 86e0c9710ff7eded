"""ONNX files, as ONNX Runtime reads them."""

import json
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from lightning.pytorch import Callback
from torch import nn

import lightning_utils as lu
from lightning_utils.binary import BinaryActivation, TernaryQuantizer, accelerate, binarized, export_onnx, quantize
from lightning_utils.models import ConvNet, PreActResNet
from tests.binary.inference.strangers import Function, ReAct, ResNet, with_statistics
from tests.binary.test_packing import two_levels
from tests.data import formats
from tests.helpers import ROOT, Stranger, assert_identical, snapshot, trainer
from tests.test_cli import QUIET, run

ALONE = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession("m.onnx")
numpy.save("scores.npy", session.run(["scores"], {"images": numpy.load("images.npy")})[0])
assert not {"torch", "lightning_utils"} & sys.modules.keys()
"""


def scores(images, path="m.onnx"):
    return torch.from_numpy(onnxruntime.InferenceSession(path).run(None, {"images": images.numpy()})[0])


def in_opencv(images):
    """Call it last: OpenCV 5 needs NumPy 2, so beside NumPy 1 the test ends here."""
    pytest.importorskip("cv2", minversion="5")
    (net := cv2.dnn.readNetFromONNX("m.onnx")).setInput(images.numpy())
    return torch.from_numpy(net.forward())


def packed_bytes():
    stored = onnx.load("m.onnx").graph.initializer
    return sum(x.dims[0] for x in stored if x.data_type == x.UINT8 and len(x.dims) == 1 and x.dims[0] > 64)


def metadata():
    return {entry.key: json.loads(entry.value) for entry in onnx.load("m.onnx").metadata_props}


def test_a_resnet_is_25_times_smaller_and_needs_neither_torch_nor_us():
    model = lu.ImageClassifier(with_statistics(PreActResNet()), 10, mean=[0.4, 0.5, 0.6], std=[0.2, 0.3, 0.4]).eval()
    names, images = [f"Klasse ü{i}" for i in range(10)], torch.rand(3, 3, 16, 16)
    with binarized(model):
        export_onnx(model, images[:1], "m.onnx", class_names=names)
        expected = model(images)
    np.save("images.npy", images.numpy())
    subprocess.run([sys.executable, "-c", ALONE], check=True, timeout=240)
    torch.testing.assert_close(torch.from_numpy(np.load("scores.npy")), expected, rtol=1e-4, atol=1e-4)
    onnx.checker.check_model(file := onnx.load("m.onnx"), full_check=True)
    assert {node.domain for node in file.graph.node} == {""}
    assert 25 * Path("m.onnx").stat().st_size < sum(weight.nbytes for weight in model.parameters() if weight.ndim > 1)
    assert metadata()["class_names"] == names
    assert metadata()["description"]["networks"][""]["class"] == "PreActResNet"
    assert str(ROOT).encode() not in Path("m.onnx").read_bytes()
    torch.testing.assert_close(in_opencv(images), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("quantizer", "bits"),
    [(TernaryQuantizer(), 2), (two_levels, 1), (lambda w: (w / (step := w.abs().max() / 15)).round() * step, 5)],
)
def test_other_levels_and_layers(quantizer, bits):
    layers = nn.Conv2d(3, 37, 3), nn.BatchNorm2d(37), nn.ConvTranspose2d(37, 9, 3), nn.Flatten(2), nn.Linear(121, 255)
    net = with_statistics(nn.Sequential(*layers, nn.Flatten(), nn.Linear(9 * 255, 99)))
    images = torch.rand(5, 3, 11, 11)
    with binarized(net, layers="*", quantizer=quantizer):
        export_onnx(net, images, "m.onnx")
        torch.testing.assert_close(scores(images), net(images), rtol=1e-4, atol=1e-5)
    assert 0 <= packed_bytes() - bits * sum(weight.numel() for weight in net.parameters() if weight.ndim > 1) / 8 < 12


@pytest.mark.parametrize(
    ("weights", "activations", "gains"), [(1, 4, 0), (3, 2, 0), (4, 8, 0), (8, 8, 0), (8, 8, 1), (8, 8, -1)]
)
def test_convolutions_run_in_integers_where_that_keeps_the_function(weights, activations, gains):
    """Five layers take integers. The third ends in a curve, the fourth is real, and the last ends the network."""

    def block(*after):
        return nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), *after

    body = *block(nn.ReLU()), *block(nn.ReLU6(), nn.MaxPool2d(2)), *block(nn.GELU()), *block(nn.ReLU()), *block()
    net, x = with_statistics(nn.Sequential(nn.Conv2d(3, 32, 1), *body, nn.Flatten())), torch.rand(64, 3, 4, 4)
    if gains:  # whose signs are otherwise mixed
        for norm in (net[2], net[5]):
            norm.weight.data.abs_().mul_(gains)
    bits = {"0": None, "11": None, "*": weights}
    small = quantize(net, [x], weights=bits, activations={"0": None, "*": activations}, binary_last=True, verbose=False)
    export_onnx(small, x, "m.onnx")
    onnx.checker.check_model(onnx.load("m.onnx"), full_check=True)
    assert packed_bytes() == weights * 4 * 32 * 32 * 9 // 8
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "as run.onnx"
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession("m.onnx", options)
    graph = onnx.load("as run.onnx").graph
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    filters = [stored[node.input[3]] for node in graph.node if node.op_type == "QLinearConv"]
    assert len(filters) == (0 if weights == 8 and not gains else 2)
    for each in filters:  # without VNNI, two products of signed weights are added in 16 bits
        assert each.dtype == np.uint8 or 2 * np.abs(each.astype(int)).max() * (2**activations - 1) < 2**15
    for runtime in (scores, in_opencv):
        errors = (runtime(x) - small(x)).abs().amax(1)
        assert (errors < 1e-4).float().mean() > (0.9 if activations < 8 else 0.3)
        assert errors.max() < 40 / 2**activations


class Switched(nn.Sequential):
    def __init__(self, *layers):
        super().__init__(*layers)
        self.register_buffer("is_ready", torch.ones(()))

    def forward(self, x):
        return super().forward(x) * (int(self.is_ready + 1) if self.is_ready else -1)


@pytest.mark.parametrize("sign", [BinaryActivation(), Function(lambda x: torch.sign(x + 1e-9))], ids=["ours", "nudged"])
def test_the_sign_of_zero_is_one_and_a_branch_on_a_buffer_is_taken(sign):
    net, x = Switched(sign, nn.Linear(20, 20)), torch.randint(-1, 2, (4, 20)).float()
    with binarized(net, layers="*"):
        export_onnx(net, x, "m.onnx")
        torch.testing.assert_close(scores(x), 2 * net[1](torch.where(x < 0, -1.0, 1.0)))


def test_a_strangers_network_that_binarizes_itself():
    net, images = with_statistics(ResNet(ReAct, (32, 64), 1)), torch.rand(3, 3, 8, 8)
    export_onnx(net, images, "m.onnx")
    torch.testing.assert_close(scores(images), net(images), rtol=1e-4, atol=1e-4)
    assert 4 * Path("m.onnx").stat().st_size < sum(weight.nbytes for weight in net.parameters())


def test_during_training_the_validated_weights_and_the_datas_names_are_written():
    class Export(Callback):
        def on_train_batch_end(self, trainer, model, *_):
            before = snapshot(model)
            export_onnx(model, images, "m.onnx")
            assert_identical(snapshot(model), before)
            assert model.training

    model, images = lu.ImageClassifier(ConvNet(num_classes=3, in_channels=1, width=8), 3), torch.rand(4, 1, 8, 8)
    trainer(lu.BinarizeWeights(), Export(), max_steps=1).fit(model, lu.DigitsDataModule(classes=[3, 5, 8]))
    torch.testing.assert_close(scores(images), model.eval()(images).detach(), rtol=1e-4, atol=1e-5)
    assert metadata()["class_names"] == ["3", "5", "8"]


@pytest.mark.parametrize("is_ours", [True, False])
def test_the_file_takes_plain_pixels_where_the_loader_normalized(is_ours):
    net, data = ConvNet(in_channels=1, width=8), lu.DigitsDataModule(normalize=True)
    model = lu.ImageClassifier(net, 10) if is_ours else Stranger(net)
    trainer(lu.BinarizeWeights(), max_steps=1).fit(model, data)
    normalized, pixels = (next(iter(each.test_dataloader()))[0] for each in (data, lu.DigitsDataModule()))
    export_onnx(model, normalized, "m.onnx")
    torch.testing.assert_close(scores(pixels), model.eval()(normalized).detach(), rtol=1e-4, atol=1e-4)
    assert not metadata()["description"]["data"]["is_normalized"]
    assert "BILINEAR" in metadata()["preparation"]["resampling"]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.shape[0] < 9 else -x, "depends on it"),
        (lambda x: x if x.shape[0] % 2 else -x, "depends on it"),
        (lambda x: x * (2 if x.shape[0] == 1 else 1), "batch size"),
        (lambda x: x if x.sum() > 0 else -x, "branches on the values"),
        (lambda x: x if torch.zeros(x.shape[0], 20).copy_(x).max() > 0 else -x, "branches on the values"),
        (lambda x: nn.functional.avg_pool2d(x.view(-1, 1, 4, 5), 2, divisor_override=1).flatten(1), "divisor_override"),
        (lambda x: nn.functional.avg_pool2d(x.view(-1, 1, 4, 5), (2,), (3,)).flatten(1), "does not run"),
        (lambda x: x.median(1, keepdim=True).values, "cannot write aten.median"),
        (lambda x: x.as_strided(x.shape, (20, 1)), "as_strided.*layout"),
    ],
)
def test_code_that_no_file_can_follow_is_refused(function, message):
    with pytest.raises(lu.UsageError, match=message):
        export_onnx(nn.Sequential(nn.Linear(20, 20), Function(function)), torch.rand(2, 20), "m.onnx")
    assert not list(Path().iterdir())


def test_what_is_refused():
    class Fixed(nn.Linear):
        def forward(self, x):
            return super().forward(x.view(2, -1))

    x = torch.ones(2, 20)
    with binarized(Fixed(20, 20), layers="*") as fixed, binarized(nn.Linear(20, 20), layers="*") as layer:
        with pytest.raises(ValueError, match="fixes the batch size"):
            export_onnx(fixed, x, "m.onnx")
        with pytest.raises(ValueError, match="2 `class_names`, but the model gives 20"):
            export_onnx(layer, x, "m.onnx", class_names=["a", "b"])
        with pytest.raises(ValueError, match="Export the original"):
            export_onnx(accelerate(layer, x, verbose=False), x, "m.onnx")
        with pytest.raises(TypeError, match="one tensor"):
            export_onnx(layer, (x,), "m.onnx")
    assert not list(Path().iterdir())
    with pytest.warns(UserWarning, match="an ordinary one"):
        export_onnx(layer, x, "m.onnx")


@pytest.mark.filterwarnings("ignore:.*tensorboardX")
@pytest.mark.parametrize("data", ["", "--data.normalize true"])
def test_from_the_shell(data, capsys):
    options = f"--data DigitsDataModule --data.classes [3,5,8] {data} --model.net ConvNet --model.net.width 8"
    logger = "--trainer.logger CSVLogger --trainer.logger.save_dir . --trainer.callbacks+=BinarizeWeights"
    run(f"fit {options} --trainer.max_epochs 1 {QUIET} {logger}")
    (checkpoint,), config = Path().rglob("*.ckpt"), "--config lightning_logs/version_0/config.yaml"
    run(f"export {checkpoint} m.safetensors")
    run(f"export {'m.safetensors' if data else checkpoint} m.onnx {config * bool(data)} --trainer.accelerator tpu")
    assert "m.onnx: " in capsys.readouterr().out
    run(f"predict {config} --ckpt_path {checkpoint}")
    expected = np.loadtxt(*Path().rglob("predictions.csv"), delimiter=",", skiprows=1, usecols=(2, 4))
    digits = lu.DigitsDataModule(classes=[3, 5, 8])
    best = scores(torch.stack([image for image, _ in digits.dataset_test])).softmax(1).max(1)
    np.testing.assert_allclose(np.stack([best.indices, best.values], 1), expected, atol=1e-4)
    assert metadata()["class_names"] == ["3", "5", "8"]
    assert metadata()["preparation"]["dims"] == [1, 8, 8]

    for load in (lu.load_model, lambda path: lu.binary.load_packed(ConvNet(), path)):
        with pytest.raises(lu.UsageError, match="is an ONNX file.*compare"):
            load("m.onnx")
    with pytest.raises(lu.UsageError, match="no use for .*data, model"):
        run(f"export {checkpoint} n.safetensors {config}")
    assert not list(Path().glob("n.*"))


@pytest.mark.filterwarnings("ignore:.*tensorboardX", "ignore:.*not the official")
def test_one_mean_for_three_channels():
    formats.write("data", formats.cifar10())
    normalize = {"class_path": "torchvision.transforms.v2.Normalize", "init_args": {"mean": [0.4], "std": [0.3]}}
    Path("run.yaml").write_text(
        json.dumps({"data": {"class_path": "CIFAR10DataModule", "init_args": {"augment": [normalize]}}})
    )
    options = f"--config run.yaml --model.net ConvNet --model.net.width 8 {QUIET}"
    run(f"fit {options} --trainer.max_epochs 1 --trainer.callbacks+=BinarizeWeights")
    (checkpoint,), x = Path().rglob("*.ckpt"), torch.rand(3, 3, 32, 32)
    run(f"export {checkpoint} m.onnx {options}")
    torch.testing.assert_close(scores(x), lu.ImageClassifier.load_from_checkpoint(checkpoint).eval()((x - 0.4) / 0.3))
