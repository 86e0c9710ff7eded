"""A user's folder of photographs: how it may be packed, what is read, and what is said of the rest."""

import io
import os
import unicodedata
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageFile, ImageOps
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from lightning_utils import DatasetDataModule, ImageFolderDataModule
from lightning_utils.cli.parser import parsing
from lightning_utils.data.sources.matlab import read_matlab
from tests.data import formats
from tests.data.formats import archive, encode, noise, under, write
from tests.data.test_contract import everything
from tests.helpers import assert_identical

PHOTO = Image.fromarray(noise(1, 20, 30, 3)[0])
PNG = encode(np.array(PHOTO))


def saved(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def opened(root="data", **options):
    """The DataModule, and what it says."""
    data = ImageFolderDataModule(root, **{"image_size": (20, 30), "val_split": 0, "shuffle": False, **options})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        data.setup()
    return data, " ".join(str(each.message) for each in caught)


def decoded(content, name="x.png", **options):
    """One file's pixels, and what is said of it."""
    write("data", {f"a/{name}": content, "b/plain.png": PNG})
    data, said = opened(test_split=0, **options)
    return (data.dataset_train[0][0] * 255).round().byte(), said


def pixels(image):
    return v2.functional.pil_to_tensor(image)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"image_size": (8, 24)}, [v2.Resize((16, 24)), v2.CenterCrop((8, 24))]),
        ({"image_size": [10, 5]}, [v2.Resize(10), v2.CenterCrop((10, 5))]),
        ({"image_size": 8, "grayscale": True}, [v2.Resize(8), v2.CenterCrop(8), v2.Grayscale()]),
    ],
)
def test_sizes_and_grey(options, steps):
    assert_identical(decoded(PNG, **options)[0], pixels(v2.Compose(steps)(PHOTO)))


