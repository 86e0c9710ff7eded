"""DataModules for image classification, and the helpers for subsets and splits."""

from lightning_utils.data.base import ImageDataModule
from lightning_utils.data.preview import show_batch
from lightning_utils.data.sets.cifar import CIFAR10DataModule, CIFAR100DataModule
from lightning_utils.data.sets.digits import DigitsDataModule
from lightning_utils.data.sets.eth80 import ETH80DataModule
from lightning_utils.data.sets.folder import ImageFolderDataModule
from lightning_utils.data.sets.mnist import MNISTDataModule
from lightning_utils.data.sets.svhn import SVHNDataModule
from lightning_utils.data.sets.tiny_imagenet import TinyImageNetDataModule
from lightning_utils.data.splits.draw import select_indices, split_indices
from lightning_utils.data.tensors import TensorDataModule, TransformedTensorDataset

__all__ = [
    "CIFAR10DataModule",
    "CIFAR100DataModule",
    "DigitsDataModule",
    "ETH80DataModule",
    "ImageDataModule",
    "ImageFolderDataModule",
    "MNISTDataModule",
    "SVHNDataModule",
    "TensorDataModule",
    "TinyImageNetDataModule",
    "TransformedTensorDataset",
    "select_indices",
    "show_batch",
    "split_indices",
]
