"""ETH-80 (Leibe and Schiele, 2003)."""

import itertools
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from lightning_utils._common.arguments import whole_number
from lightning_utils._common.errors import MissingFileError, UsageError
from lightning_utils.data.facts import Facts
from lightning_utils.data.from_files import FileDataModule
from lightning_utils.data.sources.contents import Contents, Samples
from lightning_utils.data.sources.files import Files, is_image

CLASSES = ("apple", "car", "cow", "cup", "dog", "horse", "pear", "tomato")
ETH80 = Facts(
    "ETH-80",
    class_names=CLASSES,
    mean=(0.3848, 0.4142, 0.6140),
    std=(0.2073, 0.1814, 0.1718),
    aliases="eth80(cropped(256)?)?",
    official_counts=(3280, 0),
    mirrors=("https://datasets.d2.mpi-inf.mpg.de/eth80/",),
    downloads=("eth80-cropped256.tgz",),
    checksums={"eth80-cropped256.tgz": "3552a8199bbf011bcc795364496430dbf936816f89b96ddb7a28af67cc6e6c95"},
)
_VIEW = re.compile(rf"({'|'.join(CLASSES)})(\d+)-(\d+-\d+)\.\w+")


def _view(path: str) -> tuple[int, int, str] | None:
    """The class, the object and the angles in the name of a view. A mask has none."""
    *folders, name = path.lower().split("/")
    is_mask = not {"map", "maps", "mask", "masks"}.isdisjoint(folders)
    match = _VIEW.fullmatch(name) if is_image(name) and not is_mask else None
    return (CLASSES.index(match[1]), int(match[2]), match[3]) if match else None


def _holds_views(path: Path) -> bool:
    # Only the first few folders are looked at, since `path` may be another dataset with millions of files.
    return any(_view(name) for _, _, names in itertools.islice(os.walk(path), 8) for name in names)


@dataclass(eq=False, repr=False, kw_only=True)
class ETH80DataModule(FileDataModule):
    """ETH-80: 41 views of each of 80 objects in 8 classes. It has no official split.

    Args:
        batch_size: Images in a batch, on each rank.
        image_size: The height and width to which images are resized.
        grayscale: Give one channel in place of three.
        test_split: The fraction or the count to hold out for testing.
        split_by: "object" keeps all views of an object in one split. "image" splits at random, which
            tests on objects that were trained on.

    >>> ETH80DataModule("data", image_size=32, grayscale=True).dims
    (1, 32, 32)
    """

    batch_size: int = 128
    image_size: int = 64
    grayscale: bool = False
    test_split: int | float = 0.2
    split_by: Literal["object", "image"] = "object"

    _minds_copies = False

    def __post_init__(self) -> None:
        self.image_size = whole_number("image_size", self.image_size)
        if self.split_by not in ("object", "image"):
            raise UsageError(f'`split_by` must be "object" or "image", got {self.split_by!r}.')
        super().__post_init__()

    @property
    def facts(self) -> Facts:
        facts = replace(ETH80, channels=1 if self.grayscale else 3, image_size=self.image_size)
        return replace(facts, mean=(0.428,), std=(0.166,)) if self.grayscale else facts

    def recognise(self, folder: Path, names: list[str]) -> list[str] | None:
        return [name for name in names if _view(name) or _holds_views(folder / name)]

    def read_files(self, files: Files) -> Contents:
        found: dict[tuple[int, int, str], str] = {}
        for name in sorted(files.sizes):
            if (view := _view(name)) and files.sizes[found.setdefault(view, name)] != files.sizes[name]:
                raise UsageError(
                    f"{files.where(found[view])} and {files.where(name)} are the same view, but differ. "
                    "Point `data_dir` at one copy of ETH-80."
                )
        if not found:
            raise MissingFileError(f"{files.root} holds no ETH-80 view with a name like apple1-000-000.png.")
        views = sorted(found)
        labels, objects = np.array([view[:2] for view in views]).T
        objects = objects * len(CLASSES) + labels if self.split_by == "object" else None
        return Contents(train=Samples([found[view] for view in views], labels, objects))
