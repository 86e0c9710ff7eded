"""The `lightning-utils` command."""

from lightning_utils.cli.command import main

__all__ = ["main"]
