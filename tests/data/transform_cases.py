"""Every transform that has a batch form, for the suites that all of them must pass."""

import numpy as np
import torch
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

from lightning_utils.data import Cutout

BILINEAR, BICUBIC, NEAREST = InterpolationMode.BILINEAR, InterpolationMode.BICUBIC, InterpolationMode.NEAREST

# Each takes `v1` or `v2`, and keeps the size of 12 x 16 or gives all images one size.
IN_BOTH_VERSIONS = {
    "crop": lambda t: t.RandomCrop((12, 16), padding=3),
    "crop, smaller": lambda t: t.RandomCrop((7, 9)),
    "crop, filled": lambda t: t.RandomCrop((12, 16), padding=(1, 2, 3, 4), fill=1),
    "crop, reflected": lambda t: t.RandomCrop((12, 16), padding=4, padding_mode="reflect"),
    "crop, edge": lambda t: t.RandomCrop(11, padding=(2, 5), padding_mode="edge"),
    "crop, symmetric": lambda t: t.RandomCrop(15, padding=1, pad_if_needed=True, padding_mode="symmetric"),
    "pad": lambda t: t.Pad((1, 2, 3, 0), padding_mode="reflect"),
    "centre crop": lambda t: t.CenterCrop((7, 19)),
    "resize": lambda t: t.Resize(7),
    "resize, bicubic": lambda t: t.Resize((20, 9), BICUBIC),
    "resized crop": lambda t: t.RandomResizedCrop((12, 16)),
    "resized crop, smaller": lambda t: t.RandomResizedCrop(6, (0.5, 1), interpolation=BICUBIC),
    "resized crop, nearest": lambda t: t.RandomResizedCrop(9, interpolation=NEAREST),
    "resized crop, aliased": lambda t: t.RandomResizedCrop(5, antialias=False),
    "resized crop, large": lambda t: t.RandomResizedCrop((8, 100)),
    "resized crop, seldom fits": lambda t: t.RandomResizedCrop(8, (0.5, 1), (3, 4)),
    "flip": lambda t: t.RandomHorizontalFlip(0.3),
    "flip, vertical": lambda t: t.RandomVerticalFlip(),
    "rotation": lambda t: t.RandomRotation((-10, 70)),
    "rotation, bilinear": lambda t: t.RandomRotation(40, BILINEAR, center=[3, 4], fill=1),
    "affine": lambda t: t.RandomAffine((-5, 30), (0.1, 0.3), (0.7, 1.2), (-20, 5, 0, 15), fill=1),
    "affine, bilinear": lambda t: t.RandomAffine(10, shear=20, interpolation=BILINEAR, center=[10, 2]),
    "jitter": lambda t: t.ColorJitter(0.5, 0.6, 0.7, 0.2),
    "jitter, hue": lambda t: t.ColorJitter(hue=(-0.1, 0.5)),
    "grey": lambda t: t.Grayscale(3),
    "grey, sometimes": lambda t: t.RandomGrayscale(0.4),
    "invert": lambda t: t.RandomInvert(0.2),
    "posterize": lambda t: t.RandomPosterize(2),
    "solarize": lambda t: t.RandomSolarize(0.6),
    "sharpness": lambda t: t.RandomAdjustSharpness(2.5),
    "autocontrast": lambda t: t.RandomAutocontrast(),
    "equalize": lambda t: t.RandomEqualize(0.7),
    "blur": lambda t: t.GaussianBlur((5, 3), (0.3, 2)),
    "erasing": lambda t: t.RandomErasing(0.7),
    "erasing, colour": lambda t: t.RandomErasing(1, value=(0.1, 0.2, 0.9)),
    "erasing, noise": lambda t: t.RandomErasing(value="random"),
    "AutoAugment": lambda t: t.AutoAugment(v1.AutoAugmentPolicy.SVHN),
    "AutoAugment, ImageNet": lambda t: t.AutoAugment(fill=1),
    "RandAugment": lambda t: t.RandAugment(3, 19),
    "TrivialAugment": lambda t: t.TrivialAugmentWide(),
    "TrivialAugment, bilinear": lambda t: t.TrivialAugmentWide(7, BILINEAR),
    "normalize": lambda t: t.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.4]),
    "apply": lambda t: t.RandomApply([t.RandomRotation(30), t.RandomInvert(0.8)], 0.3),
    "choice": lambda t: t.RandomChoice(
        [t.RandomInvert(1), t.Compose([t.Grayscale(3), t.RandomVerticalFlip()])], [1, 3]
    ),
}
EVERY_TRANSFORM = {
    **IN_BOTH_VERSIONS,
    "noise": lambda t: v2.GaussianNoise(0.05, 0.2),
    "mixup": lambda t: v2.MixUp(alpha=0.4, num_classes=4),
    "CutMix": lambda t: v2.CutMix(alpha=2.0, num_classes=4),
    "mixing, sometimes": lambda t: v2.RandomApply([v2.RandomChoice([v2.MixUp(), v2.CutMix()])]),
    "Cutout": lambda t: Cutout(5),
}


def photos(count, height, width, seed=0):
    """Smooth images with some grain, which use only a part of the range."""
    generator = np.random.RandomState(seed)
    coarse = torch.from_numpy(generator.uniform(20, 220, (count, 3, 3, 4)))
    smooth = torch.nn.functional.interpolate(coarse, (height, width), mode="bilinear")
    return (smooth + torch.from_numpy(generator.uniform(-15, 15, smooth.shape))).byte()
