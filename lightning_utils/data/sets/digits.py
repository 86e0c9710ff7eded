"""scikit-learn's digits: real data that needs no download."""

from dataclasses import dataclass

import numpy as np
import torch

from lightning_utils._requirements import import_extra
from lightning_utils.data.base import ImageDataModule
from lightning_utils.data.facts import Facts
from lightning_utils.data.sources.store import Index, Store

DIGITS = tuple("0123456789")


@dataclass(eq=False, repr=False, kw_only=True)
class DigitsDataModule(ImageDataModule):
    """The 1,797 handwritten digits of 8 x 8 grey pixels that come with scikit-learn (the `demo` extra).

    Args:
        batch_size: Images in a batch, on each rank.
        test_split: The fraction or the count to hold out for testing.
    """

    batch_size: int = 32
    test_split: int | float = 0.2

    _facts = Facts(name="digits", dims=(1, 8, 8), class_names=DIGITS, mean=(0.3053,), std=(0.3760,))

    def _load(self) -> Store:
        digits = import_extra("sklearn.datasets", "demo").load_digits()
        index = Index(digits.target.astype(np.int64), len(digits.target), list(DIGITS), (1, 8, 8))
        return Store(index, torch.from_numpy(digits.images[:, None] / 16).float().contiguous())
