"""`quantizer`, `progress` and `start`, and what is said of a quantizer that cannot work."""

import copy
from functools import partial

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import (
    BackboneFinetuning,
    EarlyStopping,
    LambdaCallback,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_utils import BinarizeWeights, TemplateCheckpoint
from lightning_utils.binary import (
    BinaryActivation,
    BitNetQuantizer,
    IRNetQuantizer,
    LearnedScaleQuantizer,
    QuantizedTraining,
    Quantizer,
    XNORQuantizer,
    binarized,
    save_packed,
    straight_through,
)
from tests import methods
from tests.helpers import Stranger, assert_identical, batches, is_binary, loader, sgd, small_net, snapshot, trainer


def fit(*callbacks, model=None, data=None, **options):
    model, run = model or Stranger(), trainer(*callbacks, **options)
    run.fit(model, loader() if data is None else data, loader())
    return model, run


def val_loss(model, *callbacks, **options):
    return trainer(*callbacks).validate(model, loader(), verbose=False, **options)[0]["val_loss"]


def test_the_default_quantizers_options_go_only_with_it():
    with pytest.raises(ValueError, match=r"XNORQuantizer\(clamp=False\)"):
        BinarizeWeights(quantizer=BitNetQuantizer(), clamp=False, scale=True)
    model = Stranger()
    twin = copy.deepcopy(model)
    fit(BinarizeWeights(gradient="ste", scale=False), model=model)
    fit(BinarizeWeights(quantizer=XNORQuantizer(gradient="ste", scale=False), clamp=True), model=twin)
    assert_identical(snapshot(model), snapshot(twin))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantizer": BitNetQuantizer}, r"BitNetQuantizer\(\)"),
        ({"quantizer": "ternary"}, "Quantizer or a function"),
        ({"start": 1}, "below 1"),
        ({"start": -0.1}, "not negative"),
        ({"quantizer": lambda w: w.flatten(1)}, r"layer 'net.2'.*\(5, 6, 3, 3\), but returned \(5, 54\)"),
        ({"quantizer": lambda w: w > 0}, "layer 'net.2'.*torch.float32, but returned torch.bool"),
        ({"quantizer": lambda w: w.double()}, "layer 'net.2'.*returned torch.float64"),
        ({"quantizer": lambda w: (w, 1)}, "layer 'net.2'.*returned tuple"),
    ],
)
def test_what_cannot_work_leaves_the_model_alone(options, message):
    model = Stranger()
    before = snapshot(model)
    with pytest.raises((TypeError, ValueError), match=message):
        fit(BinarizeWeights(**options), model=model)
    assert_identical(snapshot(model), before)
    assert not {"forward", "on_save_checkpoint", "__getstate__"} & {*vars(model), *vars(model.net[2])}


@pytest.mark.parametrize(
    "rule", [torch.sign, lambda w: torch.where(w > 0, 1.0, -1.0), lambda w: w.sign() * w.abs().mean(), torch.round]
)
def test_a_quantizer_that_lets_no_gradient_through(rule):
    model = Stranger()
    model.net[2].weight.data *= 10
    with pytest.warns(UserWarning, match="no gradient through to the levels of net.2.*straight_through"):
        fit(BinarizeWeights(quantizer=rule), model=model)


def test_a_quantizer_that_is_random():
    class Stochastic(Quantizer):
        def forward(self, weight):
            noise = torch.randn_like(weight) if self.training else 0
            return straight_through(methods.sign(weight + noise), weight)

    with pytest.raises(ValueError, match="other weights at each call in eval mode"):
        fit(BinarizeWeights(quantizer=lambda w: straight_through(torch.randn_like(w).sign(), w)))
    results = []
    for saver in ([], [TemplateCheckpoint("%.pt", every_n_train_steps=1)]):
        torch.manual_seed(0)
        model, run = fit(BinarizeWeights(quantizer=Stochastic()), *saver)
        assert val_loss(model) == run.callback_metrics["val_loss"]
        results.append(snapshot(model))
    assert_identical(*results)


