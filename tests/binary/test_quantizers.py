"""Each method's forward and backward pass, and the socket itself."""

import pytest
import torch
from torch import nn

from lightning_utils import binary
from lightning_utils.binary import BinaryActivation, straight_through
from tests import methods
from tests.helpers import assert_identical

BUILT_IN = [name for name in methods.METHODS if name not in ("function", "class")]


def set_up(name, weight, progress=0.0):
    quantizer = methods.METHODS[name][0]()
    quantizer.setup(weight.detach())
    quantizer.progress = progress
    return quantizer


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize("shape", [(5, 40), (4, 6, 3, 3)])
@pytest.mark.parametrize("progress", [0.0, 0.6, 0.9, 1.0])
def test_forward_and_backward(name, shape, progress):
    weight, grad = 0.8 * torch.randn(shape, dtype=torch.float64), torch.randn(shape, dtype=torch.float64)
    weight[0] = weight[0] ** 5  # heavy tails, for which IR-Net's power of two is not 1
    weight[1, 0] = 0
    literal, quantizer = methods.METHODS[name][1](weight.clone()), set_up(name, weight, progress)
    literal.project()
    quantizer.project_(weight)
    result = quantizer(weight.requires_grad_())
    result.backward(grad)
    exactly = {"rtol": 1e-12, "atol": 1e-13}
    torch.testing.assert_close(result, methods.values(literal, progress), **exactly)
    torch.testing.assert_close(weight.grad, methods.gradient(literal, grad, progress), **exactly)
    ours, theirs = ([p.grad.flatten() for p in each] for each in (quantizer.parameters(), literal.learned))
    torch.testing.assert_close(ours, theirs, **exactly)
    with torch.no_grad():
        assert_identical(quantizer(weight), result)


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("inputs", [1, 7])
def test_constant_filters_give_no_nan(name, dtype, inputs):
    for rows in ([0.0, 0.1, -3.0], [0.0]):
        weight = torch.tensor(rows, dtype=dtype)[:, None].repeat(1, inputs).requires_grad_()
        result = set_up(name, weight)(weight)
        result.backward(torch.randn_like(result))
        assert result.dtype == dtype
        assert result.isfinite().all()
        assert weight.grad.isfinite().all()


def test_a_zero_filter_of_irnet_can_learn():
    weight = torch.zeros(1, 3, requires_grad=True)
    result = binary.IRNetQuantizer()(weight)
    result.backward(torch.tensor([[3.0, 0.0, 0.0]]))
    assert result.tolist() == [[0, 0, 0]]
    assert weight.grad.tolist() == [[2, -1, -1]]


def test_options():
    assert binary.TernaryQuantizer(threshold=1.0)(torch.tensor([[0.9, -2.0, 0.1, 1.0]])).tolist() == [[0, -2, 0, 0]]
    weight = torch.tensor([[-1.0, 0.0, 1.0]], dtype=torch.float64, requires_grad=True)
    binary.IRNetQuantizer(t_min=2, t_max=2)(weight).backward(torch.tensor([[0.0, 1.0, 0.0]]))
    torch.testing.assert_close(weight.grad, torch.tensor([[-1, 2, -1]], dtype=torch.float64) / 3)
    for make in (
        lambda: binary.TernaryQuantizer(-1),
        lambda: binary.IRNetQuantizer(0),
        lambda: binary.IRNetQuantizer(20),
    ):
        with pytest.raises(ValueError, match="threshold|t_min"):
            make()


@pytest.mark.parametrize(("slope", "expected"), [(1, [1, 2]), (0.5, [0.5, 1]), (torch.tensor([True, False]), [1, 0])])
def test_straight_through_is_exactly_its_value(slope, expected):
    x = torch.tensor([1e9, torch.inf], requires_grad=True)
    value = torch.tensor([0.1, -0.3], requires_grad=True)
    result = straight_through(value, x, slope)
    assert_identical(result, value)
    result.backward(torch.tensor([1.0, 2.0]))
    assert x.grad.tolist() == expected
    assert value.grad is None
    with pytest.raises(ValueError, match="must agree"):
        straight_through(value[:1], x)


def test_straight_through_takes_a_mask_and_a_change_in_place():
    x = torch.tensor([-1.0, 2.0], requires_grad=True)
    straight_through(x > 0, x).mul_(3).sum().backward()
    assert x.grad.tolist() == [3, 3]


def slopes(activation, x):
    result = activation(x.requires_grad_())
    grad = torch.randn_like(x)
    return result, grad, torch.autograd.grad(result, x, grad)[0]


@pytest.mark.parametrize("progress", [0.0, 0.5, 1.0])
def test_activation_gradients_that_follow_progress(progress):
    x, t = torch.randn(2, 3, 4, dtype=torch.float64), 1e-3 * 1e4**progress
    for gradient, slope in (("irnet", max(t, 1) * (1 - torch.tanh(t * x) ** 2)), (lambda x, p: x + p, x + progress)):
        activation = BinaryActivation(gradient=gradient)
        activation.progress = progress
        result, grad, found = slopes(activation, x.clone())
        assert_identical(result, methods.sign(x))
        torch.testing.assert_close(found, grad * slope)


def test_an_activation_that_nothing_tells_the_progress_warns():
    with pytest.warns(UserWarning, match="Nothing tells.*irnet.*progress"):
        slopes(BinaryActivation(gradient="irnet"), torch.randn(3))


@pytest.mark.parametrize("training", [True, False])
def test_the_recu_activation(training):
    x = 3 * torch.randn(2, 3, 4, 4, dtype=torch.float64)
    result, grad, found = slopes(BinaryActivation(gradient="recu").train(training), x)
    assert_identical(result, methods.sign(x))
    for image, outer, ours in zip(x.detach(), grad, found, strict=True):
        size = (image.var() + 1e-5).sqrt() if training else 1
        inner = outer * (2 - 2 * (image / size).abs()).clamp(min=0)
        through_size = (inner * image).sum() * (image - image.mean()) / ((image.numel() - 1) * size**3)
        torch.testing.assert_close(ours, inner / size - through_size * training)


@pytest.mark.parametrize("shape", [(5, 3), (5, 3, 3, 3)])
def test_learned_thresholds(shape):
    activation, x = BinaryActivation(gradient="polynomial", channels=3), torch.randn(shape)
    assert activation.shift.tolist() == [0, 0, 0]
    nn.init.normal_(activation.shift)
    shifted = (x.transpose(1, -1) + activation.shift.data).transpose(1, -1)
    result = activation(x)
    result.sum().backward()
    assert_identical(result, methods.sign(shifted))
    expected = (2 - 2 * shifted.abs()).clamp(min=0).transpose(0, 1).flatten(1).sum(1)
    torch.testing.assert_close(activation.shift.grad, expected)
    with pytest.raises(ValueError, match="3 channels"):
        activation(torch.randn(3, 1))
    assert not BinaryActivation().state_dict()
