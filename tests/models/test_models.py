import math
import re
from functools import partial

import pytest
import scipy.fft
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_utils import ImageClassifier
from lightning_utils.attacks.advertorch import import_attacks
from lightning_utils.binary import binary_layers
from lightning_utils.checkpoints import load_weights
from lightning_utils.models import (
    BinaryResNet,
    CompactNet,
    ConvNet,
    NormalizeByChannelMeanStd,
    PreActResNet,
    WideResNet,
    XNORNet,
    he_init_,
)
from tests.helpers import assert_identical, snapshot


@pytest.mark.parametrize(
    "build", [CompactNet, ConvNet, PreActResNet, partial(WideResNet, 10, 1), partial(XNORNet, width=8)]
)
@pytest.mark.parametrize(("channels", "size"), [(1, 8), (1, 28), (3, 32), (3, 64)])
def test_one_interface(build, channels, size):
    net = build(num_classes=7, in_channels=channels)
    scores = net(torch.rand(2, channels, size, size))
    scores.square().sum().backward()
    assert scores.shape == (2, 7)
    assert all(parameter.grad is not None for parameter in net.parameters())


@pytest.mark.parametrize(
    ("build", "counts"),
    [
        (PreActResNet, (11_172_170, 11_218_340, 11_269_640)),
        (partial(WideResNet, 28, 5), (9_132_634, 9_161_524, 9_193_624)),
        (WideResNet, (36_479_194, 36_536_884, 36_600_984)),
        (partial(WideResNet, 34), (46_160_474, 46_218_164, 46_282_264)),
    ],
)
def test_parameter_counts(build, counts):
    with torch.device("meta"):
        assert tuple(sum(p.numel() for p in build(num_classes=n).parameters()) for n in (10, 100, 200)) == counts


def test_the_fixed_filters_of_compactnet_are_a_cosine_transform():
    patch = torch.rand(3, 2, 2)
    ours = (CompactNet().whitening.filters * patch).sum((1, 2, 3))
    expected = torch.from_numpy(scipy.fft.dctn(patch.numpy()) / 8).flatten()
    torch.testing.assert_close(ours, torch.cat([expected, -expected]))


def by_the_paper(state, x, blocks, projection, norm, head, raw=False):
    def activate(x, name):
        parts = [state[f"{name}.{part}"] for part in ("running_mean", "running_var", "weight", "bias")]
        return functional.batch_norm(x, *parts).relu()

    x = (x - state["normalize.mean"].view(3, 1, 1)) / state["normalize.std"].view(3, 1, 1)
    x = functional.conv2d(x, state["conv1.weight"], padding=1)
    for name, stride in blocks:
        active = activate(x, f"{name}.bn1")
        if f"{name}.{projection}.weight" in state:
            x = functional.conv2d(x if raw else active, state[f"{name}.{projection}.weight"], stride=stride)
        inner = activate(functional.conv2d(active, state[f"{name}.conv1.weight"], None, stride, 1), f"{name}.bn2")
        x = x + functional.conv2d(inner, state[f"{name}.conv2.weight"], padding=1)
    return functional.linear(activate(x, norm).mean((2, 3)), state[f"{head}.weight"], state[f"{head}.bias"])


@pytest.mark.parametrize(
    ("build", "block", "depths", "names"),
    [
        (PreActResNet, "layer{}.{}", (2, 2, 2, 2), ("shortcut.0", "bn", "linear")),
        (partial(PreActResNet, 34), "layer{}.{}", (3, 4, 6, 3), ("shortcut.0", "bn", "linear")),
        (partial(WideResNet, 28, 2), "convgroup{}.layer.{}", (4, 4, 4), ("conv_shortcut", "bn1", "fc")),
    ],
)
def test_existing_weights_load_and_compute_the_same(build, block, depths, names):
    source, x = build(), torch.rand(2, 3, 8, 8)
    source(torch.randn(4, 3, 8, 8))  # moves BatchNorm's statistics
    state = {**source.state_dict(), "normalize.mean": torch.rand(3), "normalize.std": torch.rand(3) + 0.5}
    torch.save({"state_dict": {f"module.{key}": value for key, value in state.items()}}, "w.pt")
    model = ImageClassifier(build(), 10, mean=[0] * 3, std=[1] * 3).eval()
    load_weights(model, "w.pt")
    blocks = [(block.format(g + 1, i), 2 if g and not i else 1) for g, depth in enumerate(depths) for i in range(depth)]
    torch.testing.assert_close(model(x), by_the_paper(state, x, blocks, *names))
    if isinstance(source, WideResNet):
        load_weights(source, "w.pt")
        torch.testing.assert_close(source.eval()(x), model(x))
    else:
        with pytest.raises(ValueError, match="holds its normalization"):
            load_weights(source, "w.pt")


