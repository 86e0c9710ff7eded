"""The rules that turn latent weights and inputs into low-bit ones, one file a method."""

from lightning_utils.binary.quantizers.base import Quantizer, straight_through
from lightning_utils.binary.quantizers.bitnet import BitNetQuantizer
from lightning_utils.binary.quantizers.integer import IntegerActivation, IntegerQuantizer
from lightning_utils.binary.quantizers.irnet import IRNetQuantizer
from lightning_utils.binary.quantizers.learned_scale import LearnedScaleQuantizer
from lightning_utils.binary.quantizers.recu import ReCUQuantizer
from lightning_utils.binary.quantizers.ternary import TernaryQuantizer
from lightning_utils.binary.quantizers.xnor import XNORQuantizer

__all__ = [
    "BitNetQuantizer",
    "IRNetQuantizer",
    "IntegerActivation",
    "IntegerQuantizer",
    "LearnedScaleQuantizer",
    "Quantizer",
    "ReCUQuantizer",
    "TernaryQuantizer",
    "XNORQuantizer",
    "straight_through",
]
