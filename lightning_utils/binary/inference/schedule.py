"""From a network with nothing left to torch to calls of kernels, for inputs of given shapes on a target."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from lightning_utils.binary.inference.geometry import Fields, convolution_fields, lead_of, map_fields
from lightning_utils.binary.inference.kernels.epilogue import Epilogue, kind_of
from lightning_utils.binary.inference.kernels.kernel import Kernel
from lightning_utils.binary.inference.kernels.products import Layer, Product, product_for
from lightning_utils.binary.inference.network import Network, Node, Step, Value
from lightning_utils.binary.inference.ops import (
    Combine,
    Concat,
    Conv,
    Encode,
    Flatten,
    OtherInputError,
    Pair,
    Pool,
    Pooling,
    Sign,
)
from lightning_utils.binary.inference.target import Target
from lightning_utils.binary.inference.workspace import CONSTANT, FIRST_TENSOR, WORKSPACE, Buffer, place

_GROUP_SIZE = 2**20  # bytes of workspace, which stays in the cache while a group of images passes through all steps
_MOST_IN_A_GROUP = 96
_LEAST_WORK_FOR_A_THREAD = 20_000  # in the units of `_Task.work`, about ten microseconds
_constants: WeakKeyDictionary[Step, dict[Any, np.ndarray]] = WeakKeyDictionary()  # shared by all its schedules


class Operand(NamedTuple):
    """A map in a kernel's record."""

    slot: int
    offset: int | np.ndarray
    image: int
    row: int
    column: int


class Call(NamedTuple):
    """A kernel with its record, whose arrays are the constants. So many `parts` of it can run at the same time."""

    kernel: Kernel
    fields: Fields
    maps: list[Operand]
    parts: int


@dataclass(frozen=True)
class Schedule:
    """The calls for a group of up to so many `images`. A batch is cut into `parts`, and each part into such groups.

    Args:
        workspace_size: The bytes for one part.
        inputs: For each of the network's, its buffer if a kernel reads it.
        outputs: For each of the network's, its buffer, or the size that it is.
    """

    calls: list[Call]
    images: int
    parts: int
    workspace_size: int
    inputs: list[Buffer | None]
    outputs: list[Any]


class _View(NamedTuple):
    """How a kernel walks over a buffer, from a `start` within it. Without a buffer it finds zeros."""

    buffer: Buffer | None
    start: int
    row: int
    column: int

    @classmethod
    def of(cls, buffer: Buffer, channel: int = 0) -> "_View":
        """A gate's one pixel serves for all."""
        column = buffer.pixel_size * (buffer.sides != (1, 1))
        return cls(buffer, 4 * channel, buffer.sides[1] * column, column)

    def operand(self, channels: int) -> Operand:
        if self.buffer is None:
            return Operand(CONSTANT, np.zeros(channels, np.float32), 0, 0, 0)
        return Operand(self.buffer.slot, self.buffer.offset + self.start, self.buffer.size, self.row, self.column)


class _Task(NamedTuple):
    step: Step
    size: Pair  # of its input
    views: list[_View]
    encode: Encode | None = None  # that its input has come through
    bits: tuple[int, ...] = ()  # in which each branch is stored

    @property
    def work(self) -> int:
        """For an image."""
        conv, pixels = self.step.conv, math.prod(self.size)
        if conv is None:
            return pixels * self.step.channels // 2
        products = conv.weight.numel() * pixels // math.prod(conv.window.stride)
        return products // (8 if conv.integers is None else 256 if isinstance(self.encode, Sign) else 64)


