"""DataModules, low-bit training, metrics, checkpoints and attacks for PyTorch Lightning."""

from lightning_utils import objectives  # noqa: F401
from lightning_utils._common.errors import UsageError, UsageWarning
from lightning_utils._common.version import __version__ as __version__
from lightning_utils.callbacks import (
    AdversarialEvaluation,
    BinarizeWeights,
    ConfusionReport,
    Quantize,
    TeeOutput,
    TemplateCheckpoint,
    WeightStatistics,
)
from lightning_utils.checkpoints import CheckpointPath
from lightning_utils.classifier import ImageClassifier, load_model
from lightning_utils.data import (
    CIFAR10DataModule,
    CIFAR100DataModule,
    DatasetDataModule,
    DigitsDataModule,
    ETH80DataModule,
    ImageDataModule,
    ImageFolderDataModule,
    MNISTDataModule,
    SVHNDataModule,
    TensorDataModule,
    TinyImageNetDataModule,
)
from lightning_utils.metrics import ConfusionPrecision, ConfusionRecall, TopKAccuracy

__all__ = [
    "AdversarialEvaluation",
    "BinarizeWeights",
    "CIFAR10DataModule",
    "CIFAR100DataModule",
    "CheckpointPath",
    "ConfusionPrecision",
    "ConfusionRecall",
    "ConfusionReport",
    "DatasetDataModule",
    "DigitsDataModule",
    "ETH80DataModule",
    "ImageClassifier",
    "ImageDataModule",
    "ImageFolderDataModule",
    "MNISTDataModule",
    "Quantize",
    "SVHNDataModule",
    "TeeOutput",
    "TemplateCheckpoint",
    "TensorDataModule",
    "TinyImageNetDataModule",
    "TopKAccuracy",
    "UsageError",
    "UsageWarning",
    "WeightStatistics",
    "load_model",
]
