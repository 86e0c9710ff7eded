import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from torch import nn
from torchvision.transforms import v2

from lightning_utils import AdversarialEvaluation, BinarizeWeights, DigitsDataModule, ImageClassifier
from lightning_utils.attacks import FGSM, PGD
from lightning_utils.binary import binarized
from lightning_utils.objectives import TRADES
from tests.helpers import TWO_RANKS, Stranger, assert_identical, batches, loader, small_net, snapshot, trainer


def digits():
    return DigitsDataModule(val_size=51, test_size=51, batch_size=10)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    model = Stranger(nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10)))
    trainer().fit(model, DigitsDataModule(drop_last=True).train_dataloader())
    return model


def by_hand(model, batches, eps=0.08):
    images, labels = (torch.cat(parts) for parts in zip(*batches, strict=True))
    scores = model.eval()(images.requires_grad_())
    (gradient,) = torch.autograd.grad(nn.functional.cross_entropy(scores, labels), images)
    robust = (scores.argmax(1) == labels) & (model((images + eps * gradient.sign()).clamp(0, 1)).argmax(1) == labels)
    model.train()
    return robust.float().mean().item()


@pytest.mark.parametrize("options", [{}, {"precision": "bf16-mixed"}, TWO_RANKS], ids=str)
def test_a_strangers_module(model, options):
    before, data = snapshot(model), digits()
    run = trainer(
        AdversarialEvaluation(FGSM(0.08), max_val_batches=1), AdversarialEvaluation(FGSM(0.0), name="clean"), **options
    )
    logged = {**run.validate(model, data, verbose=False)[0], **run.test(model, data, verbose=False)[0]}
    for split, images in (("val", data.val_dataloader()), ("test", data.test_dataloader())):
        tolerance = 0.021 if "precision" in options else 1e-6
        assert logged[f"{split}_robust_top1"] == pytest.approx(by_hand(model, images), abs=tolerance)
        assert 0.1 < logged[f"{split}_robust_top1"] < logged[f"{split}_clean_top1"]
    assert_identical(snapshot(model), before)
    assert all(module.training for module in model.modules())


def test_an_image_that_is_wrong_when_clean_is_not_robust():
    data = [{"image": torch.eye(4), "label": torch.tensor([0, 0, 0, 3])}]
    model = Stranger(nn.Identity())
    model.forward = lambda images: 2 * images
    model.test_step = lambda batch, batch_idx, dataloader_idx: None
    helpful = AdversarialEvaluation(lambda model, images, labels: torch.eye(4)[labels])
    helpful.attack.needs_gradients = False
    results = trainer(helpful).test(model, [loader(data), loader([(torch.eye(4), torch.arange(4))])], verbose=False)
    assert results[0] == {"test_robust_top1/dataloader_idx_0": 0.5, "test_robust_top1/dataloader_idx_1": 1.0}


def test_it_can_be_monitored_and_limited_and_does_not_disturb_training():
    def fit(*callbacks):
        torch.manual_seed(0)
        model = Stranger(nn.Sequential(nn.Dropout(), small_net()))
        run = trainer(*callbacks, max_epochs=2, num_sanity_val_steps=1)
        run.fit(model, loader(), loader())
        return snapshot(model), run

    sizes = []

    def attack(model, images, labels):
        sizes.append(len(images))
        return PGD(steps=1)(model, images, labels)

    saver, stopper = (
        ModelCheckpoint(".", monitor="val_robust_top1", mode="max"),
        EarlyStopping("val_robust_top1", mode="max"),
    )
    weights, _ = fit(AdversarialEvaluation(attack, max_val_batches=2), saver, stopper)
    assert (sizes[0], sum(sizes[1:3]), sum(sizes[3:])) == (8, 16, 16)  # the sanity check, and two epochs
    assert 0 < saver.best_model_score == stopper.best_score < 1
    assert_identical(weights, fit()[0])


def test_it_attacks_the_binary_network(model):
    data = digits()
    (result,) = trainer(AdversarialEvaluation(FGSM(0.08)), BinarizeWeights(binary_first=True)).test(
        model, data, verbose=False
    )
    with binarized(model, binary_first=True):
        assert result["test_robust_top1"] == pytest.approx(by_hand(model, data.test_dataloader()))


def test_mistakes():
    with pytest.raises(ValueError, match="own `name`"):
        trainer(AdversarialEvaluation(PGD()), AdversarialEvaluation(FGSM())).test(Stranger(), loader())
    with pytest.raises(TypeError, match=r"PGD\(\)"):
        AdversarialEvaluation(PGD)
    with pytest.raises(ValueError, match="NaN"):
        trainer(AdversarialEvaluation(lambda _, x, y: x * torch.nan)).test(Stranger(), loader(batches(1)))


def test_a_budget_is_in_pixels_wherever_the_normalization_is(model):
    def robust(module, data):
        return trainer(AdversarialEvaluation(PGD(0.08))).test(module, data, verbose=False)[0]["test_robust_top1"]

    data = digits()
    scaled = Stranger(model.net)
    scaled.forward = lambda images: model(images * 0.376 + 0.3053)
    data.normalize = True
    assert 0.1 < robust(scaled, data) == robust(scaled, data.test_dataloader()) == robust(model, digits())


@pytest.mark.parametrize(
    "options",
    [
        {"normalize": True, "return_index": True, "eval_crops": 2},
        {"augment": [v2.MixUp(), v2.RandomErasing(1.0, value="random")]},
        {"augment": [v2.GaussianNoise(clip=False), v2.Normalize([0.5], [0.25])]},
    ],
)
@pytest.mark.parametrize("as_objective", [False, True])
def test_adversarial_training_takes_whatever_our_loaders_serve(options, as_objective):
    attack, inputs = PGD(0.1, steps=2), []
    net = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    net.register_forward_pre_hook(lambda net, args: inputs.append(args[0]) if net.training else None)
    model = ImageClassifier(net, 10, **{"objective": TRADES(attack)} if as_objective else {"attack": attack})
    clean = LambdaCallback(on_train_batch_start=lambda _, __, batch, ___: inputs.append(batch[0]))
    data = DigitsDataModule(val_size=10, **options)
    trainer(clean, AdversarialEvaluation(attack), limit_train_batches=1).fit(model, data)
    std = (data.dataset_train.statistics or [[0], [1]])[1][0]
    assert (inputs[-1] - inputs[0]).abs().max().item() * std == pytest.approx(0.1, abs=1e-5)
