"""Work on all cores, with the user's settings and plugins of Pillow.

Threads have those, and so have forked processes, which are faster on small images. Spawned ones would not.
"""

import multiprocessing
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

_MOST_WORKERS = 16  # the process that reads the files cannot keep more workers busy
_AHEAD = 2  # pieces of work for each worker


class _Results(Dataset):
    def __init__(self, function: Callable) -> None:
        self.function = function

    def __getitem__(self, work: Any) -> Any:
        return self.function(work)


def map_on_all_cores(function: Callable, work: Iterable, *, many: bool) -> Iterator:
    """`map`, which takes only a few pieces ahead. With `many`, there is enough work to start processes for."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(usable, _MOST_WORKERS)
    if many and cores > 1 and sys.platform == "linux" and not multiprocessing.current_process().daemon:
        # Unlike those of a pool, a DataLoader's workers end when their parent is killed, and so free the cache's lock.
        yield from DataLoader(
            _Results(function),
            batch_size=None,
            sampler=work,
            num_workers=cores,
            prefetch_factor=_AHEAD,
            collate_fn=lambda result: result,
            multiprocessing_context="fork",
            generator=torch.Generator(),  # without it, the loader would draw from the global one
        )
        return
    with ThreadPoolExecutor(cores) as threads:
        pending: deque[Future] = deque()
        for piece in work:
            pending.append(threads.submit(function, piece))
            if len(pending) > _AHEAD * cores:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
