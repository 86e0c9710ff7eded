"""MNIST (LeCun, Cortes and Burges)."""

import gzip
import io
import math
import struct
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lightning_utils.data.facts import Facts
from lightning_utils.data.from_files import FileDataModule
from lightning_utils.data.sets.digits import DIGITS
from lightning_utils.data.sources.contents import Contents, Samples, labels_of_file
from lightning_utils.data.sources.files import OVER_THE_LIMIT, Files, damaged, is_out_of_proportion, listing
from lightning_utils.data.sources.locate import Incomplete, is_named_after

CHECKSUMS = {
    "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
}


def _official_names(names: Iterable[str]) -> dict[str, str]:
    """Map each official file name to the one of `names` that stands for it, a gzipped one if there is."""
    found = {}
    for name in sorted(names, key=lambda name: (name.lower().endswith(".gz"), name)):
        plain = name.rpartition("/")[2].lower().removesuffix(".gz").replace(".", "-").replace("_", "-")
        if f"{plain}.gz" in CHECKSUMS:
            found[f"{plain}.gz"] = name
    return found


def _require_all(found: dict[str, str], root: Path) -> None:
    if missing := tuple(name for name in CHECKSUMS if name not in found):
        raise Incomplete(f"MNIST in {root} lacks {', '.join(missing)}. Put it there, gzipped or not.", root, missing)


def _read_idx(files: Files, name: str, item: tuple[int, ...]) -> np.ndarray:
    data, where = files.read(name), files.where(name)
    stream = gzip.GzipFile(fileobj=io.BytesIO(data)) if data.startswith(b"\x1f\x8b") else io.BytesIO(data)
    try:
        magic, count, *shape = struct.unpack(f">{len(item) + 2}I", stream.read(4 * (len(item) + 2)))
        if (magic, tuple(shape)) != (0x801 + len(item), item):
            raise damaged(where, f"it is no IDX file of {'28 x 28 images' if item else 'labels'}", data[:512])
        size = count * math.prod(item)
        if is_out_of_proportion(size, len(data)):
            raise damaged(where, f"its header claims {count:,} items, {OVER_THE_LIMIT}")
        if len(body := stream.read(size + 1)) != size:
            raise damaged(where, f"its header claims {count:,} items, which is not what it holds")
    except (struct.error, EOFError, OSError, zlib.error) as error:
        raise damaged(where, f"it is cut short or damaged ({error})", data[:512]) from error
    return np.frombuffer(body, np.uint8).reshape(count, *item)


@dataclass(eq=False, repr=False, kw_only=True)
class MNISTDataModule(FileDataModule):
    """MNIST: 60,000 training and 10,000 test digits of 28 x 28 grey pixels.

    >>> data = MNISTDataModule("data", classes=[3, 5, 8], train_size=30)
    >>> data.dims, data.class_counts("train").tolist()
    ((1, 28, 28), [10, 10, 10])
    """

    _minds_copies = False
    facts = Facts(
        "MNIST",
        channels=1,
        image_size=28,
        class_names=DIGITS,
        mean=(0.1307,),
        std=(0.3081,),
        aliases="mnist",
        official_counts=(60_000, 10_000),
        rarest_class=5421,  # tells it from FashionMNIST, which has the same file names and counts
        mirrors=(
            "https://ossci-datasets.s3.amazonaws.com/mnist/",
            "https://storage.googleapis.com/cvdf-datasets/mnist/",
        ),
        downloads=tuple(CHECKSUMS),
        checksums=CHECKSUMS,
    )

    def recognise(self, folder: Path, names: list[str]) -> list[str] | None:
        # Some unpackers put each file into a folder of its own name.
        found = _official_names(name for name in names if (folder / name).is_file() or listing(folder / name))
        if found:
            _require_all(found, folder)
        return list(found.values())

    def read_files(self, files: Files) -> Contents:
        # An archive may hold FashionMNIST or KMNIST too.
        def is_a_relative(folder: str) -> bool:
            return "mnist" in folder.lower() and not is_named_after(folder, self.facts)

        ours = [name for name in files.sizes if not any(map(is_a_relative, name.split("/")[:-1]))]
        found = _official_names(ours or files.sizes)
        _require_all(found, files.root)

        def part(prefix: str) -> Samples:
            images = _read_idx(files, found[f"{prefix}-images-idx3-ubyte.gz"], (28, 28))
            name = found[f"{prefix}-labels-idx1-ubyte.gz"]
            return Samples(images, labels_of_file(_read_idx(files, name, ()), len(images), 10, files.where(name)))

        return Contents(train=part("train"), test=part("t10k"))
