"""Low-bit training of one model, in named phases."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_utils._common.arguments import whole_number
from lightning_utils._common.errors import UsageError, WrongStateError, warn
from lightning_utils.binary.quantizers import Quantizer
from lightning_utils.binary.selection import Patterns, Selection
from lightning_utils.binary.training import baking
from lightning_utils.binary.training.distributed import average_gradients, is_distributed
from lightning_utils.binary.training.optimizers import parameters_of
from lightning_utils.binary.training.plan import Plan
from lightning_utils.binary.training.record import KEY, Record
from lightning_utils.binary.training.running import running
from lightning_utils.binary.training.weights import Weights


class QuantizedTraining:
    """Train `model` with low-bit weights in a plain PyTorch loop. `BinarizeWeights` runs on this same object.

    A `with` block calls `attach` first, and `bake` and `detach` last. In it, call `project` before each batch.

    Args:
        model: Any module, on its device.
        optimizers: Its optimizer, or several. They choose the default layers, and get the quantizers' parameters.
        quantizer: As for `BinarizeWeights`, like the four options of the selection and `start`.
        total_steps: The steps that the first optimizer will take, from which `progress` is counted.

    >>> import torch
    >>> net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2))
    >>> optimizer = torch.optim.Adam(net.parameters())
    >>> with QuantizedTraining(net, optimizer) as training:
    ...     for batch in torch.rand(10, 8, 4):
    ...         training.project()
    ...         optimizer.zero_grad()
    ...         net(batch).square().mean().backward()
    ...         optimizer.step()
    >>> len(net[1].weight[0].abs().unique())
    1
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Optimizer | Sequence[Optimizer],
        *,
        quantizer: Quantizer | Callable[[Tensor], Tensor] | None = None,
        layers: Patterns | None = None,
        exclude: Patterns = (),
        binary_first: bool = False,
        binary_last: bool = False,
        start: float = 0.0,
        total_steps: int | None = None,
    ) -> None:
        self.model = model
        self.optimizers = list(optimizers) if isinstance(optimizers, Sequence) else [optimizers]
        self.plan = Plan.of(Selection.of(layers, exclude, binary_first, binary_last), quantizer, start)
        self.total_steps = None if total_steps is None else whole_number("total_steps", total_steps)
        self.record: Record | None = None  # of the last `bake` or `load_state_dict`
        self.weights: Weights | None = None  # while attached
        self._progress = None if total_steps is None else 0.0
        self._steps = 0
        self._has_warned = False
        self._attachments = ExitStack()
        self._not_yet_called: set[str] = set()  # the methods that the loop must call

    @property
    def progress(self) -> float | None:
        """How far the run is, from 0 to 1, or None if that is unknown. Without `total_steps`, you may set it."""
        return self._progress

    @progress.setter
    def progress(self, progress: float | None) -> None:
        self._progress = progress
        if self.weights is not None:
            self.weights.set_progress(progress)

    def attach(self) -> None:
        """Select the layers and make them compute with quantized weights. After `bake`, go on from the real ones."""
        self.detach()
        if self.optimizers and self.record is not None and self.record.belongs_to(state := self.model.state_dict()):
            self.record.put_real(state)
        weights = Weights(self.model, self.optimizers, self.plan, self.progress, self.record)
        with ExitStack() as stack:
            stack.enter_context(weights.attached())
            stack.enter_context(running(self.model, self.plan, self.record, weights))
            for optimizer in self.optimizers:
                stack.enter_context(optimizer.register_step_post_hook(self._after_step))
            self.weights, self._attachments = weights, stack.pop_all()
        self._not_yet_called = (
            {"project", "synchronize"} if is_distributed() and weights.quantizer_parameters() else {"project"}
        )

    def project(self) -> None:
        """Let the quantizers change the real weights. Call it before each batch; it acts once for each step."""
        weights = self._attached("project")
        if not self.optimizers:
            raise UsageError("QuantizedTraining needs the model's optimizer to train it.")
        self._warn_of_real_state_dicts()
        weights.set_started(self.plan.has_started(self.progress, weights.started))
        weights.project()

    def synchronize(self) -> None:
        """Average the gradients of the quantizers' parameters over the processes. Under DDP, call it after backward."""
        average_gradients(self._attached("synchronize").quantizer_parameters())

    def bake(self) -> None:
        """Put the quantized weights into the model, which then needs none of our code, and keep the real ones."""
        self.record = baking.bake(self._attached("bake"), self._steps)

    def restore(self) -> None:
        """Put the real weights back into the model."""
        if self.record is None or not self.record.belongs_to(state := self.model.state_dict()):
            raise WrongStateError(
                "QuantizedTraining cannot restore: the model's present weights are not what it baked."
            )
        self.record.put_real(state)
        if self.weights is not None:
            self.weights.review()

    def detach(self) -> None:
        """Leave nothing of ours on the model. Its weights stay as they are: real, unless `bake` came first."""
        try:
            self._warn_of_real_state_dicts()
        finally:
            self._attachments.close()
            self.weights = None

    def __enter__(self) -> "QuantizedTraining":
        self.attach()
        return self

    def __exit__(self, *error: Any) -> None:
        try:
            self.bake()
            if error[0] is None and self.optimizers:
                self._attached("bake").warn_if_never_started()
        finally:
            self.detach()

    def state_dict(self, model_state: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """A checkpoint: the model's "state_dict" with baked weights, and in "binarize_weights" what resuming needs.

        Args:
            model_state: A state dict of the model, such as an average, to bake in place of its present one.
        """
        weights = self.weights or Weights(self.model, [], self.plan, self.progress, self.record)
        state = self.model.state_dict() if model_state is None else model_state
        baked, record = baking.baked_state(weights, state, self._steps)
        return {"state_dict": baked, KEY: record.stored()}

    def load_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Go on from a result of `state_dict`, which has the model's weights but not the optimizer's state."""
        record = Record.read(checkpoint)
        self.plan.warn_of_changes(record, "Training goes on with the present ones.")
        self.model.load_state_dict(checkpoint["state_dict"])
        self.record, self._steps = record, record.steps
        self.progress = record.progress if self.total_steps is None else min(record.steps / self.total_steps, 1.0)
        if self.weights is not None:
            self.attach()

    def _attached(self, method: str) -> Weights:
        if self.weights is None:
            raise WrongStateError(f"Call `{method}` inside `with QuantizedTraining(...)`, or after `attach`.")
        self._not_yet_called.discard(method)
        return self.weights

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        stepped = parameters_of(optimizer)
        has_gradients = any(parameter.grad is not None for parameter in stepped)
        weights = self._attached("step")
        if "project" in self._not_yet_called:
            if not any(weight.called for weight in weights.all):  # FSDP2 makes a step to create the optimizer's state
                return
            raise WrongStateError(
                "The optimizer has stepped without `training.project()`. Call that before each batch."
            )
        if has_gradients and "synchronize" in self._not_yet_called:
            raise WrongStateError(
                "DDP knows nothing of the quantizer's parameters. Call `training.synchronize()` after backward."
            )
        weights.after_step(stepped, has_gradients)
        if optimizer is self.optimizers[0]:
            self._steps += 1
            if self.total_steps is not None:
                self.progress = min(self._steps / self.total_steps, 1.0)

    def _warn_of_real_state_dicts(self) -> None:
        if self.weights is None or self._has_warned:
            return
        if any(weight.times_in_state_dict for weight in self.weights.all):
            self._has_warned = True
            warn(
                "A `state_dict()` was taken during low-bit training. It holds the real weights, so it does not score "
                "what was validated. For that, take it inside `with binarized(model):`, copy the model itself, or "
                "save a checkpoint."
            )
