"""The loss that attacks ascend."""

import torch
from torch import Tensor
from torch.nn import functional


def hard_labels(labels: Tensor) -> Tensor:
    """The class of each label, which for a soft one is that with the largest share."""
    return labels.argmax(1) if labels.is_floating_point() else labels


def rescaled_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """A loss whose gradient has, for each image, the direction of the cross-entropy's and a size of about 1.

    On a confident model the cross-entropy's own gradient rounds to zero, which would pass for robustness. The value
    of this loss has no meaning.
    """
    scores = logits.detach().requires_grad_()
    (slope,) = torch.autograd.grad(functional.cross_entropy(scores, labels, reduction="sum"), scores)
    true = hard_labels(labels)[:, None]
    size = slope.abs().amax(1, keepdim=True) if labels.is_floating_point() else slope.gather(1, true)
    # Where the true class has probability 1 to rounding, the exact direction is the softmax over its rivals.
    limit = scores.detach().scatter(1, true, -torch.inf).softmax(1).scatter_(1, true, -1.0)
    # Scaling by a power of two adds no rounding error. That is done on the CPU alone, as Apple's GPU has no `frexp`.
    scaled = slope.ldexp(-size.frexp().exponent) if size.is_cpu else slope / size.abs()
    return (logits * torch.where(size == 0, limit, scaled)).sum()
