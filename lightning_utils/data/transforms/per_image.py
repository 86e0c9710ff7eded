"""Run a transform that has no batch form."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Generator, Tensor
from torchvision.transforms import functional

from lightning_utils._common.errors import WrongTypeError
from lightning_utils.data.pixels import to_bytes, to_float
from lightning_utils.data.transforms.base import BatchTransform, integers_below
from lightning_utils.data.transforms.containers import stacked

Form = Literal["PIL image", "array", "uint8 tensor", "float tensor"]


@contextmanager
def borrowed_generators(seed: int = 0) -> Iterator[None]:
    """Seed the global generators, which are all that a per-image transform knows, and put them back afterwards."""
    before = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        seed_generators(seed)
        yield
    finally:  # which Lightning's `isolate_rng` lacks
        torch.set_rng_state(before[0])
        np.random.set_state(before[1])
        random.setstate(before[2])


def seed_generators(seed: int) -> None:
    """Seed torch's, NumPy's and Python's global generators."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed ^ 0x9E3779B9)  # the same seed would give torch's numbers again
    random.seed(seed)


def generator_states() -> tuple[object, ...]:
    """A value that changes whenever something draws from one of the global generators."""
    return torch.get_rng_state().numpy().tobytes(), repr(np.random.get_state()), random.getstate()


def in_form(pixels: Tensor, form: Form) -> Any:
    """One CHW image as a transform expects it."""
    if form == "float tensor":
        return to_float(pixels)
    if form == "array":
        return pixels.permute(1, 2, 0).squeeze(2).numpy()
    return to_bytes(pixels) if form == "uint8 tensor" else functional.to_pil_image(to_bytes(pixels))


def from_any_form(image: object) -> tuple[Tensor, Form]:
    """What a transform has returned as a CHW tensor, and the form that it had."""
    if isinstance(image, Image.Image):
        return functional.pil_to_tensor(
            image if image.mode in ("L", "RGB", "RGBA") else image.convert("RGB")
        ), "PIL image"
    if isinstance(image, np.ndarray) and image.ndim in (2, 3):
        return torch.tensor(np.atleast_3d(image).transpose(2, 0, 1).copy()), "array"
    if isinstance(image, Tensor) and image.ndim == 3:
        return image.as_subclass(Tensor), "uint8 tensor" if image.dtype == torch.uint8 else "float tensor"
    raise WrongTypeError(
        f"A transform must return one image: a PIL image, an HWC array or a CHW tensor. Got {image!r:.80}."
    )


class PerImage(BatchTransform):
    """Calls `function` on each image in turn, which it is given in `form`."""

    takes_uint8 = True

    def __init__(self, function: Callable, form: Form) -> None:
        super().__init__()
        self.function, self.form = function, form

    def forward(self, images: Tensor, labels: Tensor, generator: Generator) -> tuple[Any, Tensor]:
        with borrowed_generators(integers_below(generator, 1, 2**32).item()):
            return stacked([from_any_form(self.function(in_form(image, self.form)))[0] for image in images]), labels


class OneDrawMixing(BatchTransform):
    """Calls a subclass of torchvision's `MixUp` or `CutMix` as torchvision does: once, on the batch and its labels."""

    def __init__(self, function: Callable) -> None:
        super().__init__()
        self.function = function

    def forward(self, images: Tensor, labels: Tensor, generator: Generator) -> tuple[Tensor, Tensor]:
        with borrowed_generators(integers_below(generator, 1, 2**32).item()):
            images, labels = self.function(images, labels)
        return images, labels
