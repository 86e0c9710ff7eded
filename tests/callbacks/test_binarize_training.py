"""The callback's weights equal those of a literal loop."""

import copy
from functools import partial

import pytest
import torch
import torchvision
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.swa_utils import get_ema_avg_fn
from torch.utils.checkpoint import checkpoint

from lightning_utils import BinarizeWeights, TemplateCheckpoint
from lightning_utils.binary import binarized, binary_layers
from tests import literal
from tests.helpers import Stranger, assert_identical, batches, is_binary, loader, sgd, small_net, snapshot, trainer

NAMES = ["2", "7"]


def check(
    net=None, names=NAMES, *, data=None, module=Stranger, optimizer=sgd, rule=None, loop=None, extra=(), **options
):
    """Train both ways, in float64 unless told otherwise, so that no sign is decided by rounding."""
    options.setdefault("precision", "64-true")
    dtype = torch.float64 if options["precision"] == "64-true" else torch.float32
    net = (small_net() if net is None else net).to(dtype)
    data, rule = [(x.to(dtype), y) for x, y in data or batches()], rule or {}
    expected = copy.deepcopy(net)
    arithmetic = {key: value for key, value in rule.items() if key != "layers"}
    literal.train(expected, names, data, [optimizer(expected.parameters())], **(loop or {}), **arithmetic)
    model, callback = module(net, optimizer), BinarizeWeights(**rule)
    trainer(callback, *extra, **options).fit(model, loader(data), loader(data[:1]))
    with literal.Literal(expected, names, **arithmetic).binary():
        torch.testing.assert_close(dict(net.named_parameters()), dict(expected.named_parameters()))
    callback.restore(model)
    torch.testing.assert_close(dict(net.named_parameters()), dict(expected.named_parameters()))


@pytest.mark.parametrize("gradient", ["normalized", "xnor", "xnor_sgd", "ste"])
@pytest.mark.parametrize("off", [None, "scale", "mean_center", "clamp"])
def test_each_rule(gradient, off):
    net = small_net()
    net[2].weight.data *= 12  # some weights beyond the clamp
    net[7].weight.data[0] = 0  # a filter whose alpha is 0
    check(net, rule={"gradient": gradient, **({off: False} if off else {})})


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (partial(nn.Conv1d, 4, 6, 3), (4, 7)),
        (partial(nn.Conv3d, 3, 4, 2), (3, 3, 3, 3)),
        (partial(nn.Conv2d, 6, 4, 3, groups=2, padding=1, padding_mode="reflect"), (6, 4, 4)),
        (partial(nn.Conv2d, 4, 4, 3, groups=4), (4, 4, 4)),
        (partial(nn.Conv2d, 2, 4, 3), (2, 4, 4)),
        (partial(nn.ConvTranspose1d, 4, 3, 3), (4, 5)),
        (partial(nn.ConvTranspose2d, 6, 4, 3, stride=2, groups=2), (6, 3, 3)),
        (partial(nn.ConvTranspose2d, 3, 6, 3, groups=3), (3, 3, 3)),
        (partial(nn.ConvTranspose3d, 3, 2, 2), (3, 2, 2, 2)),
        (partial(nn.Linear, 5, 7), (2, 5)),
    ],
)
def test_layer_kinds(layer, shape):
    layer = layer()
    net = nn.Sequential(layer, nn.Flatten(), nn.Linear(layer(torch.zeros(1, *shape)).numel(), 4))
    check(net, ["0"], data=batches(shape=shape), rule={"layers": ["net.0"]})


def tiny_vit():
    net = torchvision.models.VisionTransformer(8, 4, 2, 2, 8, 16, num_classes=4)
    nn.init.normal_(net.heads.head.weight)
    return net


@pytest.mark.parametrize(
    ("build", "count", "size"),
    [
        (partial(torchvision.models.resnet18, num_classes=4), 19, 32),
        (partial(torchvision.models.mobilenet_v2, num_classes=4, dropout=0.0, width_mult=0.25), 51, 32),
        (tiny_vit, 4, 8),
    ],
    ids=["resnet18", "mobilenet_v2", "vit"],
)
def test_torchvision_models(build, count, size):
    net = build()
    names = [name for name, m in net.named_modules() if type(m) in (nn.Conv2d, nn.Linear)][1:-1]
    assert list(binary_layers(net)) == names
    assert len(names) == count
    check(net, names, data=batches(2, (3, size, size), size=4), optimizer=partial(torch.optim.SGD, lr=1e-3))


