"""What is known of a dataset before any file is read."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from lightning_utils.data.transforms.usual import Augmentation


@dataclass(frozen=True, kw_only=True)
class Facts:
    """A dataset's constants. What is None is taken from its images."""

    name: str
    dims: tuple[int, int, int] | None = None
    class_names: tuple[str, ...] | None = None
    num_classes: int | None = None  # of the official copy, where its names are in its files
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    augmentation: Augmentation = field(default_factory=Augmentation)

    aliases: str = "(?!)"  # a regular expression for its folder or archive, in lower case without punctuation
    official_counts: tuple[int, int] | None = None  # training and test images
    rarest_class: int | None = None  # the training images of the official copy's smallest class
    mirrors: tuple[str, ...] = ()
    downloads: tuple[str, ...] = ()
    checksums: Mapping[str, str] = field(default_factory=dict)  # SHA-256 of the official files
