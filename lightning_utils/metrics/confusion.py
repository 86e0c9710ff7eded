"""Precision and recall, pooled over a set of classes."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from lightning_utils._common.arguments import whole_number
from lightning_utils._common.devices import to_device
from lightning_utils._common.errors import UsageError, WrongTypeError
from lightning_utils.metrics.counts import CountingMetric, as_numpy, checked_labels, fraction, prepare

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MANY_CLASSES = 2000


def _class_list(classes: Iterable[int] | None, num_classes: int) -> list[int]:
    if classes is None:
        return list(range(num_classes))
    values = classes.tolist() if isinstance(classes, Tensor) else classes
    chosen = [whole_number("classes", label, None) for label in values]
    if not chosen or len(set(chosen)) < len(chosen):
        raise UsageError(f"`classes` must name at least one class, and each only once, got {chosen}.")
    checked_labels("classes", torch.tensor(chosen, device="cpu"), num_classes)
    return chosen


def _pooled(counts: Tensor, classes: list[int]) -> tuple[Tensor, Tensor]:
    """Precision and recall from a confusion matrix, which may have a further column for no prediction."""
    index = to_device(np.array(classes, np.int64), counts.device)
    correct, predicted, targets = (x[index].sum() for x in (counts.diagonal(), counts.sum(0), counts.sum(1)))
    return fraction(correct, predicted), fraction(correct, targets)


def confusion_precision_recall(confusion_matrix: Tensor, classes: Iterable[int] | None = None) -> tuple[Tensor, Tensor]:
    """Return precision and recall pooled over `classes`, from a matrix whose rows are the targets.

    >>> confusion_precision_recall(torch.tensor([[3, 1], [2, 4]]), classes=[0])
    (tensor(0.6000), tensor(0.7500))
    """
    counts = torch.as_tensor(confusion_matrix)
    if counts.ndim != 2 or counts.shape[0] != counts.shape[1]:
        raise UsageError(f"A confusion matrix must be square, got shape {tuple(counts.shape)}.")
    if not bool((counts >= 0).all()):
        raise UsageError("A confusion matrix holds counts, but this one has a negative entry or a NaN.")
    if counts.is_floating_point():
        counts = counts.to(torch.promote_types(counts.dtype, torch.float32))
    return _pooled(counts, _class_list(classes, len(counts)))


class _ConfusionMetric(CountingMetric):
    __jit_unused_properties__ = [*CountingMetric.__jit_unused_properties__, "confusion_matrix"]  # noqa: RUF012
    _label_arguments = ("target", "preds")
    _forward_cache: Any
    _pooled_over: int  # 0 for the predictions, and 1 for the targets

    def __init__(
        self,
        num_classes: int,
        *,
        classes: Sequence[int] | None = None,
        num_crops: int = 1,
        ignore_index: int | None = None,
        **kwargs: Any,
    ) -> None:
        """Count predictions, given as scores or as labels, against their targets.

        Args:
            num_classes: The number of classes.
            classes: The classes to pool over, as a range or a list. Over all of them, the default,
                precision and recall both equal accuracy.
            num_crops: This many consecutive rows belong to one target, and their scores are summed.
            ignore_index: A target value whose samples are left out.
            kwargs: The options of `torchmetrics.Metric`.
        """
        super().__init__(num_classes, num_crops, ignore_index, **kwargs)
        self.classes = _class_list(classes, self.num_classes)
        # torchmetrics keeps a copy of a state's default, so the matrix takes the place of this when it is first used.
        self._add_counts("confusion", 1, 1)
        if self.num_classes > _MANY_CLASSES:  # so that no MetricCollection compares two matrices, which takes two more
            self.add_state(f"is_{type(self).__name__}", torch.zeros((), dtype=torch.long), dist_reduce_fx="sum")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == self.__dict__.get("_state_name"):  # a MetricCollection may hand one matrix to several metrics
            value._holder = id(self) if getattr(value, "_holder", id(self)) == id(self) else None
        super().__setattr__(name, value)

    @property
    def _counts(self) -> Tensor:
        """The matrix. Its last column counts the rows with a NaN, which predict no class."""
        if (counts := getattr(self, self._state_name)).numel() == 1:
            setattr(self, self._state_name, counts := counts.new_zeros(self.num_classes, self.num_classes + 1))
        return counts

    def sync(self, *args: Any, **kwargs: Any) -> None:
        _ = self._counts  # all ranks must have one
        super().sync(*args, **kwargs)

    @torch.jit.unused
    def forward(self, preds: Tensor, target: Tensor) -> Tensor:
        """Count a batch, and return the result on that alone. torchmetrics would take two more matrices for it."""
        if self.dist_sync_on_step or not type(self).compute.__module__.startswith(__name__):
            return super().forward(preds, target)
        if getattr(self._counts, "_holder", None) != id(self):
            setattr(self, self._state_name, self._counts.clone())
        earlier, self.label_bounds = self.label_bounds, self.label_bounds * 0
        try:
            self.update(preds, target)
            predicted, target, kept = self._pairs(preds, target)
            is_chosen = to_device(np.bincount(self.classes, minlength=self.num_classes + 1), target.device)
            counted = is_chosen[(predicted, target)[self._pooled_over]] * (1 if kept is None else kept.long())
            result = fraction(counted.masked_fill(predicted != target, 0).sum(), counted.sum())
            self._forward_cache = self._nan_unless_labels_valid(result)
        finally:
            self.label_bounds = self.label_bounds.maximum(earlier)
        return self._forward_cache

    def update(self, preds: Tensor, target: Tensor) -> None:
        predicted, target, kept = self._pairs(preds, target)
        _ = self._counts
        self._count(predicted.add(target, alpha=self.num_classes + 1), kept)

    def _pairs(self, preds: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Each sample's prediction and target and, off the CPU, whether it counts."""
        if preds.ndim == 1 and preds.is_floating_point():
            raise WrongTypeError(
                f"Predictions of shape (rows,) must be integer labels, got {preds.dtype}. "
                f"Scores need shape (rows, {self.num_classes})."
            )
        preds, target, kept = prepare(preds, target, self.num_classes, self.num_crops, self.ignore_index)
        target = self._checked_labels("target", target)
        if preds.ndim == 1:
            predicted = self._checked_labels("preds", preds.long())
        elif preds.is_cpu:
            scores = as_numpy(preds)
            first = scores.argmax(1)  # NumPy gives the place of a NaN, if the row has one
            first[np.isnan(scores[np.arange(len(first)), first])] = self.num_classes
            predicted = torch.from_numpy(first)
        else:
            predicted = preds.argmax(1).masked_fill_(preds.isnan().any(1), self.num_classes)
        return predicted, target, kept

    def _per_class(self, dim: int) -> Tensor:
        with self.sync_context(self.dist_sync_fn, should_sync=self.sync_on_compute):
            counts = self._if_labels_valid(self._counts)
            return fraction(counts.diagonal()[self.classes], counts.sum(dim)[self.classes])

    @property
    def confusion_matrix(self) -> Tensor:
        """The counts so far, with targets in rows. Under DDP it sums all ranks, so all must ask for it."""
        return self._matrix().clone()

    def _matrix(self) -> Tensor:
        with self.sync_context(self.dist_sync_fn, should_sync=self.sync_on_compute):
            return self._if_labels_valid(self._counts[:, :-1])

    def plot_confusion(
        self, class_names: Sequence[str] | None = None, *, normalize: bool = False, ax: "Axes | None" = None
    ) -> Any:
        """Draw the confusion matrix, and return the figure and the axes as `plot` does.

        Args:
            class_names: A name for each class.
            normalize: Show each row as fractions of its sum.
            ax: Axes to draw in. By default, a new figure that grows with the number of classes.
        """
        from lightning_utils.metrics.plot import draw_confusion

        return draw_confusion(self._matrix().cpu().numpy(), class_names, normalize, ax)