@pytest.mark.parametrize("layer", [nn.ConvTranspose2d(6, 4, 3, groups=2), nn.ConvTranspose1d(3, 5, 2)], ids=str)
def test_a_quantizer_gets_filters_first(layer):
    class Numbering(Quantizer):
        def project_(self, weight):
            weight.view(len(weight), -1)[:, 0] = 7

        def forward(self, weight):
            numbers = torch.arange(1.0, len(weight) + 1).view(-1, *[1] * (weight.ndim - 1))
            return straight_through(numbers.expand_as(weight), weight)

    layer.bias, x = None, torch.ones(1, layer.in_channels, *[1] * (layer.weight.ndim - 2))
    with QuantizedTraining(layer, sgd(layer.parameters()), quantizer=Numbering(), layers="*") as training:
        training.project()
        result = layer(x).flatten(2)[0, :, 0] * layer.groups / layer.in_channels
    assert result.tolist() == list(range(1, layer.out_channels + 1))
    training.restore()
    assert (layer.weight == 7).sum() == layer.out_channels


def five_levels(weight):
    step = weight.abs().max().detach() / 3
    return weight + ((weight / (1.5 * step)).round() * step - weight).detach()


def test_a_rule_that_hits_its_levels_at_the_start_still_ends_on_them():
    layer = nn.Linear(300, 4)
    while len(five_levels(layer.weight).unique()) > 5:
        layer.reset_parameters()
    with QuantizedTraining(nn.Sequential(layer), sgd(layer.parameters()), layers="*", quantizer=five_levels):
        while len(five_levels(latent := next(layer.parameters())).unique()) == 5:
            latent.data *= 1.01
    assert len(layer.weight.unique()) == 5


def test_weights_with_more_levels_are_baked_once_and_packed():
    model, run = fit(BinarizeWeights(quantizer=five_levels))
    expected = pytest.approx(run.callback_metrics["val_loss"].item(), abs=0, rel=0)
    assert val_loss(model) == val_loss(model, BinarizeWeights(quantizer=five_levels)) == expected
    assert "At 3 bits: net.2.weight, net.7.weight" in str(save_packed(model, "m"))


def test_a_frozen_baked_layer_is_not_quantized_again():
    model, _ = fit(BinarizeWeights(quantizer=BitNetQuantizer()))
    before = model.net[2].requires_grad_(False).weight.clone()
    model.net[7].reset_parameters()
    fit(BinarizeWeights(quantizer=BitNetQuantizer(), layers=["net.2", "net.7"]), model=model)
    assert_identical(model.net[2].weight.data, before)
    with binarized(model, quantizer=BitNetQuantizer(), layers="net.2"):
        assert_identical(model.net[2].weight.data, before)


def test_learned_parameters_that_are_not_at_hand():
    model, _ = fit(BinarizeWeights(quantizer=LearnedScaleQuantizer(), keep_real=True))
    with pytest.warns(UserWarning, match="starting parameters"):
        val_loss(model, BinarizeWeights(quantizer=LearnedScaleQuantizer()))
    with pytest.raises(ValueError, match="learned"), binarized(model, quantizer=LearnedScaleQuantizer()):
        pass


def test_callbacks_that_know_nothing_of_a_quantizers_parameters():
    learned = partial(BinarizeWeights, quantizer=LearnedScaleQuantizer())
    with pytest.warns(UserWarning, match="StochasticWeightAveraging does not average"):
        fit(learned(), StochasticWeightAveraging(0.05, swa_epoch_start=1), max_epochs=2)
    model = Stranger()
    model.backbone = model.net[:1]
    with pytest.raises(ValueError, match="BackboneFinetuning takes only"):
        fit(learned(), BackboneFinetuning(), model=model)


