import inspect
import sys

import pytest
import torch
from torch import nn

import lightning_utils as lu
from lightning_utils.attacks import FGSM, AdvertorchAttack, AutoAttack
from lightning_utils.binary import accelerate, export_onnx
from tests.helpers import python


def test_all_datamodules_take_the_same_arguments():
    common = set(inspect.signature(lu.ImageDataModule).parameters)
    for name in lu.__all__:
        if name.endswith("DataModule"):
            assert common <= set(inspect.signature(getattr(lu, name)).parameters)


def test_the_import_is_light_and_changes_nothing():
    result = python("""
import logging, os, random, sys, warnings
import lightning.pytorch, matplotlib, numpy, torch
def state():
    return (torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist(), random.getstate(), dict(os.environ),
            list(warnings.filters), list(logging.root.handlers), torch.get_num_threads(), sys.stdout, sys.excepthook,
            torch.serialization.get_safe_globals(), torch.get_default_dtype(), matplotlib.rcParams.copy())
before, loaded = state(), set(sys.modules)
import lightning_utils as lu
lu.attacks, lu.binary, lu.callbacks, lu.checkpoints, lu.data, lu.functional, lu.metrics, lu.models, lu.schedules
assert state() == before
new = {name.partition(".")[0] for name in set(sys.modules) - loaded}
assert not new & {"onnx", "llvmlite", "sklearn", "advertorch", "pyautoattack", "pooch", "jsonargparse"}, new
""")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("package", "extra", "use"),
    [
        ("sklearn", "demo", lambda: lu.DigitsDataModule().setup()),
        ("llvmlite", "fast", lambda: accelerate(nn.Linear(2, 2), torch.ones(1, 2))),
        ("llvmlite", "fast", lambda: lu.binary.export_library(nn.Flatten(), torch.ones(1, 1, 2, 2), "m.o")),
        ("onnxscript", "onnx", lambda: export_onnx(nn.Linear(2, 2), torch.ones(1, 2), "m.onnx")),
        ("advertorch", "advertorch", lambda: AdvertorchAttack("LinfPGDAttack")),
        ("pyautoattack", "autoattack", lambda: AutoAttack(0.1)),
    ],
)
def test_a_missing_extra_gives_its_install_command(package, extra, use, monkeypatch):
    for name in [package, *(name for name in sys.modules if name.startswith(f"{package}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ModuleNotFoundError, match=rf'pip install "\.\[{extra}\]"'):
        use()


def test_mixed_imports_are_named():
    old = pytest.importorskip("pytorch_lightning")

    class Model(old.LightningModule):
        def training_step(self, batch):
            pass

        def configure_optimizers(self):
            pass

    callbacks = [
        lu.BinarizeWeights(),
        lu.TemplateCheckpoint("%"),
        lu.AdversarialEvaluation(FGSM()),
        lu.WeightStatistics(),
        lu.TeeOutput(),
        lu.ConfusionReport(),
    ]
    cases = [([callback], {"train_dataloaders": [0]}) for callback in callbacks]
    cases += [([], {name: lu.DigitsDataModule()}) for name in ("datamodule", "train_dataloaders")]
    for chosen, data in cases:
        with pytest.raises((TypeError, RuntimeError), match="import lightning.pytorch as pl"):
            old.Trainer(callbacks=chosen, accelerator="cpu", logger=False, max_epochs=1, enable_progress_bar=False).fit(
                Model(), **data
            )
