"""CIFAR-10 and CIFAR-100 (Krizhevsky, 2009)."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lightning_utils._common.errors import MissingFileError, UsageError
from lightning_utils.data.facts import Facts
from lightning_utils.data.from_files import FileDataModule
from lightning_utils.data.sets.cifar_pickle import read_pickle
from lightning_utils.data.sources.contents import Contents, Samples, labels_of_file
from lightning_utils.data.sources.files import Files, damaged, is_image, listing
from lightning_utils.data.sources.locate import Incomplete, is_named_after
from lightning_utils.data.transforms.usual import UsualAugmentation

SUPERCLASSES = {
    "aquatic_mammals": "beaver dolphin otter seal whale",
    "fish": "aquarium_fish flatfish ray shark trout",
    "flowers": "orchid poppy rose sunflower tulip",
    "food_containers": "bottle bowl can cup plate",
    "fruit_and_vegetables": "apple mushroom orange pear sweet_pepper",
    "household_electrical_devices": "clock keyboard lamp telephone television",
    "household_furniture": "bed chair couch table wardrobe",
    "insects": "bee beetle butterfly caterpillar cockroach",
    "large_carnivores": "bear leopard lion tiger wolf",
    "large_man-made_outdoor_things": "bridge castle house road skyscraper",
    "large_natural_outdoor_scenes": "cloud forest mountain plain sea",
    "large_omnivores_and_herbivores": "camel cattle chimpanzee elephant kangaroo",
    "medium_mammals": "fox porcupine possum raccoon skunk",
    "non-insect_invertebrates": "crab lobster snail spider worm",
    "people": "baby boy girl man woman",
    "reptiles": "crocodile dinosaur lizard snake turtle",
    "small_mammals": "hamster mouse rabbit shrew squirrel",
    "trees": "maple_tree oak_tree palm_tree pine_tree willow_tree",
    "vehicles_1": "bicycle bus motorcycle pickup_truck train",
    "vehicles_2": "lawn_mower rocket streetcar tank tractor",
}
COARSE_LABEL = {name: label for label, names in enumerate(SUPERCLASSES.values()) for name in names.split()}

CIFAR10 = Facts(
    "CIFAR-10",
    channels=3,
    image_size=32,
    resize=False,
    class_names=("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"),
    mean=(0.4914, 0.4822, 0.4465),
    std=(0.2470, 0.2435, 0.2616),
    augmentation=UsualAugmentation(padding=4, flip=True),
    aliases="cifar(10)?",
    official_counts=(50_000, 10_000),
    mirrors=("https://www.cs.toronto.edu/~kriz/",),
    downloads=("cifar-10-python.tar.gz",),
    checksums={
        "cifar-10-python.tar.gz": "6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce",
        "cifar-10-binary.tar.gz": "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
    },
)
CIFAR100 = replace(
    CIFAR10,
    name="CIFAR-100",
    class_names=tuple(sorted(COARSE_LABEL)),
    mean=(0.5071, 0.4865, 0.4409),
    std=(0.2673, 0.2564, 0.2762),
    augmentation=UsualAugmentation(padding=4, flip=True, degrees=15),
    aliases="cifar(100)?",
    downloads=("cifar-100-python.tar.gz",),
    checksums={
        "cifar-100-python.tar.gz": "85cd44d02ba6437773c5bbd22e183051d648de2e7d6b014e1ef29b855ba677a7",
        "cifar-100-binary.tar.gz": "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
    },
)
CIFAR100_COARSE = replace(CIFAR100, class_names=tuple(SUPERCLASSES))


@dataclass(frozen=True)
class _Format:
    """How one of the two datasets is stored."""

    batches: tuple[str, ...]  # the last one is the test set
    label_keys: tuple[str, ...]  # in the order of the binary version's label bytes
    folder_names: Sequence[str]

    def folder_label(self, folder: str, numbered: bool = True) -> int | None:
        name = re.sub("[ -]", "_", folder.lower())
        if numbered and name.isdecimal():
            return int(name) if int(name) < len(self.folder_names) else None
        return self.folder_names.index(name) if name in self.folder_names else None


@dataclass(eq=False, repr=False, kw_only=True)
class _CIFARDataModule(FileDataModule):
    _minds_copies = False

    @property
    def _format(self) -> _Format:
        raise NotImplementedError

    @property
    def _label_key(self) -> str:
        return self._format.label_keys[-1]

    def _batch_files(self, names: list[str], root: Path) -> list[str] | None:
        """The batches of the Python or the binary version among `names`, in order."""
        by_name = {name.rpartition("/")[2].lower(): name for name in sorted(names, reverse=True)}
        versions = [[batch + suffix for batch in self._format.batches] for suffix in ("", ".bin")]
        wanted = max(versions, key=lambda version: sum(name in by_name for name in version))
        missing = [name for name in wanted if name not in by_name]
        if len(missing) == len(wanted):
            return None
        if missing:
            raise Incomplete(f"{self.facts.name} in {root} lacks {', '.join(missing)}. Unpack or download it again.")
        return [by_name[name] for name in wanted]

    def recognise(self, folder: Path, names: list[str]) -> list[str] | None:
        if batches := self._batch_files([name for name in names if (folder / name).is_file()], folder):
            return batches
        splits = {name.lower(): name for name in names if name.lower() in ("train", "test")}
        classes = [
            name
            for name in listing(folder / splits.get("train", "train"))
            if (folder / splits["train"] / name).is_dir()
        ]
        # In a folder that is not named after the dataset, `train` may be another's, so its class names must match.
        known = [
            self._format.folder_label(name, numbered=False) is not None or name in SUPERCLASSES for name in classes
        ]
        if classes and (all(known) or (is_named_after(folder.name, self.facts) and folder.name.lower() != "cifar")):
            return list(splits.values())
        return None

    def read_files(self, files: Files) -> Contents:
        batches = self._batch_files(list(files.sizes), files.root)
        if batches is None:
            return self._read_folders(files)
        parts = {name: self._read_batch(data, files.where(name), name) for name, data in files.read_many(batches)}
        return Contents(train=[parts[name] for name in batches[:-1]], test=parts[batches[-1]])

    def _read_batch(self, data: bytes, where: str, name: str) -> Samples:
        keys = self._format.label_keys
        if name.lower().endswith(".bin"):
            if len(data) % (len(keys) + 3072):
                raise damaged(where, f"it is cut short: records have {len(keys) + 3072} bytes", data[:512])
            records = np.frombuffer(data, np.uint8).reshape(-1, len(keys) + 3072)
            batch = {"data": records[:, len(keys) :], **dict(zip(keys, records.T, strict=False))}
        else:
            batch = read_pickle(data, where)
        pixels = batch.get("data")
        if not (isinstance(pixels, np.ndarray) and pixels.dtype == np.uint8 and pixels.shape[1:] == (3072,)):
            raise damaged(where, "it has no `data` of N x 3072 bytes")
        labels = labels_of_file(batch.get(self._label_key, []), len(pixels), len(self.facts.class_names or ()), where)
        return Samples(pixels.reshape(-1, 3, 32, 32), labels)

    def _read_folders(self, files: Files) -> Contents:
        found: dict[str, list[tuple[int, str]]] = {"train": [], "test": []}
        for name in filter(is_image, files.sizes):
            parts = name.lower().split("/")
            if split := next((part for part in parts[:-2] if part in found), None):
                if (label := self._format.folder_label(parts[-2])) is None:
                    raise UsageError(
                        f"The folder of {files.where(name)} is named after no {self.facts.name} class. "
                        "Use the official names or the labels, or ImageFolderDataModule."
                    )
                found[split].append((label, name))
        if not all(found.values()):
            raise MissingFileError(
                f"{files.root} holds neither {self.facts.name}'s batches ({', '.join(self._format.batches)}) "
                "nor images in train/<class>/ and test/<class>/."
            )
        samples = sorted(found["train"]) + sorted(found["test"])
        labels = [label for label, _ in samples]
        if {name.split("/")[-2] for _, name in samples} == set(map(str, range(len(SUPERCLASSES)))):
            if self._label_key != "coarse_labels":
                raise UsageError(f"The folders 0 to 19 in {files.root} are superclasses. Pass `coarse=True`.")
        elif self._label_key == "coarse_labels":
            labels = [COARSE_LABEL[self._format.folder_names[label]] for label in labels]
        names, count = [name for _, name in samples], len(found["train"])
        return Contents(train=Samples(names[:count], labels[:count]), test=Samples(names[count:], labels[count:]))


@dataclass(eq=False, repr=False, kw_only=True)
class CIFAR10DataModule(_CIFARDataModule):
    """CIFAR-10: 50,000 training and 10,000 test images of 32 x 32 pixels, augmented by crop and flip.

    >>> data = CIFAR10DataModule("data", classes=["cat", "dog"])
    >>> data.dims, data.class_names
    ((3, 32, 32), ['cat', 'dog'])
    """

    facts = CIFAR10
    _format = _Format((*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"), ("labels",), CIFAR10.class_names or ())


@dataclass(eq=False, repr=False, kw_only=True)
class CIFAR100DataModule(_CIFARDataModule):
    """CIFAR-100: 50,000 training and 10,000 test images of 32 x 32 pixels, augmented by crop, flip and rotation.

    Args:
        coarse: Label the images by the 20 superclasses.

    >>> data = CIFAR100DataModule("data", coarse=True)
    >>> data.dims, data.num_classes
    ((3, 32, 32), 20)
    """

    coarse: bool = False

    _format = _Format(("train", "test"), ("coarse_labels", "fine_labels"), CIFAR100.class_names or ())

    @property
    def facts(self) -> Facts:
        return CIFAR100_COARSE if self.coarse else CIFAR100

    @property
    def _label_key(self) -> str:
        return "coarse_labels" if self.coarse else "fine_labels"
