import csv
import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI

import lightning_utils as lu
from lightning_utils.binary import load_packed
from lightning_utils.cli import main
from lightning_utils.models import CompactNet, ConvNet
from tests.data import formats
from tests.data.test_contract import STORED
from tests.helpers import ROOT, Stranger, assert_identical, is_binary, snapshot, trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*not the official", "ignore:.*tensorboardX")
CONFIGS = ROOT / "examples" / "configs"
QUIET = "--trainer.accelerator cpu --trainer.enable_progress_bar false"
DIGITS = f"--data DigitsDataModule --data.train_size 40 --model.net ConvNet --model.net.width 2 {QUIET}"
SAVER = "--trainer.callbacks+=TemplateCheckpoint --trainer.callbacks.template run/m.%.pt"
RECIPES = [
    *(f"{data} clean" for data in ("cifar10", "cifar100", "svhn", "tiny_imagenet", "eth80")),
    "mnist clean restartable",
    "cifar10 clean binary",
    *(f"cifar10 {method}" for method in ("recu", "irnet", "twn", "bop")),
    "cifar10 recu recu_vgg",
    "cifar10 irnet irnet_vgg",
    "cifar10 irnet irnet_weights",
    "cifar10 pgd",
    "cifar100 pgd",
    "svhn pgd pgd_svhn",
    "cifar10 fast_fgsm",
    "cifar10 trades",
    *(f"cifar10_{name}" for name in ("binary", "fast", "tiny")),
    "mnist_trades",
    "mnist_012",
    "mnist_binary",
    "mnist_float",
]


@pytest.fixture(autouse=True)
def _no_arguments(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["pytest"])


def run(command):
    main(command.split())


def logged(version, root="."):
    with open(f"{root}/lightning_logs/version_{version}/metrics.csv") as file:
        return {name: float(value) for row in csv.DictReader(file) for name, value in row.items() if value}


KEPT_WEIGHTS = ROOT / "examples" / "weights" / "cifar10_binary.safetensors"


def test_the_kept_cifar_10_weights_are_binary_but_for_the_first_and_last_layer():
    model = lu.ImageClassifier(CompactNet(), 10, mean=[0] * 3, std=[1] * 3)
    load_packed(model, KEPT_WEIGHTS)
    convolutions = [layer for layer in model.modules() if isinstance(layer, torch.nn.Conv2d)]
    assert [is_binary(layer.weight) for layer in convolutions] == [True] * 6
    assert KEPT_WEIGHTS.stat().st_size < 600_000


def test_the_kept_cifar_10_weights_give_the_figure_of_the_docs(whole_cifar10, cache):
    main(
        [
            *("test", "--config", str(CONFIGS / "cifar10_binary.yaml"), "--weights", str(KEPT_WEIGHTS)),
            *("--data.data_dir", str(whole_cifar10), "--data.cache_dir", str(cache)),
            *f"{QUIET} --trainer.logger CSVLogger --trainer.logger.save_dir .".split(),
        ]
    )
    assert logged(0)["test_top1"] == pytest.approx(0.9167, abs=0.0003)


def test_the_demo(capsys):
    config = f"--config {CONFIGS / 'demo.yaml'} --trainer.logger CSVLogger --trainer.logger.save_dir ."
    run(f"fit {config}")
    files = {path: path.read_bytes() for path in Path("runs/demo").glob("*.pt")}
    run(f"fit {config}")
    assert {path: path.read_bytes() for path in Path("runs/demo").glob("*.pt")} == files
    assert "Epoch" in capsys.readouterr().out
    run(f"test {config} --ckpt_path last")
    assert logged(2)["test_top1"] >= 0.97
    assert lu.CheckpointPath("runs/demo/digits.%.pt").steps() == [8, 9, 10]


