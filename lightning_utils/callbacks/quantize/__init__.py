"""Low-bit training for any LightningModule."""

from lightning_utils.callbacks.quantize.binarize import BinarizeWeights
from lightning_utils.callbacks.quantize.callback import Quantize

__all__ = ["BinarizeWeights", "Quantize"]
