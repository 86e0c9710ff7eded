"""Compile a schedule's kernels in memory, and run them all in one call, on torch's threads."""

import ctypes
import os
import sys
import threading
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from llvmlite import binding, ir

from lightning_utils.binary.inference.kernels.code import I32, I64, Code, Value
from lightning_utils.binary.inference.kernels.kernel import FIELDS, Kernel, Map
from lightning_utils.binary.inference.schedule import Schedule
from lightning_utils.binary.inference.target import TARGETS, Target
from lightning_utils.binary.inference.workspace import FIRST_TENSOR, FLAGS, Buffer

_KERNEL = ir.FunctionType(ir.VoidType(), [I64] * 5)  # the record, the slots' addresses, images, part, parts
_PARALLEL = ir.FunctionType(ir.VoidType(), [I64] * 3)  # the first part, the end of the parts, and an address
_JOB = ("images", "group", "parts", "calls", "call_count", "strides", "slot_count", "parallel_for")
lock = threading.Lock()  # LLVM compiles one module at a time
_MOST_KEPT, _thread = 2**22, threading.local()
_engines: list[Any] = []  # which own the machine code


def _memory(size: int) -> torch.Tensor:
    """Each thread keeps a small workspace, since the system takes long to hand out new pages."""
    if size > _MOST_KEPT:
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    if not hasattr(_thread, "memory"):
        _thread.memory = torch.empty(_MOST_KEPT, dtype=torch.uint8, device="cpu")
    return _thread.memory


