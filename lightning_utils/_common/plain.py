"""Values in the types that a checkpoint may hold."""

import os
from collections.abc import Mapping, Sequence, Set
from enum import Enum
from typing import Any

import numpy as np


def plain(value: Any) -> Any:
    """`value` with built-in containers, numbers and strings in the place of others, such as NumPy's and Hydra's.

    `weights_only` loads no others. Any other object, and a tensor, stays as it is.
    """
    if isinstance(value, Enum):
        return plain(value.value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, str | os.PathLike):
        return "".join(os.fsdecode(value))
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, Set):
        return sorted(map(plain, value), key=repr)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return (tuple if isinstance(value, tuple) else list)(map(plain, value))
    return value
