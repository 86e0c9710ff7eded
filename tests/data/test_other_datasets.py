"""Other libraries' datasets, tables of paths, and a dataset that a user adds."""

import io
import shutil
import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import seed_everything
from PIL import Image
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import datasets
from torchvision.transforms import v2

import lightning_utils as lu
from lightning_utils import DatasetDataModule
from lightning_utils.data import Contents, Facts, FileDataModule, ImageDataModule, Samples
from tests.data import formats
from tests.data.test_contract import everything
from tests.helpers import TWO_RANKS, Crash, assert_identical, small_net, snapshot, trainer

IMAGES, LABELS, NAMES = formats.noise(40, 6, 8, 3), np.arange(40) % 4, ["ant", "bee", "cat", "dog"]
PIXELS = torch.tensor(IMAGES).movedim(3, 1)
TO_FLOATS = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])


def table():
    files = {f"photos/{i}.png": formats.encode(image) for i, image in enumerate(IMAGES)}
    formats.write(".", files)
    return pd.DataFrame({"Path": list(files), "label": np.array(NAMES)[LABELS], "note": 1}, index=range(40, 0, -1))


def hugging_face():
    import datasets

    features = datasets.Features({"img": datasets.Image(), "label": datasets.ClassLabel(names=NAMES)})
    return datasets.Dataset.from_dict({"img": list(map(Image.fromarray, IMAGES)), "label": LABELS}, features)


FORMS = {
    "table": table,
    "table of two columns": lambda: table().drop(columns="note").rename(columns={"label": "animal"}),
    "Hugging Face": hugging_face,
    "Hugging Face, as tensors": lambda: hugging_face().with_format("torch"),
    "pairs of paths": lambda: list(zip(map(Path, table()["Path"]), LABELS, strict=True)),
    "tensors": lambda: TensorDataset(PIXELS / 255, torch.tensor(LABELS)),
    "mappings of arrays": lambda: [{"image": x, "target": y} for x, y in zip(IMAGES, LABELS, strict=True)],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_batches_of_the_same_arrays(form):
    def batches(data):
        seed_everything(0, verbose=False)
        return [*data.train_dataloader(), *data.val_dataloader(), *data.test_dataloader()]

    options = {"classes": [3, 1], "train_size": 9, "batch_size": 4, "augment": [v2.RandomCrop((6, 8), 1), v2.CutMix()]}
    data = DatasetDataModule(FORMS[form](), **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert_identical(batches(data), batches(lu.TensorDataModule(IMAGES, LABELS, **options)))
    assert data.class_names == (["dog", "bee"] if form.startswith(("table", "Hug")) else ["3", "1"])
    assert (data.dataset_test.paths is not None) == (form.startswith("table") or "paths" in form)


def test_torchvisions_mnist_is_ours(samples, cache):
    Path("MNIST/raw").mkdir(parents=True)
    for path in samples.glob("*ubyte.gz"):
        datasets.utils.extract_archive(shutil.copy(path, "MNIST/raw"))
    theirs = DatasetDataModule(test=datasets.MNIST(".", train=False, transform=TO_FLOATS))
    assert_identical(
        everything(theirs.test_dataloader()), everything(lu.MNISTDataModule(samples, cache_dir=cache).test_dataloader())
    )
    assert theirs.class_names[7] == "7 - seven"
    assert repr(theirs) == "DatasetDataModule(train=0, val=0, test=10000, num_classes=10)"
    with pytest.raises(ValueError, match="train split is empty"):
        theirs.train_dataloader()


@pytest.mark.filterwarnings("ignore:.*are copies of")
def test_a_test_set_that_lacks_a_class_is_matched_by_name():
    files = formats.class_folders(3)
    train = datasets.ImageFolder(formats.write("train", files))
    test = datasets.ImageFolder(formats.write("test", {name: x for name, x in files.items() if "Dog" not in name}))
    data = DatasetDataModule(train, test=test, image_size=(8, 9), val_split=0)
    assert [data.class_names[label] for label in data.dataset_test.targets] == [test.classes[y] for y in test.targets]
    assert data.dims == (3, 8, 9)


class Jittered(list):
    generator = np.random.default_rng(0)

    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image // self.generator.integers(1, 99).item(), label


@pytest.mark.parametrize("transform", [v2.RandomHorizontalFlip(0.001), v2.RandomCrop(8), None])
def test_a_random_transform_that_would_be_frozen_is_refused(transform):
    folder = datasets.ImageFolder(formats.write("data", formats.class_folders(3)), transform)
    dataset, state = folder if transform else Jittered(zip(IMAGES, LABELS, strict=True)), torch.get_rng_state()
    with pytest.raises(ValueError, match="frozen draw.*`augment`"):
        DatasetDataModule(dataset, image_size=8).prepare_data()
    assert_identical(torch.get_rng_state(), state)
    assert DatasetDataModule([dataset[i] for i in range(len(dataset))], image_size=8).num_samples


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (["ant", "bee", "cow"], ["ant", "cow"]),
        (["cow", "ant"], ["ant", "cow"]),
        (["insect", "mammal"], ["insect", "mammal"]),
        (["cow", "pig"], None),
        (["insect", "fish", "mammal"], None),
    ],
)
def test_given_names_are_matched_with_the_datasets_own(given, expected):
    files = {f"{name}/0.png": formats.encode(image) for name, image in zip(("ant", "cow"), IMAGES, strict=False)}
    data = DatasetDataModule(test=datasets.ImageFolder(formats.write("test", files)), class_names=given)
    with nullcontext() if expected else pytest.raises(ValueError, match="`class_names` must"):
        assert [data.class_names[label] for label in data.dataset_test.targets] == expected


