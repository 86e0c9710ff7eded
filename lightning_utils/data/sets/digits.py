"""scikit-learn's digits: real data that needs no download."""

from dataclasses import dataclass

from lightning_utils._common.requirements import import_extra
from lightning_utils.data.base import ImageDataModule
from lightning_utils.data.facts import Facts
from lightning_utils.data.sources.contents import Contents, Samples

DIGITS = tuple("0123456789")


@dataclass(eq=False, repr=False, kw_only=True)
class DigitsDataModule(ImageDataModule):
    """The 1,797 handwritten digits of 8 x 8 grey pixels that come with scikit-learn (the `demo` extra).

    Args:
        batch_size: Images in a batch, on each rank.
        test_split: The fraction or the count to hold out for testing.

    >>> images, labels = next(iter(DigitsDataModule().train_dataloader()))
    >>> images.shape, labels.shape
    (torch.Size([32, 1, 8, 8]), torch.Size([32]))
    """

    batch_size: int = 32
    test_split: int | float = 0.2

    _minds_copies = False
    facts = Facts("digits", channels=1, image_size=8, class_names=DIGITS, mean=(0.3053,), std=(0.3760,))

    def read(self) -> Contents:
        digits = import_extra("sklearn.datasets", "demo").load_digits()
        return Contents(train=Samples(digits.images / 16, digits.target))
