import itertools

import numpy as np
import pytest
import scipy.stats
import torch
from torchvision import transforms
from torchvision.transforms import functional

from lightning_utils import TensorDataModule
from lightning_utils.data import Facts
from lightning_utils.data.transforms.kernels.crops import mirror_, shift
from lightning_utils.data.transforms.kernels.warps import inverse_maps, warp
from lightning_utils.data.transforms.usual import UsualAugmentation
from tests.data.formats import noise
from tests.helpers import assert_identical


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 7, 10)])
@pytest.mark.parametrize("flips", [(False, True), (True,), (False,)])
@pytest.mark.parametrize("used", [[0, 4, 2], [1, 2, 3]], ids=["at the ends", "inside"])
def test_every_offset_and_flip(shape, flips, used):
    images = torch.from_numpy(noise(5, *shape))
    top, left, flip = map(np.array, zip(*itertools.product(range(9), range(9), flips), strict=True))
    rows = np.resize(used, len(top))
    for image, row, y, x, mirrored in zip(
        mirror_(shift(images, rows, 4, top, left), flip), rows, top, left, flip, strict=True
    ):
        expected = functional.crop(functional.pad(images[row], 4), y, x, *shape[1:])
        assert_identical(image, functional.hflip(expected) if mirrored else expected)


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 9, 14)])
def test_rotation(shape):
    images, angles = torch.from_numpy(noise(100, *shape)), np.append(np.random.RandomState(0).uniform(-15, 15, 99), 0)
    expected = torch.stack(
        [functional.rotate(image, float(angle)) for image, angle in zip(images, angles, strict=True)]
    )
    # A source within rounding of the border between two pixels may go either way.
    assert (warp(images, inverse_maps(-angles)) != expected).float().mean() < 1e-4


def test_the_distribution_is_torchvisions():
    ramp = torch.arange(32, dtype=torch.uint8) * 8
    image, count = (
        torch.stack([ramp.expand(32, 32), ramp[:, None].expand(32, 32), torch.full((32, 32), 255)]).byte(),
        1500,
    )

    class Usual(TensorDataModule):
        facts = Facts("ramp", augmentation=UsualAugmentation(4, True, 15))

    data = Usual(image.expand(count, -1, -1, -1), np.zeros(count), val_split=0, test_split=0, batch_size=count)
    split, (batched, _) = data.dataset_train, next(iter(data.train_dataloader()))
    steps = [
        transforms.RandomCrop(32, 4),
        transforms.RandomHorizontalFlip(),
        transforms.RandomRotation(15),
        transforms.ToTensor(),
    ]
    theirs = torch.stack([transforms.Compose(steps)(functional.to_pil_image(image)) for _ in range(count)])

    def traces(batch):  # of both offsets, the flip, the angle, and all together
        across = batch[:, :, 16, 24] - batch[:, :, 16, 8]
        return [batch[:, 0, 16, 16], batch[:, 1, 16, 16], across[:, 0], across[:, 1], batch[:, 2].mean((1, 2))]

    for ours in (batched, torch.stack([split[i][0] for i in range(count)])):
        for a, b in zip(traces(ours), traces(theirs), strict=True):
            assert scipy.stats.ks_2samp(a.mul(255).round(), b.mul(255).round(), method="asymp").pvalue > 1e-3
