"""Scores in any container, and TorchScript."""

from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from torch import nn
from transformers import ResNetConfig, ResNetForImageClassification

from lightning_utils import (
    AdversarialEvaluation,
    BinarizeWeights,
    ConfusionPrecision,
    ConfusionRecall,
    ConfusionReport,
    ImageClassifier,
    TopKAccuracy,
    models,
)
from lightning_utils.attacks import PGD, AdvertorchAttack
from lightning_utils.binary import BinaryActivation
from lightning_utils.objectives import TRADES, Distillation
from tests.helpers import Stranger, assert_identical, batches, is_binary, loader, needs_torchscript, small_net, trainer


class Output(NamedTuple):
    features: torch.Tensor
    logits: torch.Tensor


CONTAINERS = {
    "mapping": lambda scores: {"features": -scores, "logits": scores},
    "object": lambda scores: SimpleNamespace(logits=scores),
    "tuple": lambda scores: (scores, -scores),
    "named tuple": lambda scores: Output(-scores, scores),
}


class Wrapped(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.inner, self.wrap = small_net(), wrap

    def forward(self, images):
        return self.wrap(self.inner(images))


class Silent(Stranger):
    def test_step(self, batch, batch_idx):
        pass


def everything(wrap):
    torch.manual_seed(0)
    attack = PGD(0.1, 0.05, 2)
    model = ImageClassifier(Wrapped(wrap), 4, attack=attack, objective=Distillation(Wrapped(wrap), label_weight=0.5))
    trainer(BinarizeWeights()).fit(model, loader())
    callbacks = [
        AdversarialEvaluation(AdvertorchAttack("GradientSignAttack", eps=0.02)),
        AdversarialEvaluation(lambda net, x, y: attack(net, x - 0 * net(x).mean(), y), name="own"),
        ConfusionReport(),
    ]
    results = [trainer(*callbacks).test(each, loader(), verbose=False) for each in (model, Silent(model.net))]
    return results, attack(model.net, *batches(1)[0]), trainer().predict(model, loader())


def test_scores_in_a_container_give_what_plain_scores_do():
    results = {name: everything(container) for name, container in CONTAINERS.items()}
    assert_identical(results, dict.fromkeys(CONTAINERS, everything(lambda scores: scores)))


def test_a_mapping_without_logits_is_named():
    with pytest.raises(TypeError, match=r"keys \['out'\].*`logits`"):
        ImageClassifier(Wrapped(lambda scores: {"out": scores}), 4)(torch.rand(2, 3, 6, 6))


def test_a_classifier_of_transformers():
    config = ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic", num_labels=4)
    net, items = ResNetForImageClassification(config), batches(3, (3, 16, 16))
    model = ImageClassifier(net, 4, objective=TRADES(PGD(0.2, 0.1, 3)))
    run = trainer(BinarizeWeights(), AdversarialEvaluation(PGD(0.3, 0.1, 4)))
    run.fit(model, loader(items))
    (result,) = run.test(model, loader(items), verbose=False)
    right = torch.cat([net.eval()(images).logits.argmax(1) == labels for images, labels in items])
    assert result["test_robust_top1"] < result["test_top1"] == pytest.approx(right.float().mean().item())
    assert is_binary(net.resnet.encoder.stages[0].layers[0].layer[0].convolution.weight)


class AsMapping(nn.Sequential):
    def forward(self, x):
        return {"logits": x.mean((2, 3))}


class AsTuple(nn.Sequential):
    def forward(self, x):
        return Output(x, x.mean((2, 3)))


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*(TorchScript|torch.jit|to_torchscript|updated_called)")
@pytest.mark.parametrize(
    "make",
    [
        lambda: models.ConvNet(width=2),
        lambda: models.XNORNet(width=2),
        lambda: models.BinaryResNet(activation="rprelu", gradient="irnet"),
        lambda: models.WideResNet(10, 1),
        lambda: models.PreActResNet(raw_shortcut=True),
        AsMapping,
        lambda: nn.Sequential(BinaryActivation(gradient=lambda x, _: x, channels=3), AsTuple()),
    ],
)
def test_the_classifier_can_be_scripted_and_saved(make):
    model = ImageClassifier(make(), 10, mean=[0.5] * 3, std=[0.2] * 3, attack=PGD()).eval()
    model.to_torchscript("model.pt")
    images = torch.rand(2, 3, 16, 16)
    torch.testing.assert_close(torch.jit.load("model.pt")(images), model(images))


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*(TorchScript|torch.jit|to_torchscript|updated_called)")
def test_a_module_that_holds_our_metrics_can_be_scripted():
    model, ((images, _),) = Stranger(optimizer=None), batches(1)
    model.metrics = nn.ModuleList([TopKAccuracy(4), ConfusionPrecision(4), ConfusionRecall(4, classes=[1])])
    torch.testing.assert_close(model.to_torchscript()(images), model.eval()(images))