@pytest.mark.parametrize("optimizer", ["Adagrad", "AdamW", "RMSprop", "Adafactor", "LBFGS", "named"])
def test_any_optimizer_trains_a_learned_scale(optimizer):
    model = Stranger()
    model.make_optimizer = getattr(torch.optim, optimizer, lambda _: torch.optim.Adam(model.named_parameters()))
    start = model.net[2].weight.data.abs().mean((1, 2, 3), keepdim=True)
    _, run = fit(
        BinarizeWeights(quantizer=LearnedScaleQuantizer()), TemplateCheckpoint("%.pt"), model=model, max_steps=2
    )
    assert (torch.load("2.pt")["binarize_weights"]["quantizers"]["net.2"]["scale"] != start).all()
    group = run.optimizers[0].param_groups[0]
    assert len(group.get("param_names", group["params"])) == len(group["params"])


def test_adagrad_starts_a_scale_that_its_checkpoint_lacks_from_its_initial_value():
    net = small_net()
    optimizer = torch.optim.Adagrad(net.parameters(), initial_accumulator_value=0.25)
    plain = optimizer.state_dict()
    with QuantizedTraining(net, optimizer, quantizer=LearnedScaleQuantizer()):
        optimizer.load_state_dict(plain)
        scale = optimizer.param_groups[0]["params"][-1]
        scale.grad = torch.full_like(scale, 2)
        optimizer.step()
        assert (optimizer.state[scale]["sum"] == 4.25).all()


def test_the_tuner_with_a_learned_scale():
    model = Stranger()
    twin = copy.deepcopy(model)
    run = trainer(BinarizeWeights(quantizer=LearnedScaleQuantizer()))
    Tuner(run).lr_find(model, loader(), num_training=3, update_attr=False)
    run.fit(model, loader())
    trainer(BinarizeWeights(quantizer=LearnedScaleQuantizer())).fit(twin, loader())
    assert_identical(snapshot(model), snapshot(twin))


class Unsized(IterableDataset):
    def __iter__(self):
        return iter(batches())


@pytest.mark.parametrize(
    ("options", "total"),
    [
        ({"max_epochs": 2}, 10),
        ({"max_epochs": 2, "accumulate_grad_batches": 2}, 6),
        ({"max_epochs": 2, "limit_train_batches": 3, "start": 0.5}, 6),
        ({"max_steps": 7, "max_epochs": 9}, 7),
        ({"max_steps": 70, "max_epochs": 1}, 5),
        ({"max_steps": 7, "data": DataLoader(Unsized(), batch_size=None)}, 7),
    ],
)
def test_progress_is_the_share_of_completed_steps(options, total):
    def note(progress):
        seen.append((progress, model.trainer.global_step / total))

    class Noting(BitNetQuantizer):
        def forward(self, weight):
            note(self.progress)
            return super().forward(weight)

    seen, options = [], dict(options)
    model = Stranger(small_net().append(BinaryActivation(gradient=lambda x, p: note(p) or torch.ones_like(x))))
    fit(BinarizeWeights(quantizer=Noting(), start=options.pop("start", 0)), model=model, **options)
    assert [ours for ours, _ in seen] == [expected for _, expected in seen]
    assert len(set(seen)) == total + 1


@pytest.mark.parametrize("needs", [None, "quantizer", "start", "activation"])
def test_a_run_of_unknown_length_is_an_error_only_where_progress_is_used(needs):
    net = small_net().append(BinaryActivation(gradient="irnet" if needs == "activation" else "ste"))
    callback = BinarizeWeights(**{"quantizer": {"quantizer": IRNetQuantizer()}, "start": {"start": 0.5}}.get(needs, {}))
    run = partial(fit, callback, model=Stranger(net), data=DataLoader(Unsized(), batch_size=None))
    if needs is None:
        assert is_binary(run()[0].net[2].weight)
    else:
        with pytest.raises(ValueError, match="length of this run is unknown.*max_steps"):
            run()
    assert "forward" not in vars(net[2])


