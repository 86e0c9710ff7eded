"""What every quantizer gets: the built-in ones, a user's function and a user's class, for weights and inputs."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, WeightAveraging
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.swa_utils import get_ema_avg_fn

from lightning_utils import BinarizeWeights, ImageClassifier, Quantize, TemplateCheckpoint, TensorDataModule, load_model
from lightning_utils.binary import QuantizedTraining, load_packed, save_packed
from lightning_utils.checkpoints import load_weights
from lightning_utils.cli import main
from tests.helpers import TWO_RANKS, Stranger, assert_identical, batches, loader, sgd, snapshot, trainer
from tests.methods import METHODS, WITH_INPUTS, Loop

NAMES = ["2", "5"]
# None of this may come with a warning of ours.


class Rule:
    def __init__(self, name):
        self.name, self.has_inputs = name, name in WITH_INPUTS
        self.make, *self.literals = (METHODS | WITH_INPUTS)[name]

    def options(self):
        return self.make() if self.has_inputs else {"quantizer": self.make()}

    def callback(self, **options):
        return (Quantize if self.has_inputs else BinarizeWeights)(**self.options(), **options)

    def loop(self, net):
        return Loop(net, NAMES, self.literals[0], sgd, *self.literals[1:])


@pytest.fixture(params=[*METHODS, *WITH_INPUTS])
def method(request):
    return Rule(request.param)


def assert_computes_as(net, loop):
    torch.testing.assert_close(parameters(net), loop.baked())
    x = batches(1, size=32, dtype=net[0].weight.dtype)[0][0].flip(-1)
    torch.testing.assert_close(net(x), loop.scores(x))


def network():
    """Without BatchNorm, whose statistics would differ between two processes and one."""
    layers = nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 5, 3), nn.Tanh(), nn.Flatten(), nn.Linear(20, 8), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(8, 4))


def parameters(net):
    return {name: value.detach() for name, value in net.named_parameters()}


def ema():
    return WeightAveraging(avg_fn=get_ema_avg_fn(0.5))


def check(method, *callbacks, module=Stranger, loop=None, count=5, order=1, **options):
    options.setdefault("precision", "64-true")
    dtype = torch.float64 if options["precision"] == "64-true" else torch.float32
    net, data = network().to(dtype), batches(count, dtype=dtype)
    expected = method.loop(net).train(data, **(loop or {}))
    model, callback = module(net), method.callback()
    keys = list(model.state_dict())
    trainer(*[callback, *callbacks][::order], **options).fit(model, loader(data), loader(data[:1]))
    assert (list(model.state_dict()) == keys) != method.has_inputs
    assert_computes_as(net, expected)
    callback.restore(model)
    torch.testing.assert_close(parameters(net), expected.real())


def test_accumulation_with_a_short_last_window(method):
    check(method, loop={"accumulate": 2}, accumulate_grad_batches=2, val_check_interval=1)


def test_clipping(method):
    check(method, loop={"clip": 0.05}, gradient_clip_val=0.05)


def test_mixed_precision(method):
    def loss(net, x, y):
        with torch.autocast("cpu", torch.bfloat16):
            return cross_entropy(net(x), y)

    check(method, precision="bf16-mixed", loop={"loss": loss}, count=2)


def test_manual_optimization_that_zeroes_the_module(method):
    class Manual(Stranger):
        def __init__(self, net):
            super().__init__(net)
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.manual_backward(5 * loss, retain_graph=True)  # to be thrown away, as in a GAN
            self.net.zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()

    check(method, module=Manual)


def test_compiled(method):
    if method.name == "class" and torch.__version__ < "2.14":
        pytest.skip("torch 2.9 loses a compiled change of any buffer that is a single float64")

    class Compiled(Stranger):
        def __init__(self, net):
            super().__init__(net)
            # With `fullgraph`, a graph for each value of `progress` would be an error.
            self.run = torch.compile(lambda x: net(x), backend="aot_eager", fullgraph=torch.__version__ >= "2.14")

        def training_step(self, batch, batch_idx):
            return cross_entropy(self.run(batch[0]), batch[1])

    torch.compiler.reset()
    check(method, module=Compiled, count=12)


@pytest.mark.parametrize("order", [1, -1])
def test_weight_averaging(method, order):
    check(method, ema(), order=order, loop={"ema": 0.5})


def test_two_processes(method):
    net, data = network().double(), batches(8, dtype=torch.float64)
    order = torch.randperm(8, generator=torch.Generator().manual_seed(0))  # DistributedSampler's
    expected = method.loop(net).train([data[i] for i in order], accumulate=2, ranks=2, clip=0.1)
    model, callbacks = Stranger(net), [method.callback(), TemplateCheckpoint("m.%.pt")]
    options = {"precision": "64-true", "accumulate_grad_batches": 2, "gradient_clip_val": 0.1}
    trainer(*callbacks, **TWO_RANKS, **options).fit(model, loader(data))
    assert_computes_as(net, expected)
    model.load_state_dict(torch.load("m.2.pt")["binarize_weights"]["real"], strict=False)
    torch.testing.assert_close(parameters(net), expected.real())


def test_a_plain_loop_that_resumes(method):
    net, data = network().double(), batches(4, dtype=torch.float64)
    expected = method.loop(net).train(data)
    for part in (data[:2], data[2:]):
        net = net if part[0] is data[0] else network().double()
        optimizer = sgd(net.parameters())
        with QuantizedTraining(net, optimizer, **method.options(), total_steps=4) as training:
            if part[0] is not data[0]:
                saved = torch.load("saved.pt")
                optimizer.load_state_dict(saved["optimizer"])
                training.load_state_dict(saved)
            for x, y in part:
                training.project()
                optimizer.zero_grad()
                cross_entropy(net(x), y).backward()
                optimizer.step()
            torch.save({**training.state_dict(), "optimizer": optimizer.state_dict()}, "saved.pt")
    assert_computes_as(net, expected)
    assert_identical(torch.load("saved.pt")["state_dict"], net.state_dict())
    training.restore()
    torch.testing.assert_close(parameters(net), expected.real())


def images():
    x, y = batches(1, size=40)[0]
    return TensorDataModule(x, y, val_split=8, test_split=8, batch_size=8)


def classifier():
    return ImageClassifier(network(), 4, optimizer=partial(torch.optim.Adam, lr=0.02))


@pytest.mark.parametrize("case", ["plain", "averaging", "start"])
def test_a_resumed_run_ends_as_the_unbroken_one(method, case):
    def run(folder, ckpt_path=None):
        model, callback = classifier(), method.callback(start=0.5 * (case == "start"))
        saver = TemplateCheckpoint(f"{folder}/%.pt", every_n_train_steps=1)
        trainer(callback, saver, *[ema()] * (case == "averaging"), max_epochs=3).fit(
            model, images(), ckpt_path=ckpt_path
        )
        baked = snapshot(model)
        callback.restore(model)
        return baked, snapshot(model)

    unbroken = run("whole")
    for step in (2, 6):
        assert_identical(run(f"from{step}", f"whole/{step}.pt"), unbroken)


def val_loss(model, *callbacks, **options):
    return trainer(*callbacks).validate(model, images(), verbose=False, **options)[0]["val_loss"]


@pytest.mark.parametrize("averaging", [False, True])
def test_every_way_of_scoring_gives_what_was_validated(method, averaging):
    def callback():
        return method.callback()

    def keep(run, module):
        logged.append(run.callback_metrics["val_loss"].item())
        copies.append(copy.deepcopy(module.net))
        torch.save(module.state_dict(), f"state{len(logged)}.pt")

    logged, copies, model, same = [], [], classifier(), callback()
    others = [TemplateCheckpoint("%.pt"), LambdaCallback(on_validation_end=keep), *[ema()] * averaging]
    run = trainer(same, *others, max_epochs=2)
    run.fit(model, images())
    first, last = logged
    assert first != last
    assert run.validate(model, images(), verbose=False)[0]["val_loss"] == last
    assert val_loss(model) == val_loss(model, same) == val_loss(model, callback()) == last
    run.save_checkpoint("after.pt")
    is_own = method.name == "own inputs"
    with pytest.raises(ValueError, match="input of 'net.2'.*integer_levels") if is_own else nullcontext():
        save_packed(model, "last.safetensors")
    if not is_own:
        main(["export", "3.pt", "first.safetensors"])

    for path, packed, score in (("3.pt", "first", first), ("6.pt", "last", last), ("after.pt", "last", last)):
        assert val_loss(classifier(), callback(), ckpt_path=path) == score
        if is_own:
            with pytest.raises(ValueError, match="input of 'net.2'.*class of the user's.*ckpt_path"):
                load_weights(classifier(), path)
            continue
        assert val_loss(classifier(), ckpt_path=path) == val_loss(load_model(path, net=network())) == score
        loaded, unpacked = ImageClassifier.load_from_checkpoint(path, net=network()), classifier()
        assert val_loss(loaded) == val_loss(loaded, callback()) == score
        load_packed(unpacked, f"{packed}.safetensors")
        assert val_loss(unpacked) == score
    if not averaging:
        assert val_loss(ImageClassifier(copies[0], 4)) == first
        load_weights(model, "state1.pt")
        assert val_loss(model) == first


@pytest.mark.parametrize("method", [Rule(name) for name in (*METHODS, "2 / 4")], ids=lambda rule: rule.name)
def test_real_weights_that_are_kept_score_what_was_validated(method):
    def callback():
        return method.callback(keep_real=True)

    model, same = classifier(), callback()
    run = trainer(same, TemplateCheckpoint("%.pt"))
    run.fit(model, images())
    logged, real = run.callback_metrics["val_loss"].item(), snapshot(model)
    assert val_loss(model, same) == val_loss(classifier(), callback(), ckpt_path="3.pt") == logged != val_loss(model)
    same.bake(model)
    assert val_loss(model) == logged
    report = save_packed(model, "m")
    assert list(report.bits) == ["net.2.weight", "net.5.weight"]
    same.restore(model)
    assert_identical(snapshot(model), real)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_on_a_gpu(method, precision):
    model, options = classifier(), {"accelerator": "gpu", "precision": precision}
    run = trainer(method.callback(), ema(), **options)
    run.fit(model, images())
    logged = run.callback_metrics["val_loss"].item()
    assert trainer(**options).validate(model, images(), verbose=False)[0]["val_loss"] == pytest.approx(logged)
