"""The two fully binary networks that Xilinx published with FINN, and Yerlan Idelbayev's ResNet-20."""

import pytest
import torch
from torch import nn

import lightning_utils as lu
from lightning_utils.binary import BinaryActivation, load_packed
from tests.binary.inference.helpers import accelerated
from tests.binary.inference.strangers import Function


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
    assert "" not in fast.popcount_report  # so nothing is left to torch
    assert torch.equal(scores := fast(x), net(x))
    assert (scores.argmax(1) == labels).float().mean() > 0.75


def test_cnv_on_all_of_cifar_10(samples, whole_cifar10, cache):
    net = loaded(cnv(), samples / "weights/finn-cnv-cifar10.safetensors")
    batches = lu.CIFAR10DataModule(whole_cifar10, cache_dir=cache).test_dataloader()
    fast = accelerated(net, torch.rand(2, 3, 32, 32))
    assert sum((fast(2 * images - 1).argmax(1) == labels).sum() for images, labels in batches) == 7920


class Residual(nn.Module):
    def __init__(self, width, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(width // stride, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)

    def forward(self, x):
        out = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        out += x if out.shape == x.shape else nn.functional.pad(x[:, :, ::2, ::2], [0] * 4 + [x.shape[1] // 2] * 2)
        return out.relu()


def resnet20(samples, images):
    """At 4 / 4 bits, from pixels between 0 and 1."""
    net = nn.Sequential()
    net.conv1, net.bn1, net.relu = nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()
    for stage, (width, stride) in enumerate([(16, 1), (32, 2), (64, 2)], 1):
        net.add_module(f"layer{stage}", nn.Sequential(*[Residual(width, each) for each in (stride, 1, 1)]))
    net.pool = Function(lambda x: nn.functional.avg_pool2d(x, x.size()[3]).view(x.size(0), -1))
    net.linear = nn.Linear(64, 10)
    if not (path := samples / "weights/resnet20-cifar10.safetensors").exists():
        pytest.skip(f"there is no {path}")
    lu.checkpoints.load_weights(net, path)
    model = lu.ImageClassifier(net, 10, mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])
    return lu.binary.quantize(model, [images], weights=4, activations=4, verbose=False)


@pytest.mark.filterwarnings("ignore:.*not the official")
def test_resnet_20_at_four_bits(samples, cache):
    images, labels = next(iter(lu.CIFAR10DataModule(samples, cache_dir=cache, batch_size=400).test_dataloader()))
    fast = accelerated(small := resnet20(samples, images[200:]), images[:1])
    assert list(fast.popcount_report.values()).count("integers: 4 / 4 bits") == 18
    assert "" not in fast.popcount_report
    predictions = fast(images[:200]).argmax(1)
    assert (predictions != small(images[:200]).argmax(1)).sum() <= 6
    assert (predictions == labels[:200]).float().mean() > 0.82
