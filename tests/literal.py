"""XNOR-Net's four steps, written out. This shares no code with the package."""

from contextlib import contextmanager

import torch
from torch import nn


def filters(layer, tensor):
    """A view of each filter, with its input channels first."""
    if not getattr(layer, "transposed", False):
        return list(tensor)
    return [one for group in tensor.chunk(layer.groups) for one in group.transpose(0, 1)]


class Literal:
    def __init__(self, net, names, gradient="normalized", scale=True, mean_center=True, clamp=True):
        layers = [net.get_submodule(name) for name in names]
        self.layers = list({layer.weight: layer for layer in layers}.values())
        self.gradient, self.scale, self.mean_center, self.clamp = gradient, scale, mean_center, clamp

    def centre(self):
        for layer in self.layers:
            for w in filters(layer, layer.weight.data) if layer.weight.requires_grad else []:
                if self.mean_center and len(w) > 2:
                    w -= w.mean(0, keepdim=True)
                if self.clamp:
                    w.clamp_(-1, 1)

    @contextmanager
    def binary(self):
        copies = [layer.weight.data.clone() for layer in self.layers]
        for layer in self.layers:
            for w in filters(layer, layer.weight.data):
                w.copy_(torch.where(w >= 0, 1, -1) * (w.abs().mean() if self.scale else 1))
        yield
        for layer, copy in zip(self.layers, copies, strict=True):
            layer.weight.data.copy_(copy)

    def scale_gradients(self):
        for layer in self.layers:
            if layer.weight.grad is None:
                continue
            for w, grad in zip(filters(layer, layer.weight.data), filters(layer, layer.weight.grad), strict=True):
                n, alpha, inside = w.numel(), w.abs().mean(), (w.abs() < 1).to(w.dtype)
                c = 1 - 1 / len(w) if self.mean_center and len(w) > 2 else 1
                if self.gradient == "ste":
                    grad *= w.abs() <= 1
                elif self.scale and self.gradient == "normalized":
                    grad *= (inside + (1 / (n * alpha) if alpha > 0 else 0)) * c
                elif self.scale and self.gradient == "xnor":
                    grad *= (alpha * inside + 1 / n) * c
                elif self.scale:
                    grad *= (n * alpha * inside + 1) * c


def train(net, names, batches, optimizers, *, accumulate=1, clip=None, skip=(), loss=None, after_step=None, **rule):
    steps = Literal(net, names, **rule)
    loss = loss or (lambda net, x, y: nn.functional.cross_entropy(net(x), y))
    for start in range(0, len(batches), accumulate):

        def closure(start=start):
            net.zero_grad()
            value = None
            with steps.binary():
                for index, (x, y) in list(enumerate(batches))[start : start + accumulate]:
                    if index not in skip:
                        value = loss(net, x, y) / accumulate
                        value.backward()
            steps.scale_gradients()
            if clip:
                nn.utils.clip_grad_norm_(net.parameters(), clip)
            return value

        steps.centre()
        optimizers[0].step(closure)
        for optimizer in optimizers[1:]:
            optimizer.step()
        if after_step:
            after_step()
    return net
