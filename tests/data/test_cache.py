import multiprocessing
import os
import pickle
import signal
from pathlib import Path

import pytest
from torchvision.datasets import ImageFolder

from lightning_utils import CIFAR10DataModule, ImageFolderDataModule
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
    (path,) = cache.user_cache().glob("*.images")
    return path


def test_a_warm_cache_decodes_nothing(expected, capsys):
    capsys.readouterr()
    load("cifar10", "d")
    assert "Decoding CIFAR-10" in capsys.readouterr().err
    assert_identical(load("cifar10", "d"), expected)
    assert "Decoding" not in capsys.readouterr().err


def test_a_cache_that_0_1_left_is_named_and_left_alone(expected, caplog):
    old = formats.write("d/.lightning_utils", {"cifar-10-0123456789abcdef.images": b"old"})
    assert_identical(load("cifar10", "d"), expected)
    assert ".lightning_utils holds a cache of lightning_utils 0.1" in caplog.text
    assert [path.read_bytes() for path in old.iterdir()] == [b"old"]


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


@pytest.mark.parametrize("has_home", [True, False])
def test_the_users_folder_stays_as_other_tools_need_it(has_home, user_cache, capsys):
    before = sorted(formats.write("pets", formats.class_folders(2)).iterdir())
    user_cache.mkdir(0o755 if has_home else 0o555, parents=True)
    for _ in range(2):
        data = ImageFolderDataModule("pets", image_size=8, val_split=0)
        assert data.class_names == ImageFolder("pets").classes
    assert capsys.readouterr().err.count(" 0/8 ") == 1
    assert [path for path in sorted(Path("pets").iterdir()) if has_home or not path.name.startswith(".")] == before


def in_child(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    return child


def test_two_processes_at_once(expected):
    gate = multiprocessing.get_context("fork").Barrier(2)
    children = [in_child(lambda: (gate.wait(), assert_identical(load("cifar10", "d"), expected))) for _ in range(2)]
    assert [child.join(240) or child.exitcode for child in children] == [0, 0]


def test_a_kill_costs_only_the_cache(expected):
    def die_while_writing():
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        load("cifar10", "d")

    child = in_child(die_while_writing)
    child.join(240)
    assert child.exitcode == -signal.SIGKILL
    assert list(cache.user_cache().glob(".*.partial"))
    assert_identical(load("cifar10", "d"), expected)
    assert not list(cache.user_cache().glob(".*.partial"))


def test_workers_are_sent_the_path_not_the_pixels(expected):
    dataset = CIFAR10DataModule("d").dataset_train
    assert len(pickle.dumps(dataset)) < dataset.store.images.nbytes / 20
