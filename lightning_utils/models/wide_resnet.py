"""The wide ResNet (Zagoruyko and Komodakis, 2016), with the layer names of robustness research."""

from collections import OrderedDict

from torch import Tensor, nn

from lightning_utils._arguments import whole_number
from lightning_utils.models.init import he_init_
from lightning_utils.models.preact_resnet import stage


class WideResNet(nn.Module):
    """WRN-`depth`-`width`, without dropout.

    Args:
        depth: 6n + 4, such as 16, 28 or 34.
        width: The factor on the stages' 16, 32 and 64 channels.
        num_classes: The number of outputs.
        in_channels: The channels of an image.
    """

    def __init__(self, depth: int = 28, width: int = 10, *, num_classes: int = 10, in_channels: int = 3) -> None:
        super().__init__()
        if whole_number("depth", depth) < 10 or depth % 6 != 4:
            raise ValueError(f"`depth` must be 6n + 4, such as 16, 28 or 34, got {depth}.")
        width = whole_number("width", width)

        def group(inputs: int, outputs: int, stride: int) -> nn.Module:
            return nn.Sequential(OrderedDict(layer=stage(inputs, outputs, stride, depth // 6, "conv_shortcut")))

        self.conv1 = nn.Conv2d(whole_number("in_channels", in_channels), 16, 3, padding=1, bias=False)
        self.convgroup1 = group(16, 16 * width, 1)
        self.convgroup2 = group(16 * width, 32 * width, 2)
        self.convgroup3 = group(32 * width, 64 * width, 2)
        self.bn1 = nn.BatchNorm2d(64 * width)
        self.fc = nn.Linear(64 * width, whole_number("num_classes", num_classes))
        he_init_(self)

    def forward(self, images: Tensor) -> Tensor:
        features = self.convgroup3(self.convgroup2(self.convgroup1(self.conv1(images))))
        return self.fc(self.bn1(features).relu().mean((2, 3)))
