"""The option `class_names`, for the DataModules of a user's own data."""

from collections.abc import Sequence
from typing import Any

from lightning_utils.data.base import ImageDataModule


class GivenClassNames:
    """The `class_names` field: it is assigned the names of all classes, and returns those of the classes in use."""

    def __get__(self, module: ImageDataModule | None, owner: type) -> Any:
        return None if module is None else list(module._inherited.class_names or module._own_names)

    def __set__(self, module: Any, names: Sequence[str] | None) -> None:
        module._given_names = None if names is None else [str(name) for name in names]
