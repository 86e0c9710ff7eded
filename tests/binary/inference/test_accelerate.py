"""`accelerate` on our networks and on strangers', and what it does where it cannot fuse."""

import copy
import pickle
import tracemalloc

import pytest
import torch
from torch import nn

import lightning_utils as lu
from lightning_utils.binary import BinaryActivation, TernaryQuantizer, accelerate, binarized, quantize
from lightning_utils.binary.inference import engine
from lightning_utils.models import BinaryResNet, XNORNet
from tests.binary.inference.helpers import accelerated, assert_same_scores, fused, network_of, signs, steps_of
from tests.binary.inference.strangers import BLOCKS, BiReal, Function, Functional, ResNet, conv, with_statistics
from tests.helpers import assert_identical, small_net, snapshot


@pytest.mark.parametrize("size", [8, 13])
def test_xnor_net(size, capsys):
    with binarized(with_statistics(XNORNet(width=20))) as net:
        before, x = snapshot(net), torch.rand(5, 3, size, size)
        fast = accelerate(net, torch.rand(1, 3, 16, 16))
        torch.testing.assert_close(pickle.loads(pickle.dumps(fast))(x), net(x))
        assert_identical(snapshot(net), before)
        assert [step.keeps_floats for step in steps_of(network_of(net, x))[:6]] == [False] * 5 + [True]
    assert capsys.readouterr().out.count("popcount") == 5
    assert fast.popcount_report["features.0"].startswith("float: its weights are not")


@pytest.mark.parametrize("block", BLOCKS)
def test_a_strangers_residual_network_is_fused_whole(block):
    net, x = with_statistics(ResNet(block)), torch.rand(4, 3, 11, 14)
    program = fused(net, torch.rand(1, 3, 8, 8))
    assert_same_scores(program(x), net(x))
    binary = [repr(step) for step in steps_of(network_of(net, x)) if step.conv and step.conv.integers]
    assert program.left_to_torch == []
    assert len(binary) == 4
    assert all("Combine" in step for step in binary), binary
    assert all(step.endswith("Sign)") for step in binary[:-1]), binary


def test_our_residual_network_in_a_classifier():
    model = lu.ImageClassifier(with_statistics(BinaryResNet()), 10, mean=[0.5] * 3, std=[0.2] * 3).eval()
    with binarized(model):
        x = torch.rand(2, 3, 8, 8)
        assert_same_scores(fused(model, x)(x), model(x))
        assert list(accelerated(model, x).popcount_report.values()).count("popcount") == 18


def test_an_image_with_a_sign_of_zero_is_run_again_with_three_values():
    net, x = with_statistics(nn.Sequential(BiReal(8, 8, 1), BiReal(8, 16, 2))), torch.randn(4, 8, 6, 6)
    program = fused(net, x)
    x[1, :5], x[3, 2, 2, 2] = 0, 0
    assert_same_scores(program(x), net(x))


def test_a_nan_that_float_passes_on_is_passed_on():
    net, x = with_statistics(nn.Sequential(Functional(8, 8, 1), nn.MaxPool2d(2), nn.PReLU())), torch.randn(2, 8, 4, 4)
    integers = quantize(nn.Sequential(nn.Conv2d(8, 8, 3)), [x], weights=4, activations=4, layers="*", verbose=False)
    pairs = [(accelerated(each, x), each) for each in (net, integers)]
    x[0, 3, 1, 1] = torch.nan
    for fast, original in pairs:
        torch.testing.assert_close(fast(x), original(x), equal_nan=True)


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


def through_a_copy_that_may_be_none(self, x):
    x.contiguous(memory_format=torch.channels_last).mul_(2)
    return x


def remembering(self, x):
    before, self.last = getattr(self, "last", 0), x
    return x - before


def counting_in_python(self, x):
    self.count = getattr(self, "count", 0) + 1
    return x * (self.count > 1)


def counting(self, x):
    self.calls += 1
    return x * self.calls


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda self, x: x if x.sum() > 0 else -x, "branches on the values"),
        (lambda self, x: x.view(len(x), -1), "calls `len`"),
        (lambda self, x: torch.from_numpy(x.numpy()), "calls `numpy`"),
        (lambda self, x: torch.as_strided(x, (2, 3), (1, 1)), "calls `as_strided`"),
        (through_a_copy_that_may_be_none, "through a view"),
        (through_a_view, "through a view"),
        (counting, "kept a state"),
        (remembering, "keeps a state"),
        (counting_in_python, "keeps a state"),
    ],
)
def test_what_cannot_be_traced_has_its_parts_fused(body, reason):
    net, x = with_statistics(Untraceable(body)).requires_grad_(False), torch.randn(3, 8, 5, 5)
    fast = accelerated(net, x[:1])
    assert reason in fast.popcount_report[""]
    assert fast.popcount_report["layer"] == fast.popcount_report["block.conv"] == "popcount"
    assert fast.layer.forward.traces
    for each in (x, -x):
        assert_same_scores(fast(each), net(each))


class Choosy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = conv(8, 8), nn.BatchNorm2d(8)
        self.gains = {"all": [1.0]}

    def forward(self, x, gain=1):
        out = self.norm(self.layer(torch.where(x > 0, 1.0, -1.0))) * (gain * self.gains["all"][-1])
        return out.flatten(1) if x.shape[-1] > 5 else out


def test_calls_and_edits_that_the_graph_does_not_cover():
    net, x, seen = with_statistics(Choosy()).requires_grad_(False), torch.randn(2, 8, 4, 4), []
    fast = accelerated(net, x)
    for args, kwargs in ([torch.randn(2, 8, 4, 6)], {}), ([x, 3], {}), ([x], {"gain": 2}), ([x.double()], {}):
        assert_same_scores(fast(*args, **kwargs), net(*args, **kwargs))
    assert len(fast.forward.traces) == 4  # for the other branch, and for each other form of call
    with fast.norm.register_forward_hook(lambda *call: seen.append(call[2])):
        assert_identical(fast(x), *seen)


