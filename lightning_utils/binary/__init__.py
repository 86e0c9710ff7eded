"""Low-bit weights and activations in plain PyTorch: quantizers, training, packed files, popcount inference."""

from lightning_utils.binary import pickles_of_0_1
from lightning_utils.binary.activation import BinaryActivation
from lightning_utils.binary.bop import Bop
from lightning_utils.binary.calibration import quantize
from lightning_utils.binary.helpers import (
    binarize,
    binarized,
    binary_layers,
    binary_parameter_groups,
    layer_quantizers,
    quantized_weights,
)
from lightning_utils.binary.inference.accelerate import accelerate
from lightning_utils.binary.inference.library.export import export_library
from lightning_utils.binary.inference.onnx.export import export_onnx
from lightning_utils.binary.packing import load_packed, save_packed
from lightning_utils.binary.quantizers import (
    BitNetQuantizer,
    IntegerActivation,
    IntegerQuantizer,
    IRNetQuantizer,
    LearnedScaleQuantizer,
    Quantizer,
    ReCUQuantizer,
    TernaryQuantizer,
    XNORQuantizer,
    straight_through,
)
from lightning_utils.binary.summary import binary_summary
from lightning_utils.binary.training.session import QuantizedTraining

pickles_of_0_1.register_module_names()

__all__ = [
    "BinaryActivation",
    "BitNetQuantizer",
    "Bop",
    "IRNetQuantizer",
    "IntegerActivation",
    "IntegerQuantizer",
    "LearnedScaleQuantizer",
    "QuantizedTraining",
    "Quantizer",
    "ReCUQuantizer",
    "TernaryQuantizer",
    "XNORQuantizer",
    "accelerate",
    "binarize",
    "binarized",
    "binary_layers",
    "binary_parameter_groups",
    "binary_summary",
    "export_library",
    "export_onnx",
    "layer_quantizers",
    "load_packed",
    "quantize",
    "quantized_weights",
    "save_packed",
    "straight_through",
]
