"""Tell the masks that many datasets keep beside their images from samples, and from a class such as `with_mask`."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal

_CLEAR = "masks|trimaps|segmentations?|annotations?|ground[_ -]?truths?"
_WORDS = f"{_CLEAR}|mask|maps?|trimap|segs?|labels?|gt|thumbnails|thumbs"
_TAG = re.compile(rf"(^|[_ .-])({_WORDS})(?=$|[_ .\d-])")
_IMAGE_TAG = re.compile(r"(^|[_ .-])(image|img)(?=$|[_ .\d-])")
_IMAGES = re.compile(r"(jpeg)?(images?|imgs?)|train(ing)?")
_OPPOSITE = re.compile(r"(no|non|not|un|without)[_ -]?mask.*")


def _stem(name: str) -> str:
    return name.rpartition("/")[2].rpartition(".")[0].lower()


def masks_among(names: Sequence[str], images: Sequence[str]) -> set[str]:
    """Those of `names` that are named as the mask of one of `images`, as `1_mask.png` is of `1.jpg` or `1_img.jpg`."""
    if not (tagged := {name: stem for name in names if _TAG.search(stem := _stem(name))}):
        return set()
    known = {_IMAGE_TAG.sub("", stem) for stem in map(_stem, images) if not _TAG.search(stem)}
    return {name for name, stem in tagged.items() if {_TAG.sub("", stem), _TAG.split(stem)[0]} & known}


def may_hold_masks(folder: str) -> bool:
    """Whether a folder is named as one of masks may be."""
    return bool(re.fullmatch(f"(.*[_ -])?({_WORDS})", folder.lower()))


def holds_masks(
    folder: str, inside: Sequence[str], loose: Sequence[str], beside: Mapping[str, Sequence[str]]
) -> Literal["yes", "no", "perhaps"]:
    """Whether such a folder does, by what lies beside it.

    Args:
        folder: Its name.
        inside: Its images.
        loose: The images directly beside it.
        beside: Those in each folder beside it that is not named so.
    """
    folder, names = folder.lower(), [name.lower() for name, images in beside.items() if images]
    nested = [image for images in beside.values() for image in images]

    def has_the_names_of(images: Sequence[str]) -> bool:
        stems = set(map(_stem, images))
        return bool(stems) and 2 * sum(_stem(name) in stems for name in inside) >= len(inside)

    is_beside_its_images = (loose and not names) or (len(names) == 1 and _IMAGES.fullmatch(names[0]))
    if is_beside_its_images or has_the_names_of(loose) or 2 * len(masks_among(inside, [*loose, *nested])) > len(inside):
        return "yes"
    is_clear, owner = re.fullmatch(f"(.*[_ -])?({_CLEAR})", folder), _TAG.sub("", folder)
    if not ((is_clear or owner in names) and has_the_names_of(nested)) or any(map(_OPPOSITE.fullmatch, names)):
        return "no"
    # Classes too may number their files alike.
    is_sure = not inside or owner in names or (not owner and len(names) == 1) or any(map(_IMAGES.fullmatch, names))
    return "yes" if is_clear and is_sure else "perhaps"
