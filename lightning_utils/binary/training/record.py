"""What stands behind baked weights: the real ones, and all else that a run needs to go on."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_utils.binary.quantizers import XNORQuantizer
from lightning_utils.binary.training.distributed import whole, write
from lightning_utils.checkpoints.formats import Format

KEY = "binarize_weights"  # in a checkpoint, beside "state_dict"
Fingerprint = tuple[int, float, float]


def fingerprint(weight: Tensor) -> Fingerprint:
    """A checksum of the signs, the norm, and the norm's tolerance. They recognise a weight also in another dtype."""
    weight = whole(weight).cpu()
    signs = zlib.crc32(np.packbits((weight < 0).numpy(), axis=None).data)
    return signs, float(weight.double().norm().nan_to_num()), max(1e-6, 2 * torch.finfo(weight.dtype).eps)


def shapes(state: Mapping[str, Any]) -> dict[str, Any]:
    """What two state dicts must have in common for one to load in the place of the other."""
    return {key: getattr(value, "shape", None) for key, value in state.items()}


@dataclass(frozen=True)
class Record:
    """The state of low-bit training, apart from any model.

    Args:
        options: The selection's options, `start`, and the quantizer as it prints.
        candidates: The names of all convolutions and Linear layers.
        selected: Those that were selected.
        usage: The fields of `Usage`.
        real: The real weights, by state-dict key.
        baked: The fingerprints of what they were baked to, by the same keys.
        quantizers: Each quantizer's state dict, by layer name.
        steps: The optimizer steps so far.
        progress: The progress at which the weights were baked, or None in a run of unknown length.
        started: Whether the run was past `start`. Before that, baked weights are the real ones.
        averaging: The state of a moving average of the quantizers, if the run keeps one.
    """

    options: dict[str, Any]
    candidates: list[str]
    selected: list[str]
    usage: dict[str, list[str]]
    real: dict[str, Tensor]
    baked: dict[str, Fingerprint]
    quantizers: dict[str, dict[str, Any]]
    steps: int
    progress: float | None
    started: bool
    averaging: dict[str, Any] | None = None

    @classmethod
    def read(cls, checkpoint: Mapping[str, Any]) -> "Record":
        stored = STATE.read({**checkpoint[KEY], "state_dict": checkpoint.get("state_dict", {})})
        return cls(**{name: stored[name] for name in cls.__annotations__})

    def stored(self) -> dict[str, Any]:
        return STATE.stamp(vars(self))

    def without_weights(self) -> "Record":
        """The selection alone, for a model with other weights."""
        return replace(self, real={}, baked={}, quantizers={}, progress=1.0, started=True, averaging=None)

    def is_baked(self, key: str, weight: Tensor) -> bool:
        """Whether `weight` is what the real one was baked to."""
        if key not in self.baked or weight.shape != self.real[key].shape:
            return False
        (signs, norm, rounding), (other_signs, other_norm, other_rounding) = self.baked[key], fingerprint(weight)
        return signs == other_signs and abs(norm - other_norm) <= max(rounding, other_rounding) * norm

    def is_real(self, key: str, weight: Tensor) -> bool:
        """Whether `weight` is the real one."""
        return key in self.real and torch.equal(self.real[key].to(weight.device, weight.dtype), whole(weight))

    def belongs_to(self, state: Mapping[str, Tensor]) -> bool:
        """Whether `state` holds these weights, baked or real."""
        return bool(self.real) and all(
            key in state and (self.is_real(key, state[key]) or self.is_baked(key, state[key])) for key in self.real
        )

    def put_real(self, state: Mapping[str, Tensor]) -> None:
        """Write the real weights into the tensors of a model's state dict."""
        for key, real in self.real.items():
            write(state[key], real)


def _add_quantizers(old: dict[str, Any]) -> dict[str, Any]:
    """Version 1 knew only XNOR-Net's rule, and recognised baked weights by applying it again."""
    options, state = dict(old["options"]), old["state_dict"]
    quantizer = XNORQuantizer(**{name: options.pop(name) for name in ("scale", "mean_center", "clamp", "gradient")})

    def was_baked_from(real: Tensor, weight: Tensor) -> bool:
        weight = whole(weight).cpu()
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


STATE = Format("The checkpoint's BinarizeWeights state", [_add_quantizers])
