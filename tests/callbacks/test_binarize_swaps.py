"""Weights that others load, swap, unfreeze, average or rename during a run are quantized exactly once."""

import copy
import warnings
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint, WeightAveraging
from torch import nn
from torch.nn.functional import cross_entropy

from lightning_utils import BinarizeWeights
from lightning_utils.binary import (
    BitNetQuantizer,
    Bop,
    LearnedScaleQuantizer,
    QuantizedTraining,
    binarized,
    binary_parameter_groups,
    straight_through,
)
from tests.helpers import Stranger, assert_identical, batches, is_binary, loader, small_net, snapshot, trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*no `val_dataloader`", "ignore:.*LeafSpec")
QUANTIZERS = [None, BitNetQuantizer(), LearnedScaleQuantizer()]


def fit(model, *callbacks, ckpt_path=None, **options):
    run = trainer(*callbacks, **options)
    run.fit(model, loader(), loader(), ckpt_path=ckpt_path)
    return run


def val_loss(model, *callbacks, **options):
    return trainer(*callbacks).validate(model, loader(), verbose=False, **options)[0]["val_loss"]


def steps(net, optimizer, training, data):
    for x, y in data:
        training.project()
        optimizer.zero_grad()
        cross_entropy(net(x), y).backward()
        optimizer.step()


def test_a_state_dict_from_inside_binarized_stays_binary():
    def keep(run, module):
        with binarized(module):
            kept.update(module.state_dict())

    kept, model = {}, Stranger()
    fit(model, BinarizeWeights(), LambdaCallback(on_validation_end=keep))
    assert_identical(kept, model.state_dict())


@pytest.mark.parametrize("quantizer", QUANTIZERS, ids=str)
def test_the_best_weights_loaded_back_are_not_quantized_again(quantizer):
    def load(run, module):
        module.load_state_dict(torch.load("epoch=0.ckpt")["state_dict"])

    model, saver = Stranger(), ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    fit(model, BinarizeWeights(quantizer=quantizer), saver, LambdaCallback(on_train_end=load), max_epochs=2)
    best = torch.load("epoch=0.ckpt")["state_dict"]
    assert_identical(model.state_dict(), best)
    with QuantizedTraining(model, torch.optim.Adam(model.parameters()), quantizer=quantizer):
        pass
    assert_identical(model.state_dict(), best)


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_real_weights_that_are_swapped_into_a_baked_model_are_quantized(stage):
    def swap(run, module):
        for ours, theirs in zip(module.parameters(), real.parameters(), strict=True):
            ours.data.copy_(theirs.data)

    fit(model := Stranger(), callback := BinarizeWeights())
    real = copy.deepcopy(model)
    real.net[2].reset_parameters()
    hook = {"validate": "on_validation_start", "test": "on_test_start", "predict": "on_predict_start"}[stage]
    result = getattr(trainer(callback, LambdaCallback(**{hook: swap})), stage)(model, loader())
    with binarized(real):
        assert_identical(result, getattr(trainer(), stage)(real, loader()))


def test_a_baked_layer_that_is_unfrozen_later_trains_as_binary():
    fit(model := Stranger(), BinarizeWeights())
    before = model.net[2].requires_grad_(False).weight.clone()
    model.net[7].reset_parameters()
    unfreeze = LambdaCallback(on_train_epoch_end=lambda _, module: module.requires_grad_(True))
    with pytest.warns(UserWarning, match="weights of net.2 are already binary"):
        run = fit(model, BinarizeWeights(layers=["net.2", "net.7"]), unfreeze, max_epochs=2)
    assert is_binary(model.net[2].weight)
    assert not torch.equal(model.net[2].weight, before)
    assert val_loss(model) == run.callback_metrics["val_loss"]


def test_real_weights_that_are_lost_with_a_replaced_layer_are_named():
    fit(model := Stranger(), callback := BinarizeWeights())
    model.net[7] = nn.Linear(20, 8)
    with pytest.warns(UserWarning, match="weights of net.2 are already binary"):
        fit(model.train(), callback)


@pytest.mark.parametrize("quantizer", QUANTIZERS, ids=str)
def test_a_save_after_an_exception_under_averaging_is_the_one_before_it(quantizer):
    def stop(run, *args):
        if run.global_step == 3:
            raise KeyError

    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=3)
    run = trainer(
        LambdaCallback(on_train_batch_start=stop), BinarizeWeights(quantizer=quantizer), WeightAveraging(), saver
    )
    with pytest.raises(KeyError):
        run.fit(Stranger(), loader())
    run.save_checkpoint("after.ckpt")
    before, after = torch.load("step=3.ckpt"), torch.load("after.ckpt")
    for key in ("state_dict", "current_model_state"):
        assert_identical(after[key], before[key])
    for key in ("real", "quantizers", "averaging"):
        assert_identical(after["binarize_weights"][key], before["binarize_weights"][key])


