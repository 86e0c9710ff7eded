"""SVHN's cropped digits (Netzer et al., 2011)."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lightning_utils.data.facts import Facts
from lightning_utils.data.from_files import FileDataModule
from lightning_utils.data.sets.digits import DIGITS
from lightning_utils.data.sources.contents import Contents, Samples, labels_of_file
from lightning_utils.data.sources.files import Files, damaged
from lightning_utils.data.sources.locate import Incomplete
from lightning_utils.data.sources.matlab import read_matlab

TRAIN, TEST, EXTRA = "train_32x32.mat", "test_32x32.mat", "extra_32x32.mat"
SVHN = Facts(
    "SVHN",
    channels=3,
    image_size=32,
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


def _read_mat(files: Files, name: str) -> Samples:
    where = files.where(name)
    variables = read_matlab(files.read(name), where, ("X", "y"))
    shapes = {variable: values.shape for variable, values in variables.items()}
    if "y" not in shapes or shapes.get("X", ())[:3] != (32, 32, 3) or len(shapes["X"]) > 4:
        raise damaged(where, f"it must hold X (32 x 32 x 3 x N) and y, but holds {shapes}")
    pixels, digits = variables["X"].reshape(32, 32, 3, -1, order="F"), variables["y"]
    if pixels.dtype != np.uint8:
        raise damaged(where, f"its pixels are {pixels.dtype}, not uint8")
    # 10 means the digit 0. A copy that was converted to 0 has no 10.
    labels = labels_of_file(digits, pixels.shape[3], 11, where)
    if labels.min() == 0 and labels.max() == 10:
        raise damaged(where, "it has the label 0, which is out of range beside 10")
    return Samples(pixels.transpose(3, 2, 0, 1), labels % 10)


@dataclass(eq=False, repr=False, kw_only=True)
class SVHNDataModule(FileDataModule):
    """SVHN: 73,257 training and 26,032 test digits of 32 x 32 colour pixels, cropped from house numbers.

    Args:
        extra: Add the 531,131 extra images to the training set.

    >>> data = SVHNDataModule("data")
    >>> data.dims, data.num_classes
    ((3, 32, 32), 10)
    """

    extra: bool = False

    _minds_copies = False

    @property
    def facts(self) -> Facts:
        return WITH_EXTRA if self.extra else SVHN

    def _lacking(self, root: Path, missing: tuple[str, ...], full_numbers: bool) -> Incomplete:
        if full_numbers:
            return Incomplete(
                f"{root} holds SVHN's full-number format (digitStruct.mat), not the cropped digits. "
                f"Put {', '.join(missing)} there, from {SVHN.mirrors[0]}."
            )
        return Incomplete(f"SVHN in {root} lacks {', '.join(missing)}. Get it from {SVHN.mirrors[0]}.", root, missing)

    def recognise(self, folder: Path, names: list[str]) -> list[str] | None:
        found = {name.lower(): name for name in names if name.lower() in self.facts.downloads}
        missing = tuple(name for name in self.facts.downloads if name not in found)
        full_numbers = not found and any(
            (folder / part / "digitStruct.mat").exists() for part in ("", "train", "test", "extra")
        )
        if full_numbers or (found and missing):
            raise self._lacking(folder, missing, full_numbers)
        return list(found.values())

    def read_files(self, files: Files) -> Contents:
        found = {name: member for name in self.facts.downloads if (member := files.named(name))}
        if missing := tuple(name for name in self.facts.downloads if name not in found):
            raise self._lacking(files.root, missing, files.named("digitstruct.mat") is not None)
        parts = {name: _read_mat(files, member) for name, member in found.items()}
        return Contents(train=[part for name, part in parts.items() if name != TEST], test=parts[TEST])
