"""A file says what it is, and loads only as that."""

import inspect
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from PIL import Image
from torch import nn
from torchvision.transforms import v2

import lightning_utils as lu
from lightning_utils import models
from lightning_utils.binary import load_packed, save_packed
from lightning_utils.checkpoints import load_weights
from lightning_utils.models import BinaryResNet, CompactNet, ConvNet
from lightning_utils.objectives import Distillation
from tests.helpers import ROOT, STORED, Stranger, assert_identical, batches, loader, snapshot, trainer
from tests.test_cli_own import write_photos

ARGUMENTS = {
    "BinaryResNet": {"downsample": "stride", "activation": "rprelu", "gradient": lambda x, progress: x},
    "CompactNet": {"widths": np.array([4, 6])},
    "ConvNet": {"width": np.int64(2)},
    "PreActResNet": {"raw_shortcut": True},
    "WideResNet": {"depth": 10, "width": 1},
    "XNORNet": {"width": 2},
}


def digits(**options):
    return lu.DigitsDataModule(train_size=20, val_size=10, test_size=10, **options)


def fitted(net, data=None, *callbacks, **options):
    data = data or digits()
    model, saver = lu.ImageClassifier(net, data.num_classes, **options), lu.TemplateCheckpoint("%.pt", overwrite=True)
    trainer(*callbacks, saver, max_steps=1).fit(model, data)
    return model.eval()


def test_every_network_is_listed_here():
    networks = [name for name in models.__all__ if "num_classes" in inspect.signature(getattr(models, name)).parameters]
    assert networks == list(ARGUMENTS)


@pytest.mark.parametrize("name", ARGUMENTS)
def test_load_model_builds_the_network_that_was_saved(name):
    model = lu.ImageClassifier(
        getattr(models, name)(in_channels=1, **ARGUMENTS[name]), 10, mean=[0.3], std=[0.4]
    ).eval()
    (run := trainer()).strategy.connect(model)
    run.save_checkpoint("m.pt", weights_only=True)
    images, state = torch.rand(2, 1, 8, 8), torch.get_rng_state()
    assert_identical(lu.load_model("m.pt")(images), model(images))
    assert_identical(torch.get_rng_state(), state)


@pytest.mark.parametrize("options", [{}, {"normalize": True, "cache_size": 20}, {"grayscale": True, "eval_crops": 5}])
def test_prepare_gives_an_image_as_the_test_split_did(options):
    write_photos("photos", names="abc", count=4)
    data = lu.ImageFolderDataModule("photos", image_size=(12, 16), val_split=0, test_split=6, **options)
    model = fitted(ConvNet(num_classes=3, in_channels=data.in_channels, width=2), data, lu.BinarizeWeights())
    save_packed(model, "m.safetensors")
    for loaded in (model, lu.load_model("1.pt"), lu.load_model("m.safetensors")):
        served = data.dataset_test[3][0]
        image = loaded.prepare(Image.open(Path("photos", data.dataset_test.paths[3])))
        assert_identical(image, served[4] if served.ndim == 4 else served)
        assert_identical(loaded(image[None]), model(image[None]))
        assert loaded.class_names == list("abc")
        assert not any(module.training for module in loaded.modules())


def test_a_network_that_is_not_ours_or_was_edited_must_be_passed():
    def edited():
        (net := ConvNet(in_channels=1, width=2)).head[2] = nn.GELU()
        return net

    class Derived(ConvNet):
        def forward(self, images):
            return super().forward(1 - images)

    for make in (
        edited,
        lambda: Derived(in_channels=1, width=2),
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 10)),
    ):
        model, images = fitted(make(), mean=[0.3], std=[0.4]), torch.rand(2, 1, 8, 8)
        with pytest.raises(lu.UsageError, match="Pass its network as `net`"):
            lu.load_model("1.pt")
        assert_identical(lu.load_model("1.pt", net=make())(images), model(images))


def test_nothing_that_a_file_names_is_called():
    fitted(ConvNet(in_channels=1, width=2))
    for name in ("he_init_", "NormalizeByChannelMeanStd", "os.system", "convnet"):
        (saved := torch.load("1.pt"))["description"]["networks"][""]["class"] = name
        torch.save(saved, "other.pt")
        with pytest.raises(lu.UsageError, match="does not name one of our networks"):
            lu.load_model("other.pt")


def test_load_model_does_not_guess_what_a_file_lacks():
    torch.save(ConvNet().state_dict(), "bare.pt")
    with pytest.raises(lu.UsageError, match="does not say how its images were normalized"):
        lu.load_model("bare.pt")
    flipped = fitted(ConvNet(in_channels=1, width=2), digits(test_transforms=v2.RandomHorizontalFlip(1)))
    with pytest.raises(lu.UsageError, match="RandomHorizontalFlip.*is code"):
        flipped.prepare(Image.new("L", (8, 8)))
    fitted(ConvNet(in_channels=1, width=2), None, lu.BinarizeWeights(keep_real=True))
    with pytest.raises(lu.UsageError, match="keep_real"):
        lu.load_model("1.pt")
    with pytest.raises(lu.UsageError, match="keep_real"):
        trainer().test(flipped, digits(), ckpt_path="1.pt")


