"""The picture of a confusion matrix."""

import math
from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm

from lightning_utils._common.errors import UsageError

_MOST_NAMES = 250
_MOST_CELLS = 1000  # along a side; beyond that, a cell sums those of neighbouring classes
_MOST_ANNOTATED = 20


def draw_confusion(
    matrix: np.ndarray, class_names: Sequence[str] | None, normalize: bool, ax: Axes | None
) -> tuple[Any, Axes]:
    """Draw `matrix` with its targets in rows, and return the figure and the axes."""
    count = len(matrix)
    names = [str(name) for name in (range(count) if class_names is None else class_names)]
    if len(names) != count:
        raise UsageError(f"Got {len(names)} class names for {count} classes.")
    shown = range(0, count, math.ceil(count / _MOST_NAMES))
    if ax is None:
        side = max(5.0, 0.42 * min(count, _MOST_ANNOTATED) + 1.5, 0.115 * len(shown) + 2)
        _, ax = plt.subplots(figsize=(side + 1, side), layout="compressed")
    starts = np.arange(0, count, step := math.ceil(count / _MOST_CELLS))
    values = np.stack([np.add.reduceat(matrix[start : start + step].sum(0), starts) for start in starts])
    values = values / np.maximum(values.sum(1, keepdims=True), 1) if normalize else values

    # The square root keeps rare confusions visible beside a strong diagonal.
    norm = PowerNorm(0.5, vmin=0, vmax=1 if normalize else max(values.max(), 1))
    end = len(starts) * step - 0.5
    image = ax.imshow(values, cmap="Blues", norm=norm, interpolation="nearest", extent=(-0.5, end, end, -0.5))
    label = "fraction of the row" if normalize else "samples"
    ax.figure.colorbar(image, ax=ax, label=label, shrink=0.8, aspect=max(20, len(shown) / 3), pad=0.02)
    as_text: dict[str, Any] = {"fontsize": 9 if count <= _MOST_ANNOTATED else 7, "parse_math": False, "usetex": False}
    ticks = [names[i] if len(names[i]) <= 24 else names[i][:23] + "…" for i in shown]
    ax.set_xticks(shown, ticks, rotation=90 if max(map(len, ticks)) > 2 else 0, **as_text)
    ax.set_yticks(shown, ticks, **as_text)
    ax.set(xlabel="predicted", ylabel="target")
    if count <= _MOST_ANNOTATED:
        for row, column in zip(*matrix.nonzero(), strict=True):
            value = values[row, column]
            text = f"{value:.2f}" if normalize else str(value)
            colour = "white" if norm(value) > 0.6 else "black"
            ax.text(column, row, text, ha="center", va="center", fontsize=8, color=colour)
    else:  # guides that lead the eye from a cell to its names
        for edge in np.arange(10 * shown.step, count, 10 * shown.step) - 0.5:
            ax.axhline(edge, color="0.8", linewidth=0.4)
            ax.axvline(edge, color="0.8", linewidth=0.4)
    return ax.figure, ax
