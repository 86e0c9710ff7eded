"""What every batch form promises: torchvision's pixels, torchvision's distribution, and repeatable batches."""

import math
import pickle
import warnings

import numpy as np
import pytest
import scipy.stats
import torch
from lightning.pytorch import seed_everything
from torchvision import transforms as v1
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from lightning_utils import TensorDataModule
from lightning_utils.data import Cutout
from lightning_utils.data.pixels import to_float
from lightning_utils.data.transforms import policies
from lightning_utils.data.transforms.containers import run
from lightning_utils.data.transforms.translation import Translation
from tests.data.test_contract import everything
from tests.data.transform_cases import EVERY_TRANSFORM, IN_BOTH_VERSIONS, photos
from tests.helpers import assert_identical

AS_BYTES, AS_FLOATS = [v2.ToImage()], [v2.ToDtype(torch.float32, scale=True)]
FLOATS_ONLY = ("erasing, colour", "erasing, noise", "normalize", "noise")
WITHOUT_PARAMETERS = ("apply", "choice", "mixup", "CutMix", "mixing, sometimes")


def batch_form(transforms, images):
    translation = Translation(transforms, images[0], 4)
    assert not translation.notices
    (step,) = translation.steps
    return step


def by_torchvision(t, image, drawn):
    """What torchvision's transform `t` makes of one image with the parameters that were drawn for it."""
    if "chosen" in drawn:
        t = pickle.loads(pickle.dumps(t))
        t.p = float(drawn["chosen"])
        return t(image)
    if isinstance(t, v2.RandomCrop):
        params = t.make_params([image]) | drawn | {"needs_crop": True}
    elif isinstance(t, v2.RandomRotation):
        params = {"angle": -drawn["angle"]}
    elif isinstance(t, v2.GaussianBlur):
        params = {"sigma": [drawn["sigma"]] * 2}
    elif isinstance(t, v2.RandomResizedCrop | v2.RandomAffine):
        params = drawn
    else:
        return by_hand(t, image, drawn)
    return t.transform(image, params)


def by_hand(t, image, drawn):
    if isinstance(t, v2.ColorJitter):
        present = [name for name in ("brightness", "contrast", "saturation", "hue") if getattr(t, name)]
        for turn in drawn["order"]:
            image = getattr(F, f"adjust_{present[turn]}")(image, drawn["amounts"][turn])
        return image
    if isinstance(t, v2.RandomErasing):
        y, x, h, w = (drawn[key] for key in ("top", "left", "height", "width"))
        value = (
            torch.tensor(drawn["noise"])[:, y : y + h, x : x + w]
            if t.value is None
            else torch.tensor(t.value).view(-1, 1, 1)
        )
        return F.erase(image, y, x, h, w, value)
    if isinstance(t, Cutout):
        image = image.clone()
        image[:, max(drawn["top"], 0) : drawn["top"] + t.size, max(drawn["left"], 0) : drawn["left"] + t.size] = 0
        return image
    if isinstance(t, v2.GaussianNoise):
        return (image + t.mean + t.sigma * torch.tensor(drawn["noise"])).clamp(0, 1)
    for operation, magnitude in zip(drawn.get("operations", ()), drawn.get("magnitudes", ()), strict=True):
        magnitude = torch.tensor(magnitude).float().item()
        image = t._apply_image_or_video_transform(image, policies.NAMES[operation], magnitude, t.interpolation, t._fill)
    return image if "operations" in drawn else t(image)


def allowance(case):
    """By how many levels of 255 a pixel may differ, and the share of pixels that may differ by more."""
    if any(word in case for word in ("Augment", "rotation", "affine")):
        return 1 + 2 * ("Augment" in case), 0.004  # a source midway between two pixels may go either way
    if case == "jitter":
        return 3, 0  # a level that is rounded otherwise is amplified by the steps that follow
    return int(any(word in case for word in ("resize", "jitter", "sharpness", "blur"))), 0


