"""Adversarial attacks. An attack is any callable `(model, images, labels) -> images`, with pixels in [0, 1]."""

from lightning_utils.attacks.advertorch import AdvertorchAttack
from lightning_utils.attacks.autoattack import AutoAttack
from lightning_utils.attacks.base import Attack
from lightning_utils.attacks.gradient import FGSM, PGD

__all__ = ["FGSM", "PGD", "AdvertorchAttack", "Attack", "AutoAttack"]
