"""A user's `augment` as a whole: what has no batch form, their own classes, mixed labels, and mistakes."""

import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, seed_everything
from PIL import Image, ImageOps
from torch.nn import functional
from torch.utils.data import DataLoader
from torchvision import transforms as v1
from torchvision.transforms import v2

from lightning_utils import ImageClassifier, TensorDataModule
from lightning_utils.attacks import FGSM, PGD
from lightning_utils.cli import main
from lightning_utils.data import BatchTransform, Cutout
from tests.data.test_contract import everything
from tests.data.transform_cases import photos
from tests.helpers import assert_identical, sgd, small_net, snapshot, trainer

PHOTOS, LABELS = photos(24, 12, 16), torch.arange(24) % 4
NORMALIZE = v2.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.4])
pytestmark = pytest.mark.filterwarnings("ignore:.*are copies of")  # the test images are the training images


def data(augment, **options):
    defaults = {"batch_size": 8, "val_split": 0, "shuffle": False, "test_images": PHOTOS.clone(), "test_labels": LABELS}
    return TensorDataModule(PHOTOS, LABELS, augment=augment, **{**defaults, **options})


def served(augment, **options):
    """An epoch's images and labels, and the notices."""
    seed_everything(0, verbose=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        images, labels = everything(data(augment, **options).train_dataloader())
    return images, labels, [str(each.message) for each in caught if "are copies of" not in str(each.message)]


class Inverted(v2.RandomHorizontalFlip):
    def transform(self, image, params):
        return 255 - image


@pytest.mark.parametrize(
    ("transform", "reason"),
    [
        (Inverted(1), "Inverted runs image by image, since it is a subclass"),
        (v2.RandomRotation((180, 180), expand=True), "expand=True"),
        (v2.RandomCrop((14, 18), 1, fill={torch.Tensor: 9, "others": 9}), "`fill` is a dict"),
        (v1.Pad(-1), "`padding` is negative"),
        (v2.RandomPerspective(0, 1), "RandomPerspective runs image by image"),
    ],
)
def test_what_has_no_batch_form_runs_in_its_place_with_one_notice(transform, reason):
    images, _, notices = served([v2.RandomVerticalFlip(1), transform, v2.RandomPosterize(4, 1)])
    assert_identical(images, torch.stack([transform(image.flip(1)) & 0xF0 for image in PHOTOS]) / 255)
    assert [reason in notice for notice in notices if "batch form" in notice] == [True]


def test_an_option_of_a_later_torchvision_is_never_ignored(monkeypatch):
    def with_a_new_option(self, p=0.5, twice=False):
        v2.Transform.__init__(self)
        self.p, self.twice = p, twice

    monkeypatch.setattr(v2.RandomVerticalFlip, "__init__", with_a_new_option)
    assert not served([v2.RandomVerticalFlip()])[2]
    assert "it has the option `twice`" in served([v2.RandomVerticalFlip(twice=True)])[2][0]


@pytest.mark.parametrize(
    "transforms",
    [
        [ImageOps.mirror, v1.RandomInvert(1), v1.ToTensor(), v1.Lambda(torch.sqrt), NORMALIZE],
        [v1.Pad(2, fill=128), np.array, np.flipud, Image.fromarray, v1.CenterCrop((12, 16)), v1.ToTensor()],
        [v2.ToImage(), v2.RandomSolarize(100, 1), v2.ToDtype(torch.float32, scale=True), v2.RandomSolarize(0.3, 1)],
        [v1.PILToTensor(), v1.ConvertImageDtype(torch.float32), v1.ToPILImage(), ImageOps.flip, v1.ToTensor()],
    ],
)
def test_each_transform_gets_the_form_that_torchvision_would_give_it(transforms):
    expected = torch.stack([v1.Compose(transforms)(v1.functional.to_pil_image(image)) for image in PHOTOS])
    torch.testing.assert_close(served(v1.Compose(transforms))[0], expected.as_subclass(torch.Tensor))


def test_random_transforms_without_a_batch_form_repeat_and_leave_the_global_generators_alone():
    augment = [
        v2.RandomResize(8, 20),
        v2.RandomHorizontalFlip(),
        v2.RandomResizedCrop((12, 16)),
        v2.RandomPerspective(),
    ]
    images, state = served(augment)[0], torch.get_rng_state()
    assert_identical(served(augment, num_workers=1)[0], images)
    served([])
    assert_identical(torch.get_rng_state(), state)


class Shifted(BatchTransform):
    def __init__(self):
        super().__init__()
        self.register_buffer("step", torch.tensor(1))

    def forward(self, images, labels, generator):
        assert images.dtype == (torch.uint8 if self.takes_uint8 else torch.float32)
        assert generator.device.type == "cpu"
        return images.zero_(), (labels + self.step) % 4


@pytest.mark.parametrize("takes_uint8", [False, True])
def test_a_users_class_may_change_its_arguments_and_the_labels(takes_uint8):
    transform, before = Shifted(), PHOTOS.clone()
    transform.takes_uint8 = takes_uint8
    images, labels, notices = served([v2.RandomApply([transform], 0.5)])
    is_black = images.flatten(1).amax(1) == 0
    assert 0 < is_black.sum() < 24
    assert_identical(labels, (LABELS + is_black) % 4)
    assert_identical(PHOTOS, before)
    assert not notices


class Careless(BatchTransform):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def test_a_draw_from_a_global_generator_is_pointed_out():
    noisy = Careless(lambda images, labels, generator: (images * torch.rand(()), labels))
    assert "Careless draws from a global generator" in served([noisy])[2][0]


@pytest.mark.parametrize(
    ("augment", "options", "message"),
    [
        ("trivialaugment", {}, "`augment` must be"),
        (0.5, {}, "`augment` must be"),
        ({"flip": True}, {}, "`augment` must be"),
        ([v2.RandomHorizontalFlip], {}, "`augment` must be"),
        ([Cutout(2), None], {}, "`augment` must be"),
        ([Cutout(2)], {"train_transforms": v1.ToTensor()}, "Pass one of them"),
        (True, {"train_transforms": v2.Compose([Cutout(2)])}, "belongs in `augment`"),
        ([NORMALIZE], {"normalize": True}, "normalize twice"),
        ([v2.MixUp(num_classes=10)], {}, "the data has 4 classes"),
        ([v2.RandomCrop(32)], {}, "does not fit"),
        ([v2.RandomResize(8, 20)], {}, "End it with a crop"),
        ([v2.RandomResize(8, 20), v2.MixUp()], {}, "cannot be mixed"),
        ([ImageOps.mirror], {}, "failed on a float tensor"),
        ([BatchTransform()], {}, "must define `forward"),
        ([Careless(lambda images, labels, generator: images)], {}, r"must return `\(images, labels\)`"),
        ([Careless(lambda images, labels, generator: (images[:1], labels))], {}, "with 2 images"),
    ],
)
def test_a_bad_augment_is_refused(augment, options, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        served(augment, **options)


def test_a_normalize_in_augment_holds_for_every_split():
    module = data([NORMALIZE])
    assert module.is_normalized
    for loader in (module.train_dataloader(), module.test_dataloader(), DataLoader(module.dataset_train)):
        torch.testing.assert_close(everything(loader)[0], NORMALIZE(PHOTOS / 255))
    with pytest.raises(ValueError, match="normalized twice"):
        trainer().fit(ImageClassifier(small_net(), 4, mean=module.mean, std=module.std), module)


UNSCALED = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32)])


