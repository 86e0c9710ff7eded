"""The wide ResNet (Zagoruyko and Komodakis, 2016), with the layer names of robustness research."""

import re
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from lightning_utils._common.arguments import whole_number
from lightning_utils._common.errors import UsageError
from lightning_utils.checkpoints.networks import OwnNetwork
from lightning_utils.models.init import he_init_
from lightning_utils.models.normalize import NormalizeByChannelMeanStd
from lightning_utils.models.preact_resnet import stage

# How the state dicts of TRADES, Rice et al. and RobustBench name the layers.
_THEIR_BLOCK = re.compile(r"((?:(?:module|model|net|_orig_mod)\.)*)block1\.layer\.0\.conv1\.weight")
_THEIR_NAMES = {r"^block(?=\d)": "convgroup", "convShortcut": "conv_shortcut"}
_THEIR_STATISTICS = {"mu": "normalize.mean", "sigma": "normalize.std"}


class WideResNet(OwnNetwork):
    """WRN-`depth`-`width`, without dropout. It normalizes its images only if it has loaded a file that does.

    It maps images `(N, in_channels, H, W)` to scores `(N, num_classes)`.

    Args:
        depth: 6n + 4, such as 16, 28 or 34.
        width: The factor on the stages' 16, 32 and 64 channels.
        num_classes: The number of outputs.
        in_channels: The channels of an image.

    >>> import torch
    >>> WideResNet(16, 2)(torch.rand(2, 3, 32, 32)).shape
    torch.Size([2, 10])
    """

    takes_normalization = True

    def __init__(self, depth: int = 28, width: int = 10, *, num_classes: int = 10, in_channels: int = 3) -> None:
        super().__init__()
        if whole_number("depth", depth) < 10 or depth % 6 != 4:
            raise UsageError(f"`depth` must be 6n + 4, such as 16, 28 or 34, got {depth}.")
        width = whole_number("width", width)

        def group(inputs: int, outputs: int, stride: int) -> nn.Module:
            return nn.Sequential(OrderedDict(layer=stage(inputs, outputs, stride, depth // 6, "conv_shortcut")))

        self.normalize: nn.Module = nn.Identity()
        self.conv1 = nn.Conv2d(whole_number("in_channels", in_channels), 16, 3, padding=1, bias=False)
        self.convgroup1 = group(16, 16 * width, 1)
        self.convgroup2 = group(16 * width, 32 * width, 2)
        self.convgroup3 = group(32 * width, 64 * width, 2)
        self.bn1 = nn.BatchNorm2d(64 * width)
        self.fc = nn.Linear(64 * width, whole_number("num_classes", num_classes))
        he_init_(self)
        self.register_load_state_dict_pre_hook(_add_normalization)
        self._note_arguments(WideResNet, depth=depth, width=width, num_classes=num_classes, in_channels=in_channels)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "normalize"):  # it was pickled by 0.1
            self.normalize = nn.Identity()
            self.register_load_state_dict_pre_hook(_add_normalization)

    def forward(self, images: Tensor) -> Tensor:
        features = self.convgroup3(self.convgroup2(self.convgroup1(self.conv1(self.normalize(images)))))
        return self.fc(self.bn1(features).relu().mean((2, 3)))

    @staticmethod
    def translate_state(state: Mapping[str, Any]) -> Mapping[str, Any]:
        """A state dict of TRADES, Rice et al. or RobustBench under our names, and any other as it is."""
        if (found := next(filter(None, (_THEIR_BLOCK.fullmatch(str(key)) for key in state)), None)) is None:
            return state
        ours = {}
        for key, value in state.items():
            name = key.removeprefix(found[1])
            if name in _THEIR_STATISTICS:
                ours[_THEIR_STATISTICS[name]] = value.flatten()
            elif not name.startswith("sub_block1."):  # a block that their `forward` never calls
                for pattern, replacement in _THEIR_NAMES.items():
                    name = re.sub(pattern, replacement, name)
                ours[name] = value
        return ours


def _add_normalization(net: WideResNet, state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    """Before a state dict with a normalization is loaded, give `net` the layer to hold it."""
    mean, std = state.get(f"{prefix}normalize.mean"), state.get(f"{prefix}normalize.std")
    if mean is not None and std is not None and isinstance(net.normalize, nn.Identity):
        net.normalize = NormalizeByChannelMeanStd(mean, std).to(net.conv1.weight)
