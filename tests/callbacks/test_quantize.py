"""`Quantize`: its rules by layer, its inputs, strangers' networks, and every route to the validated network."""

import copy
import logging
import sys
from functools import partial
from pathlib import Path

import pytest
import schedulefree
import timm.optim
import torch
import torchvision
import transformers
from lightning.fabric import Fabric
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint, WeightAveraging
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import lightning_utils as lu
from lightning_utils import BinarizeWeights, Quantize, TemplateCheckpoint, binary
from lightning_utils.attacks import FGSM
from lightning_utils.binary import QuantizedTraining, layer_quantizers, load_packed, quantized_weights, save_packed
from lightning_utils.checkpoints import load_weights
from lightning_utils.cli import main
from tests.helpers import TWO_RANKS, Stranger, assert_identical, batches, loader, sgd, small_net, snapshot, trainer
from tests.methods import Clipped

pytestmark = pytest.mark.filterwarnings("ignore:.*no `val_dataloader`", "ignore:.*LeafSpec")
X = batches(1, size=16)[0][0].flip(-1)


def fit(*callbacks, model=None, data=None, ckpt_path=None, **options):
    model, run = model or Stranger(), trainer(*callbacks, **options)
    run.fit(model, loader(data), loader(data), ckpt_path=ckpt_path)
    return model, run


def val_loss(model, *callbacks, data=None, **options):
    return trainer(*callbacks).validate(model, loader(data), verbose=False, **options)[0]["val_loss"]


def bits_of(model):
    return {x.name: (x.weight_bits, x.input_bits) for x in binary.binary_summary(model, X).rows if x.weight_bits}


@pytest.fixture
def printed(caplog):
    (logger := logging.getLogger("lightning.pytorch")).addHandler(caplog.handler)
    yield lambda: caplog.text
    logger.removeHandler(caplog.handler)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"weights": 3}, [(32, 32), (3, 32), (3, 32), (32, 32)]),
        ({"activations": 5}, [(32, 32), (32, 5), (32, 5), (32, 32)]),
        ({"weights": {"net.0": 8, "*": 2}, "activations": 2}, [(8, 2), (2, 2), (2, 2), (32, 32)]),
        ({"weights": {"net.7": None, "net": 4, "net.2": 8}}, [(32, 32), (4, 32), (32, 32), (32, 32)]),
        ({"weights": {"*.2": 6}, "activations": {"net.9": 7}}, [(32, 32), (6, 32), (32, 32), (32, 7)]),
        ({"weights": 4, "binary_last": True, "exclude": "net.2"}, [(32, 32), (32, 32), (4, 32), (4, 32)]),
        (
            {"weights": binary.ReCUQuantizer(), "activations": binary.BinaryActivation()},
            [(32, 32), (1, 1), (1, 1), (32, 32)],
        ),
    ],
)
def test_rules_by_layer(options, expected):
    during = LambdaCallback(on_train_end=lambda _, module: seen.update(bits_of(module)))
    seen = {}
    model, _ = fit(Quantize(**options), during, TemplateCheckpoint("%.pt"), max_steps=2)
    assert list(bits_of(model).values()) == list(seen.values()) == expected
    scheme = torch.load("2.pt")["description"]["scheme"]
    stated = {
        name: tuple((layer[x] or {"bits": 32})["bits"] for x in ("weights", "input")) for name, layer in scheme.items()
    }
    assert stated == {name: bits for name, bits in seen.items() if bits != (32, 32)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Pass `weights` or `activations`"),
        ({"weights": {"*": None}}, "Pass `weights` or `activations`"),
        ({"weights": 0}, "1 to 8 bits, got 0"),
        ({"activations": {"*": 16}}, "1 to 8 bits, got 16"),
        ({"weights": True}, "whole number"),
        ({"weights": 4.0}, "number of bits"),
        ({"activations": binary.IntegerQuantizer(4)}, "takes IntegerActivation"),
        ({"weights": {"net.conv*": 8, "*": 4}}, "`weights` names 'net.conv\\*', which matches no module"),
        ({"activations": {"*.9": 8, "*": 4}}, "'\\*.9', which holds no selected layer"),
        ({"activations": 1, "layers": "net.0"}, r"input of 'net.0' is never negative.*all \+1"),
    ],
)
def test_what_is_refused_leaves_the_model_as_it_was(options, message):
    before = snapshot((model := Stranger()).net[:3])
    with pytest.raises(ValueError, match=message):
        fit(Quantize(**options), model=model)
    assert_identical(snapshot(model.net[:3]), before)
    assert type(model.net[2]) is nn.Conv2d