def test_the_raw_shortcut_has_the_same_keys_and_another_function():
    ours, x = PreActResNet(raw_shortcut=True), torch.rand(2, 3, 8, 8)
    ours(torch.randn(4, 3, 8, 8))
    usual = PreActResNet().eval()
    usual.load_state_dict(ours.state_dict())
    state = {**ours.state_dict(), "normalize.mean": torch.zeros(3), "normalize.std": torch.ones(3)}
    blocks = [(f"layer{g + 1}.{i}", 2 if g and not i else 1) for g in range(4) for i in range(2)]
    torch.testing.assert_close(ours.eval()(x), by_the_paper(state, x, blocks, "shortcut.0", "bn", "linear", raw=True))
    assert not torch.allclose(ours(x), usual(x), atol=1e-3)


class TheirBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn2, self.conv2 = nn.BatchNorm2d(outputs), nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.convShortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False) if inputs != outputs else None

    def forward(self, x):
        active = self.bn1(x).relu()
        shortcut = x if self.convShortcut is None else self.convShortcut(active)
        return shortcut + self.conv2(self.bn2(self.conv1(active)).relu())


class TheirWideResNet(nn.Module):
    """WRN-16-2 under the names of TRADES, Rice et al. and RobustBench."""

    def __init__(self, has_unused_block, normalizes):
        super().__init__()
        self.conv1, self.bn1, self.fc = nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(128), nn.Linear(128, 10)
        stages = {"block1": (16, 32, 1), "block2": (32, 64, 2), "block3": (64, 128, 2)}
        for name, (inputs, outputs, stride) in (
            stages | {"sub_block1": (16, 32, 1)} if has_unused_block else stages
        ).items():
            layer = nn.Sequential(TheirBlock(inputs, outputs, stride), TheirBlock(outputs, outputs, 1))
            self.add_module(name, nn.ModuleDict({"layer": layer}))
        self.register_buffer("mu", torch.rand(3, 1, 1) if normalizes else None)
        self.register_buffer("sigma", torch.rand(3, 1, 1) + 0.5 if normalizes else None)

    def forward(self, x):
        x = self.conv1(x if self.mu is None else (x - self.mu) / self.sigma)
        x = self.block3["layer"](self.block2["layer"](self.block1["layer"](x)))
        return self.fc(functional.avg_pool2d(self.bn1(x).relu(), 8).flatten(1))


@pytest.mark.parametrize("prefix", ["", "module.", "module.model."])
@pytest.mark.parametrize(("has_unused_block", "normalizes"), [(True, False), (False, False), (True, True)])
def test_the_wide_resnets_of_robustness_research_load(has_unused_block, normalizes, prefix):
    theirs, x = TheirWideResNet(has_unused_block, normalizes), torch.rand(2, 3, 32, 32)
    theirs(torch.randn(4, 3, 32, 32))
    torch.save({prefix + key: value for key, value in theirs.state_dict().items()}, "w.pt")
    statistics = {"mean": [0] * 3, "std": [1] * 3} if normalizes else {}
    for ours in (WideResNet(16, 2), ImageClassifier(WideResNet(16, 2), 10, **statistics)):
        load_weights(ours, "w.pt")
        torch.testing.assert_close(ours.eval()(x), theirs.eval()(x))
    with pytest.raises(ValueError, match="convgroup1.layer.1"):
        load_weights(WideResNet(10, 2), "w.pt")


@pytest.mark.parametrize(
    ("layer", "fan_in"),
    [
        (partial(nn.Linear, 300, 200), 300),
        (partial(nn.Conv1d, 50, 200, 5), 250),
        (partial(nn.Conv2d, 64, 200, (3, 5), groups=4), 240),
        (partial(nn.Conv3d, 10, 200, 3), 270),
        (partial(nn.ConvTranspose2d, 40, 300, 3, groups=2), 180),
    ],
)
def test_he_init(layer, fan_in):
    norms = [nn.BatchNorm1d(4), nn.GroupNorm(2, 4), nn.LayerNorm(4), nn.RMSNorm(4), nn.InstanceNorm2d(4, affine=True)]
    model = nn.Sequential(layer(), *norms, nn.BatchNorm2d(4, affine=False))
    for parameter in model.parameters():
        nn.init.constant_(parameter, 3)
    assert he_init_(model)[0].weight.std().item() == pytest.approx(math.sqrt(2 / fan_in), rel=0.03)
    assert all((norm.weight == 1).all() for norm in norms)
    assert not any(value.any() for name, value in model.named_parameters() if name.endswith("bias"))


