"""What you load is what was validated, and no real weight is lost."""

import copy
import logging
import pickle
import signal

import pytest
import torch
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint, WeightAveraging
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn
from torch.nn.utils import prune

from lightning_utils import BinarizeWeights, DigitsDataModule, ImageClassifier, TemplateCheckpoint
from lightning_utils.models import ConvNet
from lightning_utils.schedules import CosineSchedule
from tests import literal
from tests.helpers import Crash, Stranger, assert_identical, batches, is_binary, loader, sgd, snapshot, trainer


def fitted(*callbacks, **options):
    model, callback = Stranger(), BinarizeWeights(**options)
    run = trainer(callback, *callbacks)
    run.fit(model, loader(), loader())
    return model, callback, run


def val_loss(model, *callbacks, **options):
    return trainer(*callbacks).validate(model, loader(), verbose=False, **options)[0]["val_loss"]


@pytest.mark.parametrize(("weights_only", "averaging"), [(False, False), (True, False), (False, True)])
def test_a_checkpoint_scores_without_the_callback_what_was_logged(weights_only, averaging):
    saver = ModelCheckpoint(".", save_weights_only=weights_only)
    model, _, run = fitted(saver, *[WeightAveraging()] * averaging)
    logged = run.callback_metrics["val_loss"].item()
    assert val_loss(Stranger.load_from_checkpoint(saver.best_model_path, weights_only=True)) == logged
    assert val_loss(Stranger(), BinarizeWeights(), ckpt_path=saver.best_model_path) == logged
    assert val_loss(model) == logged
    state = torch.load(saver.best_model_path, weights_only=True)["binarize_weights"]
    assert state["version"] == 3
    assert list(state["real"]) == ["net.2.weight", "net.7.weight"]


@pytest.mark.parametrize("order", [1, -1])
def test_the_trainer_that_averaged_evaluates_the_validated_weights(order):
    model, callbacks = Stranger(), [BinarizeWeights(), WeightAveraging()][::order]
    run = trainer(*callbacks, TemplateCheckpoint("%.pt"))
    run.fit(model, loader(), loader())
    logged, validated = run.callback_metrics["val_loss"].item(), snapshot(model)
    assert run.test(model, loader(), ckpt_path="last", verbose=False)[0]["val_loss"] == logged
    assert_identical(snapshot(model), validated)


@pytest.mark.parametrize("start", ["last", "5.pt"])
def test_resuming_without_the_callback_is_refused(start):
    fitted(TemplateCheckpoint("%.pt"))
    with pytest.raises(ValueError, match="BinarizeWeights was True and is now False"):
        trainer(TemplateCheckpoint("%.pt"), max_epochs=2).fit(Stranger(), loader(), ckpt_path=start)


@pytest.mark.parametrize("step", [2, 3, 5])
@pytest.mark.parametrize("case", ["plain", "accumulate", "averaging", "keep_real"])
def test_resuming_is_bit_for_bit(step, case):
    def run(folder, seed, ckpt_path=None):
        seed_everything(seed, verbose=False)
        model = ImageClassifier(ConvNet(num_classes=10, in_channels=1, width=4), 10, lr_scheduler=CosineSchedule())
        callback = BinarizeWeights(keep_real=case == "keep_real")
        callbacks = [callback, TemplateCheckpoint(f"{folder}/%.pt", every_n_train_steps=1)]
        callbacks += [WeightAveraging()] * (case == "averaging")
        data = DigitsDataModule(train_size=30, val_size=10, batch_size=6 if case == "accumulate" else 10)
        accumulate = 2 if case == "accumulate" else 1
        trainer(*callbacks, max_epochs=3, accumulate_grad_batches=accumulate).fit(model, data, ckpt_path=ckpt_path)
        binary = snapshot(model)
        callback.restore(model)
        return binary, snapshot(model)

    assert_identical(run("a", 1), run("b", 2, f"a/{step}.pt"))


