"""Low-bit training for any LightningModule."""

from lightning_utils.callbacks.binarize.callback import BinarizeWeights

__all__ = ["BinarizeWeights"]
