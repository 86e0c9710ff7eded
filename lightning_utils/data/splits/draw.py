"""Draw subsets and splits from labels, with a private generator.

`RandomState` is used because NumPy keeps its stream the same in every release, which it does not promise
for `Generator`. A split that moved would put training images into an old checkpoint's validation set.
"""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lightning_utils._common.arguments import check_size, whole_number
from lightning_utils._common.errors import UsageError


def as_labels(labels: Any) -> np.ndarray:
    """`labels` as a one-dimensional array."""
    array = labels.detach().cpu().numpy() if isinstance(labels, torch.Tensor) else np.asarray(labels)
    if array.ndim != 1:
        raise UsageError(f"`labels` must have one dimension, got shape {array.shape}.")
    return array


def as_count(size: float, total: int) -> int:
    """The number of samples that a count or a fraction stands for. A positive fraction gets at least one."""
    return int(size) if isinstance(size, numbers.Integral) else max(round(size * total), int(size > 0))


def _shuffled_classes(labels: np.ndarray, seed: int) -> list[np.ndarray]:
    """The indices of each class in random order, and the classes in random order too."""
    generator = np.random.RandomState(seed)
    order = generator.permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    members = np.split(order, np.unique(labels[order], return_index=True)[1][1:])
    return [members[i] for i in generator.permutation(len(members))]


def _proportional(counts: np.ndarray, size: int) -> np.ndarray:
    """Share `size` out in proportion to `counts`, by largest remainder."""
    counts = counts.astype(np.int64)  # NumPy 1 counts in 32 bits on Windows, where the product would overflow
    shares, remainders = np.divmod(counts * size, max(counts.sum(), 1))
    shares[np.argsort(-remainders, kind="stable")[: size - shares.sum()]] += 1
    return shares


