"""Find a dataset in the folder that the user named, wherever and however they keep it."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from lightning_utils._common.errors import MissingFileError
from lightning_utils.data.facts import Facts
from lightning_utils.data.sources.archives import Archive, is_archive
from lightning_utils.data.sources.files import Files, Folder, listing

Recogniser = Callable[[Path, list[str]], list[str] | None]
_PLAIN_FOLDERS = ("raw", "data", "images")
_PLAIN_WORDS = (
    "batches|py|python|bin|binary|pngs?|images?|folders?|data|set|raw|original|master|main|zip|tar|tgz|gz|bz2|xz"
)


class Incomplete(MissingFileError):
    """A folder holds the dataset, but not all of it."""

    def __init__(self, message: str, folder: Path | None = None, downloadable: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.folder, self.downloadable = folder, downloadable


def is_named_after(name: str, facts: Facts) -> bool:
    """Whether a file or folder is named after the dataset itself, and not a variant such as `cifar10_noisy`."""
    return bool(
        re.fullmatch(
            f"({facts.aliases or _letters_and_digits(facts.name)})({_PLAIN_WORDS})*", _letters_and_digits(name)
        )
    )


def _letters_and_digits(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())


def _places(folder: Path, facts: Facts, depth: int) -> Iterator[Path]:
    """`folder`, after the folders below it that are named after the dataset."""
    if depth:
        for name in listing(folder):
            inside_ours = name == "raw" or (is_named_after(folder.name, facts) and name.lower() in _PLAIN_FOLDERS)
            if (is_named_after(name, facts) or inside_ours) and (folder / name).is_dir():
                yield from _places(folder / name, facts, depth - 1)
    yield folder


def locate(data_dir: Path, facts: Facts, recognise: Recogniser) -> Files | None:
    """The dataset's files below `data_dir`, unpacked ones first.

    Only folders and archives that are named after the dataset are entered. That keeps the search short in a
    folder of many datasets, and keeps FashionMNIST, whose files have MNIST's names, from being taken for it.
    """
    if data_dir.is_file():
        return Archive(data_dir)
    places, incomplete = list(_places(data_dir, facts, 3)), None
    named = [
        folder / name
        for folder in places
        for name in listing(folder)
        if is_named_after(name, facts) or name in facts.downloads
    ]
    archives = [path for path in named if is_archive(path.name) and path.is_file()]
    for folder in places:
        try:
            entries = recognise(folder, listing(folder))
        except Incomplete as error:
            entries, incomplete = None, incomplete or error
        # Beside the dataset's archive, a `train` folder in a folder of another name may be anything's.
        if entries and (is_named_after(folder.name, facts) or not archives or (folder / entries[0]).is_file()):
            return Folder(folder, entries)
    if archives:  # the longest name is the most exact: `cifar.zip` may be CIFAR-10 or CIFAR-100
        return Archive(max(archives, key=lambda path: len(path.name)))
    if incomplete is not None:
        raise incomplete
    return None
