"""Attacks that follow the gradient of the cross-entropy."""

import copy
import warnings
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from lightning_utils._arguments import real_number, whole_number
from lightning_utils._checks import check_range
from lightning_utils.attacks.base import Attack, hard_labels


class PGD(Attack):
    """Projected gradient descent (Madry et al., 2018). Results stay within `eps` and within [0, 1].

    Args:
        eps: The budget, for pixels in [0, 1].
        step_size: The length of a step, in the same norm.
        steps: The number of steps.
        norm: The norm of the budget.
        restarts: Attack this many times, and keep the worst case for each image.
        random_start: Start from a uniform point within the budget, as opposed to the image itself.
    """

    def __init__(
        self,
        eps: float = 8 / 255,
        step_size: float = 2 / 255,
        steps: int = 10,
        norm: Literal["linf", "l2"] = "linf",
        restarts: int = 1,
        *,
        random_start: bool = True,
    ) -> None:
        if norm not in ("linf", "l2"):
            raise ValueError(f'`norm` must be "linf" or "l2", got {norm!r}.')
        self.eps, self.step_size = real_number("eps", eps), real_number("step_size", step_size)
        if norm == "linf" and eps > 1:
            raise ValueError(f"`eps` is for pixels in [0, 1], got {eps}. Did you mean {eps:g}/255?")
        self.steps, self.restarts = whole_number("steps", steps), whole_number("restarts", restarts)
        if restarts > 1 and not random_start:
            raise ValueError("Without `random_start`, all `restarts` would be the same.")
        if steps * step_size < eps * (1 - 1e-6):
            warnings.warn(
                f"{steps} steps of {step_size:.3g} cannot cross a budget of {eps:.3g}, so this attack is weak and "
                "overstates robustness. Raise `step_size` or `steps`.",
                stacklevel=2,
            )
        self.norm, self.random_start = norm, random_start

    def perturb(self, model: Callable[[Tensor], Tensor], images: Tensor, labels: Tensor) -> Tensor:
        worst = self._descend(model, images, labels)
        if self.restarts == 1:
            return worst
        fooled, loss = _harm(model, worst, labels)
        for _ in range(self.restarts - 1):
            candidate = self._descend(model, images, labels)
            now_fooled, now_loss = _harm(model, candidate, labels)
            # A wrong prediction outranks a higher loss with the right one.
            worse = (now_fooled & ~fooled) | ((now_fooled == fooled) & (now_loss > loss))
            worst = torch.where(_per_image(worse, images), candidate, worst)
            fooled, loss = fooled | now_fooled, torch.where(worse, now_loss, loss)
        return worst

    def _descend(self, model: Callable[[Tensor], Tensor], images: Tensor, labels: Tensor) -> Tensor:
        clean = images.to(torch.promote_types(images.dtype, torch.float32))
        delta = self._project(self._start(clean), clean) if self.random_start else torch.zeros_like(clean)
        steepness = clean.new_zeros(())
        for _ in range(self.steps):
            gradient = _ascent(model, (clean + delta).to(images.dtype), labels).to(clean.dtype)
            steepness = steepness + gradient.amax() - gradient.amin()  # NaN if any is
            gradient.nan_to_num_(0.0, 1.0, -1.0)
            direction = gradient.sign_() if self.norm == "linf" else _unit(gradient)
            delta = self._project(delta.add_(direction, alpha=self.step_size), clean)
        if self.eps:
            check_range((steepness > 0).float(), _verify_gradient)
        attacked = delta.add(clean).clamp_(0, 1).to(images.dtype)
        if attacked.dtype != clean.dtype:  # in half precision, round towards the image to stay within the budget
            attacked = torch.where((attacked - clean).abs() > delta.abs(), attacked.nextafter(images), attacked)
        return attacked

    def _start(self, clean: Tensor) -> Tensor:
        if self.norm == "linf":
            return torch.empty_like(clean).uniform_(-self.eps, self.eps)
        radius = self.eps * clean.new_empty(len(clean)).uniform_() ** (1 / clean[0].numel())
        return _unit(torch.randn_like(clean)) * _per_image(radius, clean)

    def _project(self, delta: Tensor, clean: Tensor) -> Tensor:
        if self.norm == "linf":
            return delta.clamp_(-self.eps, self.eps).add_(clean).clamp_(0, 1).sub_(clean)
        delta = delta.add_(clean).clamp_(0, 1).sub_(clean)
        return delta.mul_((self.eps / _length(delta)).clamp_(max=1))


