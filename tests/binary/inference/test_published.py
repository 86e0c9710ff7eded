"""The two fully binary networks that Xilinx published with FINN."""

import pytest
import torch
from torch import nn

import lightning_utils as lu
from lightning_utils.binary import BinaryActivation, load_packed
from tests.binary.inference.helpers import accelerated


def joined(*stages):
    """With a sign between each stage and the next."""
    return nn.Sequential(*[layer for stage in stages for layer in (BinaryActivation(), *stage)][1:]).eval()


def lfc():
    return joined(*([nn.Linear(*sizes)] for sizes in [(832, 1024), (1024, 1024), (1024, 1024), (1024, 10)]))


def cnv():
    widths, extras = [3, 64, 64, 128, 128, 256, 256], {1: [nn.MaxPool2d(2)], 3: [nn.MaxPool2d(2)], 5: [nn.Flatten()]}
    convolutions = ([nn.Conv2d(*widths[i : i + 2], 3), *extras.get(i, [])] for i in range(6))
    return joined(*convolutions, [nn.Linear(256, 512)], [nn.Linear(512, 512)], [nn.Linear(512, 10)])


def loaded(net, path):
    if not path.exists():
        pytest.skip(f"there is no {path}")
    load_packed(net, path)
    return net.requires_grad_(False)


def test_lfc_on_mnist(samples, cache):
    net = loaded(lfc(), samples / "weights/finn-lfc-mnist.safetensors")
    images, labels = next(iter(lu.MNISTDataModule(samples, cache_dir=cache, batch_size=10_000).test_dataloader()))
    x = nn.functional.pad(torch.where(images.flatten(1) > 0.5, 1.0, -1.0), (0, 48), value=-1)
    fast = accelerated(net, x[:2])
    assert set(fast.popcount_report.values()) == {"popcount"}
    assert torch.equal(scores := fast(x), net(x))
    assert (scores.argmax(1) == labels).sum() == 9834


@pytest.mark.filterwarnings("ignore:.*not the official")
def test_cnv_on_cifar_10(samples, cache):
    net = loaded(cnv(), samples / "weights/finn-cnv-cifar10.safetensors")
    images, labels = next(iter(lu.CIFAR10DataModule(samples, cache_dir=cache, batch_size=500).test_dataloader()))
    fast = accelerated(net, (x := 2 * images - 1)[:2])
    assert list(fast.popcount_report.values()).count("popcount") == 8
    assert torch.equal(scores := fast(x), net(x))
    assert (scores.argmax(1) == labels).float().mean() > 0.75


def test_cnv_on_all_of_cifar_10(samples, whole_cifar10, cache):
    net = loaded(cnv(), samples / "weights/finn-cnv-cifar10.safetensors")
    batches = lu.CIFAR10DataModule(whole_cifar10, cache_dir=cache).test_dataloader()
    fast = accelerated(net, torch.rand(2, 3, 32, 32))
    assert sum((fast(2 * images - 1).argmax(1) == labels).sum() for images, labels in batches) == 7920
