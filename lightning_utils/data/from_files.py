"""Datasets that are published as files: find them, download them if need be, and read them once."""

import inspect
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType

import numpy as np
from torch import Tensor

from lightning_utils._common.errors import MissingFileError
from lightning_utils.checkpoints.folders import is_writable
from lightning_utils.data.base import ImageDataModule
from lightning_utils.data.options import is_setting
from lightning_utils.data.sources.archives import is_archive
from lightning_utils.data.sources.cache import Decoded
from lightning_utils.data.sources.contents import Contents
from lightning_utils.data.sources.download import download
from lightning_utils.data.sources.files import Files, digest
from lightning_utils.data.sources.load import decode
from lightning_utils.data.sources.locate import Incomplete, is_named_after, locate
from lightning_utils.data.sources.store import Index, Store


@dataclass(eq=False, repr=False)
class FileDataModule(ImageDataModule):
    """The base of a dataset that is published as files. A subclass states its `facts` and defines `read_files`.

    The files are looked for in `data_dir`, packed or not, and downloaded if the facts say from where. What
    `read_files` returns is cached until a file, an option of the subclass or the code of one of its methods changes.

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
            download(name, facts.checksums[name], facts.mirrors, folder, cache.path(name, str(folder), ".lock"))
        if (files := self._locate()) is None:
            raise MissingFileError(
                f"{', '.join(names)} is in {folder}, but is not recognised as {facts.name}. "
                "Let the facts' `aliases` match its name, or define `recognise`."
            )
        return files

    def _load(self) -> tuple[Store, list[str]]:
        facts, files = self.facts, self._find_or_download()
        key = str(files.root), _for_digest(sorted(self._own_options().items()))
        signature = digest((files.signature(), replace(facts, augmentation=()), list(self._code_of_methods())))
        pixels, about = self._cache.get(facts.name, key, signature, lambda: self._decoded(files))
        fields = about["index"]
        objects = None if fields["objects"] is None else np.array(fields["objects"])
        index = Index(**{**fields, "labels": np.array(fields["labels"], np.int64), "objects": objects})
        return Store(index, pixels), about["notices"] + self._notices_if_unofficial(
            files.root, index, about["unofficial"]
        )

    def _code_of_methods(self) -> Iterator[object]:
        """The code of the subclass's methods, for the cache's signature: an edited reader must read the files again."""
        for kind in type(self).__mro__[: type(self).__mro__.index(FileDataModule)]:
            for name, member in vars(kind).items():
                method = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
                if inspect.isfunction(method) and not name.startswith("__"):
                    yield _for_digest(method)

    def _decoded(self, files: Files) -> Decoded:
        import pooch

        decoded, checksums = decode(self.read_files(files), self.facts, files), self.facts.checksums
        known = [file for file in files.top_files() if file.name in checksums]
        decoded.about["unofficial"] = [
            file.name for file in known if pooch.file_hash(str(file)) != checksums[file.name]
        ]
        return decoded

    def _notices_if_unofficial(self, root: Path, index: Index, changed: list[str]) -> list[str]:
        facts, counts = self.facts, (index.num_train, len(index.own_rows()["test"]))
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


def _for_digest(value: object) -> object:
    """`value` in a form whose text is complete, has no address in it, and does not depend on the order of a set.

    A function counts by what it does, and not by its file or its line numbers. Any other object counts by its class.
    """
    parts: Iterable[object]
    if is_setting(value) or isinstance(value, bytes | Path | Enum | range | slice | re.Pattern):
        return value
    if isinstance(value, np.ndarray | Tensor):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(repr(_for_digest(item)) for item in value)
    if isinstance(value, list | tuple | dict):
        parts = value.items() if isinstance(value, dict) else value
    elif isinstance(value, CodeType):
        parts = value.co_code, value.co_names, value.co_consts
    elif isinstance(value, FunctionType):
        captured = [cell.cell_contents for cell in value.__closure__ or () if not callable(cell.cell_contents)]
        parts = value.__code__, value.__defaults__, value.__kwdefaults__, captured
    elif isinstance(value, partial):
        parts = value.func, value.args, value.keywords
    else:
        return getattr(value, "__qualname__", type(value).__qualname__)
    return [_for_digest(part) for part in parts]


def _describe(counts: tuple[int, int]) -> str:
    return f"{counts[0]:,} training and {counts[1]:,} test images" if counts[1] else f"{counts[0]:,} images"
