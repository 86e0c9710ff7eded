"""Data that is already in memory."""

from dataclasses import KW_ONLY, dataclass
from os import PathLike
from typing import Any

import numpy as np
from torch import Tensor

from lightning_utils._common.errors import UsageError
from lightning_utils.data.base import ImageDataModule
from lightning_utils.data.facts import Facts
from lightning_utils.data.sets.given_names import GivenClassNames
from lightning_utils.data.sources.contents import Contents, Samples


@dataclass(eq=False, repr=False)
class TensorDataModule(ImageDataModule):
    """Your own arrays or tensors. `mean` and `std` are measured on the training split.

    Args:
        images: NCHW, NHWC or NHW; integers from 0 to 255, or floats in [0, 1].
        labels: Integers from 0, or class names.
        val_images: A validation set of your own.
        val_labels: Its labels.
        test_images: A test set of your own.
        test_labels: Its labels.
        class_names: A name for each label.
        test_split: The fraction or the count to hold out for testing, if there are no `test_images`.
        data_dir: Not used.

    >>> import torch
    >>> data = TensorDataModule(torch.rand(50, 28, 28), ["yes", "no"] * 25)
    >>> data.dims, data.class_names
    ((1, 28, 28), ['no', 'yes'])
    """

    images: Any
    labels: Any
    _: KW_ONLY
    val_images: Any = None
    val_labels: Any = None
    test_images: Any = None
    test_labels: Any = None
    class_names: Any = GivenClassNames()  # noqa: RUF009
    test_split: int | float = 0.2
    data_dir: str | PathLike = "data"

    facts = Facts("tensors")

    def __post_init__(self) -> None:
        self._given_names: list[str] | None
        super().__post_init__()
        self.prepare_data()

    def read(self) -> Contents:
        train, val, test = (self._samples(prefix) for prefix in ("", "val_", "test_"))
        for name, other in (("images", train), ("test_images", test)):
            if val is not None and other is not None and np.shares_memory(val.images, other.images):
                raise UsageError(f"`val_images` and `{name}` overlap in memory. Keep each image in one split.")
        return Contents(train=train, val=val, test=test, class_names=self._given_names)

    def _samples(self, prefix: str) -> Samples | None:
        images, labels = getattr(self, f"{prefix}images"), getattr(self, f"{prefix}labels")
        if (images is None) != (labels is None):
            raise UsageError(f"Pass both `{prefix}images` and `{prefix}labels`, or neither.")
        if images is None:
            return None
        images = images.detach().cpu() if isinstance(images, Tensor) else np.asarray(images)
        if images.ndim and len(images) != len(labels):
            raise UsageError(f"There are {len(images)} `{prefix}images` but {len(labels)} `{prefix}labels`.")
        return Samples(images, labels)
