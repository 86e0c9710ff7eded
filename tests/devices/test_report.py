"""The logic of `make gpu`, without a GPU."""

import importlib
import logging
import re
import runpy
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from lightning_utils.data.transforms.kernels.crops import mirror_, shift
from lightning_utils.models import ConvNet
from tests.helpers import ROOT


@pytest.fixture
def benchmark(monkeypatch, caplog):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr(sys, "argv", ["benchmark"])
    for name in ("lightning.pytorch", "lightning.fabric"):  # so that the levels are put back
        caplog.set_level(logging.ERROR, name)
    return importlib.import_module


@pytest.fixture
def report(benchmark, monkeypatch):
    """Runs steps of Python code as if there were a card, and returns the exit status and the report."""

    def run(*steps):
        gpu = benchmark("gpu")
        monkeypatch.setattr(gpu, "STEPS", [gpu.Step(["-c", code], limit) for code, limit in steps])
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as ended:  # noqa: PT012
            patch.setattr(torch.cuda, "is_available", lambda: True)
            patch.setattr(torch.cuda, "get_device_name", lambda: "Card 9000")
            gpu.main()
        return ended.value.code, Path("gpu-report.txt").read_text(encoding="utf-8")

    return run


def test_the_report_has_the_card_and_all_output(report, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    Path("gpu-report.txt").write_text("an earlier report")
    status, text = report(("import sys; print(chr(0x2501)); print(6 * 7, file=sys.stderr)", 60))
    assert status == 0
    assert text.startswith("Card 9000\n")
    assert f"torch {importlib.metadata.version('torch')}" in text
    assert "\n\u2501\n42\n  passed" in text


def test_a_step_that_fails_or_hangs_does_not_stop_the_others(report):
    status, text = report(("raise SystemExit(3)", 60), ("import time; time.sleep(600)", 0.1), ("pass", 60))
    assert status == 1
    assert re.findall(r"^  (.*) after", text, re.MULTILINE) == [
        "FAILED with status 3",
        "STOPPED at its time limit",
        "passed",
    ]


def test_without_a_card_there_is_no_report(benchmark, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="finds no CUDA device"):
        benchmark("gpu").main()
    assert not Path("gpu-report.txt").exists()


def test_the_steps_fit_ten_minutes_and_the_scripts_take_their_arguments(benchmark, monkeypatch):
    steps = benchmark("gpu").STEPS
    assert sum(step.limit for step in steps) <= 570
    monkeypatch.setattr(benchmark("common"), "describe_machine", sys.exit)  # the first thing after parsing
    for step in steps[1:]:
        monkeypatch.setattr(sys, "argv", list(step.arguments))
        with pytest.raises(SystemExit, match="^cuda$"):
            runpy.run_path(str(ROOT / step.arguments[0]), run_name="__main__")


def test_the_race_against_a_bare_loop(benchmark, monkeypatch, capsys):
    loop, sizes = benchmark("loop"), []

    def spied():
        net = ConvNet(width=2)
        net.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
        return net

    monkeypatch.setattr(loop, "NETWORKS", [spied])
    sys.argv += ["--steps", "2", "--batch-size", "10", "--rounds", "1"]
    loop.main()
    assert sizes == [10] * 8  # both sides take two steps in each of two epochs
    assert "ConvNet, batch 10: ours" in capsys.readouterr().out
    summary = partial(loop.summary, count=2100)
    assert summary([(2.1, 2), (2.1, 2), (9, 2)]).startswith("ours 1,000 images/s, bare 1,050; we take +5.0%")
    assert ["within" in summary([(ours, 2)]) for ours in (2.1, 2.3)] == [True, False]


def test_the_bare_loop_augments_as_we_do(benchmark):
    image = torch.randint(1, 256, (1, 3, 32, 32), dtype=torch.uint8)
    top, left, flip = torch.cartesian_prod(torch.arange(9), torch.arange(9), torch.arange(2)).numpy().T
    ours = mirror_(shift(image, 0 * top, 4, top, left), flip == 1)
    theirs = benchmark("loop").crop_and_flip(image.repeat(2000, 1, 1, 1))
    assert {x.tobytes() for x in theirs.numpy()} == {x.tobytes() for x in ours.numpy()}
