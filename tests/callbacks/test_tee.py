import logging
import signal
import sys
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import LambdaCallback, RichProgressBar, TQDMProgressBar
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

from lightning_utils import TeeOutput
from tests.helpers import TWO_RANKS, Crash, Stranger, batches, loader, trainer


def talker(start="\n"):
    return LambdaCallback(
        on_train_epoch_end=lambda run, _: print(f"{start}rank {run.global_rank} epoch {run.current_epoch} é")
    )


@pytest.fixture(params=[TQDMProgressBar, RichProgressBar])
def bar(request, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    return request.param()


@pytest.mark.parametrize("order", [1, -1])
def test_bars_draw_and_do_not_flood_the_file(bar, order, capsys):
    streams, callbacks = (sys.stdout, sys.stderr), [bar, TeeOutput(), talker()][::order]
    trainer(*callbacks, enable_progress_bar=True, max_epochs=3).fit(Stranger(), loader(batches(40)), loader())
    text = Path("output.log").read_text()
    assert (sys.stdout, sys.stderr) == streams
    assert capsys.readouterr().out.count("Epoch") > text.count("Epoch") > 0
    assert all(f"rank 0 epoch {epoch} é" in text for epoch in range(3))
    assert len(text.splitlines()) < 25
    assert "\x1b" not in text


@pytest.mark.parametrize("burst", [1, 20])
def test_a_bar_erases_no_log_record(bar, burst):
    logger, handler, said = logging.getLogger("mine"), logging.StreamHandler(), []
    logger.addHandler(handler)

    def speak(*_):
        for _ in range(burst):
            said.append(f"record {len(said)}")
            logger.error(said[-1])

    speaker = LambdaCallback(on_train_batch_end=speak, on_validation_batch_end=speak, on_train_epoch_end=speak)
    trainer(TeeOutput(), speaker, bar, enable_progress_bar=True, max_epochs=3).fit(Stranger(), loader(), loader())
    logger.removeHandler(handler)
    lines = Path("output.log").read_text().splitlines()
    assert [line for line in lines if "record" in line] == said
    assert burst > 1 or sum("Epoch" in line for line in lines) == 1


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_the_streams_are_back_after_a_crash_under_a_bar(bar, error):
    streams, on_interrupt = (sys.stdout, sys.stderr), signal.getsignal(signal.SIGINT)
    with pytest.raises((RuntimeError, SystemExit)):
        trainer(TeeOutput(), bar, Crash(1, error("boom")), enable_progress_bar=True).fit(Stranger(), loader())
    signal.signal(signal.SIGINT, on_interrupt)  # Lightning ignores a second Ctrl-C
    assert (sys.stdout, sys.stderr) == streams
    assert Path("output.log").read_text().endswith(f"{error.__name__}: boom\n")


def test_in_a_notebook(monkeypatch):
    cell = """
streams, callbacks = (sys.stdout, sys.stderr), [TeeOutput("{bar}"), talker(""), {bar}()]
run = trainer(*callbacks, enable_progress_bar=True, max_epochs=3)
run.fit(Stranger(), loader(batches(40)), loader())
run.test(Stranger(), loader())
assert (sys.stdout, sys.stderr) == streams
print("afterwards")
display("afterwards")
"""
    bars = ["TQDMProgressBar", "RichProgressBar"]
    cells = [f"from {__name__} import *", *(cell.format(bar=bar) for bar in bars)]
    notebook = NotebookClient(new_notebook(cells=[new_code_cell(code) for code in cells]), timeout=240).execute()
    for bar, shown in zip(bars, notebook.cells[1:], strict=True):
        text = Path(bar).read_text()
        assert [text.count(f"rank 0 epoch {epoch} é") for epoch in range(3)] == [1, 1, 1]
        assert "val_loss" in text  # the table of test results
        assert "afterwards" not in text
        assert len(text.splitlines()) < 30
        assert "rank 0 epoch 2" in str(shown.outputs)


def test_it_flushes_logs_a_crash_and_appends():
    Path("log").write_text("earlier\n")
    logger, handler, early = logging.getLogger("mine"), logging.StreamHandler(), []
    logger.addHandler(handler)

    def speak(*_):
        logger.error("logged")
        print("printed", end="")
        early.append(Path("log").read_text())

    with pytest.raises(RuntimeError, match="crash"):
        trainer(TeeOutput("log"), LambdaCallback(on_train_start=speak), Crash(1)).fit(Stranger(), loader())
    logger.removeHandler(handler)
    assert early[0].startswith("earlier\n")
    assert early[0].endswith("logged\nprinted")
    assert "Traceback" in Path("log").read_text()
    assert Path("log").read_text().endswith("RuntimeError: crash\n")
    assert handler.stream is sys.stderr


def test_only_rank_zero_writes():
    trainer(TeeOutput(), talker(), **TWO_RANKS).fit(Stranger(), loader())
    assert "rank 0" in Path("output.log").read_text()
    assert "rank 1" not in Path("output.log").read_text()