def test_a_run_from_its_config_to_a_packed_file(capsys):
    logger = "--trainer.logger CSVLogger --trainer.logger.save_dir ."
    run(
        f"fit {DIGITS} {logger} --data.classes [3,5,8] --trainer.callbacks+=BinarizeWeights {SAVER} "
        "--trainer.max_epochs 2"
    )
    config = "--config lightning_logs/version_0/config.yaml --ckpt_path run/m.4.pt"
    for command in ("validate", "test", "predict"):
        run(f"{command} {config}")
    assert logged(1)["val_loss"] == logged(0)["val_loss"]

    model, data = (
        lu.ImageClassifier.load_from_checkpoint("run/m.4.pt", weights_only=True).eval(),
        lu.DigitsDataModule(classes=[3, 5, 8]),
    )
    assert is_binary(model.net.head[1].weight)
    assert model.normalize.mean.tolist() == pytest.approx(data.mean)
    assert trainer().test(model, data, verbose=False)[0]["test_loss"] == logged(2)["test_loss"]
    with open("lightning_logs/version_3/predictions.csv") as file:
        rows = [(int(row["target"]), int(row["prediction"]), row["predicted_class"]) for row in csv.DictReader(file)]
    pairs = [(target, int(model(image[None]).argmax())) for image, target in data.dataset_test]
    assert rows == [(target, predicted, "358"[predicted]) for target, predicted in pairs]

    capsys.readouterr()
    run("export run/m.4.pt m.safetensors")
    printed = capsys.readouterr().out
    assert all(f"{os.path.getsize(path):,} bytes" in printed for path in ("run/m.4.pt", "m.safetensors"))
    plain = lu.ImageClassifier(ConvNet(num_classes=3, in_channels=1, width=2), 3, mean=[0], std=[1])
    load_packed(plain, "m.safetensors")
    assert_identical(snapshot(plain), snapshot(model))
    for command, message in (
        ("run/m.4.pt run/m.4.pt", "would replace"),
        ("none.pt x", "none.pt"),
        ("none.pt m.safetensors", "none.pt"),
    ):
        with pytest.raises((ValueError, OSError), match=message):
            run(f"export {command}")


@pytest.mark.parametrize("logger", ["false", '{"class_path":"CSVLogger","init_args":{"save_dir":".","version":0}}'])
@pytest.mark.filterwarnings("ignore:.*no last checkpoint", "ignore:.*exists and is not empty")
def test_the_same_command_restarts(logger):
    Path("config.yaml").write_text("mine")
    for epochs in (1, 1, 2):
        run(f"fit {DIGITS} {SAVER} --trainer.logger {logger} --ckpt_path last --trainer.max_epochs {epochs}")
    assert sorted(os.listdir("run")) == ["m.2.pt", "m.4.pt"]
    assert Path("config.yaml").read_text() == "mine"
    assert len(list(Path().rglob("config*.yaml"))) == 3


@pytest.mark.filterwarnings("ignore:.*no last checkpoint", "ignore:.*exists and is not empty")
@pytest.mark.parametrize("command", ["validate", "test", "predict"])
def test_last_without_a_file_is_an_error(command):
    with pytest.raises(FileNotFoundError, match="led to no file"):
        run(f"{command} {DIGITS} --ckpt_path last")


def test_a_saved_config_does_not_lead_back_to_the_file_that_the_run_started_from():
    run(f"fit {DIGITS} {SAVER} --trainer.max_epochs 1")
    run(f"fit {DIGITS} {SAVER} --trainer.max_epochs 2 --ckpt_path run/m.2.pt")
    assert sorted(os.listdir("run")) == ["m.2.pt", "m.4.pt"]
    with pytest.raises(lu.UsageError, match="no trained weights"):
        run("test --config lightning_logs/version_1/config.yaml")


def test_normalized_data_gives_the_model_no_mean():
    run(f"fit {DIGITS} {SAVER} --data.normalize true --trainer.max_epochs 1")
    assert "normalize.mean" not in torch.load("run/m.2.pt")["state_dict"]


