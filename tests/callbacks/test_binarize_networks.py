"""Other people's modules: several networks in one, copies of them, and the networks of timm and transformers."""

import copy
import io
import pickle
from itertools import pairwise

import pytest
import timm
import torch
import transformers
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.nn.functional import cross_entropy

from lightning_utils import BinarizeWeights, TemplateCheckpoint
from lightning_utils.binary import (
    BitNetQuantizer,
    Bop,
    LearnedScaleQuantizer,
    TernaryQuantizer,
    binarized,
    binary_layers,
    binary_parameter_groups,
    binary_summary,
    load_packed,
    save_packed,
)
from tests.helpers import Stranger, assert_identical, batches, is_binary, loader, sgd, snapshot, trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*no `val_dataloader`", "ignore:.*LeafSpec")
DATA = batches(shape=(6,))


def mlp(*sizes):
    sizes = sizes or (6, 8, 8, 8, 4)
    return nn.Sequential(*[m for pair in pairwise(sizes) for m in (nn.Linear(*pair), nn.Tanh())][:-1])


def binary_names(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear) and is_binary(layer.weight)]


def fit(model, *callbacks, **options):
    run = trainer(*callbacks or [BinarizeWeights()], **options)
    run.fit(model, loader(DATA), loader(DATA))
    return run


class Student(Stranger):
    def __init__(self, teacher, optimized):
        super().__init__(mlp())
        self.teacher, self.optimized = teacher, optimized

    def training_step(self, batch, batch_idx):
        return cross_entropy(self(batch[0]), self.teacher(batch[0]).detach()[:, :4].softmax(1))

    def configure_optimizers(self):
        return sgd(self.optimized(self))


@pytest.mark.parametrize(
    ("teacher", "optimized"),
    [
        (lambda: mlp(6, 9, 9, 5), lambda module: module.net.parameters()),
        (lambda: mlp(6, 9, 9, 5), lambda module: binary_parameter_groups(module.net)),
        (lambda: mlp(6, 9, 9, 5).requires_grad_(False), nn.Module.parameters),
        (lambda: mlp(6, 9, 9, 4).eval(), nn.Module.parameters),
    ],
    ids=["in no optimizer", "groups", "frozen", "in eval mode"],
)
def test_a_teacher_stays_as_it_is(teacher, optimized):
    model = Student(teacher(), optimized)
    before, logged = snapshot(model.teacher), fit(model).callback_metrics["val_loss"]
    assert_identical(snapshot(model.teacher), before)
    assert binary_names(model) == ["net.2", "net.4"]
    assert trainer().validate(model, loader(DATA), verbose=False)[0]["val_loss"] == logged


@pytest.mark.parametrize("outputs", [4, 5])
def test_a_teacher_that_shows_only_by_its_lack_of_gradients(outputs):
    model = Student(mlp(6, 9, 9, outputs), nn.Module.parameters)
    before = snapshot(model.teacher)
    with pytest.raises(ValueError, match="called but get no gradient.*teacher.2.*`layers`"):
        fit(model)
    assert_identical(snapshot(model.teacher), before)
    assert (binary_names(model), model.trainer.global_step) == ([], 0)
    fit(model, BinarizeWeights(layers=["net.[24]"]))
    assert_identical(snapshot(model.teacher), before)


def test_bop_leaves_a_teacher_without_gradients_as_it_was():
    model = Student(mlp(6, 9, 9, 5).insert(3, nn.LayerNorm(9)), None)
    model.configure_optimizers, before = lambda: Bop(binary_parameter_groups(model)), snapshot(model.teacher)
    with pytest.raises(ValueError, match=r"get no gradient.*teacher.0"):
        fit(model)
    assert_identical(snapshot(model.teacher), before)


def test_a_backbone_that_joins_the_optimizer_later_is_named():
    def join(run, module):
        run.optimizers[0].add_param_group({"params": list(module.net[:3].parameters())})

    model = Stranger(mlp(6, 8, 8, 8, 8, 4))
    model.make_optimizer = lambda _: sgd(model.net[3:].parameters())
    with pytest.warns(UserWarning, match="began to train after.*real: net.2. "):
        fit(model, BinarizeWeights(), LambdaCallback(on_validation_end=join))


def test_a_backbone_that_gets_gradients_only_later_must_be_named():
    class WarmUp(Stranger):
        def __init__(self):
            super().__init__(mlp(6, 8, 8, 8))
            self.head = mlp(8, 8, 4)

        def forward(self, x):
            with torch.set_grad_enabled(self.global_step > 1):
                features = self.net(x)
            return self.head(features)

    with pytest.raises(ValueError, match="get no gradient"):
        fit(WarmUp())
    fit(model := WarmUp(), BinarizeWeights(layers=["net.[24]", "head.0"]))
    assert binary_names(model) == ["net.2", "net.4", "head.0"]


