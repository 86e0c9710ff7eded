"""Which images some weights were trained on."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Marks = dict[str, list[float]]  # by which weights are known again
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


def marks_of(model: nn.Module, state: Mapping[str, Any] | None = None) -> Marks:
    """A few values of each parameter, in the model or in its `state`. A sharded or a constant one tells nothing."""
    marks = {}
    for name, parameter in model.named_parameters():
        weight: Any = parameter if state is None else state.get(name)
        is_plain = type(weight) in (Tensor, nn.Parameter) and not (weight.is_meta or weight.is_sparse)
        if is_plain and len(set(values := weight.detach().flatten()[-8:].tolist())) > 1:
            marks[name] = values
    return marks


def still_marked(model: nn.Module, marks: Marks) -> list[bool]:
    """For each mark, whether the model has that weight, also if it has been in a lower precision."""
    now, dtypes = marks_of(model), (torch.float32, torch.float16, torch.bfloat16)
    return [
        now.get(name) == values
        or any(now.get(name) == torch.tensor(values, dtype=x, device="cpu").tolist() for x in dtypes)
        for name, values in marks.items()
    ]
