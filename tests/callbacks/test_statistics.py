import csv
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision

from lightning_utils import BinarizeWeights, WeightStatistics
from lightning_utils.binary import binarized
from tests import methods
from tests.helpers import Stranger, loader, trainer


def test_logged_values():
    model, history = Stranger(optimizer=partial(torch.optim.SGD, lr=5)), []
    weight = model.net[2].weight
    weight.data *= 10
    start = weight.detach().clone()
    spy = LambdaCallback(
        on_before_optimizer_step=lambda *_: history.append((weight.detach().clone(), weight.grad.abs()))
    )
    trainer(WeightStatistics(2), BinarizeWeights(), spy, logger=CSVLogger(".", version=0), gradient_clip_val=0.5).fit(
        model, loader()
    )
    with open("lightning_logs/version_0/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    assert [row["step"] for row in rows] == ["1", "3"]
    assert "weight_mean/net.0.weight" in rows[0]
    assert "sign_flips/net.0.weight" not in rows[0]
    for row, previous, (now, grad) in zip(rows, (start, history[1][0]), history[1::2], strict=True):
        expected = {
            "sign_flips": ((now >= 0) != (previous >= 0)).float().mean(),
            "at_clamp": (now.abs() == 1).float().mean(),
        }
        for kind, values in (("weight", now.abs()), ("grad", grad)):
            expected.update({f"{kind}_min": values.min(), f"{kind}_max": values.max(), f"{kind}_mean": values.mean()})
        assert {name: float(row[f"{name}/net.2.weight"]) for name in expected} == pytest.approx(
            {k: v.item() for k, v in expected.items()}
        )
    assert float(rows[0]["sign_flips/net.2.weight"]) > 0 < float(rows[0]["at_clamp/net.2.weight"])


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.filterwarnings("ignore:WeightStatistics has no logger")
def test_gradients_are_unscaled(fused):
    def gradient(**options):
        torch.manual_seed(0)
        run = trainer(WeightStatistics(1), max_steps=1, **options)
        run.fit(Stranger(optimizer=partial(torch.optim.Adam, fused=fused)), loader())
        return run.callback_metrics["grad_mean/net.7.weight"].item()

    scaled = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024))
    assert gradient(plugins=scaled) == pytest.approx(gradient(), rel=0.05)


@pytest.mark.parametrize("name", methods.METHODS)
@pytest.mark.filterwarnings("ignore:WeightStatistics has no logger")
def test_flips_are_those_of_the_quantized_weights(name):
    def look(run, module, optimizer):
        with binarized(module):
            history.append(module.net[2].weight.sign())

    model, history = Stranger(optimizer=partial(torch.optim.SGD, lr=2)), []
    model.net[2].weight.data += 0.05  # which moves the real signs, but not those of the methods that centre
    callback = BinarizeWeights(quantizer=methods.METHODS[name][0](), start=0.1)
    run = trainer(callback, WeightStatistics(1), LambdaCallback(on_before_optimizer_step=look), max_steps=3)
    run.fit(model, loader())
    logged = {key.removesuffix("/net.2.weight"): value for key, value in run.callback_metrics.items()}
    assert logged["sign_flips"] == (history[1] != history[2]).float().mean()
    assert logged["zeros"] == (history[2] == 0).float().mean()
    assert (logged["zeros"] > 0) == (name in ("ternary", "bitnet", "integer"))
    assert ("at_clamp" in logged) == (name in ("xnor", "class"))
    assert ("grad_mean/net.2.quantizer.scale" in logged) == (name in ("learned_scale", "recu"))