def test_a_networks_own_sign_after_a_relu_is_refused():
    model = Stranger(small_net().insert(2, nn.ReLU()).insert(3, binary.BinaryActivation()))
    before = snapshot(model)
    with pytest.raises(ValueError, match=r"input of 'net.3' is never negative"):
        fit(BinarizeWeights(), model=model)
    assert_identical(snapshot(model), before)


def test_two_callbacks_are_refused():
    with pytest.raises(ValueError, match="takes one Quantize or BinarizeWeights"):
        fit(Quantize(activations=4), BinarizeWeights())


@pytest.mark.parametrize("start", [0, 0.4])
def test_steps_are_calibrated_on_the_first_quantized_training_batch_alone(start):
    class Noting(Clipped):
        def setup(self, x):
            seen.append((self.name, x.clone()))
            super().setup(x)

    seen, data = [], batches()
    model = lu.ImageClassifier(small_net(), 4, attack=lambda net, x, y: FGSM()(net, x, y) * 0 + x)
    run = trainer(Quantize(activations={"net.0": Noting()}, start=start), num_sanity_val_steps=1, val_check_interval=1)
    run.fit(model, loader(data), loader([(X, torch.arange(16) % 4)]))
    assert [name for name, _ in seen] == ["net.0"]
    assert_identical(seen[0][1], data[2 if start else 0][0])


def test_evaluation_never_calibrates():
    with pytest.raises(ValueError, match="no calibrated steps.*quantize"):
        val_loss(Stranger(), Quantize(activations=4))
    with pytest.raises(ValueError, match="fixed at 4 bits"):
        val_loss(fit(Quantize(activations=4))[0], Quantize(activations=2))


def test_the_tuner_sees_quantized_inputs_and_changes_nothing():
    model, seen = Stranger(), []
    twin, run = copy.deepcopy(model), trainer(Quantize(weights=4, activations=2))
    model.on_after_backward = lambda: seen.append(layer_quantizers(model, inputs=True)["net.2"].step.item())
    Tuner(run).lr_find(model, loader(), num_training=3, update_attr=False)
    assert seen[0] != 1
    run.fit(model, loader())
    trainer(Quantize(weights=4, activations=2)).fit(twin, loader())
    assert_identical(snapshot(model), snapshot(twin))


def test_ranks_that_call_other_layers_get_the_same_steps():
    class Routed(Stranger):
        def __init__(self):
            super().__init__(nn.ModuleList(nn.Linear(108, 4) for _ in range(3)))

        def training_step(self, batch, batch_idx):
            return functional.cross_entropy(self.net[self.global_rank](batch[0].flatten(1)), batch[1])

        def on_train_end(self):
            torch.save(self.state_dict(), f"{self.global_rank}.pt")

    options = {**TWO_RANKS, "strategy": "ddp_fork_find_unused_parameters_true"}
    trainer(Quantize(weights=4, activations=Clipped(), layers="net"), **options).fit(model := Routed(), loader())
    assert_identical(torch.load("0.pt"), torch.load("1.pt"))
    assert_identical(torch.load("0.pt"), model.state_dict())
    assert list(layer_quantizers(model, inputs=True)) == ["net.0", "net.1"]


