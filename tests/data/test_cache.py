import gc
import json
import multiprocessing
import os
import pickle
import signal
import socket
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.datasets import ImageFolder

from lightning_utils import CIFAR10DataModule, ImageFolderDataModule
from lightning_utils.data import Contents, Facts, FileDataModule, Samples
from lightning_utils.data.sources import cache, claims
from tests.data import formats
from tests.data.test_layouts import load
from tests.helpers import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore:.*not the official")


@pytest.fixture
def expected():
    formats.write("d", formats.cifar10("binary"))
    return load("cifar10", "d", cache_dir="reference")


def cache_file():
    (path,) = cache.user_cache().glob("*.npy")
    return path


def test_a_warm_cache_decodes_nothing(expected, capsys):
    capsys.readouterr()
    load("cifar10", "d")
    assert "Decoding CIFAR-10" in capsys.readouterr().err
    assert_identical(load("cifar10", "d"), expected)
    assert "Decoding" not in capsys.readouterr().err


def test_changed_sources_are_noticed(expected):
    load("cifar10", "d")
    path = Path("d/test_batch.bin")
    path.write_bytes(b"\7" + path.read_bytes()[1:])
    assert (expected[1][1][0], load("cifar10", "d")[1][1][0]) == (0, 7)


@pytest.mark.parametrize("always_verify", [0, 2**28])
@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        *((suffix, damage) for suffix in (".npy", ".json") for damage in (lambda d: b"", lambda d: d[:-50])),
        (".npy", lambda d: d[:500] + b"??" + d[502:]),
        (".json", lambda d: d.replace(b"[0, 1,", b"[1, 1,")),
    ],
)
def test_a_damaged_cache_is_rebuilt(expected, suffix, damage, always_verify, monkeypatch):
    monkeypatch.setattr(cache, "ALWAYS_VERIFY_BYTES", always_verify)
    load("cifar10", "d")
    path = cache_file().with_suffix(suffix)
    path.write_bytes(damage(path.read_bytes()))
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


def test_it_is_a_plain_array_with_a_description(expected):
    data = CIFAR10DataModule("d", val_split=0, augment=False)
    assert_identical(data.dataset_train[7][0], torch.tensor(np.load(cache_file())[7]) / 255)
    assert json.loads(cache_file().with_suffix(".json").read_text())["content"]["version"] == cache.VERSION


def test_a_users_labels_are_asked_for_at_each_start_and_only_pixels_are_kept(capsys):
    class Mine(FileDataModule):
        facts = Facts("pets", channels=3, image_size=4)

        def read_files(self, files):
            return Contents(train=Samples(files.names, [table[name.split("/")[0]] for name in files.names]))

    formats.write("pets", formats.class_folders(1))
    for labels in ([0, 1, 2, 3], [3, 0, 1, 2]):
        table = dict(zip(["Dog", "ant", "cat", "train"], labels, strict=True))
        assert Mine(".", val_split=0).dataset_train.targets.tolist() == labels
    assert capsys.readouterr().err.count(" 0/4 ") == 1


def grown(count):
    """A DataModule of a folder that has grown."""
    return ImageFolderDataModule(formats.write("pets", formats.class_folders(count)), image_size=4).dataset_train


def editions():
    gc.collect()
    return len(list(cache.user_cache().glob("*.npy")))


def test_a_stale_cache_stays_for_as_long_as_a_job_uses_it():
    running = grown(5)
    child = in_child(lambda: grown(6))
    assert (child.join(240) or child.exitcode, editions()) == (0, 2)
    grown(7)  # the child has ended without a word, as a killed job does
    assert editions() == 2
    assert_identical(pickle.loads(pickle.dumps(running))[0][0], running[0][0])
    del running
    assert (editions(), len(grown(8)), editions()) == (2, 23, 1)


def test_the_claim_of_another_machine_holds_without_a_lock(monkeypatch):
    child = in_child(lambda: (monkeypatch.setattr(socket, "gethostname", lambda: "other"), [grown(5), os._exit(0)]))
    child.join(240)
    assert (len(grown(6)), editions()) == (17, 2)
    monkeypatch.setattr(claims, "LONGEST_JOB", -1)
    assert (len(grown(7)), editions()) == (20, 1)


def test_folders_that_swap_their_names_are_noticed():
    images = formats.noise(2, 4, 4, 3)
    for path in formats.write(
        "d", {f"{x}/0.bmp": formats.encode(y, "BMP") for x, y in zip("ab", images, strict=True)}
    ).glob("*/*"):
        os.utime(path, (0, 0))
    for image in images:
        served = ImageFolderDataModule("d", image_size=4, val_split=0, test_split=0).dataset_train[0][0]
        assert_identical(served, torch.tensor(image).movedim(2, 0) / 255)
        for old, new in ("ac", "ba", "cb"):
            os.rename(f"d/{old}", f"d/{new}")