def test_normalization_exchanges_state_with_advertorch():
    import_attacks()
    from advertorch.utils import NormalizeByChannelMeanStd as Theirs

    ours, theirs, x = (
        NormalizeByChannelMeanStd([0.1, 0.2], [0.3, 0.4]),
        Theirs([0.0, 0.0], [1.0, 1.0]),
        torch.rand(3, 2, 4, 4),
    )
    theirs.load_state_dict(ours.state_dict())
    again = NormalizeByChannelMeanStd([0, 0], [1, 1])
    again.load_state_dict(theirs.state_dict())
    assert_identical(ours(x), theirs(x))
    assert_identical(snapshot(again), snapshot(ours))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: NormalizeByChannelMeanStd([0.5], [0.0]), "above zero"),
        (lambda: NormalizeByChannelMeanStd([0.5], [1.0, 1.0]), "channels"),
        (lambda: NormalizeByChannelMeanStd([0.5] * 3, [1.0] * 3)(torch.rand(2, 1, 4, 4)), "3 channels"),
        (lambda: PreActResNet(50), "18 or 34"),
        (lambda: WideResNet(27), "6n"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def literal_binary_resnet(net, x, depth, downsample, rprelu):
    """From the papers' description, with the network's own layers for their weights."""

    def act(x, module):
        if not rprelu:
            return x.clamp(-1, 1)
        x = x + module.before[:, None, None]
        return torch.where(x > 0, x, x * module.prelu.weight[:, None, None]) + module.after[:, None, None]

    def binary(x, sign, conv, norm, stride):
        x = x + sign.shift[:, None, None] if rprelu else x
        return norm(nn.functional.conv2d(torch.where(x >= 0, 1.0, -1.0).double(), conv.weight, None, stride, 1))

    x = net.bn1(net.conv1(x))
    x = act(x, net.act1) if depth == 20 else x
    for stage in range(1, 4 if depth == 20 else 5):
        for index, block in enumerate(net.get_submodule(f"layer{stage}")):
            halves, shortcut = stage > 1 and index == 0, x
            if halves:
                corners = [x[..., i::2, j::2] for i in (0, 1) for j in (0, 1)]
                small = sum(corners) / 4 if downsample == "average" else corners[0]
                zeros = torch.zeros_like(small[:, : small.shape[1] // 2])
                shortcut = torch.cat([zeros, small, zeros], 1)
            first = binary(x, block.sign1, block.conv1, block.bn1, 1 + halves)
            h = act(first + shortcut if depth == 20 else first, block.act1)
            x = act(binary(h, block.sign2, block.conv2, block.bn2, 1) + (h if depth == 20 else shortcut), block.act2)
    return net.linear(net.bn2(x.mean((2, 3))))


@pytest.mark.parametrize(("depth", "count"), [(20, 269_850), (18, 11_001_162)])
@pytest.mark.parametrize(("downsample", "activation"), [("average", "hardtanh"), ("stride", "rprelu")])
def test_binary_resnet(depth, count, downsample, activation):
    net, rprelu = BinaryResNet(depth, downsample=downsample, activation=activation).double(), activation == "rprelu"
    assert net.layer2[1].conv1.weight.std().item() == pytest.approx(
        (2 / net.layer2[1].conv1.weight[0].numel()) ** 0.5, 0.05
    )
    if rprelu:
        assert {value.item() for value in net.layer1[0].act1.prelu.weight} == {0.25}
    else:
        assert sum(p.numel() for p in net.parameters()) == count
        names = {re.sub(r"layer\d\.\d", "layer", key).rpartition(".")[0] for key in net.state_dict()}
        assert names == {"conv1", "bn1", "bn2", "linear", *(f"layer.{x}" for x in ("conv1", "bn1", "conv2", "bn2"))}
    for parameter in net.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1)
    x = torch.randn(3, 3, 16, 16, dtype=torch.float64)
    torch.testing.assert_close(net(x), literal_binary_resnet(net, x, depth, downsample, rprelu))
    assert len(binary_layers(net)) == depth - 2
    assert net(x[..., :7, :9]).shape == (3, 10)


@pytest.mark.parametrize("option", [{"depth": 34}, {"downsample": "max"}, {"activation": "relu"}, {"gradient": "x"}])
def test_binary_resnet_refuses_other_options(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        BinaryResNet(**option)


@pytest.mark.parametrize("network", [ConvNet, XNORNet])
def test_under_deterministic_true_the_pool_avoids_the_operator_that_cuda_refuses(network):
    """Fake tensors take the CUDA path without a card. tests/devices checks that path's values."""
    seen = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **(kwargs or {}))

    pool = next(module for module in network(width=2).modules() if isinstance(module, nn.AdaptiveAvgPool2d))
    for is_deterministic in (True, False):
        torch.use_deterministic_algorithms(is_deterministic)
        try:
            with FakeTensorMode(), Record():
                pool(torch.empty(2, 3, 12, 12, device="cuda"))
        finally:
            torch.use_deterministic_algorithms(False)
        assert any("adaptive" in name for name in seen) != is_deterministic
