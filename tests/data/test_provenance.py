"""A network is scored only on images that it has not seen, with the labels and the pixels that it knows."""

import copy
import io
import json
import shutil
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from PIL import ExifTags, Image
from torch import nn
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import lightning_utils as lu
from lightning_utils import CheckpointPath, DigitsDataModule, ImageClassifier, TemplateCheckpoint, TensorDataModule
from lightning_utils.binary import load_packed, save_packed
from lightning_utils.checkpoints import load_weights
from tests.data import formats
from tests.helpers import STORED, Stranger, small_net, trainer

OPTIONS = {"classes": np.array([8, 3, 5]), "seed": np.int64(1), "train_size": 90}
folder = partial(lu.ImageFolderDataModule, "pets", image_size=8)


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.Linear(8, 8), nn.Linear(8, 3))


def run(stage, data, epochs=1):
    start = CheckpointPath("%.pt").latest()  # under "last", other data would be another experiment
    saver, model = TemplateCheckpoint("%.pt"), ImageClassifier(mlp(), 3)
    return getattr(trainer(saver, max_epochs=epochs), stage)(model, data, ckpt_path=start)


def score(model, data, **options):
    return next(iter(trainer().test(model, data, verbose=False, **options)[0].values()))


def digits(**options):
    return DigitsDataModule(**{**OPTIONS, **options})


def pictures(dataset):
    return {image.numpy().tobytes() for image, _ in dataset}


@pytest.mark.parametrize(
    ("stage", "split"), [("fit", "val"), ("validate", "val"), ("test", "test"), ("predict", "test")]
)
def test_another_seed_is_refused_with_the_count(stage, split):
    run("fit", digits())
    held_out = getattr(digits(seed=2), f"dataset_{split}")
    seen = len(pictures(digits().dataset_train) & pictures(held_out))
    with pytest.raises(lu.UsageError, match=f"trained on {seen} of the {len(held_out)} {split} images.* had seed=1"):
        run(stage, digits(seed=2), epochs=2)


def test_images_of_every_earlier_run_count():
    run("fit", digits())
    run("fit", digits(seed=2, val_split=0), epochs=2)
    for seed in (1, 2):
        with pytest.raises(lu.UsageError, match="test images"):
            run("test", digits(seed=seed))


def grow():
    formats.write("pets", {"Dog/00.png": formats.encode(formats.noise(1, 9, 9, 3)[0])})
    return folder()


class Renamed(lu.ImageFolderDataModule):
    pass


OTHER_CUTS = {
    "one more photograph": grow,
    "another size": lambda: folder(image_size=9, seed=1),
    "another class": lambda: Renamed("pets", image_size=8, seed=1),
    "another reader": lambda: lu.DatasetDataModule(ImageFolder("pets"), image_size=9, seed=1),
    "another place": lambda: lu.ImageFolderDataModule(shutil.make_archive("p", "zip", "pets"), image_size=8, seed=1),
}


@pytest.mark.parametrize("change", OTHER_CUTS)
def test_a_leak_is_refused_after_any_change_and_for_any_module(change):
    formats.write("pets", formats.class_folders())
    trainer(ModelCheckpoint(".", "m")).fit(model := Stranger(), folder())
    assert score(model, folder()) == score(Stranger(), folder(), ckpt_path="m.ckpt")
    other = OTHER_CUTS[change]()
    for options in ({"model": model}, {"model": Stranger(), "ckpt_path": "m.ckpt"}):
        with pytest.raises(lu.UsageError, match="was trained on.*while a folder grows.*pass the Trainer the loader"):
            score(data=other, **options)
    assert score(model, other.test_dataloader()) > 0


def test_every_file_tells():
    savers = TemplateCheckpoint("%.pt"), TemplateCheckpoint("weights.%.pt", save_weights_only=True)
    trainer(lu.BinarizeWeights(), *savers).fit(model := ImageClassifier(mlp(), 3), digits())
    save_packed(model, "m.safetensors")
    models = [ImageClassifier(mlp(), 3) for _ in range(3)]
    load_weights(models[0], "weights.3.pt")
    load_weights(models[1].net, "3.pt")
    load_packed(models[2], "m.safetensors")
    models += [lu.load_model("3.pt", net=mlp()), ImageClassifier.load_from_checkpoint("3.pt", net=mlp())]
    for each in (model, *models):
        assert score(each, digits(classes=[3, 5, 8])) == pytest.approx(score(model, digits()))
        with pytest.raises(lu.UsageError, match="was trained on"):
            score(each, digits(seed=2))
    with pytest.raises(lu.UsageError, match="val images"):
        trainer().fit(models[0], digits(seed=2))


