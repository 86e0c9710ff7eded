import errno
import inspect
import os
import shutil
import uuid
from datetime import timedelta
from pathlib import Path

import fsspec
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lightning_utils import CheckpointPath, ImageClassifier, TemplateCheckpoint, UsageError, UsageWarning
from tests.helpers import ROOT, TWO_RANKS, Crash, Stranger, batches, loader, python, small_net, trainer


class Scripted(Stranger):
    """Logs a given score for each epoch, and a decoy called `step`."""

    scores = (5.0, 1.0, 4.0, 2.0, 6.0, 0.5)

    def validation_step(self, batch, batch_idx):
        self.log_dict({"score": self.scores[self.current_epoch], "step": 777.0}, sync_dist=True)


def fit(*callbacks, ckpt_path=None, **options):
    run, starts = trainer(*callbacks, **options), []
    run.callbacks.append(LambdaCallback(on_train_start=lambda run, _: starts.append(run.global_step)))
    run.fit(Scripted(), loader(), loader(batches(1)), ckpt_path=ckpt_path)
    run.started_at = starts[0] if starts else None
    return run


def every(steps, template="run/m.%.pt", **options):
    return TemplateCheckpoint(template, every_n_train_steps=steps, **options)


def numbers(template="run/m.%.pt"):
    return CheckpointPath(template, validate=False).steps()


@pytest.mark.parametrize("template", ["m.%.pth.tar", "m.ckpt.%", "{epoch}-%.pt", "100%/a/m%.pt", "[x]+%"])
def test_names_are_exactly_as_templated(template):
    fit(TemplateCheckpoint(template), max_epochs=2)
    folder, name = os.path.split(template)
    assert set(os.listdir(folder or ".")) == {name.replace("%", step) for step in ("5", "10")}


def test_all_files_are_kept_and_the_end_is_saved():
    fit(every(5), max_steps=14)
    assert numbers() == [5, 10, 14]
    assert [torch.load(f"run/m.{n}.pt", weights_only=True)["global_step"] for n in numbers()] == [5, 10, 14]
    fit(every(4, "b/%"), TemplateCheckpoint("c/%", unit="epoch", every_n_epochs=2), max_epochs=3)
    assert (numbers("b/%"), numbers("c/%")) == ([4, 8, 12, 15], [2, 3])


@pytest.mark.parametrize("options", [{}, {"val_check_interval": 2}, {"limit_val_batches": 0}, {"max_steps": 99}])
def test_epochs_are_counted_when_complete(options):
    fit(TemplateCheckpoint("run/m.%.pt", unit="epoch"), max_epochs=2, **options)
    assert (
        fit(TemplateCheckpoint("run/m.%.pt", unit="epoch"), max_epochs=3, ckpt_path="last", **options).started_at == 10
    )
    assert [torch.load(f"run/m.{n}.pt")["global_step"] for n in (1, 2, 3)] == [5, 10, 15]
    assert numbers() == [1, 2, 3]


def test_a_time_trigger():
    fit(TemplateCheckpoint("run/m.%.pt", train_time_interval=timedelta(0)), accumulate_grad_batches=2)
    assert numbers() == [1, 2, 3]


@pytest.mark.parametrize("scheme", ["", "file://", "memory://"])
def test_one_command_starts_and_restarts(scheme):
    folder = f"memory://{uuid.uuid4().hex}" if scheme == "memory://" else f"{scheme}{Path('run').absolute()}"
    template = f"{folder}/m.%.pt"
    assert fit(every(3, template), max_steps=10, ckpt_path="last").started_at == 0
    for stray in ("m.99.pt.bak", "m.x.pt", "m.099.pt", "last.ckpt"):
        with fsspec.open(f"{folder}/{stray}", "wb") as file:
            file.write(b"stray")
    if scheme != "memory://":
        os.utime("run/m.10.pt", (0, 0))  # the number decides, not the time
    assert fit(every(3, template), max_steps=13, ckpt_path="last").started_at == 10
    assert numbers(template) == [3, 6, 9, 10, 12, 13]
    assert not Path("file:").exists()


def test_last_outside_fit():
    with pytest.raises(FileNotFoundError, match="found no file"):
        trainer(every(5)).test(Stranger(), loader(), ckpt_path="last")
    fit(every(2))
    run = trainer(every(2))
    run.test(Stranger(), loader(), ckpt_path="last", verbose=False)
    assert run.ckpt_path.endswith("m.5.pt")


