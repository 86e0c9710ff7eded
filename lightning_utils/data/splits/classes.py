"""Which classes are used, and under which labels."""

import difflib
from collections.abc import Collection, Sequence

from lightning_utils._common.arguments import name_of, whole_number
from lightning_utils._common.errors import UsageError


def resolve_classes(classes: Sequence[int | str] | None, names: Sequence[str], ids: Sequence[str] = ()) -> list[int]:
    """The dataset's own label for each entry of `classes`."""
    if classes is None:
        return list(range(len(names)))
    labels = []
    for entry in (name_of(each) if isinstance(each, str) else each for each in classes):
        if not isinstance(entry, str):
            label = whole_number("classes", entry, None)
            _refuse_other_number(label, names)
            if not 0 <= label < len(names):
                raise UsageError(f"`classes` has the label {label}, but the labels are 0 to {len(names) - 1}.")
        elif entry in ids:
            label = ids.index(entry)
        elif names.count(entry) == 1:
            label = names.index(entry)
        elif entry in names:
            raise UsageError(f"Several classes are called {entry!r}. Give its label in `classes`.")
        else:
            close = difflib.get_close_matches(entry, names) or list(names[:10])
            raise UsageError(f"`classes` has {entry!r}, which is no class name. Did you mean one of {close}?")
        labels.append(label)
    if not labels or len(set(labels)) < len(labels):
        raise UsageError(f"`classes` must name at least one class, and each only once, got {list(classes)}.")
    return labels


def _refuse_other_number(label: int, names: Sequence[str]) -> None:
    """Where classes are named by numbers, a number in `classes` may have been meant as a name."""
    own = names[label] if 0 <= label < len(names) else ""
    namesakes = [name for name in names if name.isdecimal() and int(name) == label]
    if own not in namesakes and (namesakes or own.isdecimal()):
        meanings = [f"the class {name!r}" for name in (*namesakes[:1], own) if name]
        raise UsageError(
            f"The classes are named by numbers that are not their labels, so {label} in `classes` may be taken for "
            f"{' or for '.join(meanings)}. Give their names in quotes, as in [{(namesakes or [own])[0]!r}]."
        )


def labels_by_name(
    present: list[str], used: Collection[int], trained: list[str], *, are_named: bool, were_named: bool
) -> list[int] | None:
    """For each of the `present` classes, the label that it had in training. None if that cannot be known.

    Only the `used` classes have images. Labels that have no names may be the network's own, or the numbers that its
    classes are named by.
    """
    places = list(range(len(present)))
    by_name = [trained.index(name) if trained.count(name) == 1 else 0 for name in present]
    has_names = all(trained.count(present[label]) == 1 for label in used)
    has_words = not all(name.isdecimal() for name in (*present, *trained))
    if are_named:
        has_places = not were_named and has_words and len(present) == len(trained)
    else:
        has_places = (has_words or present == list(map(str, places))) and len(present) <= len(trained)
    if has_names and has_places and were_named and any(by_name[label] != label for label in used):
        return None
    return by_name if has_names else places if has_places else None
