from dataclasses import replace

import torch

from lightning_utils.binary import accelerate
from lightning_utils.binary.inference import target
from lightning_utils.binary.inference.engine import compiled
from lightning_utils.binary.inference.forward import Traced
from lightning_utils.binary.inference.network import Step
from lightning_utils.scheme.inputs import IntegerInput, set_input
from lightning_utils.scheme.layout import Layout
from lightning_utils.scheme.levels import Levels
from lightning_utils.scheme.notes import set_note


def signs(*shape):
    return torch.randint(2, shape) * 2.0 - 1


def accelerated(model, example):
    return accelerate(model, example, verbose=False)


def network_of(model, example):
    """Calling it is the reference interpreter."""
    return Traced.of(model.eval(), [example]).network


def fused(model, example, name=None, **changes):
    """The compiled network alone, which cannot fall back on the model's own code."""
    return compiled(
        network_of(model, example), replace(target.available()[name] if name else target.chosen(), **changes)
    )


def steps_of(network):
    return [node.op for node in network.nodes if isinstance(node.op, Step)]


def with_integers(layer, integers, inputs=None, scale=1.0, step=1.0):
    """Give a layer random weights among `integers`, and round its input to the range `inputs`."""
    levels = Levels.even(Layout(), integers, torch.as_tensor(scale).reshape(-1, 1))
    layer.weight.data = levels.values(torch.randint(len(integers), layer.weight.shape))
    set_note(layer.weight, levels)
    if inputs is not None:
        set_input(layer, IntegerInput(torch.tensor(step), inputs[0], inputs[-1]))
    return layer.eval().requires_grad_(False)


def assert_same_scores(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
