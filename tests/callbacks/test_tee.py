import logging
import sys
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import LambdaCallback, RichProgressBar, TQDMProgressBar

from lightning_utils import TeeOutput
from tests.helpers import TWO_RANKS, Crash, Stranger, batches, loader, trainer


def talker():
    return LambdaCallback(
        on_train_epoch_end=lambda run, _: print(f"\nrank {run.global_rank} epoch {run.current_epoch} é")
    )


@pytest.mark.parametrize("bar", [TQDMProgressBar, RichProgressBar])
def test_bars_draw_and_do_not_flood_the_file(bar, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    if bar is RichProgressBar:
        pytest.importorskip("rich")
    streams = sys.stdout, sys.stderr
    trainer(bar(), TeeOutput(), talker(), enable_progress_bar=True, max_epochs=3).fit(
        Stranger(), loader(batches(40)), loader()
    )
    text = Path("output.log").read_text()
    assert (sys.stdout, sys.stderr) == streams
    assert capsys.readouterr().out.count("Epoch") > text.count("Epoch") > 0
    assert all(f"rank 0 epoch {epoch} é" in text for epoch in range(3))
    assert len(text.splitlines()) < 25
    assert "\x1b" not in text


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