class ConfusionPrecision(_ConfusionMetric):
    """Of the samples predicted to be in `classes`, the fraction predicted correctly; 0 if there are none.

    `update` takes scores `(N * num_crops, num_classes)` or predicted labels `(N,)`, and integer targets `(N,)`.

    >>> ConfusionPrecision(3, classes=[0])(torch.tensor([0, 0, 2]), torch.tensor([0, 1, 2]))
    tensor(0.5000)
    """

    _pooled_over = 0

    def compute(self) -> Tensor:
        return self._if_labels_valid(_pooled(self._counts, self.classes)[0])

    def per_class(self) -> Tensor:
        """The precision of each of `classes`, in their order. Under DDP it covers all ranks, so all must ask."""
        return self._per_class(0)


class ConfusionRecall(_ConfusionMetric):
    """Of the samples whose target is in `classes`, the fraction predicted correctly; 0 if there are none.

    `update` takes scores `(N * num_crops, num_classes)` or predicted labels `(N,)`, and integer targets `(N,)`.

    >>> ConfusionRecall(3, classes=[0])(torch.tensor([0, 0, 2]), torch.tensor([0, 1, 2]))
    tensor(1.)
    """

    _pooled_over = 1

    def compute(self) -> Tensor:
        return self._if_labels_valid(_pooled(self._counts, self.classes)[1])

    def per_class(self) -> Tensor:
        """The recall of each of `classes`, in their order. Under DDP it covers all ranks, so all must ask."""
        return self._per_class(1)