def test_a_second_fit_goes_on_and_another_callback_keeps_the_inputs():
    once = Stranger(optimizer=partial(torch.optim.SGD, lr=0.1))
    twice, callback = copy.deepcopy(once), Quantize(weights=3, activations=3)
    fit(Quantize(weights=3, activations=3), model=once, max_epochs=2)
    for _ in range(2):
        fit(callback, model=twice.train())
    assert_identical(snapshot(twice), snapshot(once))
    callback.restore(twice)
    _, run = fit(BinarizeWeights(), WeightAveraging(), TemplateCheckpoint("%.pt"), model=twice.train())
    assert bits_of(twice)["net.2"] == (1, 3)
    assert val_loss(Stranger(), TemplateCheckpoint("%.pt"), ckpt_path="5.pt") == run.callback_metrics["val_loss"]


def test_a_class_that_states_its_levels_needs_none_of_its_code_to_load():
    class Stated(Clipped):
        def integer_levels(self):
            return range(-3, 4), self.limit / 3

    class Wrong(Clipped):
        def integer_levels(self):
            return range(4), self.limit / 3

    model, run = fit(Quantize(activations=Stated()))
    save_packed(model, "m")
    load_packed(loaded := Stranger(), "m")
    assert val_loss(loaded) == run.callback_metrics["val_loss"]
    assert bits_of(loaded)["net.7"] == (32, 3)
    with pytest.raises(ValueError, match="'net.2'.*does not give the nearest of its `integer_levels`"):
        fit(Quantize(activations=Wrong()))


def test_a_subclass_whose_forward_belies_the_levels_that_it_inherits():
    class Shifted(binary.IntegerQuantizer):
        def forward(self, weight):
            return super().forward(weight) * 0.9

    model, run = fit(Quantize(weights=Shifted(3)))
    assert save_packed(model, "m").bits == {"net.2.weight": 3, "net.7.weight": 3}
    assert val_loss(model) == run.callback_metrics["val_loss"]


class Language(Stranger):
    def forward(self, x):
        return self.net(x).logits[:, -1]


def gpt2():
    sizes = {"vocab_size": 4, "n_positions": 5, "n_embd": 8, "n_layer": 2, "n_head": 2, "bos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, eos_token_id=0))


def vit():
    nn.init.normal_((net := torchvision.models.VisionTransformer(32, 16, 2, 2, 8, 16, num_classes=4)).heads.head.weight)
    return net


STRANGERS = {
    "resnet": partial(torchvision.models.ResNet, torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], 4),
    "mobilenet": partial(torchvision.models.mobilenet_v3_small, num_classes=4, width_mult=0.25),
    "vit": vit,
    "swin": partial(torchvision.models.SwinTransformer, [4, 4], 8, [1, 2], [1, 2], [2, 2], num_classes=4),
    "timm": partial(timm.create_model, "test_convnext", num_classes=4),
    "gpt2": gpt2,
}


@pytest.mark.parametrize("name", STRANGERS)
def test_what_is_loaded_is_what_was_validated_in_strangers_networks(name, printed):
    def build():
        return (Language if name == "gpt2" else Stranger)(STRANGERS[name](), partial(torch.optim.Adam, lr=1e-4))

    data = [(torch.randint(4, (4, 5)) if name == "gpt2" else x, y) for x, y in batches(1, (3, 32, 32), 4)]
    model, run = fit(Quantize(weights=4, activations=4), TemplateCheckpoint("%.pt"), model=build(), data=data)
    logged, bits = run.callback_metrics["val_loss"], save_packed(model, "m").bits
    layers = [
        x for x in model.modules() if isinstance(x, nn.Conv2d | nn.Linear | nn.MultiheadAttention | transformers.Conv1D)
    ]
    assert list(bits.values()).count(4) == len(layers) - 2
    for load in (partial(load_packed, path="m"), partial(load_weights, path="1.pt")):
        load(loaded := build())
        assert val_loss(loaded, data=data) == logged
    assert val_loss(model, data=data) == logged
    only_read = {"vit": "encoder_layer_0.self_attention, ", "swin": "0.attn.qkv, "}.get(name)
    assert (only_read or "") in printed().partition("Real inputs, as the layer was only read")[2]
    assert ("Real inputs" in printed()) == bool(only_read)
    assert ("cannot be quantized: net.transformer.wpe.weight" in printed()) == (name == "gpt2")


