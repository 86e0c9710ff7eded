"""Reference networks. Each takes `num_classes` and `in_channels`, and pools to accept any image size."""

from lightning_utils.models.binary_resnet import BinaryResNet
from lightning_utils.models.compact_net import CompactNet
from lightning_utils.models.convnet import ConvNet
from lightning_utils.models.init import he_init_
from lightning_utils.models.normalize import NormalizeByChannelMeanStd
from lightning_utils.models.preact_resnet import PreActResNet
from lightning_utils.models.wide_resnet import WideResNet
from lightning_utils.models.xnor_net import XNORNet

__all__ = [
    "BinaryResNet",
    "CompactNet",
    "ConvNet",
    "NormalizeByChannelMeanStd",
    "PreActResNet",
    "WideResNet",
    "XNORNet",
    "he_init_",
]
