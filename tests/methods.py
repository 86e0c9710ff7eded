"""Each low-bit method, filter by filter and with its gradient by hand, and a loop that trains by them.

The literal methods share no code with the package, and use no autograd.
"""

import copy
import math
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn

from lightning_utils import binary
from lightning_utils.binary import Quantizer, straight_through


def sign(x):
    return torch.where(x >= 0, 1, -1).to(x.dtype)


def through_standardization(w, grad, deviation):
    """The gradient of `(w - mean(w)) / deviation`, where that is the root of the unbiased variance plus a constant."""
    centred = w - w.mean()
    return (grad - grad.mean() - centred * (grad * centred).sum() / ((w.numel() - 1) * deviation**2)) / deviation


class Method:
    """`forward` gives one filter's values. `backward` gives its gradient, and adds to that of any learned scale."""

    def __init__(self, layer):
        self.layer, self.learned, self.buffers = layer, [], []

    def project(self):
        pass

    def before_training_call(self):
        pass

    def backward(self, i, w, grad, p):
        return grad


class XNOR(Method):
    def project(self):
        for w in self.layer:
            w.copy_((w - w.mean(0, keepdim=True)).clamp(-1, 1))

    def forward(self, i, w, p):
        return sign(w) * w.abs().mean()

    def backward(self, i, w, grad, p):
        return grad * ((w.abs() < 1) + 1 / (w.numel() * w.abs().mean())) * (1 - 1 / len(w))


class LearnedScale(Method):
    def __init__(self, layer):
        super().__init__(layer)
        self.a = nn.Parameter(torch.stack([w.abs().mean() for w in layer]))
        self.learned = [self.a]

    def forward(self, i, w, p):
        return sign(w) * self.a[i]

    def backward(self, i, w, grad, p):
        self.a.grad[i] += (grad * sign(w)).sum()
        return grad * self.a[i] * (w.abs() <= 1)


class IRNet(Method):
    def forward(self, i, w, p):
        v = (w - w.mean()) / w.std()
        return sign(v) * 2 ** round(math.log2(v.abs().mean()))

    def backward(self, i, w, grad, p):
        v, t = (w - w.mean()) / w.std(), 1e-3 * (10 / 1e-3) ** p
        slope = max(t, 1) * (1 - torch.tanh(t * v) ** 2)
        return through_standardization(w, grad * slope * 2 ** round(math.log2(v.abs().mean())), w.std())


class ReCU(LearnedScale):
    def v(self, w):
        return 2 * math.sqrt(2) * (w - w.mean()) / (w.var() + 1e-5).sqrt()

    def forward(self, i, w, p):
        return sign(self.v(w)) * self.a[i]

    def backward(self, i, w, grad, p):
        tau = 0.85 + 0.14 * (math.e**p - 1) / (math.e - 1)
        q = -torch.stack([self.v(each) for each in self.layer]).abs().mean() * math.log(2 - 2 * tau)
        self.a.grad[i] += (grad * sign(self.v(w))).sum()
        inner = grad * self.a[i] * (self.v(w).abs() <= q) * 2 * math.sqrt(2)
        return through_standardization(w, inner, (w.var() + 1e-5).sqrt())


class Ternary(Method):
    def forward(self, i, w, p):
        kept = w.abs() > 0.75 * w.abs().mean()
        return sign(w) * kept * w.abs()[kept].mean()


class BitNet(Method):
    def forward(self, i, w, p):
        c = max(self.layer.abs().mean(), 1e-5)
        return c * (w / c).round().clamp(-1, 1)


class LSQ(Method):
    """The integers from -8 to 7. The step is the best of 40, times `exp(a)`."""

    LEVELS = tuple(range(-8, 8))

    def __init__(self, layer):
        super().__init__(layer)
        self.first = torch.stack([min(self.candidates(w), key=lambda s: self.error(w, s)) for w in layer])
        self.a = nn.Parameter(layer.new_zeros(len(layer)))
        self.learned = [self.a]

    def candidates(self, w):
        return [max(w.max() / self.LEVELS[-1], w.min() / self.LEVELS[0]) * (share / 40) for share in range(40, 0, -1)]

    def error(self, w, s):
        return (self.nearest(w / s) * s - w).square().sum()

    def nearest(self, u):
        levels = u.new_tensor(self.LEVELS).flip(0)
        return levels[(u[..., None] - levels).abs().argmin(-1)]

    def forward(self, i, w, p):
        s = self.first[i] * self.a[i].exp()
        return self.nearest(w / s) * s

    def backward(self, i, w, grad, p):
        s = self.first[i] * self.a[i].exp()
        inside = (self.LEVELS[0] < w / s) & (w / s < self.LEVELS[-1])
        self.a.grad[i] += s * (grad * (self.nearest(w / s) - inside * w / s)).sum()
        return grad * inside