def test_attention_trains_as_its_twin_with_linear_layers():
    class ByHand(nn.Module):
        def __init__(self, attention):
            super().__init__()
            self.qkv, self.out = nn.Linear(8, 24), nn.Linear(8, 8)
            self.qkv.load_state_dict({"weight": attention.in_proj_weight, "bias": attention.in_proj_bias})
            self.out.load_state_dict(attention.out_proj.state_dict())

        def forward(self, x, *_):
            return [self.out(functional.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1)))]

    class Attends(Stranger):
        def forward(self, x):
            return self.net(x, x, x)[0][:, 0, :4]

    attention, data = nn.MultiheadAttention(8, 1, batch_first=True), batches(shape=(3, 8), dtype=torch.float64)
    twin = ByHand(attention)
    for net in (attention, twin):
        fit(Quantize(weights=3, layers="net"), model=Attends(net), data=data, precision="64-true")
    torch.testing.assert_close(
        [attention.in_proj_weight, attention.out_proj.weight], [twin.qkv.weight, twin.out.weight]
    )


def test_an_encoder_with_a_padding_mask_does_not_go_round_its_inputs():
    class Masked(Stranger):
        def __init__(self):
            super().__init__(nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), 2))

        def forward(self, x):
            return self.net(x, src_key_padding_mask=(torch.arange(3) > 1).expand(len(x), 3))[:, 0, :4]

    model, run = fit(Quantize(weights=8, activations=2), model=Masked(), data=(data := batches(2, (3, 8))))
    save_packed(model, "m")
    load_packed(loaded := Masked(), "m")
    with_gradients = torch.stack([functional.cross_entropy(loaded.eval()(x), y) for x, y in data]).mean().item()
    assert val_loss(loaded, data=data) == run.callback_metrics["val_loss"] == pytest.approx(with_gradients)


class Tied(Stranger):
    """Layer 7 is called, and is read as a decoder's."""

    def forward(self, x):
        return self.decoded(self.net[:9](x))

    def decoded(self, hidden):
        return functional.linear(hidden, self.net[7].weight.T)[:, :4]


@pytest.mark.parametrize("outside_forward", [False, True])
def test_a_layer_that_is_called_and_read(outside_forward):
    class InItsSteps(Tied):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", functional.cross_entropy(self.decoded(self.net[:9](batch[0])), batch[1]))

    model, run = fit(BinarizeWeights(), model=InItsSteps() if outside_forward else Tied())
    assert val_loss(model) == run.callback_metrics["val_loss"]


def test_a_weight_that_is_only_read_outside_any_forward_is_refused():
    class Reads(Stranger):
        def training_step(self, batch, batch_idx):
            hidden = functional.linear(self.net[:7](batch[0]), self.weight())
            return functional.cross_entropy(self.net[8:](hidden), batch[1])

    model = Reads()
    model.weight = lambda: model.net[7].weight
    with pytest.raises(ValueError, match="net.7 get a gradient from outside.*quantized_weights"):
        fit(BinarizeWeights(), model=model)
    model.weight = lambda: quantized_weights(model)["net.7"]
    fit(BinarizeWeights(), model=model)


