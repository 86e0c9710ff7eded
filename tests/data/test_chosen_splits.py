"""Folds, indices, validation images that come with the data, edited labels, and what else a batch may hold."""

import os
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.model_selection import StratifiedKFold
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import lightning_utils as lu
from tests.data import formats
from tests.data.test_contract import everything
from tests.helpers import TWO_RANKS, assert_identical, small_net, trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*not the official")
IMAGES, LABELS = formats.noise(61, 8, 8, 3), np.repeat([0, 1, 2, 3], [30, 17, 9, 5])
tensors = partial(lu.TensorDataModule, IMAGES, LABELS, batch_size=7)


def rows(data):
    return [split.rows.tolist() for split in (data.dataset_train, data.dataset_val, data.dataset_test)]


@pytest.mark.parametrize("count", [2, 3, 5])
def test_folds_cover_each_image_once_and_are_as_even_as_scikit_learns(count):
    folds = [rows(tensors(fold=(k, count), test_split=0)) for k in range(count)]
    assert sorted(row for _, val, _ in folds for row in val) == list(range(61))
    assert all(sorted(train + val) == list(range(61)) for train, val, _ in folds)
    ours = np.array([np.bincount(LABELS[val]) for _, val, _ in folds])
    theirs = np.array([np.bincount(LABELS[val]) for _, val in StratifiedKFold(count).split(IMAGES, LABELS)])
    np.testing.assert_array_equal(np.sort(ours, 0), np.sort(theirs, 0))
    np.testing.assert_array_equal(np.sort(ours.sum(1)), np.sort(theirs.sum(1)))
    assert folds[0] != rows(tensors(fold=(0, count), test_split=0, seed=1))


def test_folds_keep_objects_whole_and_share_one_test_split():
    root = formats.write("data", formats.eth80())
    modules = [lu.ETH80DataModule(root, fold=(k, 4), download=False) for k in range(4)]
    objects = [
        [{os.path.basename(path).split("-")[0] for path in split.paths} for split in splits]
        for splits in ((data.dataset_train, data.dataset_val, data.dataset_test) for data in modules)
    ]
    assert all((len(train), len(val), len(train | val | test)) == (24, 8, 40) for train, val, test in objects)
    assert len(set.union(*(val for _, val, _ in objects))) == 32
    assert all(test == objects[0][2] for _, _, test in objects)


@pytest.mark.filterwarnings("ignore:.*are copies of")
def test_indices_are_served_exactly_and_the_rest_is_cut_around_them():
    assert rows(tensors(train_indices=[50, 3, 35], val_indices=range(4, 7), test_indices=torch.tensor([60]))) == [
        [50, 3, 35],
        [4, 5, 6],
        [60],
    ]
    train, val, test = rows(tensors(val_indices=np.arange(0, 61, 5)))
    assert (val, sorted(train + val + test)) == (list(range(0, 61, 5)), list(range(61)))
    train, val, test = rows(tensors(train_indices=range(0, 61, 2)))
    assert len(train) == 31
    assert (len(val), len(test), {row % 2 for row in val + test}) == (6, 12, {1})
    own = tensors(test_images=IMAGES[::-1].copy(), test_labels=LABELS[::-1], test_indices=[1, 0])
    assert_identical(everything(own.test_dataloader())[0], torch.tensor(IMAGES[[59, 60]]).movedim(3, 1) / 255)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_indices": [1, 2, 40], "val_indices": [2, 3]}, "train and val splits overlap: 1 images"),
        ({"val_indices": [5], "test_indices": [5]}, "val and test splits overlap"),
        ({"val_images": IMAGES[:9], "val_labels": LABELS[:9]}, "overlap in memory"),
        ({"train_indices": [0, 61]}, "has 61"),
        ({"train_indices": [-1]}, "has -1"),
        ({"val_indices": [4, 4]}, "4 more than once"),
        ({"val_indices": LABELS == 1}, "flatnonzero"),
        ({"fold": (5, 5)}, "from 0 to n - 1"),
        ({"fold": 3}, r"`\(k, n\)`"),
        ({"fold": (0, 100)}, r"`fold=\(0, 100\)` cannot be met"),
        ({"fold": (0, 2), "val_split": 0.2}, "Pass one of them"),
        ({"val_split": "folder"}, "has none"),
        ({"val_images": IMAGES.copy()}, "both `val_images` and `val_labels`"),
        ({"val_images": IMAGES.copy(), "val_labels": LABELS, "val_split": 5}, "cannot apply"),
        ({"eval_crops": 3}, "must be one of"),
    ],
)
def test_splits_that_overlap_or_contradict_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tensors(**options).setup()


def test_indices_that_part_an_object_overlap():
    root = formats.write("data", formats.eth80())
    with pytest.raises(ValueError, match="show an object that is in both"):
        lu.ETH80DataModule(root, train_indices=[0, 1], val_indices=[2], download=False).setup()


@pytest.mark.parametrize("option", ["val_indices", "test_indices"])
def test_one_named_view_keeps_its_whole_object_out_of_training(option):
    data = lu.ETH80DataModule(formats.write("data", formats.eth80()), download=False, **{option: [0]})
    (path,) = getattr(data, f"dataset_{option.partition('_')[0]}").paths
    assert os.path.dirname(path) not in map(os.path.dirname, data.dataset_train.paths)