class FGSM(PGD):
    """The fast gradient sign method (Goodfellow et al., 2015): one step within an L-infinity budget.

    Args:
        eps: The budget, for pixels in [0, 1].
        step_size: The length of the step; by default `eps`. Wong et al. (2020) take 1.25 times that.
        random_start: Start from a uniform point within the budget, as Wong et al. do.
    """

    def __init__(self, eps: float = 8 / 255, *, step_size: float | None = None, random_start: bool = False) -> None:
        super().__init__(eps, eps if step_size is None else step_size, 1, random_start=random_start)


def weakened(attack: Callable, fraction: float) -> Callable:
    """`attack` at a fraction of its budget. An attack of unknown budget has its perturbation scaled."""
    if fraction >= 1:
        return attack
    if isinstance(attack, PGD):
        attack = copy.copy(attack)
        attack.eps, attack.step_size = fraction * attack.eps, fraction * attack.step_size
        return attack
    return lambda model, images, labels: images.lerp(attack(model, images.clone(), labels).to(images), fraction)


def _verify_gradient(always_usable: float, _: float) -> None:
    if not always_usable:
        warnings.warn(
            "The gradient of the images is NaN or all zero, so the attack cannot follow it and overstates "
            "robustness. Look for a step in the model's `forward` that has no usable derivative.",
            stacklevel=2,
        )


def _per_image(values: Tensor, images: Tensor) -> Tensor:
    return values.view(-1, *[1] * (images.ndim - 1))


def _length(batch: Tensor) -> Tensor:
    return _per_image(batch.flatten(1).norm(dim=1), batch).clamp_(min=torch.finfo(batch.dtype).tiny)


def _unit(batch: Tensor) -> Tensor:
    return batch / _length(batch)


def _ascent(model: Callable[[Tensor], Tensor], images: Tensor, labels: Tensor) -> Tensor:
    """The direction in which each image's cross-entropy rises.

    On a confident model the gradient itself rounds to zero, which would pass for robustness. Only its
    direction matters, so each image's is scaled to about 1 before it is sent back through the model.
    """
    logits = model(images.requires_grad_())
    if not logits.requires_grad:
        raise RuntimeError(
            "No gradient reaches the images: the model's `forward` detaches them, or turns gradients off."
        )
    scores = logits.detach().to(torch.promote_types(logits.dtype, torch.float32)).requires_grad_()
    (slope,) = torch.autograd.grad(functional.cross_entropy(scores, labels, reduction="sum"), scores)
    true = hard_labels(labels)[:, None]
    own = slope.abs().amax(1, keepdim=True) if labels.is_floating_point() else slope.gather(1, true)
    # Where the true class has probability 1 to rounding, the exact direction is the softmax over its rivals.
    limit = scores.detach().scatter(1, true, -torch.inf).softmax(1).scatter_(1, true, -1.0)
    # A power of two rounds nothing, but Apple's GPU has no `frexp`.
    scaled = slope.ldexp(-own.frexp().exponent) if own.is_cpu else slope / own.abs()
    slope = torch.where(own == 0, limit, scaled)
    (gradient,) = torch.autograd.grad(logits, images, slope.to(logits.dtype))
    return gradient


@torch.no_grad()
def _harm(model: Callable[[Tensor], Tensor], images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    logits = model(images).float()
    return logits.argmax(1) != hard_labels(labels), functional.cross_entropy(logits, labels, reduction="none")
