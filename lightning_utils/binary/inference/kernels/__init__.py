"""Machine code for a fused step, written as LLVM's intermediate form and compiled in memory by llvmlite."""
