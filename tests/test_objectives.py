import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from lightning_utils import BinarizeWeights, ImageClassifier, TemplateCheckpoint
from lightning_utils.attacks import PGD
from lightning_utils.binary import save_packed
from lightning_utils.objectives import TRADES, Distillation
from tests.helpers import assert_identical, batches, is_binary, loader, sgd, small_net, snapshot, trainer


def fitted(net, objective, *callbacks, items=None, **options):
    model = ImageClassifier(net, 4, optimizer=sgd, objective=objective, **options)
    torch.manual_seed(1)
    trainer(*callbacks).fit(model, items or loader())
    return model


def literal_loop(net, loss):
    optimizer = sgd(net.parameters())
    torch.manual_seed(1)
    for images, labels in batches(dtype=torch.float64):
        value = loss(images, labels)
        optimizer.zero_grad()
        value.backward()
        optimizer.step()


def fitted_in_double(net, objective):
    model = ImageClassifier(net, 4, optimizer=sgd, objective=objective)
    torch.manual_seed(1)
    trainer(precision="64-true").fit(model, iter(batches(dtype=torch.float64)))
    return model.net


@pytest.mark.parametrize(("temperature", "label_weight"), [(1, 0), (4, 0), (2, 0.3)])
def test_distillation_equals_a_literal_loop(temperature, label_weight):
    teacher, theirs = small_net().double(), small_net().double()
    before = snapshot(teacher)
    objective = Distillation(teacher.train(), temperature=temperature, label_weight=label_weight)
    ours = fitted_in_double(copy.deepcopy(theirs), objective)
    assert_identical(snapshot(teacher), before)

    def loss(images, labels):
        scores, taught = theirs(images), teacher.eval()(images).detach()
        soft = -((taught / temperature).softmax(1) * (scores / temperature).log_softmax(1)).sum(1).mean()
        return (1 - label_weight) * temperature**2 * soft + label_weight * functional.cross_entropy(scores, labels)

    literal_loop(theirs, loss)
    torch.testing.assert_close(snapshot(ours), snapshot(theirs))


def test_trades_equals_a_literal_loop():
    theirs, eps, step = small_net().double(), 0.1, 0.03
    ours = fitted_in_double(copy.deepcopy(theirs), TRADES(PGD(eps, step, 5), beta=3))

    def divergence(clean, moved):
        return (clean.softmax(1) * (clean.log_softmax(1) - moved.log_softmax(1))).sum(1).mean()

    def loss(images, labels):
        theirs.eval()
        attacked = images + 0.001 * torch.randn_like(images)
        for _ in range(5):
            attacked = attacked.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(divergence(theirs(images), theirs(attacked)), attacked)
            attacked = (attacked + step * gradient.sign()).clamp(images - eps, images + eps).clamp(0, 1)
        clean = theirs.train()(images)
        return functional.cross_entropy(clean, labels) + 3 * divergence(clean, theirs(attacked.detach()))

    literal_loop(theirs, loss)
    torch.testing.assert_close(snapshot(ours), snapshot(theirs))


def test_a_function_is_an_objective_and_validation_keeps_the_cross_entropy():
    def squares(model, images, labels):
        return functional.mse_loss(model(images), functional.one_hot(labels, 4).to(images))

    theirs = small_net().double()
    ours = fitted_in_double(copy.deepcopy(theirs), squares)
    literal_loop(theirs, lambda images, labels: squares(theirs, images, labels))
    torch.testing.assert_close(snapshot(ours), snapshot(theirs))
    ((images, labels),) = items = batches(1)
    (result,) = trainer().validate(ImageClassifier(ours.float(), 4, objective=squares), loader(items), verbose=False)
    assert result["val_loss"] == pytest.approx(functional.cross_entropy(ours.eval()(images), labels).item())


def test_a_teacher_is_in_no_optimizer_checkpoint_or_selection():
    teacher = small_net()
    model = fitted(small_net(), Distillation(teacher), BinarizeWeights(), TemplateCheckpoint("m.%.pt"))
    saved = torch.load("m.5.pt", weights_only=True)
    assert list(saved["state_dict"]) == [f"net.{key}" for key in teacher.state_dict()]
    assert len(saved["optimizer_states"][0]["state"]) == len(list(teacher.parameters()))
    assert is_binary(model.net[2].weight)
    assert not is_binary(teacher[2].weight)
    assert all(parameter.grad is None for parameter in teacher.parameters())


@pytest.mark.parametrize("path", ["t.5.pt", "t.safetensors"])
def test_a_teacher_from_a_file_brings_its_normalization(path):
    teacher = fitted(small_net(), None, BinarizeWeights(), TemplateCheckpoint("t.%.pt"), mean=[0.4] * 3, std=[0.2] * 3)
    save_packed(teacher, "t.safetensors")
    student, ((images, labels),) = small_net().eval(), batches(1)
    expected = functional.cross_entropy(student(images), teacher.eval()(images).softmax(1))
    torch.testing.assert_close(Distillation(small_net(), weights=path)(student, images, labels), expected)
    with pytest.raises(ValueError, match="holds the teacher's normalization"):
        Distillation(small_net(), weights=path, mean=[0] * 3, std=[1] * 3)(student, images, labels)


def test_a_teacher_that_would_get_other_images_than_it_knows_is_refused():
    with pytest.raises(ValueError, match="how the teacher's images were normalized"):
        fitted(small_net(), Distillation(small_net()), mean=[0.5] * 3, std=[0.5] * 3)


def test_a_teacher_that_ends_in_a_softmax_teaches_the_same():
    teacher, student, (batch,) = small_net(), small_net(), batches(1)
    losses = [Distillation(x, temperature=2)(student, *batch) for x in (teacher, nn.Sequential(teacher, nn.Softmax(1)))]
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize("make", [lambda: Distillation(small_net(), label_weight=0.5), lambda: TRADES(PGD(steps=4))])
def test_one_hot_rows_train_as_their_labels_do(make):
    results = []
    for items in (batches(), [(images, functional.one_hot(labels, 4).float()) for images, labels in batches()]):
        torch.manual_seed(0)
        results.append(snapshot(fitted(small_net(), make(), items=iter(items))))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda net: Distillation(net), {}, "shares weights"),
        (lambda _: Distillation(small_net(classes=5)), {}, "Both must have the data's classes"),
        (lambda _: Distillation("teacher.pt"), {}, "goes into `weights`"),
        (lambda _: Distillation(small_net(), temperature=0), {}, "above 0"),
        (lambda _: Distillation(small_net(), label_weight=2), {}, "label_weight"),
        (lambda _: Distillation(small_net()), {"label_smoothing": 0.1}, "which `objective` replaces"),
        (lambda _: TRADES(PGD), {}, "must be an attack"),
        (lambda _: TRADES(PGD()), {"attack_warmup_epochs": 1}, "not for an objective's"),
        (lambda _: lambda model, images, labels: model(images), {}, "one number"),
    ],
)
def test_mistakes(make, options, message):
    net = small_net()
    with pytest.raises((ValueError, TypeError), match=message):
        fitted(net, make(net), items=iter(batches()), **options)