def test_folds_may_use_one_model_if_its_weights_are_reset():
    start = copy.deepcopy((model := ImageClassifier(mlp(), 3)).state_dict())
    for k in range(2):
        model.load_state_dict(start)
        trainer().fit(model, digits(fold=(k, 3)))
    with pytest.raises(lu.UsageError, match="val images"):
        trainer().fit(model, digits(fold=(2, 3)))


@pytest.mark.parametrize("kind", [Stranger, partial(ImageClassifier, num_classes=3)])
@pytest.mark.parametrize("classes", [[3, 5, 8], [5, 8], [3]])
def test_labels_keep_their_meaning(kind, classes):
    trainer().fit(model := kind(mlp()), digits())
    images, labels = map(torch.cat, zip(*digits(classes=classes).test_dataloader(), strict=True))
    labels = torch.tensor([[8, 3, 5].index(classes[label]) for label in labels])
    data = digits(classes=classes)
    loss = trainer().test(model, data, verbose=False)[0]
    assert loss.get("test_loss", loss.get("val_loss")) == pytest.approx(
        nn.functional.cross_entropy(model(images), labels).item()
    )
    assert (data.class_names, data.dataset_test.targets.tolist()) == (["8", "3", "5"], labels.tolist())
    trainer(max_steps=1).fit(kind(mlp()), data)
    assert data.class_names == list(map(str, classes))


def test_other_labels_or_pixels_are_refused():
    run("fit", digits())
    with pytest.raises(lu.UsageError, match=r"stand for \[0, 1, 2\].*learnt \[8, 3, 5\].*classes=\[8, 3, 5\]"):
        run("test", digits(classes=[0, 1, 2]))
    with pytest.raises(lu.UsageError, match="come normalized"):
        run("test", digits(normalize=True))


@pytest.mark.parametrize("names", [(None, list("abc")), (list("abc"), None)])
def test_labels_without_names_are_taken_as_they_are(names):
    one, other = (TensorDataModule(torch.rand(30, 8, 8), torch.arange(30) % 3, class_names=each) for each in names)
    trainer().fit(model := ImageClassifier(mlp(), 3), one)
    by_hand = score(model, other.test_dataloader())
    assert score(model, other) == by_hand


def test_what_a_model_knows_follows_its_weights():
    trainer().fit(model := ImageClassifier(mlp(), 3), digits())
    headless = copy.deepcopy(model)
    headless.net[-1] = nn.Linear(8, 3)
    for each in (copy.deepcopy(model).half().float(), ImageClassifier(model.net, 3), headless):
        with pytest.raises(lu.UsageError, match="was trained on"):
            score(each, digits(seed=2))
    assert score(ImageClassifier(model.net, 3), digits(classes=[3, 5, 8])) == pytest.approx(score(model, digits()))


def test_a_probe_on_a_frozen_network_may_be_reset():
    net = nn.Sequential(mlp().requires_grad_(False), nn.Linear(3, 3, bias=False))
    start, steps = copy.deepcopy((model := ImageClassifier(net, 3)).state_dict()), []
    for k in range(2):
        model.load_state_dict(start)
        (run := trainer()).fit(model, digits(fold=(k, 3)))
        steps.append(run.global_step)
    assert steps == [3, 3]


@pytest.mark.parametrize(
    ("classes", "given", "served"),
    [([1, 0, 2], [0, 1], None), ([1, 2, 3], [1, 2], None), ([1, 2, 3], [1, 3], [0, 2]), ([3, 5, 8], [0, 2], [0, 2])],
)
def test_labels_without_names_beside_classes_that_are_numbers(classes, given, served):
    trainer(max_steps=1).fit(model := ImageClassifier(mlp(), 3), digits(classes=classes))
    data = lu.DatasetDataModule(test=[(torch.rand(1, 8, 8), label) for label in given])
    with nullcontext() if served else pytest.raises(lu.UsageError, match="`class_names`"):
        score(model, data)
        assert data.dataset_test.targets.tolist() == served


def test_the_runs_own_transforms_are_asked_for():
    options = {
        f"{split}_transforms": v2.Compose([v2.RandomInvert(1), v2.ToImage()]) for split in ("train", "val", "test")
    }
    run("fit", digits(**options))
    with pytest.raises(lu.UsageError, match="went through Compose.*RandomInvert"):
        run("test", digits())
    assert run("test", digits(**options)) != run("test", digits(test_transforms=v2.Identity()))