@pytest.mark.parametrize("way", ["quantized_weights", "binarized"])
def test_a_penalty_joins_the_loss(way):
    net = small_net()
    with QuantizedTraining(net, sgd(net.parameters()), weights=3) as training:
        training.project()
        quantizers = layer_quantizers(net)
        assert [(name, each.name) for name, each in quantizers.items()] == [("2", "2"), ("7", "7")]
        if way == "binarized":
            with binary.binarized(net):
                penalty = net[7].weight.pow(3).sum()
        else:
            penalty = quantized_weights(net)["7"].pow(3).sum()
        learned = [net[7].weight, quantizers["7"].growth]
        expected = torch.autograd.grad(quantizers["7"](net[7].weight).pow(3).sum(), learned)
        assert_identical(torch.autograd.grad(penalty, learned), expected)
    assert (layer_quantizers(net), list(quantized_weights(net))) == ({}, ["2", "7"])


def test_a_state_dict_that_is_swapped_out_and_back_loses_nothing():
    def swap(run, module):
        kept = copy.deepcopy(module.state_dict())
        module.load_state_dict({key: 0.5 * x if key.endswith(("weight", "step")) else x for key, x in kept.items()})
        module.load_state_dict(kept)

    plain, swapped = Stranger(), Stranger()
    swapped.load_state_dict(plain.state_dict())
    fit(Quantize(weights=2, activations=4), model=plain, max_epochs=2)
    fit(Quantize(weights=2, activations=4), LambdaCallback(on_validation_end=swap), model=swapped, max_epochs=2)
    assert_identical(snapshot(swapped), snapshot(plain))


def test_the_best_state_dict_loaded_back_at_the_end_is_the_result():
    kept = []
    keeper = LambdaCallback(
        on_validation_end=lambda _, module: kept.append(copy.deepcopy(module.state_dict())),
        on_fit_end=lambda _, module: module.load_state_dict(kept[0]),
    )
    model, _ = fit(Quantize(weights=8, activations=4), keeper, max_epochs=2)
    assert_identical(snapshot(model), kept[0])


def test_a_write_into_a_state_dict_is_refused():
    writer = LambdaCallback(on_train_batch_end=lambda _, module, *args: module.state_dict()["net.2.weight"].mul_(0.5))
    with pytest.raises(ValueError, match="'net.2' was changed in a `state_dict"):
        fit(BinarizeWeights(), writer)


def test_a_hook_that_moves_the_weights_as_the_fit_ends():
    class Averaged(Stranger):
        def on_fit_end(self):
            for parameter, value in zip(self.parameters(), first, strict=True):
                parameter.data.copy_(value)
            self.expected = self.eval()(X)

    model = Averaged()
    first = [parameter.detach().clone() for parameter in model.parameters()]
    fit(Quantize(weights=2), model=model)
    assert bits_of(model)["net.2"] == (2, 32)
    assert_identical(model(X), model.expected)


def test_a_strangers_schedule_free_optimizer_never_moves_baked_weights():
    class Switching(Stranger):
        def on_train_batch_start(self, *args):
            self.optimizers().train()

        def on_validation_start(self):
            self.trainer.optimizers[0].eval()

        def on_validation_end(self):
            self.trainer.optimizers[0].train()

    model, run = fit(Quantize(weights=1), model=Switching(optimizer=partial(schedulefree.SGDScheduleFree, lr=0.5)))
    logged = run.callback_metrics["val_loss"].item()
    for _ in range(2):
        assert run.validate(model, loader(), verbose=False)[0]["val_loss"] == pytest.approx(logged, rel=1e-5)
        assert bits_of(model)["net.2"] == (1, 32)


def test_our_classifiers_file_under_a_schedule_free_optimizer_is_what_was_validated():
    model = lu.ImageClassifier(small_net(), 4, optimizer=partial(schedulefree.AdamWScheduleFree, lr=0.05))
    _, run = fit(
        Quantize(weights=4, activations=4), ModelCheckpoint(".", "m", save_on_train_epoch_end=True), model=model
    )
    assert val_loss(lu.load_model("m.ckpt", net=small_net())) == run.callback_metrics["val_loss"]


