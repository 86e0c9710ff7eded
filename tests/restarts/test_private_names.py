"""Lightning still has each private name that we rely on. The search over kills shows that they still behave so."""

import ast
import inspect

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_utils._lightning import loop as _loop
from lightning_utils.callbacks.checkpoint.internals import DeferringCheckpoint
from tests.helpers import ROOT, trainer

RUN = trainer()
PINNED = {
    ModelCheckpoint(): "_find_last_checkpoints _last_checkpoint_saved _last_global_step_saved _link_checkpoint "
    "_monitor_candidates _remove_checkpoint _save_checkpoint _save_last_checkpoint _save_topk_checkpoint "
    "_should_remove_checkpoint _should_save_on_train_epoch_end",
    RUN._checkpoint_connector: "_hpc_resume_path dump_checkpoint resume_start",
    RUN._signal_connector: "_sigterm_notifier_fn _slurm_sigusr_handler_fn received_sigterm",
    RUN.fit_loop: "_load_combined_loader_states _restarting done epoch_progress on_advance_end on_iteration_done "
    "on_run_end on_run_start reset restarted_mid_epoch restarted_on_epoch_end run setup_data",
    RUN.fit_loop.epoch_loop: "_broadcast_sigterm_tensor _num_ready_batches_reached _results batch_progress done "
    "on_advance_end on_iteration_done on_run_start val_loop",
}


@pytest.mark.parametrize("owner", PINNED, ids=lambda owner: type(owner).__name__)
def test_lightning_has_the_names(owner):
    assert [name for name in PINNED[owner].split() if not hasattr(owner, name)] == []


def test_our_overrides_take_what_lightning_passes():
    for name in vars(DeferringCheckpoint).keys() & PINNED[next(iter(PINNED))].split():
        ours, theirs = (inspect.signature(getattr(kind, name)) for kind in (DeferringCheckpoint, ModelCheckpoint))
        assert [x for x in ours.parameters if x != "self"] == [x for x in theirs.parameters if x != "self"]


def test_one_file_reaches_into_the_loops():
    def reaches(path):
        names = {getattr(node, "attr", None) for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))}
        return names & {"fit_loop", "_checkpoint_connector", "_signal_connector"}

    assert [path.name for path in ROOT.glob("lightning_utils/**/*.py") if reaches(path)] == ["loop.py"]
    assert _loop.batches_done(RUN) == 0
