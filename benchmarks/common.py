"""What the benchmarks share."""

import atexit
import importlib
import logging
import platform
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from lightning.pytorch import Trainer


def describe_machine(device: str = "cpu") -> None:
    """Print the hardware and the versions behind the figures."""
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    name = torch.cuda.get_device_name() if device == "cuda" else model[1] if model else platform.processor()
    print(f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}", flush=True)


def timings(work: Mapping[str, Callable[[], object]], rounds: int, repeat: int = 1) -> dict[str, list[float]]:
    """Seconds for each call. The contestants take turns, so that a drift of the machine hits all alike."""
    names, times = list(work), {name: [] for name in work}
    for turn in range(-1, rounds):  # the first turn warms up
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            start = time.perf_counter()
            for _ in range(repeat):
                work[name]()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            if turn >= 0:
                times[name].append((time.perf_counter() - start) / repeat)
    return times


def race(work: Mapping[str, Callable[[], object]], rounds: int, repeat: int = 1) -> dict[str, float]:
    """The median of `timings`."""
    return {name: statistics.median(times) for name, times in timings(work, rounds, repeat).items()}


def package_at(revision: str) -> ModuleType:
    """The package as it was at a git revision, imported from a copy under another name."""

    def git(*words: str) -> str:
        return subprocess.check_output(["git", *words], cwd=Path(__file__).parents[1], encoding="utf-8")

    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp())
    for name in git("ls-tree", "-r", "--name-only", revision, "lightning_utils").split():
        path = Path(folder, name.replace("lightning_utils", "earlier"))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(git("show", f"{revision}:{name}").replace("lightning_utils", "earlier"), encoding="utf-8")
    sys.path.append(folder)
    return importlib.import_module("earlier")


def quiet_trainer(**options: Any) -> Trainer:
    """A Trainer on one device that prints and writes nothing."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return Trainer(devices=1, num_sanity_val_steps=0, **quiet, **options)
