"""What a run says of itself: its settings, in its checkpoints and to its loggers."""
