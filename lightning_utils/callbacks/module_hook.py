"""Let a callback act at the moment of one of the LightningModule's own checkpoint hooks.

The module's hooks run last on save and first on load, and also for weights-only files. A callback's hooks
of the same names do neither.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from lightning.pytorch import LightningModule

from lightning_utils.binary.training.overrides import override

Action = Callable[[dict[str, Any]], None]


class ModuleHook:
    """Runs `before` and `after` around the hook `name` of one module. Modules that 0.1 pickled hold this class."""

    def __init__(
        self, module: LightningModule, name: str, *, before: Action | None = None, after: Action | None = None
    ) -> None:
        self.module, self.name, self.before, self.after = module, name, before, after
        self.previous = vars(module).get(name)

    def installed(self) -> AbstractContextManager[None]:
        """Stand in for the module's hook inside the block."""
        return override(self.module, self.name, self)

    def __call__(self, checkpoint: dict[str, Any]) -> None:
        if self.before is not None:
            self.before(checkpoint)
        if self.previous is not None:
            self.previous(checkpoint)
        else:
            getattr(type(self.module), self.name)(self.module, checkpoint)
        if self.after is not None:
            self.after(checkpoint)
