"""How a run's test images become the network's input, in the plain values of a file's description."""

import re
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from lightning_utils._common.errors import UsageError, WrongTypeError
from lightning_utils._common.plain import plain
from lightning_utils.checkpoints.description import Preparation
from lightning_utils.data.facts import Facts
from lightning_utils.data.loading.dataset import ImageSplit
from lightning_utils.data.pixels import Statistics, normalize_, to_float
from lightning_utils.data.sources.gather import pixels_of
from lightning_utils.data.sources.remarks import Remarks
from lightning_utils.data.transforms.views import Sizing, views_of


def preparation_of(
    test: ImageSplit, facts: Facts, dims: Sequence[int], class_names: list[str], sizing: Sizing | None
) -> Preparation:
    """That of a test split. What `facts` leave open is written down as the images have settled it."""
    bits = facts.bits or (16 if test.store.remarks.peak >= 0 else None)
    decoding = {"cache_size": facts.cache_size, "exif": facts.exif is not False, "background": facts.background}
    return Preparation(
        class_names=class_names,
        are_named=test.store.index.are_named,
        is_normalized=test.statistics is not None,
        statistics=_as_lists(test.statistics),
        dims=[int(size) for size in dims],
        decoding=plain({**decoding, "bits": bits}),
        normalization=_as_lists(test.statistics) if test.normalizes else None,
        sizing=None if sizing is None else asdict(sizing),
        eval_crops=int(test.crops),
        test_transforms=printed(test.transform),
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
    pixels = pixels_of(image, "the image", facts_of(preparation), remarks := Remarks())
    remarks.check()
    pixels = to_float(views_of(pixels[None], Sizing(**preparation.sizing or {"crop": preparation.dims[1:]}))[0])
    return pixels if preparation.normalization is None else normalize_(pixels, preparation.normalization)  # type: ignore[arg-type]


def printed(transform: Callable | None) -> str | None:
    """A transform as it prints, without the addresses that change from run to run."""
    return None if transform is None else re.sub(r" at 0x[0-9a-fA-F]+", "", " ".join(repr(transform).split()))
