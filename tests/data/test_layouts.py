"""Every way of keeping a dataset gives the same images, and every damaged one an error that names the file."""

import gzip
import os
import pickle
import struct
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import lightning_utils as lu
from lightning_utils.data.sources.cache import user_cache
from tests.data import formats
from tests.data.formats import archive, under, write
from tests.data.test_contract import STORED, everything
from tests.helpers import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore:.*not the official")
HTML = b"\n<!DOCTYPE html><html>404</html>"
FOLDERS = {
    "mnist": "MNIST/raw",
    "cifar10": "cifar10/cifar-10-batches-py",
    "cifar100": "cifar-100-python",
    "svhn": "SVHN",
    "tiny": "tiny-imagenet-200",
    "eth80": "eth80-cropped256",
}


def load(name, root, **options):
    data = STORED[name][0](root, **{"download": False, "val_split": 0, "augment": False, "shuffle": False, **options})
    return everything(data.train_dataloader()), everything(data.test_dataloader()), torch.tensor(data.num_classes)


def as_sets(loaded):
    return [
        sorted((label.item(), image.numpy().tobytes()) for image, label in zip(*split, strict=True))
        for split in loaded[:2]
    ]


def with_strays(files):
    strays = {".DS_Store": b"x", ".ipynb_checkpoints/a.png": b"x"}
    for name in list(files)[:5] + list(files)[-5:]:
        folder, base = os.path.split(name)
        strays.update(
            {os.path.join(folder, f"._{base}"): b"x", f"__MACOSX/{name}": b"x", os.path.join(folder, "Thumbs.db"): b"x"}
        )
    return {**files, **strays}


def other_case(files):
    return {stem + suffix.swapcase(): data for name, data in files.items() for stem, suffix in [os.path.splitext(name)]}


@pytest.mark.parametrize("name", STORED)
def test_places_archives_and_strays(name):
    files, folder = STORED[name][1](), FOLDERS[name]
    expected, top = load(name, write("clean", files)), folder.split("/")[0]
    layouts = [
        under(folder, files),
        under(f"{top}/{folder}", files),
        with_strays(under(folder, other_case(files))),
        archive(f"{top}.zip", with_strays(under(folder, files))),
        archive(f"{top}.tar.gz", under(f"./{folder}", files)),
        under(top, archive(f"{top}.tar", files)),
        {**under(folder, files), f"{top}.zip": HTML},
    ]
    for number, layout in enumerate(layouts):
        root = write(str(number), layout)
        assert_identical(load(name, root), expected)
        assert {path: (root / path).read_bytes() for path in layout} == layout
        assert {path.name for path in root.iterdir()} == {path.split("/")[0] for path in layout}
    assert_identical(load(name, f"3/{top}.zip"), expected)


def test_all_datasets_in_one_folder():
    for name, (_, files) in STORED.items():
        write("all", under(FOLDERS[name], files()))
    write(
        "all",
        {**under("FashionMNIST/raw", dict.fromkeys(formats.mnist(), b"x")), **under("train", formats.class_folders(1))},
    )
    for name, (_, files) in STORED.items():
        assert_identical(load(name, "all"), load(name, write(name, files())))


def test_fashion_mnist_is_not_mnist():
    with pytest.raises(FileNotFoundError, match="MNIST is not in.*download=True"):
        load("mnist", write("data", under("FashionMNIST/raw", formats.mnist())))


def windows_text(files):
    return {
        name: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n") + b"\r\n" if name.endswith(".txt") else data
        for name, data in files.items()
    }


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        ("mnist", lambda: formats.mnist(zipped=False)),
        ("mnist", lambda: {name.replace("-idx", ".idx"): data for name, data in formats.mnist(zipped=False).items()}),
        ("mnist", lambda: {f"{name}.gz": data for name, data in formats.mnist(zipped=False).items()}),
        ("mnist", lambda: {f"{name}/{name}": data for name, data in formats.mnist(zipped=False).items()}),
        ("cifar10", lambda: under("cifar-10-batches-bin", formats.cifar10("binary"))),
        ("cifar10", lambda: formats.cifar10("png")),
        ("cifar100", lambda: archive("cifar-100-binary.tar.gz", formats.cifar100("binary"))),
        ("cifar100", lambda: formats.cifar100("png")),
        (
            "svhn",
            lambda: {"train_32x32.mat": formats.mat(200, np.arange(1, 201) % 10), "test_32x32.mat": formats.mat(40)},
        ),
        ("tiny", lambda: formats.tiny_imagenet("val/{wnid}/{name}")),
        (
            "tiny",
            lambda: {**formats.tiny_imagenet("val/{wnid}/images/{name}"), "val/val_annotations.txt": b"stale n01"},
        ),
        ("tiny", lambda: {**formats.tiny_imagenet("val/images/{wnid}/{name}"), **formats.tiny_imagenet()}),
        ("tiny", lambda: {name.replace("/images/n", "/n"): data for name, data in formats.tiny_imagenet().items()}),
        ("tiny", lambda: windows_text(formats.tiny_imagenet())),
        ("eth80", lambda: formats.eth80("{label}/{number}")),
        ("eth80", lambda: formats.eth80("{name}")),
    ],
)
def test_other_formats(name, variant):
    for options in [{}, {"coarse": True}][: 1 + (name == "cifar100")]:
        assert as_sets(load(name, write("other", variant()), **options)) == as_sets(
            load(name, write("clean", STORED[name][1]()), **options)
        )


