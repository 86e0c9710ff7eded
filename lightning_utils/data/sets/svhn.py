"""SVHN's cropped digits (Netzer et al., 2011)."""

import io
import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lightning_utils.data.facts import Facts
from lightning_utils.data.from_files import StoredDataModule
from lightning_utils.data.sets.digits import DIGITS
from lightning_utils.data.sources.cache import Decoded
from lightning_utils.data.sources.files import MAX_FILE_BYTES, Files, damaged
from lightning_utils.data.sources.locate import Incomplete
from lightning_utils.data.sources.records import Part, checked_labels, from_arrays

TRAIN, TEST, EXTRA = "train_32x32.mat", "test_32x32.mat", "extra_32x32.mat"
SVHN = Facts(
    name="SVHN",
    dims=(3, 32, 32),
    class_names=DIGITS,
    mean=(0.5, 0.5, 0.5),  # the convention that published weights depend on, not a measurement
    std=(0.5, 0.5, 0.5),
    aliases="svhn(cropped(digits)?|32x32)?|(streetview)?housenumbers",
    official_counts=(73_257, 26_032),
    mirrors=("http://ufldl.stanford.edu/housenumbers/",),
    downloads=(TRAIN, TEST),
    checksums={
        TRAIN: "435e94d69a87fde4fd4d7f3dd208dfc32cb6ae8af2240d066de1df7508d083b8",
        TEST: "cdce80dfb2a2c4c6160906d0bd7c68ec5a99d7ca4831afa54f09182025b6a75b",
        EXTRA: "a133a4beb38a00fcdda90c9489e0c04f900b660ce8a316a5e854838379a71eb3",
    },
)
WITH_EXTRA = replace(SVHN, official_counts=(73_257 + 531_131, 26_032), downloads=(TRAIN, TEST, EXTRA))


def _read_mat(files: Files, name: str) -> Part:
    import scipy.io

    data, where = files.read(name), files.where(name)
    try:
        shapes = {variable: shape for variable, shape, _ in scipy.io.whosmat(io.BytesIO(data))}
        if "y" not in shapes or shapes.get("X", ())[:3] != (32, 32, 3) or len(shapes["X"]) > 4:
            raise ValueError(f"it must hold X (32 x 32 x 3 x N) and y, but holds {shapes}")
        if max(math.prod(shapes["X"]), math.prod(shapes["y"])) > min(MAX_FILE_BYTES, 1032 * len(data)):
            raise ValueError(f"its header claims the sizes {shapes}, more than it can hold")
        content = scipy.io.loadmat(io.BytesIO(data), variable_names=["X", "y"])
        pixels, digits = content["X"].reshape(32, 32, 3, -1), content["y"]
        if pixels.dtype != np.uint8:
            raise ValueError(f"its pixels are {pixels.dtype}, not uint8")
    except Exception as error:  # SciPy's reader raises errors of every kind
        raise damaged(where, error, data[:512]) from error
    # 10 means the digit 0. A copy that was converted to 0 has no 10.
    labels = checked_labels(digits, pixels.shape[3], 11, where)
    if labels.min() == 0 and labels.max() == 10:
        raise damaged(where, "it has the label 0, which is out of range beside 10")
    return pixels.transpose(3, 2, 0, 1), labels % 10


@dataclass(eq=False, repr=False, kw_only=True)
class SVHNDataModule(StoredDataModule):
    """SVHN: 73,257 training and 26,032 test digits of 32 x 32 colour pixels, cropped from house numbers.

    Args:
        extra: Add the 531,131 extra images to the training set.
    """

    extra: bool = False

    @property
    def _facts(self) -> Facts:
        return WITH_EXTRA if self.extra else SVHN

    @property
    def _variant(self) -> str:
        return f"extra={self.extra}"

    def _lacking(self, root: Path, missing: tuple[str, ...], full_numbers: bool) -> Incomplete:
        if full_numbers:
            return Incomplete(
                f"{root} holds SVHN's full-number format (digitStruct.mat), not the cropped digits. "
                f"Put {', '.join(missing)} there, from {SVHN.mirrors[0]}."
            )
        return Incomplete(f"SVHN in {root} lacks {', '.join(missing)}. Get it from {SVHN.mirrors[0]}.", root, missing)

    def _recognise(self, folder: Path, names: list[str]) -> list[str] | None:
        found = {name.lower(): name for name in names if name.lower() in self._facts.downloads}
        missing = tuple(name for name in self._facts.downloads if name not in found)
        full_numbers = not found and any(
            (folder / part / "digitStruct.mat").exists() for part in ("", "train", "test", "extra")
        )
        if full_numbers or (found and missing):
            raise self._lacking(folder, missing, full_numbers)
        return list(found.values())

    def _read(self, files: Files) -> Decoded:
        found = {name: member for name in self._facts.downloads if (member := files.named(name))}
        if missing := tuple(name for name in self._facts.downloads if name not in found):
            raise self._lacking(files.root, missing, files.named("digitstruct.mat") is not None)
        parts = {name: _read_mat(files, member) for name, member in found.items()}
        return from_arrays([part for name, part in parts.items() if name != TEST], parts[TEST], DIGITS)
