import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset

from lightning_utils import DigitsDataModule, ETH80DataModule, TensorDataModule
from lightning_utils.data import TransformedTensorDataset, select_indices, show_batch, split_indices
from tests.data import formats
from tests.helpers import assert_identical


@pytest.mark.parametrize("seed", range(20))
def test_properties(seed):
    generator = np.random.RandomState(seed)
    labels = generator.permutation(np.repeat([2, 5, 7, 9], generator.randint(10, 60, 4)))
    size = generator.randint(1, 30)
    chosen = select_indices(torch.tensor(labels), size, classes=[9, 2, 5], seed=seed)
    counts = [(labels[chosen] == label).sum() for label in (2, 5, 9)]
    assert len(set(chosen)) == sum(counts) == size
    assert max(counts) - min(counts) <= 1
    assert set(chosen) < set(select_indices(labels, size + 1, classes=[9, 2, 5], seed=seed))
    assert len(set(select_indices(labels, len(labels) - 1, stratified=False, seed=seed))) == len(labels) - 1
    parts = split_indices(labels, [0.7, 0.2, 0.1], seed=seed)
    assert sorted(np.concatenate(parts)) == list(range(len(labels)))
    for part, fraction in zip(parts, [0.7, 0.2, 0.1], strict=True):
        assert abs(len(part) - fraction * len(labels)) < 1
        assert np.abs(np.bincount(labels[part], minlength=10) - fraction * np.bincount(labels)).max() < 1.5
    assert [len(part) for part in split_indices(labels, [7, 0, 11])] == [7, 0, 11]


def test_splits_never_move_between_releases():
    data = DigitsDataModule()
    assert [int(split.rows.sum()) for split in (data.dataset_val, data.dataset_test)] == [124935, 325643]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: select_indices([0, 0, 0, 1], 4), "class 1 has only 1.*at most 3"),
        (lambda: select_indices([0, 1], 3, stratified=False), "3 samples from 2"),
        (lambda: select_indices([0, 1], 1, classes=[4]), "No sample"),
        (lambda: split_indices([0, 1], [2, 1]), "asks for 3"),
        (lambda: split_indices([0, 1], [0.99, 0.01]), "empty"),
        (lambda: DigitsDataModule(val_split=1.5), "val_split"),
        (lambda: DigitsDataModule(val_split=1.0).setup(), "none to train on"),
        (lambda: DigitsDataModule(val_split=20, val_size=30).setup(), "val_size=30"),
        (lambda: DigitsDataModule(val_split=0, val_size=30).setup(), "val_size=30"),
        (lambda: DigitsDataModule(classes=[1, 1]), "only once"),
        (lambda: DigitsDataModule(classes=[10]), "0 to 9"),
        (lambda: DigitsDataModule(classes=["one"]), "no class name"),
        (lambda: DigitsDataModule(batch_size=0), "batch_size"),
        (lambda: DigitsDataModule(test_split=0).test_dataloader(), "test_split"),
        (lambda: DigitsDataModule(batch_size=5000, drop_last=True).train_dataloader(), "no batch"),
    ],
)
def test_a_request_that_cannot_be_met(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.filterwarnings("ignore:.*are copies of")
def test_validation_keeps_the_proportions_or_grows_to_its_size():
    labels = np.repeat([0, 1], [900, 100])

    def counts(**options):
        return TensorDataModule(np.zeros((1000, 2, 2)), labels, test_split=0, **options).class_counts("val").tolist()

    assert [counts(), counts(val_split=50), counts(val_split=0.3), counts(val_size=120)] == [
        [90, 10],
        [45, 5],
        [270, 30],
        [60, 60],
    ]


@pytest.mark.filterwarnings("ignore:.*not the official")
@pytest.mark.parametrize("options", [{}, {"val_split": 13, "test_split": 40}, {"val_size": 50}, {"split_by": "image"}])
def test_eth80_shares_no_object_unless_asked(options):
    data = ETH80DataModule(formats.write("d", formats.eth80()), **options)
    objects = [set(split.rows // 4) for split in (data.dataset_train, data.dataset_val, data.dataset_test)]
    assert (len(set.union(*objects)) == sum(map(len, objects))) == ("split_by" not in options)
    assert len(data.dataset_val) == options.get("val_split", options.get("val_size", len(data.dataset_val)))


def test_a_changed_option_takes_effect():
    data = DigitsDataModule()
    assert data.num_samples == 1294
    data.classes = [0, 1]
    assert data.class_counts().tolist() == DigitsDataModule(classes=[0, 1]).class_counts().tolist()


@pytest.mark.filterwarnings("ignore:.*are copies of")
def test_arrays_in_every_usual_form():
    pixels, labels = formats.noise(20, 3, 6, 7), np.arange(20) % 2

    def load(images, labels, **options):
        data = TensorDataModule(images, labels, **options)
        return next(iter(data.test_dataloader())), data.class_names

    expected, _ = load(pixels, labels)
    for images in (pixels.transpose(0, 2, 3, 1), torch.tensor(pixels) / 255, pixels.astype(int), list(pixels)):
        assert_identical(load(images, labels[:, None].astype(float))[0], expected)
    batch, names = load(pixels, np.array(["ant", "bee"], object)[labels])
    assert_identical(batch, expected)
    assert names == ["ant", "bee"]
    batch, names = load(
        pixels, labels, test_images=pixels[:2] / 255, test_labels=[1, 0], class_names="ab", classes=["b", "a"]
    )
    assert (batch[1].tolist(), names) == ([0, 1], ["b", "a"])
    for images, bad_labels, message in [
        (pixels.astype(float), labels, r"\[0, 1\]"),
        (pixels, labels[1:], "19 `labels`"),
        (pixels, labels - 1, "got -1"),
        (pixels, labels / 2, "got 0.5"),
        (pixels[:, 0, 0], labels, "NCHW"),
    ]:
        with pytest.raises(ValueError, match=message):
            TensorDataModule(images, bad_labels)


def test_transformed_tensors_pickle_and_are_not_changed():

    dataset = pickle.loads(
        pickle.dumps(TransformedTensorDataset(torch.ones(3, 1, 2, 2), torch.arange(3), transforms=[torch.neg_, None]))
    )
    assert [dataset[1][0].sum(), dataset[1][0].sum(), dataset[1][1], len(dataset)] == [-4, -4, 1, 3]
    figure = show_batch(torch.utils.data.DataLoader(dataset, 3), class_names=["a", "b", "c"])
    assert [ax.get_title() for ax in figure.axes] == ["a", "b", "c"]
    with pytest.raises(ValueError, match="equal length"):
        TransformedTensorDataset(torch.ones(3), torch.ones(2))


def test_a_class_subset_holds_out_what_the_whole_dataset_does():
    whole, subset = DigitsDataModule(), DigitsDataModule(classes=[3, 5, 8])
    for split in ("dataset_train", "dataset_val", "dataset_test"):
        assert set(getattr(subset, split).rows) < set(getattr(whole, split).rows)


def test_show_batch_undoes_the_normalization_behind_a_subset():
    def drawn(**options):
        dataset = Subset(Subset(DigitsDataModule(**options).dataset_test, [4, 7]), [1])
        return show_batch(DataLoader(dataset)).axes[0].images[0].get_array()

    np.testing.assert_allclose(drawn(normalize=True), drawn(), atol=1e-6)
