"""Run fully binary layers on packed bits, and export packed weights to ONNX."""
