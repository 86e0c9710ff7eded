"""A checkpoint that meets other data than it was trained on says so."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Subset

from lightning_utils import CheckpointPath, DigitsDataModule, ImageClassifier, TemplateCheckpoint, TensorDataModule
from tests.helpers import trainer

OPTIONS = {"classes": np.array([8, 3, 5]), "seed": np.int64(1), "train_size": 90}


def run(stage, data, epochs=1):
    model = ImageClassifier(nn.Sequential(nn.Flatten(), nn.Linear(64, 3)), 3)
    start = CheckpointPath("%.pt").latest()  # under "last", other data would be another experiment
    getattr(trainer(TemplateCheckpoint("%.pt"), max_epochs=epochs), stage)(model, data, ckpt_path=start)


def digits(**options):
    return DigitsDataModule(**{**OPTIONS, **options})


def pictures(dataset):
    return {image.numpy().tobytes() for image, _ in dataset}


@pytest.mark.parametrize(
    ("stage", "split"), [("fit", "val"), ("validate", "val"), ("test", "test"), ("predict", "test")]
)
def test_another_seed_counts_the_images_that_were_trained_on(stage, split):
    run("fit", digits())
    held_out = getattr(digits(seed=2), f"dataset_{split}")
    seen = len(pictures(digits().dataset_train) & pictures(held_out))
    with pytest.warns(UserWarning, match=f"trained on {seen} of the {len(held_out)} {split} images.* with seed=1"):
        run(stage, digits(seed=2), epochs=2)


def test_images_of_every_earlier_run_count():
    run("fit", digits())
    with pytest.warns(UserWarning, match="val images"):
        run("fit", digits(seed=2), epochs=2)
    with pytest.warns(UserWarning, match="test images"):
        run("test", digits(seed=2))


def test_other_labels_or_pixels():
    run("fit", digits())
    with pytest.warns(UserWarning, match=r"stand for \[3, 5, 8\].*learnt \[8, 3, 5\].*classes=\[8, 3, 5\]"):
        run("test", digits(classes=[3, 5, 8]))
    with pytest.raises(ValueError, match="are normalized.*normalize=False"):
        run("test", digits(normalize=True))


def test_harmless_changes_are_silent(recwarn):
    run("fit", digits())
    run("test", digits(test_size=9, train_size=None, batch_size=7, classes=["8", "3", "5"]))
    run("fit", digits(train_size=120), epochs=2)
    assert not [warning for warning in recwarn if "checkpoint was trained" in str(warning.message)]


def test_added_images_move_a_held_out_split_but_not_a_given_one():
    images, labels = torch.rand(60, 8, 8), torch.arange(60) % 3
    run("fit", TensorDataModule(images[:50], labels[:50]))
    run("test", TensorDataModule(images[:50], labels[:50], test_images=images[50:], test_labels=labels[50:]))
    with pytest.warns(UserWarning, match="dataset has changed"):
        run("test", TensorDataModule(images, labels))


def test_load_from_checkpoint_names_the_options_to_pass():
    run("fit", digits())
    with pytest.warns(UserWarning, match=r"classes=\[8, 3, 5\], seed=1, train_size=90"):
        DigitsDataModule.load_from_checkpoint("3.pt")
    assert DigitsDataModule.load_from_checkpoint("3.pt", **OPTIONS).num_samples == 90


def test_a_subclass_s_attributes_are_used_or_refused():
    class Halved(DigitsDataModule):
        mean = std = (0.5,)

        @property
        def dataset_train(self):
            return Subset(super().dataset_train, range(9))

    images, _ = next(iter(Halved(normalize=True).test_dataloader()))
    assert [bound.item() for bound in images.aminmax()] == [-1, 1]
    with pytest.raises(TypeError, match="its own `train_dataloader`"):
        Halved().train_dataloader()
