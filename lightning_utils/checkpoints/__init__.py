"""Checkpoint file names, and loading the weights that research scripts save."""

from lightning_utils.checkpoints.path import CheckpointPath
from lightning_utils.checkpoints.weights import load_weights

__all__ = ["CheckpointPath", "load_weights"]