@pytest.mark.filterwarnings("ignore:.*are copies of")
def test_crops_of_larger_images():
    write("data", {f"{split}/{name}/{i}.png": PNG for split in ("train", "test") for name in "ab" for i in range(40)})
    kept = pixels(v2.CenterCrop(10)(v2.Resize(10)(PHOTO))) / 255
    data = opened(image_size=8, cache_size=10, eval_crops=10)[0]
    windows = {kept[:, y : y + 8, x : x + 8].numpy().tobytes() for y in range(3) for x in range(3)}
    assert {image.numpy().tobytes() for image in everything(data.train_dataloader())[0]} == windows
    assert_identical(data.dataset_test[0][0], torch.stack(v2.TenCrop(8)(kept)))
    data.eval_crops, data.augment = 1, [v2.RandomResizedCrop(8, (1, 1), (1, 1))]
    assert_identical(data.dataset_test[0][0], kept[:, 1:9, 1:9])
    torch.testing.assert_close(data.dataset_train[0][0], v2.Resize(8)(kept), atol=1 / 255, rtol=0)
    data.augment = False
    assert_identical(data.dataset_train[0][0], kept[:, 1:9, 1:9])
    assert data.dims == (3, 8, 8)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_photographs_are_turned_upright(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    content = saved(PHOTO, "JPEG", exif=exif)
    stored = Image.open(io.BytesIO(content))
    for choice, expected in (
        (True, ImageOps.exif_transpose(stored)),
        (False, stored),
        (None, ImageOps.exif_transpose(stored)),
    ):
        image, said = decoded(content, "x.jpg", exif=choice, image_size=20)
        assert_identical(image, pixels(v2.CenterCrop(20)(expected)))
        assert not said


def test_transparency_gets_its_background():
    ghost = PHOTO.copy()
    ghost.putalpha(0)
    for content in (saved(ghost), saved(ghost.convert("LA")), saved(PHOTO.quantize(4), transparency=0)):
        with pytest.raises(ValueError, match=r"x\.png has transparent pixels.*`background`"):
            decoded(content)
    assert_identical(decoded(saved(PHOTO.convert("RGBA")))[0], pixels(PHOTO))
    assert_identical(decoded(saved(ghost), background="ignore")[0], pixels(PHOTO))
    for background, colour in (("white", [255] * 3), ((1, 2, 3), [1, 2, 3])):
        image, said = decoded(saved(ghost), background=background)
        assert (image.flatten(1).unique(dim=1).flatten().tolist(), said) == (colour, "")


@pytest.mark.parametrize("name", ["x.png", "x.tif"])
def test_dim_16_bit_images(name):
    values = np.arange(600, dtype=np.uint16).reshape(20, 30) * 6
    content = saved(Image.fromarray(values), "PNG" if "png" in name else "TIFF")
    write("data", {f"a/{name}": content, "b/plain.png": PNG})
    for _ in ("decoded", "from the cache"):
        with pytest.raises(ValueError, match="reach only 3,594 of 65,535.*`bits=12`"):
            opened(test_split=0)
    assert decoded(content, name, bits=16)[0].max() == 3594 // 256
    image, said = decoded(content, name, bits=12, grayscale=True)
    assert (image[0].tolist(), said) == ((values // 16).tolist(), "")
    with pytest.raises(ValueError, match="beyond 10 bits"):
        decoded(content, name, bits=10)


@pytest.mark.parametrize(("name", "kind"), [("x.avif", "AVIF"), ("x.tga", "TGA"), ("x", "JPEG"), ("x.jpg", "WEBP")])
def test_whatever_pillow_reads_is_read_by_its_content(name, kind):
    if kind not in Image.registered_extensions().values():
        pytest.skip(f"this Pillow has no {kind}")
    content = saved(PHOTO, kind)
    assert_identical(decoded(content, name)[0], pixels(Image.open(io.BytesIO(content))))


@pytest.mark.parametrize("count", [1, 1200])
def test_the_users_settings_of_pillow_apply(count, monkeypatch):
    cut = saved(PHOTO, "JPEG")[:-60]
    write("data", {"a/cut.jpg": cut, **{f"b/{i}.png": PNG for i in range(count)}})
    with pytest.raises(ValueError, match=r"cut\.jpg"):
        opened(test_split=0)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert opened(test_split=0)[0].num_samples == count + 1
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(ValueError, match="exceeds limit"):
        opened(test_split=0, image_size=4)


def test_what_is_left_out_is_counted_and_named():
    strays = {"a/notes.txt": b"1", "b/1.CR2": b"2", "a/.x.png": PNG, "a/.DS_Store": b"3", "b/._1.png": b"4"}
    write("data", {"a/1.png": PNG, "b/1.png": PNG, **strays})
    os.symlink("unmounted", "data/c")
    said = opened(test_split=0)[1].replace(str(Path("data").resolve()), "")
    assert "2 of the files or folders were skipped, such as /a/notes.txt: it is no image that Pillow" in said
    assert "1 of the files or folders was skipped, such as /a/.x.png: a name that begins with a dot" in said
    assert "1 of the files or folders was skipped, such as /c: it cannot be reached" in said


@pytest.mark.parametrize(("name", "content"), [("IMG_1.HEIC", b"ftypheic"), ("1.nef", saved(PHOTO, "TIFF"))])
def test_a_photograph_that_pillow_cannot_read_is_an_error(name, content):
    with pytest.raises(ValueError, match=f"cannot read 1 of the photographs.*{name}.*plugin"):
        decoded(content, name)


def tree(pattern, count):
    return {f"{pattern.format(name)}/{i}.png": PNG for name in ("cat", "dog") for i in range(count)}


USUAL = tree("train/{}", 3) | tree("test/{}", 2)
PACKINGS = {
    "in a wrapper, beside notes": under("pets/v2", USUAL) | {"pets/README.md": b"", "meta/labels.csv": b""},
    "each split doubled": tree("seg_train/seg_train/{}", 3) | tree("seg_test/seg_test/{}", 2) | {"seg_pred/1.png": PNG},
    "sets": tree("training_set/training_set/{}", 3) | tree("test_set/test_set/{}", 2),
    "capitals": tree("Training/{}", 3) | tree("Testing/{}", 2),
    "with a copy of itself": under("xray", USUAL | under("xray", USUAL) | under("__MACOSX/xray", USUAL)),
    "an unlabelled test": tree("train/{}", 3) | tree("valid/{}", 2) | {"test/1.png": PNG},
    "an unknown class": tree("train/{}", 3) | tree("val/{}", 2) | {"test/unknown/1.png": PNG},
    "splits in classes": tree("{}/train", 3) | tree("{}/test", 2),
    "a val among the classes": tree("{}", 3) | tree("val/{}", 2),
    "masks in each class": tree("train/{}/images", 3) | tree("train/{}/masks", 3) | tree("test/{}", 2),
    "masks below each class": USUAL | tree("train/{}/maps", 3),
    "masks beside the classes": USUAL | {f"train/masks/{i}_mask.png": PNG for i in range(3)},
    "masks of each class": USUAL | tree("train/{}_masks", 3),
    "tagged masks of each class": USUAL | {f"train/cat_mask/{i}_mask.png": PNG for i in range(3)},
    "masks and images by name": {
        name.replace("/0.", f"/{word}_0."): PNG for name in USUAL for word in ("image", "mask")
    },
    "a tree of masks": under("images", USUAL) | under("masks", USUAL),
    "masks by name": USUAL | {name.replace(".png", "_mask.png"): PNG for name in USUAL},
    "classes in capitals": tree("train/{}", 3) | {name.upper(): x for name, x in tree("test/{}", 2).items()},
}


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("place", ["data", "archive.zip"])
def test_the_splits_are_found_however_they_are_packed(packing, place):
    files = PACKINGS[packing]
    write(".", archive(place, files) if "zip" in place else under(place, files))
    data, said = opened(place)
    assert data.class_names == ["cat", "dog"]
    assert [data.class_counts(split).tolist() for split in ("train", "test")] == [[3, 3], [2, 2]]
    assert ("skipped" in said) == (sum(name.lower().endswith("png") for name in files) > 10)


@pytest.mark.parametrize(
    "names",
    [
        ("mask", "no_mask"),
        ("masks", "without_masks"),
        ("charts", "images", "maps"),
        ("fist", "thumbs"),
        ("test", "toast"),
    ],
)
def test_a_class_is_not_taken_for_masks_or_for_a_split(names):
    write("data", {f"{name}/{i}.png": PNG for name in names for i in range(3)})
    data, said = opened(test_split=0)
    assert (data.class_names, data.num_samples, said) == (list(names), 3 * len(names), "")


@pytest.mark.parametrize("names", [["gloves", "gowns", "masks"], ["face", "face_mask"]])
def test_a_folder_that_may_be_a_class_or_hold_masks_needs_the_classes(names):
    write("data", {f"{name}/{i}.png": PNG for name in names for i in range(3)})
    with pytest.raises(ValueError, match="may be a class, or hold the masks"):
        opened()
    assert opened(classes=names, test_split=0)[0].num_samples == 3 * len(names)


@pytest.mark.parametrize("transform", [None, v2.PILToTensor()])
def test_torchvisions_folder_gets_the_same_pixels(transform):
    exif, ghost = Image.Exif(), PHOTO.copy()
    exif[ExifTags.Base.Orientation] = 3
    ghost.putalpha(90)
    wide = Image.fromarray(np.arange(600, dtype=np.uint16).reshape(20, 30) * 6)
    write("data", {"a/0.png": saved(ghost), "a/1.png": saved(wide), "b/0.png": saved(PHOTO, exif=exif)})
    dataset, options = Subset(ImageFolder("data", transform), range(3)), {"background": "white", "bits": 12}
    served = everything(DatasetDataModule(test=dataset, **options).test_dataloader())
    assert_identical(served, everything(opened(test_split=0, **options)[0].train_dataloader()))
    with pytest.raises(ValueError, match="transparent"):
        DatasetDataModule(test=dataset).setup()
    assert dataset.dataset.loader is ImageFolder("data").loader


def test_a_tree_that_could_be_read_in_two_ways_needs_its_classes():
    write("data", tree("day/{}", 2) | tree("night/{}", 2))
    with pytest.raises(ValueError, match="either could be the classes"):
        opened()
    assert opened(classes=["day", "night"], test_split=0)[0].class_counts().tolist() == [4, 4]


def test_names_compare_equal_in_every_unicode_form_and_packing():
    names, found = ["fin", "\xe9cole", "\u732b"], []
    for number, forms in enumerate([("NFC", "NFC"), ("NFD", "NFD"), ("NFD", "NFC")]):
        files = {
            unicodedata.normalize(form, f"{split}/{name}/{file}.png"): encode(noise(1, 20, 30, 3, seed=i * 9 + j)[0])
            for split, form in zip(("train", "test"), forms, strict=True)
            for i, name in enumerate(names)
            for j, file in enumerate(["f", "\xe9"])
        }
        packed = archive("a.zip", files)["a.zip"]
        unflagged = packed.replace(b"\x14\x00\x00\x08", b"\x14\x00\x00\x00")  # as macOS and Info-ZIP write it
        assert unflagged != packed
        write(".", {f"{number}.zip": unflagged, **under(str(number), files)})
        for place in (str(number), f"{number}.zip"):
            assert opened(place)[0].class_names == names
            chosen = opened(place, classes=[unicodedata.normalize("NFD", names[1]), "fin"])[0]
            found.append(everything(chosen.train_dataloader()))
    assert_identical(found, found[:1] * 6)
    write(".", {"old.zip": archive("a.zip", tree("{}", 2))["a.zip"].replace(b"cat/", b"ca\x82/")})
    with pytest.raises(ValueError, match="not in UTF-8.*Unpack it"):
        opened("old.zip")


@pytest.mark.parametrize("names", [["1", "2", "3", "10"], ["01", "02", "03"], ["0", "1", "10", "2"]])
def test_numbers_are_not_taken_for_other_numbered_folders(names):
    write("data", {f"{name}/0.png": PNG for name in names})
    with pytest.raises(ValueError, match="named by numbers.*in quotes"):
        opened(classes=[1, 2], test_split=0)
    with parsing(
        ["fit", "--data", "ImageFolderDataModule", "--data.image_size", "4", "--data.classes", str(names[1:3])]
    ) as request:
        classes = request.options().data.init_args.classes
    assert opened(classes=classes, test_split=0)[0].class_names == names[1:3]


@pytest.mark.parametrize("compressed", [False, True])
def test_no_changed_byte_of_a_mat_file_gives_more_than_an_error(compressed):
    import scipy.io

    arrays = {"X": noise(2, 3, 4), "y": np.float64([[1], [10]]), "text": "a"}
    scipy.io.savemat(buffer := io.BytesIO(), arrays, do_compression=compressed)
    whole, errors = buffer.getvalue(), []
    np.testing.assert_equal(read_matlab(whole, "x.mat", ("X", "y")), {name: arrays[name] for name in "Xy"})
    for place in range(124, len(whole)):
        for value in (0, 1, 14, 15, 100, 255):
            try:
                read_matlab(whole[:place] + bytes([value]) + whole[place + 1 :], "x.mat", ("X", "y"))
            except ValueError as error:
                errors.append(str(error))
    assert len(errors) > 300
    assert all(error.startswith("Cannot read x.mat") for error in errors)


def test_options_that_cannot_be_met():
    write("data", formats.class_folders(2))
    for name, value in {"cache_size": 4, "background": "clear", "bits": 17, "image_size": (1, 2, 3)}.items():
        with pytest.raises(ValueError, match=name):
            opened(**{name: value})
