from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from lightning_utils.binary import (
    BinaryActivation,
    BitNetQuantizer,
    TernaryQuantizer,
    binarized,
    binary_summary,
    load_packed,
    save_packed,
)
from lightning_utils.models import BinaryResNet, PreActResNet, XNORNet
from tests.helpers import assert_identical, needs_torchscript, small_net, snapshot


def assorted():
    shared = nn.Linear(5, 5)
    layers = [nn.Conv1d(3, 5, 3), nn.Conv2d(4, 4, 3, groups=4), nn.Conv3d(2, 3, 1), nn.BatchNorm2d(3), shared, shared]
    layers += [nn.ConvTranspose2d(6, 4, 3, groups=2), nn.ConvTranspose1d(3, 5, 2), nn.LayerNorm((2, 3))]
    return nn.Sequential(*layers)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("scale", [True, False])
def test_a_round_trip_changes_no_bit(dtype, scale):
    source, loaded = assorted().to(dtype), assorted().to(dtype)
    source[0].weight.data[0] = 0
    with binarized(source, layers="*", scale=scale):
        save_packed(source, "m.safetensors")
        load_packed(loaded, "m.safetensors")
        assert_identical(snapshot(loaded), snapshot(source))
    packed = [key.split(".")[0] for key in safetensors.torch.load_file("m.safetensors") if key.endswith(":signs")]
    assert sorted(packed) == list("012467")  # layer 5 is layer 4 again


def two_levels(weight):
    """AdaBin's kind: a mean, and a step to either side of it."""
    mean, spread = (x.view(-1, *[1] * (weight.ndim - 1)) for x in (weight.flatten(1).mean(1), weight.flatten(1).std(1)))
    return torch.where(weight > mean, mean + spread, mean - spread)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("quantizer", "bits", "numbers"),
    [
        (TernaryQuantizer(), 2, 1),
        (BitNetQuantizer(), 2, 1),
        (lambda w: w + (TernaryQuantizer()(w) - w), 2, 1),
        (lambda w: (w + (w.sign() - w)) * -0.3, 1, 1),
        (two_levels, 1, 2),
        (lambda w: w + (two_levels(w) - w), 1, 2),
        (lambda w: (w > 0).to(w.dtype), 1, 2),
        (lambda w: 0.3 * (w > 0.02).to(w.dtype) - 0.7 * (w < -0.02).to(w.dtype), 2, 3),
    ],
)
def test_any_two_levels_take_one_bit_and_any_three_take_two(quantizer, bits, numbers, dtype):
    def build():
        return nn.Sequential(nn.Conv2d(8, 8, 3, bias=False), nn.ConvTranspose2d(8, 6, 3, groups=2, bias=False)).to(
            dtype
        )

    source, loaded = build(), build()
    with binarized(source, layers="*", quantizer=quantizer):
        report = save_packed(source, "m")
        load_packed(loaded, "m")
        assert_identical(snapshot(loaded), snapshot(source))
    assert (report.binary if bits == 1 else report.ternary) == ["0.weight", "1.weight"]
    size = sum(value.nbytes for value in safetensors.torch.load_file("m").values())
    assert size <= (576 + 216) * bits / 8 + (8 + 8) * numbers * dtype.itemsize
    rows = binary_summary(loaded, torch.ones(1, 8, 3, 3, dtype=dtype)).rows
    assert ([row.weight_bits for row in rows], sum(row.bytes for row in rows)) == ([bits, bits], size)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_real_weights_are_not_taken_for_levels(dtype):
    net = nn.Sequential(*[nn.Linear(inputs, 70) for inputs in (1, 2, 3, 4, 100, 300, 5000)]).to(dtype)
    with pytest.raises(ValueError, match="no binary weights"):
        save_packed(net, "m")


def test_a_resnet_is_28_times_smaller_as_the_summary_says():
    net, loaded, x = PreActResNet().eval(), PreActResNet().eval(), torch.rand(1, 3, 8, 8)
    with binarized(net):
        save_packed(net, "m")
        load_packed(loaded, "m")
        assert_identical(loaded(x), net(x))
    summary = binary_summary(loaded, x)
    assert summary.float_bytes == sum(value.nbytes for value in net.state_dict().values())
    assert sum(row.bytes for row in summary.rows) == sum(
        value.nbytes for value in safetensors.torch.load_file("m").values()
    )
    assert summary.float_bytes / Path("m").stat().st_size > 28


