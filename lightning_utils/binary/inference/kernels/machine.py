"""Which instructions this CPU has, compiling for them, and running the result on torch's threads."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from llvmlite import binding, ir

from lightning_utils._common.errors import UsageError

SETTING = "LIGHTNING_UTILS_KERNEL"
_AVX2 = ("avx2", "fma", "bmi2", "popcnt")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_char_p)
_lock = threading.Lock()  # LLVM compiles one module at a time


@dataclass(frozen=True)
class Machine:
    """A set of instructions, with the size in bytes and the number of its vector registers."""

    name: str
    features: tuple[str, ...]
    width: int
    registers: int


MACHINES = (  # the fastest first
    Machine("avx512-popcount", (*_AVX512, "avx512vpopcntdq"), 64, 32),
    Machine("avx512", _AVX512, 64, 32),
    Machine("avx2", _AVX2, 32, 16),
    Machine("portable", (), 16, 16),
)


@cache
def available() -> dict[str, Machine]:
    """The instruction sets that this CPU can run, by name."""
    has = binding.get_host_cpu_features() if binding.get_process_triple().startswith("x86_64") else {}
    return {machine.name: machine for machine in MACHINES if all(has.get(name) for name in machine.features)}


def chosen() -> Machine:
    """The fastest instruction set, or the one that the environment names."""
    name = os.environ.get(SETTING) or next(iter(available()))
    if name not in available():
        raise UsageError(f"{SETTING} is {name!r}, but this CPU runs only {list(available())}.")
    return available()[name]


class Compiled:
    """The function `kernel(first_part, end_part, arguments)` of a module, as machine code."""

    def __init__(self, module: ir.Module, machine: Machine) -> None:
        with _lock:
            target = _native_target().create_target_machine(
                features=",".join(f"+{name}" for name in machine.features), opt=2, jit=True
            )
            self._engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), target)
            self._engine.finalize_object()
            self._address = self._engine.get_function_address("kernel")
        self._function = _SIGNATURE(self._address)

    def __call__(self, parts: int, arguments: bytes) -> None:
        """Run all parts, without Python's lock."""
        if parts > 1 and (parallel_for := _parallel_for()) is not None:
            parallel_for(0, parts, 1, self._address, arguments)
        else:
            self._function(0, parts, arguments)


@cache
def _native_target() -> binding.Target:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_after_a_fork)
    return binding.Target.from_triple(binding.get_process_triple())


def _after_a_fork() -> None:
    """The threads of torch do not survive a fork, and it would wait for them for ever. Its DataLoader does the same."""
    _lock.release()
    torch.set_num_threads(1)


@cache
def _parallel_for() -> Callable[..., Any] | None:
    """`torch_parallel_for` of torch's stable C interface, which came with torch 2.10."""
    name = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
    library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / name))
    if (function := getattr(library, "torch_parallel_for", None)) is not None:
        function.argtypes = [*[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_char_p]
    return function
