"""Batches per second against torchvision and kornia, and the cost of building and opening the cache.

python benchmarks/data.py DATA_DIR [--device cuda]    the pipelines, one thread each
python benchmarks/data.py --build 25000 100000        a generated Tiny ImageNet of each size (Linux)
"""

import argparse
import contextlib
import importlib.util
import io
import os
import re
import shutil
import tempfile
import threading
import time
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from common import describe_machine, race
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from lightning_utils import CIFAR10DataModule, CIFAR100DataModule, TinyImageNetDataModule

PIPELINES = [
    ("CIFAR-10, crop and flip", CIFAR10DataModule, "cifar-10-python.tar.gz", 0),
    ("CIFAR-100, crop, flip and rotation", CIFAR100DataModule, "cifar-100-python.tar.gz", 15),
    ("Tiny ImageNet, crop and flip", TinyImageNetDataModule, "tiny-imagenet-200.zip", 0),
]


def torchvision_dataset(kind: type, folder: str, size: int, degrees: int) -> torch.utils.data.Dataset:
    """The usual per-image pipeline."""
    steps = [transforms.RandomCrop(size, padding=4), transforms.RandomHorizontalFlip()]
    transform = transforms.Compose(
        [*steps, *[transforms.RandomRotation(degrees)] * bool(degrees), transforms.ToTensor()]
    )
    if kind is TinyImageNetDataModule:
        return datasets.ImageFolder(f"{folder}/tiny-imagenet-200/train", transform)
    with mock.patch.object(datasets.cifar, "check_integrity", return_value=True):  # a subset will do
        return getattr(datasets, kind.__name__.removesuffix("DataModule"))(folder, transform=transform)


def with_kornia(loader: Iterable, size: int, degrees: int) -> Iterator:
    """kornia's augmentation of our plain batches."""
    from kornia import augmentation as k

    steps = [k.RandomCrop((size, size), padding=4), k.RandomHorizontalFlip()]
    augment = torch.nn.Sequential(*steps, *[k.RandomRotation(degrees, "nearest", p=1)] * bool(degrees))
    return ((augment(images), labels) for images, labels in loader)


def epoch(make: Callable[[], Iterable]) -> Callable[[], int]:
    """One pass over a loader."""
    return lambda: sum(len(labels) for _, labels in make())


def pipeline(title: str, kind: type, data_dir: Path, scratch: str, degrees: int, device: str) -> None:
    """Time whole epochs of the same images, shuffling included."""
    options = {"cache_dir": f"{scratch}/cache", "val_split": 0, "download": False, "device": device}
    plain = kind(data_dir, augment=False, **options).train_dataloader()
    start = time.perf_counter()
    data = kind(data_dir, **options)
    next(iter(ours := data.train_dataloader()))
    first, size = time.perf_counter() - start, data.dims[1]
    theirs = torchvision_dataset(kind, scratch, size, degrees)
    workers = DataLoader(theirs, data.batch_size, shuffle=True, num_workers=2, persistent_workers=True)
    work = {
        "torchvision": epoch(lambda: DataLoader(theirs, data.batch_size, shuffle=True)),
        "torchvision, 2 workers": epoch(lambda: workers),
        "ours": epoch(lambda: ours),
        "limit: no augmentation": epoch(lambda: plain),
    }
    if importlib.util.find_spec("kornia"):
        work["kornia"] = epoch(lambda: with_kornia(plain, size, degrees))
    seconds = race(work, rounds=5)
    print(f"{title}: {len(theirs):,} images, first batch after {first:.2f} s with a warm cache")
    for name, taken in seconds.items():
        print(f"  {name:<24}{len(theirs) / taken:>10,.0f} images/s {seconds['torchvision'] / taken:7.1f}x", flush=True)


def anonymous_memory() -> int:
    """Bytes of this process and its children that are not mapped files."""
    children = "".join(path.read_text() for path in Path("/proc/self/task").glob("*/children")).split()
    status = "".join(Path(f"/proc/{process}/status").read_text() for process in ["self", *children])
    return 1024 * sum(map(int, re.findall(r"RssAnon:\s*(\d+)", status)))


def build(count: int, scratch: Path, unpack: bool) -> None:
    """Time a cold and a warm start on `count` training images and a tenth as many for `val`."""
    jpegs = []
    for pixels in np.random.RandomState(0).randint(256, size=(50, 16, 16, 3), dtype=np.uint8):
        Image.fromarray(pixels).resize((64, 64)).save(buffer := io.BytesIO(), "JPEG")
        jpegs.append(buffer.getvalue())
    with zipfile.ZipFile(archive := scratch / "tiny-imagenet-200.zip", "w") as packed:
        for i in range(count + count // 10):
            packed.writestr(f"{'train' if i < count else 'val'}/n{i % 200:08}/images/{i}.JPEG", jpegs[i % 50])
    del packed
    if unpack:
        shutil.unpack_archive(archive, scratch)
        archive.unlink()
    levels, finished = [anonymous_memory()], threading.Event()

    def watch() -> None:
        while not finished.wait(0.1):
            with contextlib.suppress(OSError):  # a worker has just ended
                levels.append(anonymous_memory())

    def first_batch() -> float:
        start = time.perf_counter()
        next(iter(TinyImageNetDataModule(scratch, download=False).train_dataloader()))
        return time.perf_counter() - start

    threading.Thread(target=watch, daemon=True).start()
    before, cold = sum(os.times()[:4]), first_batch()
    cores = (sum(os.times()[:4]) - before) / cold
    finished.set()
    fastest, _, median, _, slowest = sorted(first_batch() for _ in range(5))
    print(
        f"{count:,} images, {'unpacked' if unpack else 'zipped'}: built in {cold:.1f} s on {cores:.1f} cores with "
        f"{(max(levels) - levels[0]) / 1e6:.0f} MB; "
        f"warm, the first batch takes {median:.2f} s ({fastest:.2f} to {slowest:.2f})",
        flush=True,
    )


def main() -> None:
    """Run one of the two benchmarks."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_dir", nargs="?", type=Path, help="holds the three datasets' archives")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--build", type=int, nargs="+", default=[])
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    describe_machine(args.device)
    for title, kind, archive, degrees in PIPELINES if args.data_dir else []:
        with tempfile.TemporaryDirectory() as scratch:
            shutil.unpack_archive(args.data_dir / archive, scratch)
            pipeline(title, kind, args.data_dir, scratch, degrees, args.device)
    for count, unpack in [(count, False) for count in args.build] + [(count, True) for count in args.build[-1:]]:
        with tempfile.TemporaryDirectory() as scratch:
            build(count, Path(scratch), unpack)


if __name__ == "__main__":
    main()
