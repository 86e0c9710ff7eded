"""The one detector finds what any even or uneven quantizer leaves, exactly, and nothing in real weights."""

import random

import pytest
import torch
from torch import nn

from lightning_utils.scheme.detection import find_levels, snap
from lightning_utils.scheme.layout import Layout


def drawn_case(seed):
    """Integers times scales, as a stranger's quantizer might make them, with the number of bits."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    bits, filters, inputs = draw.randint(2, 8), draw.randint(6, 9), draw.choice([9, 27, 300])
    codes = torch.randint(2**bits, (filters, inputs), generator=generator)
    codes[:, :4] = torch.tensor([0, 1, 2, 2**bits - 1])
    zero_points = {
        "signed": 2 ** (bits - 1),
        "odd": (2**bits - 1) / 2,
        "for each filter": torch.randint(2**bits, (filters, 1), generator=generator),
    }[draw.choice(["signed", "odd", "for each filter"])]
    dtype = draw.choice([torch.float32, torch.float64])
    scales = torch.rand(draw.choice([1, filters]), 1, generator=generator, dtype=dtype) * 10 ** draw.uniform(-4, 2)
    return (codes - zero_points).to(dtype) * scales, bits


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_even_levels_are_found_with_their_bits(first):
    for seed in range(first, first + 50):
        weight, bits = drawn_case(seed)
        for stored in (weight, weight.T):
            levels = find_levels(stored)
            assert (levels.bits, levels.integers is not None) == (bits, True), seed
            assert torch.equal(levels.values(levels.codes(stored)), stored)


@pytest.mark.parametrize("first", range(0, 100, 50))
def test_a_straight_through_sum_is_put_back_on_its_levels(first):
    for seed in range(first, first + 50):
        weight, bits = drawn_case(seed)
        latent = weight + weight.abs().amax(1, keepdim=True) * torch.randn_like(weight)
        snapped = snap(latent + (weight - latent), latent)
        assert find_levels(snapped).bits == bits, seed
        torch.testing.assert_close(snapped, weight, rtol=0, atol=1e-5 * float(weight.abs().max()))


@pytest.mark.parametrize("scales", [torch.ones(1, 1), torch.rand(6, 1)], ids=["one table", "one for each filter"])
def test_uneven_levels(scales):
    weight = torch.randn(11)[torch.randint(11, (6, 200))] * scales
    levels = find_levels(weight)
    assert (levels.bits, levels.integers, len(levels.table)) == (4, None, len(scales))
    assert levels.hold(weight)
    assert not levels.hold(weight.nextafter(2 * weight))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_real_weights_have_no_levels(dtype):
    sizes = [(1, 1), (1, 70), (2, 9), (4, 2), (9, 32), (27, 4), (64, 64), (300, 8), (5000, 3)]
    for inputs, filters in sizes:
        for weight in (nn.Linear(inputs, filters).weight, torch.randn(filters, inputs)):
            assert find_levels(weight.to(dtype), Layout()) is None, (inputs, filters)
    for value in (0.0, 1.0, torch.nan, torch.inf):
        assert find_levels(torch.full((8, 40), value, dtype=dtype)) is None


@pytest.mark.parametrize("shape", [(64, 576), (8, 72), (256, 64)])
@pytest.mark.parametrize("share", [0.5, 0.8, 0.95])
def test_pruned_weights_are_real_unless_they_are_quantized_too(shape, share):
    weight = torch.randn(shape)
    weight *= weight.abs() > weight.abs().quantile(share)
    assert find_levels(weight, Layout()) is None
    assert find_levels((weight * 2).round().clamp(-7, 7) * 0.3).bits <= 4
