import argparse
import collections
import dataclasses
import enum
import math
import random
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import jsonargparse
import numpy as np
import pytest
import scipy.stats
import torch

from lightning_utils.functional import (
    digest,
    entropy,
    gather_md,
    int_histogram,
    mu_law_decode,
    mu_law_encode,
    sigfig,
    tensor_digest,
)
from tests.helpers import assert_identical, small_net


@pytest.mark.parametrize("levels", [2, 3, 255, 256, 65536])
def test_mu_law(levels):
    codes, mu = torch.arange(levels), levels - 1
    decoded = mu_law_decode(codes, levels)
    assert (decoded[0], decoded[-1]) == (-1, 1)
    assert_identical(mu_law_encode(decoded, levels), codes)
    assert mu_law_decode(codes.numpy().astype(np.uint16)[::-1], levels).tolist() == decoded.flip(0).tolist()
    signal = torch.cat([torch.randn(500), torch.tensor([0, 1, -1, torch.inf, -torch.inf])])
    for dtype in (torch.float16, torch.float32, torch.float64):
        x = signal.to(dtype)
        clamped = [max(-1, min(1, value)) for value in x.tolist()]
        expected = [int((math.copysign(math.log(1 + mu * abs(v), 1 + mu), v) + 1) / 2 * mu + 0.5) for v in clamped]
        assert mu_law_encode(x, levels).tolist() == mu_law_encode(x.numpy(), levels).tolist() == expected


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_int_histogram(dtype):
    values = torch.randint(100, (40, 50))
    counter = collections.Counter(values.flatten().tolist())
    values = values.to(getattr(torch, dtype))
    assert int_histogram(values, ignore=7 - 256).tolist() == [counter[i] for i in range(100)]
    out = torch.full((101,), 2**40)
    assert int_histogram(values, ignore=7, out=out) is out
    assert out.tolist() == [2**40 + counter[i] * (i != 7) for i in range(101)]
    nothing = torch.tensor([3, 3]).to(values.dtype)
    assert (int_histogram(nothing, ignore=3).tolist(), int_histogram(nothing, ignore=3, min_length=2).tolist()) == (
        [],
        [0, 0],
    )


def test_int_histogram_ignores_the_ends_of_each_dtype():
    for dtype in ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"):
        for marker in {np.iinfo(dtype).min, np.iinfo(dtype).max} - {0}:
            assert int_histogram(np.array([2, marker, 0, 2], dtype), ignore=marker).tolist() == [1, 0, 2]
    with pytest.raises(ValueError, match=str(2**64 - 1)):
        int_histogram(np.array([2**64 - 1], "uint64"), ignore=-1)
    assert int_histogram([]).tolist() == []


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda x: mu_law_encode(x, 256), [0.5, -0.25, 0.0]),
        (lambda x: mu_law_decode(x, 256), [3, 0, 255]),
        (int_histogram, [3, 0, 3]),
        (entropy, [3.0, 0.0, 1.0]),
        (tensor_digest, [3, 0, 1]),
    ],
)
def test_an_array_s_memory_changes_nothing(function, values):
    plain = np.array(values)
    swapped, backwards = plain.astype(plain.dtype.newbyteorder()), plain[::-1].copy()[::-1]
    for variant in (swapped, backwards, np.frombuffer(plain.tobytes(), plain.dtype)):
        np.testing.assert_array_equal(function(variant), function(plain))


def test_entropy():
    weights = (torch.rand(30, 6, dtype=torch.float64) * (torch.rand(30, 6) < 0.6)).index_fill(1, torch.tensor(0), 0.3)
    expected = scipy.stats.entropy(weights, base=2, axis=1)
    np.testing.assert_allclose(entropy(weights), expected, atol=1e-12)
    np.testing.assert_allclose(entropy(weights / weights.sum(1, keepdim=True), normalize=False), expected, atol=1e-12)
    for edge in (weights, torch.zeros(3), torch.tensor([1e-44, 1.0])):
        assert torch.autograd.grad(entropy(edge.requires_grad_()).sum(), edge)[0].isfinite().all()
    assert entropy(torch.zeros(3)) == 0
    assert entropy(torch.full((4,), 3e38)) == 2
    assert torch.autograd.gradcheck(entropy, (torch.rand(5, dtype=torch.float64).requires_grad_(),))


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("shape", [(), (0,), (4,), (2, 1, 3)])
def test_gather_md(dim, shape):
    source, query = torch.randn(3, 4, 5), torch.randint(3, shape)
    expected = torch.from_numpy(np.take(np.moveaxis(source.numpy(), dim, -1), query.numpy(), axis=-1))
    assert_identical(gather_md(source, dim, query.byte()), expected)
    assert_identical(gather_md(source, dim, query.numpy()), expected)
    if dim == 1:
        assert_identical(torch.compile(gather_md, backend="aot_eager", fullgraph=True)(source, dim, query), expected)


