"""Low-bit training for any LightningModule."""

from lightning_utils.callbacks.quantize.callback import BinarizeWeights

__all__ = ["BinarizeWeights"]
