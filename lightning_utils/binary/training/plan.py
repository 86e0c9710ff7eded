"""What a low-bit run is asked to do."""

from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor, nn

from lightning_utils._common.arguments import real_number
from lightning_utils._common.errors import UsageError, warn
from lightning_utils.binary.progress import UNKNOWN_LENGTH
from lightning_utils.binary.quantizers import Quantizer, XNORQuantizer
from lightning_utils.binary.quantizers.base import as_quantizer
from lightning_utils.binary.selection import NothingSelected, Selection
from lightning_utils.binary.training.record import Record
from lightning_utils.scheme.layout import weighted_layers


@dataclass(frozen=True)
class Plan:
    """Which layers to quantize, by which rule (None for the default), and from when."""

    selection: Selection
    quantizer: Quantizer | None
    start: float

    @classmethod
    def of(cls, selection: Selection, quantizer: Callable[[Tensor], Tensor] | None, start: float = 0.0) -> "Plan":
        """From the forms in which users give them."""
        if real_number("start", start) >= 1:
            raise UsageError(f"`start` is the share of the run with real weights, and must be below 1, got {start}.")
        return cls(selection, None if quantizer is None else as_quantizer(quantizer), float(start))

    def options(self) -> dict[str, Any]:
        """The plan in plain types."""
        return {**asdict(self.selection), "quantizer": repr(self.template()), "start": self.start}

    def template(self, flipped: bool = False) -> Quantizer:
        """The quantizer to copy. Weights that the optimizer flips are their own signs, and need no scale."""
        if self.quantizer is not None:
            return self.quantizer
        return XNORQuantizer(scale=False, mean_center=False, clamp=False) if flipped else XNORQuantizer()

    def has_started(self, progress: float | None, had_started: bool) -> bool:
        """Whether the next step is a quantized one. A run that has started stays so, also if it is then extended."""
        if not self.start:
            return True
        if progress is None:
            raise UsageError(f"`start` is a share of the run, but {UNKNOWN_LENGTH}")
        return progress >= self.start or (had_started and progress > 0)

    def layer_names(
        self, model: nn.Module, optimized: Sequence[Collection[Tensor]], record: Record | None
    ) -> list[str]:
        """The selected layers. Evaluation, which has no optimizers, takes those of the record."""
        available = weighted_layers(model)
        if record is not None and not optimized:
            return [name for name in available if name in record.selected]
        # A layer that has trained as binary stays so, also if it is frozen now.
        names: set[str] = set()
        if record is not None and asdict(self.selection).items() <= record.options.items():
            names = {*record.usage.get("called", ())} - {*record.usage.get("released", ())}
        with suppress(NothingSelected) if names else nullcontext():
            names.update(self.selection.choose(model, optimized))
        return [name for name in available if name in names]

    def warn_of_changes(self, record: Record, consequence: str) -> None:
        if changed := {name: value for name, value in record.options.items() if self.options()[name] != value}:
            message = f"The checkpoint was trained with other BinarizeWeights options: {changed}. {consequence}"
            warn(message)
