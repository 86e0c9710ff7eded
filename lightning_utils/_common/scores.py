"""What a network returns."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_utils._common.errors import WrongTypeError


def scores_of(output: Any) -> Tensor:
    """The scores in a network's output: all of it, the `logits` of a mapping or an object, or a tuple's first item."""
    if isinstance(output, Tensor | torch.fx.Proxy):
        return output  # type: ignore[return-value]
    if isinstance(output, Mapping):
        scores, kind = output.get("logits"), f"a mapping with the keys {list(output)}"
    else:
        first = output[0] if isinstance(output, tuple | list) and output else None
        scores, kind = getattr(output, "logits", first), f"a {type(output).__name__}"
    if not isinstance(scores, Tensor):
        raise WrongTypeError(
            f"The network returned {kind}. It must return its scores as a tensor, as `logits` of a mapping or an "
            "object, or first in a tuple."
        )
    return scores


def are_probabilities(scores: Tensor) -> Tensor:
    """Whether all rows are what a softmax returns. The answer stays on the device."""
    tolerance = max(1e-5, 2 * torch.finfo(scores.dtype).eps)
    scores = scores.detach().float()
    return (scores >= 0).all() & ((scores.sum(-1) - 1).abs() < tolerance).all()


def as_logits(scores: Tensor) -> Tensor:
    """`scores` in float32 at least or, if they are probabilities, their logarithms."""
    wide = scores.to(torch.promote_types(scores.dtype, torch.float32))
    return torch.where(are_probabilities(scores), wide.clamp(min=torch.finfo(wide.dtype).tiny).log(), wide)
