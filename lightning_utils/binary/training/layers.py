"""The selected layers of one model, each with its weight and its input, and what is stored of them."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_utils._common.errors import UsageError
from lightning_utils.binary.selection import check_weight
from lightning_utils.binary.training.distributed import gathered, is_sharded, placed_like, sharded_modules, write
from lightning_utils.binary.training.input import QuantizedInput
from lightning_utils.binary.training.optimizers import flipped_by, parameters_of
from lightning_utils.binary.training.part import Moment, Part
from lightning_utils.binary.training.patches import PatchedLayer
from lightning_utils.binary.training.plan import Plan
from lightning_utils.binary.training.record import Record, fingerprint, shapes, tensors_of
from lightning_utils.binary.training.weight import QuantizedWeight
from lightning_utils.scheme import inputs
from lightning_utils.scheme.layout import weight_of
from lightning_utils.scheme.notes import set_note


class Layers:
    """They are chosen once, and each quantizer goes on from where `record` left it."""

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer], plan: Plan, moment: Moment, record: Record | None
    ) -> None:
        self.model, self.moment, self.sharded = model, moment, sharded_modules(model)
        self.reshard()
        chosen = plan.choose(model, [parameters_of(optimizer) for optimizer in optimizers], record)
        modules = {name: model.get_submodule(name) for name in chosen}
        flipped: set[Tensor]
        if record is not None and (record.is_resumed or not optimizers):
            flipped = {weight_of(modules[name]) for name in record.flipped if name in modules}
        else:
            flipped = {weight for x in optimizers for group in x.param_groups for weight in flipped_by(group)}
        self.all: list[PatchedLayer] = []
        weights: dict[Tensor, QuantizedWeight] = {}
        tensors = tensors_of(model)
        for name, (weight_rule, input_rule) in chosen.items():
            check_weight(name, module := modules[name])
            parameter = weight_of(module)
            sharing = {other: layer for other, layer in modules.items() if weight_of(layer) is parameter}
            if any(repr(chosen[other][0]) != repr(weight_rule) for other in sharing):
                raise UsageError(f"The layers {', '.join(sharing)} share their weight. Give them the same rule.")
            if weight_rule is not None and parameter not in weights:
                template = plan.when_flipped(weight_rule) if parameter in flipped else weight_rule
                keys = [key for key, tensor in tensors.items() if tensor is parameter]
                weights[parameter] = QuantizedWeight(sharing, keys, template, moment)
                weights[parameter].is_flipped = parameter in flipped
            has_input = input_rule is not None and not isinstance(module, nn.MultiheadAttention)
            input = QuantizedInput(name, module, input_rule, moment) if has_input else None  # type: ignore[arg-type]
            self.all.append(PatchedLayer(name, module, moment, weights.get(parameter), input))
        self.by_name = {layer.name: layer for layer in self.all}
        self.with_inputs = [name for name, (_, rule) in chosen.items() if rule is not None]
        self.weights = list(weights.values())
        self.inputs = [layer.input for layer in self.all if layer.input is not None]
        self.parts: list[Part] = [*self.weights, *self.inputs]
        if record is not None:
            self._load(record, plan)
        self.review(record, self.weights)

    def _load(self, record: Record, plan: Plan) -> None:
        options = plan.options()
        for weight in self.weights:
            saved, is_same = record.quantizers.get(weight.name), record.options.get("weights") == options.get("weights")
            if saved is not None and is_same and shapes(saved) == shapes(weight.quantizer.state_dict()):
                weight.quantizer.load_state_dict(saved)
            weight.is_projected = weight.name in record.projected
        for input in self.inputs:
            if input.name in record.inputs and record.options["activations"] == options["activations"]:
                input.load(record.inputs[input.name])

    def reshard(self) -> None:
        """FSDP2 keeps gathered copies of some weights after an evaluation, which would hide the shards and go stale."""
        for module in self.sharded:
            module.reshard()

    def review(self, record: Record | None, weights: Sequence[QuantizedWeight] | None = None) -> None:
        """Judge again whether `weights` are baked. By default, those that were."""
        self.reshard()
        for weight in [weight for weight in self.weights if weight.is_baked] if weights is None else weights:
            weight.review(record)

    def quantizing(self) -> list[QuantizedWeight]:
        """The weights that are latent in the model, and that it computes with in quantized form."""
        return [weight for weight in self.weights if weight.quantizing]

    def trained(self, optimizers: Sequence[Optimizer]) -> list[QuantizedWeight]:
        """The weights that are in an optimizer, and not frozen."""
        optimized = set[Tensor]().union(*map(parameters_of, optimizers))
        return [weight for weight in self.weights if weight.parameter.requires_grad and weight.parameter in optimized]

    def begin_batch(self) -> None:
        """From now on the inputs are those of a training batch, and may calibrate their quantizers."""
        self.moment.in_step = True
        for input in self.inputs:
            input.step_mode, input.fixed = input.layer.training, None if input.is_calibrated else input.fixed
            input.quantizer.requires_grad_(input.parameter.requires_grad)

    def quantizer_parameters(self) -> list[Tensor]:
        return [parameter for part in self.parts for parameter in part.quantizer.parameters()]

    def baked(
        self, values: Mapping[QuantizedWeight, Tensor], started: bool, earlier: Record | None
    ) -> tuple[dict[QuantizedWeight, Tensor], dict[str, Any]]:
        """The baked form of these `values` of the weights, and what a record holds of the layers."""
        latent, baked = dict(values), dict(values)
        for weight, value in values.items():
            # The values may be latent though the parameter is baked: they may be its average.
            if weight.is_baked and weight.are_baked(value, earlier):
                if earlier is not None and weight.keys and earlier.is_baked(weight.keys[0], value):
                    latent[weight] = earlier.real[weight.keys[0]]
            elif started:
                baked[weight] = weight.baked_values(value)
        return baked, {
            "selected": [layer.name for layer in self.all],
            "flipped": [name for weight in self.weights if weight.is_flipped for name in weight.layers],
            "projected": [weight.name for weight in self.weights if weight.is_projected],
            "real": {key: value for weight, value in latent.items() for key in weight.keys},
            "baked": {key: fingerprint(value) for weight, value in baked.items() for key in weight.keys},
            "quantizers": {weight.name: copy.deepcopy(weight.quantizer.state_dict()) for weight in self.weights},
            "inputs": {input.name: input.stored() for input in self.inputs if input.is_calibrated},
        }

    def put_baked(self, baked: Mapping[QuantizedWeight, Tensor]) -> None:
        """Write baked values into the model, with a note of their levels, and fix the inputs."""
        for weight, values in baked.items():
            levels = None if is_sharded(weight.parameter) else weight.levels(values)
            write(weight.parameter, values)
            set_note(weight.parameter, levels)
            weight.take_as(baked=True)
        for input in self.inputs:
            input.fixed = input.validated()

    def values_in(self, state: Mapping[str, Any]) -> dict[QuantizedWeight, Tensor]:
        """Each weight's values in a state dict, or the parameter's where that has its baked copy, shards or nothing."""
        values = {}
        for weight in self.weights:
            value = next((state[key] for key in _keys_in(state, weight)), None)
            is_ours = value is None or self.sharded or (weight.handed_out and _equal(weight.handed_out[0], value))
            values[weight] = gathered(weight.parameter).to("cpu", copy=True) if is_ours or value is None else value
        return values

    def with_baked(self, state: Mapping[str, Any], baked: Mapping[QuantizedWeight, Tensor]) -> dict[str, Any]:
        """A copy of a state dict with these weights and the fixed inputs, for the layers that it has."""
        fixed = {x.name: found for x in self.inputs if _has(state, x.name) and (found := x.validated()) is not None}
        result = inputs.without_inputs(state, fixed)
        for weight, values in baked.items():
            if keys := _keys_in(state, weight):
                result.update(dict.fromkeys(keys, placed_like(values, state[keys[0]])))
        for input in (input for input in self.inputs if input.name in fixed):
            for name, module in self.model.named_modules(remove_duplicate=False):
                result.update(inputs.keyed(name, fixed[input.name].state_dict()) if module is input.layer else {})
        return result

    @contextmanager
    def baked_for_now(self) -> Iterator[None]:
        """Bake the weights inside the block, and give them their latent values back whatever happens."""
        self.reshard()
        with ExitStack() as stack:
            for weight in self.quantizing():
                stack.enter_context(_baked_for_now(weight))
            stack.callback(self.reshard)
            yield


def _equal(one: Tensor, other: Tensor) -> bool:
    return one is other or torch.equal(one.to(other), other)


def _has(state: Mapping[str, Any], name: str) -> bool:
    return f"{name}.weight".lstrip(".") in state


def _keys_in(state: Mapping[str, Any], weight: QuantizedWeight) -> list[str]:
    """The keys of `weight` in `state`. FSDP2 leaves out the `_orig_mod.` of a compiled module."""
    return [found for key in weight.keys for found in (key, key.replace("_orig_mod.", "")) if found in state]


@contextmanager
def _baked_for_now(weight: QuantizedWeight) -> Iterator[None]:
    """The baked values get memory of their own, so that a state dict from inside the block keeps them."""
    parameter = weight.parameter
    put = write if is_sharded(parameter) else lambda target, values: setattr(target, "data", values)
    with torch.inference_mode(parameter.is_inference()):
        latent = gathered(parameter)
        baked = weight.baked_values(latent).clone()
        levels = None if is_sharded(parameter) else weight.levels(baked)
        with torch.enable_grad():  # a view keeps the latent memory, and leads a gradient to the parameter
            weight.stand_in = latent if is_sharded(parameter) else parameter.view_as(parameter)
        put(parameter, baked)
    note = set_note(parameter, levels)
    try:
        yield
    finally:
        put(parameter, latent)
        set_note(parameter, note)
        weight.stand_in = None
