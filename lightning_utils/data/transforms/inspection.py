"""Look into the transforms that a user has passed."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import nn

from lightning_utils._common.errors import UsageError
from lightning_utils.data.pixels import Statistics
from lightning_utils.data.transforms.base import BatchTransform
from lightning_utils.data.transforms.usual import UsualAugmentation


def walk(transform: object) -> Iterator[object]:
    """`transform`, and all that it holds if it is a list, a `Compose` or a module."""
    yield transform
    inner = transform if isinstance(transform, Sequence) else getattr(transform, "transforms", None)
    if inner is None and isinstance(transform, nn.Module):
        inner = transform.children()
    if inner is not None and not isinstance(transform, str):
        for each in inner:
            yield from walk(each)


def normalization_in(transform: object, option: str = "transform") -> Statistics | None:
    """The mean and std by which `transform` normalizes pixels in [0, 1], as far as torchvision's classes in it tell.

    A conversion to floats that does not scale leaves levels of 255, which is a normalization too.
    """
    if isinstance(transform, UsualAugmentation | None) or (isinstance(transform, Sequence) and not transform):
        return None
    from torchvision import transforms as v1
    from torchvision.transforms import v2  # slow to import, and needed only with transforms

    found: Statistics | None = None
    has_bytes, unit = True, 1.0
    conversions = v1.ToTensor | v2.ToTensor | v1.ConvertImageDtype | v2.ConvertImageDtype
    for each in walk(transform):
        is_torchvisions = type(each).__module__.startswith("torchvision.")
        if isinstance(each, v1.RandomApply | v2.RandomApply | v1.RandomChoice | v2.RandomChoice):
            if any(isinstance(inner, v1.Normalize | v2.Normalize) for inner in walk(each)):
                raise UsageError(f"`{option}` has a Normalize inside a {type(each).__name__}. Move it behind that.")
        elif isinstance(each, v1.Normalize | v2.Normalize):
            if found is not None:
                raise UsageError(f"`{option}` would normalize twice, since it has a second Normalize. Drop one.")
            found = (np.ravel(each.mean) / unit).tolist(), (np.ravel(each.std) / unit).tolist()
        elif isinstance(each, v2.ToDtype) and each.dtype == torch.float32 and not each.scale:
            has_bytes, unit = False, 255.0 if has_bytes and found is None else unit
        elif isinstance(each, conversions | v2.ToDtype | v1.Lambda | v2.Lambda):
            has_bytes = False
        elif callable(each) and not (isinstance(each, nn.Sequential) or is_torchvisions):
            has_bytes = has_bytes and isinstance(each, BatchTransform)
    return found or (None if unit == 1 else ([0.0], [1 / unit]))
