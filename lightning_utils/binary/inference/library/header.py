"""The C header of an exported network."""

import re
import textwrap
from collections.abc import Sequence

from lightning_utils.binary.inference.target import Target
from lightning_utils.checkpoints.description import Preparation

FIRST_LINE = "/* Written by lightning_utils, together with an object file. Export both again, and edit neither."


def prefix_for(stem: str) -> str:
    """The nearest name that C allows."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", stem).strip("_")
    return name if name[:1].isalpha() else f"net_{name}".rstrip("_")


def _literal(text: str) -> str:
    """In UTF-8. It can stand in a comment too, since no character is left that C would act on."""
    content = text.encode(errors="surrogateescape").decode("latin-1")
    return '"' + re.sub(r"""[^ -~]|["\\?*]""", lambda match: f"\\{ord(match[0]):03o}", content) + '"'


def _how_to_prepare(data: Preparation | None, height: int, width: int, channels: int, upper: str) -> str:
    order = {1: "one grey byte", 3: "red, green and blue bytes"}.get(channels, f"{channels} bytes")
    parts = [f"An image is {height} rows of {width} pixels, from the top left, with {order} for each and no gaps."]
    if data is None or data.dims is None:
        return f"{parts[0]} The model gets them divided by 255."
    turned = "turn it upright by its EXIF data, " if data.decoding.get("exif") else ""
    parts.append(
        f"All scaling and normalization is inside. To prepare a picture as in training, {turned}resize it until it "
        f"covers {upper}_COVER_HEIGHT x {upper}_COVER_WIDTH, with {_literal(data.resampling)[1:-1]}, and keep its "
        "centre of that size."
    )
    if data.sizing and data.sizing.get("resize"):
        mode = _literal(data.sizing["mode"])
        parts.append(f"Resize that to {upper}_RESIZED_HEIGHT x {upper}_RESIZED_WIDTH by {mode}, antialiased.")
    if data.served_size != data.decoded_size:
        parts.append("Crop the centre to {} rows of {} pixels, with zeros for any it lacks.".format(*data.served_size))
    if data.needs_code:
        parts.append(f"Then apply {_literal(str(data.test_transforms))}, but for any Normalize.")
    return " ".join(parts)


def _sizes_to_prepare(data: Preparation | None, height: int, width: int) -> dict[str, int]:
    """The same in numbers. `OWN_STEPS` is 1 if they do not say all, since it takes another filter or a transform."""
    cover = data.decoded_size if data is not None and data.dims is not None else [height, width]
    sizing = (data and data.sizing) or {}
    resized = sizing.get("resize") or cover
    has_own_steps = (resized != cover and sizing["mode"] != "bilinear") or (data is not None and data.needs_code)
    names = ("COVER_HEIGHT", "COVER_WIDTH", "RESIZED_HEIGHT", "RESIZED_WIDTH", "OWN_STEPS")
    return dict(zip(names, map(int, [*cover, *resized, has_own_steps]), strict=True))


def header(
    prefix: str,
    target: Target,
    shape: Sequence[int],
    class_names: Sequence[str],
    data: Preparation | None,
    *,
    flash: int,
    workspace: int,
) -> str:
    """`shape` is an image's channels, height and width."""
    (channels, height, width), upper = shape, prefix.upper()
    features = ", ".join(target.features) or "nothing special"
    paragraphs = (
        f"It is for {target.triple}, and needs a CPU with {features}. {target.needs}",
        _how_to_prepare(data, height, width, channels, upper),
    )
    comment = "\n *\n".join(
        textwrap.fill(x, 116, initial_indent=" * ", subsequent_indent=" * ", break_long_words=False) for x in paragraphs
    )
    names = "".join(f"    {_literal(name)},\n" for name in class_names)
    sizes = "".join(f"#define {upper}_{name} {x}\n" for name, x in _sizes_to_prepare(data, height, width).items())
    return f"""{FIRST_LINE}
 *
{comment}
 */
#ifndef {upper}_H
#define {upper}_H

#include <stdint.h>

#define {upper}_HEIGHT {height}
#define {upper}_WIDTH {width}
#define {upper}_CHANNELS {channels}
#define {upper}_CLASSES {len(class_names)}
#define {upper}_WORKSPACE_BYTES {workspace}
#define {upper}_FLASH_BYTES {flash} /* of code and constants, all read-only */

/* To prepare a picture. OWN_STEPS is 1 if that takes more than bilinear resizing and cropping. */
{sizes}
static const char *const {prefix}_class_names[{upper}_CLASSES] = {{ /* in UTF-8 */
{names}}};

#ifdef __cplusplus
extern "C" {{
#endif

/* Write {upper}_CLASSES logits for one image. The workspace may hold anything, and needs the alignment of malloc.
 * Nothing else is written, so threads may call this at once, each with its own workspace and scores.
 */
void {prefix}_run(const uint8_t *pixels, float *scores, void *workspace);

#ifdef __cplusplus
}}
#endif

#endif
"""
