"""Learned steps, for weights and inputs, and what is stored and reported of any width."""

import copy
import itertools
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional

from lightning_utils import binary
from lightning_utils.binary import (
    IntegerActivation,
    IntegerQuantizer,
    binary_summary,
    load_packed,
    quantize,
    save_packed,
)
from tests import methods
from tests.helpers import assert_identical, batches, needs_torchscript, small_net, snapshot


def calibrated(net=None, **options):
    return quantize(small_net() if net is None else net, batches(), verbose=False, **options)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("function", [torch.relu, functional.gelu, torch.tanh, torch.neg])
def test_inputs_equal_torchs_learnable_fake_quantization(bits, function):
    x, quantizer = function(torch.randn(4, 100)).requires_grad_(), IntegerActivation(bits)
    quantizer.setup(x / 2)
    step, zero_point = quantizer.step.detach()[None].requires_grad_(), quantizer.zero_point[None]
    expected = torch._fake_quantize_learnable_per_tensor_affine(x, step, zero_point, 0, 2**bits - 1, 1.0)
    torch.testing.assert_close(result := quantizer(x), expected)
    # torch counts the half step beyond each end as inside, and the paper does not.
    codes = x.detach() / step.detach() + zero_point
    grad = torch.randn_like(x) * ((codes.abs() > 0.51) & ((codes - 2**bits + 1).abs() > 0.51))
    ours, theirs = (
        torch.autograd.grad(result, [x, quantizer.growth], grad),
        torch.autograd.grad(expected, [x, step], grad),
    )
    torch.testing.assert_close(ours, (theirs[0], (theirs[1] * step).sum().detach()), rtol=1e-3, atol=1e-4)
    assert quantizer(torch.zeros(1)) == 0


@pytest.mark.parametrize("function", [torch.relu, functional.gelu, torch.tanh])
def test_calibration_leaves_about_the_least_squared_error(function):
    def error(step, z):
        return ((x / step).round().clamp(-z, 15 - z) * step - x).square().sum()

    x, quantizer = function(2 * torch.randn(4000)), IntegerActivation(4)
    x[0] = 12
    quantizer.setup(x)
    least = min(itertools.starmap(error, itertools.product(torch.linspace(0.02, 1, 99), range(16))))
    assert (quantizer(x) - x).square().sum() < 1.02 * least < 0.9 * error(12 / 15, 0)
    assert (quantizer.zero_point == 0) or function is not torch.relu


def test_two_bits_with_and_without_a_zero():
    weight = torch.randn(3, 400, dtype=torch.float64)
    errors = {}
    for zero, integers in ((True, [-2, -1, 0, 1]), (None, [-1.5, -0.5, 0.5, 1.5])):
        (quantizer := IntegerQuantizer(2, zero=zero)).setup(weight)
        assert (quantizer(weight) / quantizer.step).round(decimals=6).unique().tolist() == integers
        errors[zero] = (quantizer(weight) - weight).square().sum()
    assert errors[None] < errors[True]
    torch.testing.assert_close(quantizer(weight), methods.values(methods.OddLSQ(weight), 0))


@pytest.mark.parametrize("sign", [1, -1])
def test_a_step_stays_positive_and_finite_and_decay_leaves_it_alone(sign):
    (quantizer := IntegerQuantizer(4)).setup(weight := torch.randn(2, 9))
    first, optimizer = quantizer.step.detach(), torch.optim.SGD(quantizer.parameters(), lr=1e6, weight_decay=0.1)
    quantizer.growth.grad = torch.zeros_like(first)
    optimizer.step()
    assert_identical(quantizer.step, first)
    quantizer.growth.grad += sign
    optimizer.step()
    assert (quantizer.step > 0).all()
    assert quantizer(weight).isfinite().all()


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_width_is_packed_at_that_many_bits(bits, dtype):
    def build():
        layers = nn.Conv2d(3, 8, 3, bias=False), nn.ConvTranspose2d(8, 6, 2, groups=2), nn.Conv2d(6, 6, 3, groups=6)
        return nn.Sequential(*layers).to(dtype).eval()

    source, loaded, x = calibrated(build(), weights=bits, activations=8, layers="*"), build(), batches()[0][0].to(dtype)
    assert save_packed(source, "m").bits == dict.fromkeys(["0.weight", "1.weight", "2.weight"], bits)
    load_packed(loaded, "m")
    assert_identical(snapshot(loaded), snapshot(source))
    assert_identical(loaded(x), source(x))
    stored = safetensors.torch.load_file("m")
    assert stored["0.weight:codes" if bits > 1 else "0.weight:signs"].nbytes == 8 * 27 * bits // 8
    summary = binary_summary(loaded, x)
    assert [(row.weight_bits, row.input_bits) for row in summary.rows if row.weight_bits] == [(bits, 8)] * 3
    assert sum(row.bytes for row in summary.rows) == sum(value.nbytes for value in stored.values())
    assert summary.bit_operations == summary.flops * bits * 8
    assert save_packed(loaded, "again").bits["2.weight"] == bits


