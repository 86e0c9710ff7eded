"""The user's own images, in a folder for each class."""

from dataclasses import dataclass, field
from typing import Any

from lightning_utils._common.errors import MissingFileError, WrongTypeError
from lightning_utils.data.facts import Facts
from lightning_utils.data.sets.photos import PhotoDataModule, Size
from lightning_utils.data.sources.archives import Archive
from lightning_utils.data.sources.contents import Contents, Samples
from lightning_utils.data.sources.files import Folder
from lightning_utils.data.sources.layout import Layout


@dataclass(eq=False, repr=False, kw_only=True)
class ImageFolderDataModule(PhotoDataModule):
    """Your own images: class folders, or `train/`, `val/` and `test/` of them. Labels follow the sorted folder names.

    `mean` and `std` are measured on the training split. There is no usual augmentation, since a flip may change the
    meaning of your images: pass transforms as `augment`.

    Args:
        data_dir: The folder, or its archive.
        image_size: The side, or the height and width. An image is resized until it covers that, and its centre kept.

    >>> ImageFolderDataModule("photos", image_size=(24, 32)).dims
    (3, 24, 32)
    """

    image_size: Size = field()

    @property
    def facts(self) -> Facts:
        if self.image_size is None:
            raise WrongTypeError("`image_size` must be a whole number, or a height and a width, got None.")
        return self._photo_facts("image folder", channels=3)

    def read(self) -> Contents:
        root = self._cache.data_dir
        if not root.exists():
            raise MissingFileError(f"{root} does not exist, and so holds no class folders. Correct `data_dir`.")
        files = Archive(root) if root.is_file() else Folder(root, without=self._cache.folder)
        cuts_val = self._inherited.is_cut_as_0_2 or any(
            x is not None for x in (self.val_split, self.fold, self.val_indices)
        )
        layout = Layout(
            files,
            "val" if self.val_split == "folder" else "test" if cuts_val else "either",
            [x for x in self.classes or () if isinstance(x, str)],
        )
        splits: dict[str, Any] = {
            split: Samples(
                [name for names in classes.values() for name in names], [key for key in classes for _ in classes[key]]
            )
            for split, classes in layout.splits.items()
        }
        return Contents(**splits, class_names=sorted(layout.splits["train"]), files=files)
