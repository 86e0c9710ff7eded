"""Attacks that follow the gradient of the cross-entropy."""

import copy
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from lightning_utils._common.arguments import number_or_fraction, real_number, whole_number
from lightning_utils._common.errors import UsageError
from lightning_utils.attacks.base import Attack, check_budget, check_reach, per_image
from lightning_utils.attacks.loss import hard_labels, rescaled_cross_entropy
from lightning_utils.attacks.masking import Logits, check_masking, gradient_of, is_masked


class PGD(Attack):
    """Projected gradient descent (Madry et al., 2018). Results stay within `eps` and within [0, 1].

    With `g` the gradient of the cross-entropy with respect to an image, a step adds `step_size * sign(g)`, or
    `step_size * g / norm(g)` for "l2", and then goes back to the nearest point that is allowed.

    Args:
        eps: The budget, for pixels in [0, 1], as a number or as text such as "8/255".
        step_size: The length of a step, in the same norm. By default a quarter of `eps`, or more if there are fewer
            than four steps.
        steps: The number of steps.
        norm: The norm of the budget.
        restarts: Attack this many times, and keep the worst case for each image.
        random_start: Start from a uniform point within the budget, as opposed to the image itself.
        start_noise: Let the random start be Gaussian noise with this standard deviation instead, as TRADES does.
        noise_draws: For a model that draws noise, average each gradient over so many passes (Athalye et al., 2018).

    >>> import torch
    >>> from lightning_utils.models import ConvNet
    >>> images, labels = torch.rand(2, 3, 8, 8), torch.tensor([3, 5])
    >>> attacked = PGD(eps=0.1, step_size=0.025, steps=10)(ConvNet(), images, labels)
    >>> round((attacked - images).abs().max().item(), 4)
    0.1
    """

    start_noise: float | None = None  # a class attribute, since an attack that release 0.1 pickled lacks it
    _leaves_the_model_alone = True

    def __init__(
        self,
        eps: float | str = 8 / 255,
        step_size: float | str | None = None,
        steps: int = 10,
        norm: Literal["linf", "l2"] = "linf",
        restarts: int = 1,
        *,
        random_start: bool = True,
        start_noise: float | None = None,
        noise_draws: int = 1,
    ) -> None:
        self.eps, steps = number_or_fraction("eps", eps), whole_number("steps", steps)
        self.step_size = self.eps / min(steps, 4) if step_size is None else number_or_fraction("step_size", step_size)
        self.steps, self.restarts = steps, whole_number("restarts", restarts)
        if noise_draws != 1:
            self.noise_draws = whole_number("noise_draws", noise_draws)
        self.norm, self.random_start = norm, random_start
        check_budget(self.eps, norm)
        self._shortfall = check_reach(self.steps, self.step_size, self.eps)
        if restarts > 1 and not random_start:
            raise UsageError("Without `random_start`, all `restarts` would be the same.")
        if start_noise is not None:
            if not random_start:
                raise UsageError("`start_noise` is a kind of `random_start`, which is off.")
            self.start_noise = real_number("start_noise", start_noise)

    def perturb(self, model: Callable[[Tensor], Tensor], images: Tensor, labels: Tensor) -> Tensor:
        logits = Logits(model)
        worst = self._ascend(logits, images, labels)
        logits.check()
        if self.restarts == 1:
            return worst
        fooled, loss = _fooled_and_loss(logits, worst, labels)
        for _ in range(self.restarts - 1):
            candidate = self._ascend(logits, images, labels)
            now_fooled, now_loss = _fooled_and_loss(logits, candidate, labels)
            # A wrong prediction outranks a higher loss with the right one.
            worse = (now_fooled & ~fooled) | ((now_fooled == fooled) & (now_loss > loss))
            worst = torch.where(per_image(worse, images), candidate, worst)
            fooled, loss = fooled | now_fooled, torch.where(worse, now_loss, loss)
        return worst

    def _ascend(self, model: Logits, images: Tensor, labels: Tensor) -> Tensor:
        """Run the steps once, from a new start, and return the attacked images."""
        clean = images.to(torch.promote_types(images.dtype, torch.float32))
        delta, masked = self._start(clean), clean.new_zeros(len(clean), dtype=torch.bool)
        for _ in range(self.steps):
            logits = model(point := (clean + delta).to(images.dtype).requires_grad_())
            gradient = gradient_of(rescaled_cross_entropy(logits, labels), point).to(clean.dtype)
            for _ in range(self.noise_draws - 1):
                gradient = gradient + gradient_of(rescaled_cross_entropy(model(point), labels), point)
            masked |= is_masked(gradient)
            gradient.nan_to_num_(0.0, 1.0, -1.0)
            direction = gradient.sign_() if self.norm == "linf" else _unit_vectors(gradient)
            delta = self._project(delta.add_(direction, alpha=self.step_size), clean)
        if self.eps:
            check_masking(masked, logits, labels)
        attacked = delta.add(clean).clamp_(0, 1).to(images.dtype)
        if attacked.dtype != clean.dtype:  # in half precision, round towards the image to stay within the budget
            attacked = torch.where((attacked - clean).abs() > delta.abs(), attacked.nextafter(images), attacked)
        return attacked

    def _start(self, clean: Tensor) -> Tensor:
        if not self.random_start:
            return torch.zeros_like(clean)
        if self.start_noise is not None:
            return self.start_noise * torch.randn_like(clean)
        if self.norm == "linf":
            return self._project(torch.empty_like(clean).uniform_(-self.eps, self.eps), clean)
        radius = self.eps * clean.new_empty(len(clean)).uniform_() ** (1 / clean[0].numel())
        return self._project(_unit_vectors(torch.randn_like(clean)) * per_image(radius, clean), clean)

    def _project(self, delta: Tensor, clean: Tensor) -> Tensor:
        """Shrink the perturbation `delta`, in place, until it is within the budget and the image within [0, 1]."""
        if self.norm == "linf":
            return delta.clamp_(-self.eps, self.eps).add_(clean).clamp_(0, 1).sub_(clean)
        delta = delta.add_(clean).clamp_(0, 1).sub_(clean)
        return delta.mul_((self.eps / _l2_norms(delta)).clamp_(max=1))


