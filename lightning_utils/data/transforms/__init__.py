"""Augmentation of whole batches, with a draw for each image."""
