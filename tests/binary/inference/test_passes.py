"""Each pass alone: what it changes, and that the graph computes the same."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from lightning_utils.binary.inference import ops, passes
from lightning_utils.binary.inference.program import Program
from lightning_utils.binary.inference.step import Step
from lightning_utils.binary.inference.tracing import name_of, shape_of, trace
from tests.binary.inference.helpers import assert_same_scores
from tests.binary.inference.strangers import SIGNS, conv, with_statistics


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = lambda x: function(x)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def after(apply, function, earlier=()):
    """The nodes of the graph of `function`, once the `earlier` passes and then `apply` have run."""
    x = torch.randn(2, 8, 6, 6)
    graph = trace(Function(function), [x])
    for each in (*earlier, apply):
        each(graph)
    graph.lint()
    assert_same_scores(Program(graph)(x), function(x))
    return [node for node in graph.nodes if node.op == "call_function"]


def up_to(apply):
    return passes.PASSES[: passes.PASSES.index(apply)]


def of_kind(kind, nodes):
    return [node.target for node in nodes if isinstance(node.target, kind)]


def sign(x):
    return torch.where(x >= 0, 1.0, -1.0)


def test_forget_the_layout():
    nodes = after(passes.forget_the_layout, lambda x: x.contiguous().detach().float().data.view(2, -1).to(torch.double))
    assert [name_of(node) for node in nodes] == ["reshape", "to"]


def test_remove_unused_keeps_the_checks():
    def function(x):
        x.exp().sin()
        return -x if x.shape[1] == 8 else x

    names = [name_of(node) or node.target.__name__ for node in after(passes.remove_unused, function)]
    assert names == ["shape_of", "getitem", "eq", "expect", "neg"]


@pytest.mark.parametrize("style", SIGNS)
def test_find_binary_layers_knows_a_sign_by_what_it_does(style):
    (function, of_zero), layer = SIGNS[style], conv(8, 5)
    nodes = after(passes.find_binary_layers, lambda x: layer(function(x * 2)))
    assert of_kind(ops.Sign, nodes) == [ops.Sign(of_zero)]
    assert [each.filters.are_signs for each in of_kind(ops.Conv, nodes)] == [True]


@pytest.mark.parametrize(
    "function",
    [torch.tanh, lambda x: 2 * sign(x), lambda x: (x > 0).float(), lambda x: x.relu().sign(), lambda x: x.round()],
)
def test_find_binary_layers_leaves_other_inputs(function):
    layer = conv(8, 5)
    assert not of_kind(ops.Conv, after(passes.find_binary_layers, lambda x: layer(function(x))))


@pytest.mark.parametrize("function", [lambda x: -sign(x), lambda x: sign(x.flip(2)), lambda x: sign(x - x.mean())])
def test_find_binary_layers_takes_what_only_resembles_a_sign_as_it_is(function):
    layer = conv(8, 5)
    assert of_kind(ops.Conv, after(passes.find_binary_layers, lambda x: layer(function(x))))


def test_find_small_real_layers():
    layers = nn.Sequential(nn.Conv2d(8, 32, 3), nn.Conv2d(32, 4, 3), nn.Conv2d(4, 4, 1, groups=2), nn.Conv2d(4, 3, 1))
    found = of_kind(ops.Conv, after(passes.find_small_real_layers, layers))
    assert [len(each.filters.values) for each in found] == [32, 3]


GAINS = torch.linspace(-1, 2, 8).view(8, 1, 1)


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda x: 3 - x, ops.Affine),
        (lambda x: GAINS - x, ops.Affine),
        (lambda x: x.sub(GAINS), ops.Affine),
        (lambda x: x / GAINS, ops.Affine),
        (lambda x: torch.mul(GAINS[None], x), ops.Affine),
        (lambda x: GAINS / x, None),
        (lambda x: x * torch.arange(6.0), None),
        (lambda x: x.add(GAINS, alpha=2), None),
        (lambda x: x.div(2, rounding_mode="floor"), None),
        (with_statistics(nn.BatchNorm2d(8, eps=0.1)), ops.Affine),
        (nn.BatchNorm2d(8, affine=False).eval(), ops.Affine),
        (nn.BatchNorm2d(8, track_running_stats=False).eval(), None),
        (lambda x: x + x.exp(), ops.Add),
        (lambda x: x + x.mean((2, 3), keepdim=True), None),
        (lambda x: x - x.exp(), None),
        (lambda x: (x * x * x).relu_(), ops.Clamp),
        (lambda x: functional.relu6(x.exp()), ops.Clamp),
        (nn.Hardtanh(-0.3, 0.5), ops.Clamp),
        (lambda x: x.clamp(max=0.2), ops.Clamp),
        (lambda x: x.clamp(0.5, -0.5), ops.Clamp),
        (lambda x: x.clamp(min=GAINS), None),
        (lambda x: functional.prelu(x, GAINS.flatten()), ops.PReLU),
        (nn.PReLU(), ops.PReLU),
        (nn.LeakyReLU(), ops.PReLU),
        (nn.MaxPool2d(3, 2, 1), ops.Pool),
        (nn.MaxPool2d(3, 2, ceil_mode=True), ops.Pool),
        (nn.AvgPool2d((2, 3)), ops.Pool),
        (lambda x: x[..., ::2, ::3], ops.Pool),
        (lambda x: x[:, :, 1::2, ::2], None),
        (nn.MaxPool2d(2, dilation=2), None),
        (nn.AvgPool2d(3, 1, 1), None),
        (nn.AvgPool2d(4, ceil_mode=True), None),
        (nn.AvgPool2d(2, divisor_override=1), None),
        (lambda x: functional.pad(x, (0, 0, 0, 0, 1, 3)), ops.PadChannels),
        (lambda x: functional.pad(x, (0, 0, 0, 0, 1, 3), value=1), None),
        (lambda x: functional.pad(x, (0, 1, 0, 0, 1, 3)), None),
    ],
)
def test_recognize_operations(function, kind):
    found = of_kind(ops.Op, after(passes.recognize_operations, function))
    assert [type(op) for op in found] == ([kind] if kind else [])
    assert len(of_kind(Step, after(passes.fuse_steps, function, [passes.recognize_operations]))) == len(found)


def test_move_shape_queries():
    def function(x):
        y = functional.max_pool2d(x.relu(), 2)
        return y.reshape(y.shape[0], y.shape[2] * y.shape[3], -1)

    nodes = after(passes.move_shape_queries, function, [passes.recognize_operations])
    assert {node.args[0].op for node in nodes if node.target is shape_of} == {"placeholder"}


def test_merge_affines_stops_at_a_result_that_is_needed():
    def function(x):
        y = (x * GAINS + 1) / 3
        return y, (y - GAINS) * -2

    assert len(of_kind(ops.Affine, after(passes.merge_affines, function, [passes.recognize_operations]))) == 2


def test_fuse_steps_writes_only_bits_between_binary_layers():
    first, second, norm = conv(8, 9), conv(9, 8), with_statistics(nn.BatchNorm2d(9))

    def function(x):
        y = second(sign(norm(functional.max_pool2d(first(sign(x + GAINS)), 2))))
        return functional.hardtanh(y + functional.avg_pool2d(x, 2))

    assert list(map(repr, of_kind(Step, after(passes.fuse_steps, function, up_to(passes.fuse_steps))))) == [
        "Step(: Affine > Sign)",
        "Step(Conv > Affine > Pool > Affine: Sign)",
        "Step(Pool: floats)",
        "Step(Conv > Affine > Add > Clamp: floats)",
    ]


def test_reuse_shortcuts_spares_the_input_and_what_is_needed_later():
    layers = [conv(8, 8) for _ in range(4)]

    def function(x):
        maps = [x]
        for layer in layers:
            maps.append(maps[-1] + layer(sign(maps[-1])))
        return maps[2].flatten(), maps[4]

    steps = of_kind(Step, after(passes.reuse_shortcuts, function, up_to(passes.reuse_shortcuts)))
    assert [step.overwrites_shortcut for step in steps if step.conv] == [False, True, False, True]