class OddLSQ(LSQ):
    LEVELS = (-1.5, -0.5, 0.5, 1.5)


class Uncentred(XNOR):
    def project(self):
        pass

    def backward(self, i, w, grad, p):
        return grad * ((w.abs() < 1) + 1 / (w.numel() * w.abs().mean()))


class Real(Method):
    def forward(self, i, w, p):
        return w


def halved_signs(weight):
    """A user's function, written in the way that misses its levels by rounding. Each use halves the weights."""
    levels = weight.sign() * weight.abs().flatten(1).mean(1).view(-1, *[1] * (weight.ndim - 1)) / 2
    return weight + (levels - weight).detach()


class HalvedSigns(Method):
    def forward(self, i, w, p):
        return sign(w) * w.abs().mean() / 2


class Tracking(Quantizer):
    """A user's class with all that the socket offers: a parameter, a buffer, a projection and `progress`."""

    def setup(self, weight):
        self.gain = nn.Parameter(torch.ones(len(weight), *[1] * (weight.ndim - 1)))
        self.register_buffer("size", weight.abs().mean())

    def project_(self, weight):
        weight.mul_(0.9)

    def forward(self, weight):
        if self.training:
            self.size.copy_((self.size + weight.detach().abs().mean()) / 2)
        return straight_through(weight.sign() * self.size * (1 + self.progress), weight) * self.gain


class LiteralTracking(Method):
    def __init__(self, layer):
        super().__init__(layer)
        self.a, self.size = nn.Parameter(layer.new_ones(len(layer))), layer.abs().mean()
        self.learned, self.buffers = [self.a], [self.size]

    def project(self):
        self.layer *= 0.9

    def before_training_call(self):
        self.size.copy_((self.size + self.layer.abs().mean()) / 2)

    def forward(self, i, w, p):
        return sign(w) * self.size * (1 + p) * self.a[i]

    def backward(self, i, w, grad, p):
        self.a.grad[i] += (grad * sign(w) * self.size * (1 + p)).sum()
        return grad * self.a[i]


# By name: what makes the quantizer, and its literal twin.
METHODS = {
    "xnor": (binary.XNORQuantizer, XNOR),
    "learned_scale": (binary.LearnedScaleQuantizer, LearnedScale),
    "irnet": (binary.IRNetQuantizer, IRNet),
    "recu": (binary.ReCUQuantizer, ReCU),
    "ternary": (binary.TernaryQuantizer, Ternary),
    "bitnet": (binary.BitNetQuantizer, BitNet),
    "integer": (partial(binary.IntegerQuantizer, 4), LSQ),
    "function": (lambda: halved_signs, HalvedSigns),
    "class": (Tracking, LiteralTracking),
}


class Clipped(Quantizer):
    """A user's class for inputs, as PACT, which makes its parameter in `setup` and states no levels."""

    def setup(self, x):
        self.limit = nn.Parameter(x.abs().max() / 2)

    def forward(self, x):
        x = torch.minimum(x.maximum(-self.limit), self.limit)
        return straight_through((x * 3 / self.limit).round() * self.limit / 3, x)


class LiteralInput:
    """A rule for inputs, by autograd. `calibration` gives the first value of `a`, and what else the rule needs."""

    def __init__(self, like):
        self.a, self.calibrated = nn.Parameter(like.new_zeros(())), None


class LiteralIntegers(LiteralInput):
    def calibration(self, x):
        """This alone is the package's, and has a test of its own."""
        (ours := binary.IntegerActivation(4).to(self.a.dtype)).setup(x)
        return 0.0, (ours.calibrated, float(ours.zero_point))

    def __call__(self, x, a, first, z):
        s = first * a.exp()
        u = x.to(s.dtype) / s
        u = torch.where((-z < u) & (u < 15 - z), u, u.detach().clamp(-z, 15 - z))
        return ((u + (u.round() - u).detach()) * s).to(x.dtype)


class LiteralClipped(LiteralInput):
    def calibration(self, x):
        return x.to(self.a.dtype).abs().max() / 2, ()

    def __call__(self, x, a):
        x = torch.minimum(x.maximum(-a), a)
        return ((x * 3 / a).round() * a / 3).detach() + (x - x.detach())