@pytest.mark.parametrize("error", [RuntimeError("crash"), KeyboardInterrupt()])
def test_an_interruption_loses_nothing(error):
    model, callback, expected = Stranger(), BinarizeWeights(), Stranger()
    expected.load_state_dict(model.state_dict())
    literal.train(expected.net, ["2", "7"], batches(2), [sgd(expected.parameters())])
    literal.Literal(expected.net, ["2", "7"]).centre()
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises((RuntimeError, SystemExit)):
        trainer(callback, Crash(2, error), OnExceptionCheckpoint(".")).fit(model, loader())
    signal.signal(signal.SIGINT, handler)
    saved = torch.load("on_exception.ckpt")
    assert is_binary(saved["state_dict"]["net.2.weight"])
    assert is_binary(model.net[2].weight)
    callback.restore(model)
    torch.testing.assert_close(model.net[2].weight, expected.net[2].weight)
    assert_identical(saved["binarize_weights"]["real"]["net.2.weight"], model.net[2].weight.data)
    assert not {"forward", "weight"} & set(vars(model.net[2]))


def test_a_failure_before_training_leaves_the_model_alone():
    model = Stranger()
    before = snapshot(model)
    with pytest.raises(RuntimeError, match="channels"):
        trainer(BinarizeWeights(), num_sanity_val_steps=1).fit(model, loader(), loader(batches(shape=(5, 6, 6))))
    assert_identical(snapshot(model), before)


def test_saving_in_mid_step_and_after_fit_keeps_the_real_weights():
    saver = LambdaCallback(on_after_backward=lambda run, _: run.save_checkpoint("mid.ckpt"))
    model, callback, run = fitted(saver)
    run.save_checkpoint("end.ckpt")
    callback.restore(model)
    for path in ("mid.ckpt", "end.ckpt"):
        saved = torch.load(path)
        assert is_binary(saved["state_dict"]["net.2.weight"])
        assert not is_binary(saved["binarize_weights"]["real"]["net.2.weight"])
    assert_identical(saved["binarize_weights"]["real"]["net.2.weight"], model.net[2].weight.data)
    assert "on_save_checkpoint" not in vars(model)


def test_evaluation_changes_nothing():
    model, callback = Stranger(), BinarizeWeights()
    before = snapshot(model)
    assert val_loss(model, callback) == val_loss(model, callback) != val_loss(model)
    predicted = trainer(callback).predict(model, loader())[0]
    assert_identical(snapshot(model), before)
    with literal.Literal(model.net, ["2", "7"]).binary():
        torch.testing.assert_close(predicted, model.eval()(batches()[0][0]))


def test_evaluation_reuses_the_selection_of_fit():
    model, callback, run = fitted(keep_real=True)
    assert not is_binary(model.net[2].weight)
    model.freeze()
    assert val_loss(model, callback) == run.callback_metrics["val_loss"]


def test_a_checkpoint_brings_its_selection():
    saver = ModelCheckpoint(".")
    _, _, run = fitted(saver, layers="net.2")
    with pytest.warns(UserWarning, match="other BinarizeWeights options"):
        loss = val_loss(Stranger(), BinarizeWeights(), ckpt_path=saver.best_model_path)
    assert loss == run.callback_metrics["val_loss"]


def test_a_second_fit_goes_on_from_the_real_weights():
    def plain_sgd(parameters):
        return torch.optim.SGD(parameters, lr=0.1)

    once, twice, callback = Stranger(optimizer=plain_sgd), Stranger(optimizer=plain_sgd), BinarizeWeights()
    twice.load_state_dict(once.state_dict())
    trainer(BinarizeWeights(), max_epochs=2).fit(once, loader())
    trainer(callback).fit(twice, loader())
    trainer(callback).test(twice, loader(), verbose=False)
    trainer(callback).fit(twice.train(), loader())
    assert_identical(snapshot(twice), snapshot(once))


def test_kept_weights_are_not_used_for_other_weights():
    model, callback, _ = fitted()
    other, _, _ = fitted()
    model.load_state_dict(other.state_dict())
    with pytest.raises(RuntimeError, match="do not binarize to"):
        callback.restore(model)
    with pytest.warns(UserWarning, match="already binary"):
        trainer(callback).fit(model, loader())
    with pytest.warns(UserWarning, match="already binary"):
        trainer(BinarizeWeights()).fit(other, loader())
    assert_identical(snapshot(model), snapshot(other))


def test_a_layer_that_is_only_read_is_quantized_like_any_other():
    class Direct(Stranger):
        def forward(self, x):
            return self.net[8:](nn.functional.linear(self.net[:7](x), self.net[7].weight, self.net[7].bias))

    model, saver = Direct(), ModelCheckpoint(".")
    run = trainer(BinarizeWeights(), saver)
    expected = copy.deepcopy(model.net)
    literal.train(expected, ["2", "7"], batches(), [sgd(expected.parameters())])
    run.fit(model, loader(), loader())
    with literal.Literal(expected, ["2", "7"]).binary():
        torch.testing.assert_close(model.net[7].weight, expected[7].weight)
    loaded = Direct.load_from_checkpoint(saver.best_model_path)
    assert [is_binary(loaded.net[i].weight) for i in (2, 7)] == [True, True]
    assert val_loss(loaded) == val_loss(model) == run.callback_metrics["val_loss"]