class FGSM(PGD):
    """The fast gradient sign method (Goodfellow et al., 2015): one step within an L-infinity budget.

    The result is `x + step_size * sign(g)`, where `g` is the gradient of the cross-entropy with respect to the images
    `x`, clipped to the budget and to [0, 1].

    Args:
        eps: The budget, for pixels in [0, 1], as a number or as text such as "8/255".
        step_size: The length of the step; by default `eps`. Wong et al. (2020) take 1.25 times that.
        random_start: Start from a uniform point within the budget, as Wong et al. do.

    >>> import torch
    >>> from lightning_utils.models import ConvNet
    >>> images, labels = torch.rand(2, 3, 8, 8), torch.tensor([3, 5])
    >>> attacked = FGSM(eps=0.1)(ConvNet(), images, labels)
    >>> round((attacked - images).abs().max().item(), 4)
    0.1
    """

    _leaves_the_model_alone = True

    def __init__(
        self, eps: float | str = 8 / 255, *, step_size: float | str | None = None, random_start: bool = False
    ) -> None:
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


def _l2_norms(batch: Tensor) -> Tensor:
    """The L2 norm of each image. It is never 0, so that it can be divided by."""
    return per_image(batch.flatten(1).norm(dim=1), batch).clamp_(min=torch.finfo(batch.dtype).tiny)


def _unit_vectors(batch: Tensor) -> Tensor:
    return batch / _l2_norms(batch)


@torch.no_grad()
def _fooled_and_loss(model: Logits, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """For each image, whether the model gets it wrong, and its cross-entropy."""
    logits = model(images)
    return logits.argmax(1) != hard_labels(labels), functional.cross_entropy(logits, labels, reduction="none")
