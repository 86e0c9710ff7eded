"""advertorch's attacks, on today's torch."""

import difflib
import importlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from lightning_utils._common.arguments import number_or_fraction
from lightning_utils._common.errors import UsageError, WrongTypeError
from lightning_utils._common.requirements import import_extra
from lightning_utils.attacks.base import Attack, check_reach, per_image
from lightning_utils.attacks.loss import hard_labels, rescaled_cross_entropy
from lightning_utils.attacks.masking import Logits, check_masking, gradient_of, is_masked

# The attacks that cannot run here, each with the reason.
_REFUSED = {
    "FastFeatureAttack": "it needs a guide image for each, and is given only labels",
    "ChooseBestAttack": "it needs attacks that are tied to one model. Run an AdversarialEvaluation for each",
}
# A name in one of these sets stands for that class of advertorch and its subclasses.
_ASCEND_CROSS_ENTROPY = {"PGDAttack", "MomentumIterativeAttack", "GradientSignAttack", "GradientAttack"}
_ALWAYS_TARGETED = {"LBFGSAttack", "JacobianSaliencyMapAttack"}  # they move an image towards the label that they get
_GRADIENT_FREE = {"SinglePixelAttack", "LocalSearchAttack", "LinfSPSAAttack"}
_USE_SCIPY = {"LBFGSAttack", "SpatialTransformAttack"}
_NORMS = {"Linf": torch.inf, "L2": 2, "L1": 1}


def _zero_gradients(tensors: Tensor | Iterable[Tensor]) -> None:
    for tensor in [tensors] if isinstance(tensors, Tensor) else tensors:
        if tensor.grad is not None:
            tensor.grad = torch.zeros_like(tensor.grad)


def import_attacks() -> ModuleType:
    """Import `advertorch.attacks`. It imports `zero_gradients`, which torch has dropped, so that is added meanwhile."""
    gradcheck = vars(importlib.import_module("torch.autograd.gradcheck"))
    lent = gradcheck.setdefault("zero_gradients", _zero_gradients) is _zero_gradients
    try:
        return import_extra("advertorch.attacks", "advertorch")
    finally:
        if lent:
            del gradcheck["zero_gradients"]


@contextmanager
def _scipy_that_takes_iprint() -> Iterator[None]:
    """advertorch passes `iprint` to SciPy's L-BFGS. It only printed, and SciPy 1.18 has dropped it."""
    optimize = vars(import_extra("scipy.optimize", "advertorch"))
    minimize = optimize["fmin_l_bfgs_b"]
    optimize["fmin_l_bfgs_b"] = lambda *args, iprint=None, **options: minimize(*args, **options)
    try:
        yield
    finally:
        optimize["fmin_l_bfgs_b"] = minimize