@pytest.mark.parametrize("name", ["xnor", "recu"])
def test_start_equals_float_training_and_then_the_literal_loop(name):
    net, data = small_net().double(), batches(dtype=torch.float64)
    expected = copy.deepcopy(net)
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.1)
    for x, y in data[:2]:
        optimizer.zero_grad()
        nn.functional.cross_entropy(expected(x), y).backward()
        optimizer.step()
    loop = methods.Loop(expected, ["2", "7"], methods.METHODS[name][1], partial(torch.optim.SGD, lr=0.1))
    for step in (2, 3, 4):
        loop.step(data[step : step + 1], step / 5)
    callback = BinarizeWeights(quantizer=methods.METHODS[name][0](), start=0.4)
    trainer(callback, precision="64-true").fit(Stranger(net, partial(torch.optim.SGD, lr=0.1)), loader(data))
    torch.testing.assert_close(dict(net.named_parameters()), loop.baked())


class Scores(Callback):
    """The float network scores better than any binary one."""

    def __init__(self):
        self.losses = []

    def on_validation_epoch_end(self, trainer, module):
        module.log("score", [0.9, 0.95, 0.5, 0.7, 0.6][trainer.current_epoch])

    def on_validation_end(self, trainer, module):
        self.losses.append(trainer.callback_metrics["val_loss"].item())


@pytest.mark.parametrize("restart", [None, 10, 15])
def test_before_start_all_is_float_and_is_not_kept_as_the_best(restart):
    class Plateau(Stranger):
        def configure_optimizers(self):
            optimizer = sgd(self.parameters())
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=1)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "score"}}

    def run(ckpt_path, *others):
        best = {"monitor": "score", "mode": "max"}
        savers = ModelCheckpoint("stock", "best", **best), TemplateCheckpoint("ours/%.pt", save_top_k=1, **best)
        callbacks = BinarizeWeights(start=0.4), scores, *savers, EarlyStopping(patience=2, **best), *others
        fitting = trainer(*callbacks, TemplateCheckpoint("all/%.pt"), max_epochs=5)
        fitting.fit(Plateau(), loader(), loader(), ckpt_path=ckpt_path)
        return fitting, savers

    def stop(fitting, *args):
        if fitting.global_step == restart:
            raise KeyError

    scores = Scores()
    if restart:
        with pytest.raises(KeyError):
            run(None, LambdaCallback(on_train_batch_start=stop))
        fitting, savers = run(f"ours/{restart}.pt")
    else:
        fitting, savers = run(None)
    assert (fitting.global_step, fitting.optimizers[0].param_groups[0]["lr"]) == (25, 0.1)
    assert [torch.load(saver.best_model_path)["global_step"] for saver in savers] == [20, 20]
    assert savers[0].best_model_path.endswith("best.ckpt")
    for step, loss in zip((5, 10, 15, 20, 25), scores.losses, strict=True):
        loaded = Stranger.load_from_checkpoint(f"all/{step}.pt")
        assert (is_binary(loaded.net[2].weight), val_loss(loaded)) == (step > 10, loss)
    with pytest.warns(UserWarning, match="scored in float"):
        assert val_loss(Stranger(), BinarizeWeights(start=0.4), ckpt_path="all/5.pt") == scores.losses[0]


def test_a_run_that_ends_before_start_says_so():
    with pytest.warns(UserWarning, match="ended before.*in float"):
        model, run = fit(BinarizeWeights(start=0.9))
    assert not is_binary(model.net[2].weight)
    assert val_loss(model) == run.callback_metrics["val_loss"]


def test_a_plain_loop_is_told_what_it_forgot():
    net = small_net()
    optimizer = sgd(net.parameters())
    training = QuantizedTraining(net, optimizer)
    with pytest.raises(RuntimeError, match="after `attach`"):
        training.project()
    with training, pytest.raises(RuntimeError, match=r"without `training.project\(\)`"):
        optimizer.step(lambda: net(batches()[0][0]).sum().backward())
    with pytest.raises(ValueError, match="total_steps"):
        QuantizedTraining(net := small_net(), sgd(net.parameters()), quantizer=IRNetQuantizer()).attach()
    with pytest.raises(RuntimeError, match="cannot restore"):
        QuantizedTraining(net, []).restore()