class Two(Stranger):
    def __init__(self, first, second):
        super().__init__(first)
        self.other = second

    def forward(self, x):
        return self.net(x) + self.other(x)


def test_the_parts_of_one_network_stay_one():
    class Parts(Two):
        def forward(self, x):
            return self.other(self.net(x))

    fit(model := Parts(mlp(6, 8, 6), mlp(6, 8, 4)))
    assert binary_names(model) == ["net.2", "other.0"]


def test_networks_side_by_side_each_keep_their_first_and_last():
    fit(model := Two(mlp(), mlp(6, 9, 9, 4)))
    assert binary_names(model) == ["net.2", "net.4", "other.2"]
    with pytest.warns(UserWarning, match=r"several networks \(net, other\)"):
        trainer(BinarizeWeights()).validate(Two(mlp(), mlp()), loader(DATA), verbose=False)


@pytest.mark.parametrize("grouped", [False, True])
def test_a_gan_that_trains_its_networks_in_turns(grouped):
    class GAN(LightningModule):
        def __init__(self):
            super().__init__()
            self.embed = nn.Identity() if grouped else nn.Linear(6, 6)
            self.generator, self.critic, self.automatic_optimization = mlp(6, 8, 8, 6), mlp(6, 8, 8, 1), False

        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers()[1 - batch_idx % 2]
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(self.critic(self.generator(self.embed(batch[0]))).mean())
                optimizer.step()

        def configure_optimizers(self):
            parts = nn.Sequential(self.embed, self.generator), self.critic
            return [sgd(binary_parameter_groups(part) if grouped else part.parameters()) for part in parts]

    trainer(BinarizeWeights(quantizer=LearnedScaleQuantizer())).fit(model := GAN(), loader(DATA))
    assert binary_names(model) == ["generator.0"] * (not grouped) + ["generator.2", "critic.2"]


class OwnAverage(Stranger):
    def __init__(self):
        super().__init__(mlp())
        self.ema = copy.deepcopy(self.net).requires_grad_(False)

    def on_train_batch_end(self, *args):
        for average, parameter in zip(self.ema.parameters(), self.net.parameters(), strict=True):
            average.lerp_(parameter.detach(), 0.5)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", cross_entropy(self.ema(batch[0]), batch[1]))


def test_an_average_that_is_validated_in_float_is_refused():
    with pytest.raises(ValueError, match="validation used none of the selected layers.*val_loss.*`layers`"):
        fit(OwnAverage(), num_sanity_val_steps=1)
    logged = fit(model := OwnAverage(), BinarizeWeights(layers=["*.[24]"])).callback_metrics["val_loss"]
    assert binary_names(model) == ["net.2", "net.4", "ema.2", "ema.4"]
    assert trainer().validate(model, loader(DATA), verbose=False)[0]["val_loss"] == logged


def test_an_average_that_is_made_late_or_from_baked_weights():
    model = OwnAverage()
    del model.ema
    model.on_fit_start = lambda: setattr(model, "ema", copy.deepcopy(model.net).requires_grad_(False))
    with pytest.raises(ValueError, match="use Lightning's WeightAveraging"):
        fit(model, BinarizeWeights(quantizer=LearnedScaleQuantizer()))
    del model.on_fit_start
    model.ema.load_state_dict(model.net.state_dict())
    with pytest.warns(UserWarning, match="already binary"):
        logged = fit(model, BinarizeWeights(layers=["*.[24]"])).callback_metrics["val_loss"]
    assert binary_names(model) == ["net.2", "net.4", "ema.2", "ema.4"]
    assert trainer().validate(model, loader(DATA), verbose=False)[0]["val_loss"] == logged


def test_a_new_callback_leaves_the_teacher_of_a_baked_student_alone():
    model = Student(mlp(6, 9, 9, 5), lambda module: module.net.parameters())
    logged = fit(model).callback_metrics["val_loss"]
    with pytest.warns(UserWarning, match="scored as it is, with real weights in net.6, teacher.0"):
        assert trainer(BinarizeWeights()).validate(model, loader(DATA), verbose=False)[0]["val_loss"] == logged


@pytest.mark.parametrize("quantizer", [LearnedScaleQuantizer(), BitNetQuantizer()], ids=str)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_nothing_of_ours_and_computes_the_same(quantizer, duplicate):
    def keep(run, module):
        copies.append(duplicate(module))
        assert b"lightning_utils" not in pickle.dumps(module)

    encoder = nn.TransformerEncoderLayer(6, 2, 6, dropout=0.0, batch_first=True)
    encoder.linear2.weight = encoder.linear1.weight
    net = nn.Sequential(nn.Linear(6, 6), nn.Unflatten(1, (1, 6)), encoder, nn.Flatten(), nn.Linear(6, 4))
    copies, model = [], Stranger(net)
    attributes = [set(vars(module)) for module in net.modules()]
    fit(model, BinarizeWeights(quantizer=quantizer), LambdaCallback(on_train_end=keep))
    assert_identical(snapshot(copies[0]), snapshot(model))
    assert copies[0].net[2].linear1.weight is copies[0].net[2].linear2.weight
    for each in (net, copies[0].net):
        assert [set(vars(module)) for module in each.modules()] == attributes
        assert each[2].activation_relu_or_gelu == 1


