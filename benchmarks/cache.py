"""The time and the memory that it takes to decode generated images into the cache, and to open it again (Linux).

python benchmarks/cache.py --tiny 25000 100000      Tiny ImageNet with so many training images, zipped and unpacked
python benchmarks/cache.py --photos 2000 20000      a folder of photographs of 500 x 375 pixels, kept at 256 x 256

With `--against REVISION`, each case also runs on that git revision, in turns.
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import re
import shutil
import tempfile
import threading
import time
import warnings
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
from common import describe_machine, package_at
from PIL import Image

import lightning_utils


def jpegs(width: int, height: int) -> list[bytes]:
    """Fifty files with about as much detail as a photograph has."""
    files = []
    for pixels in np.random.RandomState(0).randint(256, size=(50, height // 4, width // 4, 3), dtype=np.uint8):
        Image.fromarray(pixels).resize((width, height)).save(buffer := io.BytesIO(), "JPEG")
        files.append(buffer.getvalue())
    return files


def tiny_imagenet(count: int, folder: Path, unpack: bool) -> tuple[str, dict]:
    """Write `count` training images, and a tenth as many for `val`."""
    files = jpegs(64, 64)
    with zipfile.ZipFile(archive := folder / "tiny-imagenet-200.zip", "w") as packed:
        for i in range(count + count // 10):
            packed.writestr(f"{'train' if i < count else 'val'}/n{i % 200:08}/images/{i}.JPEG", files[i % 50])
    if unpack:
        shutil.unpack_archive(archive, folder)
        archive.unlink()
    return "TinyImageNetDataModule", {"data_dir": folder, "download": False}


def photos(count: int, folder: Path) -> tuple[str, dict]:
    """Write `count` photographs into ten class folders."""
    files = jpegs(500, 375)
    for i in range(count):
        (folder / str(i % 10)).mkdir(exist_ok=True)
        (folder / f"{i % 10}/{i}.jpg").write_bytes(files[i % 50])
    return "ImageFolderDataModule", {"data_dir": folder, "image_size": 256, "batch_size": 32}


def anonymous_memory() -> int:
    """The bytes of this process and its workers that are not mapped files. What they share counts once."""
    total = 0
    for pid in (os.getpid(), *(worker.pid for worker in multiprocessing.active_children())):
        with contextlib.suppress(OSError, TypeError):  # it has just ended
            total += int(re.search(r"Pss_Anon:\s*(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())[1])
    return 1024 * total


def measure(title: str, revision: str | None, kind: str, options: dict) -> None:
    """Time a cold start, and five warm ones."""
    make = partial(getattr(package_at(revision) if revision else lightning_utils, kind), **options)
    warnings.simplefilter("ignore")
    levels, finished = [anonymous_memory()], threading.Event()

    def watch() -> None:
        while not finished.wait(0.1):
            levels.append(anonymous_memory())

    def first_batch() -> float:
        start = time.perf_counter()
        next(iter(make().train_dataloader()))
        return time.perf_counter() - start

    threading.Thread(target=watch, daemon=True).start()
    before, cold = sum(os.times()[:4]), first_batch()
    cores = (sum(os.times()[:4]) - before) / cold
    finished.set()
    fastest, _, median, _, slowest = sorted(first_batch() for _ in range(5))
    print(
        f"{title}: built in {cold:.1f} s on {cores:.1f} cores with {(max(levels) - levels[0]) / 1e6:.0f} MB; "
        f"warm, the first batch takes {median:.2f} s ({fastest:.2f} to {slowest:.2f})",
        flush=True,
    )


def main() -> None:
    """Measure each size in a process of its own, which has no freed memory to draw on."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", type=int, nargs="+", default=[])
    parser.add_argument("--photos", type=int, nargs="+", default=[])
    parser.add_argument("--against", help="also measure this git revision")
    args = parser.parse_args()
    describe_machine()
    cases = {f"{count:,} images, zipped": partial(tiny_imagenet, count, unpack=False) for count in args.tiny}
    cases |= {f"{count:,} images, unpacked": partial(tiny_imagenet, count, unpack=True) for count in args.tiny[-1:]}
    cases |= {f"{count:,} photographs": partial(photos, count) for count in args.photos}
    for title, write in cases.items():
        with tempfile.TemporaryDirectory() as data:
            kind, options = write(Path(data))
            for revision in [None, args.against] * 2 if args.against else [None]:
                with tempfile.TemporaryDirectory() as cache:
                    arguments = f"{title}, {revision or 'now'}", revision, kind, {**options, "cache_dir": cache}
                    (process := multiprocessing.get_context("spawn").Process(target=measure, args=arguments)).start()
                    process.join()


if __name__ == "__main__":
    main()
