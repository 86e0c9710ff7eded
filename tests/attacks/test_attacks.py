import importlib

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from lightning_utils.attacks import FGSM, PGD, AdvertorchAttack
from lightning_utils.attacks.base import run_attack
from tests.helpers import assert_identical, batches, small_net, snapshot


@pytest.fixture
def batch():
    images, labels = batches(1, size=16)[0]
    return (images * 1.4 - 0.2).clamp(0, 1), labels  # with pixels at both ends


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    "attack",
    [FGSM(), FGSM(step_size=10 / 255, random_start=True), PGD(restarts=2), PGD(0.5, 0.2, norm="l2", restarts=2)],
    ids=repr,
)
def test_results_use_the_budget_and_stay_inside(batch, attack, dtype):
    net, images = small_net().to(dtype).eval(), batch[0].to(dtype)
    with torch.inference_mode():
        attacked = attack(net, images.clone(), batch[1].clone())
    size = (attacked.double() - images.double()).flatten(1).norm(2 if attack.norm == "l2" else torch.inf, dim=1)
    assert attacked.dtype == dtype
    assert 0.9 * attack.eps < size.max() <= attack.eps + 1e-6
    assert 0 <= attacked.min() <= attacked.max() <= 1
    net.double()
    assert cross_entropy(net(attacked.double()), batch[1]) > cross_entropy(net(images.double()), batch[1])


def test_fgsm_is_one_signed_step(batch):
    net, images = small_net().eval(), batch[0].clone().requires_grad_()
    cross_entropy(net(images), batch[1]).backward()
    torch.testing.assert_close(FGSM(0.1)(net, *batch), (images + 0.1 * images.grad.sign()).clamp(0, 1))


@pytest.mark.parametrize(("norm", "name", "eps"), [("linf", "LinfPGDAttack", 0.1), ("l2", "L2PGDAttack", 0.8)])
def test_pgd_equals_advertorchs(batch, norm, name, eps):
    net, theirs = small_net(), AdvertorchAttack(name, eps=eps, eps_iter=eps / 4, nb_iter=10, rand_init=False)
    torch.testing.assert_close(PGD(eps, eps / 4, 10, norm, random_start=False)(net, *batch), theirs(net, *batch))
    assert not hasattr(importlib.import_module("torch.autograd.gradcheck"), "zero_gradients")


@pytest.mark.filterwarnings("ignore:.*cannot cross")
def test_restarts_keep_the_worst_case_of_each_image(batch):
    net, (images, labels) = small_net().eval(), batch
    torch.manual_seed(1)
    tries = torch.stack([PGD(0.3, 0.01, 1)(net, *batch) for _ in range(4)])
    harm = torch.stack(
        [cross_entropy(net(x), labels, reduction="none") + 100 * (net(x).argmax(1) != labels) for x in tries]
    )
    torch.manual_seed(1)
    assert_identical(PGD(0.3, 0.01, 1, restarts=4)(net, *batch), tries[harm.argmax(0), range(len(images))])
    assert len(harm.argmax(0).unique()) > 1


@pytest.mark.filterwarnings("ignore:.*cannot cross")
def test_a_restart_that_fooled_the_model_outranks_all_later_harmless_ones():
    def model(x):  # wrong below 0.45, though with a lower loss than where it is right
        is_wrong = x.flatten(1) < 0.45
        scores = torch.where(is_wrong, torch.tensor([0, 0.1, -9]), torch.tensor([0.1, 0, 0]))
        return scores + 1e-3 * x.flatten(1) * torch.tensor([1, 0, 0])

    images, labels = torch.full((200, 1, 1, 1), 0.5), torch.zeros(200, dtype=torch.long)
    torch.manual_seed(1)
    ever = torch.stack([model(PGD(0.1, 0.001, 1)(model, images, labels)).argmax(1) for _ in range(4)]).amax(0)
    torch.manual_seed(1)
    assert_identical(model(PGD(0.1, 0.001, 1, restarts=4)(model, images, labels)).argmax(1), ever)
    assert 0.5 < ever.float().mean() < 0.9


@pytest.mark.parametrize("attack", [PGD(0.3, 0.05), PGD(3.0, 0.5, norm="l2")], ids=repr)
def test_confidence_does_not_pass_for_robustness(batch, attack):
    net = nn.Sequential(nn.Flatten(), nn.Linear(108, 4))
    net[1].weight.data *= 1e5
    labels = net(batch[0]).argmax(1)
    assert (net(attack(net, batch[0], labels)).argmax(1) != labels).all()


def vandal(model, images, labels):
    model.train().requires_grad_()
    model(images).sum().backward()
    model[0].weight.data.zero_()
    labels.zero_()
    return images.zero_()


@pytest.mark.parametrize(
    "make",
    [
        PGD,
        lambda: vandal,
        lambda: AdvertorchAttack("GradientSignAttack", eps=0.1),
        lambda: AdvertorchAttack("CarliniWagnerL2Attack", max_iterations=10, binary_search_steps=1),
        lambda: AdvertorchAttack("MomentumIterativeAttack", nb_iter=2),
    ],
)
def test_the_model_and_the_batch_are_left_as_they_were(batch, make):
    net = small_net()
    net[0].eval()
    net[2].bias.requires_grad = False
    net[7].weight.grad = torch.ones_like(net[7].weight)

    def state():
        flags = [m.training for m in net.modules()] + [p.requires_grad for p in net.parameters()]
        return (
            snapshot(net),
            flags,
            [p.grad is not None and p.grad.clone() for p in net.parameters()],
            [x.clone() for x in batch],
        )

    before = state()
    assert not torch.equal(run_attack(make(), net, *batch), batch[0])
    assert_identical(state(), before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, y: PGD()(small_net(), x - 0.5, y), "normalize"),
        (lambda x, y: AdvertorchAttack("GradientSignAttack")(small_net(), x * 255, y), "normalize"),
        (lambda x, y: PGD()(small_net(), x, y[1:]), "label"),
        (lambda x, y: PGD()(lambda x: small_net()(x).detach(), x, y), "No gradient"),
        (lambda x, y: run_attack(lambda *_: (x, x), small_net(), x, y), "returned tuple"),
        (lambda x, y: PGD(8), "8/255"),
        (lambda x, y: PGD(-1), "eps"),
        (lambda x, y: PGD(norm="l1"), "norm"),
        (lambda x, y: AdvertorchAttack("LinfPGD"), "LinfPGDAttack"),
        (lambda x, y: AdvertorchAttack("LinfPGDAttack", steps=3), "steps.*nb_iter"),
    ],
)
def test_bad_input(batch, call, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        call(*batch)


def test_an_attack_that_cannot_work_says_so(batch):
    with pytest.warns(UserWarning, match="cannot cross"):
        PGD(0.3, 0.01)
    net = small_net()
    for blunt in (torch.round, lambda x: torch.where(x > 2, (x - 2).sqrt(), x)):
        with pytest.warns(UserWarning, match="NaN or all zero"):
            FGSM()(lambda x, blunt=blunt: net(blunt(x)), *batch)
