"""Find the splits and the classes in a tree of image folders, however it has been packed."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Literal

from lightning_utils._common.arguments import name_of
from lightning_utils._common.errors import MissingFileError, UsageError
from lightning_utils.data.sources.files import Files
from lightning_utils.data.sources.image_files import images_among, skip_others
from lightning_utils.data.sources.masks import holds_masks, masks_among, may_hold_masks

_SPLIT_WORDS = {"train": "train(ing)?", "test": "test(ing)?|eval(uation)?", "val": "val(id(ation|ate)?)?|dev"}
_FILLERS = r"set|data|images?|imgs?|dir|folder|split|files|v?\d+"
_NO_CLASS = re.compile(r"unknown|unlabell?ed|images?|imgs?|(.*[_ -])?pred(ict(ion)?)?")
Classes = dict[str, list[str]]  # for each class, its files


@dataclass
class _Folder:
    path: str = ""
    images: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    inner: dict[str, "_Folder"] = field(default_factory=dict)

    def at(self, path: str) -> "_Folder":
        folder = self
        if path:
            for name in path.split("/"):
                folder = folder.inner.setdefault(name_of(name), _Folder(f"{folder.path}{name}/"))
        return folder

    def walk(self) -> Iterator["_Folder"]:
        yield self
        for folder in self.inner.values():
            yield from folder.walk()

    def all_images(self) -> list[str]:
        """In the order of torchvision's `ImageFolder`: by folder, and then by name."""
        return sorted(
            (name for folder in self.walk() for name in folder.images), key=lambda name: name_of(name).rsplit("/", 1)
        )

    def named(self, split: str) -> list[str]:
        """The folders in this one that are named after a split, as `train`, `Training` and `seg_train` are."""
        pattern = f"(.*[_ -])?({_SPLIT_WORDS[split]})([_ -]?({_FILLERS}))*"
        found = (name for name in self.inner if re.fullmatch(pattern, name.lower()))
        return sorted(found, key=lambda name: (split not in name.lower(), len(name), name))

    def without_splits(self) -> "_Folder | None":
        """Its class folders alone, if a `val/` or a `test/` with those classes lies among them."""
        named = [name for split in ("val", "test") for name in self.named(split)]
        splits = {name for name in named if self.inner[name].inner.keys() & self.inner.keys() - {name}}
        rest = {name: each for name, each in self.inner.items() if name not in splits}
        return _Folder(self.path, inner=rest) if splits else None

    def wrapped(self) -> "_Folder | None":
        """The one folder of folders in this one, if all else is notes and tables."""
        rest = [
            each
            for each in self.inner.values()
            if any(x.images for x in each.walk()) or not any(x.others for x in each.walk())
        ]
        return rest[0] if len(rest) == 1 and rest[0].inner and (len(self.inner) == 1 or not rest[0].images) else None