def test_the_codes_are_those_that_the_manual_describes():
    layer = nn.Linear(8, 2, bias=False)
    layer.weight.data = torch.tensor([[-4, -3, -2, -1, 0, 1, 2, 3]]) * torch.tensor([[0.3], [0.7]])
    save_packed(layer, "m")
    stored = safetensors.torch.load_file("m")
    assert bytes(stored["weight:codes"].tolist()) == int("000001010011100101110111" * 2, 2).to_bytes(6)
    assert stored["weight:scales"].tolist() == pytest.approx([0.3, 0.7])


def unsigned(weight):
    low, high = weight.flatten(1).aminmax(dim=1)
    step = ((high - low) / 15).view(-1, *[1] * (weight.ndim - 1))
    zero_point = (-low.view_as(step) / step).round()
    return ((weight / step + zero_point).round().clamp(0, 15) - zero_point) * step


def dorefa(weight):
    squashed = weight.tanh() / weight.tanh().abs().max() / 2 + 0.5
    return 2 * (squashed * 7).round() / 7 - 1


def powers_of_two(weight):
    return weight.sign() * weight.abs().log2().round().clamp(-14, -3).exp2() * 0.7


@pytest.mark.parametrize(("rule", "bits"), [(unsigned, 4), (dorefa, 3), (powers_of_two, 5)])
def test_a_strangers_levels_are_packed_and_counted(rule, bits):
    class Own(nn.Conv2d):
        def forward(self, x):
            x = x + ((x.clamp(0, 1) * 3).round() / 3 - x).detach()
            return functional.conv2d(x, self.weight + (rule(self.weight) - self.weight).detach(), padding=1)

    torch.manual_seed(1)
    own, plain, loaded = (nn.Sequential(kind(16, 16, 3, bias=False)) for kind in (Own, nn.Conv2d, nn.Conv2d))
    plain[0].weight.data = rule(own[0].weight.data)
    assert save_packed(plain, "m").bits == {"0.weight": bits}
    load_packed(loaded, "m")
    assert_identical(snapshot(loaded), snapshot(plain))
    summary = binary_summary(own, torch.rand(2, 16, 4, 4))
    assert (summary.rows[0].weight_bits, summary.rows[0].input_bits) == (bits, 2)
    assert summary.bit_operations == 16 * 16 * 9 * 16 * bits * 2
    assert summary.rows[0].bytes < 16 * 16 * 9 * bits / 8 + 200 > Path("m").stat().st_size - 1000


def test_scaled_signs_and_signs_that_a_sum_misses_count_as_binary():
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.latent = nn.Parameter(torch.randn(16, 64))

        def forward(self, x):
            weight = self.latent.sign() * self.latent.abs().mean(1, keepdim=True)
            return 0.7 * x.sign() @ (self.latent + (weight - self.latent)).T

    assert binary_summary(Own(), torch.randn(2, 64)).bops == 16 * 64


def test_attention_is_counted_at_its_bits():
    net = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    small = quantize(net, [x := torch.randn(2, 5, 8)], weights=4, activations=8, layers="*", verbose=False)
    rows = {row.name: (row.weight_bits, row.input_bits) for row in binary_summary(small, x).rows if row.weight_bits}
    assert rows == {"self_attn": (4, 32), "self_attn.out_proj": (4, 32), "linear1": (4, 8), "linear2": (4, 8)}
    products, attention = 5 * 8 * 8, 2 * 5 * 5 * 8
    assert binary_summary(small, x).bit_operations == 4 * products * 4 * (32 + 8) + attention * 32 * 32


