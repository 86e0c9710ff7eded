"""Set attributes on a module for a while, such that its copies and pickles get none of them.

Replacing `forward` on the instance keeps the state-dict keys, unlike `parametrize`. And a model that has already run
compiled notices it, unlike a forward hook.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn

State = dict[str, Any]
_ABSENT = object()


@dataclass(eq=False)
class _Override:
    name: str
    previous: Any
    for_copies: Callable[[State], None] | None

    def undo(self, state: State) -> None:
        state.pop(self.name, None)
        if self.previous is not _ABSENT:
            state[self.name] = self.previous


class _StateWithoutOverrides:
    """Stands in for one module's `__getstate__`, which `pickle` and `copy` look up on the instance."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.overrides: list[_Override] = []

    def __call__(self) -> State:
        state = dict(type(self.module).__getstate__(self.module))
        state.pop("__getstate__", None)
        for each in reversed(self.overrides):
            each.undo(state)
            if each.for_copies is not None:
                each.for_copies(state)
        return state


@contextmanager
def override(
    module: nn.Module, name: str, value: Any, for_copies: Callable[[State], None] | None = None
) -> Iterator[None]:
    """Give `module` the attribute inside the block. `for_copies` may edit the state that a copy gets instead."""
    attributes = vars(module)
    overrides = attributes.setdefault("__getstate__", _StateWithoutOverrides(module)).overrides
    overrides.append(this := _Override(name, attributes.get(name, _ABSENT), for_copies))
    attributes[name] = value
    try:
        yield
    finally:
        this.undo(attributes)
        overrides.remove(this)
        if not overrides:
            del attributes["__getstate__"]


class Method:
    """A method of one module as it is now, to be called from what overrides it."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name, self.on_instance = module, name, vars(module).get(name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.on_instance is not None:
            return self.on_instance(*args, **kwargs)
        return getattr(type(self.module), self.name)(self.module, *args, **kwargs)
