"""A network that learns much from little arithmetic."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_utils._common.arguments import whole_number
from lightning_utils.checkpoints.networks import OwnNetwork
from lightning_utils.models.portable import in_fastest_layout


def _cosine_basis(size: int) -> Tensor:
    """The rows of the discrete cosine transform: the sum of `size` numbers, and ever finer differences of them."""
    steps = torch.arange(size)
    return torch.cos(math.pi / size * steps[:, None] * (steps + 0.5))


class _Whitening(nn.Module):
    """Takes each 2x2 patch apart into brightness, colours and edges, and gives all of those the same variance.

    Neighbouring pixels are nearly equal, so their differences would otherwise be learnt slowly. Each filter comes with
    its negative, so that the activation loses nothing.
    """

    filters: Tensor

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        basis = torch.kron(_cosine_basis(in_channels), torch.kron(_cosine_basis(2), _cosine_basis(2)))
        self.register_buffer("filters", torch.cat([basis, -basis]).view(-1, in_channels, 2, 2))
        self.norm = nn.BatchNorm2d(len(self.filters), affine=False)

    def forward(self, images: Tensor) -> Tensor:
        return functional.gelu(self.norm(functional.conv2d(images, self.filters)))


class _Stage(nn.Module):
    """A convolution that is pooled to half the size, and a second one with a shortcut around it."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv1, self.norm1 = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.norm2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        is_tiny = bool(x.shape[2] < 2 or x.shape[3] < 2)
        x = functional.gelu(self.norm1(functional.max_pool2d(self.conv1(x), 2, ceil_mode=is_tiny)))
        return x + functional.gelu(self.norm2(self.conv2(x)))


class CompactNet(OwnNetwork):
    """A shallow residual network that is quick to train on a CPU, after airbench's (Jordan, 2024).

    It maps images `(N, in_channels, H, W)` to scores `(N, num_classes)`. Its first layer is fixed, and so does not
    count for `BinarizeWeights`: pass `binary_first=True` to make all of the learned convolutions binary.

    Args:
        num_classes: The number of outputs.
        in_channels: The channels of an image.
        widths: The channels of each stage. A stage has two 3x3 convolutions, and halves the size.

    >>> CompactNet(widths=(16, 32))(torch.rand(2, 3, 32, 32)).shape
    torch.Size([2, 10])
    """

    def __init__(self, *, num_classes: int = 10, in_channels: int = 3, widths: Sequence[int] = (64, 160, 256)) -> None:
        super().__init__()
        self.whitening = _Whitening(whole_number("in_channels", in_channels))
        channels = [len(self.whitening.filters), *(whole_number("widths", width) for width in widths)]
        self.stages = nn.Sequential(*(_Stage(inputs, outputs) for inputs, outputs in pairwise(channels)))
        self.head = nn.Linear(channels[-1], whole_number("num_classes", num_classes), bias=False)
        self._note_arguments(CompactNet, num_classes=num_classes, in_channels=in_channels, widths=widths)

    def forward(self, images: Tensor) -> Tensor:
        features = self.stages(self.whitening(in_fastest_layout(images))).amax((2, 3))
        return self.head(features) / 8  # which lets the head bear the high rate that suits the convolutions
