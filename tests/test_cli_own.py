"""The command line with a user's own network, module, data, weights and photographs."""

import csv
import importlib
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
import yaml
from PIL import Image

import lightning_utils as lu
from lightning_utils.models import ConvNet
from tests.helpers import STORED, assert_identical, is_binary
from tests.test_cli import DIGITS, QUIET, SAVER, logged, run

pytestmark = pytest.mark.filterwarnings("ignore:.*tensorboardX")
LOGGER = "--trainer.logger CSVLogger --trainer.logger.save_dir ."
BRIEF = f"--trainer.max_epochs 1 {QUIET} {LOGGER}"
GREY = "--data DigitsDataModule --data.train_size 40 --data.classes [3,5,8]"
STILL = "--model.optimizer SGD --model.optimizer.lr 0"
CONFIG = "--config lightning_logs/version_0/config.yaml"
MINE = """
import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

def make(num_classes=7, in_channels=5, width=4):
    return nn.Sequential(nn.Conv2d(in_channels, width, 8), nn.Flatten(), nn.Linear(width, num_classes))

def fixed():
    return make(7, 1)

def coloured(num_classes):
    return make(num_classes, 3)

class Base(nn.Sequential):
    def __init__(self, num_classes=7, in_channels=5):
        super().__init__(*make(num_classes, in_channels))

class Derived(Base):
    def __init__(self, name="", **kwargs):
        super().__init__(**kwargs)

class Module(LightningModule):
    def __init__(self, classes: int = 10):
        super().__init__()
        self.layers = make(classes, 1)
    def forward(self, x):
        return self.layers(x)
    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])
    def test_step(self, batch):
        self.log("loss", self.training_step(batch))
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

class Data(LightningDataModule):
    def train_dataloader(self):
        images = torch.linspace(0, 1, 6 * 64).view(6, 1, 8, 8)
        return DataLoader(TensorDataset(images, torch.arange(6) % 3), batch_size=3)
    val_dataloader = test_dataloader = predict_dataloader = train_dataloader
"""


@pytest.fixture(autouse=True)
def _own_file(monkeypatch):
    Path("mine.py").write_text(MINE)
    monkeypatch.setattr(sys, "argv", ["pytest"])
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    importlib.invalidate_caches()


def state(path):
    return torch.load(path, weights_only=True)["state_dict"]


