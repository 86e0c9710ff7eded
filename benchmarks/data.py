"""Images per second on one thread, against torchvision's transforms in a DataLoader and against kornia.

python benchmarks/data.py DATA_DIR [--device cuda] [--against REVISION] [--only WORD]
"""

import argparse
import importlib.util
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from common import describe_machine, package_at, race
from torch.utils.data import DataLoader, default_collate
from torchvision import datasets, transforms
from torchvision.transforms import v2

import lightning_utils

ARCHIVES = {
    "CIFAR10": "cifar-10-python.tar.gz",
    "CIFAR100": "cifar-100-python.tar.gz",
    "TinyImageNet": "tiny-imagenet-200.zip",
}
CROP, FLIP, TO_TENSOR = transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip(), transforms.ToTensor()


@dataclass
class Case:
    """One pipeline. `steps` is torchvision's list, which is our `augment` too unless it is the dataset's usual one."""

    title: str
    dataset: str
    steps: list[Callable]
    in_kornia: Callable[[ModuleType], list[Callable]]  # what stands before its flip
    is_usual: bool = False
    mixing: list[Callable] = field(default_factory=list)  # which torchvision applies to the collated batch


CASES = [
    Case("crop and flip", "CIFAR10", [CROP, FLIP, TO_TENSOR], lambda k: [k.RandomCrop((32, 32), 4)], is_usual=True),
    Case(
        "crop, flip and rotation",
        "CIFAR100",
        [CROP, FLIP, transforms.RandomRotation(15), TO_TENSOR],
        lambda k: [k.RandomCrop((32, 32), 4), k.RandomRotation(15, "nearest", p=1)],
        is_usual=True,
    ),
    Case(
        "crop and flip",
        "TinyImageNet",
        [transforms.RandomCrop(64, padding=4), FLIP, TO_TENSOR],
        lambda k: [k.RandomCrop((64, 64), 4)],
        is_usual=True,
    ),
    Case(
        "reflected crop, flip and erasing",
        "CIFAR10",
        [transforms.RandomCrop(32, padding=4, padding_mode="reflect"), FLIP, TO_TENSOR, transforms.RandomErasing()],
        lambda k: [k.RandomCrop((32, 32), 4, padding_mode="reflect"), k.RandomErasing()],
    ),
    Case(
        "crop, flip and mixup",
        "CIFAR10",
        [CROP, FLIP, TO_TENSOR],
        lambda k: [k.RandomCrop((32, 32), 4), k.RandomMixUpV2()],
        mixing=[v2.MixUp(num_classes=10)],
    ),
    Case(
        "resized crop and flip",
        "CIFAR10",
        [transforms.RandomResizedCrop(32), FLIP, TO_TENSOR],
        lambda k: [k.RandomResizedCrop((32, 32))],
    ),
    Case(
        "crop, flip and TrivialAugment",
        "CIFAR10",
        [CROP, FLIP, transforms.TrivialAugmentWide(), TO_TENSOR],
        lambda k: [k.RandomCrop((32, 32), 4), k.auto.TrivialAugment()],
    ),
]


def torchvision_loader(case: Case, folder: str, batch_size: int, workers: int) -> DataLoader:
    """The usual per-image pipeline."""
    transform = transforms.Compose(case.steps)
    if case.dataset == "TinyImageNet":
        dataset = datasets.ImageFolder(f"{folder}/tiny-imagenet-200/train", transform)
    else:
        with mock.patch.object(datasets.cifar, "check_integrity", return_value=True):  # a subset will do
            dataset = getattr(datasets, case.dataset)(folder, transform=transform)
    collate = (lambda items: case.mixing[0](*default_collate(items))) if case.mixing else None
    return DataLoader(
        dataset, batch_size, True, num_workers=workers, persistent_workers=workers > 0, collate_fn=collate
    )


def epoch(loader: Iterable, augment: Callable = lambda images: images) -> int:
    """One pass over a loader."""
    return sum(len(augment(images)) for images, _ in loader)


def measure(case: Case, scratch: str, options: dict[str, Any], earlier: ModuleType | None) -> None:
    """Time whole epochs of the same images, shuffling included."""

    def loader(package: ModuleType, augment: object) -> DataLoader:
        kind, cache = getattr(package, f"{case.dataset}DataModule"), f"{scratch}/{package.__name__}"
        return kind(augment=augment, cache_dir=cache, **options).train_dataloader()

    ours, plain = loader(lightning_utils, case.is_usual or case.steps + case.mixing), loader(lightning_utils, False)
    work = {
        "torchvision": partial(epoch, torchvision_loader(case, scratch, ours.batch_size, 0)),
        "torchvision, 2 workers": partial(epoch, torchvision_loader(case, scratch, ours.batch_size, 2)),
    }
    if importlib.util.find_spec("kornia"):  # on our plain batches
        k = importlib.import_module("kornia.augmentation")
        work["kornia"] = partial(epoch, plain, torch.nn.Sequential(*case.in_kornia(k), k.RandomHorizontalFlip()))
    work |= {"ours": partial(epoch, ours), "limit: no augmentation": partial(epoch, plain)}
    seconds, count = race(work, rounds=5), len(ours.dataset)
    print(f"{case.dataset}, {case.title}: {count:,} images")
    for name, taken in seconds.items():
        print(f"  {name:<24}{count / taken:>10,.0f} images/s {seconds['torchvision'] / taken:7.1f}x", flush=True)
    if earlier and case.is_usual:
        pair = race({"now": work["ours"], "then": partial(epoch, loader(earlier, True))}, rounds=60)
        print(f"  {pair['then'] / pair['now']:.2f} times as fast as the earlier revision", flush=True)


def main() -> None:
    """Measure each case."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_dir", type=Path, help="holds the three datasets' archives")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--against", help="also time the usual augmentations of this git revision")
    parser.add_argument("--only", default="", help="leave out the cases whose title lacks this")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    describe_machine(args.device)
    options = {"data_dir": args.data_dir, "val_split": 0, "download": False, "device": args.device}
    earlier, cases = args.against and package_at(args.against), [case for case in CASES if args.only in case.title]
    with tempfile.TemporaryDirectory() as scratch:
        for dataset in {case.dataset for case in cases}:
            shutil.unpack_archive(args.data_dir / ARCHIVES[dataset], scratch)
        for case in cases:
            measure(case, scratch, options, earlier)


if __name__ == "__main__":
    main()
