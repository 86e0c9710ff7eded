"""Attach, project, bake and restore, in plain PyTorch. `Quantize` only wires these phases to hooks."""
