"""The pre-activation ResNet (He et al., 2016), with the layer names of robustness research."""

from torch import Tensor, nn

from lightning_utils._common.arguments import whole_number
from lightning_utils._common.errors import UsageError
from lightning_utils.checkpoints.networks import OwnNetwork

_BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3)}


class PreActBlock(nn.Module):
    """Two rounds of BatchNorm, ReLU and convolution, beside a shortcut."""

    raw_shortcut = False  # a class attribute, since a block that release 0.1 pickled lacks it

    def __init__(self, inputs: int, outputs: int, stride: int, projection: str, raw_shortcut: bool = False) -> None:
        super().__init__()
        self.raw_shortcut = raw_shortcut
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        # Existing weights call the projection `shortcut.0` in this network and `conv_shortcut` in the wide one.
        if stride != 1 or inputs != outputs:
            convolution = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.add_module(projection, nn.Sequential(convolution) if projection == "shortcut" else convolution)

    def forward(self, x: Tensor) -> Tensor:
        activated = self.bn1(x).relu()
        shortcut = x
        if hasattr(self, "shortcut"):
            shortcut = self.shortcut(x if self.raw_shortcut else activated)  # type: ignore[operator]
        elif hasattr(self, "conv_shortcut"):
            shortcut = self.conv_shortcut(activated)  # type: ignore[operator]
        return self.conv2(self.bn2(self.conv1(activated)).relu()) + shortcut


def stage(inputs: int, outputs: int, stride: int, blocks: int, projection: str, raw: bool = False) -> nn.Sequential:
    """Blocks of one width, of which the first changes the shape."""
    rest = [PreActBlock(outputs, outputs, 1, projection) for _ in range(blocks - 1)]
    return nn.Sequential(PreActBlock(inputs, outputs, stride, projection, raw), *rest)


class PreActResNet(OwnNetwork):
    """The pre-activation ResNet with a stem for small images.

    It maps images `(N, in_channels, H, W)` to scores `(N, num_classes)`.

    Args:
        depth: 18 or 34.
        num_classes: The number of outputs.
        in_channels: The channels of an image.
        raw_shortcut: Give a projection shortcut the block's input as it is, as Wong et al. (2020) do, and not after
            BatchNorm and ReLU. The keys are the same either way, and only a file of ours says which kind it is.

    >>> import torch
    >>> PreActResNet(18, num_classes=100)(torch.rand(2, 3, 32, 32)).shape
    torch.Size([2, 100])
    """

    variants = ("raw_shortcut",)

    def __init__(
        self, depth: int = 18, *, num_classes: int = 10, in_channels: int = 3, raw_shortcut: bool = False
    ) -> None:
        super().__init__()
        if depth not in _BLOCKS:
            raise UsageError(f"`depth` must be 18 or 34, got {depth!r}.")
        blocks = _BLOCKS[depth]
        self.conv1 = nn.Conv2d(whole_number("in_channels", in_channels), 64, 3, padding=1, bias=False)
        self.layer1 = stage(64, 64, 1, blocks[0], "shortcut", bool(raw_shortcut))
        self.layer2 = stage(64, 128, 2, blocks[1], "shortcut", bool(raw_shortcut))
        self.layer3 = stage(128, 256, 2, blocks[2], "shortcut", bool(raw_shortcut))
        self.layer4 = stage(256, 512, 2, blocks[3], "shortcut", bool(raw_shortcut))
        self.bn = nn.BatchNorm2d(512)
        self.linear = nn.Linear(512, whole_number("num_classes", num_classes))
        self._note_arguments(
            PreActResNet, depth=depth, num_classes=num_classes, in_channels=in_channels, raw_shortcut=bool(raw_shortcut)
        )

    def forward(self, images: Tensor) -> Tensor:
        features = self.layer4(self.layer3(self.layer2(self.layer1(self.conv1(images)))))
        return self.linear(self.bn(features).relu().mean((2, 3)))
