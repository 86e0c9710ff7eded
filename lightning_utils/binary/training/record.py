"""What stands behind baked weights: the latent ones, and all else that a run needs to go on."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_utils.binary.quantizers import XNORQuantizer
from lightning_utils.binary.training.distributed import gathered, write
from lightning_utils.checkpoints.formats import Format
from lightning_utils.scheme.inputs import keyed

KEY = "binarize_weights"  # in a checkpoint, beside "state_dict"
Fingerprint = tuple[int, float, float]


def fingerprint(weight: Tensor) -> Fingerprint:
    """A checksum of the signs, the norm, and the norm's tolerance. They recognise a weight also in another dtype."""
    weight = gathered(weight).cpu()
    signs = zlib.crc32(np.packbits((weight < 0).numpy(), axis=None).data)
    return signs, float(weight.double().norm().nan_to_num()), max(1e-6, 2 * torch.finfo(weight.dtype).eps)


def shapes(state: Mapping[str, Any]) -> dict[str, Any]:
    """What two state dicts must have in common for one to load in the place of the other."""
    return {key: getattr(value, "shape", None) for key, value in state.items()}


def tensors_of(model: nn.Module) -> dict[str, Any]:
    """The model's own tensors by their keys. During training, its plain state dict has baked copies."""
    return model.state_dict(keep_vars=True)


@dataclass(frozen=True)
class Record:
    """The state of low-bit training, apart from any model.

    Args:
        options: The plan's options.
        candidates: The names of all layers that could be selected.
        selected: Those that were.
        flipped: Those that an optimizer trains with no latent weights.
        projected: Those that are projected, and not stepped since. Projecting again would change them again.
        real: The latent weights, by state-dict key.
        baked: The fingerprints of what they were baked to, by the same keys.
        quantizers: The state dict of each weight's quantizer, by layer name.
        inputs: For each calibrated input, its "shape", its quantizer's "state", and the entries that it was "fixed" to.
        steps: The steps of the first optimizer so far.
        progress: The progress at which the weights were baked, or None in a run of unknown length.
        started: Whether the run was past `start`. Before that, baked weights are the latent ones.
        is_checked: Whether the run has passed the checks of its first step.
        averaging: The state of a moving average of the quantizers, if the run keeps one.
        is_resumed: Whether it comes from a checkpoint, as opposed to a run that has ended. This is not stored.
    """

    options: dict[str, Any]
    candidates: list[str]
    selected: list[str]
    flipped: list[str]
    projected: list[str]
    real: dict[str, Tensor]
    baked: dict[str, Fingerprint]
    quantizers: dict[str, dict[str, Any]]
    inputs: dict[str, dict[str, Any]]
    steps: int
    progress: float | None
    started: bool
    is_checked: bool
    averaging: dict[str, Any] | None = None
    is_resumed: bool = field(default=False, compare=False)

    @classmethod
    def read(cls, checkpoint: Mapping[str, Any]) -> "Record":
        stored = STATE.read({**checkpoint[KEY], "state_dict": checkpoint.get("state_dict", {})})
        return cls(**{each.name: stored[each.name] for each in fields(cls) if each.compare}, is_resumed=True)

    def stored(self) -> dict[str, Any]:
        return STATE.stamp({each.name: getattr(self, each.name) for each in fields(self) if each.compare})

    def without_weights(self) -> "Record":
        """The selection alone, for a model with other weights."""
        return replace(self, real={}, baked={}, quantizers={}, inputs={}, progress=1.0, started=True, averaging=None)

    def is_baked(self, key: str, weight: Tensor) -> bool:
        """Whether `weight` is what the latent one was baked to."""
        if key not in self.baked or weight.shape != self.real[key].shape:
            return False
        (signs, norm, rounding), (other_signs, other_norm, other_rounding) = self.baked[key], fingerprint(weight)
        return signs == other_signs and abs(norm - other_norm) <= max(rounding, other_rounding) * norm

    def is_latent(self, key: str, weight: Tensor) -> bool:
        """Whether `weight` is the latent one."""
        return key in self.real and torch.equal(self.real[key].to(weight.device, weight.dtype), gathered(weight))

    def belongs_to(self, state: Mapping[str, Tensor]) -> bool:
        """Whether `state` holds these weights, baked or latent. A record that has none goes by the inputs."""
        if self.real:
            return all(x in state and (self.is_latent(x, state[x]) or self.is_baked(x, state[x])) for x in self.real)
        fixed = {key: x for name, each in self.inputs.items() for key, x in keyed(name, each["fixed"]).items()}
        return bool(fixed) and all(
            key in state and torch.equal(x.to(state[key]), state[key]) for key, x in fixed.items()
        )

    def put_latent(self, model: nn.Module) -> None:
        """Write the latent weights into the model."""
        tensors = tensors_of(model)
        for key, latent in self.real.items():
            write(tensors[key], latent)


def _add_quantizers(old: dict[str, Any]) -> dict[str, Any]:
    """Version 1 knew only XNOR-Net's rule, and recognised baked weights by applying it again."""
    options, state = dict(old["options"]), old["state_dict"]
    quantizer = XNORQuantizer(**{name: options.pop(name) for name in ("scale", "mean_center", "clamp", "gradient")})

    def was_baked_from(real: Tensor, weight: Tensor) -> bool:
        weight = gathered(weight).cpu()
        size = real.abs().double().mean() if quantizer.scale else 1
        rounding = max(1e-6, 2 * torch.finfo(weight.dtype).eps)
        return torch.equal(real < 0, weight < 0) and bool(abs(weight.abs().double().mean() - size) <= rounding * size)

    baked = {
        key: fingerprint(state[key])
        for key, real in old["real"].items()
        if not old["keep_real"] and key in state and was_baked_from(real.cpu(), state[key])
    }
    called = [] if old["idle"] is None else [name for name in old["selected"] if name not in old["idle"]]
    return {
        "options": {**options, "quantizer": repr(quantizer), "start": 0.0},
        "candidates": old["selected"],
        "selected": old["selected"],
        "usage": {"called": called, "trained": called, "idle": old["idle"] or [], "projected": old["centred"]},
        "real": old["real"],
        "baked": baked,
        "quantizers": {},
        "steps": 0,
        "progress": 1.0,
        "started": True,
        "averaging": None,
    }


def _settle_selection(old: dict[str, Any]) -> dict[str, Any]:
    """Version 2 knew no inputs, and left real the selected layers that its run found to be unused or untrained."""
    usage = {name: old["usage"].get(name, []) for name in ("idle", "released", "flipped", "projected")}
    real = {*usage["released"], *(name for name in usage["idle"] if f"{name}.weight" not in old["real"])}
    selected = [name for name in old["selected"] if name not in real]
    return {**old, **usage, "selected": selected, "inputs": {}, "is_checked": True}


STATE = Format("The checkpoint's Quantize or BinarizeWeights state", [_add_quantizers, _settle_selection])
