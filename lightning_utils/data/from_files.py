"""DataModules whose images come from files: find them, download them if need be, decode them once."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from lightning.pytorch.utilities import rank_zero_warn

from lightning_utils.checkpoints.folders import is_writable
from lightning_utils.data.base import ImageDataModule
from lightning_utils.data.sources.cache import Decoded, open_cache, write_cache
from lightning_utils.data.sources.download import download
from lightning_utils.data.sources.files import Files
from lightning_utils.data.sources.locate import Incomplete, locate
from lightning_utils.data.sources.store import Store

CACHE_FOLDER = ".lightning_utils"


def _absolute(path: str | os.PathLike) -> Path:
    return Path(path).expanduser().resolve()


def _user_cache() -> Path:
    import pooch

    return Path(pooch.os_cache("lightning_utils"))


def _sha256(path: Path) -> str:
    import pooch

    return pooch.file_hash(str(path))


@dataclass(eq=False, repr=False)
class StoredDataModule(ImageDataModule):
    """A subclass states its `_facts`, recognises its folder and reads its files."""

    def _recognise(self, folder: Path, names: list[str]) -> list[str] | None:
        """Which of the `names` in `folder` make up the dataset, or None if it is not there."""
        raise NotImplementedError

    def _read(self, files: Files) -> Decoded:
        raise NotImplementedError

    @property
    def _variant(self) -> str:
        """The options that change what `_read` returns."""
        return ""

    @property
    def _spare_dir(self) -> Path:
        """Where downloads and caches go when `data_dir` is read-only."""
        return _user_cache() if self.cache_dir is None else _absolute(self.cache_dir)

    def _locate(self) -> Files | None:
        data_dir, aliases = _absolute(self.data_dir), self._facts.aliases
        found = locate(data_dir, aliases, self._recognise)
        if found is None and self._facts.downloads and not is_writable(data_dir):
            return locate(self._spare_dir, aliases, self._recognise)
        return found

    def _is_at_hand(self) -> bool:
        try:
            return "_store" in vars(self) or not self._facts.downloads or self._locate() is not None
        except Incomplete as error:
            return not error.downloadable

    def _find_or_download(self) -> Files:
        facts, data_dir = self._facts, _absolute(self.data_dir)
        folder, names = data_dir, facts.downloads
        try:
            if (files := self._locate()) is not None:
                return files
        except Incomplete as error:
            if not (self.download and error.downloadable and error.folder and is_writable(error.folder)):
                raise
            folder, names = error.folder, error.downloadable
        if not (self.download and names):
            raise FileNotFoundError(
                f"{facts.name} is not in {data_dir}. Pass `download=True`, or put {', '.join(names)} there "
                f"(from {facts.mirrors[0]}), or point `data_dir` at the folder that holds it."
            )
        folder = folder if is_writable(folder) else self._spare_dir
        for name in names:
            download(name, facts.checksums[name], facts.mirrors, folder, folder / CACHE_FOLDER)
        files = self._locate()
        assert files is not None
        return files

    def _cache_paths(self, source: Path) -> list[Path]:
        """Where a cache of `source` may lie, the preferred place first."""
        data_dir = _absolute(self.data_dir)

        def path(folder: Path, key: object) -> Path:
            digest = hashlib.sha256(os.fsencode(f"{key}|{self._variant}")).hexdigest()[:16]
            return folder / f"{self._facts.name.lower().replace(' ', '-')}-{digest}.images"

        if self.cache_dir is not None or not source.is_relative_to(data_dir):
            return [path(self._spare_dir, source)]
        home = data_dir.parent if data_dir.is_file() else data_dir
        beside = path(home / CACHE_FOLDER, source.relative_to(home))
        return [beside] if is_writable(home) and is_writable(beside.parent) else [beside, path(self._spare_dir, source)]

    def _load(self) -> Store:
        facts, files = self._facts, self._find_or_download()
        signature, paths = files.signature(), self._cache_paths(files.root)
        cached = next(filter(None, (open_cache(path, signature) for path in paths)), None)
        if cached is None:
            path = paths[-1]
            if not is_writable(path.parent):
                raise PermissionError(
                    f"The cache folder {path.parent} is read-only. Pass a `cache_dir` that can be written."
                )
            from filelock import FileLock  # like pooch, imported on use to keep the package's import short

            with FileLock(path.with_suffix(".lock")):
                if (cached := open_cache(path, signature)) is None:  # another process may have been quicker
                    decoded = self._read(files)
                    known = [file for file in files.top_files() if file.name in facts.checksums]
                    unofficial = [file.name for file in known if _sha256(file) != facts.checksums[file.name]]
                    write_cache(path, signature, decoded, unofficial, facts.name)
                    cached = open_cache(path, signature)
        assert cached is not None
        store, unofficial = cached
        counts = store.index.num_train, len(store.index.labels) - store.index.num_train
        differs = f" The checksum of {', '.join(unofficial)} differs." if unofficial else ""
        if facts.rarest_class not in (None, np.bincount(store.index.labels[: counts[0]]).min()):
            differs += " Its class counts differ."
        if facts.official_counts is not None and (counts != facts.official_counts or differs):
            rank_zero_warn(
                f"{files.root} is not the official {facts.name}: it has {_describe(counts)}, and the official one "
                f"{_describe(facts.official_counts)}.{differs} It is used as it is, so results may not be "
                "comparable with published ones."
            )
        return store


def _describe(counts: tuple[int, int]) -> str:
    return f"{counts[0]:,} training and {counts[1]:,} test images" if counts[1] else f"{counts[0]:,} images"
