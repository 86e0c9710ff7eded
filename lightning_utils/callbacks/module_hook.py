"""Let a callback act at the moment of one of the LightningModule's own checkpoint hooks.

The module's hooks run last on save and first on load, and also for weights-only files. A callback's hooks
of the same names do neither.
"""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule

Action = Callable[[LightningModule, dict[str, Any]], None]


class ModuleHook:
    """Stands in for the hook `name` on one module, and runs `before` and `after` around it."""

    def __init__(
        self, module: LightningModule, name: str, *, before: Action | None = None, after: Action | None = None
    ) -> None:
        self.module, self.name, self.before, self.after = module, name, before, after
        self.previous = vars(module).get(name)
        vars(module)[name] = self

    def __call__(self, checkpoint: dict[str, Any]) -> None:
        if self.before is not None:
            self.before(self.module, checkpoint)
        if self.previous is not None:
            self.previous(checkpoint)
        else:
            getattr(type(self.module), self.name)(self.module, checkpoint)
        if self.after is not None:
            self.after(self.module, checkpoint)

    def __getstate__(self) -> dict[str, Any]:
        # A copy of the module, such as a weight average, must not drag the callback along.
        return {**vars(self), "before": None, "after": None}

    def remove(self) -> None:
        vars(self.module).pop(self.name, None)
        if self.previous is not None:
            vars(self.module)[self.name] = self.previous