class Layout:
    """The classes of each split that `files` has. What is left out is noted there.

    Args:
        files: A folder or an archive.
        val: What `val/` is for: the validation split, the test split if there is none, or the first of those that
            leaves a test split.
        classes: Those that the user has named, which settles a tree that could be read in two ways.

    Attributes:
        splits: For "train", and for "val" and "test" if they are there and labelled, the files of each class.
    """

    def __init__(self, files: Files, val: Literal["val", "test", "either"], classes: Collection[object] = ()) -> None:
        self.files, self.named_classes = files, set(map(name_of, classes))
        images, root = images_among(files, files.names), _Folder()
        for path in files.folders:
            root.at(path)
        for name in files.sizes:
            folder = root.at(name.rpartition("/")[0])
            (folder.images if name in images else folder.others).append(name)
        reasons = dict.fromkeys(
            _take_out_masks(root, files, self.named_classes),
            "it is a mask or another companion of an image, and no sample",
        )
        top = root
        while not self._train_in(top) and (wrapped := top.wrapped()):
            top = wrapped
        self.splits = self._splits(top)
        if val == "val" and "val" not in self.splits:
            raise MissingFileError(f'`val_split="folder"` needs a folder `val` of class folders in {self._where(top)}.')
        if val != "val" and "val" in self.splits and "test" not in self.splits:
            self.splits["test"] = self.splits.pop("val")
        if val == "test" and (spare := self.splits.pop("val", None)):
            reason = "the validation images are taken from the training set, as the options or the checkpoint say"
            reasons |= {name: reason for names in spare.values() for name in names}
        used = {name for classes in self.splits.values() for names in classes.values() for name in names}
        for name in images - used:
            files.skip(name, reasons.get(name, "it is in no class folder of a split that is used"))

    def _where(self, folder: _Folder) -> str:
        return self.files.where(folder.path) if folder.path else str(self.files.root)

    def _train_in(self, top: _Folder) -> _Folder | None:
        # A folder `train` with images directly in it may be a class: trains.
        return next((top.inner[name] for name in top.named("train")[:1] if top.inner[name].inner), None)

    def _splits(self, top: _Folder) -> dict[str, Classes]:
        if not top.inner:
            raise MissingFileError(
                f"{self._where(top)} holds no class folders. Point `data_dir` at the folder that holds two or more."
            )
        if (train := self._train_in(top) or top.without_splits()) is not None:
            splits = {"train": self._classes(self._unwrapped(train, {}))}
            for split in ("test", "val"):
                folders = (
                    self._unwrapped(top.inner[name], splits["train"])
                    for name in top.named(split)
                    if name not in train.inner or train.path != top.path
                )
                if folder := next((each for each in folders if self._is_labelled(each, splits["train"])), None):
                    splits[split] = self._matched(folder, splits["train"])
            return splits
        if _are_all_splits(top):
            raise MissingFileError(
                f"{self._where(top)} has {', '.join(top.inner)}, but no class folders in `train`. Make one for each "
                "class or, if the labels are in a table or in the files' names, use DatasetDataModule."
            )
        if len(top.inner) > 1 and all(_are_all_splits(each) and each.named("train") for each in top.inner.values()):
            return self._splits_within_classes(top)
        inner = {frozenset(self._unwrapped(each, {}).inner) for each in top.inner.values()}
        if len(inner) == 1 and len(shared := inner.pop()) > 1 and self.named_classes.isdisjoint(top.inner):
            raise UsageError(
                f"Each of {sorted(top.inner)} in {self._where(top)} holds the folders {sorted(shared)}, so either "
                "could be the classes. For the outer ones, name them in `classes`. For the inner ones, point "
                "`data_dir` at one outer folder, or call those `train` and `test`."
            )
        return {"train": self._classes(_Folder(top.path, inner=top.inner))}

    def _splits_within_classes(self, top: _Folder) -> dict[str, Classes]:
        """Read a tree of `<class>/train`, `<class>/test` and so on."""
        splits = {
            split: {
                name: self._files_of(each.inner[inner])
                for name, each in top.inner.items()
                for inner in each.named(split)[:1]
            }
            for split in _SPLIT_WORDS
        }
        return {split: classes for split, classes in splits.items() if any(classes.values())}

    def _unwrapped(self, folder: _Folder, classes: Classes) -> _Folder:
        """Go down through folders that only wrap another, as in `seg_train/seg_train`, but not into a class."""
        while not folder.images and (wrapped := folder.wrapped()) and folder.inner.keys().isdisjoint(classes):
            folder = wrapped
        return folder

    def _is_labelled(self, folder: _Folder, classes: Classes) -> bool:
        """Whether `folder` holds class folders, and not just one of unlabelled images such as `test/unknown`."""
        names = list(folder.inner)
        is_mere_holder = len(names) == 1 and (_NO_CLASS.fullmatch(names[0].lower()) or _are_all_splits(folder))
        return bool(names) and (names[0] in classes or not is_mere_holder)

    def _files_of(self, folder: _Folder) -> list[str]:
        images = folder.all_images()
        skip_others(self.files, [name for each in folder.walk() for name in each.others], images)
        return images

    def _class_folders(self, folder: _Folder) -> Classes:
        if folder.images:
            raise UsageError(
                f"{self.files.where(min(folder.images))} is in no class folder. Move it into one, or away."
            )
        # Some archives hold a second copy of themselves, beside the classes.
        names = folder.inner.keys()
        copies = [name for name in names if len(names) > 2 and folder.inner[name].inner.keys() == names - {name}]
        return {name: self._files_of(folder.inner[name]) for name in sorted(names - set(copies))}

    def _classes(self, folder: _Folder) -> Classes:
        classes = self._class_folders(folder)
        # Passing over an empty class would shift the labels of those after it.
        if empty := [name for name, images in classes.items() if not images]:
            raise MissingFileError(
                f"The class folder {self._where(folder.inner[empty[0]])} holds no images that Pillow can read. "
                "Fill it, or move it away."
            )
        if len(classes) < 2:
            raise UsageError(
                f"{self._where(folder)} holds one class, {min(classes)}. It must hold a folder for each class."
            )
        return classes

    def _matched(self, folder: _Folder, train: Classes) -> Classes:
        """The classes of another split, under the names that they have in `train`, whose letter case may differ."""
        spelling, classes = {name.lower(): name for name in train}, Classes()
        for name, images in self._class_folders(folder).items():
            if images:
                classes.setdefault(name if name in train else spelling.get(name.lower(), name), []).extend(images)
        if unknown := sorted(classes.keys() - train.keys()):
            raise UsageError(
                f"{self._where(folder)} has the classes {unknown}, which `train` lacks. Give both the same names."
            )
        if not classes:
            raise MissingFileError(f"{self._where(folder)} holds no images in class folders. Fill it, or move it away.")
        return dict(sorted(classes.items()))


def _take_out_masks(root: _Folder, files: Files, classes: Collection[str]) -> Iterator[str]:
    """Remove the masks from the tree, and yield their names. The `classes` that the user has named are none."""
    for folder in root.walk():
        if masks := masks_among(folder.images, folder.images):
            folder.images = [name for name in folder.images if name not in masks]
            yield from masks
        for name in [name for name in folder.inner if may_hold_masks(name) and name not in classes]:
            beside = {other: each.all_images() for other, each in folder.inner.items() if not may_hold_masks(other)}
            answer = holds_masks(name, folder.inner[name].all_images(), folder.images, beside)
            if answer == "perhaps" and not classes:
                raise UsageError(
                    f"{files.where(folder.inner[name].path)} may be a class, or hold the masks of the images beside "
                    "it. Name the classes in `classes`, with or without it."
                )
            if answer != "no":
                yield from folder.inner.pop(name).all_images()


def _are_all_splits(folder: _Folder) -> bool:
    """Whether every folder inside `folder` is named after a split."""
    return {name for split in _SPLIT_WORDS for name in folder.named(split)} == folder.inner.keys()
