"""Lightning's private names stay in one folder, and a Lightning that has changed them is refused."""

import ast
import re

import lightning
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector

from lightning_utils import TemplateCheckpoint, UsageError
from lightning_utils._lightning.names import NAMES
from tests.helpers import ROOT, Crash, Stranger, loader, trainer

VERSIONS = rf"lightning_utils \d.*Lightning {re.escape(lightning.__version__)}"


def attributes_in(path):
    return {node.attr for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.Attribute)}


def test_one_folder_has_them_all():
    run = trainer()
    owners = (run, run.fit_loop, run.fit_loop.epoch_loop, run._checkpoint_connector, run._signal_connector)
    private = {name for owner in (*owners, ModelCheckpoint()) for name in dir(owner) if re.match("_[a-z]", name)}
    private = (private | {"fit_loop", "_log_hyperparams"}) - {"_fs", "_data", "_run"}
    used = {path: attributes_in(path) & private for path in ROOT.glob("lightning_utils/**/*.py")}
    assert {path.parent.name for path, names in used.items() if names} == {"_lightning"}
    checked = {"_find_last_checkpoints", "_log_hyperparams", *re.findall(r"\w+", str(NAMES))}
    assert set().union(*used.values()) <= checked


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (ModelCheckpoint, "_find_last_checkpoints"),
        (_CheckpointConnector, "_hpc_resume_path"),
        (_SignalConnector, "_slurm_sigusr_handler_fn"),
        (_TrainingEpochLoop, "_broadcast_sigterm_tensor"),
    ],
)
def test_a_name_that_is_gone_stops_the_run_at_once(owner, name, monkeypatch):
    monkeypatch.delattr(owner, name)
    with pytest.raises(UsageError, match=f"{VERSIONS}.*{name}"):
        trainer(TemplateCheckpoint("%.pt"), Crash(0)).fit(Stranger(), loader())


def test_so_does_one_with_other_arguments(monkeypatch):
    monkeypatch.setattr(_FitLoop, "on_advance_end", lambda self, reason: None)
    with pytest.raises(UsageError, match=f"{VERSIONS}.*on_advance_end` takes other"):
        trainer(TemplateCheckpoint("%.pt")).fit(Stranger(), loader())


def test_and_one_that_is_no_longer_called(monkeypatch):
    def run(self, fetcher):
        self.reset()
        self.on_run_start(fetcher)
        while not self.done:
            self.advance(fetcher)
            _TrainingEpochLoop.on_advance_end(self, fetcher)

    monkeypatch.setattr(_TrainingEpochLoop, "run", run)
    with pytest.raises(UsageError, match=f"{VERSIONS}.*does not call"):
        trainer(TemplateCheckpoint("%.pt"), Crash(1)).fit(Stranger(), loader())
