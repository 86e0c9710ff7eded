import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torchmetrics import MeanMetric

from lightning_utils.binary import binarize, binarized, binary_layers, binary_parameter_groups
from tests import literal
from tests.helpers import assert_identical, is_binary, small_net, snapshot


def test_zero_is_positive_and_nan_is_not_hidden():
    assert binarize(torch.tensor([[0.0, -0.0, -1e-30, 1e-30]]), scale=False).tolist() == [[1, 1, -1, 1]]
    assert binarize(torch.tensor([[torch.nan, 1.0]])).isnan().all()
    with pytest.raises(ValueError, match="dimension"):
        binarize(torch.ones(3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_binarizing_twice_changes_no_bit(dtype):
    once = binarize(torch.randn(50, 37, 3, 3).to(dtype))
    assert is_binary(once)
    assert_identical(binarize(once), once)


def test_transposed_filters_are_output_channels():
    layer = nn.ConvTranspose2d(6, 4, 3, groups=2)
    ours = binarize(layer.weight, transposed=True, groups=2)
    with literal.Literal(layer, [""]).binary():
        torch.testing.assert_close(ours, layer.weight.data)


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({}, ["2", "7"]),
        ({"binary_first": True}, ["0", "2", "7"]),
        ({"binary_last": True, "exclude": "7"}, ["2", "9"]),
        ({"exclude": ["0"]}, ["2", "7"]),
        ({"layers": ["9", "0"]}, ["0", "9"]),
        ({"layers": "*", "exclude": ["[27]"]}, ["0", "9"]),
    ],
)
def test_selection(options, names):
    assert list(binary_layers(small_net(), **options)) == names


def test_teachers_and_metrics_stay_real():
    metric = MeanMetric()
    metric.perceptual = small_net()
    model = nn.ModuleDict({"teacher": small_net().requires_grad_(False), "student": small_net(), "metric": metric})
    assert list(binary_layers(model)) == ["student.2", "student.7"]
    assert list(binary_layers(model, layers="teacher")) == ["teacher.0", "teacher.2", "teacher.7", "teacher.9"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": []}, "empty"),
        ({"layers": "3"}, "no layer that can be binary"),
        ({"layers": "conv"}, "matches no module"),
        ({"exclude": "conv"}, "`exclude` names 'conv'"),
        ({"exclude": "*"}, "removes them all"),
    ],
)
def test_bad_selections(options, message):
    with pytest.raises(ValueError, match=message):
        binary_layers(small_net(), **options)


def test_attention_is_binary_only_where_it_is_named():
    net = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1)
    assert list(binary_layers(net, layers="*")) == ["layers.0.linear1", "layers.0.linear2"]
    assert list(binary_layers(net, layers="*.self_attn")) == ["layers.0.self_attn", "layers.0.self_attn.out_proj"]
    assert list(binary_layers(net, layers="*.out_proj")) == ["layers.0.self_attn.out_proj"]


def test_layers_that_cannot_be_binary():
    with pytest.raises(ValueError, match="binary_first"):
        binary_layers(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)))
    with pytest.raises(ValueError, match="lazy"):
        binary_layers(nn.Sequential(nn.LazyLinear(3)), layers="0")
    for wrap in (parametrizations.weight_norm, nn.utils.spectral_norm, lambda m: prune.identity(m, "weight")):
        net = small_net()
        wrap(net[2])
        with pytest.raises(ValueError, match="Layer '2'.*not a parameter"):
            binary_layers(net)


def test_a_weight_shared_with_a_real_layer():
    net = nn.Sequential(*[nn.Linear(3, 3) for _ in range(4)])
    net[1].weight = net[0].weight
    assert list(binary_layers(net)) == ["2"]
    with pytest.raises(ValueError, match="shares its weight with '0'"):
        binary_layers(net, layers="1")
    tied = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ConvTranspose2d(4, 3, 3))
    tied[1].weight = tied[0].weight
    with pytest.raises(ValueError, match="different filters"):
        binary_layers(tied, layers="*")


def test_binarized_restores_after_an_error():
    net, inside = small_net(), []
    before = snapshot(net)

    def fail():
        with binarized(net):
            inside.extend(is_binary(net[i].weight) for i in (0, 2, 7, 9))
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert inside == [False, True, True, False]
    assert_identical(snapshot(net), before)


def test_binary_weights_get_no_decay():
    net = small_net()
    before, optimizer = snapshot(net), torch.optim.SGD(binary_parameter_groups(net), lr=1, weight_decay=0.5)
    for parameter in net.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    for name, parameter in net.named_parameters():
        assert_identical(parameter.data, before[name] * (1 if name in ("2.weight", "7.weight") else 0.5))
