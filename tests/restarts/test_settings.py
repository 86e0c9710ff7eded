"""A job goes on only as the same experiment."""

from collections import UserDict, UserList
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch import callbacks as stock
from lightning.pytorch import seed_everything
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler
from torchvision.transforms import v2

import lightning_utils as lu
from lightning_utils.attacks import FGSM
from lightning_utils.binary import TernaryQuantizer
from lightning_utils.runs.differences import check_same_experiment
from lightning_utils.schedules import CosineSchedule
from tests.helpers import STORED, Stranger, assert_identical, loader, snapshot, trainer
from tests.restarts.test_clusters import data, net
from tests.test_stored import stored_run


def fit(epochs, *, seed=0, model=None, module=None, callbacks=lambda: [lu.BinarizeWeights()], saving=None, **options):
    seed_everything(seed, verbose=False)
    start, model = options.pop("start", "last"), {"net": net, "optimizer": partial(SGD, lr=0.1), **(model or {})}
    classifier = lu.ImageClassifier(model.pop("net")(), 2, **model)
    run = trainer(*callbacks(), lu.TemplateCheckpoint("run/m.%.pt", **saving or {}), max_epochs=epochs, **options)
    run.fit(classifier, data(**module or {}), ckpt_path=start)
    return run


def files():
    return {path: path.read_bytes() for path in Path("run").iterdir()}


OTHER_EXPERIMENTS = {
    "seed was 0 and is now 1": {"seed": 1},
    "optimizer.lr was 0.1 and is now 0.01": {"model": {"optimizer": partial(SGD, lr=0.01)}},
    "optimizer.class": {"model": {"optimizer": partial(Adam, lr=0.1)}},
    "model.lr_scheduler": {"model": {"lr_scheduler": CosineSchedule()}},
    "model.label_smoothing": {"model": {"label_smoothing": 0.1}},
    "model.attack was None and is now 'FGSM'": {"model": {"attack": FGSM()}},
    "model.mean": {"model": {"mean": [0.5], "std": [0.5]}},
    r"Dropout\(0.5\)": {"model": {"net": lambda: nn.Sequential(*net()[:2], nn.Dropout(0.5), *net()[3:])}},
    "BinarizeWeights was True": {"callbacks": list},
    "BinarizeWeights.quantizer": {"callbacks": lambda: [lu.BinarizeWeights(quantizer=TernaryQuantizer())]},
    "WeightAveraging": {"callbacks": lambda: [lu.BinarizeWeights(), stock.WeightAveraging()]},
    "data.seed": {"module": {"seed": 1}},
    "data.augment": {"module": {"augment": [v2.RandomHorizontalFlip()]}},
    "data.normalize": {"module": {"normalize": True}},
    "trainer.precision": {"precision": "bf16-mixed"},
    "trainer.gradient_clip_val": {"gradient_clip_val": 1.0},
    "trainer.accumulate_grad_batches": {"accumulate_grad_batches": 2},
}


def test_another_experiment_is_refused_by_name_and_changes_no_file():
    fit(1)
    before = files()
    for name, change in OTHER_EXPERIMENTS.items():
        with pytest.raises(lu.UsageError, match=f"{name}.*template of its own"):
            fit(2, **change)
    assert files() == before


def test_an_option_inside_an_object_counts():
    def options(eps, share):
        return {"model": {"attack": FGSM(eps)}, "module": {"augment": [v2.RandomHorizontalFlip(share)]}}

    fit(1, **options(0.1, 0.5))
    with pytest.raises(lu.UsageError, match=r"model.attack.eps was 0.1 and is now 0.2.*augment.0.p was 0.5"):
        fit(2, **options(0.2, 0.3))


def test_what_may_change():
    changes = [
        {},
        {"module": {"batch_size": 4}, "accumulate_grad_batches": 2},
        {"module": {"data_dir": "elsewhere", "cache_dir": "cache", "test_size": 4, "val_size": 4, "eval_crops": 2}},
        {"saving": {"every_n_train_steps": 3, "keep_last": 9}, "val_check_interval": 2, "max_steps": 99},
        {"callbacks": lambda: [lu.BinarizeWeights(keep_real=True), stock.EarlyStopping("val_loss", patience=9)]},
        {"model": {"optimizer": partial(SGD, lr=0.1, foreach=True)}, "logger": CSVLogger(".")},
    ]
    assert [fit(epochs, **change).global_step for epochs, change in enumerate(changes, 1)] == [4, 8, 12, 16, 20, 24]


def test_a_start_without_a_seed_goes_on_and_keeps_the_jobs():
    fit(1, seed=3)
    torch.seed()
    model = lu.ImageClassifier(net(), 2, optimizer=partial(SGD, lr=0.1))
    trainer(lu.BinarizeWeights(), lu.TemplateCheckpoint("run/m.%.pt"), max_epochs=2).fit(
        model, data(), ckpt_path="last"
    )
    with pytest.raises(lu.UsageError, match="seed was 3"):
        fit(3, seed=4)


def test_a_named_file_takes_what_can_be_honoured():
    fit(1)
    with pytest.raises(lu.UsageError, match="optimizer.lr.*load_weights"):
        fit(2, start="run/m.4.pt", model={"optimizer": partial(SGD, lr=0.5)})
    fit(2, start="run/m.4.pt", seed=5, model={"attack": FGSM(), "label_smoothing": 0.1}, gradient_clip_val=1.0)
    settings = torch.load("run/m.8.pt")["description"]["settings"]
    assert (settings["model.attack"], settings["seed"]) == ("FGSM", 0)  # the random numbers are still the file's


