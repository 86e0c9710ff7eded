"""Notice what hides a model's weakness from an attack that follows gradients."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from lightning_utils._common.checks import check_range
from lightning_utils._common.errors import WrongStateError, warn
from lightning_utils._common.scores import are_probabilities, as_logits, scores_of
from lightning_utils.attacks.loss import hard_labels
from lightning_utils.binary.activation import BinaryActivation
from lightning_utils.binary.helpers import fixed_inputs

_DOUBTS: ContextVar[list[str] | None] = ContextVar("doubts", default=None)
ADD_SQUARE = 'Add a gradient-free attack, such as `AutoAttack(eps)` or `AutoAttack(eps, attacks=["square"])`.'


def doubt(message: str) -> None:
    """Say why following gradients overstates robustness here: in a warning, or to whoever is `collecting_doubts`."""
    if (doubts := _DOUBTS.get()) is None:
        warn(message)
    elif message not in doubts:
        doubts.append(message)


def repeat_doubt(message: str | None) -> None:
    """The same for one that has been warned of, and so goes only to a collector."""
    if message is not None and _DOUBTS.get() is not None:
        doubt(message)


@contextmanager
def collecting_doubts(doubts: list[str]) -> Iterator[None]:
    """Inside the block, doubts go into that list."""
    token = _DOUBTS.set(doubts)
    try:
        yield
    finally:
        _DOUBTS.reset(token)


class Logits:
    """A model as a function from images to logits, whatever holds its scores, and also if it ends in a softmax."""

    def __init__(self, model: Callable) -> None:
        self.model = model
        self._ends_in_softmax: Tensor | None = None  # a few rows of logits may sum to 1 by chance, but not every time
        self._lowest: Tensor | None = None  # in units of the smallest number that the scores' type has

    def __call__(self, images: Tensor) -> Tensor:
        scores = scores_of(self.model(images))
        if type(scores.grad_fn).__name__.startswith(("SigmoidBackward", "TanhBackward")):
            doubt(
                "The model ends in a sigmoid or a tanh, which hides the gradient wherever it is confident, so an "
                "attack overstates robustness. Let it return the scores before that."
            )
        earlier, now = self._ends_in_softmax, are_probabilities(scores)
        self._ends_in_softmax = now if earlier is None else earlier & now
        lowest = scores.detach().float().amin() / max(torch.finfo(scores.dtype).tiny, 1e-37)
        self._lowest = lowest if self._lowest is None else lowest.minimum(self._lowest)
        return as_logits(scores)

    def check(self) -> None:
        """The logarithm undoes a softmax, unless that has rounded a probability to 0."""
        if self._ends_in_softmax is not None and self._lowest is not None:
            check_range((self._ends_in_softmax & (self._lowest <= 1)).float(), verify_no_softmax)


def verify_no_softmax(_: float, hides_the_gradient: float) -> None:
    """`check_range` passes the lowest and the highest of those flags."""
    if hides_the_gradient:
        doubt(
            "The model ends in a softmax, which hides the gradient wherever it is confident, so an attack overstates "
            "robustness. Let it return the scores before the softmax."
        )


def gradient_of(loss: Tensor, images: Tensor) -> Tensor:
    """The gradient of `loss` with respect to `images`."""
    gradient = torch.autograd.grad(loss, images, allow_unused=True)[0] if loss.requires_grad else None
    if gradient is None:
        raise WrongStateError(
            "No gradient reaches the images: the model's `forward` detaches them, or turns gradients off."
        )
    return gradient


def is_masked(gradient: Tensor) -> Tensor:
    """For each image, whether its gradient is all zero or has a NaN."""
    return ~(gradient.flatten(1).abs().amax(1) > 0)


def check_masking(masked: Tensor, logits: Tensor, labels: Tensor) -> None:
    """An image that the model still gets right must have had a gradient to follow."""
    check_range((masked & (logits.argmax(1) == hard_labels(labels))).float(), _verify_gradients)


def _verify_gradients(_: float, any_is_masked: float) -> None:
    if any_is_masked:
        doubt(
            "The gradient of some images is NaN or all zero, so the attack cannot follow it and overstates robustness. "
            f"Look for a step in the model's `forward` that saturates or has no usable derivative. {ADD_SQUARE}"
        )


def check_plain_cross_entropy(scores: Tensor, withstood: Tensor, *, undoes_softmax: bool) -> None:
    """For an attack that is not ours: the cross-entropy has no slope behind a softmax, or where its own saturates."""
    if not undoes_softmax:
        check_range((are_probabilities(scores) & withstood.any()).float(), verify_no_softmax)
    has_no_rival = (scores.float().softmax(1) > 0).sum(1) == 1
    check_range((withstood & has_no_rival).float(), _verify_no_saturation)


def _verify_no_saturation(_: float, is_saturated: float) -> None:
    if is_saturated:
        doubt(
            "The model is so confident that its softmax saturates, which leaves the cross-entropy no gradient, so this "
            f"attack overstates robustness. Our PGD is not misled by that. {ADD_SQUARE}"
        )


def check_no_binary_activations(model: nn.Module) -> None:
    """Their surrogate gradients need not lead to the worst case."""
    is_signed = any(fixed.scheme()["bits"] == 1 for fixed in fixed_inputs(model).values())
    if is_signed or any(isinstance(module, BinaryActivation) for module in model.modules()):
        doubt(
            "The network has binary activations, whose gradients are only stand-ins, so an attack that follows them "
            f"overstates robustness. {ADD_SQUARE}"
        )
