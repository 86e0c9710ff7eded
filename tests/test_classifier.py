import copy
import pickle
from functools import partial

import numpy as np
import pytest
import schedulefree
import timm.optim
import timm.scheduler
import torch
import transformers
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback, ModelCheckpoint
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import SGD, lr_scheduler

from lightning_utils import BinarizeWeights, ImageClassifier, TemplateCheckpoint
from lightning_utils.attacks import FGSM, PGD
from lightning_utils.schedules import CosineSchedule, StepSchedule, TriangleSchedule
from tests import literal
from tests.helpers import batches, loader, sgd, small_net, trainer


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_logged_values(precision):
    data = batches(300, size=3) + batches(1, size=1)
    model = ImageClassifier(small_net(classes=7), 7, mean=[0.1, 0.2, 0.3], std=[2, 3, 4])
    images, labels = (torch.cat(parts) for parts in zip(*data, strict=True))
    scores = model.eval().net(
        (images - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)) / torch.tensor([2, 3, 4]).view(3, 1, 1)
    )
    expected = {f"test_top{k}": (scores.topk(k).indices == labels[:, None]).sum().item() / 901 for k in (1, 5)}
    expected["test_loss"] = cross_entropy(scores, labels).item()
    result = trainer(precision=precision).test(model, loader(data), verbose=False)[0]
    assert result == pytest.approx(expected, abs=1e-6 if precision == "32-true" else 0.02)


@pytest.mark.parametrize(
    ("scheduler", "rates"),
    [
        (None, [1, 1, 1, 1]),
        (CosineSchedule(warmup=0), (1 + np.cos(np.pi * np.array([1, 3, 5, 7]) / 8)) / 2),
        (CosineSchedule(warmup=0.5), [0.25, 0.75, 0.853553, 0.146447]),
        (TriangleSchedule(), [0.25, 0.75, 0.75, 0.25]),
        (StepSchedule(), [1, 1, 0.1, 0.01]),
        (partial(lr_scheduler.ExponentialLR, gamma=0.5), [1, 1, 0.5, 0.5]),
        (partial(lr_scheduler.OneCycleLR, max_lr=1, pct_start=0.5, div_factor=2), [0.5, 1, 0.500025, 5e-5]),
        (lr_scheduler.ReduceLROnPlateau, [1, 1, 1, 1]),
    ],
)
def test_schedules_span_the_run(scheduler, rates):
    used, model = [], ImageClassifier(small_net(), 4, optimizer=partial(SGD, lr=1), lr_scheduler=scheduler)
    spy = LambdaCallback(on_before_optimizer_step=lambda _, __, optimizer: used.append(optimizer.param_groups[0]["lr"]))
    trainer(spy, max_epochs=2, accumulate_grad_batches=3).fit(model, loader(), loader())
    assert used == pytest.approx(list(rates), rel=1e-4)


def rates_of(*callbacks, **options):
    used = []
    model = ImageClassifier(small_net(), 4, optimizer=partial(SGD, lr=1), lr_scheduler=TriangleSchedule(peak=0))
    spy = LambdaCallback(on_before_optimizer_step=lambda _, __, optimizer: used.append(optimizer.param_groups[0]["lr"]))
    run = trainer(spy, *callbacks, **options)
    run.fit(model, loader(batches(4)))
    return used, run, model


@pytest.mark.parametrize(
    ("accumulation", "options", "progress"),
    [
        ({0: 2}, {"max_epochs": 2}, [1, 6, 10, 14]),  # only the first step follows the estimate
        ({1: 2}, {"max_epochs": 2}, [1, 3, 5, 7, 9, 14]),
        ({0: 1}, {"max_epochs": 9, "max_steps": 4}, [2, 6, 10, 14]),
        ({0: 1}, {"max_epochs": 1, "max_steps": 99}, [2, 6, 10, 14]),
        ({0: 2}, {"max_steps": 4}, [2, 6, 10, 14]),
    ],
)
def test_a_schedule_follows_a_run_that_changes_its_pace(accumulation, options, progress):
    used, _, _ = rates_of(GradientAccumulationScheduler(accumulation), **options)
    assert used == pytest.approx([1 - sixteenths / 16 for sixteenths in progress])


def test_a_schedule_goes_on_in_a_second_fit():
    used, run, model = rates_of()
    run.fit_loop.max_epochs = 2
    run.fit(model, loader(batches(4)))
    assert used[4:] == pytest.approx([7 / 16, 5 / 16, 3 / 16, 1 / 16])
    assert pickle.loads(pickle.dumps(run.lr_scheduler_configs[0].scheduler)).last_epoch == 4


