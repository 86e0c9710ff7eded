import pickle
import random

import pytest
import torch
from torch import nn

from lightning_utils.binary import BinaryActivation, TernaryQuantizer, accelerate, binarized
from lightning_utils.binary.inference.layers import PopcountLayer
from lightning_utils.models import XNORNet
from tests.helpers import assert_identical, python, small_net, snapshot


def signs(*shape):
    return torch.randint(2, shape) * 2.0 - 1


@pytest.fixture(params=[1, 2])
def threads(request):
    torch.set_num_threads(request.param)
    yield request.param
    assert torch.get_num_threads() == request.param
    torch.set_num_threads(1)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_integer_sums_are_exact(threads):
    pick = random.Random(0).choice
    for _ in range(60):
        inputs, padding = pick([1, 3, 31, 32, 33, 64, 70, 130, 530]), pick([0, 1, 3, (2, 0), "same", "valid"])
        options = {
            "padding": padding,
            "dilation": pick([1, 1, 2]),
            "padding_mode": pick(["zeros"] * 3 + ["reflect", "circular"]),
        }
        stride = 1 if padding == "same" else pick([1, 2, (3, 1)])
        layer = nn.Conv2d(inputs, pick([5, 16, 17, 50]), pick([2, 3, (1, 4), 5]), stride, bias=False, **options)
        with binarized(layer, layers="", scale=False):
            fast = accelerate(layer, signs(1, inputs, 9, 9), verbose=False)
            assert isinstance(fast, PopcountLayer)
            for x in (signs(3, inputs, 11, 10), signs(inputs, 9, 12), signs(0, inputs, 9, 9)):
                assert_identical(fast(x), layer(x).detach())
            x = torch.randn(2, inputs, 9, 9)  # not what the example promised
            torch.testing.assert_close(fast(x), layer(x), atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize("inputs", [2, 100, *(256 * rounds for rounds in (2, 3, 62, 63, 64, 65)), 40_000])
def test_linear_layers_at_the_extremes(inputs, threads):
    layer = nn.Linear(inputs, 37, bias=False)
    layer.weight.data = signs(37, inputs)
    x = torch.cat([layer.weight.data[:2], -layer.weight.data[:2]])[None]
    assert_identical(accelerate(layer, x, verbose=False)(x), layer(x).detach())


def test_the_portable_kernel(monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBA_CPU_NAME", "generic")  # no vector instructions beyond the baseline
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    calls = "test_linear_layers_at_the_extremes(40_000, 1); test_integer_sums_are_exact(1)"
    result = python(f"from tests.binary.test_inference import *; {calls}")
    assert result.returncode == 0, result.stderr


def with_statistics(model):
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
            for values in (norm.weight, norm.bias, norm.running_mean):
                values.data.normal_(0, 0.5)
            norm.weight.data[0] = 0
    return model.eval()


@pytest.mark.parametrize("size", [8, 13])
def test_xnor_net(size, threads, capsys):
    with binarized(with_statistics(XNORNet(width=20))) as net:
        before, x = snapshot(net), torch.rand(5, 3, size, size)
        fast = accelerate(net, torch.rand(1, 3, 16, 16))
        torch.testing.assert_close(pickle.loads(pickle.dumps(fast))(x), net(x))
        assert_identical(snapshot(net), before)
    assert not any(isinstance(module, BinaryActivation | nn.BatchNorm2d | nn.MaxPool2d) for module in fast.features)
    assert capsys.readouterr().out.count("popcount") == 5
    assert fast.popcount_report["features.0"] == "float: its weights are not binary"


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.conv = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, padding=1)
        self.grouped, self.real_input = nn.Conv2d(8, 8, 1, groups=2), nn.Conv2d(8, 8, 1)
        self.sliced = nn.Sequential(nn.BatchNorm2d(8), BinaryActivation(), nn.Conv2d(8, 8, 1))
        self.pooled = nn.Sequential(
            BinaryActivation(),
            nn.Conv2d(8, 8, 1),
            nn.MaxPool2d(2),
            BinaryActivation(),
            nn.Conv2d(8, 8, 1),
            nn.MaxPool2d(3, 1, 1),
        )
        self.head = nn.Sequential(nn.BatchNorm1d(32), BinaryActivation(), nn.Linear(32, 4))

    def forward(self, x):
        x = self.stem(x).sign()
        x = self.real_input(x + self.conv(x) + self.grouped(x))
        x = self.pooled(self.sliced(x) + self.sliced[0](x))
        return self.head(x.view(-1, self.head[2].in_features))


def test_a_users_own_model():
    with binarized(with_statistics(Own()), binary_last=True) as net:
        x = torch.randn(6, 3, 7, 7)
        fast = accelerate(net, x[:2], verbose=False)
        torch.testing.assert_close(fast(x), net(x))
    left = {name: outcome for name, outcome in fast.popcount_report.items() if outcome != "popcount"}
    assert left == {
        "stem": "float: its weights are not binary",
        "grouped": "float: there is no kernel for grouped convolutions",
        "real_input": "float: its inputs are not all -1 or 1",
    }


def test_learned_thresholds_and_ternary_weights():
    def block(*before):
        return nn.Sequential(*before, BinaryActivation(channels=6), nn.Linear(6, 6))

    net = nn.Sequential(block(), block(nn.BatchNorm1d(6)), nn.Unflatten(1, (6, 1)), nn.Linear(1, 6), block(), block())
    for module in with_statistics(net).modules():
        if isinstance(module, BinaryActivation):
            nn.init.normal_(module.shift, std=0.3)
    x = torch.randn(50, 6)
    with binarized(net, layers=["0", "1", "4"]), binarized(net, layers="5", quantizer=TernaryQuantizer()):
        fast = accelerate(net, x, verbose=False)
        torch.testing.assert_close(fast(x), net(x))
    assert [name for name, outcome in fast.popcount_report.items() if outcome == "popcount"] == ["0.1", "1.2", "4.1"]


def test_weight_only_networks_get_no_faster():
    with binarized(small_net()) as net, pytest.warns(UserWarning, match="smaller, not faster"):
        accelerate(net, torch.rand(1, 3, 6, 6), verbose=False)


def test_the_copy_refuses_what_it_would_get_wrong():
    with binarized(nn.Linear(8, 4), layers="*") as layer:
        fast = accelerate(layer, signs(1, 8), verbose=False)
    with pytest.raises(RuntimeError, match="no gradient"):
        fast(signs(1, 8).requires_grad_())
    with pytest.raises(RuntimeError, match="no state dict"):
        fast.state_dict()
