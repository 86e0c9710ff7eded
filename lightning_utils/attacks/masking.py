"""Notice what hides a model's weakness from an attack that follows gradients."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lightning_utils._common.checks import check_range
from lightning_utils._common.errors import WrongStateError, warn
from lightning_utils._common.scores import are_probabilities, as_logits, scores_of
from lightning_utils.attacks.loss import hard_labels
from lightning_utils.binary.activation import BinaryActivation


class Logits:
    """A model as a function from images to logits, whatever holds its scores, and also if it ends in a softmax."""

    def __init__(self, model: Callable) -> None:
        self.model = model
        self._ends_in_softmax: Tensor | None = None  # a few rows of logits may sum to 1 by chance, but not every time

    def __call__(self, images: Tensor) -> Tensor:
        scores = scores_of(self.model(images))
        earlier, now = self._ends_in_softmax, are_probabilities(scores)
        self._ends_in_softmax = now if earlier is None else earlier & now
        return as_logits(scores)

    def check(self) -> None:
        """Warn if the model has returned nothing but probabilities."""
        if self._ends_in_softmax is not None:
            check_range(self._ends_in_softmax.float(), verify_no_softmax)


def verify_no_softmax(always_probabilities: float, _: float) -> None:
    """Warn if the scores were always probabilities. `check_range` passes the lowest and the highest of those flags."""
    if always_probabilities:
        warn(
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
    """Warn if an image that the model still gets right had no gradient to follow."""
    check_range((masked & (logits.argmax(1) == hard_labels(labels))).float(), _verify_gradients)


def _verify_gradients(_: float, any_is_masked: float) -> None:
    if any_is_masked:
        warn(
            "The gradient of some images is NaN or all zero, so the attack cannot follow it and overstates "
            "robustness. Look for a step in the model's `forward` that saturates or has no usable derivative, or add "
            'a gradient-free attack such as `AutoAttack(eps, attacks=["square"])`.'
        )


def warn_of_binary_activations(model: nn.Module) -> None:
    """Warn if `model` has binary activations, whose surrogate gradients need not lead to the worst case."""
    if any(isinstance(module, BinaryActivation) for module in model.modules()):
        warn(
            "The network has binary activations, whose gradients are only stand-ins, so an attack that follows them "
            "overstates robustness. For a figure, a gradient-free attack is needed too: AutoAttack includes Square."
        )