class Distilled(ImageClassifier):
    def __init__(self, student, teacher, probe, make, temperature=1.0, **options):
        super().__init__(student, 4, optimizer=make, **options)
        self.teacher, self.probe, self.temperature = teacher, probe, temperature


@pytest.mark.filterwarnings("error:Attribute .* is an instance")
def test_a_subclass_s_checkpoint_loads():
    def objects():
        return {"student": small_net(), "teacher": small_net(), "probe": FGSM(), "make": sgd}

    model = Distilled(**objects(), temperature=np.float64(4), mean=np.full(3, 0.5), std=[1] * 3, attack=FGSM())
    trainer(TemplateCheckpoint("%.pt")).fit(model, loader())
    loaded = Distilled.load_from_checkpoint("5.pt", weights_only=True, **objects())
    assert loaded.temperature == 4
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


def test_adversarial_training_of_a_binary_network():
    def loss(net, images, labels):
        images = images.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(cross_entropy(net.eval()(images), labels), images)
        assert gradient.abs().min() > 0
        return cross_entropy(net.train()((images.detach() + 0.1 * gradient.sign()).clamp(0, 1)), labels)

    net, data, callback = small_net().double(), batches(dtype=torch.float64), BinarizeWeights()
    expected = copy.deepcopy(net)
    literal.train(expected, ["2", "7"], data, [sgd(expected.parameters())], loss=loss)
    model = ImageClassifier(net, 4, optimizer=sgd, attack=FGSM(0.1))
    trainer(callback, precision="64-true").fit(model, loader(data))
    callback.restore(model)
    torch.testing.assert_close(net.state_dict(), expected.state_dict())


@pytest.mark.parametrize("options", [{"precision": "bf16-mixed"}, {"devices": 2, "strategy": "ddp_fork"}], ids=str)
def test_adversarial_training_reaches_every_parameter(options):
    model = ImageClassifier(small_net(), 4, attack=PGD(steps=2))
    before = copy.deepcopy(model)
    trainer(**options).fit(model, loader())
    assert not any(torch.equal(a, b) for a, b in zip(model.parameters(), before.parameters(), strict=True))


@pytest.mark.parametrize("attack", [FGSM(0.1), lambda model, images, labels: images + 0.1])
def test_the_warm_up_survives_a_resume(attack):
    def budgets(**options):
        model, found = ImageClassifier(small_net(), 4, attack=attack, attack_warmup_epochs=1.6), []
        model.net.register_forward_pre_hook(
            lambda net, args: found.append((args[0] - 0.5).abs().max().item()) if net.training else None
        )
        saver = TemplateCheckpoint("%.pt", overwrite=True)
        trainer(saver, max_epochs=2).fit(model, loader([(x * 0 + 0.5, y) for x, y in batches()]), **options)
        return found

    expected = [0.1 * min(1, step / 8) for step in range(1, 11)]
    assert budgets() == pytest.approx(expected, abs=1e-6)
    assert budgets(ckpt_path="5.pt") == pytest.approx(expected[5:], abs=1e-6)


def test_hyperparameters_are_plain():
    model = ImageClassifier(
        small_net(), np.int64(4), mean=np.full(3, 0.5), std=torch.ones(3), attack=PGD(steps=1), optimizer=sgd
    )
    trainer(TemplateCheckpoint("%.pt")).fit(model, loader())
    loaded, x = ImageClassifier.load_from_checkpoint("5.pt", net=small_net(), weights_only=True), batches()[0][0]
    torch.testing.assert_close(loaded.eval()(x), model.eval()(x))


def test_mistakes():
    with pytest.raises(ValueError, match="`num_classes` is 5"):
        trainer().fit(ImageClassifier(small_net(), 5), loader())
    with pytest.raises(ValueError, match="max_epochs"):
        trainer(max_epochs=-1).fit(ImageClassifier(small_net(), 4, lr_scheduler=CosineSchedule()), loader())
    with pytest.raises(ValueError, match="both"):
        ImageClassifier(small_net(), 4, mean=[0.5])


def test_a_network_that_arrives_in_eval_mode_is_trained_but_for_what_is_frozen():
    def modes(prepare):
        prepare(net := nn.Sequential(small_net(), nn.BatchNorm1d(4)))
        trainer().fit(ImageClassifier(net, 4), loader())
        return [int(layer.num_batches_tracked) for layer in (net[0][3], net[1])]

    assert modes(lambda net: net.eval()) == [5, 5]
    assert modes(lambda net: net[0].eval()) == [0, 5]
    assert modes(lambda net: net.eval()[0].requires_grad_(False)) == [0, 5]


