"""advertorch's attacks, on today's torch."""

import difflib
import importlib
import inspect
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from lightning_utils._requirements import import_extra
from lightning_utils.attacks.base import Attack, hard_labels


def _zero_gradients(tensors: Tensor | Iterable[Tensor]) -> None:
    for tensor in [tensors] if isinstance(tensors, Tensor) else tensors:
        if tensor.grad is not None:
            tensor.grad = torch.zeros_like(tensor.grad)


def import_attacks() -> ModuleType:
    """Import `advertorch.attacks`, lending torch a function that it has dropped for the import alone."""
    gradcheck = vars(importlib.import_module("torch.autograd.gradcheck"))
    lent = gradcheck.setdefault("zero_gradients", _zero_gradients) is _zero_gradients
    try:
        return import_extra("advertorch.attacks", "advertorch")
    finally:
        if lent:
            del gradcheck["zero_gradients"]


class AdvertorchAttack(Attack):
    """One of advertorch's attacks, by name (the `advertorch` extra).

    Args:
        name: A class in `advertorch.attacks`, such as "LinfPGDAttack".
        eps: Its `eps`, if it has one.
        eps_iter: Its `eps_iter`, if it has one.
        nb_iter: Its `nb_iter`, if it has one.
        options: Its other arguments, which go under `dict_kwargs` in YAML. `num_classes` is filled in.
    """

    def __init__(
        self,
        name: str,
        *,
        eps: float | None = None,
        eps_iter: float | None = None,
        nb_iter: int | None = None,
        **options: Any,
    ) -> None:
        attacks = import_attacks()
        known = [
            key for key, value in vars(attacks).items() if inspect.isclass(value) and issubclass(value, attacks.Attack)
        ]
        if name not in known or name == "Attack":
            close = difflib.get_close_matches(name, known) or known
            raise ValueError(f"advertorch has no attack {name!r}. Did you mean one of {close}?")
        common = {"eps": eps, "eps_iter": eps_iter, "nb_iter": nb_iter}
        self.name = name
        self.options = {**{key: value for key, value in common.items() if value is not None}, **options}
        signature = inspect.signature(getattr(attacks, name))
        self._needs_classes = "num_classes" in signature.parameters and "num_classes" not in self.options
        try:
            signature.bind(None, **self.options, **({"num_classes": 2} if self._needs_classes else {}))
        except TypeError as error:
            raise TypeError(f"{name} {error}. Its options are {list(signature.parameters)[1:]}.") from None
        if self.options.get("targeted"):
            raise ValueError("An attack is given the true labels, so `targeted=True` would help the model.")

    def perturb(self, model: Callable[[Tensor], Tensor], images: Tensor, labels: Tensor) -> Tensor:
        options = dict(self.options)
        if self._needs_classes:
            options["num_classes"] = model(images[:1]).shape[1]
        return getattr(import_attacks(), self.name)(model, **options).perturb(images, hard_labels(labels))
