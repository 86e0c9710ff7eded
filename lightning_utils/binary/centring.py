"""Centre and clamp each real weight once for each optimizer step. Twice is not the same as once."""

from collections.abc import Callable, Mapping

from torch import Tensor
from torch.optim import Optimizer

from lightning_utils.binary.forward import BinaryForward
from lightning_utils.binary.selection import check_weight, weight_of

Forwards = Mapping[str, BinaryForward]


class Centring:
    """Which layers are due to be centred, and which are idle: selected, but never called."""

    def __init__(self, idle: list[str] | None = None, centred: list[str] | None = None) -> None:
        self.idle = None if idle is None else set(idle)  # None until the first batch has shown them
        self.centred = set(centred or ())  # and not stepped since
        self._originals: dict[str, Tensor] = {}

    def state(self) -> dict[str, list[str] | None]:
        return {"idle": None if self.idle is None else sorted(self.idle), "centred": sorted(self.centred)}

    def still_idle(self, forwards: Forwards) -> set[str]:
        """The idle layers that evaluation has not called either."""
        return (self.idle or set()) - {name for name, forward in forwards.items() if forward.called}

    def before_batch(self, forwards: Forwards) -> None:
        due = {name: forward for name, forward in forwards.items() if name not in self.centred.union(self.idle or ())}
        for name, forward in due.items():
            check_weight(name, forward.layer)  # it may have been pruned in mid-run
        if self.idle is None:
            self._originals = self._originals or {name: weight_of(f.layer).detach().clone() for name, f in due.items()}
        # Keyed by parameter, since layers may share one.
        for weight, rule in {weight_of(forward.layer): forward.rule for forward in due.values()}.items():
            if weight.requires_grad:
                rule.centre_and_clamp_(weight)
        self.centred.update(due)

    def after_step(self, forwards: Forwards, optimizer: Optimizer) -> None:
        stepped = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        self.centred -= {name for name, forward in forwards.items() if weight_of(forward.layer) in stepped}

    def after_batch(self, forwards: Forwards, on_any_rank: Callable[[list[bool]], list[bool]]) -> None:
        unknown = [name for name in forwards if self.idle is None or name in self.idle]
        if not unknown:
            return
        # All ranks must agree, or their replicas would be centred differently.
        called = on_any_rank([forwards[name].called for name in unknown])
        if self.idle is None and not any(called):  # a skipped batch shows nothing
            return
        self.idle = {name for name, was_called in zip(unknown, called, strict=True) if not was_called}
        # An idle layer stays real, so the first batch's centring is taken back.
        settled = {weight_of(forward.layer) for name, forward in forwards.items() if name not in self.idle}
        for name, original in self._originals.items():
            if (weight := weight_of(forwards[name].layer)) not in settled and weight.requires_grad:
                forwards[name].rule.centre_and_clamp_(centred := original.clone())
                weight.detach().sub_(centred).add_(original)
                self.centred.discard(name)
                settled.add(weight)
        self._originals = {}