def standardized(image):
    return (image - image.mean()) / (image.std() + 1e-6)


def normalizing(mean):
    return v1.Compose([v1.ToTensor(), v1.Normalize([mean], [0.25])])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_transforms": UNSCALED}, "`test_transforms` does not"),
        ({"test_transforms": lambda image: UNSCALED(image)}, "test images range from 0 to 255"),
        ({"train_transforms": normalizing(0.5), "test_transforms": normalizing(0.4)}, "the same mean and std"),
        ({"augment": [lambda image: 2 * image - 1]}, "train images range from -1 to 1"),
        ({"augment": [lambda image: image - 0.5]}, "train images range from -0.5"),
        ({"augment": [lambda image: image / 255]}, "train images range from 0 to 0.00392"),
        ({"augment": [lambda image: image - 0.3, v2.RandomCrop((12, 16), 2)]}, "train images range from -0.3"),
        ({"augment": [lambda image: image / 2]}, "train images range from 0 to 0.5"),
        ({"train_transforms": v2.Resize(24)}, r"size \(3, 24, 32\), but the test"),
        ({"augment": [standardized]}, "train images range from -0.4"),
        ({"augment": [lambda image: NORMALIZE(image), NORMALIZE]}, "train images range from -2"),
        ({"augment": [NORMALIZE, v2.RandomAutocontrast(1)]}, "train images range"),
        ({"augment": [v2.RandomApply([NORMALIZE])]}, "inside a RandomApply"),
        ({"test_transforms": v2.Compose([v1.ToTensor(), NORMALIZE, NORMALIZE])}, "normalize twice"),
        ({"test_images": PHOTOS / 255 / 255}, "but the test images only"),
        ({"augment": [v2.Grayscale()]}, r"size \(1, 12, 16\), but the test"),
        ({"augment": [lambda image: image[:, ::2]]}, r"size \(3, 6, 16\), but the test"),
        ({"augment": [v2.Pad(2, padding_mode="reflect")]}, r"size \(3, 16, 20\), but the test"),
    ],
)
@pytest.mark.filterwarnings("ignore:Not all of")
def test_splits_that_would_differ_in_range_or_size_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        data(**{"augment": False, **options}).test_dataloader()


