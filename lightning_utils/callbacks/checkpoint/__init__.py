"""Checkpoints named by a `%` template, from which a killed job goes on as if nothing had happened."""

from lightning_utils.callbacks.checkpoint.callback import TemplateCheckpoint

__all__ = ["TemplateCheckpoint"]
