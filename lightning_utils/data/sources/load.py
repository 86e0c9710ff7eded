"""Turn what a reader returns into a store of pixels, by the way that suits its kind of images."""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_utils._common.errors import UsageError, WrongTypeError
from lightning_utils.data.facts import Facts
from lightning_utils.data.pixels import to_float
from lightning_utils.data.sources.arrays import as_nchw, is_array
from lightning_utils.data.sources.cache import Cache, Decoded
from lightning_utils.data.sources.contents import Contents, Samples, index_of, parts_of
from lightning_utils.data.sources.decoding import Decoding
from lightning_utils.data.sources.files import Files, Listed, digest
from lightning_utils.data.sources.gather import gather
from lightning_utils.data.sources.image_files import decode_files, decoding_for
from lightning_utils.data.sources.items import Items, is_path
from lightning_utils.data.sources.store import Index, Store
from lightning_utils.data.transforms.per_image import borrowed_generators

_BLOCK = 1024  # images


def load(contents: Contents, facts: Facts, cache: Cache) -> tuple[Store, list[str]]:
    """The store, and what the user should know. Arrays stay where they are, and image files are decoded only once."""
    parts, names = parts_of(contents), facts.class_names or contents.class_names
    if (arrays := _arrays(parts, facts)) is not None:
        arrays = arrays if len({array.dtype for array in arrays}) == 1 else [to_float(array) for array in arrays]
        images = torch.cat(arrays) if len(arrays) > 1 else arrays[0]
        return Store(index_of(parts, names, contents.class_ids), images.contiguous()), []

    datasets = [Items(part, split) for split, part in parts]
    _refuse_shared_items(datasets)
    with borrowed_generators():  # a dataset may have a random transform
        are_paths = all(is_path(items[0][0]) for items in datasets)
    if not are_paths:
        images, labels, notices = gather(datasets, facts, cache)
        return Store(_index(datasets, labels, names, contents.class_ids), images), notices

    columns = [list(zip(*(items[row] for row in range(len(items))), strict=True)) for items in datasets]
    index = _index(datasets, [list(labels) for _, labels in columns], names, contents.class_ids)
    if bad := [path for paths, _ in columns for path in paths if not is_path(path)]:
        raise UsageError(
            f"{len(bad):,} images have {bad[0]!r:.80} in place of a path. Give them one, or leave them out."
        )
    paths = [os.fspath(path) for paths, _ in columns for path in paths]
    files = contents.files or Listed(cache.data_dir, paths := [os.path.expanduser(path) for path in paths])
    index.files, index.root = paths, str(files.root)
    _refuse_shared_files(index)
    decoding = decoding_for(facts, files, paths[0])
    key, signature = (files.identity(), decoding, bool(index.num_val)), digest((paths, files.signature(paths)))
    pixels, about = cache.get(facts.name, key, signature, lambda: _from_files(files, paths, decoding))
    return Store(index, pixels), files.notices() + about["notices"]


def decode(contents: Contents, facts: Facts, files: Files) -> Decoded:
    """The images that a reader has found in `files`, for the cache. `about` has the "index" and the "notices"."""
    parts = parts_of(contents)
    if not all(isinstance(part, Samples) for _, part in parts):
        raise WrongTypeError("`read_files` must return `Contents` of `Samples`.")
    index = index_of(parts, facts.class_names or contents.class_names, contents.class_ids)
    if all(len(part.images) and is_path(next(iter(part.images))) for _, part in parts):
        index.files, index.root = [os.fspath(name) for _, part in parts for name in part.images], str(files.root)
        _refuse_shared_files(index)
        decoded = _from_files(files, index.files, decoding_for(facts, files, index.files[0]))
    elif (arrays := _arrays(parts, facts)) is not None and all(array.dtype == torch.uint8 for array in arrays):
        decoded = Decoded((len(index.labels), *arrays[0].shape[1:]), _blocks(arrays), {"notices": []})
    else:
        raise WrongTypeError(
            "`read_files` must give the images as names of files, or as arrays of integers in the size that the "
            "`Facts` state. For any others, derive from ImageDataModule and define `read`."
        )
    decoded.about["notices"] += files.notices()
    decoded.about["index"] = vars(index)
    return decoded


def _arrays(parts: Sequence[tuple[str, Any]], facts: Facts) -> list[Tensor] | None:
    """The parts' images, if they are arrays that need no resizing."""
    if not all(isinstance(part, Samples) and is_array(part.images) for _, part in parts):
        return None
    arrays = [as_nchw(part.images, "`images`" if split == "train" else f"`{split}_images`") for split, part in parts]
    shapes = [tuple(array.shape[1:]) for array in arrays]
    if any(Decoding.of(facts, shape[0], (shape[1], shape[2])).dims != shape for shape in shapes):
        return None
    for (split, _), shape in zip(parts, shapes, strict=True):
        if shape != shapes[0]:
            raise UsageError(f"`{split}_images` are {shape}, but `images` are {shapes[0]}.")
    return arrays


def _blocks(arrays: Sequence[Tensor]) -> Iterator[tuple[int, bytes]]:
    row = 0
    for block in (block for array in arrays for block in array.split(_BLOCK)):
        yield row, block.numpy().tobytes()
        row += len(block)


def _from_files(files: Files, names: Sequence[str], decoding: Decoding) -> Decoded:
    notices: list[str] = []
    return Decoded((len(names), *decoding.dims), decode_files(files, names, decoding, notices), {"notices": notices})


def _index(datasets: Sequence[Items], labels: Sequence[list], given: Sequence[str] | None, ids: Sequence[str]) -> Index:
    """The Index of `datasets`. If they number their classes differently, the classes are matched by name."""
    own = [items.class_names() for items in datasets]
    for number, (names, column) in enumerate(zip(own, labels, strict=True)):
        if names and not all(isinstance(label, int) and 0 <= label < len(names) for label in column):
            own[number] = None  # the labels have been changed, and the names are no longer theirs
    parts = []
    for items, names, column in zip(datasets, own, labels, strict=True):
        if names and own[0] and names != own[0]:
            if unknown := sorted({names[label] for label in column} - set(own[0])):
                raise UsageError(f"`{items.split}` has the classes {unknown}, which `{datasets[0].split}` lacks.")
            column = [own[0].index(names[label]) for label in column]
        part = items.source if isinstance(items.source, Samples) else Samples(range(len(column)), column)
        parts.append((items.split, replace(part, labels=column)))
    return index_of(parts, given or own[0], ids)


def _refuse_shared_items(datasets: Sequence[Items]) -> None:
    for one, other in itertools.combinations(datasets, 2):
        (dataset, indices), (other_dataset, other_indices) = one.origin(), other.origin()
        if (
            dataset is other_dataset
            and one.split != other.split
            and len(shared := np.intersect1d(indices, other_indices))
        ):
            raise _overlap(one.split, other.split, len(shared), f"item {shared[0]} of their dataset")


def _refuse_shared_files(index: Index) -> None:
    paths = {split: set(index.paths(rows) or ()) for split, rows in index.own_rows().items()}
    for one, other in itertools.combinations(paths, 2):
        if shared := paths[one] & paths[other]:
            raise _overlap(one, other, len(shared), min(shared))


def _overlap(one: str, other: str, count: int, example: str) -> UsageError:
    return UsageError(f"`{one}` and `{other}` overlap in {count:,} images, such as {example}. Keep each in one split.")