@pytest.mark.parametrize(
    ("case", "form"),
    [
        (case, form)
        for case in EVERY_TRANSFORM
        for form in (["floats"] if case in FLOATS_ONLY else ["bytes", "floats", "grey"])
        if case not in WITHOUT_PARAMETERS
    ],
)
def test_the_pixels_are_torchvisions(case, form):
    transform, images = EVERY_TRANSFORM[case](v2), photos(150, 12, 16) if "equalize" not in case else photos(30, 24, 32)
    if case == "solarize" and form != "floats":
        transform.threshold = 140
    images = to_float(images) if form == "floats" else images[:, :1].contiguous() if form == "grey" else images
    step = batch_form([*(AS_FLOATS if form == "floats" else AS_BYTES), transform], images)
    drawn = step._draw(images.shape, torch.Generator().manual_seed(0))
    ours = step._render(images.clone(), **drawn)
    each = [{key: value[i].tolist() for key, value in drawn.items() if value is not None} for i in range(len(images))]
    theirs = torch.stack([by_torchvision(transform, *pair) for pair in zip(images, each, strict=True)])
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    levels, share = allowance(case)
    levels = 0 if form == "floats" else levels
    assert ((to_float(ours) - to_float(theirs)).abs() > levels / 255 + 2e-5).float().mean() <= share


