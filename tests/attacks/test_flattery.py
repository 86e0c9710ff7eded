"""An attack that does not attack must not pass for robustness."""

import inspect
import warnings

import pytest
import torch
from torch import nn

from lightning_utils import AdversarialEvaluation, ImageClassifier, UsageError, UsageWarning
from lightning_utils.attacks import FGSM, PGD, AdvertorchAttack, Attack, AutoAttack
from lightning_utils.attacks.advertorch import import_attacks
from lightning_utils.binary import BinaryActivation
from lightning_utils.models import XNORNet
from tests.helpers import Stranger, loader, small_net, trainer

BUDGETED = {"eps": 0.3, "eps_iter": 0.05, "nb_iter": 10}
L1, L2 = {"eps": 4.0, "eps_iter": 1.0, "nb_iter": 10}, {"eps": 1.0, "eps_iter": 0.2, "nb_iter": 10}
SEARCH = {"max_iterations": 40, "binary_search_steps": 3, "initial_const": 1.0}
OPTIONS = {
    **dict.fromkeys(["GradientSignAttack", "FGSM"], {"eps": 0.3}),  # noqa: RUF024
    **dict.fromkeys(["GradientAttack", "FGM"], {"eps": 1.0}),  # noqa: RUF024
    **{f"Linf{name}Attack": BUDGETED for name in ("BasicIterative", "PGD", "MomentumIterative")},
    **{f"L2{name}Attack": L2 for name in ("BasicIterative", "PGD", "MomentumIterative")},
    **{f"{norm}FABAttack": {"n_iter": 5} for norm in ("", "Linf", "L2", "L1")},
    **{name: {"theta": 1.0, "gamma": 0.5} for name in ("JacobianSaliencyMapAttack", "JSMA")},
    **{name: {**SEARCH, "learning_rate": 0.1} for name in ("CarliniWagnerL2Attack", "ElasticNetL1Attack")},
    "PGDAttack": BUDGETED,
    "MomentumIterativeAttack": BUDGETED,
    "L1PGDAttack": L1,
    "SparseL1DescentAttack": L1,
    "DDNL2Attack": {"nb_iter": 20},
    "LBFGSAttack": SEARCH,
    "SpatialTransformAttack": {"max_iterations": 40, "initial_const": 0.01},
    "SinglePixelAttack": {"max_pixels": 16},
    "LocalSearchAttack": {"round_ub": 3, "t": 2, "d": 1},
    "LinfSPSAAttack": {"eps": 0.3, "lr": 0.1, "nb_iter": 5, "nb_sample": 16},
}
REFUSED = {"FastFeatureAttack", "ChooseBestAttack"}


