"""What every DataModule promises, on generated datasets and on real ones."""

import pickle
import random
from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch import seed_everything
from torch.utils.data import DataLoader

import lightning_utils as lu
from lightning_utils.models import ConvNet
from tests.data import formats
from tests.helpers import assert_identical, trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*not the official")
STORED = {
    "mnist": (lu.MNISTDataModule, formats.mnist),
    "cifar10": (lu.CIFAR10DataModule, formats.cifar10),
    "cifar100": (lu.CIFAR100DataModule, formats.cifar100),
    "svhn": (lu.SVHNDataModule, formats.svhn),
    "tiny": (lu.TinyImageNetDataModule, formats.tiny_imagenet),
    "eth80": (lu.ETH80DataModule, formats.eth80),
}


@pytest.fixture(
    scope="module", params=[*STORED, "digits", "folder", "tensors", "dataset", *(f"real-{name}" for name in STORED)]
)
def make(request, tmp_path_factory):
    name, root = request.param, tmp_path_factory.mktemp("data")
    if name.startswith("real-"):
        folders = {"data_dir": request.getfixturevalue("samples"), "cache_dir": request.getfixturevalue("cache")}
        return partial(STORED[name[5:]][0], **folders, download=False)
    if name in STORED:
        return partial(STORED[name][0], formats.write(root, STORED[name][1]()), download=False)
    return {
        "digits": lu.DigitsDataModule,
        "folder": partial(lu.ImageFolderDataModule, formats.write(root, formats.class_folders()), image_size=16),
        "dataset": partial(lu.DatasetDataModule, list(zip(formats.noise(100, 9, 9), np.arange(100) % 4, strict=True))),
        "tensors": partial(lu.TensorDataModule, formats.noise(100, 9, 9, 3), np.arange(100) % 4),
    }[name]


def everything(loader):
    return tuple(torch.cat(parts) for parts in zip(*loader, strict=True))


def test_batches_and_attributes(make):
    data = make(batch_size=7)
    assert len(data.mean) == len(data.std) == data.in_channels == data.dims[0]
    assert len(data.class_names) == data.num_classes == len(data.class_counts("test"))
    for loader in (data.train_dataloader(), data.val_dataloader(), data.test_dataloader(), data.predict_dataloader()):
        images, labels = next(iter(loader))
        assert isinstance(loader, DataLoader)
        assert (images.shape, images.dtype, labels.dtype) == ((7, *data.dims), torch.float32, torch.int64)
        assert images.is_contiguous()
        assert 0 <= images.min() < images.max() <= 1
    assert data.num_samples == len(data.dataset_train) == data.class_counts("train").sum()
    assert f"train={data.num_samples}, val={len(data.dataset_val)}, test={len(data.dataset_test)}" in repr(data)


def test_splits_are_disjoint_and_ignore_the_global_generators(make):
    def rows(global_seed, **options):
        seed_everything(global_seed, verbose=False)
        before = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        data = make(**options)
        found = [split.rows.tolist() for split in (data.dataset_train, data.dataset_val, data.dataset_test)]
        assert (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()) == before
        return found

    splits = rows(1)
    every = [row for split in splits for row in split]
    assert sorted(every) == list(range(len(every)))
    assert splits == rows(2) != rows(1, seed=7)
    assert rows(1, val_split=0) == [sorted(splits[0] + splits[1]), [], splits[2]]


def test_subsets(make):
    whole = make(val_split=0, augment=False)
    options = {"classes": [3, whole.class_names[0], 2], "train_size": 14, "val_size": 5, "test_size": 7}
    data = make(**options, augment=False)
    assert data.class_names == [whole.class_names[label] for label in (3, 0, 2)]
    for split, counts in {"train": [4, 5, 5], "val": [1, 2, 2], "test": [2, 2, 3]}.items():
        assert sorted(data.class_counts(split).tolist()) == counts
    image, label = data.dataset_test[0]
    twin = whole.dataset_test[whole.dataset_test.rows.tolist().index(data.dataset_test.rows[0])]
    assert_identical(image, twin[0])
    assert twin[1] == (3, 0, 2)[label]
    with pytest.raises(ValueError, match="train_size=1000000"):
        make(train_size=10**6).setup()


def test_evaluation_is_never_augmented_or_dropped(make):
    data = make(classes=[0, 1], batch_size=7, drop_last=True, train_size=15, test_size=8)
    assert [len(labels) for _, labels in data.train_dataloader()] == [7, 7]
    for loader, dataset in ((data.val_dataloader(), data.dataset_val), (data.test_dataloader(), data.dataset_test)):
        assert_identical(everything(loader), everything(DataLoader(dataset, batch_size=50)))
        pixels = dataset.store.images[dataset.rows]
        assert_identical(everything(loader)[0], pixels / 255 if pixels.dtype == torch.uint8 else pixels)


def test_epochs_differ_and_follow_the_seed(make):
    def two_epochs(seed):
        seed_everything(seed, verbose=False)
        loader = make(classes=[0, 1], train_size=16).train_dataloader()
        return everything(loader)[0], everything(loader)[0]

    first, second = two_epochs(1)
    assert_identical(two_epochs(1), (first, second))
    assert not torch.equal(first, second)
    assert not torch.equal(first, two_epochs(2)[0])


def test_normalization_and_true_colours(make):
    plain, normalized = make(), make(normalize=True)
    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (plain.mean, plain.std))
    torch.testing.assert_close(
        next(iter(normalized.test_dataloader()))[0], (next(iter(plain.test_dataloader()))[0] - mean) / std
    )
    drawn = [data.show_batch("test", max_images=2).axes[0] for data in (plain, normalized)]
    np.testing.assert_allclose(drawn[0].images[0].get_array(), drawn[1].images[0].get_array(), atol=1e-6)
    assert drawn[0].get_title().split()[0] in " ".join(plain.class_names).replace("_", " ")


def test_it_trains_and_pickles(make):
    data = make(batch_size=4)
    data.setup()
    copy = pickle.loads(pickle.dumps(data))
    assert_identical(copy.dataset_test[0][0], data.dataset_test[0][0])
    model = lu.ImageClassifier(
        ConvNet(num_classes=data.num_classes, in_channels=data.in_channels, width=2),
        data.num_classes,
        mean=data.mean,
        std=data.std,
    )
    run = trainer(limit_train_batches=2, limit_val_batches=1, limit_test_batches=1)
    assert "val_top1" in run.validate(model, copy, verbose=False)[0]
    run.fit(model, copy)
    assert run.global_step == 2
