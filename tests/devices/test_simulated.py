"""Run the tests of other devices on the simulated one, and check what they used against Apple's kernels."""

from pathlib import Path

import pytest
import torch
import torchgen

from tests.devices import apple, simulation
from tests.helpers import python

RUN = """
import sys, pytest
from tests.devices import apple, simulation
status = pytest.main(["-q", "--tb=short", "-p", "no:cacheprovider", "--basetemp", "child", *sys.argv[1:]])
if new := simulation.operators - apple.listed():
    print("Add these to operators.txt, and check them as apple.py says:", *apple.as_lines(new), sep="\\n")
sys.exit(status or bool(new))
"""


@pytest.mark.skipif(not simulation.IS_POSSIBLE, reason="this torch cannot register a device that is written in Python")
def test_everything_on_the_simulated_device(monkeypatch):
    monkeypatch.setenv(simulation.SWITCH, "1")
    result = python(RUN, Path(__file__).with_name("test_on_a_gpu.py"))
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout


def test_apples_gpu_has_a_kernel_for_each_operator():
    table = Path(torchgen.__file__).with_name("packaged").joinpath("ATen/native/native_functions.yaml").read_bytes()
    names = {name for name, _ in apple.listed()}
    assert apple.without_kernel({*names, "mkldnn_linear"}, table) == ["mkldnn_linear"]


def test_torchs_lists_of_failures_are_read():
    source = 'def f():\n    XFAIL: dict = {"frexp": None, "nn.functional.linear": [torch.int8]}'
    pairs = [("frexp.Tensor", torch.float32), ("linear_backward", torch.int8), ("linear", torch.float32)]
    assert apple.expected_failures(pairs, source) == set(pairs[:2])
