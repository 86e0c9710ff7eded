"""Notice any change to a module, which a network that was traced before it would miss."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

_TABLES = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
_PLAIN = nn.Module()  # whose other tables no call reads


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


class Watch:
    """Compares the attributes of all parts, what their lists and dicts hold, and the versions of their tensors."""

    def __init__(self, module: nn.Module) -> None:
        self.views: list[Any] = []
        for attributes in map(vars, module.modules()):
            tables = (x for name, x in attributes.items() if name in _TABLES or not hasattr(_PLAIN, name))
            self.views += [
                attributes.values(),
                *(x.values() if isinstance(x, dict) else x for x in tables if isinstance(x, dict | list)),
            ]
        self.values = tuple(chain.from_iterable(self.views))
        self.tensors = [x for x in self.values if isinstance(x, Tensor) and not x.is_inference()]
        for tensor in self.tensors:
            tensor.__class__ = _COUNTED.get(type(tensor), type(tensor))
        self.versions = [tensor._version for tensor in self.tensors]

    def has_changed(self) -> bool:
        try:
            return (
                tuple(chain.from_iterable(self.views)) != self.values
                or [x._version for x in self.tensors] != self.versions
            )
        except (RuntimeError, ValueError):  # a new tensor or array has been compared with the old
            return True
