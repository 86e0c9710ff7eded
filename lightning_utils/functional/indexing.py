"""Indexing by a query of any shape."""

import torch
from torch import Tensor

from lightning_utils._common.errors import WrongTypeError


def gather_md(input: Tensor, dim: int, query: Tensor) -> Tensor:
    """`index_select` along `dim` with a `query` of any shape, whose dimensions go last in the result.

    >>> gather_md(torch.zeros(5, 6, 7), 1, torch.zeros(2, 3, dtype=torch.long)).shape
    torch.Size([5, 7, 2, 3])
    """
    query = torch.as_tensor(query, device=input.device)
    if query.is_floating_point() or query.is_complex() or query.dtype is torch.bool:
        raise WrongTypeError(f"`query` must hold integer indices, got {query.dtype}.")
    selected = input.index_select(dim, query.flatten().long()).movedim(dim, -1)
    return selected.reshape((*selected.shape[:-1], *query.shape))
