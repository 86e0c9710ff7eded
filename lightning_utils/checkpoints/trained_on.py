"""Which images some weights were trained on."""

import base64
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

SAMPLE = 60  # fingerprints; three fill 32 characters


@dataclass(frozen=True, kw_only=True)
class TrainedOn:
    """Its fields are stored under these names.

    Args:
        fingerprints: Those of the training images of all runs so far, sorted, 8 bytes each, in Base64.
        options: The DataModule's options that chose them in the last run.
        is_cut_as_0_2: Whether that run's splits were cut without regard to copies and to a folder `val`.
        labels: In a file of 0.1 or 0.2, which has no fingerprints, a digest of all the dataset's labels.
        rows: In such a file, one bit for each image of that dataset, in Base64. It is set for a training image.
    """

    fingerprints: str = field(default="", repr=False)
    options: dict[str, Any] = field(default_factory=dict)
    is_cut_as_0_2: bool = False
    labels: str | None = None
    rows: str = field(default="", repr=False)

    def sample(self) -> "TrainedOn":
        """Enough to notice another cut of the same images, for a file that must stay small."""
        return replace(self, fingerprints=self.fingerprints[: SAMPLE // 3 * 32], labels=None, rows="")


def to_text(numbers: np.ndarray, dtype: str) -> str:
    """An array as text, which every kind of file can hold."""
    return base64.b64encode(numbers.astype(dtype).tobytes()).decode()


def from_text(text: str, dtype: str) -> np.ndarray:
    """The inverse of `to_text`."""
    return np.frombuffer(base64.b64decode(text), dtype)
