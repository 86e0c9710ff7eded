"""Find the images that a dataset has more than once."""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from lightning_utils.data.sources.store import Store


def groups_of_copies(store: Store, least: int) -> np.ndarray | None:
    """For each image, a number that it shares with all that must lie in its split. None if no copies need that.

    Those are its copies among the training images, and the other views of their objects. A class with under `least`
    different images could not be in every split, so its copies do not count.
    """
    index = store.index
    rows = np.arange(len(index.labels))
    pixels = _first_of_each(store.fingerprints[:, 0])
    pixels[index.num_train :] = rows[index.num_train :]
    if np.array_equal(pixels, rows):
        return None
    merged = objects = rows if index.objects is None else _first_of_each(index.objects)
    while not np.array_equal(merged, wider := _lowest(_lowest(merged, pixels), objects)):
        merged = wider
    pairs = np.unique(np.stack([index.labels, merged])[:, : index.num_train], axis=1)
    merged = np.where(np.bincount(pairs[0], minlength=len(index.class_names))[index.labels] < least, objects, merged)
    return None if np.array_equal(merged, objects) else merged


def _first_of_each(values: np.ndarray) -> np.ndarray:
    """For each value, the place where it first occurs."""
    _, first, which = np.unique(values, return_index=True, return_inverse=True)
    return first[which]


def _lowest(numbers: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """For each member of a group, the lowest of the group's numbers."""
    lowest = np.full(len(numbers), len(numbers))
    np.minimum.at(lowest, groups, numbers)
    return lowest[groups]


def one_label_each(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Copies may have different labels. They are held out under that of the first."""
    return labels[_first_of_each(groups)]


def copies_across(store: Store, rows: Mapping[str, np.ndarray]) -> Iterator[tuple[str, str, str]]:
    """Each pair of splits that share an image, and a sentence that counts those."""
    for one, other in itertools.combinations(rows, 2):
        shared = rows[other][np.isin(store.fingerprints[rows[other], 0], store.fingerprints[rows[one], 0])]
        if len(shared):
            (example,) = store.index.paths(shared[:1]) or [f"number {shared[0]}"]
            count = f"{len(shared):,} of the {len(rows[other]):,} {other} images"
            yield one, other, f"{count} are copies of {one} images, such as {example}."