def test_floats_and_further_channels_are_resized_as_torchvision_does():
    for images in (torch.rand(20, 3, 9, 14), torch.randint(256, (20, 4, 9, 14), dtype=torch.uint8)):
        data = DatasetDataModule(test=TensorDataset(images, torch.arange(20) % 2), image_size=6)
        expected = v2.CenterCrop(6)(v2.Resize(6)(TO_FLOATS(images)))
        torch.testing.assert_close(everything(data.test_dataloader())[0], expected.as_subclass(torch.Tensor))


PAIRS = list(zip(IMAGES, LABELS, strict=True))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict, "needs a dataset"),
        (lambda: {"train": "labels.csv"}, "read a CSV with pandas"),
        (lambda: {"train": []}, "is empty"),
        (lambda: {"train": list(IMAGES)}, r"must be `\(image, label\)`"),
        (lambda: {"train": table().rename(columns={"label": "animal"})}, "Rename them"),
        (lambda: {"train": table(), "data_dir": "elsewhere"}, "40 of the 40 image files are not there"),
        (lambda: {"train": table().replace("cat", None)}, "10 images have no label, such as number 2"),
        (lambda: {"train": table(), "test": table()[:3]}, "overlap in 3 images"),
        (lambda: {"train": Subset(PAIRS, range(30)), "val": Subset(PAIRS, range(25, 40))}, "overlap in 5 images"),
        (lambda: {"train": [*PAIRS, (IMAGES[0, :5], 0)]}, "Pass `image_size`"),
        (lambda: {"train": [(image / 128 - 1, 0) for image in IMAGES]}, r"\[0, 1\]"),
        (lambda: {"train": [(image, -1) for image in IMAGES]}, "got -1"),
    ],
)
def test_what_is_no_dataset_is_refused(arguments, message):
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=message):
        DatasetDataModule(**arguments()).setup()


def test_two_ranks_score_each_image_once():
    model, run = lu.ImageClassifier(small_net(), 4).eval(), trainer(**TWO_RANKS)
    run.test(model, DatasetDataModule(test=PAIRS[:37], batch_size=6), verbose=False)
    expected = torch.nn.functional.cross_entropy(model(PIXELS[:37] / 255), torch.tensor(LABELS[:37]))
    torch.testing.assert_close(run.callback_metrics["test_loss"], expected)


def test_a_killed_run_ends_as_the_unkilled_one():
    def fit(name, *callbacks):
        seed_everything(0, verbose=False)
        model, data = lu.ImageClassifier(small_net(), 4), DatasetDataModule(PAIRS, batch_size=6, augment=v2.MixUp())
        saving = lu.TemplateCheckpoint(f"{name}/%.pt", every_n_train_steps=1)
        trainer(saving, *callbacks, max_epochs=2).fit(model, data, ckpt_path="last")
        return snapshot(model)

    with pytest.raises(RuntimeError, match="crash"):
        fit("killed", Crash(7))
    assert_identical(fit("killed"), fit("whole"))


@dataclass(eq=False, repr=False, kw_only=True)
class Insects(FileDataModule):
    mirrored: bool = False
    facts = Facts("Insects", class_names=NAMES, augmentation=[v2.RandomVerticalFlip(1)])

    def read_files(self, files):
        arrays = np.load(io.BytesIO(files.read(files.named("insects.npz"))))
        return Contents(train=Samples(arrays["x"][:, :, :: -1 if self.mirrored else 1], arrays["y"]))


@pytest.mark.parametrize("place", ["data", "data/insects", "data/Insects.zip"])
def test_a_users_dataset_is_found_and_cached(place, capsys):
    np.savez(buffer := io.BytesIO(), x=IMAGES, y=LABELS)
    files = {"insects.npz": buffer.getvalue()}
    formats.write(".", formats.archive(place, files) if "zip" in place else formats.under(place, files))

    def images(kind, **options):
        return everything(kind("data", val_split=0, shuffle=False, **options).train_dataloader())[0]

    assert_identical(images(Insects), PIXELS.flip(2) / 255)
    assert_identical(images(Insects, mirrored=True, augment=False), PIXELS.flip(3) / 255)
    capsys.readouterr()
    assert_identical(images(Insects, augment=False), PIXELS / 255)
    assert "Decoding" not in capsys.readouterr().err

    class Edited(Insects):
        def read_files(self, files):
            return Contents(train=Samples(255 - IMAGES, LABELS))

    assert_identical(images(Edited, augment=False), (255 - PIXELS) / 255)


def test_a_users_objects_stay_in_one_split():
    class Patients(ImageDataModule):
        def read(self):
            return Contents(train=Samples(IMAGES, LABELS, objects=[f"p{i % 20}" for i in range(40)]))

    data = Patients(val_split=0.2, test_split=0.2)
    patients = [set(split.rows % 20) for split in (data.dataset_train, data.dataset_val, data.dataset_test)]
    assert list(map(len, patients)) == [12, 4, 4]
    assert len(set.union(*patients)) == 20
    assert len(next(iter(DataLoader(data.dataset_val, 8)))[0]) == 8