def test_everything_together_from_yaml_on_own_images():
    formats.write("mine", formats.class_folders(5))
    attack = {
        "class_path": "AdvertorchAttack",
        "init_args": {"name": "LinfPGDAttack", "nb_iter": 1, "eps": 0.03},
        "dict_kwargs": {"rand_init": False},
    }
    callbacks = [
        {"class_path": "AdversarialEvaluation", "init_args": {"attack": attack}},
        {"class_path": "BinarizeWeights", "init_args": {"exclude": ["net.head.*"], "gradient": "ste"}},
        {
            "class_path": "TemplateCheckpoint",
            "init_args": {"template": "m.%.pt", "monitor": "val_robust_top1", "mode": "max"},
        },
        "TeeOutput",
        "WeightStatistics",
    ]
    flip = {"class_path": "torchvision.transforms.RandomHorizontalFlip"}
    config = {
        "data": {
            "class_path": "ImageFolderDataModule",
            "init_args": {"data_dir": "mine", "image_size": 8, "train_transforms": flip},
        },
        "model": {
            "net": "ConvNet",
            "attack": "FGSM",
            "lr_scheduler": {"class_path": "StepLR", "init_args": {"step_size": 1}},
        },
        "trainer": {"callbacks": callbacks, "max_epochs": 1},
    }
    Path("all.yaml").write_text(yaml.dump(config))
    run(f"fit --config all.yaml --model.net.width 4 {QUIET}")
    run(f"test --config all.yaml {QUIET} --ckpt_path best")
    assert lu.ImageClassifier.load_from_checkpoint("m.1.pt", weights_only=True).num_classes == 4
    assert "test_robust_top1" in Path("lightning_logs/version_1/output.log").read_text()


@pytest.mark.filterwarnings("ignore:The run ended before `start")
@pytest.mark.parametrize("recipe", RECIPES)
def test_recipes(recipe):
    names = recipe.split()
    kind = {"tiny_imagenet": "tiny"}.get(names[0], names[0].split("_")[0])
    formats.write("data", STORED[kind][1]())
    sizes = {"mnist_012": "--data.train_size 12 --data.val_size 3 --data.test_size 3"}.get(
        recipe, "--data.val_split 0.1"
    )
    limits = "--trainer.max_epochs 1 --trainer.limit_train_batches 2 --trainer.limit_val_batches 1"
    limits += " --trainer.num_sanity_val_steps 0"
    run(
        f"fit {' '.join(f'--config {CONFIGS / name}.yaml' for name in names)} "
        f"--data.batch_size 2 {sizes} {limits} {QUIET}"
    )
    saved = torch.load(next(path for path in Path().rglob("*") if path.suffix in (".pt", ".ckpt")), weights_only=True)
    assert saved["global_step"] == 2
    low_bit = "binary", "cifar10_fast", "cifar10_tiny", "recu", "irnet", "twn", "bop"
    assert ("binarize_weights" in saved) == any(word in recipe for word in low_bit)
    assert not any(
        state.get("monitor", "").startswith("test") for state in saved["callbacks"].values() if state.get("monitor")
    )
    if "pgd_svhn" in names:
        options = saved["hyper_parameters"]
        assert options["optimizer"]["init_args"]["momentum"] == 0.9
        assert options["optimizer"]["init_args"]["lr"] == 0.01
        assert options["attack"]["init_args"]["step_size"] == "1/255"


def test_the_two_stages_of_reactnet():
    formats.write("data", formats.cifar10())
    brief = f"--data.batch_size 2 --trainer.max_steps 2 --trainer.limit_val_batches 0 {QUIET}"
    start = f"fit --config {CONFIGS / 'cifar10.yaml'}"
    run(f"{start} {brief} {SAVER}")
    teacher = "--model.objective.weights run/m.2.pt"
    run(f"{start} --config {CONFIGS / 'reactnet_1.yaml'} {teacher} {brief}")
    run(f"{start} --config {CONFIGS / 'reactnet_2.yaml'} {teacher} {brief} --weights runs/reactnet_1/model.2.pt")
    first, second = (torch.load(f"runs/reactnet_{stage}/model.2.pt") for stage in (1, 2))
    key = "net.layer1.0.conv1.weight"
    assert not is_binary(first["state_dict"][key])
    assert is_binary(second["state_dict"][key])
    assert (second["state_dict"][key].sign() == first["state_dict"][key].sign()).float().mean() > 0.9
    decays = [[group["weight_decay"] for group in x["optimizer_states"][0]["param_groups"]] for x in (first, second)]
    assert decays == [[0, 1e-5], [0]]


