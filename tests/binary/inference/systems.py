"""Link an exported object file, and call it: in this process, in an emulator of Arm, or in a WebAssembly runtime.

Each call gets a workspace of rubbish, and fails if it touches a byte beside its pixels, its scores and that workspace.
"""

import ctypes
import mmap
import re
import struct
import subprocess
from pathlib import Path

import numpy as np
import torch
import unicorn
import wasmtime
import ziglang
from unicorn import arm64_const, arm_const

ZIG = Path(ziglang.__file__).with_name("zig")
PAGE, FLASH, RAM = 2**16, 0x1000_0000, 0x2000_0000


def zig(*words):
    done = subprocess.run([ZIG, *map(str, words)], capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stderr


def numbers_in(header):
    text = Path(header).read_text()
    return {
        name: int(value)
        for name, value in re.findall(
            r"#define \w+?(?<!COVER)(?<!RESIZED)_(HEIGHT|WIDTH|CHANNELS|CLASSES|\w{5,9}_BYTES) (\d+)", text
        )
    }


class Library:
    """Calling it with a batch of bytes, (images, channels, height, width), gives the scores."""

    def __init__(self, path):
        self.path, self.name = Path(path), re.search(r"void (\w+)\(const", Path(path).with_suffix(".h").read_text())[1]
        self.numbers = numbers_in(self.path.with_suffix(".h"))
        self.link()

    def __call__(self, images):
        sizes = 4 * self.numbers["CLASSES"], self.numbers["WORKSPACE_BYTES"]
        rubbish = [np.random.default_rng(0).bytes(size) for size in sizes]
        rows = [
            self.run(image.permute(1, 2, 0).numpy().tobytes(), *rubbish, place) for place, image in enumerate(images)
        ]
        return torch.tensor(np.stack([np.frombuffer(row, np.float32) for row in rows]))


def laid_out(contents, place):
    """Offsets within pages of their own, with an unused page between them: at the start for every other image."""
    offsets, spans, end = [], [], PAGE
    for content, alignment in zip(contents, (1, 4, 8), strict=True):
        size = -(-len(content) // PAGE) * PAGE
        offsets.append(end if place % 2 else (end + size - len(content)) // alignment * alignment)
        spans.append((end, size))
        end += size + PAGE
    return offsets, spans, end


def scores_in(memory, contents, offsets):
    """All else in `memory` must be as it was: the pixels, and zeros."""
    scores, memory = bytes(memory[offsets[1] :][: len(contents[1])]), bytearray(memory)
    assert memory[offsets[0] :][: len(contents[0])] == contents[0]
    for offset, content in zip(offsets, contents, strict=True):
        memory[offset : offset + len(content)] = bytes(len(content))
    assert memory.count(0) == len(memory)
    return scores


class Native(Library):
    def link(self):
        shared = self.path.with_suffix(f".{np.random.default_rng().integers(2**60)}.so").resolve()
        zig("ld.lld", "-shared", "--no-undefined", "-z", "text", self.path, "-o", shared)
        self.function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)((self.name, ctypes.CDLL(str(shared))))

    def run(self, *arguments):
        offsets, spans, end = laid_out(contents := arguments[:3], arguments[3])
        memory = mmap.mmap(-1, end)
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        for offset, content in zip(offsets, contents, strict=True):
            memory[offset : offset + len(content)] = content
        protect = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
            ("mprotect", ctypes.CDLL(None))
        )
        for span, allowed in zip([(0, end), *spans], (0, 1, 3, 3), strict=True):
            assert protect(start + span[0], span[1], allowed) == 0
        self.function(*(start + offset for offset in offsets))
        protect(start, end, 3)
        return scores_in(memory[:], contents, offsets)


class Emulated(Library):
    """Its code and constants cannot be written. `on_block` sees each block of instructions that runs."""

    on_block = None

    def link(self):
        program = self.path.with_suffix(".bin")
        script = f"SECTIONS {{ .text {FLASH} : {{ *(.text* .rodata*) }} /DISCARD/ : {{ *(.ARM.exidx* .eh_frame) }} }}"
        (linking := self.path.with_suffix(".ld")).write_text(script)
        for extra in (["--oformat=elf"], ["--oformat=binary"]):
            zig("ld.lld", "-T", linking, "-e", self.name, *extra, self.path, "-o", program)
            if "elf" in extra[0]:
                (self.entry,) = struct.unpack_from("<I", program.read_bytes(), 24)
        self.image = program.read_bytes()

    def run(self, *arguments):
        offsets, spans, end = laid_out(contents := arguments[:3], arguments[3])
        machine, registers = self.machine()
        machine.mem_map(FLASH, -(-len(self.image) // PAGE) * PAGE + PAGE, unicorn.UC_PROT_READ | unicorn.UC_PROT_EXEC)
        machine.mem_write(FLASH, self.image)
        for (start, size), allowed in zip([*spans, (end, PAGE)], (1, 3, 3, 3), strict=True):
            machine.mem_map(RAM + start, size, allowed)
        for offset, content in zip(offsets, contents, strict=True):
            machine.mem_write(RAM + offset, content)
        machine.mem_write(RAM + end, b"\xa5" * PAGE)
        stop = FLASH + -(-len(self.image) // PAGE) * PAGE
        for register, value in zip(
            registers, [*(RAM + x for x in offsets), RAM + end + PAGE, stop | self.entry & 1], strict=True
        ):
            machine.reg_write(register, value)
        if self.on_block:
            machine.hook_add(unicorn.UC_HOOK_BLOCK, self.on_block)
        machine.emu_start(self.entry, stop)
        self.stack_bytes, memory = len(machine.mem_read(RAM + end, PAGE).lstrip(b"\xa5")), bytearray(end)
        for start, size in spans:
            memory[start : start + size] = machine.mem_read(RAM + start, size)
        return scores_in(memory, contents, offsets)


class CortexM4(Emulated):
    def run(self, *arguments):
        scores = super().run(*arguments)
        assert self.stack_bytes < 1024
        return scores

    def machine(self):
        machine = unicorn.Uc(
            unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB | unicorn.UC_MODE_MCLASS, cpu=arm_const.UC_CPU_ARM_CORTEX_M4
        )
        return machine, [getattr(arm_const, f"UC_ARM_REG_{name}") for name in ("R0", "R1", "R2", "SP", "LR")]


class AArch64(Emulated):
    def machine(self):
        machine = unicorn.Uc(unicorn.UC_ARCH_ARM64, unicorn.UC_MODE_ARM, cpu=arm64_const.UC_CPU_ARM64_A53)
        machine.reg_write(arm64_const.UC_ARM64_REG_CPACR_EL1, 3 << 20)
        return machine, [getattr(arm64_const, f"UC_ARM64_REG_{name}") for name in ("X0", "X1", "X2", "SP", "LR")]


class WebAssembly(Library):
    """Its memory has no guard pages, so a stray read shows only at its end."""

    def link(self):
        zig(
            "wasm-ld", "--no-entry", f"--export={self.name}", self.path, "-o", program := self.path.with_suffix(".wasm")
        )
        self.module = wasmtime.Module.from_file(engine := wasmtime.Engine(), program)
        self.engine = engine

    def run(self, *arguments):
        offsets, _, end = laid_out(contents := arguments[:3], arguments[3])
        exports = wasmtime.Instance(store := wasmtime.Store(self.engine), self.module, []).exports(store)
        start = (memory := exports["memory"]).grow(store, end // PAGE - 1) * PAGE
        for offset, content in zip(offsets, contents, strict=True):
            memory.write(store, content, start + offset)
        exports[self.name](store, *(start + offset for offset in offsets))
        return scores_in(memory.read(store, start), contents, offsets)


SYSTEMS = {
    "native": Native,
    "x86-64-linux": Native,
    "aarch64-linux": AArch64,
    "cortex-m4": CortexM4,
    "wasm32": WebAssembly,
}
