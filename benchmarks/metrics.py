"""One update at batch 256 against torchmetrics, with input checks on for both sides.

python benchmarks/metrics.py [--device cuda]
"""

import argparse
from functools import partial

import torch
from common import describe_machine, race
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassConfusionMatrix

from lightning_utils import ConfusionPrecision, TopKAccuracy


def main() -> None:
    """Print microseconds and ratios."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    describe_machine(device)
    torch.manual_seed(0)
    for classes in (10, 200, 1000):
        batch = torch.randn(256, classes, device=device), torch.randint(classes, (256,), device=device)
        pairs = {
            "top-1 and top-5": (
                MetricCollection({f"top{k}": TopKAccuracy(classes, k) for k in (1, 5)}),
                MetricCollection({f"top{k}": MulticlassAccuracy(classes, top_k=k, average="micro") for k in (1, 5)}),
            ),
            "confusion": (ConfusionPrecision(classes), MulticlassConfusionMatrix(classes)),
        }
        for title, (ours, theirs) in pairs.items():
            work = {
                "ours": partial(ours.to(device).update, *batch),
                "theirs": partial(theirs.to(device).update, *batch),
            }
            mine, peer = race(work, rounds=21, repeat=20).values()
            print(
                f"{title:<16}{classes:>5} classes: {1e6 * mine:6.0f} us, peer {1e6 * peer:6.0f} us, {peer / mine:5.1f}x"
            )


if __name__ == "__main__":
    main()
