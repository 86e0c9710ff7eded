"""Splits, order and default augmentation are those of 0.1.0, from which `draws-0.1.json` was written."""

import hashlib
import json

import numpy as np
import pytest
import torch
from lightning.pytorch import seed_everything
from torchvision import transforms

import lightning_utils as lu
from tests.data import formats
from tests.helpers import STORED

pytestmark = pytest.mark.filterwarnings("ignore:.*not the official")
FLIP = transforms.Compose([transforms.RandomHorizontalFlip(), transforms.ToTensor()])
CASES = {
    "cifar10": lambda: lu.CIFAR10DataModule(formats.write("d", formats.cifar10()), batch_size=32),
    "cifar10, subset": lambda: lu.CIFAR10DataModule(
        formats.write("d", formats.cifar10("png")), classes=[7, 2, 5], train_size=20, val_size=9, test_size=5, seed=3
    ),
    "cifar10, per image": lambda: lu.CIFAR10DataModule(formats.write("d", formats.cifar10()), train_transforms=FLIP),
    "cifar100": lambda: lu.CIFAR100DataModule(formats.write("d", formats.cifar100()), val_split=7, batch_size=16),
    "mnist": lambda: lu.MNISTDataModule(formats.write("d", formats.mnist()), train_size=33, stratified=False),
    "svhn": lambda: lu.SVHNDataModule(formats.write("d", formats.svhn()), val_split=0.25, drop_last=True, batch_size=7),
    "eth80": lambda: lu.ETH80DataModule(formats.write("d", formats.eth80()), image_size=16),
    "eth80, by image": lambda: lu.ETH80DataModule(formats.write("d", formats.eth80()), image_size=16, split_by="image"),
    "folder": lambda: lu.ImageFolderDataModule(formats.write("d", formats.class_folders()), image_size=16),
    "tensors": lambda: lu.TensorDataModule(formats.noise(90, 5, 5), np.arange(90) % 7, test_split=11),
}


def digest(tensors):
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()[:16]


def draws(data):
    seed_everything(5, verbose=False)
    loader = data.train_dataloader()
    found = {
        split: digest([torch.tensor(getattr(data, f"dataset_{split}").rows)]) for split in ("train", "val", "test")
    }
    for epoch in range(2):
        found[f"epoch {epoch}"] = digest(tensor for batch in loader for tensor in batch)
    return {**found, "items": digest(data.dataset_train[index][0] for index in range(4))}


@pytest.mark.parametrize("case", CASES)
def test_the_draws_are_the_released_ones(case):
    assert draws(CASES[case]()) == json.loads((STORED / "draws-0.1.json").read_text())[case]
