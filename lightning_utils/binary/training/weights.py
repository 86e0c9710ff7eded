"""All quantized weights of one model, and which of them are quantizing now."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_utils._common.errors import UsageError, warn
from lightning_utils.binary.progress import FollowsProgress
from lightning_utils.binary.selection import check_weight, trained_networks
from lightning_utils.binary.training import checks
from lightning_utils.binary.training.distributed import sharded_modules, whole
from lightning_utils.binary.training.optimizers import join_optimizers, parameters_of, zeroed_with_the_model
from lightning_utils.binary.training.overrides import Method, override
from lightning_utils.binary.training.plan import Plan
from lightning_utils.binary.training.record import Record, shapes
from lightning_utils.binary.training.usage import Usage
from lightning_utils.binary.training.weight import QuantizedWeight
from lightning_utils.scheme.layout import weight_of, weighted_layers


class Weights:
    """The selected weights of `model`, each with its quantizer, as `record` left them.

    A weight is quantizing unless the run has not reached `start`, it was released, or it is baked already.

    Args:
        model: Any module.
        optimizers: Its optimizers, or none for evaluation.
        plan: What the run is asked to do.
        progress: The run's progress so far.
        record: Where an earlier run stopped.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        plan: Plan,
        progress: float | None,
        record: Record | None = None,
    ) -> None:
        self.model, self.optimizers, self.plan, self.record = model, optimizers, plan, record
        self.sharded = sharded_modules(model)
        self.reshard()
        optimized = [parameters_of(optimizer) for optimizer in optimizers]
        self.selected = plan.layer_names(model, optimized, record)
        self.usage = Usage(**{name: set(names) for name, names in record.usage.items()}) if record else Usage()
        if optimizers:
            flipped = {weight for optimizer in optimizers for weight in parameters_of(optimizer, "flips")}
            self.usage.flipped = {name for name in self.selected if weight_of(model.get_submodule(name)) in flipped}
        self.all = self._one_for_each_parameter(progress)
        self.started = record.started if record else not (plan.start and optimizers)
        self._followers: list[FollowsProgress] = [weight.quantizer for weight in self.all]
        self.set_progress(progress)

        for weight in self.all:
            weight.is_baked = self.are_baked(weight, whole(weight.parameter))
        # The first steps may show that layers of the default selection are not trained. Named layers always stay.
        in_doubt = optimizers and plan.selection.layers is None
        names = {layer: name for name, layer in weighted_layers(model).items()}
        found = trained_networks(model, optimized).values() if in_doubt else ()
        self._networks = [{names[layer]: layer for layer in network} for network in found]
        # A weight before and after its first projection, which is undone if the layer turns out to stay real.
        self._first_projections: dict[QuantizedWeight, tuple[Tensor, Tensor]] = {}
        self._outside_optimizers = join_optimizers(self.all, optimizers)
        if plan.start and any(weight.is_flipped for weight in self.all):
            raise UsageError("Bop keeps no real weights, so `start` must be 0.")
        checks.check_evaluation(self.all)
        self.usage.trained |= checks.check_gradients(
            self.trained()
        )  # one warning is enough: they are not also released
        checks.check_groups(self.all, optimizers, names)
        if optimizers:
            self._release_untrained()
        self.update_quantizing()

    def _one_for_each_parameter(self, progress: float | None) -> list[QuantizedWeight]:
        sharing: dict[Tensor, dict[str, nn.Module]] = {}
        for name in self.selected:
            check_weight(name, layer := self.model.get_submodule(name))
            sharing.setdefault(weight_of(layer), {})[name] = layer
        keys: dict[int, list[str]] = {}
        for key, value in self.model.state_dict(keep_vars=True).items():
            keys.setdefault(id(value), []).append(key)
        saved = self.record.quantizers if self.record else {}
        weights = []
        for parameter, layers in sharing.items():
            template = self.plan.template(is_flipped := not self.usage.flipped.isdisjoint(layers))
            weights.append(weight := QuantizedWeight(layers, keys.get(id(parameter), []), template, progress))
            weight.is_flipped = is_flipped
            if weight.name in saved and shapes(saved[weight.name]) == shapes(weight.quantizer.state_dict()):
                weight.quantizer.load_state_dict(saved[weight.name])
        return weights

    def are_baked(self, weight: QuantizedWeight, values: Tensor) -> bool:
        """Whether these values of `weight` must not be quantized again: BitNet's rule, for one, would shrink them."""
        if self.record is not None and weight.keys:
            if self.record.is_real(weight.keys[0], values):
                return False
            if self.record.is_baked(weight.keys[0], values):
                return True
        return weight.looks_baked(values)

    def review(self, weights: Sequence[QuantizedWeight] | None = None) -> None:
        """Judge again whether `weights` are baked, as others may have written to them. By default, the baked ones."""
        for weight in [weight for weight in self.all if weight.is_baked] if weights is None else weights:
            self.reshard()
            weight.is_baked = self.are_baked(weight, whole(weight.parameter))
        self.update_quantizing()

    def _load_and_review(self, weight: QuantizedWeight, load: Method, *args: Any, **kwargs: Any) -> None:
        load(*args, **kwargs)
        self.review([weight])

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Make the layers compute with quantized weights inside the block, and keep their `progress` current."""
        self._followers += [module for module in self.model.modules() if isinstance(module, FollowsProgress)]
        self.set_progress(self.progress)
        with ExitStack() as stack:
            for weight in self.all:
                stack.enter_context(weight.attached())
                load = partial(self._load_and_review, weight, Method(weight.layer, "_load_from_state_dict"))
                stack.enter_context(override(weight.layer, "_load_from_state_dict", load))
            stack.enter_context(zeroed_with_the_model(self.model, self.all))
            selected = {layer for weight in self.all for layer in weight.layers.values()}
            for module in self.model.modules():
                if isinstance(module, nn.TransformerEncoderLayer) and not selected.isdisjoint(module.modules()):
                    # This turns off the fast path of eval mode, which goes round the layers' `forward`.
                    stack.enter_context(override(module, "activation_relu_or_gelu", 0))
            yield

    def in_use(self) -> list[QuantizedWeight]:
        """The weights that have not turned out to stay real."""
        return [w for w in self.all if w.name not in self.usage.released and not self.usage.is_unused(w)]

    def layers_in_use(self) -> set[nn.Module]:
        """The layers of the weights that are `in_use`."""
        return {layer for weight in self.in_use() for layer in weight.layers.values()}

    def quantizing(self) -> list[QuantizedWeight]:
        """The weights that are real in the model, and that its layers compute with in quantized form."""
        return [weight for weight in self.in_use() if weight.quantizing]

    def _optimized(self) -> set[Tensor]:
        return set().union(*map(parameters_of, self.optimizers))

    def trained(self) -> list[QuantizedWeight]:
        """The weights that are in an optimizer, and not frozen."""
        optimized = self._optimized()
        return [weight for weight in self.all if weight.parameter.requires_grad and weight.parameter in optimized]

    def quantizer_parameters(self) -> list[Tensor]:
        """The quantizers' own parameters."""
        return [parameter for weight in self.all for parameter in weight.quantizer.parameters()]

    def set_progress(self, progress: float | None) -> None:
        self.progress = progress
        for module in self._followers:
            module.progress = progress

    def set_started(self, started: bool) -> None:
        if started == self.started:
            return
        self.reshard()
        for weight in self.all if started else ():  # a learned scale starts from the weights as they are now
            weight.quantizer.load_state_dict(weight.new_quantizer(self.progress).state_dict())
        self.started = started
        self.update_quantizing()

    def warn_if_never_started(self) -> None:
        """A run may stop early, or be too short to have a step after `start`."""
        if not self.started:
            warn(f"The run ended before `start={self.plan.start}`, so the model and its checkpoints are in float.")

    def release_all(self) -> None:
        """Let the layers that are not baked compute with their real weights."""
        self.usage.released |= {name for weight in self.quantizing() for name in weight.layers}
        self.update_quantizing()

    def update_quantizing(self) -> None:
        """Turn each weight's quantizing on or off, after a change in what decides that."""
        for weight in self.all:
            weight.quantizing = self.started and not weight.is_baked and weight.name not in self.usage.released

    def reshard(self) -> None:
        """FSDP2 keeps whole copies of some weights after an evaluation, which would hide the shards and go stale."""
        for module in self.sharded:
            module.reshard()

    # A step

    def project(self) -> None:
        self.reshard()
        self._outside_optimizers = join_optimizers(self._outside_optimizers, self.optimizers)
        usage, trained = self.usage, self.trained()
        self._take_as_real([weight for weight in trained if weight.is_baked and weight.name not in usage.idle])
        for weight in self.all:
            if not weight.quantizing or weight.name in usage.projected or weight.name in usage.idle:
                continue
            for name, layer in weight.layers.items():
                check_weight(name, layer)  # it may have been pruned in mid-run
            parameter = weight.parameter
            if weight.projects and weight in trained:
                before = None if weight.name in usage.called else parameter.detach().clone()
                weight.project()
                usage.projected.add(weight.name)
                if before is not None:
                    self._first_projections[weight] = before, parameter.detach().clone()

    def _take_as_real(self, baked: Sequence[QuantizedWeight]) -> None:
        """Treat `baked` weights as real ones, since they are about to be trained."""
        for weight in baked:
            weight.is_baked = False
            self.update_quantizing()
        if names := [weight.name for weight in baked if not weight.is_flipped]:
            warn(
                f"The weights of {', '.join(names)} are already binary or low-bit, and there are no real ones for "
                "them, so training starts from those values. To go on from the real weights, resume from a "
                "checkpoint, or use the same callback again on the unchanged model."
            )

    def after_step(self, stepped: Collection[Tensor], has_gradients: bool) -> None:
        self.reshard()
        weights = [weight for weight in self.all if weight.parameter in stepped]
        for weight in weights:
            self.usage.projected.discard(weight.name)
            weight.quantizer.zero_grad()  # the `zero_grad` of a wrapper around the model would miss it
        if not has_gradients:  # a skipped batch tells nothing of which layers are called or trained
            return
        optimized = self._optimized()
        self.usage.note_calls(weights + [weight for weight in self.all if weight.parameter not in optimized])
        for network in self._networks:
            self.usage.note_gradients(network, stepped)
        self._release_untrained()
        for weight in weights:
            before, after = self._first_projections.pop(weight, (None, None))
            if before is not None and after is not None and weight.name in self.usage.idle | self.usage.released:
                weight.parameter.detach().sub_(after).add_(before)  # it stays real, so the projection is taken back

    def _release_untrained(self) -> None:
        """Select again, without the layers that have turned out to get no gradient, such as a teacher's."""
        usage, inner, released = self.usage, self.plan.selection.inner, set()
        for network in self._networks if usage.untrained else ():
            trained = [name for name in network if name not in usage.untrained]
            released |= (set(inner(list(network))) - set(inner(trained))) & usage.called
        new = [name for name in self.selected if name in released - usage.released]
        usage.released = released
        self.update_quantizing()
        finding = f"These layers are in an optimizer but get no gradient: {', '.join(sorted(usage.untrained))}."
        if released & usage.flipped:
            raise UsageError(
                f"{finding} So Bop's binary group was chosen across more than the trained network. Freeze them, or "
                "pass `layers`."
            )
        if new:
            warn(
                f"{finding} Until they do, they count as no part of the trained network, so these selected layers are "
                f"real from the second step on: {', '.join(new)}. To settle that before the run, freeze them or pass "
                "`layers`."
            )
