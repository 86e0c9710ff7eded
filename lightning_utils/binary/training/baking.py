"""Put quantized values in the place of real weights, in the model or in a state dict."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from lightning_utils.binary.layout import weighted_layers
from lightning_utils.binary.training.distributed import placed_like, whole, write
from lightning_utils.binary.training.record import Record, fingerprint
from lightning_utils.binary.training.weight import QuantizedWeight
from lightning_utils.binary.training.weights import Weights

Values = dict[QuantizedWeight, Tensor]


def bake(weights: Weights, steps: int) -> Record:
    """Bake the model's weights, and return the record that has the real ones."""
    weights.reshard()
    present = {weight: whole(weight.parameter).to("cpu", copy=True) for weight in weights.in_use()}
    baked, weights.record = _baked_and_record(weights, present, steps)
    for weight, values in baked.items():
        write(weight.parameter, values)
        weight.is_baked = True
    weights.switch()
    return weights.record


def note_restored(weights: Weights) -> None:
    """Quantize again those weights that have got their real values back."""
    for weight in weights.all:
        weight.is_baked = weight.is_baked and weights.holds_baked_values(weight)
    weights.switch()


@contextmanager
def baked_for_now(weights: Weights, chosen: Sequence[QuantizedWeight]) -> Iterator[None]:
    """Bake the `chosen` weights inside the block, and give them their real values back whatever happens."""
    weights.reshard()
    with ExitStack() as stack:
        for weight in chosen:
            stack.callback(write, weight.parameter, whole(weight.parameter).clone())
            stack.callback(setattr, weight, "quantizing", weight.quantizing)
            write(weight.parameter, weight.baked_values())
            weight.quantizing = False
        stack.callback(weights.reshard)
        yield


def baked_state(weights: Weights, state: Mapping[str, Any], steps: int) -> tuple[dict[str, Any], Record]:
    """A state dict of the model with baked weights in it, and the record of that. `state` is not changed."""
    weights.reshard()
    for weight in weights.all:  # `state` itself is no cause for a warning
        weight.times_in_state_dict = max(weight.times_in_state_dict - len(weight.keys), 0)
    # Under FSDP2, `state` has only shards or nothing at all, and its keys lack the mark of a compiled module.
    keys = {
        weight: [found for key in weight.keys for found in (key, key.replace("_orig_mod.", "")) if found in state]
        for weight in weights.in_use()
    }
    if weights.sharded:
        present = {weight: whole(weight.parameter).cpu() for weight in keys}
    else:
        present = {weight: state[found[0]] for weight, found in keys.items() if found}
    baked, record = _baked_and_record(weights, present, steps)
    result = copy.copy(state) if isinstance(state, dict) else dict(state)  # with the versions that torch notes on it
    for weight, values in baked.items():
        result.update(dict.fromkeys(keys[weight], placed_like(values, state[keys[weight][0]])) if keys[weight] else {})
    return result, record


def _baked_and_record(weights: Weights, present: Values, steps: int) -> tuple[Values, Record]:
    real, baked, earlier = dict(present), {}, weights.record
    for weight, values in present.items():
        baked[weight] = whole(weight.parameter) if weight.is_baked else weight.baked_values(values)
        if weight.is_baked and weight.keys and earlier is not None and earlier.is_baked(weight.keys[0], baked[weight]):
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
