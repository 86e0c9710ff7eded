"""Each kernel that this CPU can run gives torch's integer sums, and the same bits as every other."""

import copy
import random

import pytest
import torch
from torch import nn

from lightning_utils.binary import binarized
from lightning_utils.binary.inference import ops, target
from lightning_utils.binary.inference.engine import compiled
from lightning_utils.binary.inference.kernels import products
from lightning_utils.binary.inference.schedule import lower
from lightning_utils.scheme.levels import SIGNS, TERNARY
from tests.binary.inference.helpers import accelerated, assert_same_scores, fused, network_of, signs, with_integers
from tests.binary.inference.strangers import BLOCKS, Function, ResNet, with_statistics
from tests.helpers import assert_identical, python

WEIGHTS = [SIGNS, SIGNS, TERNARY, range(-3, 4, 2), range(-2, 2), range(-8, 8), range(-128, 128), range(-255, 256, 2)]
INPUTS = [range(16), range(-3, 13), range(4), range(-128, 128), range(256), range(2, 9), range(-20, 44)]


def drawn_convolution(pick):
    inputs, outputs = pick([1, 3, 16, 31, 33, 64, 70, 130, 530]), pick([5, 16, 17, 50, 96, 290])
    inputs, outputs, groups = pick([(inputs, outputs, 1)] * 5 + [(inputs, inputs, inputs), (3 * 7, 3 * outputs, 3)])
    padding = pick([0, 1, 3, (2, 0), "same", "valid"])
    stride, mode = (
        1 if padding == "same" else pick([1, 2, (3, 1)]),
        pick(["zeros"] * 3 + ["reflect", "circular", "replicate"]),
    )
    return nn.Conv2d(
        inputs, outputs, pick([1, 2, 3, 3, (1, 4), 5]), stride, padding, pick([1, 1, 2]), groups, False, mode
    )


def exactly(layer, x):
    return copy.deepcopy(layer).double()(x.double()).float()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_sums_of_signs_are_exact(kernel, three_parts):
    pick = random.Random(kernel).choice
    for _ in range(12):
        layer = with_integers(drawn_convolution(pick), pick([SIGNS] * 4 + WEIGHTS))
        network = fused(layer, signs(1, inputs := layer.in_channels, 9, 9), band_size=pick([1, 2**14, 2**20]))
        for x in (signs(3, inputs, 11, 10), signs(1, inputs, 9, 12), signs(0, inputs, 9, 9)):
            assert_identical(network(x), exactly(layer, x))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_sums_of_integers_are_exact(kernel, three_parts):
    pick = random.Random(kernel).choice
    for _ in range(24):
        layer = with_integers(drawn_convolution(pick), pick(WEIGHTS), levels := pick(INPUTS))
        shapes = [(pick([2, 3, 6]), layer.in_channels, 11, 10), (1, layer.in_channels, 9, 12)]
        first, second = (
            torch.randint(2 * levels[0] - 4, 2 * levels[-1] + 4, shape) / 2 for shape in shapes
        )  # with ties
        network = fused(layer, first, band_size=pick([1, 2**14, 2**20]))
        assert_identical([network(first), network(second)], [exactly(layer, first), exactly(layer, second)])


@pytest.mark.parametrize("inputs", [2, 264, 1000, 32767, 32768])
def test_no_count_overflows_where_all_bits_differ(inputs, kernel):
    layer = with_integers(nn.Linear(inputs, 37, bias=False), SIGNS)
    x = torch.cat([layer.weight[:2], -layer.weight[:2], -layer.weight[[0, 0, 36]]])[None]
    assert_identical(fused(layer, x)(x), layer(x))


@pytest.mark.parametrize("inputs", [range(16), range(128), range(256)])
@pytest.mark.parametrize("weights", [SIGNS, range(-2, 2), range(-8, 8), range(-64, 64), range(-128, 128)])
def test_nothing_saturates_at_the_largest_values(weights, inputs, kernel):
    layer = with_integers(nn.Linear(9000, 130, bias=False), weights, inputs)
    layer.weight[0], layer.weight[1] = weights[0], weights[-1]
    x = torch.full((2, 9000), 300.0)
    assert_identical(fused(layer, x)(x), exactly(layer, x))