def linear_case(classes=5, count=24):
    """A linear model that is right on every image, though by little."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, classes))
    nn.init.normal_(model[1].weight)
    model[1].bias.data = -0.5 * model[1].weight.data.sum(1)
    images = 0.3 + 0.4 * torch.rand(count, 1, 4, 4)
    return model, images, model(images).argmax(1)


def accuracy(model, images, labels):
    return (model(images).argmax(1) == labels).float().mean().item()


def steep_line():
    linear = nn.Linear(1, 2)
    linear.weight.data, linear.bias.data = torch.tensor([[-500.0], [500.0]]), torch.tensor([250.0, -250.0])
    return nn.Sequential(nn.Flatten(), linear), torch.tensor([0.501, 0.7, 0.7]).view(3, 1, 1, 1), torch.ones(3).long()


def test_every_attack_of_advertorch_is_judged_here():
    attacks = import_attacks()
    offered = {name for name, x in vars(attacks).items() if inspect.isclass(x) and issubclass(x, attacks.Attack)}
    assert offered - {"Attack"} == OPTIONS.keys() | REFUSED


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", OPTIONS)
def test_an_attack_of_advertorch_harms_the_model(name):
    model, images, labels = linear_case()
    attacked = AdvertorchAttack(name, **OPTIONS[name])(model, images, labels)
    assert accuracy(model, attacked, labels) <= 0.5
    assert attacked.flatten(1).any(1).all()


@pytest.mark.parametrize("name", sorted(REFUSED))
def test_one_that_cannot_is_refused(name):
    with pytest.raises(ValueError, match="cannot run here"):
        AdvertorchAttack(name)


@pytest.mark.filterwarnings("ignore")
def test_fab_keeps_to_a_budget_that_it_is_given():
    model, images, labels = linear_case()
    distances = [
        (AdvertorchAttack("LinfFABAttack", n_iter=5, **options)(model, images, labels) - images).abs().max()
        for options in ({}, {"eps": 0.02})
    ]
    assert distances[0] > 0.02 >= distances[1] > 0


@pytest.mark.parametrize(
    "make",
    [
        lambda: PGD(0.3, 0.05, 10, random_start=False),
        lambda: FGSM(0.3),
        lambda: AdvertorchAttack("LinfBasicIterativeAttack", **BUDGETED),
        lambda: AutoAttack(0.3, attacks=["apgd-ce"]),
    ],
)
def test_a_final_softmax_is_noticed(make):
    logits, images, labels = steep_line()
    with pytest.warns(UserWarning) as seen:  # noqa: PT030
        make()(nn.Sequential(logits, nn.Softmax(1)), images, labels)
    assert any("ends in a softmax" in str(each.message) for each in seen)


def test_a_confident_model_without_one_is_attacked_in_silence():
    model, images, labels = steep_line()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert accuracy(model, PGD(0.3, 0.05, 10, random_start=False)(model, images, labels), labels) == 0


@pytest.mark.parametrize("attack", [PGD(0.1, 0.05, 2), "LinfPGDAttack"])
def test_one_image_without_a_gradient_is_noticed_among_others(attack):
    attack = AdvertorchAttack(attack, eps=0.1, eps_iter=0.05, nb_iter=2) if isinstance(attack, str) else attack
    line, _, labels = steep_line()
    images = torch.tensor([0.55, 0.55, 0.9]).view(3, 1, 1, 1)
    with pytest.warns(UserWarning, match="gradient of some images"):
        attack(nn.Sequential(nn.Hardtanh(0, 0.7), line), images, labels)


@pytest.mark.filterwarnings("ignore:.*gradient of some images")
def test_binary_activations_call_for_a_gradient_free_attack():
    model, images, labels = XNORNet(width=2, in_channels=1).eval(), torch.rand(2, 1, 8, 8), torch.tensor([0, 1])
    with pytest.warns(UserWarning, match="binary activations.*gradient-free"):
        PGD()(model, images, labels)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*gradient-free")
        AutoAttack(0.3, attacks=["square"])(model, images, labels)


@pytest.mark.parametrize(
    ("attack", "message"),
    [
        (lambda model, images, labels: images, "harms no image"),
        (lambda model, images, labels: 2 * images - FGSM(0.01)(model, images, labels), "helps the model"),
    ],
)
def test_the_evaluation_notices_a_strangers_attack_that_does_not_attack(attack, message):
    model, images, labels = linear_case()
    with pytest.warns(UsageWarning, match=message):
        trainer(AdversarialEvaluation(attack)).validate(Stranger(model), loader([(images, labels)]), verbose=False)
    with pytest.raises(UsageError, match=message):
        trainer(AdversarialEvaluation(attack)).test(Stranger(model), loader([(images, labels)]), verbose=False)


@pytest.mark.parametrize(("norm", "dual", "eps"), [("linf", 1, 0.03), ("l2", 2, 0.1)])
def test_autoattack_finds_the_exact_robust_accuracy_of_a_linear_model(norm, dual, eps):
    model, images, labels = linear_case()
    weight, scores = model[1].weight.detach(), model(images).detach()
    reach = eps * (weight[labels, None] - weight).norm(dual, dim=2)
    exact = (scores.gather(1, labels[:, None]) - scores >= reach).all(1).float().mean().item()
    assert 0.2 < exact < 0.8
    evaluation = AdversarialEvaluation(AutoAttack(eps, norm=norm, attacks=["apgd-ce", "apgd-t", "fab-t"]))
    (result,) = trainer(evaluation).test(Stranger(model), loader([(images, labels)]), verbose=False)
    assert result["test_robust_top1"] == pytest.approx(exact)


@pytest.mark.parametrize("name", ["apgd-t", "fab-t"])
def test_a_targeted_attack_tries_the_least_likely_class_too(name):
    linear = nn.Linear(2, 5)  # only the last class is within reach, and each rival has a slope away from it
    linear.weight.data = torch.tensor([[0, 0], [-0.1, 0], [-0.1, 0], [-0.1, 0], [100, 0]])
    linear.bias.data = torch.tensor([0, -1, -2, -3, -55.0])
    model, labels = nn.Sequential(nn.Flatten(), linear), torch.zeros(2, dtype=torch.long)
    attacked = AutoAttack(0.1, attacks=[name])(model, torch.full((2, 1, 1, 2), 0.5), labels)
    assert model(attacked).argmax(1).tolist() == [4, 4]


def test_autoattack_with_three_classes_leaves_the_targeted_attacks_out():
    model, images, labels = linear_case(classes=3)
    with pytest.warns(UserWarning, match=r"leaves out \['apgd-t', 'fab-t'\]"):
        assert accuracy(model, AutoAttack(0.3)(model, images, labels), labels) == 0
    with pytest.raises(ValueError, match="cannot run with 3 classes"):
        AutoAttack(0.3, attacks=["apgd-t"])(model, images, labels)


@pytest.mark.parametrize("make", [PGD, FGSM, AutoAttack])
def test_a_budget_as_a_fraction(make):
    assert make("8/255").eps == make(" 8 / 255 ").eps == 8 / 255
    for text in ("8/0", "eight", "-8/255", "8/255/2", "8"):
        with pytest.raises(ValueError, match="eps"):
            make(text)


@pytest.mark.parametrize(
    "make",
    [
        lambda: PGD(0.3),
        lambda: PGD(1.0, norm="l2"),
        lambda: PGD(0.3, steps=1),
        lambda: AdvertorchAttack("L2PGDAttack", eps=1.0),
    ],
)
def test_the_default_step_follows_the_budget(make):
    model, images, labels = linear_case()
    assert accuracy(model, make()(model, images, labels), labels) <= 0.1
    assert PGD().step_size == PGD("8/255", steps=50).step_size == 2 / 255


def scored(model, images, labels, *evaluations, stage="test"):
    return getattr(trainer(*evaluations), stage)(Stranger(model), loader([(images, labels)]), verbose=False)[0]


def plain_fgsm(model, images, labels):
    (gradient,) = torch.autograd.grad(nn.functional.cross_entropy(model(images.requires_grad_()), labels), images)
    return (images + 0.3 * gradient.sign()).clamp(0, 1)


class Noisy(nn.Module):
    def forward(self, images):
        return images + 0.05 * torch.randn_like(images)


@pytest.mark.parametrize(
    ("cause", "around", "make"),
    [
        ("binary activations.*AutoAttack", lambda net: [BinaryActivation(), net], lambda: PGD(0.3)),
        ("binary activations", lambda net: [BinaryActivation(), net], lambda: plain_fgsm),
        ("ends in a softmax", lambda net: [net, nn.Softmax(1)], lambda: PGD(0.3)),
        ("ends in a softmax", lambda net: [net, nn.Softmax(1)], lambda: plain_fgsm),
        ("softmax saturates", lambda net: [net], lambda: plain_fgsm),
        ("NaN or all zero.*AutoAttack", lambda net: [nn.Hardtanh(0, 0.6), net], lambda: FGSM(0.05)),
        ("draws noise.*noise_draws", lambda net: [Noisy(), net], lambda: PGD(0.3)),
        ("cannot cross", lambda net: [net], lambda: PGD(0.3, 0.001)),
    ],
)
def test_a_figure_that_flatters_is_refused_in_a_test_and_logged_in_validation(cause, around, make):
    line, images, labels = steep_line()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UsageWarning)
        evaluation, model = AdversarialEvaluation(make()), nn.Sequential(*around(line))
        assert "val_robust_top1" in scored(model, images, labels, evaluation, stage="validate")
    with pytest.raises(UsageError, match=f"test_robust_top1 would be too high.*{cause}"):
        scored(model, images, labels, evaluation)


def test_what_is_not_known_to_flatter_is_logged():
    model, images, labels = linear_case()
    through_softmax = scored(nn.Sequential(model, nn.Softmax(1)), images, labels, AdversarialEvaluation(PGD(0.03)))
    assert (
        0
        < through_softmax["test_robust_top1"]
        == scored(model, images, labels, AdversarialEvaluation(PGD(0.03)))["test_robust_top1"]
    )
    averaging = AdversarialEvaluation(PGD(0.3, noise_draws=4))
    assert scored(nn.Sequential(Noisy(), model), images, labels, averaging)["test_robust_top1"] == 0


def test_beside_a_gradient_free_attack_an_image_must_withstand_both():
    class Darken(Attack):
        needs_gradients, eps = False, 0.15

        def perturb(self, model, images, labels):
            return images - 0.15

    line, images, labels = steep_line()
    images[2], model = 0.9, nn.Sequential(nn.Threshold(0.6, 0), nn.Hardtanh(0, 0.55), line)
    free = AdversarialEvaluation(Darken(), name="free")
    result = scored(model, images, labels, AdversarialEvaluation(FGSM(0.15)), free)
    assert result["test_robust_top1"] == result["test_free_top1"] == pytest.approx(1 / 3)
    with pytest.raises(UsageError, match="gradient-free"):
        scored(model, images, labels, AdversarialEvaluation(FGSM(0.2)), free)


@pytest.mark.parametrize("last", [nn.Sigmoid(), nn.Tanh()])
def test_squashed_scores_are_refused(last):
    model = ImageClassifier(nn.Sequential(small_net(), last), 4)
    with pytest.raises(UsageError, match="ends in a sigmoid or a tanh"):
        trainer(AdversarialEvaluation(PGD(0.1, steps=2))).test(model, loader(), verbose=False)


def test_short_steps_are_refused_behind_a_function():
    with pytest.warns(UsageWarning, match="cannot cross"):
        attack = PGD(0.1, 0.001, 2)
    callback = AdversarialEvaluation(lambda *arguments: attack(*arguments))
    with pytest.raises(UsageError, match="too high.*cannot cross"):
        trainer(callback).test(ImageClassifier(small_net(), 4), loader(), verbose=False)