class Scripted(Stranger):
    def __init__(self, rate=0.1, width=1, max_epochs=1, run_name="a", output_dir="a", num_workers=0, stamp="/tmp/a"):
        super().__init__()
        self.save_hyperparameters()

    def configure_optimizers(self):
        optimizer = SGD([{"params": self.net[0].parameters()}, {"params": self.net[2:].parameters(), "lr": self.rate}])
        return [optimizer], [lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)]

    rate = 0.1


def test_a_strangers_module_is_compared_by_its_hyperparameters_and_optimizers():
    def run(model, epochs=1):
        trainer(lu.TemplateCheckpoint("%.pt"), max_epochs=epochs).fit(model, loader(), ckpt_path="last")

    run(Scripted())
    run(Scripted(run_name="b", output_dir="b", num_workers=4, stamp="/tmp/b"))
    with pytest.raises(lu.UsageError, match="model.width was 1 and is now 2"):
        run(Scripted(width=2))
    (model := Scripted()).rate = 0.2
    with pytest.raises(lu.UsageError, match="optimizer.group1.lr was 0.1"):
        run(model)
    with pytest.warns(lu.UsageWarning, match="earlier run's length: scheduler.T_max was 1"):
        run(Scripted(max_epochs=2), 2)


def test_a_job_of_0_2_is_compared_as_far_as_its_file_tells():
    Path("m.4.pt").write_bytes((STORED / "checkpoint-v2.pt").read_bytes())
    with pytest.raises(lu.UsageError, match=r"BinarizeWeights.quantizer was 'ReCUQuantizer\(\)'"):
        stored_run(ckpt_path="last")
    torch.manual_seed(1)
    with pytest.raises(lu.UsageError, match="seed was 0 and is now 1"):
        stored_run(lu.binary.ReCUQuantizer(), ckpt_path="last")
    torch.manual_seed(0)
    assert stored_run(lu.binary.ReCUQuantizer(), ckpt_path="last").global_step == 5


def test_loggers_get_the_settings():
    fit(1, seed=7, logger=CSVLogger("."), model={"attack": FGSM(0.25)})
    logged = yaml.safe_load(Path("lightning_logs/version_0/hparams.yaml").read_text())
    expected = {"seed": 7, "optimizer.lr": 0.1, "model.attack.eps": 0.25, "data.batch_size": 8, "BinarizeWeights": True}
    assert expected.items() <= logged.items()


def test_hyperparameters_that_are_kept_from_loggers_stay_so():
    class Private(Stranger):
        def __init__(self, token="secret"):
            super().__init__()
            self.save_hyperparameters(logger=False)

    trainer(lu.TemplateCheckpoint("%.pt"), logger=CSVLogger(".")).fit(Private(), loader())
    assert "secret" not in (text := Path("lightning_logs/version_0/hparams.yaml").read_text())
    assert "optimizer.lr" in text


def test_what_is_stored_is_plain_whatever_was_passed():
    def run(epochs):
        model = {
            "optimizer": partial(Adam, lr=np.float64(0.01), betas=UserList([0.8, 0.9])),
            "lr_scheduler": partial(lr_scheduler.MultiStepLR, milestones=np.array([1]), gamma=np.float32(0.5)),
            "binary_group": UserDict(betas=UserList([0.5, 0.9])),
            "mean": UserList([0.5]),
            "std": np.ones(1),
        }
        module = {"fold": UserList([0, 4]), "val_split": None, "classes": UserList([1, 0]), "test_split": np.int64(8)}
        saving = {"monitor": np.str_("val_loss"), "save_top_k": np.int64(2), "every_n_epochs": np.int64(1)}
        callbacks = partial(list, [lu.BinarizeWeights(layers=UserList([np.str_("net.3")]))])
        return fit(epochs, model=model, module=module, saving=saving, callbacks=callbacks)

    run(1)
    resumed = snapshot(run(2).lightning_module)
    assert_identical(dict(torch.load("run/m.8.pt", weights_only=True)["state_dict"]), resumed)


@pytest.mark.parametrize(
    ("name", "values", "may_change"),
    [
        *((name, (0.1, 0.2), False) for name in ("drop_path", "out_dropout", "log_sigma", "rank_loss_weight")),
        *((name, (1, 2), False) for name in ("time_steps", "num_steps", "attack.steps", "rank")),
        ("loss.name", ("ce", "focal"), False),
        *((name, (1, 2), True) for name in ("slurm_job_id", "gpu_id", "n_jobs", "log_every_n_steps", "max_iters")),
        *((name, ("a", "b"), True) for name in ("master_addr", "name", "wandb.name", "save_path")),
    ],
)
def test_a_hyperparameter_is_judged_by_its_name_and_value(name, values, may_change):
    with nullcontext() if may_change else pytest.raises(lu.UsageError, match=f"{name}.*ignore="):
        check_same_experiment(*({f"model.{name}": value} for value in values), "m.pt", is_restart=True)


def test_a_frozen_part_is_another_experiment_and_one_cycle_is_not_extended():
    model = {"lr_scheduler": partial(lr_scheduler.OneCycleLR, max_lr=0.1)}
    fit(1, model=model, callbacks=list)
    with pytest.raises(lu.UsageError, match="frozen_parameters was 0"):
        fit(1, model={**model, "net": lambda: net().requires_grad_(False)}, callbacks=list)
    with pytest.raises(lu.UsageError, match="cannot be extended"):
        fit(2, model=model, callbacks=list)
