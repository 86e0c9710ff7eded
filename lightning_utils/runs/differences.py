"""Which changes of a run's settings make it another experiment."""

import math
import re
from typing import Any

from lightning_utils._common.errors import UsageError, warn
from lightning_utils.runs.settings import LOW_BIT_CALLBACKS, Settings

# What sets the length of a run in steps. It may change.
_LENGTH = re.compile(
    r"((max|min|num|n|total)_?)?(train(ing)?_)?epochs?|(max|min|total|(\w+_)?train(ing)?)_?(steps|iters?|iterations)"
    r"|max_time|\w*batch_?size\w*|bs|world_size|(num_|n_?)?(gpus?|devices?|nodes|ranks)"
)
# The options of saving, logging, evaluation, speed and the machine, by their usual names. They may change too.
_OTHERS = re.compile(
    r"return_index|download|pin_memory|foreach|fused|capturable|compile|benchmark|accelerator|strategy|last_epoch"
    r"|(val|valid|validation|test|eval)_(?!split|indices)\w+|\w*(workers|threads|jobs|prefetch|verbose|patience)\w*"
    r"|(\w+_)?(run|job|exp|experiment|gpu|device|wandb)(_?(name|id|ids))?|(local|global|node)_rank|(\w+_)?(port|pid)"
    r"|(log|logging|print|save|ckpt|checkpoint)_\w*(every|freq|interval|steps|epochs|top|limit)\w*|timestamp"
    r"|tags?|notes|logger|logging|wandb_\w+"
)
# A place or a title, if the value is no number: `drop_path` and `log_sigma` are neither.
_PLACES = re.compile(
    r"(\w+_)?(dir|directory|folder|root|path|file|url|host|hostname|addr|cache|output|out|log|logs|progress|save|ckpt"
    r"|checkpoint|resume|date|time)|(log|save|cache|resume)_\w+|\w*(datadir|logdir|outdir)"
)
_OBJECTS = re.compile(
    r"model\.(attack|objective|lr_scheduler)\b|data\.(augment|train_transforms)\b|(?!model|data)\w+\."
)
# A checkpoint's state takes the place of these, so that another value could not be honoured.
_IN_THE_STATE = re.compile(r"(optimizer|scheduler)\d*\.|model\.lr_scheduler\.")


def check_same_experiment(stored: Settings, present: Settings, source: object, *, is_restart: bool) -> None:
    """Refuse to go on from a checkpoint as another experiment, or with a setting that its state would override.

    A setting that only one side has is not compared. Unless this `is_restart`, the user has named the file, and may
    change all that can be honoured.
    """
    changed = [key for key, value in present.items() if key in stored and not _are_equal(stored[key], value)]
    lengths = [key for key in changed if _LENGTH.fullmatch(key.rpartition(".")[2]) and _is_free(key, present[key])]
    # These follow from the length in many a module, and from the batch size in many a job.
    followers = [key for key in changed if lengths and re.match(r"scheduler\d*\.(?!classes)", key)]
    if any(not re.search("epoch|step|iter|time", key) for key in lengths):
        changed = [key for key in changed if not key.endswith("accumulate_grad_batches")]
    changed = [key for key in changed if key not in followers and not _is_free(key, present[key])]
    if is_restart:
        # A restart need not repeat where the job began: the checkpoint has taken the place of both.
        changed = [key for key in changed if not (key in ("seed", "weights") and present[key] is None)]
        way_on = "Use the earlier settings to go on, or give this experiment a checkpoint template of its own."
        if any(key.startswith(("model.", "data.")) for key in changed):
            way_on += " A hyperparameter of yours that is harmless belongs in `save_hyperparameters(ignore=...)`."
    else:
        is_dropped = not any(present.get(name, True) for name in LOW_BIT_CALLBACKS)
        changed = [key for key in changed if _IN_THE_STATE.match(key) or (key in LOW_BIT_CALLBACKS and is_dropped)]
        changed = [key for key in changed if present.get("scheduler.classes") != ["LambdaLR"] or "lr_sch" not in key]
        way_on = "Use the earlier settings, or take its weights alone: with `--weights`, or with `load_weights`."
    if changed:
        raise UsageError(f"{source} is from a run with other settings: {_listed(changed, stored, present)}. {way_on}")
    if outgrown := [key for key in followers if key.endswith(".total_steps") and present[key] > stored[key]]:
        raise UsageError(
            f"The scheduler of {source} cannot be extended: {_listed(outgrown, stored, present)}. Use the earlier "
            "length, or a schedule such as TriangleSchedule, which follows a new one."
        )
    if followers:
        warn(f"The scheduler goes on with the earlier run's length: {_listed(followers, stored, present)}.")


def _is_free(key: str, value: object) -> bool:
    """Whether a setting may change. A name that the user has chosen is judged by its words."""
    names = key.split(".")[1:]
    if key.startswith(("trainer.", "optimizer")):
        return bool(_LENGTH.fullmatch(names[-1]) or _OTHERS.fullmatch(names[-1]))
    if not names or _OBJECTS.match(key):
        return key.endswith((".verbose", ".device", ".last_epoch"))
    is_a_path = isinstance(value, str) and bool(re.match(r"[/~\\]|\.\.?/|\w+://|[A-Z]:\\", value))
    is_a_number = isinstance(value, int | float) and not isinstance(value, bool)
    patterns = [_LENGTH, _OTHERS] if is_a_number else [_LENGTH, _OTHERS, _PLACES]
    is_named_so = any(pattern.fullmatch(name.lower()) for pattern in patterns for name in names)
    return is_a_path or is_named_so or names in (["class"], ["name"], ["id"])


def _are_equal(one: Any, other: Any) -> bool:
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_are_equal, one, other))
    if isinstance(one, float) and isinstance(other, float):  # a mean may have passed through float32
        return math.isclose(one, other, rel_tol=1e-6) or (math.isnan(one) and math.isnan(other))
    return one == other


def _listed(keys: list[str], stored: Settings, present: Settings) -> str:
    shown = [f"{key} was {stored[key]!r} and is now {present[key]!r}" for key in keys[:6]]
    return "; ".join(shown) + (f"; and {len(keys) - 6} more" if len(keys) > 6 else "")
