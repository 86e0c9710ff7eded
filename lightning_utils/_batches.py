"""What a batch holds."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

_IMAGE_KEYS = ("image", "images", "pixel_values", "input", "inputs", "x")
_LABEL_KEYS = ("label", "labels", "target", "targets", "y")


class CropBatch(tuple):
    """A batch whose images are `(N, crops, C, H, W)`. By their shape alone they could be videos."""

    @property
    def plain_images(self) -> Tensor:
        """The crop of each image that is neither shifted nor mirrored."""
        return self[0][:, 0 if self[0].shape[1] == 2 else 4]


def images_and_labels(batch: Any, user: str) -> tuple[Tensor, Tensor]:
    """One view of each image of a batch of any usual form, and the labels. `user` is named in the error."""
    pair: Sequence[Any] = ()
    if isinstance(batch, CropBatch):
        pair = batch.plain_images, batch[1]
    elif isinstance(batch, Mapping):
        pair = [next((batch[key] for key in keys if key in batch), None) for keys in (_IMAGE_KEYS, _LABEL_KEYS)]
    elif isinstance(batch, Sequence):
        pair = batch[:2]
    if len(pair) != 2 or not all(isinstance(item, Tensor) for item in pair):
        raise TypeError(
            f"{user} needs batches of (images, labels), or dicts with one of {_IMAGE_KEYS} "
            f"and one of {_LABEL_KEYS}, got a {type(batch).__name__} without them."
        )
    return pair[0], pair[1]
