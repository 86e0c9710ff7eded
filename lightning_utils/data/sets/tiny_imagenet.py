"""Tiny ImageNet (Stanford's CS231n, from ImageNet)."""

import re
from dataclasses import dataclass
from pathlib import Path

from lightning_utils._common.errors import MissingFileError, UsageError
from lightning_utils.data.facts import Facts
from lightning_utils.data.from_files import FileDataModule
from lightning_utils.data.sources.contents import Contents, Samples
from lightning_utils.data.sources.files import Files, damaged, is_image, listing
from lightning_utils.data.sources.locate import Incomplete
from lightning_utils.data.transforms.usual import UsualAugmentation

_WNID = re.compile(r"n\d+")
_IMAGE_PATH = re.compile(r"(?:^|/)(train|val)/(?:(?:images/)?(n\d+)/)?(?:.*/)?([^/]+)\.\w+$", re.IGNORECASE)


def _table(files: Files, filename: str) -> dict[str, str]:
    """The first word of each line of a text file, with the rest of the line."""
    name = files.named(filename)
    lines = files.read(name).decode("utf-8-sig", "replace").splitlines() if name else []
    return {fields[0]: fields[1].strip() for line in lines if len(fields := line.split(None, 1)) == 2}


def _val_classes(files: Files, flat: list[tuple[str, str]]) -> list[tuple[str, str, str]]:
    """Label the validation images that lie in no class folder."""
    annotations = {
        name.rpartition(".")[0]: rest.split()[0] for name, rest in _table(files, "val_annotations.txt").items()
    }
    for stem, name in flat:
        if stem not in annotations:
            raise UsageError(
                f"{files.where(name)} has no label: it is in no class folder, and val_annotations.txt is "
                "missing or does not list it. Restore that file from the archive."
            )
    return [(annotations[stem], stem, name) for stem, name in flat]


@dataclass(eq=False, repr=False, kw_only=True)
class TinyImageNetDataModule(FileDataModule):
    """Tiny ImageNet: 100,000 training images of 64 x 64 pixels in 200 classes, augmented by crop and flip.

    Its 10,000 `val` images are the test split, since its `test` images have no labels. `classes` also
    takes WordNet ids.

    Args:
        batch_size: Images in a batch, on each rank.

    >>> data = TinyImageNetDataModule("data", classes=[0, 1])
    >>> data.dims, data.num_classes
    ((3, 64, 64), 2)
    """

    batch_size: int = 128

    _minds_copies = False
    facts = Facts(
        "Tiny ImageNet",
        channels=3,
        image_size=64,
        resize=False,
        num_classes=200,
        mean=(0.4802, 0.4481, 0.3975),
        std=(0.2302, 0.2265, 0.2262),  # the convention that published weights depend on, not a measurement
        augmentation=UsualAugmentation(padding=4, flip=True),
        aliases="tinyimagenet(200)?",
        official_counts=(100_000, 10_000),
        mirrors=("https://cs231n.stanford.edu/", "https://zenodo.org/records/10720917/files/"),
        downloads=("tiny-imagenet-200.zip",),
        checksums={"tiny-imagenet-200.zip": "6198c8ae015e2b3e007c7841da39ec069199b9aa3bfa943a462022fe5e43c821"},
    )

    def recognise(self, folder: Path, names: list[str]) -> list[str] | None:
        if not 0 < sum(bool(_WNID.fullmatch(name)) for name in listing(folder / "train")) <= 200:
            return None
        if "val" not in names:
            raise Incomplete(f"Tiny ImageNet in {folder} lacks its `val` folder. Unpack or download it again.")
        return [name for name in names if name.lower() in ("train", "val", "words.txt", "val_annotations.txt")]

    def read_files(self, files: Files) -> Contents:
        train: list[tuple[str, str, str]] = []
        val: list[tuple[str, str, str]] = []
        flat = []
        for name in filter(is_image, files.sizes):
            if match := _IMAGE_PATH.search(name):
                split, wnid, stem = match.groups()
                if wnid is not None:
                    (train if split.lower() == "train" else val).append((wnid, stem, name))
                elif split.lower() == "val":
                    flat.append((stem, name))
                else:
                    raise UsageError(f"{files.where(name)} is in no class folder. Move it into one, or away.")
        # A reorganised copy often keeps the unsorted images and their annotations too. The class folders then win.
        sorted_already = {stem for _, stem, _ in val}
        val += _val_classes(files, [(stem, name) for stem, name in flat if stem not in sorted_already])
        if not train or not val:
            raise MissingFileError(f"{files.root} lacks Tiny ImageNet's images in train/<wnid>/ or in val/.")

        label_of = {wnid: label for label, wnid in enumerate(sorted({wnid for wnid, _, _ in train}))}
        for wnid, _, name in val:
            if wnid not in label_of:
                raise damaged(
                    files.where(name),
                    f"its folder or val_annotations.txt gives it the class {wnid}, which `train` lacks",
                )
        words = _table(files, "words.txt")
        names = [words.get(wnid, wnid).partition(",")[0] for wnid in label_of]

        def samples(found: list[tuple[str, str, str]]) -> Samples:
            wnids, _, paths = zip(*sorted(found), strict=True)
            return Samples(paths, [label_of[wnid] for wnid in wnids])

        return Contents(train=samples(train), test=samples(val), class_names=names, class_ids=list(label_of))
