"""A user's `augment`, ready to make batches."""

import copy
import itertools
import zlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_utils._common.devices import to_device
from lightning_utils._common.errors import UsageError, warn
from lightning_utils.data.transforms.base import BatchTransform
from lightning_utils.data.transforms.containers import Images, run
from lightning_utils.data.transforms.per_image import PerImage
from lightning_utils.data.transforms.spatial import Crop
from lightning_utils.data.transforms.views import Sizing


class Pipeline:
    """Runs batch transforms in turn, each on a stream of random numbers of its own.

    `sizing` gives evaluation the size that they give training, if that is another than the dataset's and they tell how.
    """

    def __init__(self, steps: Sequence[BatchTransform], sizing: Sizing | None = None) -> None:
        self.steps, self.sizing = list(steps), sizing

    @classmethod
    def of(cls, transforms: object, sample: Tensor, num_classes: int, size: tuple[int, int]) -> "Pipeline":
        """The batch form of `transforms`, for images like `sample`.

        If those are kept larger than `size`, and no transform changes their size, a random crop comes first.
        """
        from lightning_utils.data.transforms.translation import Translation  # torchvision's v2 is slow to import

        translation = Translation(transforms, sample, num_classes)
        if translation.notices:
            warn(
                f"Not all of `augment` has a batch form: {'; '.join(translation.notices)}. That is slower, and "
                "`num_workers` may help. A function of your own is fastest as a BatchTransform."
            )
        needs_crop = sample.shape[1:] == translation.sample.shape[1:] != size
        keeps_the_size = needs_crop or translation.sample.shape[1:] == size
        steps = [Crop(size), *translation.steps] if needs_crop else translation.steps
        return cls(steps, None if keeps_the_size else translation.sizing)

    @property
    def needs_cpu(self) -> bool:
        """Whether a step runs image by image."""
        return any(isinstance(inner, PerImage) for step in self.steps for inner in step.modules())

    def on(self, device: torch.device) -> "Pipeline":
        """A copy whose steps have their tensors on `device`."""
        return Pipeline([step.to(device) for step in copy.deepcopy(self.steps)])

    def __call__(self, images: Tensor, rows: np.ndarray, labels: Tensor, draws: np.ndarray) -> tuple[Tensor, Tensor]:
        """Augment `images[rows]`. The first image's `draws` seed the generators, so that each batch has its own."""
        batch: Images
        key, steps = draws[0].tobytes(), self.steps
        generators = (torch.Generator().manual_seed(zlib.crc32(key, stream)) for stream in itertools.count())
        if steps and isinstance(first := steps[0], Crop) and first.is_shift(images):
            batch, steps = first.shifted(images, rows, next(generators)), steps[1:]
        else:
            batch = images.index_select(0, to_device(rows, images.device))
        with torch.no_grad():
            for step in steps:
                batch, labels = run(step, batch, labels, next(generators))
        if isinstance(batch, list):
            sizes = sorted({tuple(image.shape) for image in batch})
            raise UsageError(
                f"`augment` leaves images of the shapes {sizes[0]} and {sizes[-1]}. End it with a crop or a resize."
            )
        return batch.contiguous(), labels
