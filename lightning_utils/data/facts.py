"""What is known of a dataset before any file is read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

from lightning_utils._common.arguments import name_of
from lightning_utils._common.errors import UsageError


@dataclass(frozen=True)
class Facts:
    """A dataset's constants. What is None is taken from its images.

    Args:
        name: What messages call it.
        channels: 1 for grey, or 3 for colour.
        image_size: The side of the images that are served, or their height and width.
        class_names: A name for each label.
        num_classes: The official copy's number of classes, if their names are in its files.
        mean: Each channel's mean, for pixels in [0, 1]. By default it is measured on the training split.
        std: Each channel's standard deviation.
        augmentation: The transforms that `augment=True` stands for.
        resize: Resize an image of another size until it covers `image_size`, and crop its centre. With False, such
            an image is an error.
        cache_size: A larger size to keep the images in, from which crops of `image_size` are served.
        exif: With False, photographs are not turned upright as their camera has noted.
        background: The colour behind transparent pixels, or "ignore". With None they are refused.
        bits: How many bits the 16-bit images use. With None that is 16, and dim ones are refused.
        aliases: A regular expression for the name of its folder or archive, in lower case and without punctuation.
            By default it is `name`.
        official_counts: The official copy's training and test images. Another copy is used with a warning.
        rarest_class: The training images of the official copy's smallest class.
        mirrors: Addresses that end in a slash, to try in turn.
        downloads: The files to fetch from there.
        checksums: The SHA-256 of each official file, by its name.

    >>> facts = Facts("flowers", channels=3, image_size=64, class_names=("daisy", "rose"))
    """

    name: str
    _: KW_ONLY
    channels: int | None = None
    image_size: int | tuple[int, int] | None = None
    class_names: Sequence[str] | None = None
    num_classes: int | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    augmentation: Sequence[Callable] | Callable = ()

    resize: bool = True
    cache_size: int | tuple[int, int] | None = None
    exif: bool | None = None
    background: str | tuple[int, int, int] | None = None
    bits: int | None = None

    aliases: str | None = None
    official_counts: tuple[int, int] | None = None
    rarest_class: int | None = None
    mirrors: tuple[str, ...] = ()
    downloads: tuple[str, ...] = ()
    checksums: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.class_names is not None:
            object.__setattr__(self, "class_names", tuple(map(name_of, self.class_names)))
        if (self.mean is None) != (self.std is None):
            raise UsageError(f"The facts of {self.name} need both `mean` and `std`, or neither.")
        if self.downloads and not (self.mirrors and set(self.downloads) <= set(self.checksums)):
            raise UsageError(f"The `downloads` of {self.name} need `mirrors`, and an entry in `checksums` each.")


def height_and_width(size: int | Sequence[int]) -> tuple[int, int]:
    """A size that is one number or two, as two."""
    return (size, size) if isinstance(size, int) else (size[0], size[1])