def test_keep_last_spans_restarts_and_spares_other_runs():
    fit(every(1, keep_last=2), max_steps=4)
    fit(every(1, keep_last=2), max_steps=7, ckpt_path="last")
    assert numbers() == [6, 7]
    Path("other").mkdir()
    Path("other/m.6.pt").write_text("another run's")
    fit(every(1, "other/m.%.pt", keep_last=1), max_steps=9, ckpt_path="run/m.7.pt")
    assert (numbers(), numbers("other/m.%.pt")) == ([6, 7], [6, 9])


def best(folder="run", **options):
    return TemplateCheckpoint(f"{folder}/m.%.pt", monitor="score", mode="min", save_top_k=2, **options)


def test_top_k_best_and_a_fresh_last():
    saver = best(save_last=True)
    with pytest.raises(RuntimeError, match="crash"):
        fit(saver, Crash(26), max_epochs=6)
    assert numbers() == [10, 20]
    assert fit(best(save_last=True), max_epochs=6, ckpt_path="last").started_at == 25
    assert numbers() == [10, 30]
    run = trainer(best(save_last=True))  # as in a new process
    run.test(Stranger(), loader(), ckpt_path="best", verbose=False)
    assert run.ckpt_path.endswith("m.30.pt")


def test_a_moved_folder_remembers_its_top_k():
    fit(best(), max_epochs=4)
    shutil.move("run", "moved")
    saver = best("moved")
    fit(saver, max_epochs=6, ckpt_path="last")
    assert {Path(path).name for path in saver.best_k_models} == {"m.10.pt", "m.30.pt"}
    assert all(Path(path).parent.name == "moved" for path in saver.best_k_models)


def test_two_in_one_trainer_resume_from_the_newest_state():
    def savers():
        return best(), every(2, "run/step.%.pt", keep_last=1)

    with pytest.raises(RuntimeError, match="crash"):
        fit(*savers(), Crash(13), max_epochs=4)
    os.utime("run/step.12.pt", (0, 0))
    assert fit(*savers(), max_epochs=4, ckpt_path="last").started_at == 12
    fit(every(2, "a.%"), every(2, "b.%"))
    assert numbers("a.%") == numbers("b.%") == [2, 4, 5]
    with pytest.raises(ValueError, match="Two callbacks"):
        fit(every(2, "c.%"), every(3, "c.%"))


def test_a_resume_with_accumulation_leaves_its_file():
    fit(every(1), max_steps=1, accumulate_grad_batches=2)
    before = Path("run/m.1.pt").read_bytes()
    fit(every(1), max_steps=3, accumulate_grad_batches=2, ckpt_path="last")
    assert Path("run/m.1.pt").read_bytes() == before


@pytest.mark.parametrize("unit", ["step", "epoch"])
@pytest.mark.parametrize("resume", [False, True])
def test_starting_below_the_newest_file(unit, resume):
    def saver(**options):
        return TemplateCheckpoint("run/m.%.pt", unit=unit, save_on_exception=True, save_last=True, **options)

    fit(saver(), max_epochs=4)
    old = numbers()
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    start = f"run/m.{old[0]}.pt" if resume else None
    with pytest.raises(FileExistsError, match='ckpt_path="last".*overwrite=True'):
        fit(saver(), max_epochs=2, ckpt_path=start)
    with pytest.raises(RuntimeError, match="crash"):
        fit(
            TemplateCheckpoint("run/m.%.pt", unit=unit, overwrite=True),
            Crash(5 * resume + 1),
            max_epochs=2,
            ckpt_path=start,
        )
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == before
    fit(saver(overwrite=True), max_epochs=2, ckpt_path=start)
    assert numbers() == old[:2]
    assert torch.load("run/m.last.pt")["global_step"] == 10


@pytest.mark.parametrize("damage", ["cut", "flip", "empty"])
def test_a_damaged_newest_file_is_named_with_the_one_before(damage):
    fit(every(2))
    data = bytearray(Path("run/m.5.pt").read_bytes())
    data[data.index(torch.load("run/m.5.pt")["state_dict"]["net.0.weight"].numpy().tobytes())] ^= 1
    Path("run/m.5.pt").write_bytes({"cut": data[:999], "flip": data, "empty": b""}[damage])
    with pytest.raises(ValueError, match=r"m\.5\.pt, is damaged.*m\.4\.pt"):
        fit(every(2), max_epochs=2, ckpt_path="last")


def test_a_full_disk(monkeypatch):
    fit(every(2))

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"m\.6\.pt: the disk is full"):
        fit(every(2, keep_last=1), max_epochs=2, ckpt_path="last")
    assert sorted(os.listdir("run")) == ["m.2.pt", "m.4.pt", "m.5.pt"]