class LiteralSigns(LiteralInput):
    def calibration(self, x):
        return 0.0, ()

    def __call__(self, x, a):
        return sign(x) + (x - x.detach()) * (x.abs() <= 1)


# By name: the options of Quantize, and the literal twins of the weights' rule and of the inputs'.
WITH_INPUTS = {
    "2 / 4": (lambda: {"weights": 2, "activations": 4}, OddLSQ, LiteralIntegers),
    "1 / 1": (lambda: {"weights": 1, "activations": 1}, Uncentred, LiteralSigns),
    "own inputs": (lambda: {"activations": Clipped()}, Real, LiteralClipped),
}


@torch.no_grad()
def values(method, p):
    return torch.stack([method.forward(i, w, p) for i, w in enumerate(method.layer)])


@torch.no_grad()
def gradient(method, grad, p):
    for parameter in method.learned:
        parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    return torch.stack([method.backward(i, w, grad[i], p) for i, w in enumerate(method.layer)])


class Loop:
    """Project, copy, quantize, forward and backward, restore, turn the gradient, clip and step."""

    def __init__(self, net, names, literal, optimizer, literal_input=None):
        self.net, self.literal = copy.deepcopy(net), literal
        self.weights = [self.net.get_submodule(name).weight for name in names]
        self.methods = [literal(weight.data) for weight in self.weights]
        self.parameters = [*self.net.parameters(), *(p for method in self.methods for p in method.learned)]
        self.inputs = [literal_input(weight) for weight in self.weights if literal_input]
        self.parameters += [each.a for each in self.inputs]
        self.optimizer, self.is_first_batch_of_rank = optimizer(self.parameters), False
        for name, each in zip(names, self.inputs, strict=False):
            self.net.get_submodule(name).register_forward_pre_hook(partial(self.quantize_input, each))

    def quantize_input(self, rule, layer, args):
        """Each rank calibrates on its first batch, and then all take the first rank's result."""
        (x,) = args
        if rule.calibrated is None:
            start, rule.calibrated = rule.calibration(x.detach())
            rule.a.data.fill_(start)
        elif self.is_first_batch_of_rank:
            start, calibrated = rule.calibration(x.detach())
            return rule(x, start + (rule.a - rule.a.detach()), *calibrated)
        return rule(x, rule.a, *rule.calibrated)

    @contextmanager
    def quantized(self, p):
        real = [weight.data.clone() for weight in self.weights]
        for weight, method in zip(self.weights, self.methods, strict=True):
            weight.data.copy_(values(method, p))
        yield self.net
        for weight, value in zip(self.weights, real, strict=True):
            weight.data.copy_(value)

    def step(self, window, p, *, share=1, clip=None, loss=None, ranks=1):
        """One optimizer step. With several `ranks`, each takes its turn of the batches in `window`."""
        loss = loss or (lambda net, x, y: nn.functional.cross_entropy(net(x), y))
        self.optimizer.zero_grad()
        for method in self.methods:
            method.project()
        for index, (x, y) in enumerate(window):
            self.is_first_batch_of_rank = p == 0 and index < ranks
            earlier = [weight.grad for weight in self.weights]
            for weight, method in zip(self.weights, self.methods, strict=True):
                weight.grad = None
                if index % ranks == 0:
                    method.before_training_call()
            with self.quantized(p):
                (loss(self.net, x, y) * share).backward()
            for weight, method, grad in zip(self.weights, self.methods, earlier, strict=True):
                weight.grad = gradient(method, weight.grad, p) + (0 if grad is None else grad)
        self.is_first_batch_of_rank = False
        if clip:
            nn.utils.clip_grad_norm_(self.parameters, clip)
        self.optimizer.step()

    def train(self, batches, *, accumulate=1, ranks=1, ema=None, **options):
        size = accumulate * ranks
        windows, average = [batches[i : i + size] for i in range(0, len(batches), size)], None
        tensors = [p.data for p in self.parameters] + [b for method in self.methods for b in method.buffers]
        for done, window in enumerate(windows):
            self.step(window, done / len(windows), share=1 / size, ranks=ranks, **options)
            if ema is not None:
                pairs = zip(average or tensors, tensors, strict=True)
                average = [ema * old + (1 - ema) * new for old, new in pairs]
        for tensor, mean in zip(tensors, average or tensors, strict=True):
            tensor.copy_(mean)
        return self

    def real(self):
        return {name: value.detach().clone() for name, value in self.net.named_parameters()}

    @torch.no_grad()
    def scores(self, x):
        with self.quantized(1.0):
            return self.net(x)

    def baked(self):
        with self.quantized(1.0):
            return self.real()