def test_a_plain_loop_that_steps_on_after_baking():
    net, (x, y) = small_net(), batches()[0]
    optimizer = sgd(net.parameters())
    with QuantizedTraining(net, optimizer, weights=2) as training:
        training.project()
        functional.cross_entropy(net(x), y).backward()
        training.bake()
        optimizer.step()
    assert bits_of(net)["2"] == (2, 32)


@pytest.mark.parametrize("options", [{"patience": 1, "min_delta": 9}, {"stopping_threshold": 9}])
def test_early_stopping_waits_until_start(options):
    stopper = EarlyStopping("val_loss", **options)
    model, run = fit(stopper, Quantize(weights=1, start=0.5), max_epochs=6)
    assert run.global_step == (25 if "patience" in options else 20)
    assert (bits_of(model)["net.2"], "on_validation_end" in vars(stopper)) == ((1, 32), False)


def test_early_stopping_forgets_the_scores_of_an_earlier_float_run():
    stopper = EarlyStopping("val_loss", patience=9)
    stopper.best_score = torch.tensor(0.0)
    _, run = fit(stopper, Quantize(weights=1, start=0.5), max_epochs=2)
    assert stopper.best_score == run.callback_metrics["val_loss"] > 0


def test_one_bit_never_centres():
    model = Stranger(optimizer=partial(torch.optim.SGD, lr=0))
    weight = model.net[2].weight.data.add_(0.02).clone()
    fit(Quantize(weights=1), model=model)
    torch.testing.assert_close(model.net[2].weight.data, weight.sign() * weight.abs().mean((1, 2, 3), keepdim=True))


def test_what_is_printed_of_other_layers_is_true(printed):
    model, _ = fit(Quantize(weights=2, activations=4, layers="net.2"))
    model.net[2].requires_grad_(False)
    fit(Quantize(weights=4, layers="net.7"), model=model.train())
    assert "in: net.7\nReal weights in: net.0, net.9\nAlready quantized, and used as they are: net.2" in printed()
    assert "Inputs that were quantized already, in: net.2" in printed()


@pytest.mark.parametrize("wrapping", ["a quantizer", "a module", "a function"])
@pytest.mark.parametrize("optimizer", ["Fabric", "Lookahead"])
def test_progress_reaches_a_quantizer_however_it_or_the_optimizer_is_wrapped(wrapping, optimizer):
    class Noting(binary.BitNetQuantizer):
        def forward(self, weight):
            seen.extend([self.progress] * torch.is_grad_enabled())
            return super().forward(weight)

    class Holder(binary.Quantizer):
        def __init__(self):
            super().__init__()
            self.inner = Noting()

        def forward(self, weight):
            return self.inner(weight)

    seen, inner, net = [], Noting(), small_net()
    rule = {"a quantizer": Holder(), "a module": nn.Sequential(Noting()), "a function": lambda w: inner(w)}[wrapping]
    if optimizer == "Fabric":
        net, optimizer = Fabric(accelerator="cpu").setup(net, sgd(net.parameters()))
    else:
        optimizer = timm.optim.Lookahead(sgd(net.parameters()))
    with QuantizedTraining(net, optimizer, weights={"*2": rule}, activations=4, total_steps=4) as training:
        for x, y in batches(4):
            training.project()
            functional.cross_entropy(net(x), y).backward()
            optimizer.step()
    assert (seen, training.progress, inner.progress) == ([0, 0.25, 0.5, 0.75], 1, 0)