def predictions(version):
    with open(f"lightning_logs/version_{version}/predictions.csv", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_photos(folder, names=("=cat", "dog", "-eel"), count=6):
    draw = np.random.default_rng(len(folder))
    for label, name in enumerate(names):
        Path(folder, name).mkdir(parents=True)
        for index in range(count):
            pixels = (
                draw.integers(0, 100, (20 + index, 30 - index, 3), np.uint8) + np.eye(3, dtype=np.uint8)[label] * 99
            )
            Image.fromarray(pixels).save(f"{folder}/{name}/{index}.jpg")


@pytest.mark.parametrize(
    ("net", "first", "last"),
    [
        ("mine.make", "net.0.weight", "net.2.weight"),
        ("mine.Derived", "net.0.weight", "net.2.weight"),
        ("timm.create_model --model.net.model_name test_resnet", "net.conv1.0.weight", "net.fc.weight"),
    ],
)
def test_a_network_gets_the_datas_classes_and_channels(net, first, last):
    run(f"fit {GREY} --model.net {net} {SAVER} {BRIEF}")
    saved = state("run/m.2.pt")
    assert (saved[first].shape[1], len(saved[last])) == (1, 3)
    run(f"validate {CONFIG} --ckpt_path run/m.2.pt")
    assert logged(1)["val_loss"] == logged(0)["val_loss"]
    assert_identical(dict(lu.ImageClassifier.load_from_checkpoint("run/m.2.pt").state_dict()), dict(saved))
    run(f"fit {CONFIG} --data.classes [1,2] --trainer.callbacks.template other/m.%.pt")
    assert len(state("other/m.2.pt")[last]) == 2


@pytest.mark.parametrize(
    ("net", "message"),
    [
        ("mine.fixed", r"shape \(7,\), but the data has 3 classes"),
        ("mine.coloured", r"have 1 channel\(s\) of 8 x 8"),
        ("mine.make --model.net.num_classes 4", r"shape \(4,\), but the data has 3"),
        ("mine.make --model.num_classes 4", "data has 3 classes, but `--model.num_classes` is 4"),
        ("torchvision.models.resnet18", r"have 1 channel\(s\)"),
    ],
)
def test_a_mismatch_is_an_error_before_training(net, message):
    with pytest.raises(ValueError, match=message):
        run(f"fit {GREY} --model.net {net} {SAVER} {BRIEF}")
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "parts",
    [
        "--model mine.Module --model.classes 3 --data mine.Data",
        f"--model mine.Module {GREY}",
        "--model.net mine.make --model.net.in_channels 1 --model.num_classes 3 --data mine.Data",
        f"--model ImageClassifier --model.net mine.make {GREY}",
    ],
)
def test_any_module_and_any_data(parts):
    run(f"fit {parts} {SAVER} --trainer.callbacks+=BinarizeWeights --trainer.callbacks.layers * {BRIEF}")
    for source in ("--ckpt_path last", "--weights run/m.2.pt"):
        run(f"test {CONFIG} {source}")
    assert logged(1).items() - {("step", 0), ("epoch", 0)} >= logged(2).items() - {("step", 0), ("epoch", 0)} != set()
    run(f"predict {CONFIG} --ckpt_path last")
    assert [row["index"] for row in predictions(3)][:6] == list("012345")


def test_fine_tuning_leaves_another_head_out_and_evaluation_refuses_it(caplog):
    write_photos("photos")
    source = torchvision.models.squeezenet1_1().state_dict()
    safetensors.torch.save_file(source, "imagenet.safetensors")
    options = "--data ImageFolderDataModule --data.data_dir photos --data.image_size 32 --data.val_split 0.2"
    options += f" --model.net torchvision.models.squeezenet1_1 --weights imagenet.safetensors {BRIEF}"
    run(f"fit {options} {STILL} {SAVER}")
    assert "start anew: classifier.1.weight, classifier.1.bias" in caplog.text
    saved = state("run/m.1.pt")
    assert len(saved["net.classifier.1.weight"]) == 3
    assert all(torch.equal(saved[f"net.{key}"], value) for key, value in source.items() if "features" in key)
    with pytest.raises(ValueError, match=r"classifier\.1\.weight is \(1000"):
        run(f"validate {options} --model.mean null --model.std null")


def test_a_network_of_another_width_is_no_other_head():
    torch.save(ConvNet(in_channels=1, width=3).state_dict(), "wider.pt")
    with pytest.raises(ValueError, match="does not fit"):
        run(f"fit {DIGITS} --weights wider.pt {BRIEF}")


@pytest.mark.parametrize("quantizer", ["XNORQuantizer", "BitNetQuantizer", "LearnedScaleQuantizer"])
def test_every_kind_of_file_scores_as_its_run_validated(quantizer):
    run(f"fit {DIGITS} {SAVER} --trainer.callbacks+=BinarizeWeights --trainer.callbacks.quantizer {quantizer} {BRIEF}")
    run("export run/m.2.pt m.safetensors")
    torch.save(state("run/m.2.pt"), "state.pt")
    for version, path in enumerate(["run/m.2.pt", "m.safetensors", "state.pt"], 1):
        run(f"validate {CONFIG} --weights {path}")
        assert logged(version)["val_loss"] == logged(0)["val_loss"], path


