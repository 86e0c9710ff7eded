"""What Windows does otherwise, as far as Linux can imitate it."""

import gc
import io
import os
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import lightning_utils as lu
from lightning_utils import binary
from lightning_utils.attacks import PGD
from lightning_utils.checkpoints import CheckpointPath, atomic, folders, load_weights
from lightning_utils.data.splits import draw
from lightning_utils.data.transforms.usual import DRAWS, UsualAugmentation
from tests.data import formats
from tests.helpers import Stranger, assert_identical, loader, small_net, snapshot, trainer

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="finds the open files in /proc"),
    pytest.mark.filterwarnings("ignore:.*not the official"),
]


def is_in_use(path):
    descriptors = {os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()}
    return (
        os.path.realpath(path) in descriptors or f" {os.path.realpath(path)}\n" in Path("/proc/self/maps").read_text()
    )


@pytest.fixture
def windows_files(monkeypatch):
    """A file that is open or mapped cannot be renamed, replaced or deleted."""

    def refusing(function, is_refused):
        def call(*args, **options):
            if any(isinstance(path, str | os.PathLike) and is_refused(path) for path in args):
                raise PermissionError(13, "Access is denied", str(args[0]))
            return function(*args, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink", "remove"):
            patch.setattr(os, name, refusing(getattr(os, name), is_in_use))
        patch.setattr(atomic, "_PAUSES", (0, 0))
        yield


def test_an_old_checkpoint_that_is_open_elsewhere_does_not_end_the_run(windows_files):
    saver = lu.TemplateCheckpoint("%.pt", keep_last=1)
    trainer(saver).fit(Stranger(), loader())
    with open("5.pt", "rb"), pytest.warns(UserWarning, match="5.pt is no longer needed, but stays"):
        trainer(saver, max_epochs=3).fit(Stranger(), loader(), ckpt_path="last")
    assert CheckpointPath("%.pt").steps() == [5, 15]


def test_a_cache_is_rebuilt_while_the_old_one_is_mapped(windows_files, user_cache):
    def with_first_label(label):
        path = Path("d/test_batch.bin")
        path.write_bytes(bytes([label]) + path.read_bytes()[1:])
        os.utime(path, (label, label))
        return lu.CIFAR10DataModule("d").dataset_test

    formats.write("d", formats.cifar10("binary"))
    old, new = with_first_label(1), with_first_label(2)
    assert (old[0][1], new[0][1]) == (1, 2)
    assert len(list(user_cache.glob("*.npy"))) == 2
    del old, new
    gc.collect()
    assert with_first_label(3)[0][1] == 3
    assert len(list(user_cache.glob("*.npy"))) == 1


def test_a_save_waits_for_a_reader_but_not_for_ever(windows_files, monkeypatch):
    Path("m.pt").write_bytes(b"old")
    with open("m.pt", "rb") as reader:
        with pytest.raises(PermissionError), atomic.atomic_write("m.pt") as file:
            file.write(b"new")
        assert (os.listdir(), Path("m.pt").read_bytes()) == (["m.pt"], b"old")
        monkeypatch.setattr(atomic.time, "sleep", lambda _: reader.close())
        with atomic.atomic_write("m.pt") as file:
            file.write(b"new")
    assert Path("m.pt").read_bytes() == b"new"


def test_a_partial_file_that_is_still_open_is_left(windows_files):
    with atomic.atomic_write("m.pt") as file:
        atomic.remove_partials(".", lambda name: True)
        file.write(b"whole")
    assert Path("m.pt").read_bytes() == b"whole"


def test_no_file_stays_open_after_it_was_read_or_written(windows_files):
    for epochs in (1, 2):
        model = lu.ImageClassifier(small_net(), 4)
        saver = lu.TemplateCheckpoint("m.%.pt", every_n_train_steps=5, keep_last=1, save_last=True)
        run = trainer(lu.BinarizeWeights(), saver, lu.TeeOutput("log"), max_epochs=epochs, limit_val_batches=0)
        run.fit(model, loader(), ckpt_path="last")
        binary.save_packed(model, "packed")
        binary.load_packed(model, "packed")
        load_weights(model, "m.last.pt")
    assert {path: is_in_use(path) for path in os.listdir()} == dict.fromkeys(
        ["m.10.pt", "m.last.pt", "packed", "log"], False
    )


def test_a_drive_that_is_absent(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "lexists", lambda path: False)
        patch.setattr(sys, "platform", "win32")
        assert not folders.is_writable(Path("data"))
        with pytest.raises(FileNotFoundError, match="runs cannot be made or written: there is no such drive"):
            CheckpointPath("runs/m.%.pt")


def test_whether_a_folder_can_be_written_is_tried_out(monkeypatch):
    def deny(*args, **options):
        raise PermissionError(13, "Access is denied")

    Path("Pictures").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        assert folders.is_writable(Path("Pictures/new"))
        patch.setattr(Path, "mkdir", deny)
        assert not folders.is_writable(Path("Pictures"))
        with pytest.raises(PermissionError, match="cannot be made or written: Access is denied"):
            CheckpointPath("Pictures/m.%.pt")
    assert not os.listdir("Pictures")


def png(value):
    Image.new("RGB", (4, 4), (value,) * 3).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def test_what_explorer_leaves_is_no_class_and_no_change(capsys):
    def class_names():
        return lu.ImageFolderDataModule("d", image_size=4, test_split=0, val_split=0).class_names

    formats.write("d", {"a/0.png": png(0), "b/0.png": png(1)})
    assert class_names() == ["a", "b"]
    assert "Decoding" in capsys.readouterr().err
    formats.write("d", dict.fromkeys(["a/Thumbs.db", "b/desktop.ini", "$RECYCLE.BIN/0.png"], png(2)))
    assert class_names() == ["a", "b"]
    assert "Decoding" not in capsys.readouterr().err


def test_integers_of_32_bits_do_not_overflow():
    shares = draw._proportional(np.array([100_000, 300_000], np.int32), 40_000)
    assert shares.tolist() == [10_000, 30_000]
    images = torch.from_numpy(np.memmap("sparse", np.uint8, "w+", shape=(2**22 + 3, 1, 32, 32)))  # over 4 GiB
    images[-2] = 7
    batch, _ = UsualAugmentation(0, True)(images, np.array([len(images) - 2], np.int32), None, np.zeros((1, DRAWS)))
    assert batch.unique().tolist() == [7]


def test_what_a_spawned_process_is_sent_can_be_pickled():
    formats.write("d", formats.cifar10("binary"))
    model, data = lu.ImageClassifier(small_net(classes=10), 10, attack=PGD(steps=1)), lu.CIFAR10DataModule("d")
    callbacks = [lu.BinarizeWeights(), lu.TemplateCheckpoint("m.%.pt"), lu.TeeOutput("log"), lu.WeightStatistics()]
    callbacks.append(lu.AdversarialEvaluation(PGD(steps=1)))
    data.prepare_data()
    results = []
    for module, datamodule, plugins in (pickle.loads(pickle.dumps((model, data, callbacks))), (model, data, callbacks)):
        Path("m.1.pt").unlink(missing_ok=True)
        torch.manual_seed(0)
        with pytest.warns(UserWarning, match="no logger"):
            trainer(*plugins, limit_train_batches=1, limit_val_batches=1).fit(module, datamodule)
        results.append(snapshot(module))
    assert_identical(*results)


def test_what_we_print_fits_any_console():
    drawn = {"plot.py", "preview.py"}  # their text goes into figures
    sources = Path(lu.__file__).parent.rglob("*.py")
    assert {path.name for path in sources if not path.read_bytes().isascii()} <= drawn
