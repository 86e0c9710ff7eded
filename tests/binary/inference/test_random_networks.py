"""Drawn networks against the float model. All their values are small multiples of a power of two, which float32 holds
exactly. So both models must agree to the last bit, also where a value meets a sign's threshold.
"""

import math
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

from lightning_utils.binary.inference import target
from lightning_utils.scheme import levels
from tests.binary.inference.helpers import accelerated, network_of, with_integers
from tests.binary.inference.strangers import SIGNS
from tests.helpers import assert_identical


def among(values, *shape):
    return torch.tensor(values)[torch.randint(len(values), shape)]


def norm(channels):
    layer = nn.BatchNorm2d(channels, eps=0.25)
    layer.running_var.fill_(3.75)
    layer.weight.data = among([-2, -1, 0, 1, 1, 2.0], channels)
    layer.bias.data, layer.running_mean = (among([-1.25, 0, 0.25, 2], channels) for _ in range(2))
    return layer


def activation(pick, channels):
    prelu = nn.PReLU(channels)
    prelu.weight.data = among([-1, 0, 0.5, 2], channels)
    return pick([prelu, nn.Hardtanh(-2, 3, inplace=True), nn.ReLU(), nn.Identity(), nn.Identity(), norm(channels)])


class Block(nn.Module):
    def __init__(self, pick, inputs):
        super().__init__()
        self.outputs, size, self.stride = inputs + pick([0, 0, 0, 3, 24]), pick([1, 3, 3, 5]), pick([1, 1, 1, 2])
        self.before, self.sign = pick([norm(inputs), nn.Identity()]), pick(list(SIGNS.values()))[0]
        self.shift = nn.Parameter(among([-0.5, 0.5] * pick([1, 9]) + [2**-12] * 2, inputs, 1, 1) + pick([0, 2**-13]))
        dilation, mode = pick([1, 1, 2]), pick(["zeros", "zeros", "replicate"])
        groups = pick([1, 1, 1, math.gcd(inputs, self.outputs), math.gcd(inputs, self.outputs, 2)])
        self.conv = nn.Conv2d(
            inputs, self.outputs, size, self.stride, size // 2 * dilation, dilation, groups, True, mode
        )
        weights = pick([levels.SIGNS] * 3 + [levels.TERNARY, range(-3, 4, 2), range(-8, 8)])
        rounded = pick([None, None, range(16), range(-3, 13), range(4), range(-100, 156)])
        with_integers(self.conv, weights, rounded, among([0.5, 1], self.outputs), step=pick([0.25, 2.0]))
        self.sign = self.sign if rounded is None else nn.Identity()
        self.conv.bias.data = among([-1, 0, 0.5], self.outputs)
        self.after, self.last = activation(pick, self.outputs), activation(pick, self.outputs)
        self.projection = nn.Conv2d(inputs, self.outputs, 1, self.stride, bias=False)
        self.projection.weight.data = among([-1.0, 1] + [0] * inputs, self.outputs, inputs, 1, 1)
        self.shortcut = pick([None, self.project, self.pool_and_pad, self.pool_and_pad])
        self.thin = pick([lambda x: x[:, :, ::2, ::2], nn.AvgPool2d(2, ceil_mode=True), nn.MaxPool2d(3, 2, 1)])
        self.joins = pick([False] * 5 + [True])
        self.pool = pick([nn.Identity()] * 4 + [nn.MaxPool2d(2, ceil_mode=True), nn.MaxPool2d(3, 1, 1)])

    def project(self, x):
        return self.projection(x)

    def pool_and_pad(self, x):
        x = self.thin(x) if self.stride > 1 else x
        extra = self.outputs - x.shape[1]
        return functional.pad(x, (0, 0, 0, 0, extra // 3, extra - extra // 3)) if extra else x

    def forward(self, x):
        out = self.after(self.conv(self.sign(self.before(x) + self.shift)))
        if self.shortcut is not None:
            out += self.shortcut(x)
        out = self.pool(self.last(out))
        return (
            torch.cat([out, out.clamp(-2, 2) * out.amax((2, 3), keepdim=True).mul(2**20).clamp(0, 1)], 1)
            if self.joins
            else out
        )


class Drawn(nn.Module):
    def __init__(self, pick):
        super().__init__()
        self.channels = channels = pick([2, 8, 19, 32])
        self.blocks = nn.ModuleList()
        for _ in range(pick([1, 2, 3])):
            self.blocks.append(Block(pick, channels))
            channels = self.blocks[-1].outputs * (1 + self.blocks[-1].joins)
        self.also_returned = pick(range(len(self.blocks)))

    def forward(self, x):
        maps = [x := block(x) for block in self.blocks]
        return {"last": x, "other": maps[self.also_returned], "pooled": x.amax((2, 3))}


@pytest.mark.parametrize("seed", range(24))
def test_a_drawn_network(seed, three_parts, monkeypatch):
    torch.manual_seed(seed)
    pick, layouts = random.Random(seed).choice, [torch.contiguous_format, torch.channels_last]
    monkeypatch.setenv(target.SETTING, pick(list(target.available())))
    net = Drawn(pick).to(memory_format=pick(layouts)).eval().requires_grad_(False)
    fast = accelerated(net, among([-2, -0.25, 0.25, 1], 2, net.channels, 18, 18))
    assert not any("not fused" in outcome for outcome in fast.popcount_report.values())
    assert not any(outcome.startswith("float") for name, outcome in fast.popcount_report.items() if ".conv" in name)
    for layout in layouts:
        x = among([-2, -0.5, 0, 0.25, 0.5, 1], pick([1, 2, 5]), net.channels, pick([1, 7, 12]), pick([2, 9, 16]))
        given = (x := x.contiguous(memory_format=layout)).clone()
        result, expected = fast(x), net(x)
        assert_identical(result, expected)
        assert_identical(x, given)
        assert_identical(network_of(net, x)(x), expected)  # the reference interpreter
        assert len(fast.forward.traces) == fast.forward.tries + 1
        if min(expected["last"].shape[2:]) > 1:
            assert result["last"].is_contiguous() == expected["last"].is_contiguous()