class Runnable:
    """A schedule in this process's memory."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self._records = schedule, []
        rows = []
        for kernel, fields, maps, parts in schedule.calls:
            values = [*(fields.get(name, 0) for name in FIELDS), *(value for each in maps for value in each)]
            self._records.append(
                np.array([x.ctypes.data if isinstance(x, np.ndarray) else x for x in values], np.int64)
            )
            rows.append([compiled_kernel(kernel), self._records[-1].ctypes.data, parts])
        buffers = [x if isinstance(x, Buffer) else None for x in (*schedule.inputs, *schedule.outputs)]
        own = [(0, 0), (0, schedule.workspace_size), (2, 0)]  # by image, and by part
        strides = [*own, *((0 if buffer is None else buffer.size, 0) for buffer in buffers)]
        self._tables = [np.array(each, np.int64) for each in (rows, strides)]
        calls, by_slot = (table.ctypes.data for table in self._tables)
        self._job = (
            schedule.images,
            schedule.parts,
            calls,
            len(rows),
            by_slot,
            FIRST_TENSOR + len(buffers),
            _parallel_for(),
        )
        self._run = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(_compiled_driver())

    @property
    def size(self) -> int:
        """About the bytes that it keeps, beside the weights."""
        tables = (x for call in self.schedule.calls for name, x in call.fields.items() if name != "weights")
        return 4000 * (len(self._records) + 1) + sum(x.nbytes for x in tables if isinstance(x, np.ndarray))

    def __call__(self, images: int, addresses: Sequence[int]) -> bytearray:
        """Run on the inputs and outputs at these addresses, without Python's lock. Return each image's two flags."""
        schedule, flags = self.schedule, bytearray(2 * images + 1)
        memory = _memory(schedule.parts * schedule.workspace_size)
        own = 0, memory.data_ptr(), ctypes.addressof(ctypes.c_char.from_buffer(flags))
        if images and schedule.calls:
            self._run(array("q", (images, *self._job, *own, *addresses)).tobytes())
        return flags


class _Record:
    """In memory: an `int64` for each of the fields, and then five for each map."""

    def __init__(self, code: Code) -> None:
        self.code, (self.address, self.slots, self.images, self.part, self.parts) = code, code.function.args
        self.flags = code.read(I64, self.slots, 8 * FLAGS)

    def field(self, name: str) -> Value:
        return self.code.read(I64, self.address, 8 * FIELDS.index(name))

    def map(self, number: int) -> Map:
        code = self.code
        slot, offset, *strides = (code.read(I64, self.address, 8 * (len(FIELDS) + 5 * number + i)) for i in range(5))
        return Map(code.add(code.read(I64, code.at(self.slots, (slot, 8))), offset), *strides)


def _write_driver(run: ir.Function) -> None:
    """`run(job)` takes the numbers of `_JOB`, which the addresses of the slots follow."""
    parts, bands = (ir.Function(run.module, _PARALLEL, name) for name in ("parts", "bands"))

    def read(code: Code, address: Value, count: int) -> list[Value]:
        return [code.read(I64, address, 8 * place) for place in range(count)]

    def in_parallel(code: Code, parallel_for: Value, function: ir.Function, count: Value, address: Value) -> None:
        is_worth_it = code.and_(code.icmp_signed(">", count, I64(1)), code.icmp_signed("!=", parallel_for, I64(0)))
        with code.if_else(is_worth_it) as (threaded, alone):
            with threaded:
                callee = code.inttoptr(parallel_for, ir.FunctionType(I32, [I64] * 5).as_pointer())
                code.call(callee, [I64(0), count, I64(1), code.ptrtoint(function, I64), address])
            with alone:
                code.call(function, [I64(0), count, address])

    code = Code(run)
    job = dict(zip(_JOB, read(code, run.args[0], len(_JOB)), strict=True))
    in_parallel(code, job["parallel_for"], parts, job["parts"], run.args[0])
    code.ret_void()

    # Each part takes its groups of images through all calls. Its frame has the call, the images, and the slots.
    code, (first, end, address) = Code(parts), parts.args
    job = dict(zip(_JOB, read(code, address, len(_JOB)), strict=True))
    frame = code.ptrtoint(code.alloca(I64, code.add(job["slot_count"], I64(2))), I64)
    with code.loop(code.sub(end, first)) as index:
        part = code.add(first, index)
        start, stop = (code.udiv(code.mul(job["images"], x), job["parts"]) for x in (part, code.add(part, I64(1))))
        with code.loop(code.divided_up(code.sub(stop, start), job["group"])) as group:
            image = code.at(start, (group, job["group"]))
            code.write(code.smaller(job["group"], code.sub(stop, image)), frame, 8)
            with code.loop(job["slot_count"]) as slot:
                by_image, by_part = read(code, code.at(job["strides"], (slot, 16)), 2)
                base = code.read(I64, code.at(address, (slot, 8)), 8 * len(_JOB))
                code.write(code.at(base, (image, by_image), (part, by_part)), code.at(frame, (slot, 8)), 16)
            with code.loop(job["call_count"]) as number:
                code.write(call := code.at(job["calls"], (number, 24)), frame)
                in_parallel(code, job["parallel_for"], bands, code.read(I64, call, 16), frame)
    code.ret_void()

    code, (first, end, frame) = Code(bands), bands.args
    call, images = read(code, frame, 2)
    kernel, record, count = read(code, call, 3)
    with code.loop(code.sub(end, first)) as index:
        arguments = [record, code.add(frame, I64(16)), images, code.add(first, index), count]
        code.call(code.inttoptr(kernel, _KERNEL.as_pointer()), arguments)
    code.ret_void()


def machine_for(target: Target, **options: Any) -> binding.TargetMachine:
    """What compiles for the target. Hold the `lock` while it works."""
    _start_llvm()
    features = ",".join(f"+{name}" for name in target.features)
    system = binding.Target.from_triple(target.triple or binding.get_process_triple())
    return system.create_target_machine(target.cpu, features, opt=2, **options)


def _compiled(write: Callable[[ir.Function], None], signature: ir.FunctionType, target: Target) -> int:
    """A function's address."""
    write(ir.Function(module := ir.Module(), signature, "main"))
    with lock:
        machine = machine_for(target, jit=True)
        engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
        engine.finalize_object()
        _engines.append(engine)
        return engine.get_function_address("main")


@cache
def compiled_kernel(kernel: Kernel) -> int:
    """Its address."""
    return _compiled(lambda function: kernel.write(code := Code(function), _Record(code)), _KERNEL, kernel.target)


@cache
def _compiled_driver() -> int:
    return _compiled(_write_driver, ir.FunctionType(ir.VoidType(), [I64]), TARGETS[-1])


@cache
def _start_llvm() -> None:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=_after_a_fork)


def _after_a_fork() -> None:
    """The threads of torch do not survive a fork, and it would wait for them for ever. Its DataLoader does the same."""
    lock.release()
    torch.set_num_threads(1)


@cache
def _parallel_for() -> int:
    """The address of `torch_parallel_for` in torch's stable C interface, which came with torch 2.10, or else 0."""
    name = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
    library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / name))
    return ctypes.cast(getattr(library, "torch_parallel_for", 0), ctypes.c_void_p).value or 0
