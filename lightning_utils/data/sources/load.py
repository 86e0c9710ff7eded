"""The one way from what a reader returns to a store of pixels."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_utils._common.arguments import name_of
from lightning_utils._common.errors import UsageError, warn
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
from lightning_utils.data.sources.remarks import Remarks
from lightning_utils.data.sources.store import Index, Store, fingerprints_of
from lightning_utils.data.transforms.per_image import borrowed_generators

_BLOCK = 1024  # images


@dataclass
class _Source:
    """A dataset whose labels are known. Its images are `arrays`, or else the `files` that its index names."""

    index: Index
    files: Files | None
    arrays: list[Tensor]
    fingerprints: np.ndarray
    remarks: Remarks

    def decoded(self, facts: Facts, about: Callable[[], dict[str, Any]]) -> Decoded:
        if self.arrays:
            shape, blocks = tuple(self.arrays[0].shape[1:]), _blocks(self.arrays)
        else:
            assert self.files is not None
            assert self.index.files is not None
            decoding = decoding_for(facts, self.files, self.index.files[0])
            shape = decoding.dims
            blocks = decode_files(self.files, self.index.files, decoding, self.fingerprints, self.remarks)
        return Decoded(
            (len(self.index.labels), *shape),
            blocks,
            lambda: {
                "fingerprints": self.fingerprints.astype("<u8").tobytes().hex(),
                "remarks": vars(self.remarks),
                **about(),
            },
        )


def load(contents: Contents, facts: Facts, cache: Cache, options: object = None) -> Store:
    """Arrays stay in memory, and image files are decoded only once. Other `options` get a cache of their own."""
    source = _source(contents, facts, cache)
    files, index, notices = source.files, source.index, source.files.notices() if source.files else []
    if source.arrays:
        images = torch.cat(source.arrays) if len(source.arrays) > 1 else source.arrays[0].contiguous()
        _check_scales(images, index)
        return Store(index, images, source.fingerprints, source.remarks, notices)
    assert files is not None
    key = files.identity(), Decoding.of(facts, 3, (0, 0)), bool(index.num_val), options
    signature = digest((index.files, files.signature(index.files)))
    pixels, about = cache.get(facts.name, key, signature, lambda: source.decoded(facts, dict))
    return Store(index, pixels, _fingerprints_in(about), Remarks(**about["remarks"]), notices)


def load_once(
    read: Callable[[Files], Contents],
    files: Files,
    facts: Facts,
    cache: Cache,
    options: object,
    judge: Callable[[Index], list[str]],
) -> Store:
    """For a reader of ours, whose result only its files and `options` decide. So its labels and arrays are cached too.

    `judge` says what the user should know of the result.
    """

    def decoded() -> Decoded:
        source = _source(replace(read(files), files=files), facts, cache)
        return source.decoded(
            facts, lambda: {"index": vars(source.index), "notices": files.notices() + judge(source.index)}
        )

    signature = digest((files.signature(), replace(facts, augmentation=())))
    key = files.identity(), Decoding.of(facts, 3, (0, 0)), options
    pixels, about = cache.get(facts.name, key, signature, decoded)
    return Store(
        Index(**about["index"]), pixels, _fingerprints_in(about), Remarks(**about["remarks"]), about["notices"]
    )


def _fingerprints_in(about: dict[str, Any]) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(about["fingerprints"]), "<u8").reshape(-1, 2)


def _source(contents: Contents, facts: Facts, cache: Cache) -> _Source:
    parts, names, remarks = parts_of(contents), facts.class_names or contents.class_names, Remarks()
    if arrays := _arrays(parts, facts):
        fingerprints = np.concatenate([fingerprints_of(array) for array in arrays])[:, None].repeat(2, 1)
        return _Source(index_of(parts, names, contents.class_ids), contents.files, arrays, fingerprints, remarks)
    datasets = [Items(part, split) for split, part in parts]
    _refuse_shared_items(datasets)
    with borrowed_generators():  # a dataset may have a random transform
        are_paths = all(is_path(items[0][0]) for items in datasets)
    if not are_paths:
        images, fingerprints, labels = gather(datasets, facts, cache, remarks)
        index = _index(datasets, labels, names, contents.class_ids)
        return _Source(index, contents.files, [images], fingerprints, remarks)
    columns = [items.columns() for items in datasets]
    index = _index(datasets, [labels for _, labels in columns], names, contents.class_ids)
    if bad := [path for paths, _ in columns for path in paths if not is_path(path)]:
        raise UsageError(
            f"{len(bad):,} images have {bad[0]!r:.80} in place of a path. Give them one, or leave them out."
        )
    paths = [os.fspath(path) for paths, _ in columns for path in paths]
    files = contents.files or Listed(cache.data_dir, paths := [os.path.expanduser(path) for path in paths])
    index.files, index.root = paths, str(files.root)
    _refuse_shared_files(index)
    return _Source(index, files, [], np.zeros((len(paths), 2), np.uint64), remarks)


def _arrays(parts: Sequence[tuple[str, Any]], facts: Facts) -> list[Tensor]:
    """The parts' images in one dtype, if they are arrays that need no resizing."""
    if not all(isinstance(part, Samples) and is_array(part.images) for _, part in parts):
        return []
    arrays = [as_nchw(part.images, "`images`" if split == "train" else f"`{split}_images`") for split, part in parts]
    shapes = [tuple(array.shape[1:]) for array in arrays]
    if any(Decoding.of(facts, shape[0], (shape[1], shape[2])).dims != shape for shape in shapes):
        return []
    for (split, _), shape in zip(parts, shapes, strict=True):
        if shape != shapes[0]:
            raise UsageError(f"`{split}_images` are {shape}, but `images` are {shapes[0]}.")
    return arrays if len({array.dtype for array in arrays}) == 1 else [to_float(array) for array in arrays]


