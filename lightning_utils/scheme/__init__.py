"""What a quantized layer is, apart from any training: the levels of its weights, and those of its input."""
