"""Quantized networks of ours and of torchvision run with nothing left to torch."""

from functools import partial

import pytest
import torch
import torchvision
from torch import nn

import lightning_utils as lu
from lightning_utils import models
from lightning_utils.binary import quantize
from lightning_utils.binary.inference.engine import compiled
from tests.binary.inference.helpers import accelerated, network_of, steps_of
from tests.binary.inference.strangers import Function


class Gated(nn.Module):
    """Squeeze and excitation, written with Linear layers, and a concatenation."""

    def __init__(self):
        super().__init__()
        self.stem, self.conv, self.head = nn.Conv2d(3, 12, 3), nn.Conv2d(12, 12, 3, groups=3), nn.Linear(24, 10)
        self.gate = nn.Sequential(nn.Linear(12, 6), nn.SiLU(), nn.Linear(6, 12), nn.Sigmoid())

    def forward(self, x):
        x = nn.functional.hardswish(self.conv(self.stem(x)))
        batch, channels, _, _ = x.size()
        gated = x * self.gate(x.mean((2, 3))).view(batch, channels, 1, 1).expand_as(x)
        return self.head(torch.cat([x, gated], dim=1).amax((2, 3)))


NETWORKS = {
    "ConvNet": (partial(models.ConvNet, in_channels=3, width=8), 8, 8),
    "CompactNet": (partial(models.CompactNet, widths=(16, 16, 16)), 1, 4),
    "PreActResNet": (models.PreActResNet, 2, 4),
    "WideResNet": (partial(models.WideResNet, 10, 1), 4, 4),
    "XNORNet": (partial(models.XNORNet, width=8), 1, None),
    "BinaryResNet": (models.BinaryResNet, 1, None),
    "resnet18": (partial(torchvision.models.resnet18, num_classes=10), 1, 4),
    "mobilenet_v2": (partial(torchvision.models.mobilenet_v2, num_classes=10, width_mult=0.25), 4, 8),
    "gated": (Gated, 3, 5),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_nothing_is_left_to_torch(name):
    """One code at an edge changes all later ones a little, so only some images agree to rounding."""
    make, weights, activations = NETWORKS[name]
    model, x = lu.ImageClassifier(make(), 10, mean=[0.5] * 3, std=[0.2] * 3), torch.rand(8, 3, 32, 32)
    small = quantize(model, [x], weights=weights, activations=activations, verbose=False)
    network = network_of(small, x[:1])
    assert network.left_to_torch == []
    assert sum(bool(step.conv and step.conv.integers) for step in steps_of(network)) >= 2
    engine = compiled(network)
    assert len(engine.nodes) == 1
    for expected in (small(x), network(x)):
        errors = (engine(x) - expected).abs().amax(1) / expected.std()
        assert errors.min() < 1e-4
        assert errors.mean() < 0.2


def test_the_report_names_the_bits_and_what_is_left():
    net = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 3), Function(torch.exp))
    small = quantize(net, [x := torch.randn(4, 5, 8)], weights={"1": 2, "3": 8}, activations=4, verbose=False)
    fast = accelerated(small, x[:1, :2])
    torch.testing.assert_close(fast(x), small(x))
    assert [fast.popcount_report[name] for name in "13"] == ["integers: 2 / 4 bits", "integers: 8 / 4 bits"]
    assert fast.popcount_report[""].startswith("left to torch: reshape")
    assert "layer_norm, exp" in fast.popcount_report[""]
