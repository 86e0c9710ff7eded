"""What a checkpoint notes of its training data, so that other data cannot give a wrong score in silence."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_utils.functional import tensor_digest


@dataclass(frozen=True)
class Provenance:
    """The data of a run. Its fields are stored in checkpoints under these names."""

    options: dict[str, Any]
    class_names: list[str]
    normalized: bool
    labels: str  # a digest of all the dataset's labels, which tells whether its rows are still the same images
    trained: Tensor  # one bit for each row, which is set if the run trained on it

    @classmethod
    def of(cls, module: Any, options: dict[str, Any], labels: np.ndarray, train_rows: np.ndarray) -> "Provenance":
        trained = np.zeros(len(labels), bool)
        trained[train_rows] = True
        names, digest = [str(name) for name in module.class_names], tensor_digest(torch.tensor(labels))
        return cls(options, names, bool(module.is_normalized), digest, torch.tensor(np.packbits(trained)))

    def after(self, earlier: "Provenance") -> "Provenance":
        """This provenance for a run that continues the `earlier` one, whose rows count as trained on too."""
        return replace(self, trained=self.trained | earlier.trained.cpu()) if self.labels == earlier.labels else self

    def remedy(self, options: Mapping[str, Any]) -> str:
        """Name the stored options from which `options` differ, if there are any."""
        changed = [f"{name}={value!r}" for name, value in self.options.items() if options.get(name, value) != value]
        return f"The checkpoint was trained with {', '.join(changed)}." if changed else ""

    def conflicts(self, present: "Provenance", split: str, held_out: np.ndarray) -> Iterator[str]:
        """Why a score on the `present` data would mislead. `held_out` are the rows of `split` in the training set."""
        if present.class_names != self.class_names:
            now, then = (", ".join(p.class_names[:10]) + ", ..." * (len(p.class_names) > 10) for p in (present, self))
            yield f"The labels now stand for [{now}], but the checkpoint learnt [{then}]."
        if present.labels != self.labels:
            if len(held_out):
                yield f"The dataset has changed since the checkpoint's run, which may have trained on {split} images."
        elif seen := int(np.unpackbits(self.trained.cpu().numpy())[held_out].sum()):
            yield f"The checkpoint was trained on {seen:,} of the {len(held_out):,} {split} images."
