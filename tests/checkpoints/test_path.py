import os
from pathlib import Path

import pytest
import torch

from lightning_utils import CheckpointPath
from lightning_utils.checkpoints.atomic import atomic_write


def test_steps_are_in_numeric_order():
    files = CheckpointPath(Path("m.%.pt"))
    assert (files.steps(), files.latest()) == ([], None)
    for name in ("m.900.pt", "m.1000.pt", "m.0.pt", "mx5.pt", "m.07.pt", "m.-1.pt", "m.2000.pt.tmp", "m.٣.pt"):
        Path(name).touch()
    Path("m.3000.pt").mkdir()
    assert (files.steps(), files.latest(), files.path(7)) == ([0, 900, 1000], "m.1000.pt", "m.7.pt")


@pytest.mark.parametrize("name", ["m.%05d.pt", "m.%d.pt", "m-%s"])
def test_printf_gets_a_message(name):
    with pytest.raises(ValueError, match="no printf format"):
        CheckpointPath(name)


def test_validation_leaves_nothing_and_touches_nothing():
    Path("m.0.pt").write_text("mine")
    CheckpointPath("m.%.pt")
    CheckpointPath("new/deep/m.%steps.pt")
    assert os.listdir() == ["m.0.pt"]
    assert Path("m.0.pt").read_text() == "mine"
    with pytest.raises(OSError, match="m.0.pt/below cannot be made"):
        CheckpointPath("m.0.pt/below/m.%.pt")
    assert CheckpointPath("m.0.pt/below/m.%.pt", validate=False).steps() == []


def test_a_write_that_fails_inside_torch_save_gets_the_plain_message():
    resource = pytest.importorskip("resource")

    Path("m.pt").write_text("earlier")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))
    try:
        with pytest.raises(OSError, match="disk is full.*Earlier files are untouched"), atomic_write("m.pt") as file:
            torch.save(torch.zeros(2**23), file)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir() == ["m.pt"]
    assert Path("m.pt").read_text() == "earlier"
