"""The callback for XNOR-Net's binary weights."""

from collections.abc import Callable
from typing import Any

from lightning_utils._common.errors import UsageError
from lightning_utils.binary import Quantizer, XNORQuantizer
from lightning_utils.binary.quantizers.xnor import GradientRule
from lightning_utils.binary.selection import Selection
from lightning_utils.binary.training.plan import Plan
from lightning_utils.callbacks.quantize.callback import Quantize

_XNOR_DEFAULTS = {"scale": True, "mean_center": True, "clamp": True, "gradient": "normalized"}


class BinarizeWeights(Quantize):
    """`Quantize` with XNOR-Net's rule for binary weights (Rastegari et al., 2016), or with another `quantizer`.

    The default rule centres the latent weights, which suits training from scratch. For a pretrained network, use
    `Quantize(weights=1)`. This callback takes a `MultiheadAttention` only if `layers` names it. The options
    that are not listed here are as for `Quantize`.

    Args:
        quantizer: A `Quantizer`, or a function from latent weights to quantized ones. By default, `XNORQuantizer`.
        scale: For the default quantizer. Multiply the signs by each filter's mean magnitude.
        mean_center: For the default quantizer. Before each step, subtract the mean over the input channels.
        clamp: For the default quantizer. Before each step, clamp the latent weights to [-1, 1].
        gradient: For the default quantizer. The factor on the gradient; see `XNORQuantizer`.

    >>> from lightning.pytorch import Trainer
    >>> from lightning_utils.binary import TernaryQuantizer
    >>> binary = Trainer(max_epochs=10, callbacks=[BinarizeWeights()])
    >>> ternary_halfway = Trainer(max_epochs=10, callbacks=[BinarizeWeights(quantizer=TernaryQuantizer(), start=0.5)])
    """

    def __init__(
        self,
        *,
        layers: str | list[str] | tuple[str, ...] | None = None,
        exclude: str | list[str] | tuple[str, ...] = (),
        binary_first: bool = False,
        binary_last: bool = False,
        scale: bool = True,
        mean_center: bool = True,
        clamp: bool = True,
        gradient: GradientRule = "normalized",
        keep_real: bool = False,
        quantizer: Quantizer | Callable | None = None,
        start: float = 0.0,
    ) -> None:
        given = {"scale": scale, "mean_center": mean_center, "clamp": clamp, "gradient": gradient}
        changed: dict[str, Any] = {name: value for name, value in given.items() if value != _XNOR_DEFAULTS[name]}
        if changed and quantizer is not None:
            options = ", ".join(f"{name}={value!r}" for name, value in changed.items())
            raise UsageError(
                f"`{options}` is for the default quantizer, and `quantizer` replaces that. Leave one of them out, "
                f"or pass `quantizer=XNORQuantizer({options})`."
            )
        selection = Selection.of(layers, exclude, binary_first, binary_last)
        self._follow(Plan.binary(selection, XNORQuantizer(**changed) if changed else quantizer, start), keep_real)