def test_a_transformer_is_binary_on_its_fast_path():
    encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    model, data = Stranger(nn.Sequential(encoder, nn.Flatten(), nn.Linear(24, 4))), batches(shape=(3, 8))
    predicted = trainer(BinarizeWeights(binary_first=True)).predict(model, loader(data))[0]
    with literal.Literal(encoder, ["linear1", "linear2"]).binary():
        torch.testing.assert_close(predicted, model.eval()(data[0][0]))


def test_the_model_can_be_pickled_during_training_and_keeps_its_own_hooks():
    class Copier(Callback):
        def on_train_epoch_end(self, trainer, pl_module):
            self.copy = pickle.loads(pickle.dumps(pl_module))

    copier = Copier()
    model, _, _ = fitted(copier)
    x = batches()[0][0]
    torch.testing.assert_close(copier.copy.eval()(x), model.eval()(x))

    model = Stranger()
    model.on_save_checkpoint = hook = lambda checkpoint: checkpoint.update(mine=1)
    trainer(BinarizeWeights(), TemplateCheckpoint("%.pt")).fit(model, loader())
    assert torch.load("5.pt")["mine"] == 1
    assert model.on_save_checkpoint is hook


def test_it_says_once_which_layers_are_binary(caplog):
    logger = logging.getLogger("lightning.pytorch")
    logger.addHandler(caplog.handler)
    try:
        model = Stranger(nn.Sequential(nn.Linear(6, 2), nn.Linear(2, 6), nn.Linear(6, 6), nn.Linear(6, 4)))
        run, data = trainer(BinarizeWeights()), loader(batches(shape=(6,)))
        run.fit(model, data, data)
        run.test(model, data, verbose=False)
    finally:
        logger.removeHandler(caplog.handler)
    assert len({id(record) for record in caplog.records if "Binary weights" in record.message}) == 1
    assert "Binary weights in: net.1, net.2\nReal weights in: net.0, net.3\nNot centred" in caplog.text


def test_setups_that_cannot_work():
    with pytest.raises(ValueError, match="gradient"):
        BinarizeWeights(gradient="xor")
    with pytest.raises(ValueError, match="Did you mean 'net.2'"):
        fitted(layers=["2"])
    with pytest.raises(RuntimeError, match="more than one.*BinarizeWeights"):
        fitted(BinarizeWeights())
    sharded = type("Sharded", (), {"strategy": FSDPStrategy()})()
    with pytest.raises(ValueError, match="FSDPStrategy.*DDP"):
        BinarizeWeights().setup(sharded, Stranger(), "fit")


@pytest.mark.parametrize("resume", [False, True])
def test_a_binary_layer_that_is_frozen_stays_as_it_is(resume):
    model, callback, _ = fitted(TemplateCheckpoint("%.pt"))
    before = model.net[2].weight.detach().clone()
    model.net[:3].requires_grad_(False)
    trainer(BinarizeWeights() if resume else callback, max_epochs=2).fit(
        model, loader(), ckpt_path="5.pt" if resume else None
    )
    assert_identical(model.net[2].weight.data, before)
    assert is_binary(model.net[7].weight)


def test_a_layer_that_is_never_used_does_no_harm():
    model = Stranger()
    plain, model.spare = copy.deepcopy(model), nn.Linear(5, 5)
    trainer(BinarizeWeights(binary_last=True)).fit(model, loader())
    trainer(BinarizeWeights(binary_last=True)).fit(plain, loader())
    assert_identical(snapshot(model.net), snapshot(plain.net))
    assert is_binary(model.spare.weight)  # as the run has printed


def test_pruning_in_mid_run_is_refused_by_name():
    pruner = LambdaCallback(on_train_epoch_end=lambda _, model: prune.identity(model.net[7], "weight"))
    with pytest.raises(ValueError, match="'net.7'.*pruning"):
        trainer(BinarizeWeights(), pruner, max_epochs=2).fit(Stranger(), loader())