def test_bops_average_is_scored_as_it_was_validated():
    model = Stranger()
    model.make_optimizer = lambda _: Bop(binary_parameter_groups(model), adaptivity=0.5)
    run = fit(model, BinarizeWeights(keep_real=True), WeightAveraging(), saver := ModelCheckpoint("."))
    expected = run.callback_metrics["val_loss"]
    assert val_loss(Stranger(), BinarizeWeights(keep_real=True), ckpt_path=saver.best_model_path) == expected


def test_a_method_as_the_quantizer_uses_its_modules_parameter():
    class Scaled(Stranger):
        def __init__(self):
            super().__init__()
            self.size = nn.Parameter(torch.tensor(0.1))

        def rule(self, weight):
            return self.size * straight_through(weight.sign(), weight)

    model = Scaled()
    fit(model, BinarizeWeights(quantizer=model.rule))
    assert model.size != 0.1
    assert model.net[2].weight.abs().unique().tolist() == [model.size.abs().item()]


@pytest.mark.parametrize("options", [{}, {"divergence_threshold": 9.0, "check_on_train_epoch_end": True}])
def test_a_float_score_ranks_no_file_after_start(options):
    saver = ModelCheckpoint(".", monitor="val_loss", every_n_train_steps=13)
    stopper = EarlyStopping("val_loss", strict=False, **options)
    run = fit(Stranger(), BinarizeWeights(start=0.55), saver, stopper, max_epochs=4, check_val_every_n_epoch=2)
    assert run.global_step == 20
    assert saver.best_model_score >= 9


@pytest.mark.parametrize("averaging", [False, True])
def test_keys_that_the_module_renames(averaging):
    class Renaming(Stranger):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"] = {key[4:]: value.clone() for key, value in checkpoint["state_dict"].items()}

    model, saver = Renaming(), ModelCheckpoint(".")
    fit(model, BinarizeWeights(), saver, *[WeightAveraging()] * averaging)
    assert_identical(torch.load(saver.best_model_path)["state_dict"], model.net.state_dict())


@pytest.mark.parametrize(("first", "second"), [("xnor", "learned"), ("float", "learned"), ("learned", "float")])
def test_resuming_with_another_quantizer_keeps_the_optimizers_state(first, second):
    def callbacks(name):
        return {"float": [], "xnor": [BinarizeWeights()], "learned": [BinarizeWeights(quantizer=QUANTIZERS[2])]}[name]

    build = partial(Stranger, optimizer=torch.optim.Adam)
    fit(build(), *callbacks(first), saver := ModelCheckpoint("."))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The checkpoint was trained with other")
        run = fit(build(), *callbacks(second), ckpt_path=saver.best_model_path, max_epochs=2)
    counts = [int(state["step"]) for state in run.optimizers[0].state.values()]
    assert counts == [10] * 10 + [5] * (2 if second == "learned" else 0)


@pytest.mark.parametrize("way", ["again", "loaded before", "loaded inside"])
def test_a_plain_loop_in_two_blocks_equals_one(way):
    def build():
        net = copy.deepcopy(start)
        optimizer = torch.optim.Adam(net.named_parameters())
        return net, optimizer, QuantizedTraining(net, optimizer, quantizer=LearnedScaleQuantizer())

    start, data = small_net(), batches()
    expected, halves = build(), build()
    with expected[2]:
        steps(*expected, data)
    with halves[2]:
        steps(*halves, data[:2])
        saved, saved_optimizer = copy.deepcopy((halves[2].state_dict(), halves[1].state_dict()))
    net, optimizer, training = halves if way == "again" else build()
    if way == "loaded before":
        training.load_state_dict(saved)
        optimizer.load_state_dict(saved_optimizer)
    with training:
        if way == "loaded inside":
            optimizer.load_state_dict(saved_optimizer)
            training.load_state_dict(saved)
        steps(net, optimizer, training, data[2:])
    assert_identical(snapshot(net), snapshot(expected[0]))
    assert optimizer.param_groups[0]["param_names"] == expected[1].param_groups[0]["param_names"]


def test_a_plain_loop_that_ends_before_start_says_so():
    optimizer = torch.optim.Adam((net := small_net()).parameters())
    training = QuantizedTraining(net, optimizer, start=0.9, total_steps=5)
    with pytest.warns(UserWarning, match="ended before.*in float"), training:
        steps(net, optimizer, training, batches())


def test_restore_and_bake_look_through_compile():
    fit(model := Stranger(), callback := BinarizeWeights())
    callback.restore(compiled := torch.compile(model))
    assert not is_binary(model.net[2].weight)
    callback.bake(compiled)
    assert is_binary(model.net[2].weight)
