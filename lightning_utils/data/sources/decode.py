"""Decode many image files on all cores, in bounded memory."""

import os
import queue
import subprocess
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from lightning_utils.data.sources import pixels
from lightning_utils.data.sources.files import Files, damaged

# Small images spend their time in Python, where threads take turns. From this many on, processes pay.
MANY_IMAGES = 2000
_CHUNK_BYTES = 2**21
_WORKER = "import runpy, sys; path = sys.argv[1]; sys.path[:] = sys.argv[2:]; runpy.run_path(path, run_name='__main__')"


def decode_images(
    files: Files, names: Sequence[str], dims: tuple[int, int, int], *, resize: bool = False
) -> Iterator[tuple[int, bytes]]:
    """Yield the position in `names` and the CHW pixels of each image, in any order."""
    # Beyond 16, the one process that reads the files cannot keep the others busy.
    cores = min(16, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)
    row_of = {name: row for row, name in enumerate(names)}
    use_processes = cores > 1 and len(names) >= MANY_IMAGES
    idle: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def decode(contents: list[bytes]) -> list[bytes | str]:
        if not use_processes:
            return pixels.decode_all(contents, dims, resize)
        process = idle.get()
        try:
            pixels.send(process.stdin, (contents, dims, resize))
            results = pixels.receive(process.stdout)
        finally:
            idle.put(process)
        if results is None:
            raise RuntimeError(f"A process that was decoding {files.root} ended, perhaps for lack of memory.")
        return results

    def collect(chunk: list[str], future: Future) -> Iterator[tuple[int, bytes]]:
        for name, result in zip(chunk, future.result(), strict=True):
            if isinstance(result, str):
                raise damaged(files.where(name), result, files.read(name)[:512])
            yield row_of[name], result

    with ExitStack() as stack:
        for _ in range(cores if use_processes else 0):
            command = [sys.executable, "-c", _WORKER, pixels.__file__, *filter(None, sys.path)]
            # In a session of its own, a worker is spared Ctrl-C; it ends when its input closes.
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
            idle.put(stack.enter_context(process))
        threads = stack.enter_context(ThreadPoolExecutor(cores))
        pending: deque[tuple[list[str], Future]] = deque()
        for chunk in _chunks(files.read_many(names), dims[0] * dims[1] * dims[2]):
            pending.append((list(chunk), threads.submit(decode, list(chunk.values()))))
            if len(pending) > 2 * cores:
                yield from collect(*pending.popleft())
        while pending:
            yield from collect(*pending.popleft())


def _chunks(contents: Iterator[tuple[str, bytes]], decoded_size: int) -> Iterator[dict[str, bytes]]:
    chunk: dict[str, bytes] = {}
    size = 0
    for name, data in contents:
        chunk[name] = data
        size += len(data) + decoded_size
        if size >= _CHUNK_BYTES:
            yield chunk
            chunk, size = {}, 0
    if chunk:
        yield chunk
