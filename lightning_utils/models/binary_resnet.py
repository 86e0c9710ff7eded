"""The residual networks with binary inputs to their convolutions that IR-Net and ReCU train on small images."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_utils._common.arguments import whole_number
from lightning_utils._common.errors import UsageError
from lightning_utils.binary.activation import ActivationGradient, BinaryActivation, by_channel
from lightning_utils.checkpoints.networks import OwnNetwork
from lightning_utils.models.init import he_init_
from lightning_utils.models.portable import in_fastest_layout

_WIDTHS_AND_BLOCKS = {20: ((16, 32, 64), 3), 18: ((64, 128, 256, 512), 2)}
ForChannels = Callable[[int], nn.Module]


class RPReLU(nn.Module):
    """`PReLU(x + before) + after`, all learned by channel, as ReActNet (Liu et al., 2020)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.before = nn.Parameter(torch.zeros(channels))
        self.prelu = nn.PReLU(channels, init=0.25)
        self.after = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        return self.prelu(x + by_channel(self.before, x)) + by_channel(self.after, x)


class HalvingShortcut(nn.Module):
    """Halve the size and double the channels, with zeros on both sides and no parameters."""

    def __init__(self, inputs: int, average: bool) -> None:
        super().__init__()
        self.padding, self.average = inputs // 2, average

    def forward(self, x: Tensor) -> Tensor:
        halved = functional.avg_pool2d(x, 2, ceil_mode=True) if self.average else x[..., ::2, ::2]
        return functional.pad(halved, (0, 0, 0, 0, self.padding, self.padding))


class BinaryBlock(nn.Module):
    """Two rounds of sign, convolution and BatchNorm, with a shortcut around each or around both."""

    def __init__(
        self, inputs: int, outputs: int, sign: ForChannels, activation: ForChannels, average: bool, around_each: bool
    ) -> None:
        super().__init__()
        self.sign1 = sign(inputs)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, outputs // inputs, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.act1 = activation(outputs)
        self.sign2 = sign(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.act2 = activation(outputs)
        self.shortcut = nn.Identity() if inputs == outputs else HalvingShortcut(inputs, average)
        self.around_each = around_each

    def forward(self, x: Tensor) -> Tensor:
        first, shortcut = self.bn1(self.conv1(self.sign1(x))), self.shortcut(x)
        hidden = self.act1(first + shortcut if self.around_each else first)
        return self.act2(self.bn2(self.conv2(self.sign2(hidden))) + (hidden if self.around_each else shortcut))


class BinaryResNet(OwnNetwork):
    """The fully binary ResNet of IR-Net (Qin et al., 2020) and ReCU (Xu et al., 2021). Train it with `BinarizeWeights`.

    The first convolution and the Linear layer stay real.

    It maps images `(N, in_channels, H, W)` to scores `(N, num_classes)`.

    Args:
        depth: 20, with a shortcut around each convolution, or 18, with one around each pair.
        num_classes: The number of outputs.
        in_channels: The channels of an image.
        gradient: The surrogate gradient of the signs, as for `BinaryActivation`.
        downsample: Where the size halves, the shortcut takes a 2x2 "average" (ReCU), or every second pixel with
            "stride" (IR-Net).
        activation: "hardtanh", or ReActNet's "rprelu", with which the signs learn their thresholds too.

    >>> import torch
    >>> BinaryResNet(20, gradient="recu")(torch.rand(2, 3, 32, 32)).shape
    torch.Size([2, 10])
    """

    variants = ("downsample",)

    def __init__(
        self,
        depth: int = 20,
        *,
        num_classes: int = 10,
        in_channels: int = 3,
        gradient: ActivationGradient = "polynomial",
        downsample: Literal["average", "stride"] = "average",
        activation: Literal["hardtanh", "rprelu"] = "hardtanh",
    ) -> None:
        super().__init__()
        if depth not in _WIDTHS_AND_BLOCKS:
            raise UsageError(f"`depth` must be 20 or 18, got {depth!r}.")
        if downsample not in ("average", "stride"):
            raise UsageError(f'`downsample` must be "average" or "stride", got {downsample!r}.')
        if activation not in ("hardtanh", "rprelu"):
            raise UsageError(f'`activation` must be "hardtanh" or "rprelu", got {activation!r}.')

        def sign(channels: int) -> nn.Module:
            return BinaryActivation(gradient=gradient, channels=channels if activation == "rprelu" else None)

        def act(channels: int) -> nn.Module:
            return RPReLU(channels) if activation == "rprelu" else nn.Hardtanh()

        widths, blocks = _WIDTHS_AND_BLOCKS[depth]
        self.conv1 = nn.Conv2d(whole_number("in_channels", in_channels), widths[0], 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(widths[0])
        self.act1 = act(widths[0]) if depth == 20 else nn.Identity()
        for number, (previous, width) in enumerate(zip((widths[0], *widths), widths, strict=False), 1):
            inputs = [previous, *[width] * (blocks - 1)]
            stage = [BinaryBlock(each, width, sign, act, downsample == "average", depth == 20) for each in inputs]
            self.add_module(f"layer{number}", nn.Sequential(*stage))
        self.bn2 = nn.BatchNorm1d(widths[-1])
        self.linear = nn.Linear(widths[-1], whole_number("num_classes", num_classes))
        he_init_(self)
        self._note_arguments(
            BinaryResNet,
            depth=depth,
            num_classes=num_classes,
            in_channels=in_channels,
            gradient=gradient,
            downsample=downsample,
            activation=activation,
        )

    def forward(self, images: Tensor) -> Tensor:
        features = self.act1(self.bn1(self.conv1(in_fastest_layout(images))))
        features = self.layer3(self.layer2(self.layer1(features)))  # type: ignore[operator]
        if hasattr(self, "layer4"):
            features = self.layer4(features)  # type: ignore[operator]
        return self.linear(self.bn2(features.mean((2, 3))))
