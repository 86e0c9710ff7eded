"""Run the CUDA tests and the benchmarks that need no dataset, and write one report.

python benchmarks/gpu.py [--report gpu-report.txt]
"""

import argparse
import os
import platform
import subprocess
import sys
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Step:
    """Arguments for Python, and the seconds after which it is stopped."""

    arguments: list[str]
    limit: float


STEPS = [  # the limits add up to under ten minutes
    Step(["-m", "pytest", "-m", "cuda", "-q", "--tb=short", "--disable-warnings"], 210),
    Step(["benchmarks/loop.py", "--device", "cuda"], 120),
    Step(["benchmarks/binarize.py", "--device", "cuda", "--rounds", "10"], 120),
    Step(["benchmarks/attacks.py", "--device", "cuda"], 75),
    Step(["benchmarks/metrics.py", "--device", "cuda"], 45),
]


def heading() -> str:
    """The card, the system and the versions."""
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "lightning", "lightning-utils-vision"))
    system = f"{platform.platform()}, Python {platform.python_version()}, CUDA {torch.version.cuda}"
    return f"{torch.cuda.get_device_name()}\n{system}\n{packages}\n"


def run(step: Step, report: Path) -> bool:
    """Append the step's output and how it ended to the report, and return whether it passed."""
    title, start = f"python {' '.join(step.arguments)}", time.monotonic()
    print(title, flush=True)
    environment = {**os.environ, "PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1"}
    with open(report, "a", encoding="utf-8") as file:
        print(f"\n$ {title}", file=file, flush=True)
        try:
            command = [sys.executable, *step.arguments]
            ended = subprocess.run(command, cwd=ROOT, env=environment, stdout=file, stderr=file, timeout=step.limit)
            outcome = f"FAILED with status {ended.returncode}" if ended.returncode else "passed"
        except subprocess.TimeoutExpired:
            outcome = "STOPPED at its time limit"
        for stream in (file, sys.stdout):
            print(f"  {outcome} after {time.monotonic() - start:.0f} s", file=stream, flush=True)
    return outcome == "passed"


def main() -> None:
    """Run every step, also after one has failed, and fail if any has."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.txt"))
    report = parser.parse_args().report
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no CUDA device. Check the driver, and that torch is a CUDA build.")
    report.write_text(heading(), encoding="utf-8")
    passed = [run(step, report) for step in STEPS]
    print(f"{sum(passed)} of {len(passed)} steps passed. The report is {report}.")
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