def test_svhn_ten_is_zero_and_extra_is_added():
    (_, labels), _, _ = load("svhn", write("d", {**formats.svhn(), "extra_32x32.mat": formats.mat(3)}), extra=True)
    assert labels[7:].tolist()[:4] + labels[200:].tolist() == [8, 9, 0, 1, 1, 2, 3]


def test_a_copy_gets_one_warning_with_its_counts():
    write("d", formats.cifar10())
    for _ in ("cold", "warm"):
        with pytest.warns(UserWarning, match="200 training and 40 test images") as caught:
            load("cifar10", "d", download=True)
        assert len(caught) == 1


class Code:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def png_claiming(side):
    data = bytearray(formats.encode(formats.noise(1, 4, 4, 3)[0]))
    data[16:24] = struct.pack(">2I", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


def changed(name, file, change):
    files = STORED[name][1]()
    if change is None:
        del files[file]
    else:
        files[file] = change(files[file]) if callable(change) else change
    return files


def cut(data):
    return data[: len(data) // 2]


IMAGES, LABELS, JPEG = "train-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz", "train/n02/images/n02_5.JPEG"


@pytest.mark.parametrize(
    ("name", "file", "change", "cause"),
    [
        ("mnist", IMAGES, cut, "cut short"),
        ("mnist", IMAGES, HTML, "web page"),
        ("mnist", IMAGES, struct.pack(">4I", 0x803, 2**32 - 1, 28, 28), "claims 4,294,967,295"),
        ("mnist", LABELS, gzip.compress(struct.pack(">2I", 0x801, 40) + bytes([10] * 40)), "label 10"),
        ("mnist", LABELS, struct.pack(">2I", 0x801, 1) + b"\0", "1 labels for 40 images"),
        ("mnist", LABELS, None, "lacks"),
        ("cifar10", "data_batch_3", None, "lacks"),
        ("cifar10", "data_batch_3", cut, "Replace"),
        ("cifar10", "data_batch_3", pickle.dumps(Code()), "not allowed"),
        ("cifar10", "data_batch_3", b"\x80\x04\x8e" + struct.pack("<Q", 2**45), "Replace"),
        ("cifar10", "data_batch_3", b"\x80\x02Nr\xff\xff\xff\x7f.", "claims"),
        ("cifar10", "test_batch", pickle.dumps({"data": formats.noise(1, 3072), "labels": [10]}, 4), "label 10"),
        ("svhn", "test_32x32.mat", cut, "Replace"),
        ("svhn", "test_32x32.mat", HTML, "web page"),
        ("svhn", "test_32x32.mat", formats.mat(2, [1, 11]), "label 11"),
        (
            "svhn",
            "test_32x32.mat",
            lambda d: d.replace(struct.pack("<2i", 3, 40), struct.pack("<2i", 3, 2**30), 1),
            "claims",
        ),
        ("tiny", JPEG, cut, "truncated"),
        ("tiny", JPEG, b"", "no image"),
        ("tiny", JPEG, formats.encode(formats.noise(1, 8, 8, 3)[0]), "8 x 8 pixels"),
        ("tiny", "val/val_annotations.txt", None, "no label"),
        ("tiny", "val/val_annotations.txt", lambda data: data.replace(b"n01", b"n99"), "n99"),
        ("eth80", "cow3/cow3-010-000.png", png_claiming(9000), "over the limit"),
        ("eth80", "cow3/cow3-010-000.png", png_claiming(2**20), "limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_files(name, file, change, cause):
    with pytest.raises((ValueError, FileNotFoundError), match=cause) as caught:
        load(name, write("d", changed(name, file, change)))
    assert os.path.basename(file) in str(caught.value)
    assert not Path("ran").exists()
    assert not [path for path in user_cache().glob("*") if path.suffix != ".lock"]


@pytest.mark.parametrize("name", ["cifar-10-python.tar.gz", "cifar10.zip", "cifar10.tar"])
@pytest.mark.parametrize("change", [cut, lambda _: HTML, lambda _: b""])
def test_damaged_archives_are_named_and_never_replaced(name, change):
    data = change(archive(name, formats.cifar10())[name])
    with pytest.raises(ValueError, match=f"{name}.*(cut short|web page)"):
        load("cifar10", write("d", {name: data}), download=True)
    assert Path("d", name).read_bytes() == data


def test_a_flipped_bit_in_an_archive_is_noticed():
    data = bytearray(archive("cifar10.tgz", formats.cifar10("binary"))["cifar10.tgz"])
    data[len(data) // 2] ^= 1
    with pytest.raises(ValueError, match="cifar10.tgz.*damaged"):
        load("cifar10", write("d", {"cifar10.tgz": data}))


@pytest.mark.parametrize("name", ["cifar10.tar", "cifar10.zip"])
def test_an_archive_writes_nothing(name):
    root = write("a/b", archive(name, {**formats.cifar10(), "../escaped": b"x", os.path.abspath("absolute"): b"x"}))
    assert len(load("cifar10", root)[0][1]) == 200
    assert (os.listdir(), os.listdir("a")) == (["a"], ["b"])


def test_the_other_svhn_format():
    with pytest.raises(FileNotFoundError, match="full-number.*train_32x32.mat, test_32x32.mat"):
        load("svhn", write("d", {"train/digitStruct.mat": b"x", "train/1.png": b"x"}), download=True)


folder_module = partial(lu.ImageFolderDataModule, image_size=16, val_split=0, shuffle=False)


def test_own_folders_equal_image_folder():
    files = {**formats.class_folders(5), "ant/deep/a.PNG": formats.encode(formats.noise(1, 30, 17, 4)[0])}
    write("clean", {**under("train", files), **under("test", formats.class_folders(2))})
    data = folder_module(
        write("d", with_strays({**under("train", files), **under("test", formats.class_folders(2))})),
        background="ignore",
    )
    transform = transforms.Compose([transforms.Resize(16), transforms.CenterCrop(16), transforms.ToTensor()])
    for loader, split in ((data.test_dataloader(), "test"), (data.train_dataloader(), "train")):
        theirs = datasets.ImageFolder(f"clean/{split}", transform)
        assert_identical(images := everything(loader), everything(DataLoader(theirs)))
    assert data.class_names == theirs.classes
    assert data.mean == pytest.approx(images[0].mean((0, 2, 3)).tolist())
    assert data.std == pytest.approx(images[0].std((0, 2, 3), correction=0).tolist())
    write("d", {"test/cat/bad.png": b"x"})
    with pytest.raises(ValueError, match="bad.png"):
        folder_module("d").setup()


def test_sixteen_bit_images_are_scaled():
    data = folder_module(
        write("d", dict.fromkeys(["a/0.png", "b/0.png"], formats.encode(np.full((16, 16), 0x8000, np.uint16)))),
        test_split=0,
    )
    assert data.dataset_train[0][0].unique().item() == pytest.approx(128 / 255)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.png": b""}, "no class folders"),
        ({"a/0.png": b"", "b/notes.txt": b""}, "b holds no images"),
        ({"train/a/0.png": b"", "train/c/0.png": b"", "test/b/0.png": b""}, r"\['b'\]"),
        ({"train/a/0.png": b"", "test/a/0.png": b""}, "one class"),
        ({"train/a/0.png": b"", "train/b/0.png": b"", "train/0.png": b""}, "0.png is in no class folder"),
        ({"train/0.png": b"", "test/0.png": b""}, "no class folders in `train`"),
    ],
)
def test_own_folders_that_make_no_sense(files, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        folder_module(write("d", files)).setup()


@pytest.mark.filterwarnings("ignore:.*skipped")
@pytest.mark.parametrize(
    ("train", "test"), [("pets/train", "pets/test"), ("Training", "Test"), ("seg_train", "seg_val")]
)
def test_split_folders_never_become_classes(train, test):
    write("d", {**under(train, formats.class_folders(3)), **under(test, formats.class_folders(1))})
    Path("d", train, "cat", "dead").symlink_to("nowhere")
    if "val" in test:
        write("d", {"test/unlabelled.png": b""})
    assert repr(folder_module("d")) == "ImageFolderDataModule(train=12, val=0, test=4, num_classes=4)"


@pytest.mark.parametrize(
    "neighbour",
    [
        under("cifar10_poisoned", dict.fromkeys(formats.cifar10(), b"x")),
        {"CIFAR10_checkpoints.zip": b"x", "cifar-10-python (1).tar.gz": b"x", "CIFAR-10-C.tar": b"x"},
        {"train/cat/0.png": b"x", "test/cat/0.png": b"x"},
    ],
)
def test_a_neighbour_is_not_taken_for_the_dataset(neighbour):
    write("d", {**neighbour, **archive("cifar-10-python.tar.gz", formats.cifar10())})
    assert_identical(load("cifar10", "d"), load("cifar10", write("clean", formats.cifar10())))


@pytest.mark.parametrize(
    ("name", "ours", "other"), [("mnist", "MNIST/raw", "fashion-mnist"), ("eth80", "images", "masks")]
)
def test_files_of_the_same_names_in_one_archive(name, ours, other):
    files = STORED[name][1]()
    write("d", archive("data.zip", {**under(ours, files), **under(other, dict.fromkeys(files, b"x"))}))
    assert_identical(load(name, "d/data.zip"), load(name, write("clean", files)))


def test_folders_numbered_by_superclass():
    image = formats.encode(formats.noise(1, 32, 32, 3)[0])
    write("cifar100", {f"{split}/{label}/0.png": image for split in ("train", "test") for label in range(20)})
    assert load("cifar100", "cifar100", coarse=True)[1][1].tolist() == list(range(20))
    with pytest.raises(ValueError, match="coarse=True"):
        load("cifar100", "cifar100")
