"""Memory follows the result, and no file can hang a listing. Each case runs in a process with caps on both."""

import gzip
import io
import multiprocessing
import os
import re
import struct
import sys
import tarfile
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchmetrics import MetricCollection
from torchvision.transforms import v2

import lightning_utils as lu
from tests.data import formats
from tests.helpers import Stranger, loader, trainer

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the caps and the peak are Linux's"),
    pytest.mark.filterwarnings("ignore:.*skipped", "ignore:.*not the official"),
]
FILES, MB = formats.class_folders(5), 2**20


def megabytes(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1024


def capped(work, most=100, space=2000):
    """The result or the error's text, from a child whose peak grows by under `most` MB, in 60 s of processor time."""

    def child():
        import resource

        torch.set_num_threads(1)
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
        resource.setrlimit(resource.RLIMIT_DATA, ((megabytes("VmData") + space) * MB,) * 2)
        Path("/proc/self/clear_refs").write_text("5")
        before = megabytes("VmRSS")
        try:
            result = work()
        except Exception as error:
            result = f"{type(error).__name__}: {error}"
        theirs.send((result, megabytes("VmHWM") - before))

    ours, theirs = multiprocessing.Pipe()
    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join(240)
    process.kill()
    assert ours.poll()
    result, growth = ours.recv()
    assert growth < most, result
    return result


def count(root="data", **options):
    return lu.ImageFolderDataModule(root, **{"image_size": 8, "val_split": 0, "test_split": 0, **options}).num_samples


def deflated_zeros(size, before=b"", wbits=-15):
    """A stream that is quick to make, since one block repeats."""
    packer = zlib.compressobj(9, 8, wbits)
    start = packer.compress(before) + packer.flush(zlib.Z_FULL_FLUSH)
    block = packer.compress(bytes(MB)) + packer.flush(zlib.Z_FULL_FLUSH)
    return start + block * size + packer.flush()


@pytest.mark.parametrize("size", [(3000, 1), (2, 9000)])
def test_a_thin_image(size):
    formats.write("data", FILES)
    Image.new("RGB", size).save("data/cat/rule.png")
    assert capped(lambda: count(image_size=224)) == 21
    floats = [(torch.rand(3, *size), 0)]
    assert capped(lambda: lu.DatasetDataModule(test=floats, image_size=224).dims) == (3, 224, 224)


@pytest.mark.parametrize("shape", [(3, 200), (333, 7)])
def test_it_still_has_torchvisions_pixels(shape):
    image = Image.fromarray(formats.noise(1, *shape, 3)[0])
    expected = v2.Compose([v2.Resize(8), v2.CenterCrop(8), v2.PILToTensor()])(image) / 255
    served = lu.DatasetDataModule(test=[(image, 0)], image_size=8).dataset_test[0][0]
    torch.testing.assert_close(served, expected, atol=1.01 / 255, rtol=0)


@pytest.mark.parametrize(
    ("name", "declared", "expected"),
    [("cat/x.png", 1000, "damaged"), ("cat/x.png", 400 * MB, "would inflate"), ("cat/notes", 400 * MB, "^20$")],
)
def test_a_member_of_a_zip(name, declared, expected):
    with zipfile.ZipFile("d.zip", "w") as archive:
        for path, content in {**FILES, name: deflated_zeros(400)}.items():
            archive.writestr(path, content)
        record = archive.getinfo(name)
        record.compress_type, record.file_size = zipfile.ZIP_DEFLATED, declared
    assert re.search(expected, str(capped(lambda: count("d.zip"))))


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_the_other_methods_of_a_zip(method):
    with zipfile.ZipFile("d.zip", "w", method) as archive:
        for path, content in FILES.items():
            archive.writestr(path, content)
    assert count("d.zip") == 20
    with zipfile.ZipFile("d.zip", "a", method) as archive:
        archive.writestr("cat/x.png", bytes(70 * MB))
        archive.getinfo("cat/x.png").file_size = 1000
    assert "Cannot read" in capped(lambda: count("d.zip"), most=50)


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [("cat/x.png", b"0", "would inflate"), ("cat/notes", b"0", "^20$"), ("x", b"x", "claims"), ("x", b"L", "claims")],
)
def test_a_member_of_a_tar(name, kind, expected):
    info = tarfile.TarInfo(name)
    info.size, info.type = 300 * MB, kind
    rest = gzip.compress(formats.archive("a.tar", FILES)["a.tar"])
    Path("d.tgz").write_bytes(gzip.compress(info.tobuf()) + gzip.compress(bytes(MB)) * 300 + rest)
    assert re.search(expected, str(capped(lambda: count("d.tgz"))))


