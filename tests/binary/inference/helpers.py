import torch

from lightning_utils.binary import accelerate
from lightning_utils.binary.inference.fused import FusedForward


def signs(*shape):
    return torch.randint(2, shape) * 2.0 - 1


def accelerated(model, example):
    return accelerate(model, example, verbose=False)


def fused(model, example):
    """The accelerated model's program alone, which cannot fall back on the model's own code."""
    forward = accelerated(model, example).forward
    assert isinstance(forward, FusedForward)
    return forward.program


def assert_same_scores(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