def _join(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.sort(np.concatenate(parts)).astype(np.int64)


def select_indices(
    labels: Any, size: int | None, classes: Sequence[Any] | None = None, stratified: bool = True, seed: int = 42
) -> np.ndarray:
    """Draw `size` indices without replacement, and return them in ascending order.

    With one seed, a smaller draw lies inside a larger one.

    Args:
        labels: The label of each sample.
        size: How many to draw; None takes all.
        classes: Draw only from these labels.
        stratified: Give the classes equal counts, within 1. With False, draw freely.
        seed: Fixes the draw.

    >>> labels = np.array([0, 0, 0, 0, 1, 1, 2, 2])
    >>> labels[select_indices(labels, 4, classes=[0, 2])].tolist()
    [0, 0, 2, 2]
    """
    labels = as_labels(labels)
    pool = np.arange(len(labels))
    if classes is not None:
        wanted = as_labels(classes)
        if len(absent := np.setdiff1d(wanted, labels)):
            raise UsageError(f"No sample has the class {absent.tolist()}.")
        pool = pool[np.isin(labels, wanted)]
    if size is None:
        return pool
    if whole_number("size", size, 0) > len(pool):
        raise UsageError(f"Cannot draw {size} samples from {len(pool)}.")
    if not stratified or not size:
        return np.sort(np.random.RandomState(seed).permutation(pool)[:size])

    members = _shuffled_classes(labels[pool], seed)
    counts = np.array([len(indices) for indices in members])
    each, extra = divmod(size, len(members))
    if counts.min() < each or (counts > each).sum() < extra:
        smallest = labels[pool[members[counts.argmin()][0]]]
        most = counts.min() * len(counts) + (counts > counts.min()).sum()
        raise UsageError(
            f"Cannot draw {size} samples with equal class counts: class {smallest} has only {counts.min()}. "
            f"Ask for at most {most}, or pass `stratified=False`."
        )
    shares = np.full(len(members), each)
    shares[np.flatnonzero(counts > each)[:extra]] += 1
    return pool[_join([indices[:share] for indices, share in zip(members, shares, strict=True)])]


def split_indices(labels: Any, sizes: Sequence[float], seed: int = 42) -> list[np.ndarray]:
    """Cut the samples into disjoint parts that keep the class proportions, and return their indices.

    Args:
        labels: The label of each sample.
        sizes: A count or a fraction for each part. Fractions that sum to 1 use every sample.
        seed: Fixes the split.

    >>> [len(part) for part in split_indices([0, 1] * 10, [0.8, 0.1, 0.1])]
    [16, 2, 2]
    """
    labels = as_labels(labels)
    for size in sizes:
        check_size("sizes", size)
    exact = np.array([size if isinstance(size, numbers.Integral) else size * len(labels) for size in sizes], float)
    if exact.sum() > len(labels) + 1e-6:
        raise UsageError(f"`sizes` asks for {exact.sum():g} samples, but there are {len(labels)}.")
    counts = np.floor(exact + 1e-9).astype(np.int64)
    counts[np.argsort(counts - exact, kind="stable")[: round(exact.sum()) - counts.sum()]] += 1
    if ((counts == 0) & (exact > 0)).any():
        raise UsageError(f"`sizes` {list(sizes)} leaves a part of these {len(labels)} samples empty.")

    members, parts = _shuffled_classes(labels, seed), []
    for count in counts:
        shares = _proportional(np.array([len(indices) for indices in members]), count)
        parts.append(_join([indices[:share] for indices, share in zip(members, shares, strict=True)]))
        members = [indices[share:] for indices, share in zip(members, shares, strict=True)]
    return parts


def fold_numbers(labels: np.ndarray, count: int, seed: int, objects: np.ndarray | None = None) -> np.ndarray:
    """For each sample, which of `count` folds it is in. The samples, or whole `objects`, are dealt class by class."""
    units = np.arange(len(labels)) if objects is None else objects
    _, first, which = np.unique(units, return_index=True, return_inverse=True)
    if len(first) < count:
        raise UsageError(f"there are only {len(first)} {'images' if objects is None else 'objects'} to share out.")
    numbers = np.empty(len(first), np.int64)
    numbers[np.concatenate(_shuffled_classes(labels[first], seed))] = np.arange(len(first)) % count
    return numbers[which]


def hold_out(
    labels: np.ndarray,
    size: float,
    seed: int,
    *,
    needed: np.ndarray | None = None,
    objects: np.ndarray | None = None,
    copies: np.ndarray | None = None,
    reserve: int = 1,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices that stay, and those of a part held out in the class proportions.

    Args:
        labels: The label of each sample.
        size: A fraction or a count.
        seed: Fixes the split.
        needed: Labels that the part must have room for, whatever `size` says.
        objects: The object that each sample shows. No object then lies on both sides: a fraction counts each
            class's objects, and a count leaves the spare views of its last objects unused.
        copies: In the place of that, a number that copies of one sample share. They lie on one side.
        reserve: So many different samples of each class stay, whatever their copies.
    """
    count = as_count(size, len(labels))
    if count >= len(labels):
        raise UsageError(f"holding out {count} of {len(labels)} images leaves none to train on.")
    members = _shuffled_classes(labels, seed)
    shares = _proportional(np.array([len(indices) for indices in members]), count)
    kept, held = [], []
    for indices, share in zip(members, shares, strict=True):
        need = 0 if needed is None else int((needed == labels[indices[0]]).sum())
        share = cut = max(share, need)
        if objects is not None:
            _, first, which = np.unique(objects[indices], return_index=True, return_inverse=True)
            # Line the samples up object by object, so that a cut at one of `ends` splits no object.
            turn = np.argsort(np.argsort(first))[which]
            indices, ends = indices[np.argsort(turn, kind="stable")], np.cumsum([0, *np.bincount(turn)])
            if isinstance(size, numbers.Integral):
                cut = ends[np.searchsorted(ends, share)]
            else:
                share = cut = ends[max(as_count(size, len(first)), int(np.searchsorted(ends, need)))]
            if cut == len(indices):
                raise UsageError(
                    f"class {labels[indices[0]]} has too few objects ({len(first)}) to hold some out and train "
                    'on the rest. Hold out less, or pass `split_by="image"`.'
                )
        elif copies is not None:
            order, cut = _groups_first(
                copies[indices], share, reserve, is_exact := need or isinstance(size, numbers.Integral)
            )
            if is_exact and cut < share:
                raise UsageError(f"class {labels[indices[0]]} has too few images that are no copies of each other.")
            indices, share = indices[order], share if is_exact else cut
        held.append(indices[:share])
        kept.append(indices[cut:])
    return _join(kept), _join(held)


def _groups_first(groups: np.ndarray, room: int, reserve: int, must_fill: object) -> tuple[np.ndarray, int]:
    """An order that begins with whole groups, the first that fit into `room`, and how many samples those have."""
    _, first, which, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    taken: list[int] = []
    passed_over: list[int] = []
    for group in np.argsort(first).tolist():
        if not room or len(taken) >= len(first) - reserve:
            break
        if sizes[group] <= room:
            taken.append(group)
            room -= sizes[group]
        else:
            passed_over.append(group)
    if room and passed_over and len(taken) < len(first) - reserve and (must_fill or not taken):
        taken.append(min(passed_over, key=sizes.__getitem__))
    turn = np.full(len(first), len(taken))
    turn[taken] = np.arange(len(taken))
    return np.argsort(turn[which], kind="stable"), int(sizes[taken].sum())
