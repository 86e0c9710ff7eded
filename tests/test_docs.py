"""The code in the README, the manual and the examples runs."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import timm
from nbclient import NotebookClient
from nbformat import reads

from lightning_utils.cli import main
from tests.data import formats
from tests.helpers import ROOT
from tests.test_cli_own import write_photos

pytestmark = pytest.mark.filterwarnings("ignore:.*is not the official")
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("examples/*.ipynb"))
COMMANDS = {"lightning-utils": main, "mv": lambda x: shutil.move(*x), "cat": lambda x: Path(*x).read_bytes()}
PROGRAMS = {"cc ": [shutil.which("cc")], "./classify": ["./classify"], "python -m ziglang": [sys.executable]}


def write_what_fine_tuning_needs():
    for folder in ("photos/train", "photos/test", "new"):
        write_photos(folder)
    Path("pretrained").mkdir()
    safetensors.torch.save_file(timm.create_model("resnet18").state_dict(), "pretrained/model.safetensors")


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@pytest.fixture(autouse=True)
def _tiny_data(monkeypatch):
    formats.write("data", {**formats.mnist(), **formats.cifar10()})
    shutil.copytree(ROOT / "examples", "examples")
    monkeypatch.setattr(sys, "argv", ["pytest"])
    monkeypatch.syspath_prepend(Path.cwd())


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_a_page(page):
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "page"}
    calls = re.findall(r"^\| [^|]+ \| `([^|]+)` \|[^|]*\|$", text, re.MULTILINE) if "scripts" in page.name else []
    assert len(calls) > 20 or "scripts" not in page.name
    for name, content in re.findall(
        r"^```(?:yaml|python)\n# (\S+\.(?:yaml|py))\n(.*?)^```", text, re.DOTALL | re.MULTILINE
    ):
        Path(name).write_text(content)
    for code in [*blocks(text, "python")[:1], *calls, *blocks(text, "python")[1:]]:
        exec(code, namespace)
    if "photos.yaml" in text:
        write_what_fine_tuning_needs()
    for command, *words in map(shlex.split, "".join(blocks(text, "bash")).splitlines()):
        if command in COMMANDS:
            COMMANDS[command](words)
        for start, program in PROGRAMS.items():
            if " ".join([command, *words]).startswith(start) and shutil.which("cc"):
                subprocess.run([*program, *words], check=True, timeout=600)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = (page.parent / (target or page.name)).read_bytes()
        assert not anchor or f"#-{anchor}\n" in linked.decode().lower().replace(" ", "-").replace("`", "")


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_a_notebook(path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in json.loads(path.read_text())["cells"])
    shorter = reads(re.sub(r"max_epochs=\d+", "max_epochs=2", path.read_text()), 4)
    notebook = NotebookClient(shorter, timeout=240).execute()
    shown = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in shown)
    warned = re.findall(r"UsageWarning: .*", "".join(output.get("text", "") for output in shown))
    assert [line for line in warned if "is not the official" not in line] == []


def test_the_xnor_example(capsys):
    sys.argv += ["--epochs", "1"]
    runpy.run_path(str(ROOT / "examples/xnor_mnist.py"))
    assert capsys.readouterr().out.count(", 0 predictions changed") == 3
