"""Robust accuracy on MNIST at a budget of 0.3, after normal and after adversarial training.

python benchmarks/robust_mnist.py DATA_DIR [--training normal adversarial]
"""

import argparse
from functools import partial

import torch
from common import describe_machine, quiet_trainer
from lightning.pytorch import seed_everything

from lightning_utils import AdversarialEvaluation, ImageClassifier, MNISTDataModule
from lightning_utils.attacks import PGD, AdvertorchAttack
from lightning_utils.models import ConvNet
from lightning_utils.schedules import CosineSchedule


def main() -> None:
    """Train each network, and attack all 10,000 test images with PGD-40, ours and advertorch's."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir")
    parser.add_argument("--cache_dir")
    parser.add_argument("--training", nargs="+", choices=["normal", "adversarial"], default=["normal", "adversarial"])
    args = parser.parse_args()
    describe_machine()
    for training in args.training:
        seed_everything(0, verbose=False)
        data = MNISTDataModule(args.data_dir, cache_dir=args.cache_dir, batch_size=100, val_split=0)
        model = ImageClassifier(
            ConvNet(num_classes=10, in_channels=1),
            10,
            mean=data.mean,
            std=data.std,
            optimizer=partial(torch.optim.Adam, lr=3e-3),
            lr_scheduler=CosineSchedule(),
            attack=PGD(0.3, 0.08, steps=7) if training == "adversarial" else None,
            attack_warmup_epochs=0.5 if training == "adversarial" else 0,
        )
        theirs = AdvertorchAttack("LinfPGDAttack", eps=0.3, eps_iter=0.01, nb_iter=40)
        evaluations = [AdversarialEvaluation(PGD(0.3, 0.01, 40)), AdversarialEvaluation(theirs, name="advertorch")]
        quiet_trainer(max_epochs=2).fit(model, data)
        (result,) = quiet_trainer(callbacks=evaluations).test(model, data, verbose=False)
        # Small steps on a network trained against large ones could flatter it, so a stronger attack checks.
        stronger = AdversarialEvaluation(PGD(0.3, 0.02, 100, restarts=2))
        (check,) = quiet_trainer(callbacks=[stronger], limit_test_batches=10).test(model, data, verbose=False)
        print(
            f"{training}: clean {result['test_top1']:.4f}, our PGD-40 {result['test_robust_top1']:.4f}, "
            f"advertorch's {result['test_advertorch_top1']:.4f}; "
            f"PGD-100 with 2 restarts on 1,000 images {check['test_robust_top1']:.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
