"""What a release has stored still opens, and what a later one stores is not misread."""

import sys

import pytest
import torch
from torch import nn

import lightning_utils as lu
from lightning_utils.binary import load_packed
from lightning_utils.cli import main
from lightning_utils.schedules import CosineSchedule
from tests.helpers import STORED, assert_identical, snapshot, trainer


def stored_run(**options):
    """The run behind the files in tests/stored."""
    net = nn.Sequential(nn.Flatten(), nn.Linear(64, 4), nn.Linear(4, 6), nn.Linear(6, 10))
    model = lu.ImageClassifier(net, 10, mean=[0.3], std=[0.4], lr_scheduler=CosineSchedule())
    saver = lu.TemplateCheckpoint("m.%.pt", every_n_train_steps=2)
    trainer(lu.BinarizeWeights(), saver, max_steps=5).fit(model, lu.DigitsDataModule(), **options)
    return model


def test_version_1_files_still_open():
    resumed = stored_run(ckpt_path=STORED / "checkpoint-v1.pt")
    expected = snapshot(resumed)
    for parameter in resumed.parameters():
        nn.init.zeros_(parameter)
    load_packed(resumed, STORED / "packed-v1.safetensors")
    torch.testing.assert_close(snapshot(resumed), expected)
    assert_identical(resumed.net[2].weight.sign(), expected["net.2.weight"].sign())


def test_a_config_and_weights_from_the_command_line_of_0_1_still_open(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["pytest"])
    main(["fit", "--config", str(STORED / "config-0.1.yaml")])
    stored, fresh = (lu.ImageClassifier.load_from_checkpoint(path) for path in (STORED / "cli-0.1.pt", "m.1.pt"))
    assert stored.hparams == fresh.hparams
    torch.testing.assert_close(snapshot(stored), snapshot(fresh), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("owner", "find"),
    [
        ("BinarizeWeights", lambda saved: saved["binarize_weights"]),
        ("TemplateCheckpoint", lambda saved: next(state for state in saved["callbacks"].values() if "saved" in state)),
        ("DigitsDataModule", lambda saved: saved["DigitsDataModule"]),
        ("loader", lambda saved: saved["loops"]["fit_loop"]["state_dict"]["combined_loader"][0]),
    ],
)
def test_a_newer_state_is_refused(owner, find):
    saved = torch.load(STORED / "checkpoint-v1.pt")
    find(saved)["version"] = 99
    torch.save(saved, "newer.pt")
    with pytest.raises(ValueError, match=f"{owner} state has format version 99.*Upgrade"):
        stored_run(ckpt_path="newer.pt")
