"""Notice any change to a module, which a network that was traced before it would miss."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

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


def _views(module: nn.Module) -> list[Any]:
    """The attributes of each part, and what their tuples, lists and dicts hold at any depth. They follow any change."""
    views: list[Any] = []
    seen: set[int] = set()

    def add(value: Any) -> None:
        if isinstance(value, dict | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            view = value.values() if isinstance(value, dict) else value
            views.extend([view] * (not isinstance(value, tuple) or any(isinstance(x, Tensor) for x in value)))
            for each in view:
                add(each)

    for attributes in map(vars, module.modules()):
        views.append(attributes.values())
        for name in attributes.keys() - _NEVER_READ:
            add(attributes[name])
    return views


def plain_state(module: nn.Module) -> list[Any]:
    """What a call that keeps no state leaves equal. It may store its weights again, but no stand-in for a tensor."""
    values = chain.from_iterable(_views(module))
    return [x if isinstance(x, int | float | str) else Tensor if isinstance(x, Tensor) else type(x) for x in values]


class Watch:
    """Compares the classes and the attributes of all parts, and the versions of their tensors."""

    def __init__(self, module: nn.Module) -> None:
        self.parts, self.views = list(module.modules()), _views(module)
        self.kinds, self.values = list(map(type, self.parts)), tuple(chain.from_iterable(self.views))
        self.tensors = [x for x in self.values if isinstance(x, Tensor)]
        self.is_blind = any(x.is_inference() for x in self.tensors)  # since those have no version
        for tensor in self.tensors:
            tensor.__class__ = _COUNTED.get(type(tensor), type(tensor))
        self.versions = [] if self.is_blind else [tensor._version for tensor in self.tensors]

    def has_changed(self) -> bool:
        try:
            is_same = (
                tuple(chain.from_iterable(self.views)) == self.values and list(map(type, self.parts)) == self.kinds
            )
        except (RuntimeError, ValueError):  # a new tensor or array has been compared with the old
            return True
        return self.is_blind or not is_same or [x._version for x in self.tensors] != self.versions
