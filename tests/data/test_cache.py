import multiprocessing
import os
import pickle
import signal
from pathlib import Path

import pytest

from lightning_utils import CIFAR10DataModule
from lightning_utils.data import from_files
from lightning_utils.data.sources import cache
from tests.data import formats
from tests.data.test_layouts import load
from tests.helpers import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore:.*not the official")


@pytest.fixture
def expected():
    formats.write("d", formats.cifar10("binary"))
    return load("cifar10", "d", cache_dir="reference")


def cache_file():
    (path,) = Path("d/.lightning_utils").glob("*.images")
    return path


def test_a_warm_cache_decodes_nothing_even_after_a_move(expected, monkeypatch, capsys):
    load("cifar10", "d")
    assert "Decoding CIFAR-10" in capsys.readouterr().err
    monkeypatch.setattr(CIFAR10DataModule, "_read", None)
    assert_identical(load("cifar10", Path("d").rename("moved")), expected)


def test_changed_sources_are_noticed(expected):
    load("cifar10", "d")
    path = Path("d/test_batch.bin")
    path.write_bytes(b"\7" + path.read_bytes()[1:])
    assert (expected[1][1][0], load("cifar10", "d")[1][1][0]) == (0, 7)


@pytest.mark.parametrize("always_verify", [0, 2**28])
@pytest.mark.parametrize(
    "damage", [lambda d: b"", lambda d: d[:-50], lambda d: b"??" + d[2:], lambda d: d.replace(b"[0, 1,", b"[1, 1,")]
)
def test_a_damaged_cache_is_rebuilt(expected, damage, always_verify, monkeypatch):
    monkeypatch.setattr(cache, "ALWAYS_VERIFY_BYTES", always_verify)
    load("cifar10", "d")
    cache_file().write_bytes(damage(cache_file().read_bytes()))
    assert_identical(load("cifar10", "d"), expected)


def test_a_read_only_folder(expected, monkeypatch, tmp_path):
    monkeypatch.setattr(from_files, "_user_cache", lambda: tmp_path / "user")
    Path("d").chmod(0o555)
    assert_identical(load("cifar10", "d"), expected)
    assert not Path("d/.lightning_utils").exists()
    assert list(Path("user").glob("*.images"))


def in_child(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    return child


def test_two_processes_at_once(expected):
    gate = multiprocessing.get_context("fork").Barrier(2)
    children = [in_child(lambda: (gate.wait(), assert_identical(load("cifar10", "d"), expected))) for _ in range(2)]
    assert [child.join(60) or child.exitcode for child in children] == [0, 0]


def test_a_kill_costs_only_the_cache(expected):
    def die_while_writing():
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        load("cifar10", "d")

    child = in_child(die_while_writing)
    child.join(60)
    assert child.exitcode == -signal.SIGKILL
    assert list(Path("d/.lightning_utils").glob(".*.partial"))
    assert_identical(load("cifar10", "d"), expected)
    assert not list(Path("d/.lightning_utils").glob(".*.partial"))


def test_workers_are_sent_the_path_not_the_pixels(expected):
    dataset = CIFAR10DataModule("d").dataset_train
    assert len(pickle.dumps(dataset)) < dataset.store.images.nbytes / 20
