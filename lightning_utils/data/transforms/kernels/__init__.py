"""What is done to the pixels of a batch. Each image has parameters of its own, which come as NumPy arrays."""