def test_mean_and_std_follow_an_option_that_is_assigned_later():
    data, expected = tensors(), tensors(train_indices=[50, 3, 35])
    assert data.mean != expected.mean
    data.train_indices = [50, 3, 35]
    assert (data.mean, data.std) == (expected.mean, expected.std)


def test_validation_arrays():
    data = tensors(val_images=255 - IMAGES[:9], val_labels=LABELS[-9:], test_split=0)
    expected = torch.tensor(255 - IMAGES[:9]).movedim(3, 1) / 255, torch.tensor(LABELS[-9:])
    assert_identical(everything(data.val_dataloader()), expected)
    assert data.num_samples == 61


def test_a_validation_folder_and_the_paths_of_its_images():
    for split, count in (("train", 6), ("valid", 2), ("test", 1)):
        formats.write(f"data/{split}", formats.class_folders(count))
    data = lu.ImageFolderDataModule("data", image_size=8, val_split="folder", return_index=True, batch_size=5)
    assert [len(each) for each in rows(data)] == [24, 8, 4]
    prepare = v2.Compose([v2.Resize(8), v2.CenterCrop(8), v2.PILToTensor()])
    for split, loader in (("train", data.train_dataloader()), ("valid", data.val_dataloader())):
        for image, label, index in zip(*everything(loader), strict=True):
            path = loader.dataset.paths[index]
            assert path.split(os.sep)[-3:-1] == [split, data.class_names[label]]
            assert_identical(image, prepare(Image.open(path)) / 255)
    assert tensors().dataset_train.paths is None
    assert lu.ImageFolderDataModule("data", image_size=8).dataset_val.paths == data.dataset_val.paths
    with pytest.warns(UserWarning, match="8 of the files .* taken from the training set"):
        assert len(lu.ImageFolderDataModule("data", image_size=8, val_split=0.5).dataset_val) == 12


@pytest.mark.parametrize("workers", [0, 1])
def test_an_edit_of_the_labels_takes_effect(workers):
    data, before = tensors(shuffle=False, num_workers=workers), LABELS.copy()
    loader = data.train_dataloader()
    assert everything(loader)[1].any()
    data.dataset_train.targets[:] = 0
    assert not everything(loader)[1].any()
    data.dataset_train.targets = noisy = [i % 3 for i in range(data.num_samples)]
    data.augment = [v2.RandomHorizontalFlip()]
    assert everything(data.train_dataloader())[1].tolist() == [label for _, label in data.dataset_train] == noisy
    assert data.class_counts("train")[3] == 0
    np.testing.assert_array_equal(LABELS, before)
    data.dataset_train.targets[0] = 4
    with pytest.raises(ValueError, match="has 4, but the labels are 0 to 3"):
        data.train_dataloader()
    data.seed = 1
    with pytest.raises(ValueError, match="your edit of its `targets` is gone"):
        data.train_dataloader()
    data.dataset_train.targets[:] = 1
    assert everything(data.train_dataloader())[1].eq(1).all()


@pytest.mark.parametrize(
    ("count", "crops"),
    [
        (2, lambda image: [image, image.flip(2)]),
        (5, v2.Compose([v2.Pad(1), v2.FiveCrop(8)])),
        (10, v2.Compose([v2.Pad(1), v2.TenCrop(8)])),
    ],
)
@pytest.mark.parametrize("ranks", [{}, TWO_RANKS], ids=["one", "two"])
def test_the_scores_of_crops_are_summed(count, crops, ranks):
    data, model = tensors(eval_crops=count, test_split=31), lu.ImageClassifier(small_net(), 4).eval()
    plain, labels = everything(tensors(test_split=31).test_dataloader())
    expected = torch.stack([torch.stack(crops(image)) for image in plain])
    for loader in (data.test_dataloader(), DataLoader(data.dataset_test)):
        assert_identical(everything(loader)[0], expected)
    assert next(iter(data.train_dataloader()))[0].ndim == 4
    scores = torch.stack([model(each).sum(0) for each in expected]).detach()
    robust = lu.AdversarialEvaluation(lu.attacks.FGSM(0))
    (run := trainer(robust, **ranks)).test(model, data, verbose=False)
    assert {name: float(run.callback_metrics[f"test_{name}"]) for name in ("top1", "loss", "robust_top1")} == {
        "top1": pytest.approx((scores.argmax(1) == labels).float().mean().item()),
        "loss": pytest.approx(torch.nn.functional.cross_entropy(scores / count, labels).item()),
        "robust_top1": pytest.approx((model(plain).argmax(1) == labels).float().mean().item()),
    }
    torch.testing.assert_close(torch.cat(trainer().predict(model, data)), scores)


@pytest.mark.parametrize("labels", [torch.arange(400) // 100, torch.arange(400) % 4], ids=["sorted", "in turn"])
@pytest.mark.filterwarnings("ignore:.*harms no image")
def test_a_limited_robust_evaluation_samples_all_classes(labels):
    attacked = []
    data = lu.TensorDataModule(torch.rand(400, 3, 6, 6), labels, val_split=0.5, test_split=0, batch_size=25)
    callback = lu.AdversarialEvaluation(lambda _, images, labels: attacked.append(labels) or images, max_val_batches=2)
    trainer(callback, limit_train_batches=1).fit(lu.ImageClassifier(small_net(), 4), data)
    assert len(torch.cat(attacked)) == 50
    assert torch.cat(attacked).bincount(minlength=4).min() >= 7