def test_a_second_stage_starts_from_the_real_weights():
    run(f"fit {DIGITS} {SAVER} --trainer.callbacks+=BinarizeWeights {BRIEF}")
    run(f"fit {DIGITS} {SAVER.replace('run/', 'next/')} --weights run/m.2.pt {STILL} {BRIEF}")
    real = torch.load("run/m.2.pt")["binarize_weights"]["real"]["net.head.1.weight"]
    assert not is_binary(real)
    assert_identical(state("next/m.2.pt")["net.head.1.weight"], real)


@pytest.mark.filterwarnings("ignore:.*no last checkpoint", "ignore:.*exists and is not empty")
def test_a_restart_goes_on_from_its_checkpoint_and_not_from_the_weights():
    torch.save(ConvNet(in_channels=1, width=2).state_dict(), "start.pt")
    command = f"fit {DIGITS} --weights start.pt --ckpt_path last --trainer.logger false"
    run(f"{command} {SAVER.replace('run/', 'whole/')} --trainer.max_epochs 2")
    for epochs in (1, 2):
        run(f"{command} {SAVER} --trainer.max_epochs {epochs}")
    assert_identical(state("run/m.4.pt"), state("whole/m.4.pt"))


@pytest.mark.parametrize(
    "data", ["", "--data.normalize true --data.eval_crops 2", "--data.grayscale true --data.cache_size 20"]
)
def test_a_new_image_gets_the_scores_that_it_gets_as_a_test_image(data):
    write_photos("photos/train")
    write_photos("photos/test")
    options = f"--data ImageFolderDataModule --data.data_dir photos --data.image_size 16 --data.val_split 0.2 {data}"
    run(f"fit {options} --model.net ConvNet {SAVER} --trainer.callbacks+=BinarizeWeights {BRIEF}")
    run(f"predict {CONFIG} --ckpt_path run/m.1.pt")
    run("export run/m.1.pt m.safetensors")
    shutil.move("photos/test", "@new")
    shutil.rmtree("photos")
    columns = ("prediction", "predicted_class", "probability")
    expected = [[row[name] for name in columns] for row in predictions(1)]
    assert len({row[2] for row in expected}) > 9
    assert {row[1] for row in expected} <= {"'=cat", "dog", "'-eel"}
    sources = [
        f"{CONFIG} --ckpt_path last",
        f"{CONFIG} --weights m.safetensors",
        f"--model.net ConvNet --ckpt_path run/m.1.pt {QUIET} {LOGGER}",
    ]
    for version, source in enumerate(sources, 2):
        run(f"predict {source} --images @new")
        assert [[row[name] for name in columns] for row in predictions(version)] == expected, source
    run(f"predict {CONFIG} --ckpt_path last --images @new/dog/3.jpg @new/=cat/0.jpg")
    assert [Path(row["file"]) for row in predictions(5)] == [Path("'@new/dog/3.jpg"), Path("'@new/=cat/0.jpg")]


def test_the_probability_of_several_views_is_that_of_their_mean_scores():
    run(f"fit {GREY} --data.eval_crops 2 --model.net ConvNet {SAVER} {BRIEF}")
    run(f"predict {CONFIG} --ckpt_path last")
    model = lu.ImageClassifier.load_from_checkpoint(lu.CheckpointPath("run/m.%.pt").latest()).eval()
    images = torch.stack([image for image, _ in lu.DigitsDataModule(classes=[3, 5, 8]).dataset_test])
    expected = ((model(images) + model(images.flip(3))) / 2).softmax(1).amax(1)
    assert [float(row["probability"]) for row in predictions(1)] == pytest.approx(expected.tolist(), abs=1e-5)


def test_a_file_of_0_1_says_what_it_lacks():
    write_photos("photos")
    with pytest.raises(ValueError, match="does not hold how images are prepared.*--config"):
        run(f"predict --model.net ConvNet --ckpt_path {STORED / 'cli-0.1.pt'} --images photos {QUIET}")
    run(f"predict --config {STORED}/config-0.1.yaml --ckpt_path {STORED}/cli-0.1.pt --images photos {LOGGER}")
    assert len(predictions(0)) == 18


