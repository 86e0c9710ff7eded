"""What a job meets on a cluster: signals, requeues, other batches, ranks and seeds, and files of other writers."""

import csv
import os
import shutil
import signal
import subprocess
import sys
import warnings
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, IterableDataset

from lightning_utils import (
    BinarizeWeights,
    CheckpointPath,
    ImageClassifier,
    TemplateCheckpoint,
    TensorDataModule,
    UsageError,
)
from lightning_utils.callbacks.checkpoint import fallback
from lightning_utils.checkpoints import load_weights
from lightning_utils.cli import main
from tests.helpers import ROOT, TWO_RANKS, Stranger, assert_identical, batches, sgd, snapshot, trainer

EACH_STEP = {"every_n_train_steps": 1}


class Killed(Exception):
    pass


def at(step, action=None, hook="on_train_batch_start"):
    """Die, or do something else, the first time that the hook runs after so many steps."""

    def act(run, *args):
        if run.global_step == step and not done:
            done.append(True)
            if action is None:
                raise Killed
            action()

    done = []
    return stock.LambdaCallback(**{hook: act})


def data(**options):
    """32 training images, each of which has its number in its pixels."""
    images = torch.arange(48.0).view(-1, 1, 1, 1).expand(-1, 1, 4, 4) / 48
    sizes = {"val_split": 8, "test_split": 8, "batch_size": 8}
    return TensorDataModule(images, torch.arange(48) % 2, **sizes | options)


def net():
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 8), nn.Dropout(0.2), nn.Linear(8, 8), nn.Linear(8, 2))


def job(*callbacks, folder="run", saving=None, seed=0, build=None, module=None, ckpt_path="last", **options):
    seed_everything(seed, verbose=False)
    model = ImageClassifier(net(), 2) if build is None else build()
    saver = TemplateCheckpoint(f"{folder}/m.%.pt", **saving or {})
    run = trainer(*callbacks, saver, **{"max_epochs": 3, **options})
    run.callbacks.append(stock.LambdaCallback(on_train_start=lambda *_: setattr(run, "began_at", run.global_step)))
    with suppress(Killed, SystemExit):
        run.fit(model, data() if module is None else module, ckpt_path=ckpt_path)
    return run


def weights(run):
    return snapshot(run.lightning_module)


def numbers(folder="run"):
    return CheckpointPath(f"{folder}/m.%.pt").steps()


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_after_backward", "on_validation_batch_end"])
@pytest.mark.parametrize("signalled", [True, False])
def test_a_save_on_a_signal_or_an_exception_holds_whole_steps(hook, signalled):
    options = {"saving": {"save_on_exception": True, "every_n_epochs": 9}, "accumulate_grad_batches": 3}
    whole = job(BinarizeWeights(), folder="whole", **options)
    job(BinarizeWeights(), at(4, partial(signal.raise_signal, signal.SIGTERM) if signalled else None, hook), **options)
    in_validation = hook == "on_validation_batch_end"
    assert numbers() == [4 + signalled - in_validation]
    assert_identical(weights(job(BinarizeWeights(), **options)), weights(whole))


def test_copies_for_an_exception_are_rationed(monkeypatch):
    monkeypatch.setattr(fallback, "_FREE_SECONDS", 0)
    monkeypatch.setattr(fallback, "_SHARE_OF_THE_RUN", 0)
    job(at(7), saving={"save_on_exception": True, "every_n_epochs": 9})
    assert numbers() == [1]


@pytest.fixture
def slurm(monkeypatch):
    """The commands that Lightning sends to SLURM."""
    place = {"NTASKS": 1, "NTASKS_PER_NODE": 1, "JOB_ID": 7, "JOB_NAME": "job", "PROCID": 0, "LOCALID": 0, "NODEID": 0}
    for name, value in place.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    commands = []
    monkeypatch.setattr("lightning.pytorch.trainer.connectors.signal_connector.call", commands.append)
    return commands


def requeued_at(step):
    return at(step, partial(signal.raise_signal, signal.SIGUSR1), "on_after_backward")


@pytest.mark.parametrize(("requeue", "kill", "start"), [(1, 3, 2), (5, 7, 6), (1, 9, 8)])
def test_the_requeue_file_is_whole_and_wins_only_if_it_is_the_newest(slurm, requeue, kill, start):
    whole = job(folder="whole")
    job(requeued_at(requeue), at(kill))
    assert slurm == [["scontrol", "requeue", "7"]]
    resumed = job()
    assert resumed.began_at == start
    assert_identical(weights(resumed), weights(whole))


