"""A picture of a batch."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import Subset

from lightning_utils._common.arguments import whole_number
from lightning_utils._common.batches import CropBatch
from lightning_utils._common.errors import UsageError
from lightning_utils._common.pictures import draw_grid, shortened
from lightning_utils.data.loading.dataset import ImageSplit
from lightning_utils.data.pixels import to_float
from lightning_utils.data.transforms.inspection import normalization_in

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def show_batch(
    loader: Iterable[Any],
    *,
    class_names: Sequence[str] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    max_images: int = 32,
    columns: int = 8,
) -> "Figure":
    """Draw the first batch of any loader of `(images, labels)` as a labelled grid, and return the figure.

    Args:
        loader: Yields NCHW images with one or three channels, and their labels, which may be mixed ones.
        class_names: A name for each label.
        mean: With `std`, a normalization to undo. By default, that of the loader's dataset.
        std: See `mean`.
        max_images: Draw at most this many.
        columns: Images in a row.

    >>> import torch
    >>> figure = show_batch([(torch.rand(4, 3, 8, 8), torch.tensor([0, 1, 1, 0]))], class_names=["cat", "dog"])
    """
    import matplotlib.pyplot as plt

    batch = next(iter(loader))
    images, labels = batch[0], torch.as_tensor(batch[1])
    if isinstance(batch, CropBatch):
        images, labels = images.flatten(0, 1), labels.repeat_interleave(images.shape[1])
    images = to_float(images[: whole_number("max_images", max_images)].detach().cpu())
    if images.ndim != 4 or images.shape[1] not in (1, 3):
        raise UsageError(
            f"Images must be NCHW with one or three channels to be drawn, got shape {tuple(images.shape)}."
        )
    if (mean is None) != (std is None):
        raise UsageError("Pass both `mean` and `std`, or neither.")
    if mean is None:
        dataset = getattr(loader, "dataset", None)
        while isinstance(dataset, Subset):
            dataset = dataset.dataset
        ours = dataset.statistics if isinstance(dataset, ImageSplit) else None
        mean, std = ours or normalization_in(getattr(dataset, "transform", None)) or ([0.0], [1.0])
    images = images * torch.as_tensor(std).view(-1, 1, 1) + torch.as_tensor(mean).view(-1, 1, 1)

    captions = [_title(label, class_names) for label in labels.tolist()[: len(images)]]
    figure = draw_grid(list(images), captions, whole_number("columns", columns))
    if "inline" in plt.get_backend():  # a notebook would show it twice: as an open figure, and as the result
        plt.close(figure)
    return figure


def _title(label: int | list[float], class_names: Sequence[str] | None) -> str:
    """The name of a class or, for a mixed label, of the two with the largest shares."""

    def name(label: int) -> str:
        return str(label if class_names is None else class_names[label]).replace("_", " ")

    if not isinstance(label, list):
        return textwrap.fill(name(label), 16, max_lines=2, placeholder="…")
    largest = sorted(range(len(label)), key=label.__getitem__, reverse=True)[:2]
    lines = [f"{label[each]:.0%} {name(each)}" for each in largest if label[each] >= 0.005]
    return "\n".join(map(shortened, lines))
