"""Attach, project, bake and restore, in plain PyTorch. `BinarizeWeights` only wires these phases to hooks."""