def test_tensor_digest():
    x = torch.randn(2, 3, 4, 4)
    same = [
        x.clone().requires_grad_(),
        x.to(memory_format=torch.channels_last),
        x.repeat_interleave(2, 3)[..., ::2],
        x.to_sparse(),
    ]
    assert {tensor_digest(item) for item in same} == {tensor_digest(x)}
    assert tensor_digest(torch.ones(1).expand(3)) == tensor_digest(torch.ones(3))
    assert tensor_digest(torch.ones(4, 4)[:1, 0]) == tensor_digest(torch.ones(1))
    zeros = [
        torch.zeros(shape, dtype=dtype)
        for shape in ((), (1,), (0,), (0, 2), (2, 1), (1, 2))
        for dtype in (torch.half, torch.bfloat16, torch.int16)
    ]
    others = [x, [x], [x, x], {"a": x}, {"b": x}, x.bfloat16(), x.nextafter(x + 1), *zeros]
    assert len({tensor_digest(item) for item in others}) == len(others)
    net = small_net()
    assert tensor_digest(net) == tensor_digest(dict(reversed(net.state_dict().items()))) != tensor_digest(small_net())
    assert tensor_digest(net.parameters()) == tensor_digest(list(net.parameters()))


@pytest.mark.filterwarnings("ignore:.*quantized tensor")
def test_a_quantized_tensor_s_digest_depends_on_its_scale():
    one, again, two = (torch.quantize_per_tensor(torch.ones(3) * k, 0.1 * k, 0, torch.qint8) for k in (1, 1, 2))
    assert torch.equal(one.int_repr(), two.int_repr())
    assert tensor_digest(one) == tensor_digest(again) != tensor_digest(two)


def test_digest():
    values = [
        None,
        True,
        1,
        1.0,
        "1",
        b"1",
        [1],
        {1},
        {1: 1},
        [],
        {},
        "",
        ["ab", "c"],
        ["a", "bc"],
        [[1], 2],
        [1, [2]],
        10**5000,
    ]
    assert len(set(map(digest, values))) == len(values)
    assert digest(argparse.Namespace(a=np.float64(0.5), b=Path("x"))) == digest({"b": "x", "a": 0.5})


def test_digest_tells_choices_apart_by_their_class():
    adam, sgd = (dataclasses.make_dataclass(name, ["lr"]) for name in ("Adam", "SGD"))
    one, other = (collections.namedtuple("Options", fields) for fields in ("lr decay", "decay lr"))
    members = [enum.Enum("Choice", name)[name] for name in ("ADAM", "LION")]
    values = [adam(1), sgd(1), {"lr": 1}, one(1, 2), other(1, 2), (1, 2), *members, 1, timedelta(1), timedelta(2)]
    assert len(set(map(digest, values))) == len(values)
    assert digest(one(lr=1, decay=2)) == digest(other(lr=1, decay=2))


def test_digest_of_a_parsed_config():
    parser = jsonargparse.ArgumentParser()
    parser.add_argument("--config", action="config")
    parser.add_argument("--data.items", type=int)
    Path("c.yaml").write_text("data: {items: 3}")
    expected = digest({"config": ["c.yaml"], "data": SimpleNamespace(items=3)})
    assert digest(parser.parse_args(["--config", "c.yaml"])) == expected


def test_digests_are_the_same_in_every_process_and_release():
    assert (
        digest({"set": {"a", "b", "c"}, "lr": 0.1, "n": [1, None, True]})
        == "15e946367963204ccefc10f53e8eacbc864421eb0ea81fbf736e644ebb5a77a7"
    )
    assert (
        tensor_digest({"w": torch.arange(6).view(2, 3).bfloat16()})
        == "ad18eaf9e28f5827c673fa2cc24f67814aad4fa65b49801740296c9eb9460bdf"
    )


@pytest.mark.cuda
def test_a_digest_ignores_the_device():
    x = torch.randn(5)
    assert tensor_digest(x.cuda()) == tensor_digest(x)


def test_sigfig():
    cases = {0: "0.000", -0.1234: "-0.123", 999.6: "1000.", 99960: "1.00e+05", 0.09996: "0.100", -1e-7: "-1.00e-07"}
    assert {value: sigfig(value) for value in cases} == cases
    assert [sigfig(value) for value in (math.nan, math.inf, -math.inf, -0.0, torch.tensor(2))] == [
        "  nan",
        "  inf",
        " -inf",
        "0.000",
        "2.000",
    ]
    generator = random.Random(0)
    for _ in range(2000):
        value, digits, width = (
            generator.gauss(0, 1) * 10 ** generator.randint(-8, 12),
            generator.randint(1, 6),
            generator.randint(1, 12),
        )
        text = sigfig(value, digits, width)
        assert float(text) == float(f"{value:.{digits}g}")
        assert "e" in text or len(text.lstrip("-")) == width


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mu_law_encode(np.array([np.nan]), 256), "NaN"),
        (lambda: mu_law_encode(torch.tensor([300]), 256), "PCM"),
        (lambda: mu_law_encode(torch.zeros(1), 1), "n_quanta"),
        (lambda: mu_law_decode(torch.tensor([256]), 256), "got 256"),
        (lambda: int_histogram(torch.tensor([-1])), "ignore=-1"),
        (lambda: int_histogram(torch.tensor([0.5])), "integers"),
        (lambda: int_histogram(torch.tensor([5]), out=torch.zeros(5, dtype=torch.long)), "6 or more"),
        (lambda: entropy(torch.tensor([-1.0, 2.0])), "negative"),
        (lambda: gather_md(torch.zeros(3), 0, torch.tensor([True])), "integer"),
        (lambda: digest({"f": print}), "no stable digest"),
        (lambda: tensor_digest("model.pt"), "load it first"),
        (lambda: int_histogram(np.ma.array([1, 2], mask=[0, 1])), "mask"),
        (lambda: int_histogram(torch.tensor([1]), out=np.zeros(2, np.int64)), "from_numpy"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