@pytest.mark.parametrize(
    "options",
    [
        {"augment": [v2.GaussianNoise(sigma=1, clip=False), v2.RandomErasing(1, value="random")]},
        {"augment": [v2.RandomInvert(0.9), v2.ColorJitter(0.9, 0.9), Cutout(12), v2.MixUp(), NORMALIZE]},
        {"augment": [lambda image: image * torch.rand(()) ** 8]},
        {"augment": [standardized], "test_transforms": v1.Compose([v1.ToTensor(), standardized])},
        {"augment": [v2.RandomResizedCrop(8)], "test_transforms": v2.Resize(10)},
        {"train_transforms": v2.RandomCrop(8), "test_transforms": v2.Identity()},
    ],
)
@pytest.mark.filterwarnings("ignore:Not all of")
def test_strong_augmentation_and_evaluation_of_ones_own_are_let_through(options):
    module = data(**{"augment": False, **options})
    assert [len(everything(loader)[0]) for loader in (module.train_dataloader(), module.test_dataloader())] == [24, 24]


@pytest.mark.parametrize(
    ("augment", "evaluation"),
    [
        (UNSCALED, None),
        ([v2.PILToTensor(), v2.ToDtype(torch.float32), v2.Normalize([120.0] * 3, [70.0] * 3)], None),
        ([v2.Resize(24)], None),
        ([v2.Resize((24, 24), v2.InterpolationMode.NEAREST_EXACT), NORMALIZE], None),
        ([v2.CenterCrop(8), v2.Pad(1)], [v2.CenterCrop(10)]),
        ([v2.Pad(2)], None),
        ([v2.RandomCrop(8, 2, padding_mode="reflect")], [v2.CenterCrop(8)]),
        ([v2.Resize(24), v2.RandomCrop(20)], [v2.Resize(24), v2.CenterCrop(20)]),
        ([v1.RandomResizedCrop(24), v2.RandomHorizontalFlip()], [v2.Resize(24), v2.CenterCrop(24)]),
    ],
)
def test_evaluation_gets_the_size_and_range_of_training(augment, evaluation):
    steps = evaluation or getattr(augment, "transforms", augment)
    is_in_levels = any(isinstance(each, v2.ToDtype) for each in steps)
    expected = v2.Compose(steps)(PHOTOS if is_in_levels else PHOTOS / 255).as_subclass(torch.Tensor)
    module, model = data(augment), ImageClassifier(small_net(), 4)
    torch.testing.assert_close(everything(module.test_dataloader())[0], expected, atol=0.02, rtol=0)
    assert everything(module.train_dataloader())[0].shape == expected.shape
    assert everything(data(augment, eval_crops=5).test_dataloader())[0].shape == (24, 5, *expected.shape[1:])
    trainer(max_steps=1).fit(model, module)
    assert_identical(model.prepare(v1.functional.to_pil_image(PHOTOS[0])), module.dataset_test[0][0])


