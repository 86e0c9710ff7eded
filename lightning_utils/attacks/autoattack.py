"""AutoAttack, by pyautoattack."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from lightning_utils._common.arguments import number_or_fraction
from lightning_utils._common.devices import seeded
from lightning_utils._common.errors import UsageError, warn
from lightning_utils._common.requirements import import_extra
from lightning_utils.attacks.base import Attack, check_budget
from lightning_utils.attacks.loss import hard_labels
from lightning_utils.attacks.masking import Logits

_STANDARD = ("apgd-ce", "apgd-t", "fab-t", "square")
_FEWEST_CLASSES = {"apgd-ce": 2, "apgd-dlr": 3, "apgd-t": 4, "fab": 2, "fab-t": 4, "square": 2}


class AutoAttack(Attack):
    """The ensemble of Croce and Hein (2020), which has no step to tune (the `autoattack` extra).

    Each attack takes the images that withstood the earlier ones. An image that withstands all comes back unchanged.

    Args:
        eps: The budget, for pixels in [0, 1], as a number or as text such as "8/255".
        norm: The norm of the budget.
        attacks: Some of "apgd-ce", "apgd-dlr", "apgd-t", "fab", "fab-t" and "square". By default the standard
            version's: "apgd-ce", "apgd-t", "fab-t" and "square". The targeted ones need four classes.

    >>> standard = AutoAttack("8/255")
    >>> quicker = AutoAttack("8/255", attacks=["apgd-ce", "apgd-t"])
    """

    def __init__(
        self, eps: float | str, *, norm: Literal["linf", "l2"] = "linf", attacks: Sequence[str] | None = None
    ) -> None:
        import_extra("pyautoattack", "autoattack")
        self.eps, self.norm = number_or_fraction("eps", eps), norm
        check_budget(self.eps, norm)
        self.attacks = [attacks] if isinstance(attacks, str) else list(_STANDARD if attacks is None else attacks)
        if not self.attacks or not set(self.attacks) <= _FEWEST_CLASSES.keys():
            raise UsageError(f"`attacks` must be some of {list(_FEWEST_CLASSES)}, got {self.attacks}.")

    @property
    def needs_gradients(self) -> bool:  # type: ignore[override]
        """Whether all the chosen attacks follow gradients. Square is the one that does not."""
        return "square" not in self.attacks

    def perturb(self, model: Callable[[Tensor], Tensor], images: Tensor, labels: Tensor) -> Tensor:
        logits, seed = Logits(lambda batch: model(batch.to(images.dtype))), int(torch.randint(2**31, ()))
        with torch.no_grad():
            classes = logits(images).shape[1]
        logits.check()
        suite = import_extra("pyautoattack", "autoattack").AutoAttack(
            logits, eps=self.eps, norm=self.norm.capitalize(), seed=seed, device=images.device, version="standard"
        )
        suite.attacks_to_run = self._attacks_for(classes)
        for targeted in (suite.apgd_targeted, suite.fab):
            targeted.n_target_classes = min(targeted.n_target_classes, classes - 1)
        with seeded(seed, images.device):  # the suite seeds torch's own generator
            attacked, _ = suite.run_standard_evaluation(images.float(), hard_labels(labels), batch_size=len(images))
        return attacked.to(images.dtype)

    def _attacks_for(self, classes: int) -> list[str]:
        """Those of the chosen attacks that can run with so many classes. A warning names the others."""
        possible = [name for name in self.attacks if classes >= _FEWEST_CLASSES[name]]
        if not possible:
            raise UsageError(f'{self.attacks} cannot run with {classes} classes. Choose "apgd-ce", "fab" or "square".')
        if left_out := [name for name in self.attacks if name not in possible]:
            warn(
                f"With only {classes} classes, AutoAttack leaves out {left_out}, and runs {possible}. The targeted "
                "attacks need four classes. Say so beside the figure."
            )
        return possible
