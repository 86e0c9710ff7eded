"""Counts, and their entropy."""

import torch
from torch import Tensor

from lightning_utils._common.arguments import whole_number
from lightning_utils._common.errors import UsageError, WrongTypeError
from lightning_utils.functional.arrays import as_tensor


def int_histogram(
    values: Tensor, *, ignore: int | None = None, out: Tensor | None = None, min_length: int = 0
) -> Tensor:
    """Count how often each integer from 0 upwards occurs in `values`, exactly.

    Args:
        values: Integers of any dtype and shape.
        ignore: A value not to count, which may be negative.
        out: `int64` counts to add to, in place. It must be long enough.
        min_length: The least length of the result, which is otherwise the highest value plus 1.

    >>> int_histogram(torch.tensor([1, 3, 1, -1]), ignore=-1)
    tensor([0, 2, 0, 1])
    """
    values = as_tensor(values)
    if values.numel() and (values.is_floating_point() or values.is_complex()):
        raise WrongTypeError(f"`values` must be integers, got {values.dtype}. For floats, use `torch.histc`.")
    flat = values.flatten().long()  # widened before comparing, since in `uint8` 255 equals -1
    wrap = 2**64 if values.dtype == torch.uint64 else 0  # as `int64`, its upper half is negative by this much
    if ignore is not None and (ignore := whole_number("ignore", ignore, None)) >= (0 if wrap else -(2**63)):
        flat = flat[flat != (ignore - wrap if ignore >= 2**63 else ignore)]
    low, high = torch.stack(flat.aminmax()).tolist() if len(flat) else (0, -1)
    if low < 0 and wrap:
        raise UsageError(f"No histogram is long enough for {low + wrap}. If it marks a gap, pass it as `ignore`.")
    if low < 0:
        raise UsageError(f"`values` holds {low}, but counts start at 0. Shift them, or pass `ignore={low}`.")
    length = max(high + 1, whole_number("min_length", min_length, 0))
    if out is None:
        return torch.bincount(flat, minlength=length)
    if not isinstance(out, Tensor):
        raise WrongTypeError(
            f"`out` must be a tensor, got a {type(out).__name__}. Wrap an array by `torch.from_numpy`."
        )
    if out.dtype != torch.int64 or out.ndim != 1 or len(out) < length:
        raise UsageError(f"`out` must be {length} or more `int64` counts, got {out.dtype} of shape {tuple(out.shape)}.")
    return out.add_(torch.bincount(flat, minlength=len(out)).to(out.device))


def entropy(weights: Tensor, *, normalize: bool = True) -> Tensor:
    """The entropy in bits along the last dimension. Zeros add nothing, and their gradient is finite.

    That is `-sum(p * log2(p))`, and the result lacks the last dimension.

    Args:
        weights: Counts or probabilities. All zeros give 0.
        normalize: Divide by the sum first. With False, `weights` are taken as probabilities.

    >>> entropy(torch.tensor([2, 2, 0, 4]))
    tensor(1.5000)
    """
    weights = as_tensor(weights)
    p = weights.to(torch.promote_types(weights.dtype, torch.float32))
    if not ((p >= 0) & p.isfinite()).all():
        raise UsageError("`weights` must be finite and not negative. For logits, take `softmax` first.")
    if normalize:
        # Only weights whose sum would overflow are scaled first, so that no others are rounded twice.
        p = p * torch.where(p.sum(-1, keepdim=True).isinf(), 2.0**-64, 1.0)
        total = p.sum(-1, keepdim=True)
        p = p / torch.where(total > 0, total, 1)
    # The logarithm never sees a zero: masking its result instead would leave NaN in the gradient.
    return 0 - (p * torch.where(p >= torch.finfo(p.dtype).tiny, p, 1).log2()).sum(-1)