def test_a_note_counts_only_while_the_weights_are_on_its_levels():
    small = calibrated(weights=4)
    small[2].weight.data += torch.rand_like(small[2].weight)
    assert save_packed(small, "m").bits == {"7.weight": 4}


def test_a_plain_model_refuses_quantized_inputs_and_a_file_without_them_takes_them_off():
    small, plain, x = calibrated(activations=2), small_net().eval(), batches()[0][0]
    with pytest.raises(RuntimeError, match="Unexpected key.*2.input_quantizer.step"):
        small_net().load_state_dict(small.state_dict())
    assert not any("input_quantizer" in name for name, _ in small.named_parameters())
    torch.save(plain.state_dict(), "plain.pt")
    binary.weights_file.WeightsFile.read("plain.pt").load_without_normalization(small)
    assert_identical(small(x), plain(x))
    assert "forward" not in vars(small[2])


def test_a_model_that_has_run_compiled_notices_its_loaded_inputs():
    small, loaded, x = calibrated(weights=4, activations=2), small_net().eval(), batches()[0][0]
    save_packed(small, "m")
    torch.compiler.reset()
    compiled = torch.compile(loaded, backend="aot_eager", fullgraph=torch.__version__ >= "2.14")
    compiled(x)
    load_packed(loaded, "m")
    torch.testing.assert_close(compiled(x), small(x))


@pytest.mark.parametrize("bits", [1, 3])
def test_other_ways_to_run_a_model_keep_its_inputs(bits):
    onnxruntime = pytest.importorskip("onnxruntime")
    small, x = calibrated(weights=bits, activations=bits), batches()[0][0]
    binary.export_onnx(small, x, "m.onnx")
    torch.save(small, "pickled.pt")
    fast = binary.accelerate(small, x, verbose=False)
    results = [fast(x), copy.deepcopy(small)(x), torch.load("pickled.pt", weights_only=False)(x)]
    results.append(torch.from_numpy(onnxruntime.InferenceSession("m.onnx").run(None, {"images": x.numpy()})[0]))
    torch.testing.assert_close(results, [small(x)] * 4)


@needs_torchscript
@pytest.mark.filterwarnings("ignore")
def test_a_trace_keeps_the_inputs_and_a_script_does_not_drop_them():
    small, (x, other) = calibrated(activations=2), [x for x, _ in batches(2)]
    assert_identical(torch.jit.trace(small, x)(other), small(other))
    with pytest.raises(Exception, match="InputFirst|__name__|__qualname__|source"):
        torch.jit.script(small)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_cast_keeps_the_levels(dtype):
    small, loaded = calibrated(weights=8).to(dtype), small_net().to(dtype)
    assert save_packed(small, "m").bits == {"2.weight": 8, "7.weight": 8}
    load_packed(loaded, "m")
    assert_identical(snapshot(loaded), snapshot(small))
    assert_identical(calibrated(loaded, weights=8)[2].weight, small[2].weight)


def test_calibrating_again_forgets_what_was_learned():
    used, fresh, x = IntegerActivation(4), IntegerActivation(4), torch.randn(999)
    used.growth.data.fill_(1)
    for quantizer in (used, fresh):
        quantizer.setup(x)
    assert_identical(used(x), fresh(x))


def test_a_sign_passes_the_gradient_of_inputs_within_one():
    x = torch.tensor([-1.5, -1, -0.2, 0, 1, 1.01], requires_grad=True)
    (signs := IntegerActivation(1)(x)).sum().backward()
    assert (signs.tolist(), x.grad.tolist()) == ([-1, -1, -1, 1, 1, 1], [0, 1, 1, 1, 1, 0])


def test_zero_points_beyond_a_signed_byte_are_packed():
    codes = torch.stack([torch.randperm(256) for _ in range(3)])
    source, loaded = nn.Linear(256, 3), nn.Linear(256, 3)
    source.weight.data = (codes - torch.tensor([[3], [200], [250]])) * torch.tensor([[0.25], [0.5], [0.125]])
    assert save_packed(source, "m").bits == {"weight": 8}
    assert safetensors.torch.load_file("m")["weight:zero_points"].tolist() == [3, 200, 250]
    load_packed(loaded, "m")
    assert_identical(snapshot(loaded), snapshot(source))