def test_sums_that_could_exceed_32_bits_are_computed_in_float():
    layer = with_integers(nn.Linear(70_000, 2, bias=False), range(-128, 128), range(256))
    layer.weight[0], x = -128, torch.full((1, 70_000), 255.0)
    torch.testing.assert_close(fused(layer, x)(x), exactly(layer, x), rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    ("name", "weights", "inputs", "product"),
    [
        ("avx2", SIGNS, range(16), "Tables"),
        ("avx2", TERNARY, range(16), "Tables"),
        ("avx2", SIGNS, range(256), "Tables"),
        ("avx2", range(-8, 8), range(16), "SmallBytes"),
        ("avx2", range(-64, 64), range(256), "PairedBytes"),
        ("avx2", range(-128, 128), range(256), "Shorts"),
        ("avx512-popcount", SIGNS, range(16), "WideTables"),
        ("avx512-vnni", range(-128, 128), range(256), "DotBytes"),
        ("portable", SIGNS, range(16), "Shorts"),
    ],
)
def test_the_product_follows_the_widths_and_the_target(name, weights, inputs, product):
    network = network_of(with_integers(nn.Conv2d(8, 16, 3), weights, inputs), torch.rand(1, 8, 5, 5))
    schedule = lower(network, [(1, 8, 5, 5)], next(each for each in target.TARGETS if each.name == name))
    assert isinstance(used := schedule.calls[-1].kernel.product, products.Product)
    assert type(used).__name__ == product


@pytest.mark.parametrize(
    "sign",
    [lambda x: torch.where(x > 0, 1.0, -1.0), lambda x: torch.where(x >= 0, 1.0, -1.0), torch.sign],
    ids=["-1", "+1", "0"],
)
@pytest.mark.parametrize("weights", [SIGNS, TERNARY])
def test_each_kind_of_sign_at_exactly_zero(sign, weights, kernel):
    net = nn.Sequential(Function(sign), with_integers(nn.Linear(40, 5, bias=False), weights))
    x = torch.cat([torch.randint(-1, 2, (3, 40)), signs(2, 40), torch.zeros(1, 40)])
    assert_identical(fused(net, signs(2, 40) / 2)(x), net(x))


@pytest.mark.parametrize("name", ops.CURVES)
def test_curves_are_torchs_and_the_same_on_every_target(name):
    x = torch.cat(
        [torch.linspace(-12, 12, 3590), torch.tensor([0, 1e-20, -90, 90, 1e4, -1e4, 1e9, -1e9, 3, torch.nan])]
    )
    network = network_of(Function(ops.CURVES[name]), x := x.view(100, 36))
    first, *others = (compiled(network, each)(x) for each in target.available().values())
    torch.testing.assert_close(first, ops.CURVES[name](x.double()).float(), rtol=1e-6, atol=2e-6, equal_nan=True)
    assert_identical([each.nan_to_num() for each in others], [first.nan_to_num()] * len(others))


@pytest.mark.parametrize("block", BLOCKS)
def test_real_layers_and_means_give_the_same_bits_on_every_target(block, three_parts):
    net, x = with_statistics(ResNet(block, (12, 24), 1)), torch.rand(3, 3, 9, 9)
    first, *others = (fused(net, x, name)(x) for name in target.available())
    assert_identical(others, [first] * len(others))
    assert_same_scores(first, net(x))


def test_the_workspace_is_planned_by_lifetimes():
    """Two maps of nibbles are alive at a time, and the map before the pooling is never stored."""
    layers = [with_integers(nn.Conv2d(16, 16, 3, padding=1), SIGNS, range(16)) for _ in range(5)]
    network = network_of(nn.Sequential(*layers, nn.MaxPool2d(2)), torch.rand(1, 16, 8, 8))
    schedule = lower(network, [(1, 16, 8, 8)], target.TARGETS[-1])
    assert schedule.workspace_size == 2 * 16 * 8 * 8 // 2 + schedule.calls[1].fields["scratch_size"]


def test_the_kernel_follows_the_cpus_features(monkeypatch):
    for triple, features, expected in (
        ("x86_64-pc-windows-msvc", target.TARGETS[0].features, "avx512-popcount"),
        ("x86_64-unknown-linux-gnu", ("avx2", "fma", "bmi2", "popcnt", "avx512f"), "avx2"),
        ("x86_64-unknown-linux-gnu", ("avx", "popcnt"), "portable"),
        ("arm64-apple-darwin", (), "neon"),
        ("riscv64-unknown-linux-gnu", (), "portable"),
    ):
        monkeypatch.setattr(target.binding, "get_process_triple", triple.__str__)
        monkeypatch.setattr(target.binding, "get_host_cpu_features", dict.fromkeys(features, True).copy)
        assert next(iter(target.available.__wrapped__())) == expected
    monkeypatch.undo()
    monkeypatch.setenv(target.SETTING, "avx")
    with pytest.raises(ValueError, match="runs only .*portable"), binarized(nn.Linear(8, 4), layers="*") as layer:
        accelerated(layer, signs(1, 8))


def test_real_threads():
    result = python("""
import torch
from tests.binary.inference.test_kernels import *
net, x = with_statistics(ResNet(BLOCKS[1], (64, 128), 1)), torch.rand(6, 3, 40, 40)
fast = accelerated(net, x)
alone = fast(x)
torch.set_num_threads(3)
assert_identical([fast(x), fast(x[:5]), fast(x[:1])], [alone, alone[:5], alone[:1]])
""")
    assert result.returncode == 0, result.stderr