def test_files_of_earlier_releases_open_with_what_they_have():
    image = Image.new("RGB", (9, 7), "grey")
    assert lu.load_model(STORED / "cli-0.2.pt").prepare(image).shape == (1, 8, 8)
    packed = lu.load_model(STORED / "cli-0.2.safetensors", net=ConvNet(num_classes=3, in_channels=1, width=1))
    assert packed.class_names == ["3", "5", "8"]
    oldest = lu.load_model(STORED / "cli-0.1.pt")
    assert_identical(snapshot(oldest), dict(torch.load(STORED / "cli-0.1.pt")["state_dict"]))
    with pytest.raises(lu.UsageError, match="does not know how its images were prepared"):
        oldest.prepare(image)
    assert lu.load_model(ROOT / "examples/weights/cifar10_binary.safetensors", net=CompactNet()).class_names[3] == "cat"


def test_another_variant_is_refused_by_every_route():
    def variant(downsample="average"):
        return BinaryResNet(num_classes=4, downsample=downsample)

    data, model = loader(batches(1)), lu.ImageClassifier(variant("stride"), 4)
    trainer(lu.BinarizeWeights(), WeightAveraging(), lu.TemplateCheckpoint("%.pt")).fit(model, data)
    trainer(ModelCheckpoint(".", "strangers")).fit(Stranger(variant("stride")), data)
    save_packed(model, "m.safetensors")
    torch.save(model.net.state_dict(), "bare.pt")
    other = lu.ImageClassifier(variant(), 4)
    before, teaching = (
        snapshot(other),
        lu.ImageClassifier(variant(), 4, objective=Distillation(variant(), weights="1.pt")),
    )
    routes = [
        *(lambda path=path: load_weights(other, path) for path in ("1.pt", "strangers.ckpt", "bare.pt")),
        lambda: load_packed(other.net, "m.safetensors"),
        lambda: lu.load_model("m.safetensors", net=other.net),
        lambda: lu.ImageClassifier.load_from_checkpoint("1.pt", net=other.net),
        lambda: trainer().test(other, data, ckpt_path="1.pt"),
        lambda: trainer().test(Stranger(other.net), data, ckpt_path="strangers.ckpt"),
        lambda: trainer().fit(teaching, data),
    ]
    for route in routes:
        with pytest.raises(lu.UsageError, match="`downsample='stride'`"):
            route()
    assert_identical(snapshot(other), before)


def test_images_with_another_normalization_are_refused_wherever_the_weights_came_from():
    model = fitted(ConvNet(in_channels=1, width=2), digits(normalize=True))
    load_weights(loaded := lu.ImageClassifier(ConvNet(in_channels=1, width=2), 10), "1.pt")
    for each in (model, loaded, lu.load_model("1.pt")):
        trainer().test(each, digits(normalize=True), verbose=False)
        with pytest.raises(lu.UsageError, match=r"not normalized.*Normalize\(\[0.3053\], \[0.376\]\)"):
            trainer().test(each, digits().test_dataloader())
        with pytest.raises(lu.UsageError, match="are normalized with"):
            trainer().validate(each, digits(augment=[v2.Normalize([0.5], [0.5])]))
    with pytest.raises(lu.UsageError, match="come normalized"):
        trainer().predict(fitted(ConvNet(in_channels=1, width=2)), digits(normalize=True))


@pytest.mark.parametrize("teachers", ["inside", "by the loader", "not at all"])
@pytest.mark.parametrize("students", ["inside", "by the loader"])
def test_a_teacher_gets_the_pixels_that_it_knows(teachers, students):
    def options(where, mean):
        return digits(augment=[v2.Normalize([mean], [0.3])] if where == "by the loader" else False, shuffle=False), (
            {"mean": [mean], "std": [0.3]} if where == "inside" else {}
        )

    def first_input(net):
        seen = []
        net.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
        return seen

    (data, own), teacher = options(teachers, 0.2), ConvNet(in_channels=1, width=2)
    expected = first_input(net := ConvNet(in_channels=1, width=2))
    fitted(net, data, **own)
    Path("1.pt").rename("teacher.pt")
    (data, own), actual = options(students, 0.6), first_input(teacher)
    fitted(ConvNet(in_channels=1, width=2), data, objective=Distillation(teacher, weights="teacher.pt"), **own)
    torch.testing.assert_close(actual[0], expected[0], atol=1e-5, rtol=0)


def test_a_teacher_of_other_classes_is_refused():
    teacher = fitted(ConvNet(in_channels=1, width=2), digits(classes=range(9, -1, -1)))
    with pytest.raises(lu.UsageError, match=r"teacher's classes are \[9, 8"):
        fitted(ConvNet(in_channels=1, width=2), objective=Distillation(teacher))
