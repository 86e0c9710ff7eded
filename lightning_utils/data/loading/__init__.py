"""Views of a split, samplers and loaders."""
