"""The passes that turn a traced graph into fused steps. Each changes the graph in place, and keeps what it computes."""

from lightning_utils.binary.inference.passes.fusion import fuse_steps, reuse_shortcuts
from lightning_utils.binary.inference.passes.layers import find_binary_layers, find_small_real_layers
from lightning_utils.binary.inference.passes.recognition import recognize_operations
from lightning_utils.binary.inference.passes.tidying import (
    forget_the_layout,
    merge_affines,
    move_shape_queries,
    remove_unused,
)

PASSES = (
    forget_the_layout,
    find_binary_layers,
    find_small_real_layers,
    recognize_operations,
    remove_unused,
    move_shape_queries,
    merge_affines,
    fuse_steps,
    reuse_shortcuts,
)
