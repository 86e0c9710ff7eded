"""Top-k accuracy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_utils._common.arguments import whole_number
from lightning_utils._common.devices import to_device
from lightning_utils._common.errors import UsageError
from lightning_utils.metrics.counts import CountingMetric, as_numpy, checked_labels, fraction, prepare


def target_ranks(scores: Tensor, target: Tensor) -> Tensor:
    """How many classes come before each target, or the number of classes for a row with a NaN. Nothing is sorted."""
    if scores.is_cpu and (ranks := _ranks_without_ties(as_numpy(scores), target.numpy())) is not None:
        return torch.from_numpy(ranks)
    num_classes, own = scores.shape[1], scores.gather(1, target[:, None])
    earlier = torch.arange(num_classes, device=scores.device) < target[:, None]
    ahead = (scores > own) | ((scores == own) & earlier)
    return ahead.sum(1).masked_fill_(scores.isnan().any(1), num_classes)


def _ranks_without_ties(scores: np.ndarray, target: np.ndarray) -> np.ndarray | None:
    """The usual case, in few passes. None if a target's score may tie with another, or there may be a NaN."""
    rows, classes = scores.shape
    own = scores[np.arange(rows), target][:, None]
    ahead = scores > own
    if classes == 1 or np.count_nonzero(ahead) + np.count_nonzero(scores < own) != rows * (classes - 1):
        return None
    return np.einsum("ij->i", ahead.view(np.uint8), dtype=np.min_scalar_type(classes)).astype(np.int64)


def is_right(scores: Tensor, target: Tensor) -> Tensor:
    """Whether each target has the highest score of its row."""
    _check_scores(scores)
    scores, target, _ = prepare(scores, target, scores.shape[1])
    return target_ranks(scores, checked_labels("target", target, scores.shape[1])) == 0


def _check_scores(scores: Tensor) -> None:
    if scores.ndim != 2:
        raise UsageError(f"Top-k needs scores of shape (rows, classes), got {tuple(scores.shape)}.")


def topk_accuracy(
    scores: Tensor,
    target: Tensor,
    top_k: int | Sequence[int] = (1, 5),
    *,
    num_crops: int = 1,
    ignore_index: int | None = None,
) -> Tensor:
    """Return the fraction of targets among the k highest scores, for each k. See `TopKAccuracy`.

    `scores` are `(N * num_crops, classes)`, and `target` is `(N,)`.

    >>> scores = torch.tensor([[0.1, 0.7, 0.2], [0.5, 0.3, 0.2]])
    >>> topk_accuracy(scores, torch.tensor([1, 1]), top_k=(1, 2))
    tensor([0.5000, 1.0000])
    """
    if not isinstance(top_k, Sequence):
        return topk_accuracy(scores, target, [top_k], num_crops=num_crops, ignore_index=ignore_index)[0]
    _check_scores(scores)
    num_classes = scores.shape[1]
    limits = [min(whole_number("top_k", k), num_classes) for k in top_k]
    scores, target, kept = prepare(scores, target, num_classes, whole_number("num_crops", num_crops), ignore_index)
    ranks = target_ranks(scores, checked_labels("target", target, num_classes))
    hits = ranks[:, None] < to_device(np.array(limits, np.int64), ranks.device)
    if kept is None:
        return fraction(hits.sum(0), ranks.new_full((), len(ranks)))
    return fraction((hits & kept[:, None]).sum(0), kept.sum())


class TopKAccuracy(CountingMetric):
    """The fraction of samples whose target is among the `top_k` highest scores.

    Of tied scores the lower class index comes first, as in `argmax`. A row with a NaN is a miss.

    `update` takes scores `(N * num_crops, num_classes)` and integer targets `(N,)`.

    Args:
        num_classes: The number of scores in a row.
        top_k: How many of the highest scores count. It may exceed `num_classes`.
        num_crops: This many consecutive rows belong to one target, and their scores are summed.
        ignore_index: A target value whose samples are left out.
        kwargs: The options of `torchmetrics.Metric`.

    >>> TopKAccuracy(3)(torch.tensor([[0.1, 0.7, 0.2], [0.5, 0.3, 0.2]]), torch.tensor([1, 1]))
    tensor(0.5000)
    """

    def __init__(
        self, num_classes: int, top_k: int = 1, *, num_crops: int = 1, ignore_index: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(num_classes, num_crops, ignore_index, **kwargs)
        self.top_k = whole_number("top_k", top_k)
        # A histogram of ranks serves every k, so that siblings in a collection share one update.
        self._add_counts("ranks", self.num_classes + 1)

    def update(self, preds: Tensor, target: Tensor) -> None:
        _check_scores(preds)
        scores, target, kept = prepare(preds, target, self.num_classes, self.num_crops, self.ignore_index)
        self._count(target_ranks(scores, self._checked_labels("target", target)), kept)

    def compute(self) -> Tensor:
        return self._if_labels_valid(
            fraction(self._counts[: min(self.top_k, self.num_classes)].sum(), self._counts.sum())
        )
