"""Low-bit training of one model, in named phases."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_utils._common.arguments import whole_number
from lightning_utils._common.errors import UsageError, WrongStateError, warn
from lightning_utils.binary.progress import LATEST_RUN, FollowsProgress
from lightning_utils.binary.quantizers import Quantizer
from lightning_utils.binary.selection import Patterns, Selection
from lightning_utils.binary.training import checks
from lightning_utils.binary.training.distributed import gathered
from lightning_utils.binary.training.layers import Layers
from lightning_utils.binary.training.optimizers import innermost, zeroed_with_the_model
from lightning_utils.binary.training.part import Moment
from lightning_utils.binary.training.patches import patched
from lightning_utils.binary.training.plan import Activations, Plan, Weights
from lightning_utils.binary.training.record import KEY, Record, tensors_of
from lightning_utils.binary.training.steps import Steps
from lightning_utils.binary.training.weight import QuantizedWeight
from lightning_utils.checkpoints.state import put_inputs
from lightning_utils.scheme.inputs import entries_in, set_inputs
from lightning_utils.scheme.layout import weighted_layers
from lightning_utils.scheme.notes import Scheme, scheme_of


class QuantizedTraining:
    """Train `model` with low-bit weights or inputs in a plain PyTorch loop. The callbacks run on this same object.

    A `with` block calls `attach` first, and `bake` and `detach` last. In it, call `project` before each batch.

    Args:
        model: Any module, on its device.
        optimizers: Its optimizer, or several. They choose the default layers, and get the quantizers' parameters.
        weights: As for `Quantize`, like `activations`, the four options of the selection and `start`.
        quantizer: In the place of those two, as for `BinarizeWeights`. With none of the three, XNOR-Net's rule holds.
        total_steps: The steps that the first optimizer will take, from which `progress` is counted.

    >>> import torch
    >>> net = nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 4), nn.Linear(4, 2))
    >>> optimizer = torch.optim.Adam(net.parameters())
    >>> with QuantizedTraining(net, optimizer, weights=2, activations=4) as training:
    ...     for batch in torch.rand(10, 8, 4):
    ...         training.project()
    ...         optimizer.zero_grad()
    ...         net(batch).square().mean().backward()
    ...         optimizer.step()
    >>> len(net[1].weight[0].unique())
    4
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Optimizer | Sequence[Optimizer],
        *,
        weights: Weights = None,
        activations: Activations = None,
        quantizer: Quantizer | Callable[[Tensor], Tensor] | None = None,
        layers: Patterns | None = None,
        exclude: Patterns = (),
        binary_first: bool = False,
        binary_last: bool = False,
        start: float = 0.0,
        total_steps: int | None = None,
    ) -> None:
        selection = Selection.of(layers, exclude, binary_first, binary_last)
        if weights is None and activations is None:
            self.plan = Plan.binary(selection, quantizer, start)
        elif quantizer is None:
            self.plan = Plan.of(selection, weights, activations, start)
        else:
            raise UsageError("`quantizer` goes with neither `weights` nor `activations`. Pass it as `weights`.")
        self.model = model
        self.optimizers = list(optimizers) if isinstance(optimizers, Sequence) else [optimizers]
        self.total_steps = None if total_steps is None else whole_number("total_steps", total_steps)
        self.record: Record | None = None  # of the last `bake` or `load_state_dict`
        self.layers: Layers | None = None  # while attached
        self.moment = Moment(None if total_steps is None else 0.0)
        self._steps: Steps | None = None  # while attached with optimizers
        self._count = 0  # of the first optimizer's steps
        self._attachments = ExitStack()
        self._followers: list[FollowsProgress] = []

    @classmethod
    def _of(cls, model: nn.Module, plan: Plan, record: Record | None) -> "QuantizedTraining":
        """One with no optimizers yet, which goes on from `record` or else evaluates as at the end of a run."""
        training = cls(model, [])
        training.plan, training.record, training.progress = plan, record, 1.0 if record is None else record.progress
        training._count = 0 if record is None else record.steps
        return training

    @property
    def progress(self) -> float | None:
        """How far the run is, from 0 to 1, or None if that is unknown. Without `total_steps`, you may set it."""
        return self.moment.progress

    @progress.setter
    def progress(self, progress: float | None) -> None:
        self.moment.progress = progress
        if self.layers is not None:
            LATEST_RUN.progress, LATEST_RUN.is_under_way = progress, True
        for module in self._followers:
            module.progress = progress

    # Attaching and detaching

    def attach(self) -> None:
        """Select the layers and make them compute with quantized values. After `bake`, go on from the latent ones."""
        self.detach()
        model, record, optimizers = self.model, self.record, list(map(innermost, self.optimizers))
        # Before `start` nothing was baked, and the record may hold an average that only resembles the model's weights.
        if optimizers and record is not None and record.started and record.belongs_to(tensors_of(model)):
            record.put_latent(model)
        layers = self._choose(optimizers)
        named = self.plan.named(model) if self.plan.selection.layers is None else set(model.modules())
        steps = Steps(layers, optimizers, record, named) if optimizers else None
        with ExitStack() as stack:
            stack.enter_context(patched(model, layers.all, self.moment, lambda: self.record))
            stack.enter_context(zeroed_with_the_model(model, layers.parts))
            stack.enter_context(self._listed())
            for place, optimizer in enumerate(optimizers):
                stack.enter_context(optimizer.register_step_post_hook(partial(self._after_step, place)))
            self.layers, self._steps, self._attachments = layers, steps, stack.pop_all()
        holders = [model, *(part.quantizer for part in layers.parts)]
        self._followers = [x for holder in holders for x in holder.modules() if isinstance(x, FollowsProgress)]
        self.progress = self.moment.progress

    def _choose(self, optimizers: Sequence[Optimizer]) -> Layers:
        record = self.record
        self.moment.started = record.started if record is not None else not (self.plan.start and optimizers)
        layers = Layers(self.model, optimizers, self.plan, self.moment, record)
        checks.check_evaluation(layers.weights)
        if record is None and self.plan.callback == "Quantize":
            trained = layers.trained(optimizers)
            checks.refuse_fewer_bits([weight for weight in layers.weights if weight.is_baked and weight not in trained])
        return layers

    @contextmanager
    def _listed(self) -> Iterator[None]:
        """Let the helpers find this training inside the block."""
        was_listed = self in _UNDER_WAY
        _UNDER_WAY.add(self)
        try:
            yield
        finally:
            if not was_listed:
                _UNDER_WAY.discard(self)

    def detach(self) -> None:
        """Take the training off the model. Its weights stay latent and its inputs real, unless `bake` came first."""
        self._end_batch()
        self._attachments.close()
        if (layers := self.layers) is not None:
            set_inputs(self.model, {input.layer: input.fixed for input in layers.inputs if input.fixed is not None})
            LATEST_RUN.progress, LATEST_RUN.is_under_way = 0.0, False
        self.layers, self._steps, self._followers = None, None, []

    def __enter__(self) -> "QuantizedTraining":
        self.attach()
        return self

    def __exit__(self, *error: Any) -> None:
        try:
            if error[0] is None or not self._undo():
                self.bake()
            if error[0] is None and self.optimizers:
                self._warn_if_never_started()
        finally:
            self.detach()

    def _undo(self) -> bool:
        """After an error, leave a model as it came unless it has got past its first step. Return whether it is so."""
        if self._steps is None or self._steps.is_checked or self.record is not None:
            return False
        self._steps.first_step.undo_projection()
        return True

    def _warn_if_never_started(self) -> None:
        if not self.moment.started:
            warn(f"The run ended before `start={self.plan.start}`, so the model and its checkpoints are in float.")

    def _attached(self, method: str) -> Layers:
        if self.layers is None:
            raise WrongStateError(f"Call `{method}` inside `with QuantizedTraining(...)`, or after `attach`.")
        return self.layers

    # A step

    def project(self) -> None:
        """Call this before each training batch. It lets the quantizers change the latent weights, once a step."""
        self._training("project").project(self.plan.has_started(self.progress, self.moment.started), self.record)

    def synchronize(self) -> None:
        """Under DDP, call this after backward. It gives all processes the same quantizers, and gradients for them."""
        self._training("synchronize").synchronize()

    def _training(self, method: str) -> Steps:
        self._attached(method)
        if self._steps is None:
            raise UsageError("QuantizedTraining needs the model's optimizer to train it.")
        return self._steps

    def _end_batch(self) -> None:
        self.moment.in_step = self.moment.in_forward = False
        if self._steps is not None:
            self._steps.end_batch()

    def _after_step(self, place: int, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        steps = self._training("step")
        if steps.after_step(steps.optimizers[place]) and place == 0:
            self._count += 1
            if self.total_steps is not None:
                self.progress = min(self._count / self.total_steps, 1.0)

    # Baking, saving and resuming

    def bake(self) -> None:
        """Put the quantized weights into the model and fix its inputs, and keep the latent weights."""
        layers = self._attached("bake")
        layers.review(self.record)
        baked, self.record = self._baked(
            layers, {x: gathered(x.parameter).to("cpu", copy=True) for x in layers.weights}
        )
        if self.moment.started:
            layers.put_baked(baked)

    def _baked(self, layers: Layers, values: Mapping[QuantizedWeight, Tensor]) -> tuple[dict[Any, Tensor], Record]:
        started = self.moment.started
        baked, stored = layers.baked(values, started, self.record)
        is_checked = self._steps.is_checked if self._steps else self.record is not None and self.record.is_checked
        place: dict[str, Any] = {
            "steps": self._count,
            "progress": self.progress,
            "started": started,
            "is_checked": is_checked,
        }
        return baked, Record(
            options=self.plan.options(), candidates=list(weighted_layers(self.model)), **stored, **place
        )

    def restore(self) -> None:
        """Put the latent weights back into the model."""
        if self.record is None or not self.record.belongs_to(tensors_of(self.model)):
            raise WrongStateError(
                "QuantizedTraining cannot restore: the model's present weights are not what it baked."
            )
        self.record.put_latent(self.model)
        if self.layers is not None:
            self.layers.review(self.record)

    def state_dict(self, model_state: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """A checkpoint: the model's "state_dict" as it is validated, and in "binarize_weights" what resuming needs.

        Args:
            model_state: A state dict with latent weights, such as an average, to bake in place of the model's.
        """
        state, record, _ = self._saved(self.model.state_dict() if model_state is None else model_state)
        return {"state_dict": state, KEY: record.stored()}

    def _saved(self, state: Mapping[str, Any], layers: Layers | None = None) -> tuple[dict[str, Any], Record, Scheme]:
        layers = layers or self.layers or self._choose([])
        layers.review(self.record)
        baked, record = self._baked(layers, layers.values_in(state))
        state = layers.with_baked(state, baked)
        levels = {weight: weight.levels(values) for weight, values in baked.items() if self.moment.started}
        return state, record, scheme_of({key: x for weight, x in levels.items() if x for key in weight.keys}, state)

    def load_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Go on from a result of `state_dict`, which has the model's weights but not the optimizer's state."""
        record, was_attached = Record.read(checkpoint), self.layers is not None
        self.plan.warn_of_changes(record, "Training goes on with the present ones.")
        self.detach()
        self.record, self._count = record, record.steps
        self.progress = record.progress if self.total_steps is None else min(record.steps / self.total_steps, 1.0)
        self._put_inputs(checkpoint["state_dict"])
        self.model.load_state_dict(checkpoint["state_dict"])
        if was_attached:
            self.attach()

    def _put_inputs(self, state: Mapping[str, Any]) -> None:
        """Give the model the quantized inputs of `state`. Those of a user's class are made from the plan's."""
        if self.record is not None and any("is_own" in entries for entries in entries_in(state).values()):
            layers = Layers(self.model, [], self.plan, replace(self.moment), self.record)
            set_inputs(self.model, {input.layer: input.as_fixed() for input in layers.inputs if input.is_calibrated})
        put_inputs(self.model, state)


_UNDER_WAY: WeakSet[QuantizedTraining] = WeakSet()


def training_of(model: nn.Module) -> QuantizedTraining | None:
    """The training whose model is `model`, holds it or is wrapped by it. Under Lightning it may not be attached yet."""
    layers = set(weighted_layers(model).values())
    found = [training for training in _UNDER_WAY if not layers.isdisjoint(training.model.modules())]
    return max(found, key=lambda training: training.layers is not None, default=None)
