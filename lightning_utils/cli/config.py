"""Read configs within limits, and save a run's beside those of its earlier starts."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import lightning
import yaml
from jsonargparse import get_loader, set_loader
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_utils._common.errors import MissingFileError, UsageError
from lightning_utils._common.files import read_text
from lightning_utils._common.tables import numbered_paths
from lightning_utils.checkpoints.atomic import atomic_write

MOST_CHARACTERS, MOST_VALUES, MOST_LEVELS = 4_000_000, 200_000, 20


@contextmanager
def bounded_configs() -> Iterator[None]:
    """Inside the block, the parser refuses YAML beyond the limits, in a file or on the command line."""
    load = get_loader("yaml")

    def load_checked(text: str) -> Any:
        _check_size(text)
        _check_classes_are_named(value := load(text), "config")
        return value

    set_loader("yaml", load_checked, (yaml.YAMLError,))
    try:
        yield
    finally:
        set_loader("yaml", load, (yaml.YAMLError,))


def _check_size(text: str) -> None:
    """Go through the text without building it. An alias counts as all that it repeats."""
    limits = f"{MOST_CHARACTERS:,} characters, {MOST_VALUES:,} values and {MOST_LEVELS} levels"
    error = UsageError(f"A config may have {limits}, and this one is larger. Build what needs more in Python.")
    too_many_brackets = rf"([\[{{] *){{{MOST_LEVELS + 1}}}"  # on which the scanner gives up
    if len(text) > MOST_CHARACTERS or re.search(too_many_brackets, text):
        raise error
    values, anchored = 0, dict[str | None, tuple[int, int]]()  # each anchor's values and levels
    open_: list[list[Any]] = [[None, 0, 0]]  # for each open collection: its anchor, the values before it, its levels
    for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        count, levels = 1, 0
        if isinstance(event, yaml.CollectionStartEvent):
            open_.append([event.anchor, values, 0])
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, inside = open_.pop()
            count, levels, anchored[anchor] = 0, inside + 1, (values - before, inside + 1)
        elif isinstance(event, yaml.AliasEvent):
            is_endless = any(anchor == event.anchor for anchor, *_ in open_)
            count, levels = anchored.get(event.anchor, (1, MOST_LEVELS * is_endless))
        values, open_[-1][2] = values + count, max(open_[-1][2], levels)
        if values > MOST_VALUES or len(open_) - 1 + levels > MOST_LEVELS:
            raise error


def _check_classes_are_named(value: Any, option: str) -> None:
    if isinstance(value, dict) and not value.get("class_path", True):
        raise UsageError(f"A `class_path` under `{option}` is empty. Write the name of a class after it.")
    if isinstance(value, dict | list):
        for name, inner in value.items() if isinstance(value, dict) else ((option, item) for item in value):
            _check_classes_are_named(inner, name)


class SaveConfig(Callback):
    """Saves the config once nothing has refused the run."""

    def __init__(self, config: dict[str, Any], needs_a_checkpoint: bool) -> None:
        self.config, self.needs_a_checkpoint = config, needs_a_checkpoint

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Without the path of a file, or `test --config` would score the one that this run started from.
        self._save(trainer, "config", {"ckpt_path": "last" if self.config["ckpt_path"] == "last" else None})

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (stage := trainer.state.fn) is None or stage == "fit":
            return
        if self.needs_a_checkpoint and trainer.ckpt_path is None:  # Lightning would score untrained weights
            raise MissingFileError(
                "`--ckpt_path` led to no file. Give the checkpoint's path, or use a TemplateCheckpoint for `last`."
            )
        self._save(trainer, f"config.{stage.value}", {})

    on_validation_start = on_predict_start = on_test_start

    def _save(self, trainer: Trainer, stem: str, changes: dict[str, Any]) -> None:
        folder = trainer.log_dir or trainer.default_root_dir  # every rank must ask, since that is a broadcast
        if not trainer.is_global_zero or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        text = yaml.safe_dump(self.config | changes, sort_keys=False, allow_unicode=True)
        text = f"# lightning.pytorch=={lightning.__version__}\n{text}"
        *earlier, path = numbered_paths(folder, stem, ".yaml")
        if (path := next((each for each in earlier if read_text(each) == text), path)) not in earlier:
            with atomic_write(path) as file:
                file.write(text.encode())
        if earlier[:1] not in ([], [path]):
            rank_zero_info(
                f"This run's config is {path}. {os.path.basename(earlier[0])} beside it is an earlier one's."
            )
