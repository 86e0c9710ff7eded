"""ONNX files whose low-bit weights stay packed, and whose quantized inputs are standard operators."""
