"""What the metrics share: checked inputs, and a state of exact counts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_utils._arguments import whole_number


def check_labels(name: str, labels: Tensor, num_classes: int) -> None:
    """Raise unless every label is a class."""
    if labels.numel():
        low, high = map(int, labels.aminmax())
        if low < 0 or high >= num_classes:
            remedy = ", or pass it as `ignore_index`" if name == "target" else ""
            raise ValueError(
                f"`{name}` holds the label {low if low < 0 else high}, out of range for {num_classes} classes "
                f"(0 to {num_classes - 1}). Check `num_classes`{remedy}."
            )


def prepare(
    preds: Tensor, target: Tensor, num_classes: int, num_crops: int, ignore_index: int | None
) -> tuple[Tensor, Tensor]:
    """Check a batch of scores or labels, sum the crops and drop the ignored samples."""
    if target.is_floating_point() or target.is_complex():
        raise TypeError(f"`target` must hold integer labels, got {target.dtype}. Use `.long()` or `.argmax(1)`.")
    if target.ndim != 1:
        raise ValueError(f"`target` must have shape (samples,), got {tuple(target.shape)}.")
    if preds.ndim != 1 and preds.shape[1:] != (num_classes,):
        raise ValueError(
            f"Scores must have shape (rows, {num_classes}) for `num_classes={num_classes}`, got {tuple(preds.shape)}."
        )
    rows, samples = preds.shape[0], target.shape[0]
    if rows % num_crops:
        raise ValueError(f"The {rows} rows of scores are not divisible by `num_crops={num_crops}`.")
    if rows != samples * num_crops:
        raise ValueError(f"Got {rows} rows for {samples} targets; `num_crops={num_crops}` needs {samples * num_crops}.")
    preds, target = preds.detach() if preds.requires_grad else preds, target.long()
    if num_crops > 1:
        if preds.ndim == 1:
            raise ValueError("Crops are summed, so `num_crops` needs scores, not predicted labels.")
        # Sums in half precision would invent ties.
        dtype = torch.promote_types(preds.dtype, torch.float32)
        preds = preds.reshape(samples, num_crops, num_classes).sum(1, dtype=dtype)
    if ignore_index is not None:
        kept = target != ignore_index
        preds, target = preds[kept], target[kept]
    check_labels("target", target, num_classes)
    return preds, target


def fraction(part: Tensor, whole: Tensor) -> Tensor:
    """`part / whole` in float32 at least, and 0 for an empty whole."""
    dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
    return part.to(dtype) / torch.where(whole == 0, 1, whole).to(dtype)


class CountingMetric(Metric):
    """A metric whose state is one tensor of integer counts."""

    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0

    def __init__(self, num_classes: int, num_crops: int, ignore_index: int | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_classes = whole_number("num_classes", num_classes)
        self.num_crops = whole_number("num_crops", num_crops)
        self.ignore_index = None if ignore_index is None else whole_number("ignore_index", ignore_index, None)

    def _add_counts(self, name: str, *shape: int) -> None:
        # A MetricCollection merges members whose states have equal names and, after one batch, equal values.
        # With every option that affects `update` in the name, only true siblings can be merged.
        self._state_name = f"{name}_crops{self.num_crops}_ignore{self.ignore_index}".replace("-", "minus")
        self.add_state(self._state_name, torch.zeros(shape, dtype=torch.long), dist_reduce_fx="sum")

    @property
    def _counts(self) -> Tensor:
        return getattr(self, self._state_name)

    def _count(self, cells: Tensor) -> None:
        """Add 1 to each of `cells`, given as flat indices."""
        counts = self._counts
        if counts.is_inference() and not torch.is_inference_mode_enabled():
            counts = counts.clone()
            setattr(self, self._state_name, counts)
        counts.view(-1).scatter_add_(0, cells, torch.ones_like(cells))

    def set_dtype(self, dst_type: str | torch.dtype) -> "CountingMetric":
        """Do nothing: counts stay integers, since half precision stops counting at 2,048."""
        return self

    def plot(self, val: Tensor | Sequence[Tensor] | None = None, ax: Any = None) -> Any:
        """Draw the current value, or the values given, and return the figure and the axes."""
        return self._plot(val, ax)
