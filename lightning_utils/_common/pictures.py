"""A grid of images with captions."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CAPTION_WIDTH = 16  # characters


def draw_grid(images: Sequence[Tensor], captions: Sequence[str], columns: int) -> "Figure":
    """Draw CHW images in [0, 1], with one channel or three. A caption stays text, whatever it holds."""
    import matplotlib.pyplot as plt

    columns, lines = min(columns, len(images)), max(caption.count("\n") for caption in captions) + 1
    rows = math.ceil(len(images) / columns)
    size = 1.25 * columns, (1.2 + 0.15 * max(lines, 2)) * rows
    figure, axes = plt.subplots(rows, columns, figsize=size, squeeze=False, layout="constrained")
    for ax in axes.flat:
        ax.set_axis_off()
    for ax, image, caption in zip(axes.flat, images, captions, strict=False):
        pixels = image.clamp(0, 1).permute(1, 2, 0).squeeze(2).numpy()
        ax.imshow(pixels, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        ax.set_title(caption, fontsize=9, parse_math=False, usetex=False)
    return figure


def shortened(line: str) -> str:
    """A line that fits above an image."""
    return line if len(line) <= _CAPTION_WIDTH else f"{line[: _CAPTION_WIDTH - 2]}.."