def test_float32():
    check(precision="32-true")


@pytest.mark.parametrize("validate_every", [1, 5])
def test_accumulation_with_a_partial_last_window(validate_every):
    net = small_net()
    net[2].weight.data *= 12  # where centring twice differs from once
    check(net, loop={"accumulate": 2}, accumulate_grad_batches=2, val_check_interval=validate_every)


def test_clipping():
    check(loop={"clip": 0.05}, gradient_clip_val=0.05)


@pytest.mark.parametrize(
    "optimizer", [partial(torch.optim.LBFGS, lr=0.1, max_iter=3), partial(torch.optim.Adam, lr=0.01, fused=True)]
)
def test_optimizers(optimizer):
    check(optimizer=optimizer)


def test_none_loss():
    class Skipping(Stranger):
        def training_step(self, batch, batch_idx):
            return None if batch_idx in (0, 2) else super().training_step(batch, batch_idx)

    check(module=Skipping, loop={"skip": (0, 2)})


@pytest.mark.parametrize(("count", "wrapped"), [(1, True), (2, True), (2, False)])
def test_manual_optimization(count, wrapped):
    class Manual(Stranger):
        def __init__(self, *args):
            super().__init__(*args)
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            optimizers = self.optimizers(use_pl_optimizer=wrapped)
            for optimizer in optimizers if count > 1 else [optimizers]:
                optimizer.step()

        def configure_optimizers(self):
            return [sgd(part.parameters()) for part in ([self.net[:4], self.net[4:]] if count > 1 else [self.net])]

    check(module=Manual)


def test_bf16_mixed():
    def loss(net, x, y):
        with torch.autocast("cpu", torch.bfloat16):
            return cross_entropy(net(x), y)

    check(precision="bf16-mixed", loop={"loss": loss}, data=batches(2))


def test_grad_scaler():
    class ScalingOnly(MixedPrecision):
        def autocast_context_manager(self):
            return torch.autocast("cpu", enabled=False)

    check(precision=None, plugins=ScalingOnly("16-mixed", "cpu", torch.amp.GradScaler("cpu")))


def mlp():
    return nn.Sequential(*[m for _ in range(3) for m in (nn.Linear(6, 6), nn.Tanh())], nn.Linear(6, 4))


@pytest.mark.parametrize("case", ["tied", "reused", "frozen"])
def test_unusual_layers(case):
    net = mlp()
    net[2].weight.data *= 5
    if case == "tied":
        net[4].weight = net[2].weight
    elif case == "reused":
        net[4] = net[2]
    else:
        net[2].requires_grad_(False)
    check(net, ["2", "4"], data=batches(shape=(6,)), rule={"layers": ["*.2", "*.4"]})


def test_channels_last():
    net = small_net().to(memory_format=torch.channels_last)
    check(net)
    assert net[2].weight.is_contiguous(memory_format=torch.channels_last)


def gradient_penalty(net, x, y):
    x = x.clone().requires_grad_()
    loss = cross_entropy(net(x), y)
    return loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()


def checkpointed(net, x, y):
    return cross_entropy(checkpoint(net, x, use_reentrant=False), y)


@pytest.mark.parametrize("loss", [gradient_penalty, checkpointed])
def test_unusual_backward(loss):
    class Custom(Stranger):
        def training_step(self, batch, batch_idx):
            return loss(self.net, *batch)

    check(module=Custom, loop={"loss": loss})


def test_per_sample_gradients_with_torch_func():
    class PerSample(Stranger):
        def training_step(self, batch, batch_idx):
            def loss(parameters, x, y):
                return cross_entropy(torch.func.functional_call(self.net, parameters, x), y)

            parameters = dict(self.net.named_parameters())
            each = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0, 0))(parameters, *batch)
            return sum((each[name].mean(0).detach() * value).sum() for name, value in parameters.items())

    check(mlp(), ["2", "4"], data=batches(shape=(6,)), module=PerSample)


