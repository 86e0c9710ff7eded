"""What the kernels are written for."""

import os
from dataclasses import dataclass, replace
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
        shuffle: LLVM's name for its look-up of bytes in a table of 16.
        triple: LLVM's name for the system, or None for the one that runs Python.
        cpu: The processor for which instructions are ordered. Arm's default order spills registers.
        needs: What the header of an export says of the CPU and the ABI.
    """

    name: str
    features: tuple[str, ...]
    width: int
    registers: int
    shuffle: str | None = None
    band_size: int = 2**18
    packs_nibbles: bool = False
    triple: str | None = None
    cpu: str = ""
    needs: str = ""


_WIDE = 64, 32, "x86.avx512.pshuf.b.512"
_WITH_AVX2 = Target("avx2", _AVX2, 32, 16, "x86.avx2.pshuf.b")
_WITH_NEON = Target("neon", ("neon",), 16, 32, "aarch64.neon.tbl1.v16i8", 2**17, cpu="cortex-a72")
TARGETS = (  # for the system that runs Python, the fastest first
    Target("avx512-popcount", (*_AVX512, "avx512vnni", "avx512vbmi", "avx512vpopcntdq"), *_WIDE),
    Target("avx512-vnni", (*_AVX512, "avx512vnni"), *_WIDE),
    Target("avx512", _AVX512, *_WIDE),
    _WITH_AVX2,
    _WITH_NEON,
    Target("portable", (), 16, 16, band_size=2**16, packs_nibbles=True),
)
OTHER_SYSTEMS = (
    replace(_WITH_AVX2, name="x86-64-linux", triple="x86_64-unknown-linux-gnu", needs="The System V ABI."),
    replace(_WITH_NEON, name="aarch64-linux", triple="aarch64-unknown-linux-gnu", needs="The standard ABI, AAPCS64."),
    Target(
        "cortex-m4",
        ("dsp", "vfp4d16sp"),
        width=4,
        registers=13,
        band_size=1,
        packs_nibbles=True,
        triple="thumbv7em-none-eabihf",
        cpu="cortex-m4",
        needs="Build with -mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16, and switch the FPU on before the call.",
    ),
    Target("wasm32", ("simd128",), 16, 16, "wasm.swizzle", triple="wasm32-unknown-unknown", needs="Link with wasm-ld."),
)


@cache
def available() -> dict[str, Target]:
    """The targets that this CPU can run, by name."""
    triple = binding.get_process_triple()
    has = (
        binding.get_host_cpu_features()
        if triple.startswith("x86_64")
        else {"neon": triple.startswith(("aarch64", "arm64"))}
    )
    return {target.name: target for target in TARGETS if all(has.get(name) for name in target.features)}


def chosen() -> Target:
    """The fastest, or the one that the environment names."""
    name = os.environ.get(SETTING) or next(iter(available()))
    if name not in available():
        raise UsageError(f"{SETTING} is {name!r}, but this CPU runs only {list(available())}.")
    return available()[name]