def test_a_network_among_the_hyperparameters_trains_on_in_float():
    class NetInHparams(Stranger):
        def __init__(self, net):
            super().__init__(net)
            self.save_hyperparameters(logger=False)

    fit(NetInHparams(mlp()), BinarizeWeights(), TemplateCheckpoint("%.pt"))
    loaded = NetInHparams.load_from_checkpoint("5.pt", weights_only=False)
    assert binary_names(loaded) == ["net.2", "net.4"]
    trainer().fit(loaded, loader(DATA))
    assert not binary_names(loaded)


def test_helpers_follow_the_running_callback():
    def look(run, module):
        seen.update(layers=list(binary_layers(module.net)), own=list(binary_layers(module.net, exclude="2")))
        seen["bits"] = [row.weight_bits for row in binary_summary(module, DATA[0][0]).rows]
        save_packed(module, "during.safetensors")
        with binarized(module):
            torch.save(module.state_dict(), seen.setdefault("file", io.BytesIO()))
            seen["scores"] = module(DATA[0][0])

    seen, model = {}, Stranger(mlp())
    model.make_optimizer = lambda _: sgd(binary_parameter_groups(model))
    callback = BinarizeWeights(quantizer=BitNetQuantizer(), exclude="net.4", binary_last=True)
    run = fit(model, callback, LambdaCallback(on_validation_end=look))
    assert [id(p) for p in run.optimizers[0].param_groups[1]["params"]] == [id(model.net[i].weight) for i in (2, 6)]
    assert (seen["layers"], seen["own"], seen["bits"]) == (["2", "6"], ["4"], [32, 2, 32, 2])
    assert_identical(seen["scores"], model(DATA[0][0]).detach())
    assert_identical(torch.load(io.BytesIO(seen["file"].getvalue())), model.state_dict())
    load_packed(loaded := Stranger(mlp()), "during.safetensors")
    assert_identical(snapshot(loaded), snapshot(model))
    assert list(binary_layers(model.net)) == ["2", "4"]


def test_a_binary_group_that_is_not_the_selection_is_named():
    model = Stranger(mlp())
    model.make_optimizer = lambda _: sgd(binary_parameter_groups(model, binary_last=True))
    with pytest.warns(UserWarning, match="differ in net.6"):
        fit(model)


@pytest.mark.parametrize(
    ("name", "options", "count"),
    [("resnet10t", {}, 13), ("vit_tiny_patch16_224", {"img_size": 32, "depth": 2}, 8), ("test_convnext", {}, 30)],
)
def test_timm(name, options, count):
    def build():
        return Stranger(timm.create_model(name, num_classes=4, **options), lambda p: torch.optim.SGD(p, lr=1e-3))

    model, loaded, data = build(), build(), batches(2, (3, 32, 32), 4)
    run = trainer(BinarizeWeights(quantizer=TernaryQuantizer()))
    run.fit(model, loader(data), loader(data))
    assert len(save_packed(model, "m").ternary) == count
    load_packed(loaded, "m")
    assert trainer().validate(loaded, loader(data), verbose=False)[0]["val_loss"] == run.callback_metrics["val_loss"]


def test_gpt2_trains_as_its_twin_with_linear_layers():
    class Language(Stranger):
        def training_step(self, batch, batch_idx):
            return self.net(batch, labels=batch).loss

    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    sizes = {"vocab_size": 11, "n_positions": 5, "n_embd": 8, "n_layer": 2, "n_head": 2}
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **no_dropout)).double()
    twin, blank, data = copy.deepcopy(gpt2), copy.deepcopy(gpt2), list(torch.randint(11, (3, 2, 5)))
    names = [name for name, layer in gpt2.named_modules() if isinstance(layer, transformers.Conv1D)]
    for name in names:
        old = twin.get_submodule(name)
        new = nn.Linear(*old.weight.shape)
        new.weight, new.bias = nn.Parameter(old.weight.data.T.contiguous()), old.bias
        twin.set_submodule(name, new)
    for net in (gpt2, twin):
        trainer(BinarizeWeights(), precision="64-true").fit(Language(net), loader(data))
    for name in names:
        torch.testing.assert_close(gpt2.get_submodule(name).weight.T, twin.get_submodule(name).weight)
    assert save_packed(gpt2, "m").binary == [f"{name}.weight" for name in names[1:]]
    load_packed(blank, "m")
    assert_identical(snapshot(blank), snapshot(gpt2))
    assert [row.name for row in binary_summary(gpt2, data[0]).rows if row.weight_bits == 1] == names[1:]