@pytest.mark.filterwarnings("ignore:The network was trained on")
def test_a_network_is_scored_at_its_size_without_its_augmentation():
    model = ImageClassifier(small_net(), 4)
    trainer(max_steps=1).fit(model, trained := data([v2.RandomResizedCrop(20)]))
    assert trainer().test(model, data(False), verbose=False) == trainer().test(model, trained, verbose=False)


@pytest.mark.parametrize("attack", [None, FGSM(0.03), PGD(0.03, 0.015, 2, random_start=False)], ids=str)
def test_soft_labels_train_as_in_a_plain_loop(attack):
    class Record(Callback):
        def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
            seen.append(batch)

    seen, net = [], small_net()
    twin = pickle.loads(pickle.dumps(net))
    model = ImageClassifier(net, 4, optimizer=sgd, attack=attack, label_smoothing=0.1)
    trainer(Record()).fit(model, data([v2.RandomChoice([v2.MixUp(), v2.CutMix()])]))
    optimizer = sgd(twin.parameters())
    for images, labels in seen:
        assert 0 < labels.amax(1).min() < 1
        attacked = images
        for _ in range(attack.steps if isinstance(attack, PGD) else bool(attack)):
            attacked = attacked.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(-(labels * twin.eval()(attacked).log_softmax(1)).sum(), attacked)
            step = attack.step_size if isinstance(attack, PGD) else 0.03
            attacked = (attacked + step * gradient.sign()).clamp(0, 1).detach()
        optimizer.zero_grad()
        (-((0.9 * labels + 0.025) * functional.log_softmax(twin.train()(attacked), 1)).sum(1).mean()).backward()
        optimizer.step()
    torch.testing.assert_close(snapshot(net), snapshot(twin))


def test_show_batch_shows_the_augmented_images_and_both_labels():
    names = ["$x^$", "b", "c", "d"]
    figure = data([v2.Grayscale(3), v2.MixUp(alpha=50), NORMALIZE], class_names=names).show_batch(max_images=8)
    figure.savefig("batch.png")
    assert all(np.ptp(ax.images[0].get_array(), axis=2).max() < 1e-5 for ax in figure.axes)
    shares = [[int(line.split("%")[0]) for line in ax.get_title().splitlines()] for ax in figure.axes]
    assert all(sum(each) == 100 for each in shares)
    assert max(map(len, shares)) == 2
    assert any("$x^$" in ax.get_title() for ax in figure.axes)


CONFIG = """
data:
  class_path: DigitsDataModule
  init_args:
    augment:
      - class_path: torchvision.transforms.v2.RandomCrop
        init_args: {size: 8, padding: 1, padding_mode: reflect}
      - class_path: torchvision.transforms.RandomRotation
        init_args: {degrees: 10, interpolation: BILINEAR}
      - torchvision.transforms.v2.TrivialAugmentWide
      - class_path: torchvision.transforms.v2.RandomApply
        init_args:
          transforms:
            - {class_path: lightning_utils.data.Cutout, init_args: {size: 3}}
      - class_path: torchvision.transforms.v2.MixUp
        init_args: {alpha: 0.2}
model: {net: {class_path: ConvNet, init_args: {width: 2}}}
trainer: {max_steps: 2, accelerator: cpu, enable_progress_bar: false}
"""


def test_augment_from_yaml_and_from_the_saved_config(monkeypatch):
    def first_batch(config):
        main(["fit", "--config", config])
        return seen[-2]

    seen, step = [], ImageClassifier.training_step
    monkeypatch.setattr(ImageClassifier, "training_step", lambda *args: seen.append(args[1]) or step(*args))
    Path("run.yaml").write_text(CONFIG)
    batch = first_batch("run.yaml")
    assert batch[1].shape == (32, 10)
    assert_identical(first_batch("lightning_logs/version_0/config.yaml"), batch)
