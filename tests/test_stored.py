"""What a release has stored still opens, and what a later one stores is not misread."""

import csv
import os
import shutil
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import schedulefree
import torch
from PIL import Image
from torch import nn

import lightning_utils as lu
from lightning_utils.binary import ReCUQuantizer, load_packed
from lightning_utils.cli import main
from lightning_utils.schedules import CosineSchedule
from tests.helpers import STORED, Stranger, assert_identical, batches, is_binary, loader, snapshot, trainer

# What packed-v2-levels.safetensors holds: ternary weights, then any two levels, then any three.
LEVELS = [[[2, 0, -2, 0], [0, 1, 1, 1]], [[1, 3, 3, 1], [-2, 0, 0, 0]], [[1, 2, 4, 2], [-1, 0, 3, 3]]]


def stored_run(quantizer=None, **options):
    """The run behind the files in tests/stored."""
    net = nn.Sequential(nn.Flatten(), nn.Linear(64, 4), nn.Linear(4, 6), nn.Linear(6, 10))
    model = lu.ImageClassifier(net, 10, mean=[0.3], std=[0.4], lr_scheduler=CosineSchedule())
    saver = lu.TemplateCheckpoint("m.%.pt", every_n_train_steps=2)
    trainer(lu.BinarizeWeights(quantizer=quantizer), saver, max_steps=5).fit(model, lu.DigitsDataModule(), **options)
    return model


@pytest.mark.filterwarnings("ignore:.*may not be exact")
def test_version_1_files_still_open():
    resumed = stored_run(ckpt_path=STORED / "checkpoint-v1.pt")
    expected = snapshot(resumed)
    for parameter in resumed.parameters():
        nn.init.zeros_(parameter)
    load_packed(resumed, STORED / "packed-v1.safetensors")
    torch.testing.assert_close(snapshot(resumed), expected)
    assert_identical(resumed.net[2].weight.sign(), expected["net.2.weight"].sign())


def test_a_model_that_0_1_pickled_still_opens(monkeypatch):
    """It was pickled during training, with real weights and a `forward` that binarizes them."""
    accelerated = SimpleNamespace(PopcountLayer=nn.Identity)  # the file holds such a model too, which is no format
    monkeypatch.setitem(sys.modules, "lightning_utils.binary.popcount", accelerated)
    stored = torch.load(STORED / "pickled-0.1.pt", weights_only=False)
    torch.testing.assert_close(stored["training"].eval()(stored["input"]), stored["output"])
    trainer(lu.TemplateCheckpoint("%.pt")).fit(stored["training"].train(), loader(batches(shape=(2, 4))))
    assert not is_binary(stored["training"].net[4].weight)


def test_a_model_that_0_2_pickled_still_opens():
    stored = torch.load(STORED / "pickled-0.2.pt", weights_only=False)
    torch.testing.assert_close(stored["model"](stored["input"]), stored["output"])
    trainer(lu.TemplateCheckpoint("%.pt"), max_steps=1).fit(stored["model"], lu.DigitsDataModule())
    assert not is_binary(torch.load("1.pt")["state_dict"]["net.head.1.weight"])


def test_version_2_files_still_open():
    resumed = stored_run(ckpt_path=STORED / "checkpoint-v2.pt", quantizer=ReCUQuantizer())
    expected = snapshot(resumed)
    load_packed(resumed, STORED / "packed-v2.safetensors")
    torch.testing.assert_close(snapshot(resumed), expected)
    layers = nn.Sequential(*[nn.Linear(4, 2, bias=False) for _ in range(3)])
    load_packed(layers, STORED / "packed-v2-levels.safetensors")
    assert [layer.weight.tolist() for layer in layers] == LEVELS


class Unsettled(Stranger):
    """0.2 left `net.2`, which is only read, and the teacher real after its first step. Bop flipped `net.1`."""

    def __init__(self, kind):
        super().__init__(nn.Sequential(*[nn.Linear(4, 4) for _ in range(4)]))
        self.teacher = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 3), nn.Linear(3, 4)) if kind == "selection" else None
        if kind == "bop":
            self.net.insert(3, nn.BatchNorm1d(4))
            self.make_optimizer = lambda _: lu.binary.Bop(lu.binary.binary_parameter_groups(self), adaptivity=0.5)

    def forward(self, x):
        if self.teacher is None:
            return self.net(x)
        return self.net[3](nn.functional.linear(self.net[:2](x), self.net[2].weight)) + self.teacher(x).detach()


def unsettled_run(kind, **options):
    model, saver = Unsettled(kind), lu.TemplateCheckpoint(f"{kind}.%.pt")
    trainer(lu.BinarizeWeights(), saver, max_epochs=2).fit(model, loader(batches(2, (4,))), **options)
    return model.state_dict()


@pytest.mark.parametrize("kind", ["selection", "bop"])
def test_a_run_of_0_2_keeps_its_selection_and_ends_as_it_did(kind):
    resumed = unsettled_run(kind, ckpt_path=STORED / f"{kind}-0.2.pt")
    expected = torch.load(STORED / "ends-0.2.pt")[kind]
    # A bias before a BatchNorm has no gradient but rounding noise, which Adam follows, and which differs by the CPU.
    torch.testing.assert_close(resumed, expected, rtol=1e-5, atol=1e-2 if kind == "bop" else 1e-5)
    for key in (key for key in expected if key.endswith("weight")):
        torch.testing.assert_close(resumed[key], expected[key])


