import copy
from functools import partial

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import StepLR

from lightning_utils import (
    BinarizeWeights,
    DigitsDataModule,
    ImageClassifier,
    Quantize,
    TemplateCheckpoint,
    TensorDataModule,
)
from lightning_utils.binary import Bop, LearnedScaleQuantizer, binary_parameter_groups
from lightning_utils.models import ConvNet
from tests.helpers import assert_identical, batches, is_binary, loader, small_net, snapshot, trainer
from tests.methods import sign

pytestmark = pytest.mark.filterwarnings("ignore:.*no `val_dataloader`")
BOP = partial(Bop, threshold=1e-3, adaptivity=0.2, lr=0.01)


def literal(net, names, data):
    """Flip as the paper says, beside torch's Adam, with both rates halved at each step."""
    weights = {net.get_submodule(name).weight: 0 for name in names}
    adam = torch.optim.Adam([p for p in net.parameters() if p not in weights], lr=0.01)
    for weight in weights:
        weight.data = sign(weight.data)
    for step, (x, y) in enumerate(data):
        adaptivity, adam.param_groups[0]["lr"] = 0.2 / 2**step, 0.01 / 2**step
        net.zero_grad()
        cross_entropy(net(x), y).backward()
        adam.step()
        for weight in weights:
            weights[weight] = (1 - adaptivity) * weights[weight] + adaptivity * weight.grad
            weight.data[weight.data * weights[weight] > 1e-3] *= -1
    return net


@pytest.mark.parametrize(
    ("callback", "names"),
    [
        (None, "2"),
        ({"exclude": "net.7", "scale": False}, "2"),
        ({"layers": "net.[27]"}, "27"),
        ({"layers": "*.[79]"}, "79"),
    ],
)
def test_bop_equals_the_literal_loop(callback, names):
    net, data = small_net().double(), batches(dtype=torch.float64)
    start, expected = snapshot(net), literal(copy.deepcopy(net), names, data)
    halving = partial(StepLR, step_size=1, gamma=0.5)
    model = ImageClassifier(net, 4, optimizer=BOP, lr_scheduler=halving, lr_interval="step")
    trainer(*[] if callback is None else [BinarizeWeights(**callback)], precision="64-true").fit(model, loader(data))
    torch.testing.assert_close(net.state_dict(), expected.state_dict())
    assert 0.02 < (net[int(names[0])].weight != sign(start[f"{names[0]}.weight"])).float().mean() < 0.9


@pytest.mark.parametrize("quantizer", [None, LearnedScaleQuantizer()])
def test_a_run_resumes_and_a_learned_scale_goes_to_adam(quantizer):
    def run(folder, ckpt_path=None):
        model, data = (
            ImageClassifier(small_net(), 4, optimizer=BOP),
            TensorDataModule(*batches(1, size=40)[0], val_split=8, test_split=8, batch_size=8),
        )
        callbacks = BinarizeWeights(quantizer=quantizer), TemplateCheckpoint(f"{folder}/%.pt")
        trainer(*callbacks, max_epochs=2).fit(model, data, ckpt_path=ckpt_path)
        return snapshot(model)

    whole = run("whole")
    assert_identical(run("resumed", "whole/3.pt"), whole)
    assert len(whole["net.2.weight"].abs().unique()) == (1 if quantizer is None else 5)


@pytest.mark.parametrize("callback", [BinarizeWeights, partial(Quantize, weights=1)])
def test_a_layer_with_no_batch_norm_after_it_keeps_latent_weights(callback):
    model = ImageClassifier(ConvNet(in_channels=1, width=8), 10, optimizer=partial(Bop, adaptivity=1e-3, lr=0.01))
    run = trainer(callback(), max_epochs=4)
    run.fit(model, DigitsDataModule(batch_size=32))
    assert run.callback_metrics["val_top1"] > 0.8
    flipped, latent = model.net.features[4].weight, model.net.head[1].weight
    assert flipped.abs().unique().tolist() == [1]
    assert is_binary(latent)
    assert latent.abs().max() < 0.5


def test_what_bop_refuses():
    net = small_net()
    with pytest.raises(ValueError, match="binary_parameter_groups"):
        Bop(net.parameters())
    with pytest.raises(ValueError, match="adaptivity"):
        Bop(binary_parameter_groups(net), adaptivity=2)
    with pytest.raises(ValueError, match="no latent weights to decay"):
        trainer().fit(ImageClassifier(net, 4, optimizer=Bop, binary_group={"weight_decay": 0.1}), loader())
    with pytest.raises(ValueError, match="needs a BatchNorm.*`layers`"):
        Bop(binary_parameter_groups(net, exclude="2"))
    with pytest.raises(ValueError, match="cannot train IntegerQuantizer"):
        trainer(Quantize(weights=4)).fit(ImageClassifier(net, 4, optimizer=Bop), loader())
    with pytest.raises(ValueError, match="`start` must be 0"):
        trainer(BinarizeWeights(start=0.5)).fit(ImageClassifier(net, 4, optimizer=Bop), loader())


@pytest.mark.parametrize(("options", "decays"), [({"weight_decay": 0.0}, [0.1, 0]), ({"momentum": 0.5}, [0.1, 0.1])])
def test_the_binary_group_has_its_options_and_otherwise_the_optimizers(options, decays):
    model = ImageClassifier(small_net(), 4, optimizer=partial(torch.optim.SGD, weight_decay=0.1), binary_group=options)
    run = trainer(BinarizeWeights(exclude="net.2", quantizer=LearnedScaleQuantizer()), TemplateCheckpoint("%.pt"))
    run.fit(model, loader())
    groups = run.optimizers[0].param_groups
    assert [group["weight_decay"] for group in groups] == decays
    assert options.items() <= groups[1].items()
    assert [id(weight) for weight in groups[1]["params"]] == [id(model.net[7].weight)]
    assert ImageClassifier.load_from_checkpoint("5.pt", net=small_net()).hparams.binary_group == options
    with pytest.raises(ValueError, match=r"\['decay'\].*weight_decay"):
        trainer().fit(ImageClassifier(small_net(), 4, binary_group={"decay": 0}), loader())
