"""Notice any change to a module, which a network that was traced before it would miss."""

from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

_VERSION = attrgetter("_version")
_NEVER_READ = vars(nn.Module()).keys() - {"_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks"}


class _Counted:
    """A tensor whose version also counts the edits through `data`. Its copies are ordinary ones."""

    __torch_function__ = nn.Parameter.__torch_function__

    @property
    def data(self: Any) -> Tensor:
        return self.detach()

    @data.setter
    def data(self: Any, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        torch.autograd.graph.increment_version(self)

    def _ordinary(self: Any) -> Tensor:
        tensor = nn.Parameter(self.detach(), self.requires_grad) if isinstance(self, nn.Parameter) else self.detach()
        vars(tensor).update(vars(self))
        return tensor

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        memo[id(memo), id(self)] = ordinary = self._ordinary()  # type: ignore[index]
        return ordinary.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._ordinary().__reduce_ex__(protocol)


class _CountedParameter(_Counted, nn.Parameter):  # type: ignore[misc]
    pass


class _CountedBuffer(_Counted, Tensor):  # type: ignore[misc]
    pass


_COUNTED: dict[type, Any] = {nn.Parameter: _CountedParameter, Tensor: _CountedBuffer}


def _holders(module: nn.Module) -> list[Any]:
    """The dict of each part's attributes, and the tuples, lists and dicts in those at any depth."""
    holders: dict[int, Any] = {}

    def add(value: Any) -> None:
        if isinstance(value, dict | list | tuple) and id(value) not in holders:
            holders[id(value)] = value
            for each in _view(value):
                add(each)

    for attributes in map(vars, module.modules()):
        holders[id(attributes)] = attributes
        for name in (name for name in attributes if name not in _NEVER_READ):
            add(attributes[name])
    return list(holders.values())


def _view(holder: Any) -> Any:
    return holder.values() if isinstance(holder, dict) else holder


def plain_state(module: nn.Module) -> list[Any]:
    """What a call that keeps no state leaves equal. It may store its weights again, but no stand-in for a tensor."""
    values = chain.from_iterable(map(_view, _holders(module)))
    return [x if isinstance(x, int | float | str) else Tensor if isinstance(x, Tensor) else type(x) for x in values]


class Watch:
    """Compares the classes and the attributes of all parts, and the versions of their tensors."""

    def __init__(self, module: nn.Module) -> None:
        self.parts, holders = list(module.modules()), _holders(module)
        self.tensors = [x for holder in holders for x in _view(holder) if isinstance(x, Tensor)]
        self.is_blind = any(x.is_inference() for x in self.tensors)  # since those have no version
        for tensor in self.tensors:
            tensor.__class__ = _COUNTED.get(type(tensor), type(tensor))
        # Each call compares all this, which C does fastest on whole lists.
        self.empty = [x for x in holders if not x and not isinstance(x, tuple)]
        self.views = [_view(x) for x in holders if x and not isinstance(x, tuple)]
        self.state = None if self.is_blind else self._state()

    def _state(self) -> list[Any]:
        return [*map(type, self.parts), *chain.from_iterable(self.views), *map(_VERSION, self.tensors)]

    def has_changed(self) -> bool:
        try:
            return self.is_blind or any(self.empty) or self._state() != self.state
        except (RuntimeError, ValueError):  # a new tensor or array has been compared with the old
            return True
