"""What the weights that a DataModule serves were trained on, so that other data cannot give them a wrong score."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from lightning_utils._common.errors import UsageError, warn
from lightning_utils.checkpoints.description import Description, Preparation
from lightning_utils.checkpoints.trained_on import SAMPLE, TrainedOn, from_text, to_text
from lightning_utils.data.facts import Facts
from lightning_utils.data.sources.store import Store
from lightning_utils.data.splits.classes import labels_by_name
from lightning_utils.data.splits.cut import Splits
from lightning_utils.functional import tensor_digest

_BY_HAND = "If you mean it, pass the Trainer the loader in place of the DataModule."


@dataclass(frozen=True, kw_only=True)
class Inherited:
    """What a DataModule takes over from the run of those weights, where that differs from its own."""

    class_names: list[str] | None = None
    labels: list[int] | None = None  # for each of its own classes
    decoding: dict[str, Any] = field(default_factory=dict)
    sizing: dict[str, Any] | None = None
    is_cut_as_0_2: bool = False

    def changes_the_images(self, before: "Inherited", store: Store) -> bool:
        """Whether the images that were loaded under `before` must be loaded again."""
        may_have_val = store.index.num_val > 0 or before.is_cut_as_0_2
        return self.decoding != before.decoding or (may_have_val and self.is_cut_as_0_2 != before.is_cut_as_0_2)


@dataclass(frozen=True)
class Provenance:
    """What is `known` of some weights, and the present images with their classes and options."""

    known: Description
    store: Store
    classes: list[int]
    class_names: list[str]
    options: Mapping[str, Any]

    @property
    def _earlier(self) -> TrainedOn:
        return self.known.trained_on or TrainedOn()

    def inherited(self, before: Inherited, facts: Facts, dims: Sequence[int], *, is_new_run: bool) -> Inherited:
        """The labels and the pixels that the weights know, where the options leave that open."""
        is_cut_as_0_2 = self._earlier.is_cut_as_0_2 and not (is_new_run and self.store.index.num_val)
        if is_new_run or (data := self.known.data) is None:
            return Inherited(is_cut_as_0_2=is_cut_as_0_2)
        decoding = {}
        for name in ("exif", "background", "bits"):
            value, matters = data.decoding.get(name), name in before.decoding or self.store.remarks.concern(name)
            if matters and getattr(facts, name) is None and value is not None and value is not True:
                decoding[name] = tuple(value) if isinstance(value, list) else value
        has_other_names = data.class_names != self.class_names
        return Inherited(
            class_names=data.class_names if has_other_names else None,
            labels=self._labels_in(data) if has_other_names else None,
            decoding=decoding,
            sizing=data.sizing if data.dims == list(dims) else None,
            is_cut_as_0_2=is_cut_as_0_2,
        )

    def _labels_in(self, trained: Preparation) -> list[int]:
        both, index = (self.class_names, trained.class_names), self.store.index
        used = np.flatnonzero(np.isin(self.classes, index.labels)).tolist()
        labels = labels_by_name(both[0], used, both[1], are_named=index.are_named, were_named=trained.are_named)
        if labels is None:
            now, then = (", ".join(each if len(each) <= 10 else [*each[:10], "..."]) for each in both)
            raise UsageError(
                f"The labels now stand for [{now}], but the network has learnt [{then}]. {self._changes}Keep to its "
                f"classes with `classes`, or give them its names, as in `class_names`. {_BY_HAND}"
            )
        return labels

    @property
    def _changes(self) -> str:
        changed = changed_options(self._earlier.options, self.options)
        return f"Its run had {changed}. " if changed else ""

    def _trained(self) -> np.ndarray | None:
        """The fingerprints of the training images. A file of 0.1 or 0.2 tells them only for its own dataset."""
        if self._earlier.labels is None:
            return from_text(self._earlier.fingerprints, "<u8")
        labels, fingerprints = self.store.index.labels, self.store.fingerprints
        if self._earlier.labels != tensor_digest(torch.tensor(labels)):
            return None
        is_trained = np.unpackbits(from_text(self._earlier.rows, "u1"), count=len(labels)).astype(bool)
        return np.setdiff1d(fingerprints[is_trained], fingerprints[~is_trained])

    def check_unseen(self, name: str, splits: Splits, *, reports: bool) -> None:
        """Refuse a split that we have cut if it holds training images. Of one that is given, `reports` their count."""
        rows, trained, data = splits.rows[name], self._trained(), self.known.data
        if trained is None:
            if name not in splits.cut or (data is not None and set(data.class_names).isdisjoint(self.class_names)):
                return
            cause = f"The dataset has changed since the network's run, which may have trained on the {name} images."
        elif seen := np.isin(self.store.fingerprints[rows], trained).any(1).sum():
            count = f"at least {seen:,}" if len(trained) == SAMPLE else f"{seen:,}"
            cause = f"The network was trained on {count} of the {len(rows):,} {name} images."
        else:
            return
        if name in splits.cut:
            raise UsageError(
                f"{cause} {self._changes}A split that we cut moves with its options, and when images come or go. To "
                f"keep it fixed while a folder grows, put its images into `{name}/` beside `train/`, or give them as "
                f"`{name}` or `{name}_indices`. {_BY_HAND}"
            )
        if reports:
            warn(f"{cause} The split stays as given, so its scores may be too high.")

    def check_needs_no_transform(self) -> None:
        """For evaluation without any: refuse if the run's did more than to convert and normalize."""
        if (data := self.known.data) is not None and data.needs_code:
            raise UsageError(
                f"The network's test images went through {data.test_transforms}, which is code. Pass the same as "
                "`val_transforms` and `test_transforms`, as by the run's config, or pass `v2.Identity()` to score it "
                "without."
            )

    def after(self, splits: Splits, inherited: Inherited) -> TrainedOn:
        """What the weights were trained on once they have trained on the present split too.

        An image that the run itself has had to hold out as well is known, and does not count again.
        """
        fingerprints, earlier = self.store.fingerprints, self._trained()
        held_out = np.concatenate([splits.rows["train"][:0], *splits.cut.values()])
        trained = np.setdiff1d(fingerprints[splits.rows["train"]], fingerprints[held_out])
        text = to_text(trained if earlier is None else np.union1d(trained, earlier), "<u8")
        return TrainedOn(fingerprints=text, options=dict(self.options), is_cut_as_0_2=inherited.is_cut_as_0_2)


def changed_options(stored: Mapping[str, Any], present: Mapping[str, Any]) -> str:
    """The `stored` options from which the `present` ones differ, as one would pass them."""
    return ", ".join(f"{name}={value!r}" for name, value in stored.items() if present.get(name, value) != value)