def traces(images):
    """Numbers for each image that change with its colours and with its geometry."""
    flat = to_float(images).flatten(1).double()
    directions = torch.randn(flat.shape[1], 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return torch.cat([flat.mean(1, True), flat.std(1, keepdim=True), flat @ directions / math.sqrt(flat.shape[1])], 1).T


def assert_alike(ours, theirs, slack=0.004):
    """A Kolmogorov-Smirnov test, blind to differences within `slack`, which rounding causes."""
    for one, other in zip(ours.numpy(), theirs.numpy(), strict=True):
        for low, high in ((one, other), (other, one)):
            assert scipy.stats.ks_2samp(low - slack, high + slack, "less", method="asymp").pvalue > 1e-4


@pytest.mark.parametrize(
    ("case", "api"), [*((case, api) for case in IN_BOTH_VERSIONS for api in ("v1", "v2")), ("noise", "v2")]
)
def test_the_distribution_is_torchvisions(case, api):
    transform, image, count = (
        EVERY_TRANSFORM[case]({"v1": v1, "v2": v2}[api]),
        photos(1, 24, 32 if "equalize" in case else 16)[0],
        500,
    )
    image = image if "equalize" in case else image[:, ::2].contiguous()
    is_float = case in FLOATS_ONLY or case == "solarize"
    image = to_float(image) if is_float else image
    images = image.expand(4 * count, -1, -1, -1).clone()
    step = batch_form([*(AS_FLOATS if is_float else AS_BYTES), transform], images)
    ours, _ = run(step, images, torch.zeros(len(images), dtype=torch.long), torch.Generator().manual_seed(1))
    assert_alike(traces(ours), traces(torch.stack([transform(image) for _ in range(count)])))


@pytest.mark.parametrize("case", [case for case in IN_BOTH_VERSIONS if "Augment" in case])
def test_a_policy_draws_torchvisions_operations_and_magnitudes(case, monkeypatch):
    transform, theirs = IN_BOTH_VERSIONS[case](v2), []
    monkeypatch.setattr(
        type(transform), "_apply_image_or_video_transform", lambda _, image, *drawn, **__: theirs.append(drawn) or image
    )
    image = photos(1, 12, 16)
    for _ in range(4000):
        transform(image[0])
    drawn = batch_form([transform], image)._draw((40_000, 3, 12, 16), torch.Generator().manual_seed(0))
    for number, name in enumerate(policies.NAMES):
        ours, expected = drawn["magnitudes"][drawn["operations"] == number], [x for each, x in theirs if each == name]
        if name != "Identity":
            assert len(ours) / 10 == pytest.approx(len(expected), abs=4.5 * math.sqrt(len(expected)))
            assert all(np.abs(ours - magnitude).min() < 1e-4 for magnitude in set(expected))
            assert not expected or np.mean(ours) == pytest.approx(
                np.mean(expected), abs=4.5 * np.std(ours) / math.sqrt(len(expected)) + 1e-4
            )


@pytest.mark.parametrize("case", ["mixup", "CutMix"])
@pytest.mark.parametrize("form", [AS_BYTES, AS_FLOATS], ids=["bytes", "floats"])
def test_mixing(case, form):
    transform, images, labels = EVERY_TRANSFORM[case](v2), photos(2000, 12, 16), torch.arange(2000) % 4
    images = to_float(images) if form is AS_FLOATS else images
    mixed, soft = run(batch_form([*form, transform], images), images.clone(), labels, torch.Generator().manual_seed(0))
    kept, own, other = soft[torch.arange(2000), labels], to_float(images), to_float(images.roll(1, 0))
    torch.testing.assert_close(soft[torch.arange(2000), labels.roll(1)], 1 - kept)
    if case == "mixup":
        torch.testing.assert_close(mixed, kept.view(-1, 1, 1, 1) * own + (1 - kept.view(-1, 1, 1, 1)) * other)
    else:
        box = (to_float(mixed) != own).any(1, keepdim=True)
        assert_identical(to_float(mixed), torch.where(box, other, own))
        torch.testing.assert_close(box.any(2).sum((1, 2)) * box.any(3).sum((1, 2)) / (12 * 16), 1 - kept)
    theirs = torch.stack([transform(own[:2], labels[:2])[1][0, 0] for _ in range(600)])
    assert_alike(kept[None], theirs[None], 1e-5)


def test_cutout_is_centred_on_any_pixel():
    images = torch.ones(4000, 1, 6, 8)
    erased = Cutout(4)(images, None, torch.Generator().manual_seed(0))[0] == 0
    assert images.all()
    # The paper's square reaches from 2 before its middle to 1 after it.
    rows, columns = (torch.tensor([sum(m - 2 <= i < m + 2 for m in range(n)) / n for i in range(n)]) for n in (6, 8))
    torch.testing.assert_close(erased.float().mean((0, 1)), rows[:, None] * columns, atol=0.03, rtol=0)


def two_epochs(augment, workers=0, stop=None):
    seed_everything(3, verbose=False)
    options = {"augment": augment, "num_workers": workers, "batch_size": 8, "val_split": 0, "test_split": 0}
    data = TensorDataModule(photos(20, 12, 16), np.arange(20) % 4, **options)
    loader = data.train_dataloader()
    if stop is None:
        return [*loader, *loader]
    batches = [batch for _, batch in zip(range(stop), loader, strict=False)]
    resumed = pickle.loads(pickle.dumps(data)).train_dataloader()
    resumed.load_state_dict(loader.state_dict())
    return [*batches, *resumed, *resumed]


@pytest.mark.parametrize("case", EVERY_TRANSFORM)
def test_batches_depend_on_no_worker_and_no_resume(case):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Not all of|The train images|.*global generator")
        batches = two_epochs(augment := [EVERY_TRANSFORM[case](v2)])
    assert_identical(two_epochs(augment, stop=2), batches)
    assert_identical(two_epochs(augment, workers=1), batches)
    assert all(images.dtype == torch.float32 and images.is_contiguous() for images, _ in batches)


def test_each_transform_has_a_stream_of_its_own():
    earlier = [v2.RandomCrop((12, 16), 2), v2.RandomHorizontalFlip()]
    plain, extended = (everything(two_epochs(each))[0] for each in (earlier, [*earlier, Cutout(3)]))
    assert_identical(extended, plain * (extended != 0))
    assert_identical(two_epochs(v2.Compose([v2.ToImage(), v1.Compose(earlier)])), two_epochs(earlier))
    twice, never = (everything(two_epochs(each))[0] for each in ([v2.RandomHorizontalFlip()] * 2, []))
    assert 10 < (twice != never).flatten(1).any(1).sum() < 30


def test_a_translation_is_a_share_of_its_own_side():
    images = np.zeros((400, 1, 11, 41), np.uint8)
    images[..., 5, 20] = 255
    augment = [v2.RandomAffine(0, translate=(0.25, 0.25))]
    data = TensorDataModule(images, [0, 1] * 200, augment=augment, val_split=0, test_split=0)
    places = everything(data.train_dataloader())[0].nonzero()[:, 2:]
    assert len(places) == 400
    assert (places - torch.tensor([5, 20])).abs().amax(0).tolist() == [3, 10]
