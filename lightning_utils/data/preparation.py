"""How a run's test images become the network's input, in plain values that a checkpoint can hold."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_utils.checkpoints.formats import Format
from lightning_utils.data.facts import Facts
from lightning_utils.data.options import plain
from lightning_utils.data.serving import evaluation_normalization

KEY = "preparation"  # in a DataModule's state, and in a packed file's notes
FORMAT = Format("The description of the images")


@dataclass(frozen=True, kw_only=True)
class Preparation:
    """All that is needed to classify a new image without the training data. Its fields are stored under these names.

    Args:
        class_names: A name for each score.
        dims: The channels, height and width of an image before any transform.
        decoding: `cache_size`, `exif`, `background` and `bits`, as `Facts` has them.
        normalization: The mean and std that the loader applies last, if it does.
        eval_crops: The number of views.
        test_transforms: How the per-image transform prints, if there is one. Code cannot be stored.
    """

    class_names: list[str]
    dims: list[int]
    decoding: dict[str, Any]
    normalization: list[list[float]] | None
    eval_crops: int
    test_transforms: str | None

    @classmethod
    def of(cls, module: Any, class_names: list[str] | None = None) -> "Preparation":
        facts, normalization = module.facts, evaluation_normalization(module, "test")
        return cls(
            class_names=class_names or [str(name) for name in module.class_names],
            dims=[int(size) for size in module.dims],
            decoding={name: plain(getattr(facts, name)) for name in ("cache_size", "exif", "background", "bits")},
            normalization=normalization and [np.ravel(each).tolist() for each in normalization],
            eval_crops=int(module.eval_crops),
            test_transforms=printed(module.test_transforms),
        )

    @classmethod
    def among(cls, stored: Mapping[str, Any]) -> "Preparation | None":
        """Find the preparation in a checkpoint, where it is in the DataModule's state, or in a packed file's notes."""
        holders = [stored, *(value for value in stored.values() if isinstance(value, Mapping))]
        if (found := next((each[KEY] for each in holders if isinstance(each.get(KEY), Mapping)), None)) is None:
            return None
        fields = FORMAT.read(found)
        return cls(**{name: fields[name] for name in cls.__annotations__})

    def stored(self) -> dict[str, Any]:
        return FORMAT.stamp(vars(self))

    def facts(self) -> Facts:
        """The Facts of a dataset whose images are prepared in this way."""
        mean, std = map(tuple, self.normalization) if self.normalization else (None, None)
        decoding: dict[str, Any] = {name: tuple(x) if isinstance(x, list) else x for name, x in self.decoding.items()}
        channels, height, width = self.dims
        return Facts(
            "images",
            channels=channels,
            image_size=(height, width),
            class_names=self.class_names,
            mean=mean,
            std=std,
            **decoding,
        )


def printed(transform: Callable | None) -> str | None:
    """A transform as it prints, without the addresses that change from run to run."""
    return None if transform is None else re.sub(r" at 0x[0-9a-fA-F]+", "", " ".join(repr(transform).split()))
