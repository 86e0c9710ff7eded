"""Test top-1 on CIFAR-10 for float weights and for each gradient rule, with SGD and with Adam.

python benchmarks/gradient_rules.py DATA_DIR [--epochs 6] [--seeds 1]
"""

import argparse
import statistics
from functools import partial

import torch
from common import describe_machine, quiet_trainer
from lightning.pytorch import seed_everything

from lightning_utils import BinarizeWeights, CIFAR10DataModule, ImageClassifier
from lightning_utils.models import ConvNet
from lightning_utils.schedules import CosineSchedule

OPTIMIZERS = {
    "SGD at 0.05": partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=5e-4),
    "Adam at 0.003": partial(torch.optim.Adam, lr=3e-3),
}


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir")
    parser.add_argument("--cache_dir")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()
    describe_machine()
    data = CIFAR10DataModule(args.data_dir, cache_dir=args.cache_dir, batch_size=128, val_split=0)

    def top1(rule: str, optimizer: partial, seed: int) -> float:
        seed_everything(seed, verbose=False)
        model = ImageClassifier(
            ConvNet(), 10, mean=data.mean, std=data.std, optimizer=optimizer, lr_scheduler=CosineSchedule()
        )
        trainer = quiet_trainer(
            max_epochs=args.epochs, callbacks=[] if rule == "float" else [BinarizeWeights(gradient=rule)]
        )
        trainer.fit(model, data)
        return trainer.test(model, data, verbose=False)[0]["test_top1"]

    print(f"{data}\n| weights | {' | '.join(OPTIMIZERS)} |")
    for rule in ("float", "normalized", "xnor", "xnor_sgd", "ste"):
        means = [statistics.mean(top1(rule, make, seed) for seed in range(args.seeds)) for make in OPTIMIZERS.values()]
        print(f"| {rule} | {' | '.join(f'{mean:.3f}' for mean in means)} |", flush=True)


if __name__ == "__main__":
    main()
