"""`accelerate` on our networks and on strangers', and what it does where it cannot fuse."""

import pickle

import pytest
import torch
from torch import nn

import lightning_utils as lu
from lightning_utils.binary import BinaryActivation, TernaryQuantizer, accelerate, binarized
from lightning_utils.binary.inference.layers import PopcountLayer
from lightning_utils.binary.inference.step import Step
from lightning_utils.models import BinaryResNet, XNORNet
from tests.binary.inference.helpers import accelerated, assert_same_scores, fused, signs
from tests.binary.inference.strangers import BLOCKS, BiReal, Functional, ResNet, conv, with_statistics
from tests.helpers import assert_identical, small_net, snapshot


def steps_of(program):
    return [each.function for each in program.instructions if isinstance(each.function, Step)]


@pytest.mark.parametrize("size", [8, 13])
def test_xnor_net(size, capsys):
    with binarized(with_statistics(XNORNet(width=20))) as net:
        before, x = snapshot(net), torch.rand(5, 3, size, size)
        fast = accelerate(net, torch.rand(1, 3, 16, 16))
        torch.testing.assert_close(pickle.loads(pickle.dumps(fast))(x), net(x))
        assert_identical(snapshot(net), before)
    assert [step.keeps_floats for step in steps_of(fast.forward.program)[:6]] == [False] * 5 + [True]
    assert capsys.readouterr().out.count("popcount") == 5
    assert fast.popcount_report["features.0"] == "float: its weights are not binary"


@pytest.mark.parametrize("block", BLOCKS)
def test_a_strangers_residual_network_is_fused_whole(block):
    net, x = with_statistics(ResNet(block)), torch.rand(4, 3, 11, 14)
    program = fused(net, torch.rand(1, 3, 8, 8))
    assert_same_scores(program(x), net(x))
    binary = [repr(step) for step in steps_of(program) if step.is_binary]
    assert len(binary) == 4
    assert all("Add" in step for step in binary), binary
    assert all(step.endswith("Sign)") for step in binary[:-1]), binary


def test_our_residual_network_in_a_classifier():
    model = lu.ImageClassifier(with_statistics(BinaryResNet()), 10, mean=[0.5] * 3, std=[0.2] * 3).eval()
    with binarized(model):
        x = torch.rand(2, 3, 8, 8)
        assert_same_scores((program := fused(model, x))(x), model(x))
    assert sum(step.is_binary for step in steps_of(program)) == 18


def test_an_image_with_a_sign_of_zero_is_computed_in_float():
    net, x = with_statistics(nn.Sequential(BiReal(8, 8, 1), BiReal(8, 16, 2))), torch.randn(4, 8, 6, 6)
    program = fused(net, x)
    x[1, :5], x[3, 2, 2, 2] = 0, 0
    assert_same_scores(program(x), net(x))


def test_a_nan_that_float_passes_on_is_passed_on():
    net, x = with_statistics(nn.Sequential(Functional(8, 8, 1), nn.MaxPool2d(2), nn.PReLU())), torch.randn(2, 8, 4, 4)
    program = fused(net, x)
    x[0, 3, 1, 1] = torch.nan
    torch.testing.assert_close(program(x), net(x), equal_nan=True)


class Untraceable(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.layer, self.block = body, conv(8, 8), Functional(8, 8, 1)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return self.body(self, self.block(self.layer(torch.where(x > 0, 1.0, -1.0))))


def through_a_view(self, x):
    x[:, :2].mul_(2)
    return x


def counting(self, x):
    self.calls += 1
    return x * self.calls


@pytest.mark.filterwarnings("ignore:The accelerated model differs")  # since it has counted more calls
@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda self, x: x if x.sum() > 0 else -x, "branches on the values"),
        (lambda self, x: x.view(len(x), -1), "calls `len`"),
        (lambda self, x: torch.from_numpy(x.numpy()), "calls `numpy`"),
        (through_a_view, "through a view"),
        (counting, "kept a state"),
    ],
)
def test_what_cannot_be_traced_gets_its_layers_swapped(body, reason):
    net, x = with_statistics(Untraceable(body)).requires_grad_(False), torch.randn(3, 8, 5, 5)
    fast = accelerated(net, x[:1])
    assert reason in fast.popcount_report[""]
    assert fast.popcount_report["layer"] == fast.popcount_report["block.conv"] == "popcount"
    assert isinstance(fast.layer, PopcountLayer)
    fast.calls.zero_()
    assert_same_scores(fast(x), net(x))


class Choosy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = conv(8, 8), nn.BatchNorm2d(8)

    def forward(self, x, gain=1):
        out = self.norm(self.layer(torch.where(x > 0, 1.0, -1.0))) * gain
        return out.flatten(1) if x.shape[-1] > 5 else out


def test_calls_and_edits_that_the_graph_does_not_cover():
    net, x, seen = with_statistics(Choosy()).requires_grad_(False), torch.randn(2, 8, 4, 4), []
    fast = accelerated(net, x)
    for args, kwargs in ([torch.randn(2, 8, 4, 6)], {}), ([x, 3], {}), ([x], {"gain": 2}), ([x.double()], {}):
        assert_same_scores(fast(*args, **kwargs), net(*args, **kwargs))
    with fast.norm.register_forward_hook(lambda *call: seen.append(call[2])):
        assert_identical(fast(x), *seen)
    for edit in (lambda model: model.norm.bias.add_(1), lambda model: setattr(model, "norm", nn.Tanh())):
        fast = accelerated(net, x)
        edit(fast), edit(net)
        assert_same_scores(fast(x), net(x))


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