def test_no_binary_weights():
    net = small_net()
    nn.init.ones_(net[7].weight)
    with pytest.raises(ValueError, match="no binary weights"):
        save_packed(net, "m")
    assert not Path("m").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-9], "damaged"),
        (lambda data: b"PK" + data, "no safetensors"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "damaged"),
        (lambda data: data.replace(b'"version":"3"', b'"version":"4"'), "version 4.*Upgrade"),
        (lambda data: safetensors.torch.save({"a": torch.ones(1)}), "not written by"),
        (lambda data: data, r"wrong shape: 9\.weight"),
    ],
)
def test_a_bad_file_leaves_the_model_unchanged(change, message):
    with binarized(small_net(classes=5)) as source:
        save_packed(source, "m")
    Path("m").write_bytes(change(Path("m").read_bytes()))
    net = small_net()
    before = snapshot(net)
    with pytest.raises(ValueError, match=message):
        load_packed(net, "m")
    assert_identical(snapshot(net), before)


def test_the_summary():
    net, x = XNORNet(width=4), torch.rand(2, 3, 8, 8)
    before = snapshot(net)
    with binarized(net):
        summary = binary_summary(net, x)
    assert_identical(snapshot(net), before)
    assert net.training
    precisions = [(row.weight_bits, row.input_bits) for row in summary.rows if row.weight_bits]
    assert precisions == [(32, 32), *[(1, 1)] * 5, (32, 32)]
    assert sum(row.parameters for row in summary.rows) == sum(p.numel() for p in net.parameters())
    assert "features.17" in str(summary)
    assert summary._repr_html_().count("<tr>") == len(summary.rows) + 2
    for model in (net, nn.ConvTranspose2d(3, 6, 3, 2, groups=3)):
        with FlopCounterMode(display=False) as counter:
            model(x)
        assert 2 * sum(row.multiply_adds for row in binary_summary(model, x).rows) == counter.get_total_flops()


def test_operations_are_for_one_sample():
    with binarized(BinaryResNet()) as net:
        summary = binary_summary(net, torch.rand(3, 3, 32, 32))
    each = 16 * 16 * 9 * 32 * 32  # of a convolution that keeps its size; the two that halve it do half as many
    assert (summary.bops, summary.flops) == (17 * each, 3 * 16 * 9 * 32 * 32 + 64 * 10)
    assert summary.ops == summary.bops / 64 + summary.flops
    assert "40,108,032 bops, 443,008 flops, 1,069,696 ops" in str(summary)
    with binarized(BinaryResNet(), quantizer=TernaryQuantizer()) as net:
        assert binary_summary(net, torch.rand(1, 3, 32, 32)).bops == 0


def test_operations_outside_convolution_and_linear_layers():
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights, self.recurrent = nn.Parameter(torch.randn(4, 4, 3)), nn.LSTM(6, 5, batch_first=True)

        def forward(self, x):
            x = nn.functional.conv1d(x.sign(), weight=self.weights.sign(), padding=1)
            return self.recurrent(nn.functional.scaled_dot_product_attention(*[x[None]] * 3)[0])

    summary = binary_summary(Own(), torch.randn(1, 4, 6))
    convolution, attention, recurrent = 4 * 4 * 3 * 6, 2 * 4 * 4 * 6, 4 * 4 * 5 * (6 + 5)
    assert [row.multiply_adds for row in summary.rows] == [convolution + attention, recurrent]
    assert (summary.bops, summary.flops) == (convolution, attention + recurrent)
    assert torch.backends.mkldnn.enabled


@pytest.mark.parametrize(
    ("gradient", "slopes"), [("ste", [0, 1, 1, 1, 1, 1, 0]), ("polynomial", [0, 0, 1, 2, 2, 1.5, 0])]
)
def test_the_activation(gradient, slopes):
    x = torch.tensor([-1.5, -1, -0.5, -0.0, 0, 0.25, 2], requires_grad=True)
    y = BinaryActivation(gradient=gradient)(x)
    assert y.tolist() == [-1, -1, -1, 1, 1, 1, 1]
    assert torch.autograd.grad(3 * y.sum(), x)[0].tolist() == [3 * slope for slope in slopes]


def test_layers_with_the_same_signs_and_other_scales_are_not_tied():
    net, loaded = (nn.Sequential(nn.Linear(8, 3), nn.Linear(8, 3)) for _ in range(2))
    net[0].weight.data = net[0].weight.sign()
    net[1].weight.data = 2 * net[0].weight.data
    save_packed(net, "m")
    load_packed(loaded, "m")
    assert_identical(snapshot(loaded), snapshot(net))


@needs_torchscript
@pytest.mark.filterwarnings("ignore")  # tracing is deprecated, but ONNX's older exporter uses it
@torch.no_grad()
def test_a_traced_activation_compares_out_of_place():
    assert "ge_" not in str(torch.jit.trace(BinaryActivation(), torch.randn(7)).inlined_graph)
