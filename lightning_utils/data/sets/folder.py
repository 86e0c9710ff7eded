"""The user's own images, in a folder for each class."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from lightning.pytorch.utilities import rank_zero_warn

from lightning_utils._arguments import whole_number
from lightning_utils.data.facts import Facts
from lightning_utils.data.from_files import StoredDataModule
from lightning_utils.data.sources.cache import Decoded
from lightning_utils.data.sources.decode import decode_images
from lightning_utils.data.sources.files import IMAGE_SUFFIXES, Files, Folder, is_image, listing
from lightning_utils.data.sources.store import Index


def _named(split: str, folders: list[str]) -> list[str]:
    """The folders that are named after a split, such as `train`, `Training` or `seg_train`."""
    pattern = f"(.*[_ -])?{split}(ing)?([_ -]?(set|data|images))?"
    return sorted((name for name in folders if re.fullmatch(pattern, name.lower())), key=len)


@dataclass(eq=False, repr=False, kw_only=True)
class ImageFolderDataModule(StoredDataModule):
    """Your own images: class folders, or `train/` and `test/` of them. Labels follow the sorted folder names.

    `mean` and `std` are measured on the training split. There is no built-in augmentation, since a flip
    may change the meaning of your images: pass `train_transforms`.

    Args:
        data_dir: The folder of class folders, or of `train/` and `test/` (or `val/` in its place).
        image_size: The shorter side is resized to this, and the centre cropped to a square.
        test_split: The fraction or the count to hold out for testing, if there is no `test/`.
    """

    image_size: int
    test_split: int | float = 0.2

    def __post_init__(self) -> None:
        self.image_size = whole_number("image_size", self.image_size)
        super().__post_init__()

    @property
    def _facts(self) -> Facts:
        return Facts(name="image folder", dims=(3, self.image_size, self.image_size))

    @property
    def _variant(self) -> str:
        return str(self.dims)

    def _subfolders(self, folder: Path) -> list[str]:
        cache = None if self.cache_dir is None else Path(self.cache_dir).expanduser().resolve()
        return [name for name in listing(folder) if (folder / name).is_dir() and folder / name != cache]

    def _locate(self) -> Files:
        root = Path(self.data_dir).expanduser().resolve()
        # A lone folder is no class but a wrapper, as archives have.
        while len(folders := self._subfolders(root)) == 1 and not _named("train", folders):
            root /= folders[0]
        if not folders:
            raise FileNotFoundError(
                f"{root} holds no class folders. Point `data_dir` at the folder that holds two or more."
            )
        train, test, val = (_named(split, folders) for split in ("train", "test", "val(id(ation)?)?"))
        # A folder `train` with images directly in it may be a class: trains.
        if not (train and self._subfolders(root / train[0])):
            if len(train + test + val) == len(folders):
                raise FileNotFoundError(
                    f"{root} has {', '.join(folders)}, but no class folders in `train`. Make one for each class."
                )
            inner = {tuple(self._subfolders(root / name)) for name in folders}
            if len(inner) == 1 and len(shared := inner.pop()) > 1:
                rank_zero_warn(
                    f"The classes are taken to be {folders}, though each holds the folders {list(shared)}. "
                    "If those are the classes, call the outer folders `train` and `test`."
                )
            self._split_folders: list[str] = []
            return Folder(root, folders)
        labelled = [name for name in test + val if self._subfolders(root / name)]
        self._split_folders = [train[0], *(labelled or test + val)[:1]]
        if unused := [name for name in folders if name not in self._split_folders]:
            rank_zero_warn(
                f"Only {' and '.join(self._split_folders)} in {root} are used, not {', '.join(unused)}. "
                "Validation images are held out of the training set, by `val_split`."
            )
        return Folder(root, self._split_folders)

    def _read(self, files: Files) -> Decoded:
        prefixes = [f"{folder}/" for folder in self._split_folders] or [""]
        splits = []
        for prefix in prefixes:
            # In ImageFolder's order: by class, then by folder, then by file name.
            paths = [name.removeprefix(prefix) for name in files.sizes if name.startswith(prefix) and is_image(name)]
            if loose := [path for path in paths if "/" not in path]:
                raise ValueError(
                    f"{files.where(prefix + min(loose))} is in no class folder. Move it into one, or away."
                )
            if not paths:
                raise FileNotFoundError(
                    f"{files.root / prefix} holds no images ({', '.join(IMAGE_SUFFIXES)}) in class folders."
                )
            splits.append(sorted((path.partition("/")[0], *path.rsplit("/", 1), prefix + path) for path in paths))
        label_of = {name: label for label, name in enumerate(sorted({sample[0] for sample in splits[0]}))}
        # Passing over an empty class would shift the labels of those after it.
        top = files.root / prefixes[0]
        folders = files.entries if isinstance(files, Folder) and not prefixes[0] else listing(top)
        if empty := [name for name in folders if (top / name).is_dir() and name not in label_of]:
            raise FileNotFoundError(f"The class folder {top / empty[0]} holds no images. Fill it, or move it away.")
        if len(label_of) < 2:
            raise ValueError(f"{top} holds one class, {min(label_of)}. It must hold a folder for each class.")
        if unknown := sorted({sample[0] for sample in splits[-1]} - set(label_of)):
            raise ValueError(
                f"{files.root / prefixes[-1]} has the classes {unknown}, which {top} lacks. Give both the same names."
            )
        samples = [sample for split in splits for sample in split]
        index = Index(np.array([label_of[sample[0]] for sample in samples]), len(splits[0]), list(label_of), self.dims)
        return Decoded(index, decode_images(files, [sample[-1] for sample in samples], self.dims, resize=True))
