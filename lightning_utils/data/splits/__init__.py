"""Which images go into which split."""
