"""What happens around each training batch and each step of an optimizer."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_utils._common.errors import WrongStateError, warn
from lightning_utils.binary.quantizers import IntegerActivation
from lightning_utils.binary.selection import check_weight
from lightning_utils.binary.training import checks, distributed
from lightning_utils.binary.training.layers import Layers
from lightning_utils.binary.training.optimizers import join_optimizers, parameters_of
from lightning_utils.binary.training.part import Part
from lightning_utils.binary.training.patches import refuse_lost_writes
from lightning_utils.binary.training.record import Record
from lightning_utils.binary.training.weight import QuantizedWeight


class Steps:
    """Trains `layers` with `optimizers`, from where `record` stopped. The user has asked for the `named` layers."""

    def __init__(
        self, layers: Layers, optimizers: Sequence[Optimizer], record: Record | None, named: Collection[nn.Module]
    ) -> None:
        self.layers, self.optimizers, self.moment = layers, optimizers, layers.moment
        self.is_checked = record is not None and record.is_resumed and record.is_checked
        self.first_step = checks.FirstStep([] if self.is_checked else layers.all, named)
        self._is_first_quantized_batch = not (self.is_checked and self.moment.started)
        self._unshared = [input for input in layers.inputs if not input.is_calibrated]
        self._not_stepped: list[Optimizer] = []  # since the batch began
        self._first_batch = ExitStack()
        self._has_projected = False
        self._must_synchronize = distributed.is_distributed() and bool(layers.quantizer_parameters() or layers.inputs)
        for input in layers.inputs:
            input.fixed, input.on_calibration = None if input.is_calibrated else input.fixed, self._join
        _share([weight for weight in layers.weights if record is None or weight.name not in record.quantizers])
        self._join()
        checks.check_groups(layers.weights, optimizers, layers.model)

    def _join(self) -> None:
        """Weights may join an optimizer late, and a user's quantizer may make its parameters as it is calibrated."""
        join_optimizers(self.layers.parts, self.optimizers)

    def project(self, started: bool, record: Record | None) -> None:
        self.end_batch()
        layers, self._has_projected = self.layers, True
        layers.review(record)
        trained = layers.trained(self.optimizers)
        _take_as_latent([weight for weight in trained if weight.is_baked])
        if started and not self.moment.started:  # a learned scale starts from the weights as they are now
            for weight in layers.weights:
                weight.quantizer.load_state_dict(weight.set_up(weight.new_quantizer(), weight.filters()).state_dict())
            _share(layers.weights)
        self.moment.started = started
        self._join()
        for layer in layers.all:
            check_weight(layer.name, layer.module)  # it may have been pruned in mid-run
        for weight in layers.weights:
            refuse_lost_writes(weight)
        self.first_step.before_projection()
        for weight in trained:
            weight.project()
        self._not_stepped = list(self.optimizers)
        layers.begin_batch()
        if started and self._is_first_quantized_batch:
            self._is_first_quantized_batch = False
            if self._first_batch.enter_context(checks.watching_signs(layers.model)) or layers.inputs:
                self._first_batch.enter_context(torch.compiler.set_stance("force_eager"))  # to look at the values

    def end_batch(self) -> None:
        self.moment.in_step = False
        self._first_batch.close()

    def synchronize(self) -> None:
        self._must_synchronize = False
        self._calibrate_late()
        if not distributed.is_distributed():
            return
        if self.moment.started and self._unshared:
            self._share_calibration()
        for input in self.layers.inputs:  # whose buffers may follow the data
            if input not in self._unshared and type(input.quantizer) is not IntegerActivation:
                distributed.copy_from_first_rank(input.quantizer.buffers(), input.device)
        distributed.average_gradients(self.layers.quantizer_parameters())

    def _calibrate_late(self) -> None:
        for input in self.layers.inputs:
            input.calibrate_late()

    def _share_calibration(self) -> None:
        """All ranks take that of the first to have called the layer. They need not all call the same ones."""
        inputs = self._unshared
        if not any(distributed.on_any_rank([input.is_calibrated for input in inputs], inputs[0].device)):
            return
        ranks = distributed.from_all_ranks({input.name: input.stored() for input in inputs if input.is_calibrated})
        first = {name: stored for rank in reversed(ranks) for name, stored in rank.items()}
        for input in (input for input in inputs if input.name in first):
            input.load(first[input.name])
            input.fixed = None
        self._unshared = [input for input in inputs if input.name not in first]
        self._join()

    def after_step(self, optimizer: Optimizer) -> bool:
        """Return whether the step was one of training. FSDP2 takes another, to create the optimizer's state."""
        layers, stepped = self.layers, parameters_of(optimizer)
        has_gradients = any(parameter.grad is not None for parameter in stepped)
        if not self._has_projected:
            if not any(layer.is_used_elsewhere for layer in layers.all):
                return False
            raise WrongStateError(
                "The optimizer has stepped without `training.project()`. Call that before each batch."
            )
        if has_gradients and self._must_synchronize:
            raise WrongStateError(
                "DDP knows nothing of the quantizer's parameters. Call `training.synchronize()` after backward."
            )
        layers.reshard()
        if has_gradients:  # a skipped batch tells nothing of which layers are trained
            self.first_step.after_step(stepped)
            self.is_checked = True
        self._forget(stepped)
        self._calibrate_late()
        self._not_stepped = [other for other in self._not_stepped if other is not optimizer]
        self.moment.in_step &= bool(self._not_stepped)
        return True

    def _forget(self, stepped: Collection[Tensor]) -> None:
        for part in (part for part in self.layers.parts if part.parameter in stepped):
            part.quantizer.zero_grad()  # the `zero_grad` of a wrapper around the model would miss it
            if isinstance(part, QuantizedWeight):
                part.is_projected = False


def _share(parts: Sequence[Part]) -> None:
    for part in parts:
        distributed.copy_from_first_rank([*part.quantizer.parameters(), *part.quantizer.buffers()], part.device)


def _take_as_latent(baked: Sequence[QuantizedWeight]) -> None:
    """These weights are about to be trained."""
    for weight in baked:
        weight.take_as(baked=False)
    if names := [weight.name for weight in baked if not weight.is_flipped]:
        warn(
            f"The weights of {', '.join(names)} are already binary or low-bit, and there are no latent ones for "
            "them, so training starts from those values. To go on from the latent weights, resume from a "
            "checkpoint, or use the same callback again on the unchanged model."
        )
