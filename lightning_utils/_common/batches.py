"""What a batch holds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_utils._common.errors import WrongTypeError

_IMAGE_KEYS = ("image", "images", "pixel_values", "input", "inputs", "x")
_LABEL_KEYS = ("label", "labels", "target", "targets", "y")


class CropBatch(tuple):
    """A batch whose images are `(N, crops, C, H, W)`. By their shape alone they could be videos.

    It passes for a named tuple, whose class DDP and pinning keep when they rebuild a batch.
    """

    def __new__(cls, *items: Any) -> "CropBatch":
        return super().__new__(cls, items)

    def __getnewargs__(self) -> tuple:
        return tuple(self)

    @property
    def _fields(self) -> tuple[str, ...]:
        return ("images", "labels", "indices")[: len(self)]

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))

    @property
    def plain_images(self) -> Tensor:
        """The crop of each image that is neither shifted nor mirrored."""
        # Of two views, the first is the plain one. Of five or ten crops, the fifth is the centre.
        return self[0][:, 0 if self[0].shape[1] == 2 else 4]


@dataclass(frozen=True)
class Served:
    """How a loader of ours serves images: as pixels in [0, 1], and then normalized if there are `statistics`.

    An augmentation's noise may leave that range.
    """

    statistics: tuple[Sequence[float], Sequence[float]] | None


def served_by(loader: Any) -> Served | None:
    """None unless the loader is over a split of one of our DataModules."""
    dataset = getattr(loader, "dataset", None)
    is_ours = any(kind.__module__.startswith("lightning_utils.") for kind in type(dataset).__mro__)
    return Served(dataset.statistics) if is_ours and hasattr(type(dataset), "statistics") else None  # type: ignore[union-attr]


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
        raise WrongTypeError(
            f"{user} needs batches of (images, labels), or dicts with one of {_IMAGE_KEYS} "
            f"and one of {_LABEL_KEYS}, got a {type(batch).__name__} without them."
        )
    return pair[0], pair[1]


def images_of(batch: Any) -> Tensor:
    """The images of a batch of any usual form, with or without labels."""
    if isinstance(batch, Mapping):
        return next((batch[key] for key in _IMAGE_KEYS if key in batch), batch)  # type: ignore[return-value]
    return batch if isinstance(batch, Tensor) else batch[0]


def scores_over_views(score: Callable[[Tensor], Tensor], batch: Any, images: Tensor) -> tuple[Tensor, int]:
    """The scores summed over each image's views, and the number of views. Only a `CropBatch` has more than one."""
    if not isinstance(batch, CropBatch):
        return score(images), 1
    return score(batch[0].flatten(0, 1)).unflatten(0, batch[0].shape[:2]).sum(1), batch[0].shape[1]


def class_names_of(*sources: object, count: int) -> list[str]:
    """The names that the first of these DataModules or datasets has for `count` classes, or else their numbers."""
    for source in sources:
        for attribute in ("class_names", "classes"):
            names = getattr(source, attribute, None)
            if isinstance(names, list | tuple) and len(names) == count:
                return [str(name) for name in names]
    return [str(label) for label in range(count)]