def test_a_quantizer_sees_only_the_calls_that_the_manual_names():
    class Noting(binary.BitNetQuantizer):
        def setup(self, weight):
            calls.append("setup")

        def project_(self, weight):
            calls.append("project")

        def forward(self, weight):
            latent = dict(model.named_parameters())["net.2.weight"]
            if "project" in calls:
                assert torch.equal(weight, latent)
            else:  # the check before the run
                torch.testing.assert_close(weight / weight.norm(), latent / latent.norm())
            calls.extend(["train"] * self.training)
            return super().forward(weight)

    calls, model = [], Stranger()
    fit(Quantize(weights={"net.2": Noting()}), TemplateCheckpoint("%.pt"), model=model)
    assert calls == ["setup"] + ["project", "train"] * 5


def test_saving_and_baking_after_a_run_make_no_collective_call(monkeypatch):
    callback = Quantize(weights=4, activations=4)
    model, run = fit(callback)
    monkeypatch.setattr("lightning_utils.binary.training.distributed.is_distributed", lambda: True)  # with no group
    run.save_checkpoint("after.pt")
    callback.restore(model)
    callback.bake(model)
    assert_identical(torch.load("after.pt")["state_dict"], model.state_dict())


def test_codes_that_change_are_logged():
    def look(run, module, optimizer):
        history.append((quantized_weights(module)["net.2"] / layer_quantizers(module)["net.2"].step).round())

    history, callbacks = [], (Quantize(weights=4, activations=4), lu.WeightStatistics(1))
    with pytest.warns(UserWarning, match="no logger"):
        logged = fit(*callbacks, LambdaCallback(on_before_optimizer_step=look))[1].callback_metrics
    changes = (history[-1] != history[-2]).float().mean()
    assert logged["code_changes/net.2.weight"] == changes > logged["sign_flips/net.2.weight"]
    assert logged["grad_mean/net.2.input_quantizer.growth"] > 0


def test_an_attack_gets_a_gradient_through_fixed_inputs_and_doubts_signs():
    (x, y), (model, _) = batches()[0], fit(Quantize(activations=4))
    assert (FGSM(0.1)(model, x, y) != x).float().mean() > 0.5
    with pytest.warns(UserWarning, match="binary activations"):
        FGSM(0.1)(fit(Quantize(activations=1))[0], x, y)


CONFIG = """
data: DigitsDataModule
model: {net: {class_path: ConvNet, init_args: {width: 4}}}
trainer:
  enable_progress_bar: false
  limit_train_batches: 2
  callbacks:
    - {class_path: TemplateCheckpoint, init_args: {template: m.%.pt}}
    - class_path: Quantize
      init_args:
        weights:
          net.features.0: 8
          net.head.*: null
          "*": {class_path: TernaryQuantizer, init_args: {threshold: 0.5}}
        activations: {net.features.0: null, "*": 4}
"""


def test_from_yaml_and_from_flags(monkeypatch, tmp_path):
    def bits(path):
        rows = binary.binary_summary(lu.load_model(path), torch.rand(1, 1, 8, 8)).rows
        return [(row.weight_bits, row.input_bits) for row in rows if row.weight_bits]

    monkeypatch.setattr(sys, "argv", ["pytest"])
    (tmp_path / "run.yaml").write_text(CONFIG)
    main(["fit", "--config=run.yaml", "--trainer.max_epochs=1"])
    saved = "--config=lightning_logs/version_0/config.yaml"
    main(["fit", saved, "--trainer.max_epochs=2", "--ckpt_path=last"])
    assert bits("m.4.pt")[:2] + bits("m.4.pt")[-2:] == [(8, 32), (2, 4), (32, 4), (32, 32)]
    with pytest.raises(ValueError, match="Quantize.activations was"):
        main(["fit", saved, "--trainer.max_epochs=3", "--ckpt_path=last", "--trainer.callbacks.activations=8"])
    main(["test", "--ckpt_path=m.4.pt", "--data=DigitsDataModule"])
    main(["export", "m.4.pt", "m.safetensors"])
    assert bits("m.safetensors") == bits("m.4.pt")
    flags = ["--trainer.callbacks+=Quantize", "--trainer.callbacks.weights", "4", "--trainer.callbacks.activations"]
    flags += ["BinaryActivation", "--trainer.callbacks.layers=net.features.0", "--trainer.default_root_dir=flags"]
    main(["fit", "--data=DigitsDataModule", "--model.net=ConvNet", "--trainer.max_steps=1", *flags])
    assert bits(next(tmp_path.glob("flags/**/*.ckpt")))[:2] == [(4, 1), (32, 32)]