def test_harmless_changes_are_silent():
    run("fit", digits())
    assert run("test", digits(test_size=9, train_size=None, batch_size=7, classes=["8", "3", "5"]))
    run("fit", digits(train_size=120), epochs=2)


def test_a_given_split_stays_fixed_and_is_the_users():
    images, labels = torch.rand(60, 8, 8), torch.arange(60) % 3
    run("fit", TensorDataModule(images[:40], labels[:40], test_images=images[50:], test_labels=labels[50:]))
    run("test", TensorDataModule(images[:50], labels[:50], test_images=images[50:], test_labels=labels[50:]))
    with pytest.warns(lu.UsageWarning, match="trained on 36 of the 40 test images.*as given"):
        run("test", TensorDataModule(images, labels, test_indices=range(40)))


def test_load_from_checkpoint_names_the_options_to_pass():
    run("fit", digits())
    with pytest.raises(lu.UsageError, match=r"classes=\[8, 3, 5\], seed=1, train_size=90"):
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


def write_old_photos(layout):
    """Sideways, half transparent and dim images, with copies or with a folder `val`."""
    exif, files = Image.Exif(), {}
    exif[ExifTags.Base.Orientation] = 6
    for number, pixels in enumerate(formats.noise(48, 8, 8, 4)):
        image = Image.fromarray(pixels[..., 0].astype(np.uint16) * 9 if number % 5 == 0 else pixels)
        image.save(buffer := io.BytesIO(), "PNG", exif=exif)
        split = ("train/", "train/", "val/", "test/")[number % 4] * (layout == "val")
        for suffix in ["", "-copy"][: 1 + (layout == "copies" and number % 3 == 0)]:
            files[f"{split}{'ab'[number // 24]}/{number}{suffix}.png"] = buffer.getvalue()
    formats.write("pets", files)


def old_run(**options):
    """The run behind photos-*-0.2.pt, which are from its second step."""
    seed_everything(0, verbose=False)
    model, saver = ImageClassifier(small_net(), 4), TemplateCheckpoint("m.%.pt", every_n_train_steps=2)
    trainer(saver, **{"max_epochs": 2, **options}).fit(model, folder(batch_size=6), ckpt_path="last")
    return model


@pytest.mark.parametrize("layout", ["copies", "val"])
@pytest.mark.filterwarnings("ignore:.*are left out, since the run trained on copies", "ignore:.*as the options or the")
def test_a_job_of_0_2_goes_on_with_the_images_that_it_had(layout):
    write_old_photos(layout)
    expected = json.loads((STORED / "photos-0.2.json").read_text())[layout]
    shutil.copy(STORED / f"photos-{layout}-0.2.pt", "m.2.pt")
    old_run(max_epochs=1)
    model = old_run()  # from a file of this release
    assert model.net[-1].bias.tolist() == pytest.approx(expected["bias"], abs=1e-5)
    score(model, data := folder())
    assert pictures(data.dataset_test).isdisjoint(pictures(data.dataset_train))
    assert set(data.dataset_test.rows) <= set(expected["test"])
    assert torch.equal(model.prepare(Image.open(data.dataset_test.paths[0])), data.dataset_test[0][0])


@pytest.mark.filterwarnings("ignore:.*are left out")
def test_a_checkpoint_of_0_2_does_not_score_a_folder_that_has_grown():
    write_old_photos("copies")
    formats.write("pets", {"a/new.png": formats.encode(formats.noise(1, 8, 8)[0])})
    with pytest.raises(lu.UsageError, match="dataset has changed"):
        score(ImageClassifier(small_net(), 4), folder(), ckpt_path=STORED / "photos-copies-0.2.pt")


def test_a_packed_file_does_not_grow_with_the_training_set():
    sizes = []
    for count in (90, 360):
        trainer(lu.BinarizeWeights()).fit(model := ImageClassifier(mlp(), 3), digits(train_size=count))
        save_packed(model, "m")
        sizes.append(Path("m").stat().st_size)
    assert abs(sizes[1] - sizes[0]) < 20


def test_a_new_head_has_no_labels_but_its_backbone_has_seen_the_images():
    trainer().fit(model := Stranger(mlp()), digits())
    others = partial(digits, classes=[0, 1, 2])
    with pytest.raises(lu.UsageError, match="class"):
        score(model, others())
    model.net[-1].reset_parameters()
    assert score(model, others()) > 0
    with pytest.raises(lu.UsageError, match="trained on"):
        score(model, digits(seed=2))
