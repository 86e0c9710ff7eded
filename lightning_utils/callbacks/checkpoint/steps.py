"""Count a run's optimizer steps, also those that go round Lightning's wrapper, as SAM's do."""

import torch
from lightning.pytorch import Trainer
from torch import Tensor


class Steps:
    """Under manual optimization, a batch that changes the weights with no step that Lightning counts is one step."""

    def __init__(self, trainer: Trainer, earlier_count: int) -> None:
        self._trainer, self.count, self._sums = trainer, 0, torch.zeros(0)
        self.uncounted = (
            max(earlier_count - trainer.global_step, 0) if trainer.current_epoch else 0
        )  # in a second `fit`

    def start(self) -> None:
        self.count = self._trainer.global_step + self.uncounted

    def before_batch(self) -> None:
        if not self._trainer.lightning_module.automatic_optimization:
            self._sums = self._sums_of_weights()

    def after_batch(self) -> None:
        trainer = self._trainer
        if not trainer.lightning_module.automatic_optimization and trainer.global_step + self.uncounted == self.count:
            self.uncounted += trainer.strategy.broadcast(not torch.equal(self._sums, self._sums_of_weights()))
        self.start()

    @torch.no_grad()
    def _sums_of_weights(self) -> Tensor:
        weights = [x for x in self._trainer.lightning_module.parameters() if not torch.nn.parameter.is_lazy(x)]
        shares = [x.to_local() if hasattr(x, "to_local") else x for x in weights]
        sums = [x.real.sum(dtype=torch.float32) for x in shares]
        return torch.stack(sums) if sums else torch.zeros(0)