def test_a_model_that_has_already_run_compiled():
    class Compiled(Stranger):
        def __init__(self, net, optimizer):
            super().__init__(net, optimizer)
            self.run = torch.compile(lambda x: net(x), backend="aot_eager", fullgraph=torch.__version__ >= "2.14")
            self.run(batches(shape=(6,), dtype=torch.float64)[0][0])

        def forward(self, x):
            return self.run(x)

    check(mlp(), ["2", "4"], data=batches(shape=(6,)), module=Compiled)


@pytest.mark.parametrize("strategy", ["ddp_fork", "ddp_spawn"])
def test_two_processes(strategy):
    net, data = mlp().double(), batches(4, (6,), dtype=torch.float64)
    expected = copy.deepcopy(net)
    order = torch.randperm(4, generator=torch.Generator().manual_seed(0))  # DistributedSampler's
    literal.train(expected, ["2", "4"], [data[i] for i in order], [sgd(expected.parameters())], accumulate=2)
    model, callback = Stranger(net), BinarizeWeights()
    saver = TemplateCheckpoint("m.%.pt")
    trainer(callback, saver, devices=2, strategy=strategy, precision="64-true").fit(model, loader(data))
    assert is_binary(net[2].weight)
    with pytest.raises(RuntimeError, match="ddp_spawn.*checkpoint"):
        callback.restore(model)
    model.load_state_dict(torch.load("m.2.pt")["binarize_weights"]["real"], strict=False)
    torch.testing.assert_close(net.state_dict(), expected.state_dict())


@pytest.mark.parametrize("averaging_first", [True, False])
def test_ema_validates_and_ends_with_the_binary_average(averaging_first):
    net, data = mlp().double(), batches(shape=(6,), dtype=torch.float64)
    expected = copy.deepcopy(net)
    average = torch.optim.swa_utils.AveragedModel(expected, avg_fn=get_ema_avg_fn(0.5))
    literal.train(
        expected, ["2", "4"], data, [sgd(expected.parameters())], after_step=lambda: average.update_parameters(expected)
    )
    callbacks = [BinarizeWeights(), WeightAveraging(avg_fn=get_ema_avg_fn(0.5))]
    run = trainer(*callbacks[:: -1 if averaging_first else 1], precision="64-true")
    run.fit(Stranger(net), loader(data), loader(data[:1]))
    with literal.Literal(average.module, ["2", "4"]).binary():
        torch.testing.assert_close(net.state_dict(), average.module.state_dict())
        assert run.callback_metrics["val_loss"] == pytest.approx(cross_entropy(average(data[0][0]), data[0][1]).item())


def test_swa_averages_real_weights():
    model, callback, swa = Stranger(mlp()), BinarizeWeights(), StochasticWeightAveraging(0.05, swa_epoch_start=1)
    trainer(callback, swa, max_epochs=3).fit(model, loader(batches(shape=(6,))))
    assert is_binary(model.net[2].weight)
    callback.restore(model)
    assert not is_binary(model.net[2].weight)
    assert_identical(model.net[2].weight.detach(), swa.state_dict()["average_model_state"]["net.2.weight"])


def test_lr_find_sees_binary_weights_and_changes_nothing():
    model, data = Stranger(mlp()), batches(shape=(6,))
    before = snapshot(model)
    with binarized(model):
        first_loss = cross_entropy(model(data[0][0]), data[0][1]).item()
    losses = []
    model.on_before_backward = lambda loss: losses.append(loss.item())
    Tuner(trainer(BinarizeWeights(), max_epochs=9)).lr_find(model, loader(data), num_training=3, update_attr=False)
    assert losses[0] == pytest.approx(first_loss, rel=1e-6)
    assert_identical(snapshot(model), before)


def test_layers_that_are_built_late():
    class Late(Stranger):
        def __init__(self, net, optimizer):
            super().__init__(nn.Identity(), optimizer)
            self.build = lambda: net

        def configure_model(self):
            self.net = self.build()

    check(module=Late)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_on_a_gpu(precision):
    model, callback = Stranger(), BinarizeWeights()
    trainer(callback, accelerator="gpu", precision=precision).fit(model, loader())
    assert is_binary(model.net[2].weight)
    callback.restore(model)
    assert not is_binary(model.net[2].weight)