def set_data(model):
    model.layer.weight.data = -model.layer.weight.data


@pytest.mark.parametrize(
    "duplicate", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["itself", "copy", "pickle"]
)
@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model.norm.bias.add_(1),
        lambda model: model.norm.bias.data.add_(1),
        lambda model: model.norm.running_mean.data[1:].add_(1),
        set_data,
        lambda model: setattr(model, "norm", nn.Tanh()),
        lambda model: setattr(model.norm, "eps", 3.0),
        lambda model: setattr(model.layer, "stride", (2, 2)),
        lambda model: setattr(model.norm, "bias", nn.Parameter(torch.ones(8), requires_grad=False)),
        lambda model: model.gains["all"].append(2.0),
        lambda model: model.norm.train(),
        lambda model: model.train(),
    ],
)
@pytest.mark.parametrize("has_run", [False, True])
def test_a_later_change_takes_effect(edit, duplicate, has_run):
    net, x = with_statistics(Choosy()).requires_grad_(False), torch.randn(2, 8, 4, 4)
    fast, before = duplicate(accelerated(net, x)), net(x)
    if has_run:
        assert_same_scores(fast(x), before)
    edit(fast), edit(net)
    for _ in range(2):
        assert_same_scores(fast(x), expected := net(x))
    assert expected.shape != before.shape or not torch.allclose(expected, before)
    assert bool(fast.forward.traces) != fast.norm.training or isinstance(fast.norm, nn.Tanh)


def test_code_that_depends_on_the_batch_size_or_on_a_constant():
    class Dependent(Choosy):
        def forward(self, x):
            x = super().forward(x) + (1 if self.norm.running_var.sum() > 0 else 2)
            x = x * {4: 0.5}.get(x.shape[0], 1)
            return (x if x.shape[0] % 3 else -x).mean((2, 3), keepdim=True).squeeze()

    net = with_statistics(Dependent())
    fast = accelerated(net, torch.randn(2, 8, 4, 4))
    for x in (torch.randn(batch, 8, 4, 4) for batch in (1, 2, 3, 4, 6)):
        assert_same_scores(fast(x), net(x))
    assert len(fast.forward.traces) == 5


def test_the_outputs_share_no_memory_that_the_models_do_not():
    class Copying(Choosy):
        def forward(self, x):
            return (y := super().forward(x)), y.clone(), x.clone(), torch.zeros(())

    net, x = with_statistics(Copying()), torch.randn(2, 8, 4, 4)
    fast, expected = accelerated(net, x), net(x)
    first, *others = fast(x)
    for each in others:
        each += 5
    assert_same_scores([first, *fast(x)], [expected[0], *expected])
    assert fast.forward.traces


def test_tangents_vmap_and_inference_tensors_take_the_models_own_code():
    net, x = with_statistics(nn.Sequential(Functional(8, 8, 1))).requires_grad_(False), torch.randn(2, 8, 4, 4)
    fast = accelerated(net, x)
    assert_same_scores(torch.vmap(fast)(x[:, None]), net(x)[:, None])
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, torch.ones_like(x))
        assert_same_scores(*(tuple(torch.autograd.forward_ad.unpack_dual(each(dual))) for each in (fast, net)))
    with torch.inference_mode():
        fast[0].norm.running_mean = net[0].norm.running_mean = torch.zeros(8)
        for _ in range(3):
            net[0].norm.running_mean += 1
            assert_same_scores(fast(x), net(x))


def test_a_map_of_one_pixel_has_the_layout_that_later_code_expects():
    layers = BinaryActivation(), conv(32, 8), nn.MaxPool2d(3), nn.AdaptiveAvgPool2d(2)
    net, x = (
        nn.Sequential(nn.Sequential(*layers[:3]), layers[3], Function(lambda x: x.view(len(x), -1))).eval(),
        torch.randn(2, 32, 3, 3),
    )
    assert_same_scores(accelerated(net, x)(x), net(x))


def test_the_schedules_of_many_sizes_are_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(engine, "_MOST_REMEMBERED", 100_000)
    network = fused(with_statistics(Choosy()), torch.randn(1, 8, 4, 4))
    tracemalloc.start()
    try:
        for height in range(300, 400):
            network(torch.zeros(1, 8, height, 5))
        assert tracemalloc.get_traced_memory()[0] < 500_000
    finally:
        tracemalloc.stop()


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
        "stem": "float: its weights are not low-bit, or their levels are uneven",
        "": "left to torch: sign",  # the one that is a shortcut too
        "grouped": "integers: 1 / 1 bits",
        "real_input": "float: its inputs are neither signs nor quantized",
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
    assert fast.popcount_report["5.1"] == "integers: 2 / 1 bits"


def test_weight_only_networks_get_no_faster():
    with binarized(small_net()) as net, pytest.warns(UserWarning, match="smaller, not faster"):
        accelerate(net, torch.rand(1, 3, 6, 6), verbose=False)


def test_the_copy_gives_a_gradient_by_its_own_code_and_has_no_state_dict():
    with binarized(nn.Linear(8, 4), layers="*") as layer:
        fast, weight = accelerate(layer, signs(1, 8), verbose=False), layer.weight.detach().clone()
    fast(x := signs(1, 8).requires_grad_()).sum().backward()
    torch.testing.assert_close(x.grad[0], weight.sum(0))
    with pytest.raises(RuntimeError, match="no state dict"):
        fast.state_dict()
