"""VGG-small with binary inputs to its convolutions."""

from torch import Tensor, nn

from lightning_utils._common.arguments import whole_number
from lightning_utils.binary.activation import ActivationGradient, BinaryActivation
from lightning_utils.checkpoints.networks import OwnNetwork
from lightning_utils.models.portable import AdaptiveAvgPool2d, in_fastest_layout


class XNORNet(OwnNetwork):
    """VGG-small in XNOR-Net's block order: BatchNorm, sign, convolution, pool. Train it with `BinarizeWeights`.

    The first convolution and the Linear layer stay real.

    It maps images `(N, in_channels, H, W)` to scores `(N, num_classes)`.

    Args:
        num_classes: The number of outputs.
        in_channels: The channels of an image.
        width: The channels of the first two convolutions. The other pairs have two and four times as many.
        gradient: The surrogate gradient of the signs.

    >>> import torch
    >>> XNORNet(width=16)(torch.rand(2, 3, 32, 32)).shape
    torch.Size([2, 10])
    """

    def __init__(
        self, *, num_classes: int = 10, in_channels: int = 3, width: int = 128, gradient: ActivationGradient = "ste"
    ) -> None:
        super().__init__()
        width = whole_number("width", width)
        layers: list[nn.Module] = [nn.Conv2d(whole_number("in_channels", in_channels), width, 3, padding=1, bias=False)]
        for inputs, outputs in ((1, 1), (1, 2), (2, 2), (2, 4), (4, 4)):
            # The bias keeps an untrained network's sums off exactly 0, where rounding would decide their sign.
            convolution = nn.Conv2d(inputs * width, outputs * width, 3, padding=1)
            layers += [nn.BatchNorm2d(inputs * width), BinaryActivation(gradient=gradient), convolution]
            if inputs == outputs:
                layers.append(nn.MaxPool2d(2, ceil_mode=True))
        self.features = nn.Sequential(*layers)
        self.head = nn.Sequential(
            nn.BatchNorm2d(4 * width),
            nn.ReLU(),
            AdaptiveAvgPool2d(4),
            nn.Flatten(),
            nn.Linear(64 * width, whole_number("num_classes", num_classes)),
        )
        self._note_arguments(XNORNet, num_classes=num_classes, in_channels=in_channels, width=width, gradient=gradient)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(in_fastest_layout(images)))
