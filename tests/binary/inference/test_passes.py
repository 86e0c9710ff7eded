"""Each pass alone: what it changes, and that the graph computes the same."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from lightning_utils.binary.inference import ops, passes
from lightning_utils.binary.inference.engine import compiled
from lightning_utils.binary.inference.network import Step
from lightning_utils.binary.inference.tracing import name_of, shape_of, trace
from tests.binary.inference.helpers import assert_same_scores
from tests.binary.inference.strangers import SIGNS, Function, conv, with_statistics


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
    assert_same_scores(passes.as_network(graph)(x), function(x))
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
def test_find_layers_knows_a_sign_by_what_it_does(style):
    (function, of_zero), layer = SIGNS[style], conv(8, 5)
    nodes = after(passes.find_layers, lambda x: layer(function(x * 2)))
    assert [each.of_zero for each in of_kind(ops.Sign, nodes)] == [of_zero]
    assert [each.integers for each in of_kind(ops.Conv, nodes)] == [range(-1, 2, 2)]


@pytest.mark.parametrize(
    "function",
    [torch.tanh, lambda x: 2 * sign(x), lambda x: (x > 0).float(), lambda x: x.round()],
)
def test_find_layers_leaves_other_inputs(function):
    layer = conv(8, 5)
    assert not of_kind(ops.Sign, after(passes.find_layers, lambda x: layer(function(x))))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: -sign(x),
        lambda x: sign(x).roll(6, 2),
        lambda x: sign(x)[:, :, :6],
        lambda x: sign(x).flip(0).flip(0),
        lambda x: torch.where((x > 77.01) & (x < 77.02), -1.0, sign(x)),
        lambda x: torch.where(x.abs() > 5e4, 0.0, sign(x)),
    ],
)
def test_find_layers_takes_what_only_resembles_a_sign_as_it_is(function):
    layer = conv(8, 5)
    assert of_kind(ops.Sign, after(passes.find_layers, lambda x: layer(function(x)))) == [ops.Sign(None)]


def test_large_real_layers_are_left_to_torch_only_where_most_of_the_work_is_real():
    real = nn.Sequential(nn.Conv2d(8, 32, 3, padding=1), nn.Conv2d(32, 4, 3, padding=1), nn.Conv2d(4, 6, 1, groups=2))
    assert [len(each.weight) for each in of_kind(ops.Conv, after(passes.find_layers, real))] == [32, 6]
    wide = conv(6, 300)
    assert len(of_kind(ops.Conv, after(passes.find_layers, lambda x: wide(sign(real(x)))))) == 4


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
        (lambda x: x + x.exp(), ops.Combine),
        (lambda x: x + x, ops.Combine),
        (lambda x: x.exp()[..., :1, :1] * x, ops.Combine),
        (lambda x: x * x.exp()[..., :1, :1].expand_as(x), ops.Combine),
        (lambda x: x + x.mean(3, keepdim=True), None),
        (lambda x: x - x.exp(), None),
        (lambda x: (x**3).relu_(), ops.Clamp),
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
        (nn.AvgPool2d(3, 1, 1), ops.Pool),
        (nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False), ops.Pool),
        (nn.AvgPool2d(3, 2, 1, ceil_mode=True), ops.Pool),
        (nn.AdaptiveAvgPool2d((4, 7)), ops.AdaptivePool),
        (nn.AdaptiveMaxPool2d(1), ops.AdaptivePool),
        (nn.AdaptiveAvgPool2d((None, 2)), None),
        (lambda x: x.mean((-1, -2), keepdim=True), ops.AdaptivePool),
        (lambda x: x.amax(dim=[2, 3], keepdim=True), ops.AdaptivePool),
        (lambda x: x.mean((1, 2), keepdim=True), None),
        (lambda x: x.mean(axis=(2, 3), keepdims=True), ops.AdaptivePool),
        (lambda x: x.mean((2, 3), dtype=torch.float32), None),
        (lambda x: functional.avg_pool2d(x, x.shape[3]), ops.AdaptivePool),
        (lambda x: functional.max_pool2d(x, x.shape[3] // 2), ops.Pool),
        (nn.Flatten(), ops.Flatten),
        (lambda x: x.reshape(x.shape[0], -1, 1, 1), ops.Flatten),
        (lambda x: x.reshape(4, -1), None),
        (lambda x: torch.cat([x, x.exp(), x], -3), ops.Concat),
        (lambda x: torch.cat([x, x], 2), None),
        (nn.GELU("tanh"), ops.Curve),
        (lambda x: functional.silu(x.exp(), inplace=True), ops.Curve),
        (nn.AvgPool2d(4, ceil_mode=True), ops.Pool),
        (nn.AvgPool2d(2, divisor_override=1), None),
        (lambda x: functional.pad(x, (0, 0, 0, 0, 1, 3)), ops.Concat),
        (lambda x: functional.pad(x, (0, 0, 0, 0, 1, 3), value=1), None),
        (lambda x: functional.pad(x, (0, 1, 0, 0, 1, 3)), None),
    ],
)
def test_recognize_operations(function, kind):
    found = of_kind(ops.Op, after(passes.recognize_operations, function))
    assert [type(op) for op in found] == ([kind] if kind else [])
    network, _ = passes.optimized(trace(Function(function), [torch.randn(2, 8, 6, 6)]))
    assert_same_scores(
        compiled(network)(x := torch.randn(3 - ("reshape" in network.left_to_torch), 8, 6, 6)), function(x)
    )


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


@pytest.mark.parametrize(
    ("is_binary", "first"), [(False, "Conv > Pool > Affine > Clamp"), (True, "Conv > Affine > Pool")]
)
def test_a_maximum_goes_first_where_that_keeps_the_order(is_binary, first):
    layer = conv(8, 8) if is_binary else nn.Conv2d(8, 8, 3)

    def function(x):
        return functional.max_pool2d((layer(sign(x)) * GAINS).relu(), 3, 2, 1)

    assert first in repr(of_kind(Step, after(passes.fuse_steps, function, up_to(passes.fuse_steps)))[1])


def test_merge_affines_keeps_a_sum_that_is_there_to_round():
    assert (
        len(
            of_kind(
                ops.Affine, after(passes.merge_affines, lambda x: x + 2.0**23 - 2.0**23, up_to(passes.merge_affines))
            )
        )
        == 2
    )


def test_fuse_steps_writes_only_bits_between_binary_layers():
    first, second, norm = conv(8, 9), conv(9, 8), with_statistics(nn.BatchNorm2d(9))

    def function(x):
        y = second(sign(norm(functional.max_pool2d(first(sign(x + GAINS)), 2))))
        return functional.hardtanh(y + functional.avg_pool2d(x, 2))

    assert list(map(repr, of_kind(Step, after(passes.fuse_steps, function, up_to(passes.fuse_steps))))) == [
        "Step(: Affine > Sign)",
        "Step(Conv > Pool > Affine: Sign)",
        "Step(Pool: floats)",
        "Step(Conv > Affine > Combine > Clamp: floats)",
    ]


def test_a_slice_keeps_a_stride_for_each_side():
    nodes = after(passes.recognize_operations, lambda x: x[..., ::2, ::3])
    assert of_kind(ops.Pool, nodes) == [ops.Pool(stride=(2, 3))]