@pytest.mark.parametrize(("name", "expected"), [(b"Z", "^180$"), (b"X", "would inflate")])
def test_a_variable_of_a_mat_file(name, expected):
    header = struct.pack("<10I2H4s2I", 14, 48 + 400 * MB, 6, 8, 9, 0, 5, 8, 400, MB, 1, 1, name, 2, 400 * MB)
    variable, files = deflated_zeros(400, header, 15), formats.svhn()
    files["train_32x32.mat"] += struct.pack("<2I", 15, len(variable)) + variable
    assert re.search(expected, str(capped(lambda: lu.SVHNDataModule(formats.write("d", files)).num_samples)))


def test_an_idx_file():
    images = deflated_zeros(392, struct.pack(">4I", 0x803, MB // 2, 28, 28), 31)
    formats.write("d", {**formats.mnist(), "train-images-idx3-ubyte.gz": images})
    assert "over the limit" in capped(lambda: lu.MNISTDataModule("d").num_samples)


def test_a_large_file_is_not_read_whole():
    with open(formats.write("data", FILES) / "cat/0.png", "r+b") as file:
        file.truncate(300 * MB)
    assert capped(count) == 20


def test_special_files_and_links():
    formats.write("data", FILES)
    for name in ("pipe.png", "pipe"):
        os.mkfifo(f"data/cat/{name}")
    os.symlink("/dev/zero", "data/cat/zero.png")
    os.symlink("..", "data/cat/loop")
    os.symlink("../..", "data/cat/above")
    assert capped(count) == 20
    for level in range(40):
        Path(f"maze/{level}").mkdir(parents=True)
        for name in "ab":
            os.symlink(f"../{level + 1}", f"maze/{level}/{name}")
    os.symlink("../../maze/0", "data/cat/maze")
    assert "Links lead to" in capped(count)


@pytest.mark.parametrize("root", ["data", "data.zip"])
def test_folders_without_end(root):
    files = {**FILES, f"cat/{'a/' * 200}x.png": b""}
    formats.write(".", formats.archive(root, files) if "zip" in root else formats.under(root, files))
    assert "64 levels" in capped(lambda: count(root))


def test_a_cache_is_mapped_without_reserving_memory():
    """A private map would count against the cap, as it does against the memory of a machine that is too small."""
    buffer, options = io.BytesIO(), {"image_size": 1024}
    Image.new("L", (1024, 1024)).save(buffer, "PNG")
    formats.write("data", {f"{name}/{i}.png": buffer.getvalue() for name in "ab" for i in range(20)})
    assert count(**options) == capped(lambda: count(**options), space=60) == 40


def test_the_confusion_metrics_hold_one_matrix():
    def work():
        scores, labels = torch.randn(64, 3000), torch.arange(64) * 40
        both = MetricCollection([lu.ConfusionPrecision(3000), lu.ConfusionRecall(3000)])
        for _ in range(2):
            both.update(scores, labels)
            both(scores, labels)
            both.compute()
            both.reset()
        return 1

    assert capped(work, most=2 * 69 + 40, space=2 * 69 + 100) == 1


def test_the_report_holds_one_matrix():
    def work():
        items = [(torch.randn(64, 3000), torch.arange(64) * 40)]
        trainer(lu.ConfusionReport()).test(Stranger(torch.nn.Identity()), loader(items), verbose=False)
        return np.loadtxt("confusion/per_class.csv", delimiter=",", skiprows=1)[:, 2].sum()

    assert capped(work, most=900) == 64
