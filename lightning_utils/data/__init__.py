"""DataModules for image classification, and the helpers for subsets and splits."""

from lightning_utils.data.base import ImageDataModule
from lightning_utils.data.facts import Facts
from lightning_utils.data.from_files import FileDataModule
from lightning_utils.data.preview import show_batch
from lightning_utils.data.sets.cifar import CIFAR10DataModule, CIFAR100DataModule
from lightning_utils.data.sets.datasets import DatasetDataModule
from lightning_utils.data.sets.digits import DigitsDataModule
from lightning_utils.data.sets.eth80 import ETH80DataModule
from lightning_utils.data.sets.folder import ImageFolderDataModule
from lightning_utils.data.sets.mnist import MNISTDataModule
from lightning_utils.data.sets.svhn import SVHNDataModule
from lightning_utils.data.sets.tensors import TensorDataModule
from lightning_utils.data.sets.tiny_imagenet import TinyImageNetDataModule
from lightning_utils.data.sources.contents import Contents, Samples
from lightning_utils.data.sources.files import Files
from lightning_utils.data.splits.draw import select_indices, split_indices
from lightning_utils.data.tensors import TransformedTensorDataset
from lightning_utils.data.transforms.base import BatchTransform
from lightning_utils.data.transforms.erasing import Cutout

__all__ = [
    "BatchTransform",
    "CIFAR10DataModule",
    "CIFAR100DataModule",
    "Contents",
    "Cutout",
    "DatasetDataModule",
    "DigitsDataModule",
    "ETH80DataModule",
    "Facts",
    "FileDataModule",
    "Files",
    "ImageDataModule",
    "ImageFolderDataModule",
    "MNISTDataModule",
    "SVHNDataModule",
    "Samples",
    "TensorDataModule",
    "TinyImageNetDataModule",
    "TransformedTensorDataset",
    "select_indices",
    "show_batch",
    "split_indices",
]
