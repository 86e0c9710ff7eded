"""FSDP2 on two processes, beside DDP. One pair of processes does all the runs, and saves what the tests compare."""

import os
import subprocess
import sys
from contextlib import suppress
from functools import partial

import pytest
import torch
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from lightning_utils import (
    BinarizeWeights,
    ImageClassifier,
    Quantize,
    TemplateCheckpoint,
    TensorDataModule,
    WeightStatistics,
)
from lightning_utils.binary import BitNetQuantizer, Bop, IRNetQuantizer, ReCUQuantizer
from lightning_utils.binary.training.distributed import gathered
from tests.helpers import Crash, assert_identical, batches, sgd, trainer

RULES = {"xnor": None, "irnet": IRNetQuantizer(), "bitnet": BitNetQuantizer(), "bop": None}


def network():
    """The filters do not divide evenly among the ranks, and a transposed layer's shards cut through them."""
    layers = nn.Conv2d(3, 4, 3), nn.Tanh(), nn.ConvTranspose2d(4, 3, 2), nn.Conv2d(3, 5, 3), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(45, 7), nn.Tanh(), nn.Linear(7, 4))


def data():
    return TensorDataModule(*batches(1, size=48)[0], val_split=8, test_split=8, batch_size=4)


class Sharded(ImageClassifier):
    def configure_model(self):
        if isinstance(self.trainer.strategy, ModelParallelStrategy) and not hasattr(self.net, "reshard"):
            for module in (self.net[3], self.net):  # a layer of its own, and the others in the root
                fully_shard(module, mesh=self.device_mesh["data_parallel"])


class TensorParallel(ImageClassifier):
    def configure_model(self):
        parallelize_module(self.net[6], self.device_mesh["tensor_parallel"], ColwiseParallel())


def fit(folder, rule, strategy, ckpt_path=None, module=Sharded, others=()):
    torch.manual_seed(0)
    model = module(network(), 4, optimizer=partial(Bop, adaptivity=0.1) if rule == "bop" else sgd)
    callback = rule
    if isinstance(rule, str):
        callback = BinarizeWeights(quantizer=RULES[rule], layers="net.[236]" if rule == "bop" else None)
    callbacks = callback, WeightStatistics(1), TemplateCheckpoint(f"{folder}/%.pt", every_n_train_steps=2)
    options = {"devices": 2, "strategy": strategy, "plugins": TorchElasticEnvironment()}
    run = trainer(*callbacks, *others, max_epochs=2, val_check_interval=2, num_sanity_val_steps=1, **options)
    run.fit(model, data(), ckpt_path=ckpt_path)
    result = {"logged": {name: value.item() for name, value in run.callback_metrics.items()}}
    result["baked"] = {key: gathered(value).clone() for key, value in model.state_dict().items()}
    result["again"] = run.validate(model, data(), verbose=False)[0]["val_loss"]
    callback.restore(model)
    return {**result, "real": {key: gathered(value).clone() for key, value in model.state_dict().items()}}


def main():
    def fsdp(distributed=False):
        return ModelParallelStrategy(2, 1, save_distributed_checkpoint=distributed)

    results = {}
    for rule in RULES:
        results[rule, "ddp"] = fit(f"{rule}/ddp", rule, "ddp")
        results[rule, "fsdp"] = fit(f"{rule}/fsdp", rule, fsdp())
        results[rule, "resumed"] = fit(f"{rule}/resumed", rule, fsdp(), f"{rule}/fsdp/2.pt")
    with suppress(KeyError):
        fit("shards", "bitnet", fsdp(True), others=[Crash(5, KeyError())])
    results["shards"] = fit("shards", "bitnet", fsdp(True), "last")
    refused = {
        "parameters": partial(fit, "no", BinarizeWeights(quantizer=ReCUQuantizer()), fsdp()),
        "steps": partial(fit, "no", Quantize(weights=4), fsdp()),
        "inputs": partial(fit, "no", Quantize(activations=4), fsdp()),
        "tensor": partial(fit, "no", "xnor", ModelParallelStrategy(1, 2, False), module=TensorParallel),
    }
    for name, attempt in refused.items():
        try:
            attempt()
        except ValueError as error:
            results[name] = str(error)
    if os.environ["RANK"] == "0":
        torch.save(results, "results.pt")


def test_fsdp2():
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", __name__]
    done = subprocess.run(command, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr[-6000:]
    results = torch.load("results.pt")
    for rule in RULES:
        sharded = results[rule, "fsdp"]
        torch.testing.assert_close(sharded, results[rule, "ddp"], rtol=1e-4, atol=1e-5)
        assert_identical(results[rule, "resumed"], sharded)
        plain = ImageClassifier.load_from_checkpoint(f"{rule}/fsdp/8.pt", net=network())
        assert_identical(plain.state_dict(), sharded["baked"])
        score = trainer().validate(plain, data(), verbose=False)[0]["val_loss"]
        assert score == pytest.approx(sharded["logged"]["val_loss"]) == sharded["again"]
    assert_identical(results["shards"], results["bitnet", "fsdp"])
    assert "ReCUQuantizer() has parameters of its own" in results["parameters"]
    assert "IntegerQuantizer(bits=4, zero=True) has parameters of its own" in results["steps"]
    assert "IntegerActivation(bits=4) has parameters of its own" in results["inputs"]
    assert "'net.6'" in results["tensor"]
    assert "tensor parallelism" in results["tensor"]


if __name__ == "__main__":
    main()