def test_every_config_is_in_a_tested_recipe():
    assert {path.stem for path in CONFIGS.glob("*.yaml")} == {
        "demo",
        "reactnet_1",
        "reactnet_2",
        *" ".join(RECIPES).split(),
    }


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("--help", ["--model.lr_scheduler", "Train on the images that this attack returns"]),
        ("--data.help ETH80DataModule", ["--data.split_by", "--data.cache_dir", "Fixes the splits", "one channel"]),
        ("--data.help MNISTDataModule", ["--data.val_split", "Fixes the splits"]),
        ("--trainer.callbacks.help BinarizeWeights", ["--trainer.callbacks.keep_real", "Leave the latent weights"]),
        ("--trainer.callbacks.help TemplateCheckpoint", ["every_n_train_steps", "newest files"]),
    ],
)
def test_help(option, expected, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "500")
    with pytest.raises(SystemExit):
        run(f"fit {option}")
    text = capsys.readouterr().out
    assert [part for part in expected if part not in text] == []


@pytest.mark.parametrize(("subcommand", "own"), [("export", "--target"), ("quantize", "--activations")])
def test_the_help_of_what_runs_no_trainer_is_short(subcommand, own, capsys):
    with pytest.raises(SystemExit):
        run(f"{subcommand} --help")
    text = capsys.readouterr().out
    assert own in text
    assert "--trainer" not in text


@pytest.mark.parametrize(
    ("quantizer", "report"),
    [
        ("mine.Ternary --trainer.callbacks.quantizer.size 0.25", "Ternary, at two bits: net.features.3.weight"),
        ("mine.signs", "Binary, at one bit: net.features.3.weight"),
        ("TernaryQuantizer --trainer.callbacks.quantizer.threshold 0.5", "Ternary, at two bits"),
    ],
)
def test_a_quantizer_from_the_command_line(quantizer, report, capsys, monkeypatch):
    Path("mine.py").write_text("""
import torch
from lightning_utils.binary import Quantizer, straight_through

class Ternary(Quantizer):
    def __init__(self, size: float = 1.0):
        super().__init__()
        self.size = size
    def forward(self, weight):
        return straight_through(self.size * (weight / weight.abs().mean()).round().clamp(-1, 1), weight)

def signs(weight):
    return straight_through(torch.where(weight < 0, -0.25, 0.25), weight)

def slope(x, progress):
    return torch.full_like(x, 1 - progress)
""")
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    importlib.invalidate_caches()
    network = "--data DigitsDataModule --data.train_size 40 --model.net XNORNet --model.net.width 2"
    options = "--model.net.gradient mine.slope --model.binary_group.lr 0.01 --trainer.max_epochs 2"
    binarize = "--trainer.callbacks+=BinarizeWeights --trainer.callbacks.start 0.5"
    binarize += f" --trainer.callbacks.quantizer {quantizer}"
    run(f"fit {network} {options} {binarize} {SAVER} {QUIET} --trainer.logger CSVLogger --trainer.logger.save_dir .")
    run("validate --config lightning_logs/version_0/config.yaml --ckpt_path run/m.4.pt")
    assert logged(1)["val_loss"] == logged(0)["val_loss"]
    saved = torch.load("run/m.4.pt")
    assert [group["lr"] for group in saved["optimizer_states"][0]["param_groups"]] == [0.001, 0.01]
    assert "mine" not in quantizer or saved["state_dict"]["net.features.3.weight"].max() == 0.25
    run("export run/m.4.pt m.safetensors")
    assert report in capsys.readouterr().out


def test_a_users_own_cli():
    class Mine(Stranger):
        def __init__(self):
            super().__init__(ConvNet(num_classes=10, in_channels=1, width=2))

    arguments = "fit --data lightning_utils.DigitsDataModule --trainer.callbacks+=lightning_utils.BinarizeWeights"
    cli = LightningCLI(Mine, args=f"{arguments} --trainer.max_steps 1 --seed_everything 0 {QUIET}".split())
    assert is_binary(cli.model.net.head[1].weight)


def test_the_installed_command_under_ddp():
    arguments = f"fit {DIGITS} {SAVER} --trainer.callbacks+=BinarizeWeights --trainer.max_epochs 2"
    arguments += " --trainer.devices 2 --trainer.strategy ddp"
    result = subprocess.run(
        [sys.executable, "-m", "lightning_utils", *arguments.split()], capture_output=True, text=True, timeout=240
    )
    assert result.returncode == 0, result.stderr
    assert is_binary(torch.load("run/m.2.pt")["state_dict"]["net.head.1.weight"])