@pytest.mark.parametrize(
    "rule",
    ["torch.nn.Hardtanh", "tests.methods.halved_signs", "{net.features.4: tests.methods.halved_signs, net.head: null}"],
)
def test_a_saved_config_holds_any_rule(rule, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["pytest"])
    flags = ["--trainer.callbacks+=Quantize", f"--trainer.callbacks.activations={rule}", "--trainer.max_steps=1"]
    main(["fit", "--data=DigitsDataModule", "--model.net=ConvNet", "--model.net.width=4", *flags])
    main(["fit", "--config=lightning_logs/version_0/config.yaml"])
    first, second = (torch.load(path)["state_dict"] for path in Path().glob("**/*.ckpt"))
    assert_identical(first, second)
    assert "net.features.4.input_quantizer.is_own" in first


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_nothing(reentrant):
    class Recomputed(Tied):
        def forward(self, x):
            return checkpoint(lambda x: self.decoded(self.net[1:9](x)), self.net[0](x), use_reentrant=reentrant)

    plain, recomputed = Tied(), Recomputed()
    recomputed.load_state_dict(plain.state_dict())
    for model in (plain, recomputed):
        model.net[3] = nn.Identity()  # BatchNorm would count each batch twice
        trainer(Quantize(weights=2, activations=4), precision="64-true").fit(model, loader())
    torch.testing.assert_close(snapshot(recomputed), snapshot(plain))


def test_the_trainer_that_averaged_scores_its_quantized_inputs():
    model, run = fit(Quantize(weights=4, activations=4), WeightAveraging(), TemplateCheckpoint("%.pt"))
    logged, validated = run.callback_metrics["val_loss"].item(), snapshot(model)
    for ckpt_path in (None, "last"):
        assert run.validate(model, loader(), ckpt_path=ckpt_path, verbose=False)[0]["val_loss"] == logged
        assert_identical(snapshot(model), validated)


@pytest.mark.parametrize("options", [{"activations": 4, "start": 0.7}, {"weights": 4}, None])
def test_an_averaged_run_from_a_network_with_inputs_resumes_into_a_plain_one(options):
    def run(model, folder, ckpt_path=None):
        callbacks = [
            WeightAveraging(),
            TemplateCheckpoint(f"{folder}/%.pt"),
            *([Quantize(**options)] if options else []),
        ]
        return snapshot(fit(*callbacks, model=model, ckpt_path=ckpt_path, max_epochs=2)[0])

    unbroken = run(binary.quantize(Stranger(), batches(), activations=8, verbose=False).train(), "whole")
    assert_identical(run(Stranger(), "resumed", "whole/5.pt"), unbroken)


def test_a_layer_with_two_names_resumes():
    def run(folder, ckpt_path=None):
        model = Stranger()
        model.features = model.net[:3]
        saver = TemplateCheckpoint(f"{folder}/%.pt")
        return snapshot(fit(Quantize(activations=4), saver, model=model, ckpt_path=ckpt_path, max_epochs=2)[0])

    assert_identical(run("whole"), run("resumed", "whole/5.pt"))


def test_a_step_that_switches_the_mode_of_its_layers_still_calibrates():
    class Switching(Stranger):
        def training_step(self, batch, batch_idx):
            loss = super(Switching, self.eval()).training_step(batch, batch_idx)
            self.train()
            return loss

    assert bits_of(fit(Quantize(activations=4), model=Switching())[0])["net.7"] == (32, 4)
