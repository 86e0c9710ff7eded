"""Kill a job at any of its moments: each hook of a callback, and each stage of writing or removing a file."""

import inspect
import multiprocessing
import os
import shutil
import signal
import socket
import threading
from contextlib import ExitStack, suppress
from multiprocessing.connection import wait
from typing import NamedTuple
from unittest import mock

import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment

from tests.restarts.jobs import Job

KINDS = ["SIGKILL", "SIGTERM", "exception"]
_HOOKS = [name for name, _ in inspect.getmembers(Callback) if name.startswith("on_") and name != "on_exception"]


class Kill(NamedTuple):
    moment: int  # counted from the start of this attempt
    kind: str = "SIGKILL"
    rank: int = 0
    delay: float = 0.0  # in seconds after that moment, for a real signal


class Killed(Exception):
    pass


class Moments:
    """Counts the moments of one attempt, and calls `strike` at that of the `kill`."""

    def __init__(self, kill, strike):
        self.kill, self.strike, self.count = kill, strike, 0

    def tick(self, *args, **kwargs):
        self.count += 1
        if self.kill and self.count == self.kill.moment:
            self.strike()

    def around(self, function):
        def ticking(*args, **kwargs):
            self.tick()
            result = function(*args, **kwargs)
            self.tick()
            return result

        return ticking

    def fit(self, job, **options):
        # Lightning calls checkpoint callbacks after all others.
        first, last = (type("Ticking", (base,), dict.fromkeys(_HOOKS, self.tick)) for base in (Callback, Checkpoint))
        with ExitStack() as stack:
            for name in ("replace", "remove", "symlink"):
                stack.enter_context(mock.patch.object(os, name, self.around(getattr(os, name))))
            return job.fit([first()], [last()], [last()], **options)


def in_this_process(options, folder, kill=None):
    """One attempt, which returns the job's result, or None if it was killed, and the count of its moments.

    SIGKILL is an exception after which the folder is put back as it was at that moment.
    """

    def strike():
        if kill.kind == "SIGTERM" and signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
            return signal.raise_signal(signal.SIGTERM)
        if kill.kind != "exception":
            shutil.copytree(folder, frozen, symlinks=True)
        raise Killed

    os.makedirs(folder, exist_ok=True)
    moments, frozen, job = Moments(kill, strike), f"{folder}.frozen", None
    with suppress(Killed, SystemExit):
        job = moments.fit(Job(options, folder))
    if os.path.exists(frozen):
        shutil.rmtree(folder)
        os.rename(frozen, folder)
        job = None
    return job and job.result(), moments.count


def in_real_processes(options, folder, kill=None, ranks=1):
    """The same with real signals. As torchrun does, it ends the other ranks when one has failed."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    output, context = f"{folder}.result", multiprocessing.get_context("fork")
    children = [
        context.Process(target=_one_rank, args=(options, folder, kill, rank, ranks, port, output))
        for rank in range(ranks)
    ]
    try:
        for child in children:
            child.start()
        while (alive := [child for child in children if child.is_alive()]) and not any(c.exitcode for c in children):
            assert wait([child.sentinel for child in alive], 120), "the job hangs"
    finally:
        for child in children:
            if kill and kill.kind == "SIGTERM":  # the ranks stop together, and the first may still be writing
                child.join(5)
            child.kill()
            child.join()
    if any(child.exitcode for child in children):
        assert kill, "the job failed"
        return None, 0
    return torch.load(output, weights_only=False)


def _one_rank(options, folder, kill, rank, ranks, port, output):
    def strike():
        if kill.kind == "exception":
            raise Killed
        send = threading.Timer(kill.delay, os.kill, (os.getpid(), getattr(signal, kill.kind)))
        send.start() if kill.delay else send.run()

    several = {}
    if ranks > 1:
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "GROUP_RANK": 0}
        os.environ.update({name: str(x) for name, x in place.items()}, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        several = {"devices": ranks, "strategy": "ddp", "plugins": TorchElasticEnvironment()}
    moments = Moments(kill if kill and kill.rank % ranks == rank else None, strike)
    try:
        job = moments.fit(Job(options, folder), **several)
    except (Killed, SystemExit):
        os._exit(1)
    except RuntimeError:
        if kill and moments.kill is None:  # it has lost the other rank
            os._exit(1)
        raise
    if rank == 0:
        torch.save((job.result(), moments.count), output)
    os._exit(0)
