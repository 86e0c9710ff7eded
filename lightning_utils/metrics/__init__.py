"""Top-k accuracy and pooled precision and recall, as fractions."""

from lightning_utils.metrics.confusion import ConfusionPrecision, ConfusionRecall, confusion_precision_recall
from lightning_utils.metrics.topk import TopKAccuracy, topk_accuracy

__all__ = ["ConfusionPrecision", "ConfusionRecall", "TopKAccuracy", "confusion_precision_recall", "topk_accuracy"]
