"""An accelerated model in a server: workers, threads, copies, and an install that cannot be written."""

import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from lightning_utils.binary.inference import engine
from tests.binary.inference.helpers import accelerated
from tests.binary.inference.strangers import Functional, ResNet, with_statistics
from tests.helpers import assert_identical, python

START = """
import torch
from tests.binary.inference.test_serving import *
torch.set_num_threads(2)
fast, x = server(), torch.rand(8, 3, 32, 32)
"""


def server():
    return accelerated(with_statistics(ResNet(Functional, (32, 64), 1)), torch.rand(1, 3, 8, 8))


def serve(model, x, expected):
    torch.testing.assert_close(model(x), expected)
    model(x[:, :, :9])  # a size that the parent has not seen


def test_forked_and_spawned_workers_of_a_parent_with_threads():
    result = python(f"""{START}
for method in {{"fork", "spawn"}} & set(torch.multiprocessing.get_all_start_methods()):
    worker = torch.multiprocessing.get_context(method).Process(target=serve, args=(fast, x, fast(x)), daemon=True)
    worker.start()
    worker.join(200)
    assert worker.exitcode == 0, method
assert torch.get_num_threads() == 2
""")
    assert result.returncode == 0, result.stderr


def test_no_file_is_written():
    result = python(f"""
import os, sys
import tests.binary.inference.test_serving
def refuse(event, args):
    if event == "os.mkdir" or event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR):
        os._exit(3)
sys.dont_write_bytecode = True
sys.addaudithook(refuse)
{START}
fast(x)
os._exit(0)
""")
    assert result.returncode == 0, result.stderr


def test_threads_with_more_sizes_than_are_remembered(monkeypatch):
    monkeypatch.setattr(engine, "_MOST_REMEMBERED", 500_000)
    fast, interval = server(), sys.getswitchinterval()
    images = [torch.rand(1 + size % 3, 3, 4 + size // 7, 4 + size % 7) for size in range(49)]
    expected = list(map(copy.deepcopy(fast), images))
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert_identical(list(pool.map(fast, images * 6)), expected * 6)
    finally:
        sys.setswitchinterval(interval)


def through_a_file(model):
    torch.save(model, Path("m.pt"))
    return torch.load("m.pt", weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), through_a_file])
def test_a_copy_is_fused_and_stands_alone(duplicate):
    fast, x = server(), torch.rand(2, 3, 8, 8)
    expected, twin = fast(x), duplicate(fast)
    fast.head.weight.zero_()
    assert_identical(twin(x), expected)
    assert twin.forward.traces
    assert_identical(duplicate(fast)(x), fast.head.bias.expand(2, -1))
