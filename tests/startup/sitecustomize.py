"""Each Python that a test starts runs this first. The garbage collector would take a quarter of its imports' time."""

import gc

gc.set_threshold(50_000)
