"""A copy of the state at a recent boundary, to be saved if an exception or a requeue comes between two."""

import copy
import time
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import Trainer
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_utils._lightning.checkpoints import collect_checkpoint

_FREE_SECONDS, _SHARE_OF_THE_RUN = 2.0, 0.02


@dataclass
class Fallback:
    """The copy is renewed at each step, as long as all copying has taken no more than a fiftieth of the run's time."""

    checkpoints: dict[bool, dict[str, Any]] = field(default_factory=dict)  # by `weights_only`
    _began: float = field(default_factory=time.monotonic)
    _spent: float = 0.0

    def is_too_slow(self) -> bool:
        return self._spent > _FREE_SECONDS + _SHARE_OF_THE_RUN * (time.monotonic() - self._began)

    def renew(self, trainer: Trainer, kinds: set[bool]) -> None:
        """Copy the present state. All ranks must call this together, and the first keeps the result."""
        if not kinds:
            return
        start = time.monotonic()
        collected = {weights_only: collect_checkpoint(trainer, weights_only) for weights_only in kinds}
        if trainer.is_global_zero:
            copies: dict[int, Any] = {}  # tensors are copied to the CPU, or the device would hold a second model
            apply_to_collection(collected, Tensor, lambda x: copies.setdefault(id(x), x.detach().to("cpu", copy=True)))
            self.checkpoints = copy.deepcopy(collected, copies)
        self._spent += time.monotonic() - start
