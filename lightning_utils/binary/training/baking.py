"""Put quantized values in the place of real weights, in the model or in a state dict."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_utils._common.errors import warn
from lightning_utils.binary.training.distributed import is_sharded, placed_like, whole, write
from lightning_utils.binary.training.record import Record, fingerprint
from lightning_utils.binary.training.weight import QuantizedWeight
from lightning_utils.binary.training.weights import Weights
from lightning_utils.scheme.layout import weighted_layers

Values = dict[QuantizedWeight, Tensor]


def bake(weights: Weights, steps: int) -> Record:
    """Bake the model's weights, and return the record that has the real ones."""
    weights.reshard()
    present = {weight: whole(weight.parameter).to("cpu", copy=True) for weight in weights.in_use()}
    baked, weights.record = _baked_and_record(weights, present, steps)
    for weight, values in baked.items():
        write(weight.parameter, values)
        weight.is_baked = True
    weights.update_quantizing()
    return weights.record


@contextmanager
def baked_for_now(weights: Weights, chosen: Sequence[QuantizedWeight]) -> Iterator[None]:
    """Bake the `chosen` weights inside the block, and give them their real values back whatever happens."""
    weights.reshard()
    with ExitStack() as stack:
        for weight in chosen:
            stack.enter_context(_baked_for_now(weight))
        stack.callback(weights.reshard)
        yield


@contextmanager
def _baked_for_now(weight: QuantizedWeight) -> Iterator[None]:
    """The baked values get memory of their own, so that a state dict from inside the block keeps them."""
    parameter, flags = weight.parameter, (weight.quantizing, weight.is_baked)
    put = write if is_sharded(parameter) else lambda target, values: setattr(target, "data", values)
    with torch.inference_mode(parameter.is_inference()):
        real = whole(parameter)
        put(parameter, weight.baked_values(real))
    weight.quantizing, weight.is_baked = False, True
    try:
        yield
    finally:
        put(parameter, real)
        weight.quantizing, weight.is_baked = flags


def baked_state(weights: Weights, state: Mapping[str, Any], steps: int) -> tuple[dict[str, Any], Record]:
    """A state dict of the model with baked weights in it, and the record of that. `state` is not changed."""
    weights.reshard()
    for weight in weights.all:  # `state` is about to be baked, so it must not cause the warning of real weights
        weight.times_in_state_dict = max(weight.times_in_state_dict - len(weight.keys), 0)
    keys = {weight: _keys_in(state, weight) for weight in weights.in_use()}
    if weights.sharded:  # `state` has only shards, or nothing at all
        present = {weight: whole(weight.parameter).cpu() for weight in keys}
    else:
        keys |= _find_renamed(state, weights, [weight for weight, found in keys.items() if not found])
        present = {weight: state[found[0]] for weight, found in keys.items() if found}
    baked, record = _baked_and_record(weights, present, steps)
    result = copy.copy(state) if isinstance(state, dict) else dict(state)  # with the versions that torch notes on it
    for weight, values in baked.items():
        if its_keys := keys[weight]:
            result.update(dict.fromkeys(its_keys, placed_like(values, state[its_keys[0]])))
    return result, record


def _keys_in(state: Mapping[str, Any], weight: QuantizedWeight) -> list[str]:
    """The keys of `weight` in `state`. FSDP2 leaves out the `_orig_mod.` of a compiled module."""
    return [found for key in weight.keys for found in (key, key.replace("_orig_mod.", "")) if found in state]


def _find_renamed(
    state: Mapping[str, Any], weights: Weights, missing: Sequence[QuantizedWeight]
) -> dict[QuantizedWeight, list[str]]:
    """The keys under which `state` has the values of the `missing` weights. They may also have been left out."""
    known = dict(weights.model.named_parameters(remove_duplicate=False)) if missing else state
    unknown = {key: value for key, value in state.items() if key not in known and isinstance(value, Tensor)}
    found = {}
    for weight in missing:
        alike = [key for key, value in unknown.items() if value.shape == weight.parameter.shape]
        found[weight] = [key for key in alike if torch.equal(unknown[key], weight.parameter.to(unknown[key]))]
        if alike and not found[weight] and weight.quantizing:
            warn(
                f"The state dict lacks the key {weight.keys[:1]}. If it has those weights under another name, they are "
                "saved as real ones, and will not score what was validated. Rename them after saving."
            )
    return found


def _baked_and_record(weights: Weights, present: Values, steps: int) -> tuple[Values, Record]:
    real, baked, earlier = dict(present), {}, weights.record
    for weight, values in present.items():
        # `values` may be real though the parameter is baked: they may be its average.
        is_baked = weight.is_baked and weights.are_baked(weight, values)
        baked[weight] = values if is_baked or not weights.started else weight.baked_values(values)
        if is_baked and weight.keys and earlier is not None and earlier.is_baked(weight.keys[0], values):
            real[weight] = earlier.real[weight.keys[0]]
    return baked, Record(
        options=weights.plan.options(),
        candidates=list(weighted_layers(weights.model)),
        selected=weights.selected,
        usage={name: sorted(names) for name, names in vars(weights.usage).items()},
        real={key: values for weight, values in real.items() for key in weight.keys},
        baked={key: fingerprint(values) for weight, values in baked.items() for key in weight.keys},
        quantizers={weight.name: copy.deepcopy(weight.quantizer.state_dict()) for weight in weights.all},
        steps=steps,
        progress=weights.progress,
        started=weights.started,
    )
