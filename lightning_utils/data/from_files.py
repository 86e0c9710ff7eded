"""Datasets that are published as files: find them, download them if need be, and read them."""

import hashlib
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from lightning_utils._common.errors import MissingFileError
from lightning_utils.checkpoints.folders import is_writable
from lightning_utils.data.base import ImageDataModule
from lightning_utils.data.facts import Facts
from lightning_utils.data.sources.archives import is_archive
from lightning_utils.data.sources.contents import Contents
from lightning_utils.data.sources.download import download
from lightning_utils.data.sources.files import Files
from lightning_utils.data.sources.load import load, load_once
from lightning_utils.data.sources.locate import Incomplete, is_named_after, locate
from lightning_utils.data.sources.store import Index, Store


@dataclass(eq=False, repr=False)
class FileDataModule(ImageDataModule):
    """The base of a dataset that is published as files. A subclass states its `facts` and defines `read_files`.

    The files are looked for in `data_dir`, packed or not, and downloaded if the facts say from where. `read_files`
    is called at each start, and the pixels of the image files that it names are cached.

    >>> from lightning_utils.data import Contents, Facts, Samples
    >>> class Photos(FileDataModule):
    ...     facts = Facts("photos", channels=3, image_size=16)
    ...
    ...     def read_files(self, files):
    ...         return Contents(train=Samples(files.names, [name.split("/")[-2] for name in files.names]))
    >>> Photos(".", test_split=0.2).dims
    (3, 16, 16)
    """

    def recognise(self, folder: Path, names: list[str]) -> list[str] | None:
        """Which of the `names` in `folder` make up the dataset, or None if it is not there.

        It is asked of the folders in `data_dir` that are named after the dataset, and then of `data_dir`. By default
        the dataset is its `downloads`, if those are no archives, and else all that such a folder holds but archives.
        """
        downloads = self.facts.downloads
        if loose := [name for name in downloads if not is_archive(name)]:
            return loose if set(loose) <= set(names) else None
        # Any other folder may be the one to download into, and hold other datasets.
        is_ours = not downloads or is_named_after(folder.name, self.facts)
        return [name for name in names if not is_archive(name)] if is_ours else None

    def read_files(self, files: Files) -> Contents:
        """Return the dataset's labels, and its images as names in `files` or as arrays of integers."""
        raise NotImplementedError(f"{type(self).__name__} must define `read_files(files)`.")

    def read(self) -> Contents:
        files = self._find_or_download()
        return replace(self.read_files(files), files=files)

    def _locate(self) -> Files | None:
        found = locate(self._cache.data_dir, self.facts, self.recognise)
        if found is None and self.facts.downloads and not is_writable(self._cache.data_dir):
            return locate(self._cache.folder, self.facts, self.recognise)
        return found

    def _needs_no_download(self) -> bool:
        try:
            return "_store" in vars(self) or not self.facts.downloads or self._locate() is not None
        except Incomplete as error:
            return not error.downloadable

    def _find_or_download(self) -> Files:
        facts, cache = self.facts, self._cache
        folder, names = cache.data_dir, facts.downloads
        try:
            if (files := self._locate()) is not None:
                return files
        except Incomplete as error:
            if not (self.download and error.downloadable and error.folder and is_writable(error.folder)):
                raise
            folder, names = error.folder, error.downloadable
        if not (self.download and names):
            fetch = (
                f"Pass `download=True`, or put {', '.join(names)} there (from {facts.mirrors[0]}), or point"
                if names
                else "Point"
            )
            raise MissingFileError(
                f"{facts.name} is not in {cache.data_dir}. {fetch} `data_dir` at the folder that holds it."
            )
        folder = folder if is_writable(folder) else cache.folder
        cache.prepare(facts.name)
        for name in names:
            download(name, facts.checksums[name], facts.mirrors, folder, cache.lock_path(name, str(folder)))
        if (files := self._locate()) is None:
            raise MissingFileError(
                f"{', '.join(names)} is in {folder}, but is not recognised as {facts.name}. "
                "Let the facts' `aliases` match its name, or define `recognise`."
            )
        return files

    def _load(self, facts: Facts) -> Store:
        files, options = self._find_or_download(), sorted(self._plain_options().items())
        if self.read_files.__module__.startswith(f"{__package__}.sets."):
            return load_once(
                self.read_files, files, facts, self._cache, options, partial(self._notices_if_unofficial, files)
            )
        store = load(
            replace(self.read_files(files), files=files), facts, self._cache, (type(self).__qualname__, options)
        )
        store.notices += self._notices_if_unofficial(files, store.index)
        return store

    def _notices_if_unofficial(self, files: Files, index: Index) -> list[str]:
        facts, root, counts = self.facts, files.root, (index.num_train, len(index.own_rows()["test"]))
        known = [file for file in files.top_files() if file.name in facts.checksums]
        changed = [file.name for file in known if _sha256(file) != facts.checksums[file.name]]
        differs = f" The checksum of {', '.join(changed)} differs." if changed else ""
        if facts.rarest_class is not None and facts.rarest_class != np.bincount(index.labels[: counts[0]]).min():
            differs += " Its class counts differ."
        if facts.official_counts is None or (counts == facts.official_counts and not differs):
            return [f"{root} is not the official {facts.name}.{differs}"] if differs else []
        return [
            f"{root} is not the official {facts.name}: it has {_describe(counts)}, and the official one "
            f"{_describe(facts.official_counts)}.{differs} It is used as it is, so results may not be "
            "comparable with published ones."
        ]


def _sha256(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _describe(counts: tuple[int, int]) -> str:
    return f"{counts[0]:,} training and {counts[1]:,} test images" if counts[1] else f"{counts[0]:,} images"
