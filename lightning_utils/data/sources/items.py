"""Understand other libraries' datasets: anything indexable whose items are an image and a label."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset, Subset
from torchvision.datasets.folder import default_loader, pil_loader

from lightning_utils._common.arguments import name_of
from lightning_utils._common.errors import UsageError, WrongTypeError
from lightning_utils.data.sources.contents import Samples

IMAGE_KEYS = (
    "image",
    "img",
    "pixel_values",
    "path",
    "image_path",
    "file_path",
    "filepath",
    "file",
    "file_name",
    "filename",
    "x",
)
LABEL_KEYS = ("label", "labels", "target", "fine_label", "class", "class_name", "category", "y")


def is_path(image: object) -> bool:
    """Whether an item gives its image by the name of a file."""
    return isinstance(image, str | os.PathLike)


class Items:
    """A uniform view of a dataset, a table or `Samples`, whose items are `(image, label)`."""

    def __init__(self, source: Any, split: str) -> None:
        self.source, self.split = source, split
        if isinstance(source, Samples):
            self._rows = list(zip(source.images, source.labels, strict=True))
        elif isinstance(source, str | os.PathLike | IterableDataset | Mapping) or not hasattr(source, "__len__"):
            raise WrongTypeError(
                f"`{split}` must be one dataset that has a length and can be indexed, or a table, got "
                f"{type(source).__name__}. For class folders use ImageFolderDataModule, and read a CSV with pandas."
            )
        else:  # a pandas table would be indexed by column
            self._rows = source.to_dict("records") if hasattr(source, "iloc") else source
        if not len(self):
            raise UsageError(f"`{split}` is empty.")

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        item = self._rows[index]
        if isinstance(item, Mapping):
            item = [item[key] for key in self._keys(list(item))]
        if not isinstance(item, tuple | list) or len(item) < 2:
            raise WrongTypeError(
                f"The items of `{self.split}` must be `(image, label)` or a mapping, got {item!r:.80}."
            )
        return item[0], item[1].tolist() if isinstance(item[1], Tensor | np.ndarray | np.generic) else item[1]

    def with_loader(self, loader: Callable[[str], Any]) -> "Items":
        """A copy in which `loader` takes the place of torchvision's, which drops transparency and clips 16 bits."""

        def replaced(dataset: Any) -> Any:
            if isinstance(dataset, Subset):
                (dataset := copy.copy(dataset)).dataset = replaced(dataset.dataset)
            elif isinstance(dataset, ConcatDataset):
                (dataset := copy.copy(dataset)).datasets = list(map(replaced, dataset.datasets))
            elif getattr(dataset, "__dict__", {}).get("loader") in (default_loader, pil_loader):
                (dataset := copy.copy(dataset)).loader = loader
            return dataset

        (other := copy.copy(self))._rows = replaced(self._rows)
        return other

    def columns(self) -> tuple[list[Any], list[Any]]:
        """All images, and all labels."""
        pairs = [self[index] for index in range(len(self))]
        return [image for image, _ in pairs], [label for _, label in pairs]

    def _keys(self, keys: list[Any]) -> list[Any]:
        """Which of `keys` is the image's, and which the label's."""
        plain = {str(key).strip().lower(): key for key in keys}
        found = [next((plain[name] for name in names if name in plain), None) for names in (IMAGE_KEYS, LABEL_KEYS)]
        if len(keys) == 2 and found.count(None) == 1:  # of two columns, the unknown one is what is missing
            found[found.index(None)] = next(key for key in keys if key not in found)
        if None in found:
            raise UsageError(
                f"`{self.split}` has the columns {keys}, and it is not clear which are the image and the label. "
                'Rename them to "image" and "label".'
            )
        return found

    def class_names(self) -> list[str] | None:
        """The names that the dataset gives its labels, as torchvision's and Hugging Face's do."""
        return self._names_in(self.source)

    def _names_in(self, dataset: Any) -> list[str] | None:
        if isinstance(dataset, Subset):
            return self._names_in(dataset.dataset)
        if isinstance(dataset, ConcatDataset):
            first, *others = (self._names_in(each) for each in dataset.datasets)
            if any(None not in (first, names) and names != first for names in others):
                raise UsageError(
                    f"The datasets that `{self.split}` joins number different classes. Give them the same."
                )
            return first
        if hasattr(dataset, "iloc") or getattr(dataset, "target_transform", None) is not None:
            return None
        if isinstance(features := getattr(dataset, "features", None), Mapping):
            names = getattr(features[self._keys(list(features))[1]], "names", None)
        else:
            names = getattr(dataset, "classes", None)
        return list(map(name_of, names)) if isinstance(names, Sequence | np.ndarray) else None

    def origin(self) -> tuple[Any, np.ndarray]:
        """The dataset that this one is a subset of, or this one itself, and the indices in it."""
        dataset: Any = self.source
        indices = np.arange(len(self))
        while isinstance(dataset, Subset):
            indices = np.asarray(dataset.indices)[indices]
            dataset = dataset.dataset
        return dataset, indices
