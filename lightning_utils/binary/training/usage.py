"""What the run shows of the selected layers: which it calls, and which it trains."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn

from lightning_utils.binary.training.distributed import on_any_rank
from lightning_utils.binary.training.weight import QuantizedWeight
from lightning_utils.scheme.layout import weight_of


@dataclass
class Usage:
    """Sets of layer names, which are the same on all ranks. A layer is in none of them before its first step.

    Args:
        called: Selected, and called.
        idle: Selected, but never called. It may be read directly, so it is neither projected nor baked.
        trained: It has had a gradient.
        untrained: Its optimizer has stepped, and it has never had a gradient.
        released: Selected by default and called, but real, since it would not be selected without the untrained ones.
        flipped: Trained by an optimizer that keeps no real weights.
        projected: Projected, and not stepped since. Projecting again would change its weights again.
    """

    called: set[str] = field(default_factory=set)
    idle: set[str] = field(default_factory=set)
    trained: set[str] = field(default_factory=set)
    untrained: set[str] = field(default_factory=set)
    released: set[str] = field(default_factory=set)
    flipped: set[str] = field(default_factory=set)
    projected: set[str] = field(default_factory=set)

    def note_calls(self, weights: Sequence[QuantizedWeight]) -> None:
        """Sort `weights` into called and idle."""
        unknown = [weight for weight in weights if weight.name not in self.called]
        if not unknown:
            return
        # All ranks must agree, or their replicas would be projected differently.
        flags = on_any_rank([weight.called for weight in unknown], unknown[0].device)
        for weight, flag in zip(unknown, flags, strict=True):
            (self.called if flag else self.idle).update(weight.layers)
        self.idle -= self.called

    def note_gradients(self, layers: Mapping[str, nn.Module], stepped: Collection[Tensor]) -> None:
        """Sort those of `layers` whose optimizer has just stepped into trained and untrained."""
        for name, layer in layers.items():
            if name not in self.trained and (weight := weight_of(layer)) in stepped and weight.requires_grad:
                (self.untrained if weight.grad is None else self.trained).add(name)
        self.untrained -= self.trained

    def is_unused(self, weight: QuantizedWeight) -> bool:
        """Whether neither training nor evaluation has called the layer."""
        return weight.name in self.idle and not weight.called
