"""What the kernels are written for."""

import os
from dataclasses import dataclass
from functools import cache

from llvmlite import binding

from lightning_utils._common.errors import UsageError

SETTING = "LIGHTNING_UTILS_KERNEL"
_AVX2 = ("avx2", "fma", "bmi2", "popcnt")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")


@dataclass(frozen=True)
class Target:
    """A set of instructions.

    Args:
        features: In LLVM's words.
        width: The bytes of a vector register.
        registers: How many of those there are.
        band_size: The bytes that a kernel works in at a time, unless one row of its map needs more.
        packs_nibbles: Whether codes of up to four bits are stored two to a byte, which takes a little time.
        triple: LLVM's name for the system. None is the one that runs Python.
    """

    name: str
    features: tuple[str, ...]
    width: int
    registers: int
    band_size: int = 2**18
    packs_nibbles: bool = False
    triple: str | None = None


TARGETS = (  # the fastest first
    Target("avx512-popcount", (*_AVX512, "avx512vnni", "avx512vbmi", "avx512vpopcntdq"), 64, 32),
    Target("avx512-vnni", (*_AVX512, "avx512vnni"), 64, 32),
    Target("avx512", _AVX512, 64, 32),
    Target("avx2", _AVX2, 32, 16),
    Target("portable", (), 16, 16, 2**16, packs_nibbles=True),
)


@cache
def available() -> dict[str, Target]:
    """The targets that this CPU can run, by name."""
    has = binding.get_host_cpu_features() if binding.get_process_triple().startswith("x86_64") else {}
    return {target.name: target for target in TARGETS if all(has.get(name) for name in target.features)}


def chosen() -> Target:
    """The fastest, or the one that the environment names."""
    name = os.environ.get(SETTING) or next(iter(available()))
    if name not in available():
        raise UsageError(f"{SETTING} is {name!r}, but this CPU runs only {list(available())}.")
    return available()[name]