@pytest.mark.parametrize(
    ("make", "by_step"),
    [
        (partial(timm.scheduler.CosineLRScheduler, t_initial=3, warmup_t=1, warmup_lr_init=0.1), False),
        (partial(timm.scheduler.CosineLRScheduler, t_initial=6, t_in_epochs=False), True),
        (partial(timm.scheduler.create_scheduler_v2, sched="step", decay_epochs=1), False),
        (partial(transformers.get_linear_schedule_with_warmup, num_warmup_steps=2, num_training_steps=6), True),
    ],
)
def test_other_libraries_schedulers_give_the_rates_of_their_own_loops(make, by_step):
    used, model = [], ImageClassifier(small_net(), 4, optimizer=partial(SGD, lr=1), lr_scheduler=make)
    spy = LambdaCallback(on_before_optimizer_step=lambda _, __, optimizer: used.append(optimizer.param_groups[0]["lr"]))
    for epochs in (1, 3):
        trainer(spy, TemplateCheckpoint("%.pt"), max_epochs=epochs).fit(model, loader(batches(2)), ckpt_path="last")
    scheduler, expected = make(optimizer := SGD(model.parameters(), lr=1)), []
    scheduler = scheduler[0] if isinstance(scheduler, tuple) else scheduler
    for step in range(1, 7):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if not hasattr(scheduler, "step_update"):
            scheduler.step()
        elif by_step or step % 2 == 0:
            scheduler.step_update(step) if by_step else scheduler.step(step // 2)
    assert used == pytest.approx(expected)
    assert len(set(used)) > 2


@pytest.mark.filterwarnings("ignore:PlateauLRScheduler is deprecated")
def test_timms_plateau_follows_the_loss():
    make = partial(timm.scheduler.PlateauLRScheduler, patience_t=0, threshold=9, mode="min", decay_rate=0.5)
    model = ImageClassifier(small_net(), 4, optimizer=partial(SGD, lr=1e-3), lr_scheduler=make)
    (run := trainer(max_epochs=2)).fit(model, loader(), loader())
    assert run.optimizers[0].param_groups[0]["lr"] == 1e-3 / 4


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("name", ["lamb", "lookahead_adam", "adahessian", "muon", "madgrad"])
def test_timms_optimizers(name):
    model = ImageClassifier(small_net(), 4, optimizer=partial(timm.optim.create_optimizer_v2, opt=name, lr=0.01))
    before = copy.deepcopy(model)
    for epochs in (1, 2):
        trainer(TemplateCheckpoint("%.pt"), max_epochs=epochs).fit(model, loader(), ckpt_path="last")
    assert not torch.equal(model.net[0].weight, before.net[0].weight)


def test_a_schedule_free_optimizer_is_scored_and_saved_at_its_average():
    make, net = partial(schedulefree.SGDScheduleFree, lr=0.5), small_net()
    optimizer, expected = make((own := copy.deepcopy(net)).parameters()), []
    for _ in range(2):
        optimizer.train()
        for images, labels in batches():
            optimizer.zero_grad()
            cross_entropy(own.train()(images), labels).backward()
            optimizer.step()
        optimizer.eval()
        expected.append({f"net.{key}": value.clone() for key, value in own.state_dict().items()})
    model, stock = ImageClassifier(net, 4, optimizer=make), ModelCheckpoint(".", "stock", save_weights_only=True)
    (run := trainer(TemplateCheckpoint("%.pt"), stock, max_epochs=2)).fit(model, loader(), loader(batches(1)))
    saved = [dict(torch.load(path)["state_dict"]) for path in ("5.pt", "10.pt", "stock.ckpt")]
    torch.testing.assert_close([*saved, dict(model.state_dict())], [*expected, *expected[1:] * 2], atol=1e-5, rtol=0)
    loss = cross_entropy(own.eval()(batches()[0][0]), batches()[0][1])
    assert run.callback_metrics["val_loss"] == pytest.approx(loss.item(), abs=1e-4)


def test_a_subclass_may_keep_class_names_of_its_own():
    (model := ImageClassifier(small_net(), 4)).class_names = list("abcd")
    assert copy.deepcopy(model).class_names == list("abcd")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attack_warmup_epochs": 1}, "is for an `attack`"),
        ({"lr_interval": "step"}, "is for an `lr_scheduler`"),
        ({"lr_scheduler": partial(torch.optim.lr_scheduler.ReduceLROnPlateau, mode="max")}, 'mode="min"'),
    ],
)
def test_an_option_that_could_not_work_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        trainer().fit(ImageClassifier(small_net(), 4, **options), loader(), loader())


def test_a_scheduler_of_transformers_steps_at_each_step_behind_a_lambda():
    from transformers import get_linear_schedule_with_warmup

    model = ImageClassifier(small_net(), 4, lr_scheduler=lambda each: get_linear_schedule_with_warmup(each, 10, 20))
    (run := trainer()).fit(model, loader())
    assert run.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.001 * 5 / 10)
