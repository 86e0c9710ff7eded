"""How a run's test images become the network's input, in the plain values of a file's description."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import functional

from lightning_utils._common.errors import UsageError, WrongTypeError
from lightning_utils._common.plain import plain
from lightning_utils.checkpoints.description import Preparation
from lightning_utils.data.facts import Facts
from lightning_utils.data.pixels import Statistics, normalize_, to_float
from lightning_utils.data.serving import evaluation_normalization
from lightning_utils.data.sources.decoding import Decoding, Remarks
from lightning_utils.data.transforms.inspection import find_normalization


def preparation_of(module: Any, class_names: list[str] | None = None) -> Preparation:
    """That of a DataModule."""
    facts, normalization = module.facts, evaluation_normalization(module, "test")
    statistics = normalization or find_normalization(module.test_transforms)
    return Preparation(
        class_names=class_names or [str(name) for name in module.class_names],
        is_normalized=bool(module.is_normalized),
        statistics=_as_lists(statistics),
        dims=[int(size) for size in module.dims],
        decoding={name: plain(getattr(facts, name)) for name in ("cache_size", "exif", "background", "bits")},
        normalization=_as_lists(normalization),
        eval_crops=int(module.eval_crops),
        test_transforms=printed(module.test_transforms),
    )


def _as_lists(statistics: Statistics | None) -> list[list[float]] | None:
    return statistics and [np.ravel(each).tolist() for each in statistics]


def facts_of(preparation: Preparation) -> Facts:
    """The Facts of a dataset whose images are prepared in this way."""
    assert preparation.dims is not None
    mean, std = map(tuple, preparation.normalization) if preparation.normalization else (None, None)
    decoding: dict[str, Any] = {
        name: tuple(x) if isinstance(x, list) else x for name, x in preparation.decoding.items()
    }
    (channels, height, width), names = preparation.dims, preparation.class_names
    return Facts(
        "images", channels=channels, image_size=(height, width), class_names=names, mean=mean, std=std, **decoding
    )


def prepared(image: Image.Image, preparation: Preparation | None) -> Tensor:
    """One image as a test split serves it. Of several views, it is the plain one."""
    if not isinstance(image, Image.Image):
        raise WrongTypeError(f"`prepare` takes one of Pillow's images, as from `Image.open`, got {image!r:.80}.")
    if preparation is None or preparation.dims is None:
        raise UsageError(
            "This model does not know how its images were prepared. It learns that from a `fit` on one of our "
            "DataModules, or from a file of such a run with release 0.2 or later."
        )
    if preparation.test_transforms is not None:
        raise UsageError(
            f"The test images went through {preparation.test_transforms}, which is code. Apply it yourself."
        )
    if preparation.dims[0] not in (1, 3):
        raise UsageError(f"The model is for images of {preparation.dims[0]} channels, which no image file gives.")
    decoding = Decoding.of(facts_of(preparation), preparation.dims[0], image.size)
    pixels = torch.frombuffer(bytearray(decoding.pixels(image, "the image", Remarks())), dtype=torch.uint8)
    pixels = to_float(functional.center_crop(pixels.view(decoding.dims), preparation.dims[1:]).contiguous())
    return pixels if preparation.normalization is None else normalize_(pixels, preparation.normalization)  # type: ignore[arg-type]


def printed(transform: Callable | None) -> str | None:
    """A transform as it prints, without the addresses that change from run to run."""
    return None if transform is None else re.sub(r" at 0x[0-9a-fA-F]+", "", " ".join(repr(transform).split()))
