"""PGD-10 against advertorch's and torchattacks', on the same model and batch.

pip install --no-deps torchattacks
python benchmarks/attacks.py [--device cuda]
"""

import argparse
import importlib.util
import statistics
from functools import partial

import torch
from common import describe_machine, timings

from lightning_utils.attacks import PGD
from lightning_utils.attacks.advertorch import import_attacks
from lightning_utils.models import ConvNet, PreActResNet


def main() -> None:
    """Print the median of each peer's time over ours in the same round."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    describe_machine(device)
    for net, size, rounds in ((ConvNet(), 64, 21), (PreActResNet(), 4, 11)):
        net.to(device).eval()
        batch = torch.rand(size, 3, 32, 32, device=device), torch.randint(10, (size,), device=device)
        attacks = {
            "ours": partial(PGD(8 / 255, 2 / 255, 10), net),
            "advertorch": import_attacks().LinfPGDAttack(net, eps=8 / 255, eps_iter=2 / 255, nb_iter=10).perturb,
        }
        if importlib.util.find_spec("torchattacks"):
            attacks["torchattacks"] = importlib.import_module("torchattacks").PGD(net, 8 / 255, 2 / 255, 10)
        times = timings({name: partial(attack, *batch) for name, attack in attacks.items()}, rounds)
        ours = times.pop("ours")
        print(f"{type(net).__name__}, batch {size}: ours takes {1e3 * statistics.median(ours):.0f} ms")
        for name, theirs in times.items():
            low, middle, high = statistics.quantiles([a / b for a, b in zip(theirs, ours, strict=True)])
            print(f"  {name:<13}{middle:.2f} times as long (quartiles {low:.2f} to {high:.2f})", flush=True)


if __name__ == "__main__":
    main()