def test_a_requeue_file_of_another_job_or_of_a_removed_run_never_wins(slurm):
    job(requeued_at(9), at(11))
    assert job(at(5), folder="other").began_at == 0
    assert job(folder="other").began_at == 4
    shutil.rmtree("run")
    assert job(at(5)).began_at == 0
    assert job().began_at == 4


def test_the_batch_script(slurm, monkeypatch):
    """Its `srun` is a stand-in that prints the command."""
    script = ["bash", "-c", 'srun() { printf "%s\\n" "$@"; }; source "$0"', ROOT / "examples/job.sbatch"]
    words = "--data DigitsDataModule --data.train_size 40 --model.net ConvNet --trainer.max_epochs 2"
    program, *command = subprocess.check_output([*script, *words.split()], text=True).splitlines()
    monkeypatch.setattr(sys, "argv", [program])
    for _ in range(2):
        main(command)
    assert program == "lightning-utils"
    assert sorted(os.listdir("runs/7")) == ["lightning_logs", "model.4.pt"]


@pytest.mark.parametrize("kind", ["last", "on exception"])
def test_a_file_of_lightnings_own_wins_only_if_it_is_the_newest(kind):
    def other():
        if kind == "last":
            return stock.ModelCheckpoint("stock", save_last=True, every_n_train_steps=6)
        return stock.OnExceptionCheckpoint("stock")

    job(other(), at(6))
    with pytest.warns(UserWarning, match="may not be exact: it was not saved by a TemplateCheckpoint"):
        assert job(other(), at(7, partial(signal.raise_signal, signal.SIGTERM)), saving=EACH_STEP).began_at == 6
    os.utime("run/m.8.pt", (0, 0))
    assert job(other()).began_at == 8


class Served(Callback):
    """Notes the numbers of the second epoch's images, in a file for each rank."""

    def on_train_batch_end(self, run, module, outputs, batch, index):
        with open(f"served{run.global_rank}.txt", "a") as file:
            print(*(batch[0][:, 0, 0, 0] * 48).round().int().tolist() * (run.current_epoch == 1), file=file)


class Leave(Callback):
    def __init__(self, batches):
        self.batches = batches

    def on_train_batch_start(self, run, *args):
        self.batches -= 1
        if self.batches < 0:
            raise Killed


@pytest.mark.parametrize(
    "starts",
    [
        [(8, 1, 6), (4, 1, 99)],
        [(8, 1, 5), (5, 1, 99)],
        [(4, 1, 9), (16, 1, 99)],
        [(8, 1, 5), (3, 1, 2), (7, 1, 1), (7, 1, 1), (32, 1, 99)],
        [(8, 1, 5), (5, 2, 1), (3, 1, 99)],
    ],
    ids=str,
)
def test_after_a_change_of_batches_or_ranks_the_epoch_serves_what_remains(starts):
    warnings.filterwarnings("ignore", "Resuming from.*processes")
    for batch_size, ranks, count in starts:
        options = {"saving": EACH_STEP, "module": data(batch_size=batch_size), **(TWO_RANKS if ranks > 1 else {})}
        with suppress(torch.multiprocessing.ProcessRaisedException):
            run = job(Served(), Leave(count), **options)
    assert len(list(Path().glob("served*"))) == max(ranks for _, ranks, _ in starts)
    served = sorted(int(number) for path in Path().glob("served*") for number in path.read_text().split())
    assert served == sorted(round(48 * float(image[0, 0, 0])) for image, _ in run.datamodule.dataset_train)
    assert run.current_epoch == 3


@pytest.mark.parametrize(
    ("stopper", "options"),
    [
        (partial(stock.EarlyStopping, "val_loss", min_delta=9, patience=1), {}),
        (partial(stock.EarlyStopping, "val_loss", min_delta=9, patience=1), {"val_check_interval": 1}),
        (Callback, {"max_time": timedelta(microseconds=1)}),
        (Callback, {"max_steps": 6}),
    ],
)
def test_a_job_that_has_ended_stays_ended(stopper, options):
    first, files = job(stopper(), **options), {path: path.read_bytes() for path in Path("run").iterdir()}
    again = job(stopper(), **options)
    assert 0 < again.global_step == first.global_step < 12
    assert_identical(weights(again), weights(first))
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == files


@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {"max_steps": 6}, {"max_time": timedelta(microseconds=1)}])
def test_a_higher_limit_extends_a_job(limit):
    options = {"limit_val_batches": 0, "saving": EACH_STEP}
    job(**options, **limit)
    assert_identical(weights(job(**options)), weights(job(folder="whole", **options)))