def _blocks(arrays: Sequence[Tensor]) -> Iterator[tuple[int, bytes]]:
    row = 0
    for block in (block for array in arrays for block in array.split(_BLOCK)):
        yield row, block.numpy().tobytes()
        row += len(block)


def _check_scales(images: Tensor, index: Index) -> None:
    """Images that have been divided by 255 twice reach only the lowest level."""
    parts = {split: images[rows[0] : rows[-1] + 1] for split, rows in index.own_rows().items() if len(rows)}
    peaks = {split: to_float(part.amax()[None]).item() for split, part in parts.items()}
    (dark, low), *_, (bright, high) = sorted([*peaks.items()] * 2, key=lambda each: each[1])
    if 0 < low < 1.5 / 255 and high > 8 * low:
        raise UsageError(
            f"The {bright} images reach {high:.3g}, but the {dark} images only {low:.3g}. Scale them alike."
        )
    if 0 < high < 1.5 / 255:
        warn(f"The images reach only {high:.3g}, and are black. Were they scaled twice?")


def _index(datasets: Sequence[Items], labels: Sequence[list], given: Sequence[str] | None, ids: Sequence[str]) -> Index:
    """The Index of `datasets`, whose classes are matched by name where they have names of their own."""
    own = [items.class_names() for items in datasets]
    for number, (names, column) in enumerate(zip(own, labels, strict=True)):
        if names and not all(isinstance(label, int) and 0 <= label < len(names) for label in column):
            own[number] = None  # the labels have been changed, and the names are no longer theirs
    first = own[0] if given is None else next(filter(None, own), None)
    wanted = first if given is None else list(map(name_of, given))
    if given is not None and first and wanted and not set(first) <= set(wanted):
        # Then the given names are new ones for the dataset's own, in their order.
        if len(first) != len(wanted) or any(x in wanted and x != y for x, y in zip(first, wanted, strict=True)):
            raise UsageError(
                f"`class_names` must either hold the dataset's own names, {first!s:.200}, or give each a new one."
            )
        wanted = first
    parts = []
    for items, names, column in zip(datasets, own, labels, strict=True):
        if names and wanted and names != wanted:
            if unknown := sorted({names[label] for label in column} - set(wanted)):
                raise UsageError(f"`{items.split}` has the classes {unknown}, which `{datasets[0].split}` lacks.")
            places = {name: label for label, name in enumerate(wanted)}
            column = [places[names[label]] for label in column]
        part = items.source if isinstance(items.source, Samples) else Samples(range(len(column)), column)
        parts.append((items.split, replace(part, labels=column)))
    return index_of(parts, given or (own[0] and wanted), ids)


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
    paths = {
        split: set(index.paths(rows) or ()) for split, rows in index.own_rows().items() if len(rows) < len(index.labels)
    }
    for one, other in itertools.combinations(paths, 2):
        if shared := paths[one] & paths[other]:
            raise _overlap(one, other, len(shared), min(shared))


def _overlap(one: str, other: str, count: int, example: str) -> UsageError:
    return UsageError(f"`{one}` and `{other}` overlap in {count:,} images, such as {example}. Keep each in one split.")
