"""The socket for a low-bit method, and the pieces that most methods are made of."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_utils._common.errors import UsageError, WrongTypeError
from lightning_utils.binary.progress import FollowsProgress


class Quantizer(FollowsProgress):
    """A rule that turns a layer's latent weights, or its input, into what it computes with. Define `forward`.

    Each selected layer gets a copy of its own, which knows the layer's `name`. A weight always comes as
    `(filters, inputs, *kernel)`, whatever the layer's own layout. The optimizer of the layer trains the copy's
    parameters. They and its buffers are saved with the latent weights, so keep in them all that a resumed run needs.
    `training` follows the layer's.

    >>> class Signs(Quantizer):
    ...     def forward(self, weight):
    ...         return straight_through(torch.where(weight < 0, -1.0, 1.0), weight)
    >>> Signs()(torch.tensor([[0.3, -2.0]])).tolist()
    [[1.0, -1.0]]
    """

    name = ""

    def __init__(self) -> None:  # `nn.Module.__init__` shows `*args` and `**kwargs`, which it then refuses
        super().__init__()

    def setup(self, weight: Tensor, /) -> None:
        """Make this layer's parameters or buffers, if it has any, from its latent weights or a batch of its inputs."""

    def project_(self, weight: Tensor) -> None:
        """Change the latent weights in place, once before each optimizer step. By default they stay as they are."""

    def integer_levels(self) -> tuple[range, Tensor | None] | None:
        """State that `forward` gives these integers times a scale: one for each filter, or one for all.

        With None for the scale, each filter reaches the largest of them. If nothing is stated, the levels of weights
        are found from their values, and a file cannot hold those of an input.
        """
        return None


class FunctionQuantizer(Quantizer):
    """A function, or a module that is no Quantizer."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, weight: Tensor) -> Tensor:
        return self.function(weight)

    def __deepcopy__(self, memo: dict[int, Any]) -> Quantizer:
        """A copy of a bound method would copy its object too, whose parameters would then not be trained."""
        is_module = isinstance(self.function, nn.Module)
        return FunctionQuantizer(copy.deepcopy(self.function, memo) if is_module else self.function)

    def __repr__(self) -> str:
        if isinstance(self.function, nn.Module):
            return repr(self.function)
        return getattr(self.function, "__name__", type(self.function).__name__)


def as_quantizer(rule: Quantizer | Callable[[Tensor], Tensor], option: str = "quantizer") -> Quantizer:
    """A Quantizer as it is, and a function or another module as one."""
    if isinstance(rule, type):
        raise WrongTypeError(f"`{option}` is the class {rule.__name__}. Pass an instance: `{rule.__name__}()`.")
    if not callable(rule):
        kinds = "a Quantizer or a function" if option == "quantizer" else "a number of bits, a Quantizer or a function"
        raise WrongTypeError(f"`{option}` must be {kinds}, got {rule!r}.")
    return rule if isinstance(rule, Quantizer) else FunctionQuantizer(rule)


def straight_through(value: Tensor, x: Tensor, slope: Tensor | float = 1) -> Tensor:
    """Return exactly `value`, whose gradient goes to `x`, multiplied by `slope`.

    Args:
        value: The result, in the shape of `x`. No gradient flows into it.
        x: What the result stands for.
        slope: A number, or a tensor or mask that broadcasts to `x`. No gradient flows into it.

    >>> x = torch.tensor([0.5, -2.0], requires_grad=True)
    >>> straight_through(x.sign(), x, x.abs() <= 1).sum().backward()
    >>> x.grad.tolist()
    [1.0, 0.0]
    """
    if value.shape != x.shape:
        raise UsageError(f"`value` has shape {tuple(value.shape)}, but `x` has {tuple(x.shape)}. They must agree.")
    value = value.detach() if value.is_floating_point() else value.to(x.dtype)
    if not (x.requires_grad and torch.is_grad_enabled()):
        return value
    return _StraightThrough.apply(value, x, slope.detach() if isinstance(slope, Tensor) else slope)


class _StraightThrough(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, x: Tensor, slope: Tensor | float) -> Tensor:
        return value.detach()  # autograd would make a view of `value` itself, which cannot be changed in place

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor | float], output: Tensor) -> None:
        if isinstance(slope := inputs[2], Tensor):
            ctx.save_for_backward(slope)
        ctx.constant_slope = None if isinstance(slope, Tensor) else slope

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        if ctx.constant_slope is None:
            return None, grad * ctx.saved_tensors[0], None
        return None, grad if ctx.constant_slope == 1 else grad * ctx.constant_slope, None


def signs(x: Tensor) -> Tensor:
    """-1 where `x` is negative and 1 elsewhere, so that 0 is no third value."""
    return x.detach().sign().add_(0.5).sign_()


def filter_mean(weight: Tensor) -> Tensor:
    """Each filter's mean, in a shape that broadcasts to `weight`."""
    return weight.mean(tuple(range(1, weight.ndim)), keepdim=True)


def centred_and_deviation(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Each filter less its mean, and its unbiased standard deviation, which is 0 for a filter of one weight."""
    centred = weight - filter_mean(weight)
    norm = torch.linalg.vector_norm(centred, dim=tuple(range(1, weight.ndim)), keepdim=True)
    return centred, norm / max(weight[0].numel() - 1, 1) ** 0.5
