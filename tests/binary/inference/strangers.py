"""Binary networks as other people write them. None of this uses a class of ours."""

import torch
from torch import nn
from torch.nn import functional


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class SignFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sign()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (ctx.saved_tensors[0].abs() <= 1)


def with_polynomial_gradient(x):
    below, negative, within = ((x < limit).type(torch.float32) for limit in (-1, 0, 1))
    smooth = -below + (x * x + 2 * x) * (1 - below)
    smooth = smooth * negative + (2 * x - x * x) * (1 - negative)
    smooth = smooth * within + (1 - within)
    return torch.sign(x).detach() - smooth.detach() + smooth


def with_zeros_replaced(x):
    x = x.sign()
    x[x == 0] = 1
    return x


SIGNS = {  # and what each makes of zero
    "torch.sign": (torch.sign, 0),
    "autograd function": (SignFunction.apply, 0),
    "detour": (lambda x: x + (x.sign() - x).detach(), 0),
    "polynomial": (with_polynomial_gradient, 0),
    "where": (lambda x: torch.where(x >= 0, 1.0, -1.0), 1),
    "comparison": (lambda x: (x > 0).float() * 2 - 1, -1),
    "in place": (lambda x: x.clone().ge_(0).mul_(2).sub_(1), 1),
    "twice": (lambda x: torch.sign(torch.sign(x) + 0.1), 1),
    "mask": (with_zeros_replaced, 1),
}


def binary(layer):
    weight = layer.weight.data
    weight.copy_(weight.sign() * weight.abs().flatten(1).mean(1).view(-1, *[1] * (weight.ndim - 1)))
    return layer


def conv(inputs, outputs, stride=1, size=3):
    return binary(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False))


class SelfBinarizingConv(nn.Module):
    def __init__(self, inputs, outputs, stride=1):
        super().__init__()
        self.shape, self.stride = (outputs, inputs, 3, 3), stride
        self.weights = nn.Parameter(0.05 * torch.randn(outputs * inputs * 9, 1))

    def forward(self, x):
        real = self.weights.view(self.shape)
        signs, clipped = real.abs().mean((1, 2, 3), keepdim=True) * real.sign(), real.clamp(-1, 1)
        return functional.conv2d(x, signs.detach() - clipped.detach() + clipped, stride=self.stride, padding=1)


class Shift(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.bias = nn.Parameter(0.3 * torch.randn(1, channels, 1, 1))

    def forward(self, x):
        return x + self.bias.expand_as(x)


class BiReal(nn.Module):
    """In place, with a real 1x1 shortcut."""

    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv, self.norm, self.downsample = (
            SelfBinarizingConv(inputs, outputs, stride),
            nn.BatchNorm2d(outputs),
            None,
        )
        if stride > 1:
            pool = nn.AvgPool2d(2, ceil_mode=True)
            self.downsample = nn.Sequential(pool, nn.Conv2d(inputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, x):
        out = self.norm(self.conv(with_polynomial_gradient(x)))
        out += x if self.downsample is None else self.downsample(x)
        return out


class ReAct(BiReal):
    """With learned shifts and PReLU."""

    def __init__(self, inputs, outputs, stride):
        super().__init__(inputs, outputs, stride)
        self.before_sign, self.after = Shift(inputs), nn.Sequential(Shift(outputs), nn.PReLU(outputs), Shift(outputs))

    def forward(self, x):
        shortcut = self.downsample(x) if self.downsample else x
        return self.after(torch.add(shortcut, self.norm(self.conv(SignFunction.apply(self.before_sign(x))))))


class Functional(nn.Module):
    """Functions alone, with a shortcut that takes every second pixel and pads with zero channels."""

    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv, self.norm, self.stride = conv(inputs, outputs, stride), nn.BatchNorm2d(outputs), stride
        self.threshold, self.extra = nn.Parameter(0.2 * torch.randn(inputs)), (outputs - inputs) // 2

    def forward(self, x):
        signs, norm = torch.where(x - self.threshold[:, None, None] >= 0, 1.0, -1.0), self.norm
        out = functional.conv2d(signs, self.conv.weight, None, self.stride, 1)
        out = functional.batch_norm(out, norm.running_mean, norm.running_var, norm.weight, norm.bias)
        if out.shape != x.shape:
            x = functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.extra, self.extra), "constant", 0)
        return functional.hardtanh(out.add_(x), inplace=True)


class PreActivation(nn.Module):
    """BatchNorm before the sign, padding of its own, and a shortcut that pools and concatenates."""

    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.norm, self.conv = nn.BatchNorm2d(inputs), binary(nn.Conv2d(inputs, outputs, 3, stride))
        self.dropout = nn.Dropout()

    def forward(self, x):
        out = self.conv(functional.pad((self.norm(x) > 0).to(x.dtype) * 2 - 1, (1, 1, 1, 1)))
        if self.conv.stride[0] > 1:
            x = functional.max_pool2d(x, 3, 2, 1)
            x = torch.cat([x, x * 0], 1)
        return functional.leaky_relu_(x + 0.5 * self.dropout(out), 0.3)


BLOCKS = [BiReal, ReAct, Functional, PreActivation]


class ResNet(nn.Module):
    """A shortcut at each convolution. With (16, 32, 64) and 6 it is a ResNet-20."""

    def __init__(self, block, widths=(8, 16), layers=2):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, widths[0], 3, padding=1, bias=False), nn.BatchNorm2d(widths[0])
        outputs = [width for width in widths for _ in range(layers)]
        self.blocks = nn.ModuleList(block(a, b, b // a) for a, b in zip([widths[0], *outputs], outputs, strict=False))
        self.head = nn.Linear(widths[-1], 10)

    def forward(self, x):
        x = self.norm(self.stem(x))
        for block in self.blocks:
            x = block(x)
        x = functional.avg_pool2d(x, x.size()[2:])
        return self.head(x.view(x.size(0), -1))


def with_statistics(model):
    """BatchNorms as training leaves them, among them gains that are negative or zero."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
            for values in (norm.weight, norm.bias, norm.running_mean):
                values.data.normal_(0, 0.5)
            norm.running_var.uniform_(0.5, 2)
            norm.weight.data[0] = 0
    return model.eval()
