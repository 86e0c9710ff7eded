"""Run a network on tensors: its stretches by kernels, and what lies between them by torch."""

from typing import Any

import torch
from torch import Tensor

from lightning_utils.binary.inference.jit import Runnable
from lightning_utils.binary.inference.kernels.epilogue import HAS_A_ZERO, HAS_NO_CODE
from lightning_utils.binary.inference.network import Network
from lightning_utils.binary.inference.ops import OtherInputError
from lightning_utils.binary.inference.schedule import lower
from lightning_utils.binary.inference.target import Target, chosen
from lightning_utils.binary.inference.workspace import Buffer

_MOST_REMEMBERED = 2**24  # bytes of schedules, for all stretches of a network


class NoCodeError(Exception):
    """A value such as NaN has reached a layer of integers, which cannot pass it on."""


def compiled(network: Network, target: Target | None = None) -> Network:
    """The same function. Each shape of its inputs is lowered at its first call."""
    target, stretches = target or chosen(), {node.stretch for node in network.nodes}
    return network.with_stretches(lambda part: _Stretch(part, target, _MOST_REMEMBERED // len(stretches)))


class _Stretch:
    def __init__(self, network: Network, target: Target, room: int) -> None:
        self.network, self.target, self.room = network, target, room
        self._known: dict[tuple[Any, ...], Runnable] = {}
        self._size = 0

    def __call__(self, *inputs: Any) -> list[Any]:
        shapes = tuple(
            [x if value.kind == "size" else x.shape for x, value in zip(inputs, self.network.inputs, strict=True)]
        )
        runnable = self._runnable(shapes, zeros=False)
        schedule = runnable.schedule
        tensors = [
            None if buffer is None else _channels_last(x) for x, buffer in zip(inputs, schedule.inputs, strict=True)
        ]
        outputs = [_empty(each) if type(each) is Buffer else each for each in schedule.outputs]
        addresses = [x.data_ptr() if isinstance(x, Tensor) else 0 for x in (*tensors, *outputs)]
        flags = runnable(next(buffer.shape[0] for buffer in schedule.inputs if buffer), addresses)
        if 1 in flags:
            if 1 in flags[HAS_NO_CODE::2]:
                raise NoCodeError
            self._run_again([i for i, flag in enumerate(flags[HAS_A_ZERO::2]) if flag], shapes, addresses)
        return outputs

    def _run_again(self, images: list[int], shapes: tuple[Any, ...], addresses: list[int]) -> None:
        """A bit cannot hold the sign of 0, so these images go through kernels that take three values."""
        schedule = (runnable := self._runnable(shapes, zeros=True)).schedule
        sizes = [each.size if type(each) is Buffer else 0 for each in (*schedule.inputs, *schedule.outputs)]
        for image in images:
            if 1 in runnable(1, [address + image * size for address, size in zip(addresses, sizes, strict=True)]):
                raise NoCodeError

    def _runnable(self, shapes: tuple[Any, ...], *, zeros: bool) -> Runnable:
        threads = 1 if zeros else torch.get_num_threads()
        if (runnable := self._known.get(key := (shapes, threads, zeros))) is None:
            runnable = Runnable(lower(self.network, shapes, self.target, threads, zeros=zeros))
            if self._size > self.room:
                self._known, self._size = {}, 0
            self._known[key], self._size = runnable, self._size + runnable.size
        return runnable


def _channels_last(x: Tensor) -> Tensor:
    if x.dtype != torch.float32 or not x.is_cpu or x.ndim not in (2, 4):
        raise OtherInputError("it is no map of float32 on the CPU")
    return x.contiguous(memory_format=torch.channels_last if x.ndim == 4 else torch.contiguous_format)


def _empty(buffer: Buffer) -> Tensor:
    layout = torch.channels_last if len(buffer.shape) == 4 else torch.contiguous_format
    return torch.empty(buffer.shape, dtype=torch.float32, device="cpu", memory_format=layout)
