"""Binary weights and activations in plain PyTorch: selection, one-bit files and popcount inference."""

from lightning_utils.binary.activation import BinaryActivation
from lightning_utils.binary.inference.accelerate import accelerate
from lightning_utils.binary.packing import load_packed, save_packed
from lightning_utils.binary.rule import binarize
from lightning_utils.binary.selection import binarized, binary_layers, binary_parameter_groups
from lightning_utils.binary.summary import binary_summary

__all__ = [
    "BinaryActivation",
    "accelerate",
    "binarize",
    "binarized",
    "binary_layers",
    "binary_parameter_groups",
    "binary_summary",
    "load_packed",
    "save_packed",
]