def low_bit_run(**options):
    net = nn.Sequential(nn.Flatten(), *[nn.Linear(*sizes) for sizes in ((64, 5), (5, 5), (5, 5), (5, 2))])
    model, saver = lu.ImageClassifier(net, 2), lu.TemplateCheckpoint("m.%.pt", every_n_train_steps=2)
    callback = lu.Quantize(weights={"net.1": 5, "*": 2}, activations={"net.3": 1, "*": 3})
    trainer(callback, saver, max_steps=4).fit(model, lu.DigitsDataModule(classes=[3, 5]), **options)
    return model


def test_version_3_files_still_open():
    resumed = low_bit_run(ckpt_path=STORED / "checkpoint-v3.pt")
    expected = snapshot(resumed)
    load_packed(resumed, STORED / "packed-v3.safetensors")
    torch.testing.assert_close(snapshot(resumed), expected)
    assert lu.binary.save_packed(resumed, "m").bits == {"net.1.weight": 5, "net.2.weight": 2, "net.3.weight": 2}


def test_a_config_and_weights_from_the_command_line_of_0_1_still_open(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["pytest"])
    main(["fit", "--config", str(STORED / "config-0.1.yaml")])
    stored, fresh = (lu.ImageClassifier.load_from_checkpoint(path) for path in (STORED / "cli-0.1.pt", "m.1.pt"))
    assert stored.hparams.items() <= fresh.hparams.items()
    torch.testing.assert_close(snapshot(stored), snapshot(fresh), atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:.*not be exact")
def test_the_files_of_the_command_line_of_0_2_still_open(monkeypatch):
    """The checkpoint is from the middle of an epoch, and the packed file from its end."""
    monkeypatch.setattr(sys, "argv", ["pytest"])
    config, packed = str(STORED / "config-0.2.yaml"), str(STORED / "cli-0.2.safetensors")
    main(["fit", "--config", config, "--ckpt_path", str(STORED / "cli-0.2.pt")])
    resumed = lu.ImageClassifier.load_from_checkpoint("m.4.pt")
    expected = snapshot(resumed)
    load_packed(resumed, packed)
    torch.testing.assert_close(snapshot(resumed), expected, atol=1e-4, rtol=0)

    Image.new("RGB", (20, 30)).save("new.png")
    for source in (["--weights", packed], ["--ckpt_path", str(STORED / "cli-0.2.pt")]):
        main(["predict", "--config", config, *source, "--images", "new.png"])
        with open("predictions.csv") as file:
            assert [row["predicted_class"] in ("3", "5", "8") for row in csv.DictReader(file)] == [True]
        os.remove("predictions.csv")


def test_the_files_of_the_command_line_of_0_3_still_open(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["pytest"])
    shutil.copy(STORED / "cli-0.3.pt", "m.2.pt")
    main(["fit", "--config", str(STORED / "config-0.3.yaml"), "--ckpt_path", "last"])
    resumed, packed = lu.load_model("m.4.pt"), lu.load_model(STORED / "cli-0.3.safetensors")
    torch.testing.assert_close(snapshot(resumed), snapshot(packed), atol=1e-4, rtol=0)
    assert packed.class_names == ["3", "5", "8"]
    assert packed.prepare(Image.new("RGB", (20, 30))).shape == (1, 8, 8)


def schedule_free_run(**options):
    torch.manual_seed(0)
    net, make = nn.Sequential(nn.Flatten(), nn.Linear(64, 2)), partial(schedulefree.SGDScheduleFree, lr=0.5)
    model, saver = lu.ImageClassifier(net, 2, optimizer=make), lu.TemplateCheckpoint("m.%.pt", every_n_train_steps=2)
    trainer(saver, max_steps=3).fit(model, lu.DigitsDataModule(classes=[3, 5]), **options)
    return snapshot(model)


def test_the_training_weights_of_0_3_still_open(monkeypatch, tmp_path_factory):
    resumed = schedule_free_run(ckpt_path=STORED / "schedule-free-0.3.pt")
    monkeypatch.chdir(tmp_path_factory.mktemp("unbroken"))
    torch.testing.assert_close(resumed, schedule_free_run())


@pytest.mark.parametrize(("key", "owner"), [("description", "description"), ("training_weights", "weights")])
def test_a_newer_entry_is_refused(key, owner):
    saved = torch.load(STORED / "schedule-free-0.3.pt")
    saved[key]["version"] = 99
    torch.save(saved, "newer.pt")
    with pytest.raises(ValueError, match=f"{owner}.* has format version 99.*Upgrade"):
        schedule_free_run(ckpt_path="newer.pt")


@pytest.mark.parametrize(
    ("owner", "find"),
    [
        ("BinarizeWeights", lambda saved: saved["binarize_weights"]),
        ("TemplateCheckpoint", lambda saved: next(state for state in saved["callbacks"].values() if "saved" in state)),
        ("DigitsDataModule", lambda saved: saved["DigitsDataModule"]),
        ("restart", lambda saved: saved.setdefault("restart", {})),
        ("loader", lambda saved: saved["loops"]["fit_loop"]["state_dict"]["combined_loader"][0]),
    ],
)
def test_a_newer_state_is_refused(owner, find):
    saved = torch.load(STORED / "checkpoint-v1.pt")
    find(saved)["version"] = 99
    torch.save(saved, "newer.pt")
    with pytest.raises(ValueError, match=f"{owner} state has format version 99.*Upgrade"):
        stored_run(ckpt_path="newer.pt")
