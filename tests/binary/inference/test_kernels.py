"""Each kernel that this CPU can run gives torch's integer sums, and so the portable kernel's."""

import random

import pytest
import torch
from torch import nn

from lightning_utils.binary import binarized
from lightning_utils.binary.inference.kernels import machine
from lightning_utils.binary.inference.kernels.products import Tables
from lightning_utils.binary.inference.layers import PopcountLayer
from tests.binary.inference.helpers import accelerated, assert_same_scores, fused, signs
from tests.binary.inference.strangers import BLOCKS, ResNet, with_statistics
from tests.helpers import assert_identical, python


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_integer_sums_are_exact(kernel, three_parts):
    pick = random.Random(kernel).choice
    for _ in range(25):
        inputs, padding = pick([1, 3, 31, 32, 33, 64, 70, 130, 530]), pick([0, 1, 3, (2, 0), "same", "valid"])
        options = {
            "padding": padding,
            "dilation": pick([1, 1, 2]),
            "padding_mode": pick(["zeros"] * 3 + ["reflect", "circular", "replicate"]),
        }
        stride = 1 if padding == "same" else pick([1, 2, (3, 1)])
        layer = nn.Conv2d(inputs, pick([5, 16, 17, 50, 290]), pick([2, 3, (1, 4), 5]), stride, bias=False, **options)
        with binarized(layer, layers="", scale=False):
            fast = accelerated(layer, signs(1, inputs, 9, 9))
            assert isinstance(fast, PopcountLayer)
            for x in (signs(3, inputs, 11, 10), signs(inputs, 9, 12), signs(0, inputs, 9, 9)):
                assert_identical(fast(x), layer(x).detach())
            x = torch.randn(2, inputs, 9, 9)  # not what the example promised
            torch.testing.assert_close(fast(x), layer(x), atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize("inputs", [2, 252, 264, 992, 1000, 8 * Tables.LONGEST, 8 * Tables.LONGEST + 8])
def test_no_count_overflows_where_all_bits_differ(inputs, kernel):
    layer = nn.Linear(inputs, 37, bias=False)
    layer.weight.data = signs(37, inputs)
    x = torch.cat([layer.weight.data[:2], -layer.weight.data[:2], -layer.weight.data[[0, 0, 36]]])[None]
    assert_identical(accelerated(layer, x)(x), layer(x).detach())


@pytest.mark.parametrize(
    "sign",
    [lambda x: torch.where(x > 0, 1.0, -1.0), lambda x: torch.where(x >= 0, 1.0, -1.0), torch.sign],
    ids=["-1", "+1", "0"],
)
def test_each_kind_of_sign_at_exactly_zero(sign, kernel):
    class Signed(nn.Linear):
        def forward(self, x):
            return super().forward(sign(x))

    net, x = nn.Sequential(Signed(40, 5, bias=False)), torch.randint(-1, 2, (6, 40)).float()
    net[0].weight.data = signs(5, 40)
    assert_identical(fused(net, signs(2, 40) / 2)(x), net(x).detach())


@pytest.mark.parametrize("block", BLOCKS)
def test_fused_steps_equal_the_portable_ones(block, kernel, three_parts, monkeypatch):
    net, x = with_statistics(ResNet(block, (12, 24), 1)), torch.rand(3, 3, 9, 9)
    result = fused(net, x)(x)
    monkeypatch.setenv(machine.SETTING, "portable")
    assert_same_scores(result, fused(net, x)(x))
    assert_same_scores(result, net(x))


def test_the_kernel_follows_the_cpus_features(monkeypatch):
    for triple, features, expected in (
        ("x86_64-pc-windows-msvc", machine.MACHINES[0].features, "avx512-popcount"),
        ("x86_64-unknown-linux-gnu", ("avx2", "fma", "bmi2", "popcnt", "avx512f"), "avx2"),
        ("x86_64-unknown-linux-gnu", ("avx", "popcnt"), "portable"),
        ("arm64-apple-darwin", ("neon",), "portable"),
    ):
        monkeypatch.setattr(machine.binding, "get_process_triple", triple.__str__)
        monkeypatch.setattr(machine.binding, "get_host_cpu_features", dict.fromkeys(features, True).copy)
        assert next(iter(machine.available.__wrapped__())) == expected
    monkeypatch.undo()
    monkeypatch.setenv(machine.SETTING, "avx")
    with pytest.raises(ValueError, match="runs only .*portable"):
        machine.chosen()


def test_real_threads():
    result = python("""
import torch
from tests.binary.inference.test_kernels import *
net, x = with_statistics(ResNet(BLOCKS[1], (64, 128), 1)), torch.rand(5, 3, 20, 20)
fast = accelerated(net, x)
alone = fast(x)
torch.set_num_threads(3)
torch.testing.assert_close(fast(x), alone)
""")
    assert result.returncode == 0, result.stderr
