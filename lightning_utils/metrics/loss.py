"""The mean of per-sample losses."""

import torch
from torch import Tensor
from torchmetrics import Metric


class MeanLoss(Metric):
    """A mean over samples that stays exact on uneven ranks and under true half precision, and keeps NaN.

    `self.log(..., sync_dist=True)` rounds the ranks' sample counts, and `MeanMetric` sums in the model's dtype.
    """

    full_state_update = False
    total: Tensor
    count: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("total", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("count", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, losses: Tensor) -> None:
        self.total = self.total + losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
        self.count = self.count + losses.numel()

    def compute(self) -> Tensor:
        return self.total / self.count
