"""Tell the masks that many datasets keep beside their images from samples, and from a class such as `with_mask`."""

import re
from collections.abc import Sequence

_CLEAR = "masks|trimaps|segmentations?|annotations?|ground[_ -]?truths?|thumbnails|thumbs"
_WORDS = f"{_CLEAR}|mask|maps?|trimap|segs?|labels?|gt"
_TAG = re.compile(rf"[_ .-]({_WORDS})([_ -]?\d+)?$")
_IMAGES = re.compile(r"(jpeg)?(images?|imgs?)")
_OPPOSITE = re.compile(r"(no|non|not|un|without)[_ -]?mask.*")


def _stem(name: str) -> str:
    return name.rpartition("/")[2].rpartition(".")[0].lower()


def masks_among(images: Sequence[str]) -> set[str]:
    """Those of a folder's images that are named as the mask of another, as `1_mask.png` is beside `1.jpg`."""
    stems = dict(zip(images, map(_stem, images), strict=True))
    known = set(stems.values())
    return {name for name, stem in stems.items() if (tag := _TAG.search(stem)) and stem[: tag.start()] in known}


def may_hold_masks(folder: str) -> bool:
    """Whether a folder is named as one of masks may be."""
    return bool(re.fullmatch(f"(.*[_ -])?({_WORDS})", folder.lower()))


def holds_masks(
    folder: str, inside: Sequence[str], loose: Sequence[str], nested: Sequence[str], folders: Sequence[str]
) -> bool:
    """Whether such a folder does, by what lies beside it.

    Args:
        folder: Its name.
        inside: Its images.
        loose: The images directly beside it.
        nested: Those in the folders beside it.
        folders: The names of all folders at its level.
    """
    if any(_IMAGES.fullmatch(name.lower()) for name in folders) or (loose and len(folders) == 1):
        return True
    has_an_opposite = any(_OPPOSITE.fullmatch(name.lower()) for name in folders)
    is_clear = re.fullmatch(f"(.*[_ -])?({_CLEAR})", folder.lower()) and not has_an_opposite
    stems = set(map(_stem, [*loose, *(nested if is_clear else ())]))
    return bool(stems) and 2 * sum(_TAG.sub("", _stem(name)) in stems for name in inside) >= len(inside)
