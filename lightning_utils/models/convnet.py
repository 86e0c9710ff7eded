"""A small network for quick experiments."""

from torch import Tensor, nn

from lightning_utils._common.arguments import whole_number
from lightning_utils.checkpoints.networks import OwnNetwork
from lightning_utils.models.portable import AdaptiveAvgPool2d, in_fastest_layout


class ConvNet(OwnNetwork):
    """Four convolutions with BatchNorm and two Linear layers, for images of any size.

    It maps images `(N, in_channels, H, W)` to scores `(N, num_classes)`.

    Args:
        num_classes: The number of outputs.
        in_channels: The channels of an image.
        width: The channels of the first convolution. The later ones have two, two and four times as many.

    >>> import torch
    >>> ConvNet(num_classes=4)(torch.rand(2, 3, 32, 32)).shape
    torch.Size([2, 4])
    """

    def __init__(self, *, num_classes: int = 10, in_channels: int = 3, width: int = 16) -> None:
        super().__init__()
        width = whole_number("width", width)

        def block(inputs: int, outputs: int, pool: bool) -> list[nn.Module]:
            # Pooling first leaves BatchNorm and ReLU a quarter of the work.
            pooling = [nn.MaxPool2d(2, ceil_mode=True)] if pool else []
            return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), *pooling, nn.BatchNorm2d(outputs), nn.ReLU()]

        self.features = nn.Sequential(
            *block(whole_number("in_channels", in_channels), width, pool=True),
            *block(width, 2 * width, pool=False),
            *block(2 * width, 2 * width, pool=True),
            *block(2 * width, 4 * width, pool=False),
            AdaptiveAvgPool2d(3),
        )
        self.head = nn.Sequential(
            nn.Flatten(),
            nn.Linear(36 * width, 8 * width),
            nn.ReLU(),
            nn.Linear(8 * width, whole_number("num_classes", num_classes)),
        )
        self._note_arguments(ConvNet, num_classes=num_classes, in_channels=in_channels, width=width)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(in_fastest_layout(images)))
