"""An image that the user's data has twice lies in one split."""

import itertools
import warnings

import numpy as np
import pandas as pd
import pytest
import torch

import lightning_utils as lu
from lightning_utils.data import Contents, ImageDataModule, Samples
from tests.data import formats
from tests.helpers import small_net, trainer

IMAGES = formats.noise(200, 6, 6, 3)


def splits(data):
    return data.dataset_train, data.dataset_val, data.dataset_test


def pictures(data):
    return [{image.numpy().tobytes() for image, _ in split} for split in splits(data)]


def are_apart(sets):
    return all(one.isdisjoint(other) for one, other in itertools.combinations(sets, 2))


@pytest.mark.parametrize("seed", range(20))
def test_copies_stay_together_and_the_sizes_hold(seed):
    generator = np.random.default_rng(seed)
    which = generator.integers(generator.choice([40, 90, 200]), size=200)
    labels = np.where(generator.random(200) < 0.03, 0, which % 3)  # a few copies have another label

    def make(**options):
        return lu.TensorDataModule(IMAGES[which], labels, seed=seed, **options)

    assert are_apart(pictures(data := make()))
    assert [len(split) for split in splits(data)] == pytest.approx([144, 16, 40], abs=9)
    assert sum(map(len, splits(data))) == 200
    assert all(data.class_counts(split).all() for split in ("train", "val", "test"))
    assert are_apart(pictures(data := make(test_split=31, val_size=9)))
    assert [len(split) for split in splits(data)[1:]] == [9, 31]
    assert are_apart(pictures(make(test_indices=range(10))))
    folds = [make(fold=(k, 3)) for k in range(3)]
    assert all(are_apart(pictures(fold)) for fold in folds)
    assert sorted(row for fold in folds for row in fold.dataset_val.rows) == sorted(
        {*range(200)} - {*folds[0].dataset_test.rows}
    )


def test_a_file_that_is_named_twice_or_stored_twice():
    files = {f"{i}.{kind}": formats.encode(IMAGES[i], kind) for i in range(30) for kind in ("png", "bmp")}
    formats.write(".", files)
    table = pd.DataFrame({"path": [*files] * 2, "label": [int(name.split(".")[0]) % 2 for name in files] * 2})
    data = lu.DatasetDataModule(table)
    assert are_apart([{path.split(".")[-2] for path in split.paths} for split in splits(data)])
    assert sum(map(len, splits(data))) == 120


def test_objects_that_share_an_image_stay_together():
    class Patients(ImageDataModule):
        def read(self):
            return Contents(train=Samples(IMAGES[which], objects % 2, objects))

    objects, which = np.arange(120) // 3, np.arange(120)
    which[6::12] = which[0::12]
    for seed in range(5):
        data = Patients(test_split=0.3, seed=seed)
        assert are_apart(pictures(data))
        assert are_apart([set(objects[split.rows]) for split in splits(data)])


@pytest.mark.parametrize("options", [{}, {"fold": (1, 3)}])
def test_swatches_are_cut_as_different_images_are_and_counted(options):
    labels = np.arange(40) % 2
    with pytest.warns(lu.UsageWarning, match="8 of the 8 test images are copies of train images.*too few"):
        cut = splits(data := lu.TensorDataModule(IMAGES[labels], labels, **options))
    expected = splits(lu.TensorDataModule(IMAGES[:40], labels, **options))
    assert [split.rows.tolist() for split in cut] == [split.rows.tolist() for split in expected]
    (run := trainer()).fit(model := lu.ImageClassifier(small_net(), 4), data)
    assert "test_top1" in run.test(model, data, verbose=False)[0]


def test_one_class_of_swatches_leaves_the_others_protected():
    which = np.concatenate([np.zeros(20, int), 1 + np.arange(60) // 2])
    with warnings.catch_warnings(action="ignore"):
        data = lu.TensorDataModule(IMAGES[which], np.minimum(which, 1))
        assert are_apart([set(which[split.rows]) - {0} for split in splits(data)])


def test_copies_across_given_splits_are_counted_and_stay():
    floats = torch.tensor(IMAGES[37:50]) / 255
    data = lu.TensorDataModule(IMAGES[:40], np.arange(40) % 2, test_images=floats, test_labels=[0] * 13, val_split=0)
    with pytest.warns(lu.UsageWarning, match="3 of the 13 test images are copies of train images.*as given"):
        assert [len(split) for split in splits(data)] == [40, 0, 13]
    data.test_split = 0.5
    with pytest.raises(lu.UsageError, match="`test_split=0.5` cannot apply"):
        data.setup()
