"""A dataset of tensors, with transforms."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

from lightning_utils._common.errors import UsageError


class TransformedTensorDataset(Dataset):
    """Like `TensorDataset`, with an optional transform for each tensor.

    Args:
        tensors: Tensors of equal length.
        transforms: For each tensor, a callable to apply to its rows, or None.

    >>> import torch
    >>> TransformedTensorDataset(torch.tensor([1, 2]), torch.tensor([0, 1]), transforms=[torch.neg, None])[1]
    (tensor(-2), tensor(1))
    """

    def __init__(self, *tensors: Tensor, transforms: Sequence[Callable | None] | None = None) -> None:
        if len({len(tensor) for tensor in tensors}) != 1:
            raise UsageError(f"Pass one or more tensors of equal length, got lengths {[len(t) for t in tensors]}.")
        if transforms is not None and (callable(transforms) or len(transforms) != len(tensors)):
            raise UsageError(
                f"`transforms` must be a list with a callable or None for each of the {len(tensors)} tensors."
            )
        self.tensors = tensors
        self.transforms = tuple(transforms or [None] * len(tensors))

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        # A transform gets a copy, so that one that works in place cannot change the data.
        pairs = zip(self.tensors, self.transforms, strict=True)
        return tuple(rows[index] if apply is None else apply(rows[index].clone()) for rows, apply in pairs)
