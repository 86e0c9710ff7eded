"""Another library's dataset, or a table of paths."""

from dataclasses import KW_ONLY, dataclass
from os import PathLike
from typing import Any

from lightning_utils._common.errors import UsageError
from lightning_utils.data.facts import Facts
from lightning_utils.data.sets.given_names import GivenClassNames
from lightning_utils.data.sets.photos import PhotoDataModule
from lightning_utils.data.sources.contents import Contents


@dataclass(eq=False, repr=False)
class DatasetDataModule(PhotoDataModule):
    """Any dataset that can be indexed: torchvision's, Hugging Face's, a pandas table, a list, or your own.

    An item is `(image, label)`, or a mapping with keys such as "image" or "path", and "label". An image is a PIL
    image, an array, a tensor or a path. Each is read once, so leave random transforms to `augment`.

    Args:
        train: The training set. Leave it out to only test.
        val: The validation set. By default it is held out of `train`.
        test: The test set. By default it is held out of `train`.
        class_names: A name for each label. By default the dataset's own, or the sorted labels.
        data_dir: The folder that relative paths start from.

    >>> from torchvision.datasets import FakeData
    >>> data = DatasetDataModule(FakeData(100, (3, 20, 30), num_classes=2), image_size=16)
    >>> data.dims, len(data.dataset_train), len(data.dataset_val), len(data.dataset_test)
    ((3, 16, 16), 72, 8, 20)
    """

    train: Any = None
    _: KW_ONLY
    val: Any = None
    test: Any = None
    class_names: Any = GivenClassNames()  # noqa: RUF009
    data_dir: str | PathLike = "."

    @property
    def facts(self) -> Facts:
        return self._photo_facts("dataset", channels=None)

    def __post_init__(self) -> None:
        self._given_names: list[str] | None
        if self.train is None and self.val is None and self.test is None:
            raise UsageError("DatasetDataModule needs a dataset: pass `train`, or `test`.")
        super().__post_init__()

    def read(self) -> Contents:
        return Contents(train=self.train, val=self.val, test=self.test, class_names=self._given_names)