class AdvertorchAttack(Attack):
    """One of advertorch's attacks, by name (the `advertorch` extra).

    One that can only move an image towards a label is given the likeliest wrong one.

    Args:
        name: A class in `advertorch.attacks`, such as "LinfPGDAttack".
        eps: Its `eps`, if it has one, as a number or as text such as "8/255".
        eps_iter: Its `eps_iter`, if it has one. Where its default could not cross the budget, ours does 2.5 times.
        nb_iter: Its `nb_iter`, if it has one.
        options: Its other arguments, which go under `dict_kwargs` in YAML. `num_classes` is filled in.

    >>> attack = AdvertorchAttack("MomentumIterativeAttack", eps=0.1, nb_iter=10, eps_iter=0.02, decay_factor=0.9)
    """

    def __init__(
        self,
        name: str,
        *,
        eps: float | str | None = None,
        eps_iter: float | str | None = None,
        nb_iter: int | None = None,
        **options: Any,
    ) -> None:
        attacks = import_attacks()
        known = [
            key for key, value in vars(attacks).items() if inspect.isclass(value) and issubclass(value, attacks.Attack)
        ]
        if name not in known or name == "Attack":
            close = difflib.get_close_matches(name, known) or known
            raise UsageError(f"advertorch has no attack {name!r}. Did you mean one of {close}?")
        if name in _REFUSED:
            raise UsageError(f"advertorch's {name} cannot run here: {_REFUSED[name]}.")
        budgets = {
            key: number_or_fraction(key, x) for key, x in (("eps", eps), ("eps_iter", eps_iter)) if x is not None
        }
        self.name, self.options = name, budgets | ({} if nb_iter is None else {"nb_iter": nb_iter}) | options
        signature = inspect.signature(getattr(attacks, name))
        self._needs_classes = "num_classes" in signature.parameters and "num_classes" not in self.options
        try:
            bound = signature.bind(None, **self.options, **({"num_classes": 2} if self._needs_classes else {}))
        except TypeError as error:
            raise WrongTypeError(f"{name} {error}. Its options are {list(signature.parameters)[1:]}.") from None
        if self.options.get("targeted"):
            raise UsageError("An attack is given the true labels, so `targeted=True` would help the model.")
        bound.apply_defaults()
        if (step := bound.arguments.get("eps_iter", bound.arguments.get("lr"))) is not None:
            steps, budget = bound.arguments["nb_iter"], bound.arguments["eps"]
            if "eps_iter" in bound.arguments.keys() - self.options.keys() and steps * step < budget:
                step = self.options["eps_iter"] = 2.5 * budget / steps
            self._shortfall = check_reach(steps, step, budget)

    @property
    def eps(self) -> float | None:
        """The budget, if one was given."""
        return self.options.get("eps")

    def _derives_from(self, names: set[str]) -> bool:
        attacks = import_attacks()
        return issubclass(getattr(attacks, self.name), tuple(getattr(attacks, name) for name in names))

    @property
    def needs_gradients(self) -> bool:  # type: ignore[override]
        """Whether the attack follows the model's gradient."""
        return not self._derives_from(_GRADIENT_FREE)

    def perturb(self, model: Callable[[Tensor], Tensor], images: Tensor, labels: Tensor) -> Tensor:
        logits, labels, options = Logits(model), hard_labels(labels), dict(self.options)
        with torch.no_grad():
            clean = logits(images)
        if self._needs_classes:
            options["num_classes"] = clean.shape[1]
        if self._derives_from(_ASCEND_CROSS_ENTROPY):
            options["loss_fn"] = options.get("loss_fn") or rescaled_cross_entropy
        attack, given_labels = getattr(import_attacks(), self.name)(logits, **options), labels
        if self._derives_from(_ALWAYS_TARGETED):
            attack.targeted, given_labels = True, clean.scatter(1, labels[:, None], -torch.inf).argmax(1)
        with _scipy_that_takes_iprint() if self._derives_from(_USE_SCIPY) else nullcontext():
            attacked = attack.perturb(images.clone(), given_labels).detach()
        failed = self._failures(attack, images, attacked)
        attacked = torch.where(per_image(failed, images), images, attacked)
        logits.check()
        if self.needs_gradients:
            final = logits(point := attacked.clone().requires_grad_())
            check_masking(is_masked(gradient_of(rescaled_cross_entropy(final, labels), point)), final, labels)
        return attacked

    def _failures(self, attack: Any, images: Tensor, attacked: Tensor) -> Tensor:
        """For each image, whether the attack's result is invalid, so that the clean image must take its place."""
        if attacked.isnan().any():
            raise UsageError(
                f"advertorch's {self.name} returned NaN, as its momentum attack in L2 does where a pixel has no "
                "gradient. Use PGD or AutoAttack."
            )
        # advertorch's FAB may return images beyond its `eps`.
        if self._derives_from({"FABAttack"}) and "eps" in self.options:
            return (attacked - images).flatten(1).norm(_NORMS[attack.norm], 1) > attack.eps
        # Its spatial attack returns a black image where it finds no adversarial one.
        is_black = ~attacked.flatten(1).any(1)
        return is_black & self._derives_from({"SpatialTransformAttack"})
