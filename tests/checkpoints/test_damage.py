"""A damaged file is refused or gives the same weights, and an intact one that is refused gets its true cause."""

import pickle
import random
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from lightning_utils.binary import TernaryQuantizer, binarized, load_packed, save_packed
from lightning_utils.binary.weights_file import WeightsFile
from lightning_utils.checkpoints import load_weights
from tests.helpers import STORED, assert_identical, needs_torchscript, snapshot


def tied():
    net = nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 9), nn.Linear(9, 4, bias=False), nn.Linear(4, 3, bias=False))
    net[3].weight = net[0].weight
    return net


def each_damage(path):
    """Rewrite the file with a flipped bit in each byte in turn, and then cut short at many lengths."""
    content, pick = Path(path).read_bytes(), random.Random(0).choice
    for place, byte in enumerate(content):
        Path(path).write_bytes(content[:place] + bytes([byte ^ 1 << pick(range(8))]) + content[place + 1 :])
        yield place
    for length in range(0, len(content), 7):
        Path(path).write_bytes(content[:length])
        yield length


def assert_refused_or_harmless(load, path, expected, message="damaged"):
    net, refusals = tied(), []
    before = snapshot(net)
    for place in each_damage(path):
        try:
            load(net, path)
        except ValueError as error:
            refusals.append(str(error))
        assert all(map(torch.equal, snapshot(net).values(), expected.values())) or all(
            map(torch.equal, snapshot(net).values(), before.values())
        ), place
    assert refusals
    assert not [text for text in refusals if not any(cause in text for cause in message.split("|"))]


def test_each_byte_of_a_packed_file():
    with binarized(tied(), layers="1") as net, binarized(net, layers="2", quantizer=TernaryQuantizer()):
        save_packed(net, "m")
        assert_refused_or_harmless(load_packed, "m", snapshot(net), "damaged|Upgrade")


def test_each_byte_of_a_file_of_torch():
    torch.save({"state_dict": (state := snapshot(tied()))}, "m")
    assert_refused_or_harmless(load_weights, "m", state)


def test_the_tensors_of_version_1_are_guarded_too():
    content = (STORED / "packed-v1.safetensors").read_bytes()
    for place in range(8 + int.from_bytes(content[:8], "little"), len(content), 3):
        Path("m").write_bytes(content[:place] + bytes([content[place] ^ 4]) + content[place + 1 :])
        with pytest.raises(ValueError, match="damaged"):
            WeightsFile.read("m")


def test_tied_weights_are_stored_once_and_come_back_untied_too():
    with binarized(tied(), layers="1") as net:
        save_packed(net, "m")
        untied = tied()
        untied[3].weight = nn.Parameter(torch.zeros(3, 4))
        load_packed(untied, "m")
        assert_identical(snapshot(untied), snapshot(net))
    assert "3.weight" not in safetensors.torch.load_file("m")


def zipped(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("weights.pt", "")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: torch.save(tied().state_dict(), path, pickle_protocol=5), "intact.*pickle_protocol=5"),
        (lambda path: torch.save({"net": tied()}, path), "holds a pickled torch.nn"),
        pytest.param(lambda path: torch.jit.script(nn.Linear(2, 2)).save(path), "TorchScript", marks=needs_torchscript),
        (lambda path: Path(path).write_bytes(pickle.dumps(tied())), "a pickle with no checksums"),
        (zipped, "zip archive.*unpack it"),
    ],
)
def test_an_intact_file_gets_its_true_cause(write, cause):
    write("m")
    with pytest.raises(ValueError, match=cause):
        load_weights(tied(), "m")


@pytest.mark.parametrize("load", [load_weights, load_packed])
def test_the_systems_errors_stay_its_own(load):
    Path("folder").mkdir()
    for path in ("absent", "folder"):
        with pytest.raises(OSError, match=path):
            load(tied(), path)