def lower(
    network: Network,
    shapes: Sequence[Any],
    target: Target,
    threads: int = 1,
    *,
    zeros: bool = False,
    input_bits: int = 32,
) -> Schedule:
    """`shapes` has the shape of each input or, for a size, its value. With `zeros`, any sign that can be 0 may be.

    With 8 `input_bits` the input is an image's bytes, which only a step without a convolution can read.

    Raises:
        OtherInputError: If the network does not hold for these shapes.
    """
    lowering = _Lowering(network, shapes, target, zeros)
    if input_bits != 32:
        lowering.buffer(network.inputs[0], input_bits)
    for node in network.nodes:
        lowering.add(node)
    buffers, tasks = lowering.buffers, lowering.tasks
    if len(batches := {buffer.shape[0] for buffer in buffers.values()}) != 1:
        raise OtherInputError("its inputs have different batch sizes")
    (batch,), sizes = batches, {buffer: buffer.size for buffer in buffers.values() if buffer.slot == WORKSPACE}

    parts, within, images = _shared_out(batch, sum(task.work for task in tasks), place(sizes), threads)
    calls = [
        _call(task, target, images, min(within, images * task.work // _LEAST_WORK_FOR_A_THREAD or 1)) for task in tasks
    ]
    for number, (call, task) in enumerate(zip(calls, tasks, strict=True)):
        if task.step.conv and images == call.parts == 1:  # so the bands run in order
            _write_over_the_input(task, call.fields, number)
    scratches = [
        Buffer((1, call.parts * int(call.fields.get("scratch_size", 0))), 8, first=i, last=i)
        for i, call in enumerate(calls)
    ]
    workspace_size = place({**{x: images * size for x, size in sizes.items()}, **{x: x.size for x in scratches}})
    for call, task, scratch in zip(calls, tasks, scratches, strict=True):
        call.maps.extend(view.operand(task.step.channels) for view in (*task.views, _View.of(scratch)))
    return Schedule(
        calls,
        images,
        parts,
        workspace_size,
        [buffers.get(value) for value in network.inputs],
        [buffers.get(value) or lowering.known[value] for value in network.outputs],
    )


def _shared_out(batch: int, work: int, workspace: int, threads: int) -> tuple[int, int, int]:
    """Into how many parts the batch is cut, into how many each step, and the images in a group.

    Threads take their own images where those share out evenly, and else their own bands of each step.
    """
    threads = max(min(threads, batch * work // _LEAST_WORK_FOR_A_THREAD), 1)
    parts, within = (threads, 1) if batch % threads == 0 or batch >= 8 * threads else (1, threads)
    share, most = max(-(-batch // parts), 1), min(max(_GROUP_SIZE * within // (workspace + 1), 1), _MOST_IN_A_GROUP)
    return parts, within, -(-share // -(-share // most))


class _Lowering:
    """Follows the shapes through the nodes, and notes the tasks and their buffers."""

    def __init__(self, network: Network, shapes: Sequence[Any], target: Target, zeros: bool) -> None:
        self.target, self.zeros = target, zeros
        self.known: dict[Value, Any] = dict(zip(network.inputs, shapes, strict=True))
        self.slots = {value: slot for slot, value in enumerate([*network.inputs, *network.outputs], FIRST_TENSOR)}
        self.readers = {node.inputs[0]: node.op.conv for node in network.nodes if isinstance(node.op, Step)}
        self.buffers: dict[Value, Buffer] = {}
        self.encodes: dict[Value, Encode] = {}
        self.tasks: list[_Task] = []

    def add(self, node: Node) -> None:
        op, given = node.op, [self.known[value] for value in node.inputs]
        if not isinstance(op, Step | Concat | Flatten):  # arithmetic on sizes, and checks of them
            self.known[node.outputs[0]] = op(*given)
            return
        if any(0 in shape[1:] for shape in given):
            raise OtherInputError("the image is empty")
        self.known.update(dict.fromkeys(node.outputs, op.output_shape(*map(tuple, given))))
        sources = [self.buffer(value) for value in node.inputs]
        if isinstance(op, Step):
            self._add_step(op, node, sources)
        elif isinstance(op, Concat):
            self._add_concat(op, sources, self.buffer(node.outputs[0]))
        elif sources[0].sides == (1, 1) and node.outputs[0] not in self.slots:
            self.buffers[node.outputs[0]] = sources[0]
        else:  # each pixel's channels are spread out, since features have the channels first
            (source,), pixels = sources, math.prod(sources[0].sides)
            views = [_View(source, 0, source.pixel_size, 4), _View(self.buffer(node.outputs[0]), 0, 4, 4 * pixels)]
            self._append(_Task(Step(1), (pixels, source.shape[1]), views))

    def buffer(self, value: Value, bits: int = 32) -> Buffer:
        if value not in self.buffers:
            self.buffers[value] = Buffer(
                tuple(self.known[value]), bits, self.slots.get(value, WORKSPACE), len(self.tasks)
            )
        return self.buffers[value]

    def _append(self, task: _Task) -> None:
        for view in task.views:
            if view.buffer is not None:
                view.buffer.last = len(self.tasks)
        self.tasks.append(task)

    def _add_step(self, step: Step, node: Node, sources: list[Buffer]) -> None:
        outputs = [self.buffer(node.outputs[0])] if step.keeps_floats else []
        if outputs and len(sources) > 1 and sources[1].size == outputs[0].size and sources[1] is not sources[0]:
            outputs[0].over = sources[1]
        for value, branch in zip(node.outputs[step.keeps_floats :], step.branches, strict=True):
            encode, conv = branch[-1], self.readers[value]
            assert isinstance(encode, Encode)
            assert conv is not None
            if self.zeros and isinstance(encode, Sign) and encode.of_zero == 0:
                encode = replace(encode, meets_zeros=True)
            self.encodes[value] = encode
            outputs.append(self.buffer(value, product_for(self.target, _layer(conv, encode)).stored_bits))
        bits = tuple(buffer.bits for buffer in outputs[step.keeps_floats :])
        views = [_View.of(buffer) for buffer in (*sources, *outputs)]
        self._append(_Task(step, sources[0].sides, views, self.encodes.get(node.inputs[0]), bits))

    def _add_concat(self, op: Concat, sources: list[Buffer], output: Buffer) -> None:
        zeros, channel = _View(None, 0, 0, 0), 0
        for count, view in ((op.before, zeros), *((x.shape[1], _View.of(x)) for x in sources), (op.after, zeros)):
            if count:
                self._append(_Task(Step(count), output.sides, [view, _View.of(output, channel)]))
            channel += count


def _write_over_the_input(task: _Task, fields: Fields, number: int) -> None:
    """A convolution's largest output may take the place of the rows of its input that it is done with."""
    source, *others = (view.buffer for view in task.views if view.buffer)
    output = max((each for each in others if each.first == number), key=lambda each: each.size)
    if source.last == number and source not in others and output.over is None:
        output.behind = source, lead_of(fields, *(each.size // each.sides[0] for each in (source, output)))


def _layer(conv: Conv, encode: Encode | None) -> Layer:
    outputs, inputs, height, width = conv.weight.shape
    top, zero_point = (None, 0) if encode is None else (encode.top, encode.zero_point)
    takes_signs = isinstance(encode, Sign) and not encode.meets_zeros
    return Layer(
        inputs * conv.groups, outputs, height * width, conv.groups, conv.integers, top, zero_point, takes_signs, False
    )


def _call(task: _Task, target: Target, images: int, parts: int) -> Call:
    step, conv, size = task.step, task.step.conv, task.size
    pooling = next((op for op in step.trunk if isinstance(op, Pooling)), Pool())
    sides = size if conv is None else conv.output_shape((1, conv.weight.shape[1] * conv.groups, *size))[2:]
    windows = [pooling.windows(axis, length) for axis, length in enumerate(sides)]
    product: Product | None = None
    if conv is None:
        fields = map_fields(windows, images, parts)
    else:
        usual = product_for(target, layer := _layer(conv, task.encode))
        product = product_for(target, replace(layer, is_single=images * math.prod(sides) == 1))
        by_tap = _constant(step, "by tap", lambda: conv.weight.flatten(2).sum(1).numpy())
        fields = convolution_fields(product, conv.window, by_tap, size, windows, images, parts)
        fields["weights"] = _constant(step, usual, lambda: usual.arrange(conv.weight.flatten(2).mT.numpy()))
    if rows := [row for ops in (step.trunk, *step.branches) for op in ops for row in op.by_channel()]:
        fields["constants"] = _constant(step, "by channel", lambda: torch.stack(rows).numpy())
    trunk, *branches = (tuple(map(kind_of, ops)) for ops in (step.trunk, *step.branches))
    has_shortcuts = any(kind[0] is Combine for kind in trunk)
    is_finite = bool(conv and conv.integers and np.isfinite(fields.get("constants", 0)).all() and not has_shortcuts)
    epilogue = Epilogue(
        step.channels, trunk, step.keeps_floats, tuple(zip(task.bits, branches, strict=True)), is_finite
    )
    source, *others = (view.buffer for view in task.views)
    prefetches = conv is not None and epilogue.pooling is None and any(x and x.slot != WORKSPACE for x in others)
    return Call(
        Kernel(target, product, epilogue, prefetches and target.triple is None, source.bits if source else 32),
        fields,
        [],
        parts,
    )


def _constant(step: Step, name: Any, make: Callable[[], np.ndarray]) -> np.ndarray:
    """It is made once, in torch's memory, which starts at a cache line."""
    if name not in (known := _constants.setdefault(step, {})):
        known.setdefault(name, torch.from_numpy(make()).clone().numpy())
    return known[name]
