"""What the metrics share: checked inputs, and a state of exact counts.

On the CPU they compute in NumPy, whose calls cost a fraction of torch's on arrays as small as a batch's scores.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_utils._common.arguments import whole_number
from lightning_utils._common.checks import check_range
from lightning_utils._common.errors import UsageError, WrongTypeError


def _verify_labels(low: float, high: float, name: str, num_classes: int) -> None:
    if low < 0 or high >= num_classes:
        remedy = ", or pass it as `ignore_index`" if name == "target" else ""
        raise UsageError(
            f"`{name}` holds the label {int(low if low < 0 else high)}, out of range for {num_classes} classes "
            f"(0 to {num_classes - 1}). Check `num_classes`{remedy}."
        )


def checked_labels(name: str, labels: Tensor, num_classes: int) -> Tensor:
    """Raise unless every label is a class. Off the CPU the error may come later, so the result is safe as an index."""
    if not labels.is_cpu:
        check_range(labels, _verify_labels, name, num_classes)
        return labels.clamp(0, num_classes - 1)
    values = labels.long().numpy()
    if values.view(np.uint64).max(initial=0) >= num_classes:  # without its sign, a negative label is a large one
        _verify_labels(values.min(), values.max(), name, num_classes)
    return labels


def prepare(
    preds: Tensor, target: Tensor, num_classes: int, num_crops: int = 1, ignore_index: int | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Check the form of a batch of scores or labels, and sum the crops. The labels' values are not checked.

    The CPU drops the ignored samples. Another device would have to tell the host how many are left, so there they
    get the label 0, and a mask of the samples that count comes third.
    """
    if target.is_floating_point() or target.is_complex():
        raise WrongTypeError(f"`target` must hold integer labels, got {target.dtype}. Use `.long()` or `.argmax(1)`.")
    if target.ndim != 1:
        raise UsageError(f"`target` must have shape (samples,), got {tuple(target.shape)}.")
    if preds.ndim != 1 and preds.shape[1:] != (num_classes,):
        raise UsageError(
            f"Scores must have shape (rows, {num_classes}) for `num_classes={num_classes}`, got {tuple(preds.shape)}."
        )
    rows, samples = preds.shape[0], target.shape[0]
    if rows % num_crops:
        raise UsageError(f"The {rows} rows of scores are not divisible by `num_crops={num_crops}`.")
    if rows != samples * num_crops:
        raise UsageError(f"Got {rows} rows for {samples} targets; `num_crops={num_crops}` needs {samples * num_crops}.")
    preds, target = preds.detach() if preds.requires_grad else preds, target.long()
    if num_crops > 1:
        if preds.ndim == 1:
            raise UsageError("Crops are summed, so `num_crops` needs scores, not predicted labels.")
        # Sums in half precision would invent ties.
        dtype = torch.promote_types(preds.dtype, torch.float32)
        preds = preds.reshape(samples, num_crops, num_classes).sum(1, dtype=dtype)
    if ignore_index is None:
        return preds, target, None
    kept = target != ignore_index
    if target.is_cpu:
        return preds[kept], target[kept], None
    return preds.masked_fill(~kept, 0) if preds.ndim == 1 else preds, target.masked_fill(~kept, 0), kept


def as_numpy(scores: Tensor) -> np.ndarray:
    """Scores on the CPU as an array. Half precision is widened, which changes no comparison."""
    return (scores.float() if scores.element_size() < 4 else scores).numpy()


def fraction(part: Tensor, whole: Tensor) -> Tensor:
    """`part / whole` in float32 at least, and 0 for an empty whole."""
    dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
    return part.to(dtype) / torch.where(whole == 0, 1, whole).to(dtype)


