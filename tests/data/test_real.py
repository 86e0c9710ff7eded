"""Pixels and labels equal torchvision's for the same real files."""

import gzip
import shutil
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import lightning_utils as lu
from tests.data.test_contract import everything
from tests.helpers import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore:.*not the official", "ignore:.*extract tar", "ignore:.*align should be")
TO_TENSOR = transforms.ToTensor()


@pytest.fixture
def ours(samples, cache):
    return lambda kind, **options: kind(
        samples, cache_dir=cache, download=False, **{"val_split": 0, "augment": False, "shuffle": False, **options}
    )


def same(data, train, test):
    assert_identical(everything(data.train_dataloader()), everything(DataLoader(train, 500)))
    assert_identical(everything(data.test_dataloader()), everything(DataLoader(test, 500)))


def test_mnist(ours, samples, recwarn):
    Path("MNIST/raw").mkdir(parents=True)
    for path in samples.glob("*-ubyte.gz"):
        Path("MNIST/raw", path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    data = ours(lu.MNISTDataModule)
    for loader, theirs in (
        (data.train_dataloader(), datasets.MNIST(".")),
        (data.test_dataloader(), datasets.MNIST(".", False)),
    ):
        assert_identical(everything(loader), (theirs.data[:, None] / 255, theirs.targets))
    assert not [warning for warning in recwarn if "official" in str(warning.message)]
    subset = ours(lu.MNISTDataModule, classes=[3, 5, 8], train_size=500, val_size=100, test_size=100, val_split=None)
    counts = [sorted(subset.class_counts(split).tolist()) for split in ("train", "val", "test")]
    assert counts == [[166, 167, 167], [33, 33, 34], [33, 33, 34]]


@pytest.mark.parametrize("number", [10, 100])
def test_cifar(ours, samples, number, monkeypatch):
    shutil.unpack_archive(samples / f"cifar-{number}-python.tar.gz", filter="data")
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)
    theirs = [getattr(datasets, f"CIFAR{number}")(".", train, TO_TENSOR) for train in (True, False)]
    data = ours(getattr(lu, f"CIFAR{number}DataModule"))
    same(data, *theirs)
    assert data.class_names == theirs[0].classes


def test_the_table_of_superclasses(ours):
    from lightning_utils.data.sets.cifar import COARSE_LABEL

    fine, coarse = ours(lu.CIFAR100DataModule), ours(lu.CIFAR100DataModule, coarse=True)
    assert [
        COARSE_LABEL[fine.class_names[label]] for label in fine.dataset_test.targets
    ] == coarse.dataset_test.targets.tolist()
    assert coarse.num_classes == 20


def test_svhn(ours, samples, monkeypatch):
    monkeypatch.setattr(datasets.svhn, "check_integrity", lambda *_: True)
    same(ours(lu.SVHNDataModule), *(datasets.SVHN(samples, split, TO_TENSOR) for split in ("train", "test")))


def test_tiny_imagenet(ours, samples):
    shutil.unpack_archive(samples / "tiny-imagenet-200.zip")
    root = Path("tiny-imagenet-200")
    for name, wnid, *_ in map(str.split, (root / "val/val_annotations.txt").read_text().splitlines()):
        Path("val", wnid).mkdir(parents=True, exist_ok=True)
        shutil.copy(root / "val/images" / name, Path("val", wnid))
    data = ours(lu.TinyImageNetDataModule)
    same(data, datasets.ImageFolder(root / "train", TO_TENSOR), datasets.ImageFolder("val", TO_TENSOR))
    assert data.class_names[0] == "goldfish"
    assert ours(lu.TinyImageNetDataModule, classes=["n01443537"]).class_names == ["goldfish"]


@pytest.mark.parametrize("grayscale", [False, True])
def test_eth80(ours, samples, grayscale):
    shutil.unpack_archive(samples / "eth80-cropped256.tgz", filter="data")
    transform = transforms.Compose([transforms.Resize(64), *[transforms.Grayscale()] * grayscale, TO_TENSOR])
    theirs = datasets.ImageFolder(
        "eth80-cropped256", transform, is_valid_file=lambda path: path.endswith(".png") and "maps" not in path
    )
    origin = {image.numpy().tobytes(): theirs.classes[folder] for image, folder in theirs}
    data, objects = ours(lu.ETH80DataModule, grayscale=grayscale, val_split=None), []
    for split in (data.dataset_train, data.dataset_val, data.dataset_test):
        shown = [origin[image.numpy().tobytes()] for image, _ in split]
        assert [name.rstrip("0123456789") for name in shown] == [data.class_names[label] for label in split.targets]
        objects.append(set(shown))
    assert [len(names) for names in objects] == [56, 8, 16]
    assert len(set.union(*objects)) == 80
    torch.testing.assert_close(
        everything(data.train_dataloader())[0].mean((0, 2, 3)), torch.tensor(data.mean), atol=0.02, rtol=0
    )
