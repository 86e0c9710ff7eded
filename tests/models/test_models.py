import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from lightning_utils import ImageClassifier
from lightning_utils.attacks.advertorch import import_attacks
from lightning_utils.checkpoints import load_weights
from lightning_utils.models import ConvNet, NormalizeByChannelMeanStd, PreActResNet, WideResNet, XNORNet, he_init_
from tests.helpers import assert_identical, snapshot


@pytest.mark.parametrize("build", [ConvNet, PreActResNet, partial(WideResNet, 10, 1), partial(XNORNet, width=8)])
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


def by_the_paper(state, x, blocks, projection, norm, head):
    def activate(x, name):
        parts = [state[f"{name}.{part}"] for part in ("running_mean", "running_var", "weight", "bias")]
        return functional.batch_norm(x, *parts).relu()

    x = (x - state["normalize.mean"].view(3, 1, 1)) / state["normalize.std"].view(3, 1, 1)
    x = functional.conv2d(x, state["conv1.weight"], padding=1)
    for name, stride in blocks:
        active = activate(x, f"{name}.bn1")
        if f"{name}.{projection}.weight" in state:
            x = functional.conv2d(active, state[f"{name}.{projection}.weight"], stride=stride)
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
    with pytest.raises(ValueError, match="holds its normalization"):
        load_weights(source, "w.pt")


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