class CountingMetric(Metric):
    """A metric whose state is one tensor of integer counts.

    Off the CPU, checking a batch's labels would make the host wait. So their bounds are kept as states too, which
    ranks and the members of a collection share, and are checked when the result is read.
    """

    __jit_unused_properties__ = [*Metric.__jit_unused_properties__, "_counts"]  # noqa: RUF012
    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    _label_arguments: tuple[str, ...] = ("target",)  # the arguments of `update` that may hold labels
    _is_in_forward = False
    label_bounds: Tensor

    def __init__(self, num_classes: int, num_crops: int, ignore_index: int | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_classes = whole_number("num_classes", num_classes)
        self.num_crops = whole_number("num_crops", num_crops)
        self.ignore_index = None if ignore_index is None else whole_number("ignore_index", ignore_index, None)
        self._add_bounds()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "label_bounds"):  # it was pickled by 0.1
            self._add_bounds()

    def _add_bounds(self) -> None:
        """For each of `_label_arguments`, minus the lowest label and the highest, so that a maximum merges both."""
        bounds = torch.zeros(len(self._label_arguments), 2, dtype=torch.long, device=self.device)
        self.add_state("label_bounds", bounds, dist_reduce_fx="max")

    def _add_counts(self, name: str, *shape: int) -> None:
        # A MetricCollection merges members whose states have equal names and, after one batch, equal values.
        # With every option that affects `update` in the name, only true siblings can be merged.
        self._state_name = f"{name}_crops{self.num_crops}_ignore{self.ignore_index}".replace("-", "minus")
        self.add_state(self._state_name, torch.zeros(shape, dtype=torch.long), dist_reduce_fx="sum")

    @property
    def _counts(self) -> Tensor:
        return getattr(self, self._state_name)

    def _writable(self, name: str) -> Tensor:
        """The state `name`, replaced by a copy if it was made in inference mode and cannot be changed outside."""
        state = getattr(self, name)
        if state.is_inference() and not torch.is_inference_mode_enabled():
            setattr(self, name, state := state.clone())
        return state

    def _count(self, cells: Tensor, kept: Tensor | None) -> None:
        """Add 1 to each of `cells`, given as flat indices, or to those that are `kept`."""
        counts = self._writable(self._state_name)
        if counts.is_cpu:
            np.add.at(counts.numpy().reshape(-1), cells.numpy(), 1)
            return
        if counts.is_cuda:
            counts.view(-1).scatter_add_(0, cells, torch.ones_like(cells) if kept is None else kept.long())
            return
        # Apple's GPU may scatter in 32 bits, which is enough for a batch but not for the total.
        ones = torch.ones_like(cells, dtype=torch.int32) if kept is None else kept.int()
        counts.add_(counts.new_zeros(counts.numel(), dtype=torch.int32).scatter_add_(0, cells, ones).view_as(counts))

    def _checked_labels(self, name: str, labels: Tensor) -> Tensor:
        """Labels that are safe as indices. On the CPU a bad one raises now, and elsewhere their bounds are noted."""
        if labels.is_cpu or not labels.numel():
            return checked_labels(name, labels, self.num_classes)
        low, high = labels.aminmax()
        bounds = self._writable("label_bounds")[self._label_arguments.index(name)]
        bounds.copy_(bounds.maximum(torch.stack([-low.clamp(min=-(2**31)), high])))  # the lowest int64 has no negative
        return labels.clamp(0, self.num_classes - 1)

    def _if_labels_valid(self, result: Tensor) -> Tensor:
        """Return `result` if all labels so far were classes, and else raise.

        Inside `forward` the host must not wait for the device, so there a bad label makes the result NaN.
        """
        if self._is_in_forward and result.is_floating_point():
            return self._nan_unless_labels_valid(result)
        for name, (minus_low, high) in zip(self._label_arguments, self.label_bounds.tolist(), strict=True):
            _verify_labels(-minus_low, high, name, self.num_classes)
        return result

    def _nan_unless_labels_valid(self, result: Tensor) -> Tensor:
        minus_low, high = self.label_bounds.amax(0)
        return result.masked_fill((minus_low > 0) | (high >= self.num_classes), torch.nan)

    @torch.jit.unused
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._counts.is_cpu:
            return super().forward(*args, **kwargs)
        self._is_in_forward = True
        try:
            return super().forward(*args, **kwargs)
        finally:
            self._is_in_forward = False

    def set_dtype(self, dst_type: str | torch.dtype) -> "CountingMetric":
        """Do nothing: counts stay integers, since half precision stops counting at 2,048."""
        return self

    def plot(self, val: Tensor | Sequence[Tensor] | None = None, ax: Any = None) -> Any:
        """Draw the current value, or the values given, and return the figure and the axes."""
        return self._plot(val, ax)