def test_what_finetuning_has_unfrozen_stays_so():
    class Tuned(Stranger):
        def __init__(self):
            super().__init__(net(), lambda parameters: sgd([p for p in parameters if p.requires_grad]))
            self.backbone = self.net[:2]

    def run(folder, *callbacks):
        return job(stock.BackboneFinetuning(1), *callbacks, folder=folder, build=Tuned, saving=EACH_STEP)

    for step in (2, 6, 8):
        run("parts", at(step))
    assert_identical(weights(run("parts")), weights(run("whole")))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(batches(shape=(1, 4, 4)))


@pytest.mark.parametrize(
    "cause", ["StochasticWeightAveraging", "place in its epoch is not stored", "workers start anew"]
)
def test_what_cannot_be_exact_is_named(cause):
    if cause == "StochasticWeightAveraging" and torch.__version__ < "2.10":
        pytest.skip("this torch keeps a method in the state of SWA's schedule, which `weights_only` refuses")

    def run(*callbacks):
        if cause == "StochasticWeightAveraging":
            return job(*callbacks, stock.StochasticWeightAveraging(0.1), saving=EACH_STEP)
        plain = DataLoader(list(Stream()), None, num_workers=1) if "workers" in cause else DataLoader(Stream(), None)
        job(
            *callbacks,
            build=lambda: ImageClassifier(nn.Sequential(net(), nn.Linear(2, 4)), 4),
            module=plain,
            saving=EACH_STEP,
        )

    run(at(6))
    with pytest.warns(UserWarning, match=f"may not be exact.*{cause}"):
        run()


class Outer:
    class Options(dict):
        pass


class Untrusted(Stranger):
    """Its checkpoints hold objects that `weights_only` refuses."""

    def __init__(self):
        super().__init__(net())

    def on_save_checkpoint(self, checkpoint):
        checkpoint["others"] = Outer.Options(a=[1]), self.net, {1, 2}, Path("x"), signal.SIGINT


class OwnPlugin(TorchCheckpointIO):
    pass


@pytest.mark.parametrize("plugins", [[], [OwnPlugin()]], ids=["ours", "the user's"])
def test_weights_only_false_reaches_every_place_that_opens_a_file(plugins, monkeypatch):
    def run(epochs):
        best = TemplateCheckpoint("best.%.pt", monitor="val_loss", save_top_k=1, save_last=True)
        return trainer(
            BinarizeWeights(), best, TemplateCheckpoint("%.pt", unit="epoch"), max_epochs=epochs, plugins=plugins
        )

    for epochs, start in ((1, "last"), (2, "last"), (3, "2.pt")):
        (fitting := run(epochs)).fit(Untrusted(), data(), ckpt_path=start, weights_only=False)
    assert fitting.global_step == 12
    for start in ("best", "last"):
        run(3).test(Untrusted(), data(), ckpt_path=start, weights_only=False)
    with pytest.raises(Exception, match="weights_only") as refusal:
        run(4).fit(Untrusted(), data(), ckpt_path="last", weights_only=True)
    assert not {"damaged", "newer"} & set(str(refusal.value).replace(",", " ").split())
    with pytest.raises(ValueError, match="set `weights_only` to false"):
        load_weights(model := Untrusted(), "3.pt")
    load_weights(model, "3.pt", weights_only=False)
    assert_identical(snapshot(model), weights(fitting))
    main(["export", "3.pt", "packed", "--weights_only", "false"])
    assert Path("packed").exists()


def test_a_file_that_may_not_be_read_is_not_called_damaged(monkeypatch):
    def refusing(path, *args, **kwargs):
        if str(path).endswith("m.4.pt"):
            raise PermissionError(13, "Permission denied", path)
        return plain_open(path, *args, **kwargs)

    job(at(6))
    plain_open = open
    monkeypatch.setattr("builtins.open", refusing)
    with pytest.raises(PermissionError, match="m.4.pt"):
        job()


@pytest.mark.parametrize(
    ("options", "interval", "steps"),
    [
        ({}, None, 4),
        ({"check_val_every_n_epoch": 2}, None, 2),
        ({"check_val_every_n_epoch": None, "val_check_interval": 5}, None, 3),
        ({"val_check_interval": 2}, None, 4),
        ({"val_check_interval": 2, "num_sanity_val_steps": 1}, "step", 8),
    ],
)
def test_a_plateau_schedule_steps_only_on_fresh_scores(options, interval, steps):
    build = partial(ImageClassifier, net(), 2, lr_scheduler=ReduceLROnPlateau, lr_interval=interval)
    assert job(build=build, max_epochs=4, **options).lr_scheduler_configs[0].scheduler.last_epoch == steps


