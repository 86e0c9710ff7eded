"""From a schedule for one image to an object file, with the sizes of each call as constants of its code."""

import re

import numpy as np
from llvmlite import binding, ir

from lightning_utils.binary.inference.jit import lock, machine_for
from lightning_utils.binary.inference.kernels.code import I8, Code, Value, rounded_up
from lightning_utils.binary.inference.kernels.kernel import Map
from lightning_utils.binary.inference.schedule import Call, Schedule
from lightning_utils.binary.inference.target import Target
from lightning_utils.binary.inference.workspace import CONSTANT, FIRST_TENSOR, WORKSPACE

_IN_FLASH = re.compile(rb"\.text|\.rodata|\.rdata|\.ARM\.exidx|__text|__const|__literal|CODE|DATA")


class _Constants:
    """One block for all arrays. Equal ones are stored once."""

    def __init__(self, alignment: int) -> None:
        self.alignment, self.content, self._offsets = alignment, bytearray(), dict[bytes, int]()

    def offset_of(self, array: np.ndarray) -> int:
        if (content := array.tobytes()) not in self._offsets:
            self.content += bytes(rounded_up(len(self.content), self.alignment) - len(self.content))
            self._offsets[content] = len(self.content)
            self.content += content
        return self._offsets[content]


class _Record:
    """Of a function that takes the addresses of the constants, the workspace, the pixels and the scores."""

    images, part, parts, flags = 1, 0, 1, None

    def __init__(self, code: Code, call: Call, constants: _Constants) -> None:
        self.code, self.call, self.constants = code, call, constants
        self.slots = dict(zip((CONSTANT, WORKSPACE, FIRST_TENSOR, FIRST_TENSOR + 1), code.function.args, strict=True))

    def _address(self, slot: int, place: int | np.ndarray) -> Value:
        return self.code.add(
            self.slots[slot], self.constants.offset_of(place) if isinstance(place, np.ndarray) else int(place)
        )

    def field(self, name: str) -> Value:
        value = self.call.fields.get(name, 0)
        return self._address(CONSTANT, value) if isinstance(value, np.ndarray) else int(value)

    def map(self, number: int) -> Map:
        slot, offset, *strides = self.call.maps[number]
        return Map(self._address(slot, offset), *strides)


def workspace_bytes(schedule: Schedule, target: Target) -> int:
    """With room to move its start up to a whole vector."""
    return schedule.workspace_size + target.width


def module_of(schedule: Schedule, target: Target, name: str) -> ir.Module:
    """With the function `name(pixels, scores, workspace)`, and no other public name."""
    module, constants = ir.Module(name), _Constants(target.width)
    index = ir.IntType(32 if str(target.triple).startswith(("thumb", "wasm32")) else 64)
    steps = []
    for number, call in enumerate(schedule.calls):
        steps.append(step := ir.Function(module, ir.FunctionType(ir.VoidType(), [index] * 4), f"{name}.step{number}"))
        step.linkage = "internal"
        call.kernel.write(code := Code(step), _Record(code, call, constants))
    block = ir.GlobalVariable(module, ir.ArrayType(I8, len(constants.content)), f"{name}.constants")
    block.initializer, block.global_constant = ir.Constant(block.value_type, constants.content), True
    block.linkage, block.align = "internal", target.width

    run = ir.Function(module, ir.FunctionType(ir.VoidType(), [I8.as_pointer()] * 3), name)
    run.attributes.add("nounwind")
    code = ir.IRBuilder(run.append_basic_block())
    pixels, scores, workspace, start = (code.ptrtoint(each, index) for each in (*run.args, block))
    workspace = code.and_(code.add(workspace, index(target.width - 1)), index(-target.width))
    for step in steps:
        code.call(step, [start, workspace, pixels, scores])
    code.ret_void()
    return module


def compiled(module: ir.Module, target: Target) -> tuple[bytes, int]:
    """The object file, and the bytes of its code and constants."""
    is_shareable = not str(target.triple).startswith(("thumb", "wasm32"))
    with lock:
        machine = machine_for(target, reloc="pic" if is_shareable else "static", codemodel="default")
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        content = machine.emit_object(binding.parse_assembly(str(module)))
        sections = binding.ObjectFileRef.from_data(content).sections()
        return content, sum(each.size() for each in sections if _IN_FLASH.match(each.name() or b""))
