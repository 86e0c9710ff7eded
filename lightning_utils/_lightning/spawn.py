"""Reach the main process from one that `ddp_spawn` or `ddp_notebook` has started.

Lightning calls no hook there. It unpickles the first rank's `trainer.state`, and then loads the module's weights.
"""

import gc
import io
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

_SPAWNING = "_MultiProcessingLauncher"


class _Call:
    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __deepcopy__(self, memo: Any) -> "_Call":
        return self

    def __reduce__(self) -> tuple:
        return _call, self.arguments


def call_in_main_process(trainer: Trainer, callback: Callback, method: str, content: Any) -> None:
    """Have the main process call this method of its own callback, with its module and the plain `content`.

    That callback is the one with the same `_name`. If this is the main process, nothing is done.
    """
    if type(trainer.strategy.launcher).__name__ == _SPAWNING:
        torch.save(content, saved := io.BytesIO())
        vars(trainer.state)["_call"] = _Call(vars(callback)["_name"], method, saved.getvalue())


def _call(name: str, method: str, saved: bytes) -> None:
    for trainer in [each for each in gc.get_objects() if issubclass(type(each), Trainer)]:
        if getattr(getattr(trainer, "state", None), "status", None) != "running":
            continue
        for callback in trainer.callbacks:
            if vars(callback).get("_name") == name:
                getattr(callback, method)(trainer.lightning_module, torch.load(io.BytesIO(saved), weights_only=True))