def test_kills_while_saving():
    result = python(
        f"import runpy; runpy.run_path({str(ROOT / 'tests/restarts/kill_while_saving.py')!r}, run_name='__main__')", 4
    )
    assert result.returncode == 0, result.stderr
    assert "4 kills" in result.stdout


def test_a_plugin_of_the_users_is_respected():
    saved = []

    class Mine(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            saved.append(Path(path).name)
            super().save_checkpoint(checkpoint, path)

    fit(every(3), plugins=[Mine()])
    assert saved == ["m.3.pt", "m.5.pt"]


def test_two_processes():
    fit(every(2, keep_last=2), max_epochs=2, **TWO_RANKS)
    fit(every(2, keep_last=2), max_epochs=3, ckpt_path="last", **TWO_RANKS)
    assert sorted(os.listdir("run")) == ["m.8.pt", "m.9.pt"]
    with pytest.raises(Exception, match="overwrite=True"):
        fit(every(2), **TWO_RANKS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"template": "m.pt"}, "exactly one %"),
        ({"template": "m.%.%.pt"}, "has 2"),
        ({"unit": "epoch", "every_n_train_steps": 2}, "step or time trigger"),
        ({"unit": "batch"}, "unit"),
        ({"keep_last": 0}, "keep_last"),
        ({"keep_last": 1, "monitor": "score"}, "save_last"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        TemplateCheckpoint(**{"template": "m.%.pt", **options})


def test_a_folder_that_cannot_be_written_fails_before_training():
    Path("file").touch()
    with pytest.raises(OSError, match="cannot be made or written"):
        fit(every(1, "file/m.%.pt"), Crash(0))


def test_it_takes_the_options_of_model_checkpoint():
    missing = inspect.signature(ModelCheckpoint).parameters.keys() - inspect.signature(TemplateCheckpoint).parameters
    assert missing == {"dirpath", "filename", "enable_version_counter", "auto_insert_metric_name"}


@pytest.mark.parametrize(
    "trigger", [{"every_n_train_steps": 5}, {"every_n_train_steps": 3}, {"train_time_interval": timedelta(0)}]
)
def test_a_file_is_ranked_by_its_own_score(trigger):
    saver = best(save_last=True, **trigger)
    fit(saver, max_epochs=5)
    assert {Path(path).name: score.item() for path, score in saver.best_k_models.items()} == {
        "m.10.pt": 1,
        "m.20.pt": 2,
    }
    assert (numbers(), torch.load("run/m.last.pt")["global_step"]) == ([10, 20], 25)


def test_a_score_of_the_training_step_is_ranked_at_once():
    class Logging(Stranger):
        def on_before_backward(self, loss):
            self.log("score", abs(self.global_step - 3.0))

    trainer(best(every_n_train_steps=2)).fit(Logging(), loader())
    assert numbers() == [4, 5]


def test_the_end_competes_and_a_misspelt_monitor_is_an_error():
    fit(best(every_n_epochs=4), max_epochs=6)
    assert numbers() == [20, 30]
    with pytest.raises(Exception, match="could not find the monitored key"):
        fit(every(2, "b/%", monitor="scroe", mode="min"))


def test_the_best_survives_a_restart_from_a_file_of_the_same_step():
    with pytest.raises(RuntimeError, match="crash"):
        fit(best(), every(5, "run/step.%"), Crash(12), max_epochs=4)
    fit(saver := best(), every(5, "run/step.%"), max_epochs=4, ckpt_path="last")
    assert saver.best_model_path.endswith("m.10.pt")


def test_overwriting_clears_the_old_run_for_all_callbacks():
    def savers():
        return every(2, "s.%", overwrite=True), TemplateCheckpoint("e.%", unit="epoch", overwrite=True)

    fit(*savers(), max_epochs=2)
    with pytest.raises(RuntimeError, match="crash"):
        fit(*savers(), Crash(3))
    assert os.listdir() == ["s.2"]


@pytest.mark.parametrize("trigger", [{"every_n_train_steps": 3}, {"train_time_interval": timedelta(0)}])
def test_triggers_under_manual_optimization(trigger):
    class TwoSteps(Stranger):
        def training_step(self, batch, batch_idx):
            self.optimizers().step()
            self.optimizers().step()

    model = TwoSteps()
    model.automatic_optimization = False
    trainer(TemplateCheckpoint("run/m.%.pt", **trigger)).fit(model, loader())
    assert numbers() == ([4, 6, 10] if "every_n_train_steps" in trigger else [2, 4, 6, 8, 10])


@pytest.mark.parametrize("ends", [[3], [2, 3]], ids=["unbroken", "restarted"])
def test_of_two_equally_bad_files_the_earlier_goes(ends, monkeypatch):
    monkeypatch.setattr(Scripted, "scores", (5.0, 5.0, 1.0))
    for epochs in ends:
        fit(
            TemplateCheckpoint("run/m.%.pt", monitor="score", mode="min", save_top_k=2),
            max_epochs=epochs,
            ckpt_path="last",
        )
    assert numbers() == [10, 15]


@pytest.mark.parametrize(
    ("monitor", "mode"),
    [
        *[(name, "max") for name in ("val_top1", "val_top5", "val_pgd_top1/dataloader_idx_1", "val/acc_epoch")],
        *[(name, "min") for name in ("val_loss", "train_loss", "loss", "val_top1_error")],
        *[(name, None) for name in ("score", "neg_loss", "loss_scale", "error_top1", "val_gloss")],
    ],
)
def test_a_monitors_direction_is_known_or_asked_for(monitor, mode):
    if mode is None:
        with pytest.raises(UsageError, match='mode="max"'):
            TemplateCheckpoint("%", monitor=monitor)
    else:
        assert TemplateCheckpoint("%", monitor=monitor).mode == mode


def test_the_worst_accuracy_is_not_kept_in_silence():
    with pytest.warns(UsageWarning, match="minimal val_top1"):
        assert TemplateCheckpoint("%", monitor="val_top1", mode="min").mode == "min"
    for kind in (ModelCheckpoint, EarlyStopping):
        with pytest.raises(UsageError, match=f"{kind.__name__} would take the lowest val_top1"):
            trainer(kind(monitor="val_top1")).fit(ImageClassifier(small_net(), 4), loader(), loader())


def test_the_ranking_survives_a_change_of_the_triggers():
    fit(best(), max_epochs=3)
    fit(saver := best(every_n_train_steps=5), max_epochs=5, ckpt_path="last")
    assert (numbers(), Path(saver.best_model_path).name) == ([10, 20], "m.10.pt")


def test_an_epochs_file_is_not_ranked_by_a_score_from_inside_it():
    class Counting(Stranger):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", float(self.global_step))

    saver = TemplateCheckpoint("run/m.%.pt", unit="epoch", monitor="val_loss")
    trainer(saver, max_epochs=3, val_check_interval=2).fit(Counting(), loader(), loader())
    assert {path: torch.load(path)["global_step"] for path in saver.best_k_models} == saver.best_k_models != {}


def test_a_run_without_a_score_is_saved_all_the_same():
    fit(best(), max_steps=3)
    assert numbers() == [3]
    with pytest.raises(UsageError, match="could not find the monitored key 'val_loss'"):
        fit(every(9, "b/%", monitor="val_loss"), TemplateCheckpoint("c/%", monitor="val_loss"), max_epochs=3)
    assert numbers("c/%") == [5]


@pytest.mark.parametrize(("window", "expected"), [(1, [2, 4, 6, 8, 10]), (2, [2, 4])])
def test_steps_that_lightning_does_not_count(window, expected):
    class Sam(Stranger):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx))
            if (batch_idx + 1) % window == 0:
                self.optimizers().optimizer.step()
                self.zero_grad()

    for epochs in (1, 2):
        trainer(every(2), max_epochs=epochs).fit(Sam(), loader(), ckpt_path="last")
    assert numbers() == sorted({*expected, 5 // window})


@pytest.mark.parametrize(("mode", "scores"), [("min", (torch.nan, 2.0, 2.0)), ("max", (torch.nan, -2.0, -2.0))])
def test_any_score_beats_nan_and_a_tie_keeps_the_earlier_file(mode, scores, monkeypatch):
    monkeypatch.setattr(Scripted, "scores", scores)
    fit(TemplateCheckpoint("run/m.%.pt", unit="epoch", monitor="score", mode=mode, save_top_k=1), max_epochs=3)
    assert numbers() == [2]


def test_a_job_that_loses_its_template_during_a_save_removes_nothing():
    class Overtaken(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, **options):
            super().save_checkpoint(checkpoint, path, **options)
            if checkpoint["global_step"] == 2:
                Path("run/.m.%.pt.job").write_text("another job's name")

    with pytest.raises(UsageError, match="Another job has started"):
        fit(every(1, keep_last=1), plugins=[Overtaken()])
    assert numbers() == [1, 2]