@pytest.mark.parametrize("options", [{"limit_val_batches": 0}, {"module": data(val_split=0)}])
def test_a_plateau_schedule_without_validation_says_what_to_do(options):
    with pytest.raises(ValueError, match="does not validate.*CosineSchedule"):
        job(at(0), build=partial(ImageClassifier, net(), 2, lr_scheduler=ReduceLROnPlateau), **options)


def test_the_command_line_keeps_the_earlier_rows_of_its_table(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["pytest"])
    words = "--data DigitsDataModule --data.train_size 40 --model.net ConvNet --model.net.width 2 --ckpt_path last"
    words += " --trainer.logger CSVLogger --trainer.logger.save_dir . --trainer.logger.version 0"
    words += " --trainer.callbacks+=TemplateCheckpoint --trainer.callbacks.template m.%.pt --trainer.accelerator cpu"
    table = Path("lightning_logs/version_0/metrics.csv")
    main(["fit", *words.split(), "--trainer.max_epochs", "2"])
    table.write_text(table.read_text() + "2,1")  # a row that a kill has cut short
    main(["fit", *words.split(), "--trainer.max_epochs", "3"])
    main(["test", *words.split()])
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert [row["epoch"] for row in rows if row["val_top1"]] == ["0", "1", "2"]
    assert [bool(row["test_top1"]) for row in rows] == [False, False, False, True]


def test_the_table_has_one_row_for_each_step_after_a_restart():
    def run(*callbacks):
        job(
            *callbacks,
            saving={"every_n_train_steps": 3},
            logger=CSVLogger(".", version=0, flush_logs_every_n_steps=1),
            log_every_n_steps=1,
        )

    for step in (2, 5, 11, 99):
        run(at(step))
    rows = list(csv.DictReader(Path("lightning_logs/version_0/metrics.csv").read_text().splitlines()))
    assert [int(row["step"]) for row in rows if row["train_loss"]] == list(range(12))
    assert [int(row["step"]) for row in rows if row["val_loss"]] == [3, 7, 11]


@pytest.mark.parametrize("hook", ["on_after_backward", "on_validation_batch_start"])
def test_a_requeue_does_not_wait_for_a_validation(slurm, hook):
    whole, options = job(folder="whole"), {"saving": {"every_n_epochs": 9}}
    send = at(3 if hook == "on_after_backward" else 4, partial(signal.raise_signal, signal.SIGUSR1), hook)
    job(send, at(4, hook="on_validation_batch_end"), **options)
    assert slurm == [["scontrol", "requeue", "7"]]
    resumed = job(**options)
    assert resumed.began_at == 3
    assert_identical(weights(resumed), weights(whole))


def test_a_job_that_has_requeued_in_a_validation_does_not_do_so_again(slurm):
    job(at(4, partial(signal.raise_signal, signal.SIGUSR1), "on_validation_batch_start"))
    assert len(slurm) == 1


@pytest.mark.parametrize("newer_ends", [True, False])
def test_the_older_of_two_live_jobs_stops_before_it_saves_or_removes(newer_ends):
    def start_another():
        job(*[at(7)] * (not newer_ends), saving=saving)
        files.update({path: path.read_bytes() for path in Path("run").iterdir()})

    files, saving = {}, {**EACH_STEP, "keep_last": 1, "save_on_exception": True}
    with pytest.raises(UsageError, match="Another job has started on the template"):
        job(at(5, start_another), saving=saving)
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == files
    assert numbers() == [12 if newer_ends else 7]


def test_a_start_that_is_refused_leaves_the_live_job_alone():
    def start_another():
        with torch.random.fork_rng(), pytest.raises(UsageError, match="seed"):
            job(seed=1)

    assert job(at(5, start_another)).global_step == 12


class OwnDisk(Callback):
    """Each rank works in a folder of its own, as on nodes that share no disk."""

    def setup(self, run, module, stage):
        run.checkpoint_callback.files.__init__(f"node{run.global_rank}/m.%.pt")


def test_ranks_without_a_shared_disk_keep_the_same_books():
    def run(epochs, start):
        saving = {"monitor": "val_loss", "save_top_k": 2}
        job(OwnDisk(), saving=saving, max_epochs=epochs, ckpt_path=start, **TWO_RANKS)

    run(2, None)
    run(5, "last")
    assert (len(numbers("node0")), numbers("node1")) == (2, [])