def test_a_checkpoint_with_pickled_objects_needs_the_users_word():
    run(f"fit {DIGITS} {SAVER} {BRIEF}")
    torch.save({**torch.load("run/m.2.pt"), "more": Path("x")}, "m.pt")
    for version, option in enumerate(("--ckpt_path", "--weights"), 1):
        with pytest.raises(ValueError, match="PosixPath|WindowsPath"):
            run(f"validate {CONFIG} {option} m.pt")
        run(f"validate {CONFIG} {option} m.pt --weights_only false")
        assert logged(version)["val_loss"] == logged(0)["val_loss"]


def test_a_budget_as_a_fraction():
    attack = {"class_path": "AutoAttack", "init_args": {"eps": "8/255", "attacks": ["apgd-ce"]}}
    evaluation = {"class_path": "AdversarialEvaluation", "init_args": {"attack": attack}}
    Path("a.yaml").write_text(yaml.dump({"trainer": {"callbacks": [evaluation]}}))
    run(f"fit {DIGITS} --model.attack PGD --model.attack.eps 4/255 --model.attack.step_size 1/255 {SAVER} {BRIEF}")
    assert lu.ImageClassifier.load_from_checkpoint("run/m.2.pt").attack.eps == 4 / 255
    run(f"test {CONFIG} --config a.yaml --weights run/m.2.pt --data.test_size 10")
    assert logged(1)["test_robust_top1"] <= logged(1)["test_top1"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("fit --model.net ConvNet", "There is no data"),
        ("fit --data DigitsDataModule --model.net mine.absent", "no attribute 'absent'"),
        (f"fit {DIGITS} --data.batchsize 3", "batchsize"),
        (f"fit {DIGITS} --model.attack PGD --model.attack.eps 8", "Did you mean 8/255"),
        (f"fit {GREY} --model.net mine.fixed", "the data has 3 classes"),
        (f"test {DIGITS} --weights absent.pt", "absent.pt"),
        (f"test {DIGITS} --ckpt_path absent.pt", "absent.pt"),
        (f"test {DIGITS} --weights mine.py", "mine.py is damaged"),
        (f"test {DIGITS} --ckpt_path mine.py", "mine.py"),
        (f"predict {DIGITS} --images .", "needs a trained network"),
        ("fit --data ImageFolderDataModule --data.data_dir absent --data.image_size 8 --model.net ConvNet", "absent"),
        ("fit --config absent.yaml", "absent.yaml"),
    ],
)
def test_a_mistake_ends_in_a_few_lines(words, message, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["lightning-utils", *words.split()])
    with pytest.raises(SystemExit) as stop:
        lu.cli.main()
    said = capsys.readouterr().err.partition("lightning-utils: ")[2]
    assert stop.value.code
    assert message in said
    assert len(said.splitlines()) <= 4, said


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "blank.yaml is empty"),
        ("# data: DigitsDataModule", "blank.yaml is empty"),
        ("data:\n  class_path:\n  init_args: {batch_size: 4}", "`class_path` under `data` is empty"),
        ("model: {net: {class_path: ''}}", "`class_path` under `net` is empty"),
        ("trainer:\n  callbacks:\n    - class_path:", "`class_path` under `callbacks` is empty"),
    ],
)
def test_a_blank_in_a_config_is_named(text, message):
    Path("blank.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        run("fit --config blank.yaml")


def test_a_fault_in_the_users_file_names_its_line():
    Path("mine.py").write_text("def make():\n    return undefined\n")
    command = [sys.executable, "-m", "lightning_utils", *f"fit {GREY} --model.net mine.make".split()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.returncode == 1
    assert "mine.py, line 2: return undefined" in result.stderr
    assert "Traceback" not in result.stderr
