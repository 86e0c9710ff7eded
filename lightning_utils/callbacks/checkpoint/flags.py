"""What hooks have frozen, unfrozen or put in eval mode during a run, which no state dict holds."""

from collections.abc import Iterator
from typing import Any

from torch import nn


class Flags:
    """Tracks the flags that changed since training began. Earlier settings are left to the script that resumes."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._at_first = {key: getattr(owner, name) for key, owner, name in self._all()}

    def _all(self) -> Iterator[tuple[str, Any, str]]:
        for path, owner in (*self._model.named_modules(), *self._model.named_parameters()):
            for name in ("training", "track_running_stats", "requires_grad"):
                if isinstance(getattr(owner, name, None), bool):
                    yield f"{path}.{name}", owner, name

    def changed(self) -> dict[str, bool]:
        present = {key: getattr(owner, name) for key, owner, name in self._all()}
        return {key: value for key, value in present.items() if value != self._at_first.get(key)}

    def set(self, changed: dict[str, bool]) -> None:
        for key, owner, name in self._all():
            if key in changed:
                setattr(owner, name, changed[key])
