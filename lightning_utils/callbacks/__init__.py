"""Callbacks that work on any LightningModule."""

from lightning_utils.callbacks.checkpoint import TemplateCheckpoint
from lightning_utils.callbacks.confusion import ConfusionReport
from lightning_utils.callbacks.quantize import BinarizeWeights, Quantize
from lightning_utils.callbacks.robustness import AdversarialEvaluation
from lightning_utils.callbacks.statistics import WeightStatistics
from lightning_utils.callbacks.tee import TeeOutput

__all__ = [
    "AdversarialEvaluation",
    "BinarizeWeights",
    "ConfusionReport",
    "Quantize",
    "TeeOutput",
    "TemplateCheckpoint",
    "WeightStatistics",
]
