"""The loaders under a real Trainer."""

import multiprocessing
import pickle
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import BasePredictionWriter, LambdaCallback, ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import move_data_to_device
from torch import nn
from torch.nn.functional import cross_entropy
from torchvision import transforms
from torchvision.transforms import v2

from lightning_utils import CIFAR10DataModule, DigitsDataModule, ImageClassifier, TemplateCheckpoint, TensorDataModule
from lightning_utils.data.loading.loader import Loaders
from lightning_utils.models import ConvNet
from tests.data import formats
from tests.data.test_contract import everything
from tests.helpers import TWO_RANKS, Crash, Stranger, assert_identical, small_net, trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*not the official")


@pytest.fixture
def cifar():
    formats.write("d", formats.cifar10())
    return lambda **options: CIFAR10DataModule("d", **{"train_size": 20, "batch_size": 6, **options})


class Recorder(Stranger):
    def __init__(self, peek=False):
        super().__init__(small_net(classes=10))
        self.seen, self.peek = [], peek

    def configure_optimizers(self):
        if self.peek:  # this makes Lightning start the loader before it restores the run
            assert self.trainer.estimated_stepping_batches
        return super().configure_optimizers()

    def training_step(self, batch, batch_idx):
        self.seen.append(tuple(batch))
        return super().training_step(batch[:2], batch_idx)

    def on_train_end(self):
        torch.save(self.seen, f"seen{self.global_rank}.pt")


def seen(data, *callbacks, seed=1, ckpt_path=None, peek=False, **options):
    seed_everything(seed, verbose=False)
    trainer(*callbacks, **{"max_epochs": 3, **options}).fit(Recorder(peek), data, ckpt_path=ckpt_path)
    return torch.load("seen0.pt")


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ({}, {}),
        ({}, {"peek": True}),
        ({}, {"limit_train_batches": 3}),
        ({}, {"max_steps": 11, "max_epochs": -1, "peek": True}),
        ({}, {"val_check_interval": 2, "reload_dataloaders_every_n_epochs": 1}),
        ({"val_split": 0}, {"max_steps": 11, "max_epochs": -1}),
        ({"num_workers": 1}, {"peek": True, "limit_val_batches": 0}),
        ({"train_transforms": transforms.RandomRotation(30)}, {}),
        ({"batch_size": 3}, TWO_RANKS),
    ],
    ids=str,
)
def test_a_resume_gives_the_batches_of_an_uninterrupted_run(cifar, data, options):
    savers = TemplateCheckpoint("step.%", every_n_train_steps=1), TemplateCheckpoint("epoch.%")
    whole = seen(cifar(**data), *savers, **options)
    per_epoch = options.get("limit_train_batches", 4)
    for kind, step in (
        ("step", 2),
        ("step", per_epoch),
        ("step", per_epoch + 1),
        ("epoch", per_epoch),
        ("epoch", 2 * per_epoch),
    )[:: 2 if "devices" in options else 1]:
        assert_identical(seen(cifar(**data), seed=2, ckpt_path=f"{kind}.{step}", **options), whole[step:])


@pytest.mark.parametrize("stop", [3, 4, 6])
@pytest.mark.parametrize("how", ["max_steps", "should_stop", "crash"])
def test_a_stopped_run_goes_on_where_it_stopped(cifar, stop, how):
    whole, saver = seen(cifar()), TemplateCheckpoint("%.pt", every_n_train_steps=100, save_on_exception=True)
    if how == "crash":
        with pytest.raises(RuntimeError, match="crash"):
            seen(cifar(), saver, Crash(stop))
    elif how == "max_steps":
        seen(cifar(), saver, max_steps=stop)
    else:
        seen(
            cifar(),
            saver,
            LambdaCallback(on_train_batch_end=lambda run, *_: setattr(run, "should_stop", run.global_step == stop)),
        )
    start = f"{stop}.pt"  # "last" would refuse another seed
    assert_identical(
        seen(cifar(), saver, seed=2, ckpt_path=start, max_steps=12 if how == "max_steps" else -1), whole[stop:]
    )


def test_a_bare_loader_resumes_too(cifar):
    whole = seen(cifar().train_dataloader(), ModelCheckpoint(".", "{step}", every_n_train_steps=6, save_top_k=-1))
    assert_identical(seen(cifar().train_dataloader(), seed=2, ckpt_path="step=6.ckpt"), whole[6:])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_bare_loader_augments_each_epoch_anew_on_two_ranks(cifar, workers):
    """Lightning wraps its sampler there."""

    def loader():
        return cifar(batch_size=3, return_index=True, num_workers=workers).train_dataloader()

    batches, plain = seen(loader(), **TWO_RANKS), loader()
    plain.sampler.run_seed = 1
    for epoch in range(3):
        expected = {int(index): image for x, _, indices in plain for image, index in zip(x, indices, strict=True)}
        for images, _, indices in batches[4 * epoch : 4 * epoch + 4]:
            assert torch.equal(images, torch.stack([expected[index] for index in indices.tolist()]))
    assert len(batches) == 12


def test_a_callback_may_run_through_the_loader(cifar):
    lengths = []

    def count(run, *_):
        lengths.extend(
            len(everything(loader)[1]) for loader in (run.train_dataloader, run.datamodule.train_dataloader())
        )

    assert_identical(seen(cifar(), LambdaCallback(on_train_batch_end=count)), seen(cifar()))
    assert set(lengths) == {20}


def jitter(image):
    return transforms.functional.to_tensor(image) * random.random() * np.random.rand() * torch.rand(())


@pytest.mark.parametrize(("method", "transform"), [("fork", None), ("fork", jitter), ("spawn", None)])
def test_workers_change_nothing(cifar, method, transform):
    expected, before = seen(cifar(train_transforms=transform)), multiprocessing.get_start_method()
    multiprocessing.set_start_method(method, force=True)
    try:
        assert_identical(seen(cifar(train_transforms=transform, num_workers=1), limit_val_batches=0), expected)
    finally:
        multiprocessing.set_start_method(before, force=True)
    assert not torch.equal(*(torch.cat([x for x, _ in expected[i : i + 4]]).sum() for i in (0, 4)))


def test_ranks_share_each_epoch_even_unseeded():
    class Unseeded(TensorDataModule):
        def setup(self, stage):
            torch.manual_seed(self.trainer.global_rank)
            super().setup(stage)

    data = Unseeded(formats.noise(10, 3, 6, 6), range(10), val_split=0, test_split=0, batch_size=2)
    trainer(**TWO_RANKS).fit(Recorder(), data)
    assert sorted(label for rank in (0, 1) for _, y in torch.load(f"seen{rank}.pt") for label in y.tolist()) == list(
        range(10)
    )


class Counting(ImageClassifier):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.log("count", float(len(batch[1])), reduce_fx="sum", sync_dist=True, batch_size=1)
        if self.trainer.datamodule.batch_size > 1:
            self.trainer.strategy.barrier()  # hangs unless the ranks have equally many batches


@pytest.mark.parametrize(("count", "batch_size"), [(5, 2), (5, 1), (1, 4)])
def test_each_sample_counts_once_on_two_ranks(count, batch_size):
    data = DigitsDataModule(train_size=8, val_size=count, test_size=count, batch_size=batch_size)
    model = Counting(nn.Sequential(nn.BatchNorm2d(1), nn.Flatten(), nn.Linear(64, 10)), 10)
    run = trainer(num_sanity_val_steps=2, **TWO_RANKS)
    run.fit(model, data)
    assert run.callback_metrics["count"] == count
    (result,) = trainer(**TWO_RANKS).test(model, data, verbose=False)
    images, labels = everything(data.test_dataloader())
    scores = model.eval()(images)
    assert result["test_loss"] == pytest.approx(cross_entropy(scores, labels).item())
    assert result["test_top5"] == pytest.approx((scores.topk(5).indices == labels[:, None]).sum().item() / count)


class Beside(Recorder):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch["short"], batch_idx)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [None, TemplateCheckpoint, ModelCheckpoint])
def test_a_cycled_loader_draws_anew_and_resumes(cifar, kind, workers):
    def fit(*callbacks, **options):
        seed_everything(1, verbose=False)
        loaders = {
            "short": cifar(train_size=12, num_workers=workers).train_dataloader(),
            "long": cifar(train_size=42).train_dataloader(),
        }
        trainer(*callbacks, max_epochs=2).fit(model := Beside(), loaders, **options)
        return model.seen

    savers = {None: [], TemplateCheckpoint: [TemplateCheckpoint("step=%.ckpt", every_n_train_steps=1)]}
    whole = fit(*savers.get(kind, [ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)]))
    assert len({images.numpy().tobytes() for images, _ in whole}) == len(whole) == 14
    for step in (2, 3, 4, 12) if kind else ():
        again = [TemplateCheckpoint(f"{step}/%.pt")] if kind is TemplateCheckpoint else []
        assert_identical(fit(*again, ckpt_path=f"step={step}.ckpt"), whole[step:])


def test_a_cycled_bare_loader_resumes_on_two_ranks(cifar):
    def fit(template, ckpt_path=None):
        seed_everything(1, verbose=False)
        sizes = {"short": 12, "long": 42}
        loaders = {name: cifar(train_size=size, batch_size=3).train_dataloader() for name, size in sizes.items()}
        run = trainer(TemplateCheckpoint(template, every_n_train_steps=1), max_epochs=2, **TWO_RANKS)
        run.fit(Beside(), loaders, ckpt_path=ckpt_path)
        return torch.load("seen0.pt")

    whole = fit("%.pt")
    for step in (4, 12):
        assert_identical(fit(f"{step}/%.pt", f"{step}.pt"), whole[step:])


@pytest.mark.parametrize("return_index", [False, True])
def test_a_batch_of_views_stays_one_when_it_is_rebuilt(cifar, return_index):
    batch = next(iter(cifar(eval_crops=2, return_index=return_index).test_dataloader()))
    for rebuilt in (
        torch.distributed.utils._recursive_to(batch, torch.device("cpu"), False)[0],
        type(batch)(*batch) if hasattr(batch, "_fields") else tuple(batch),  # as torch 2.9 and pinning do it
        move_data_to_device(batch, "cpu"),
        pickle.loads(pickle.dumps(batch)),
    ):
        assert type(rebuilt) is type(batch)
        assert_identical(list(rebuilt), list(batch))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_batches_from_the_cpu_are_pinned_for_a_gpu(cifar, device):
    run = SimpleNamespace(strategy=SimpleNamespace(root_device=torch.device(device)), world_size=1)
    loaders, split = Loaders(4, 0, "cpu", False, run), cifar().dataset_train
    made = (
        loaders.train(split, shuffle=True, drop_last=False, seed=0),
        loaders.evaluation(split),
        loaders.prediction(split),
    )
    assert [loader.pin_memory for loader in made] == [device == "cuda"] * 3


def test_overfit_batches_repeats_the_same_batches(cifar):
    batches = seen(cifar(), overfit_batches=2)
    assert_identical(batches[:2], batches[4:])


def test_scale_batch_size(cifar):
    data, model = cifar(train_size=100), Recorder()
    run = trainer()
    assert Tuner(run).scale_batch_size(model, datamodule=data, max_trials=3, steps_per_trial=1) == data.batch_size > 6
    model.seen.clear()
    run.fit(model, data)
    assert len(model.seen[0][1]) == data.batch_size
    assert sum(len(labels) for _, labels in model.seen) == 100


@pytest.mark.parametrize("options", [{}, TWO_RANKS])
def test_prediction_indices(cifar, options):
    class Writer(BasePredictionWriter):
        def write_on_epoch_end(self, trainer, pl_module, predictions, batch_indices):
            torch.save(
                ([i for batch in batch_indices[0] for i in batch], torch.cat(predictions)), f"{trainer.global_rank}.pt"
            )

    data, model = cifar(test_size=15), Recorder()
    trainer(Writer("epoch"), **options).predict(model, data, return_predictions=False)
    parts = [torch.load(f"{rank}.pt") for rank in range(options.get("devices", 1))]
    assert sorted(i for indices, _ in parts for i in indices) == list(range(15))
    for indices, scores in parts:
        torch.testing.assert_close(scores, model.eval()(everything(data.test_dataloader())[0][indices]))


@pytest.mark.parametrize(("precision", "dtype"), [("bf16-true", torch.bfloat16), ("64-true", torch.float64)])
def test_true_precisions(cifar, precision, dtype):
    assert seen(cifar(normalize=True), precision=precision, max_epochs=1)[0][0].dtype == dtype


@pytest.mark.parametrize(
    "transform",
    [
        transforms.ToTensor(),
        v2.ToImage(),
        v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]),
        v2.Identity(),
    ],
)
def test_transforms_replace_the_augmentation(cifar, transform):
    loader, plain = (
        cifar(train_transforms=transform, shuffle=False).train_dataloader(),
        cifar(augment=False, shuffle=False),
    )
    expected = everything(plain.train_dataloader())
    loader.sampler.begin()
    state = torch.get_rng_state()
    torch.testing.assert_close(everything(loader), expected)
    assert_identical(torch.get_rng_state(), state)


def test_nothing_is_normalized_twice_in_silence(cifar):
    normalizing = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.25] * 3)])
    with pytest.raises(ValueError, match="twice"):
        cifar(normalize=True, val_transforms=normalizing)
    assigned = cifar(normalize=True)
    assigned.train_transforms = normalizing  # as lightning-bolts taught
    with pytest.raises(ValueError, match="twice"):
        assigned.train_dataloader()
    with pytest.raises(ValueError, match="`val_transforms` does not"):
        cifar(train_transforms=normalizing).val_dataloader()
    with pytest.raises(ValueError, match="twice"):
        cifar(normalize=True, val_transforms=lambda image: normalizing(image)).val_dataloader()
    with pytest.raises(ValueError, match="twice"):
        trainer().test(Stranger(nn.Sequential(v2.Normalize([0.5], [0.5]), small_net())), cifar(normalize=True))
    model = ImageClassifier(ConvNet(width=2), 10, mean=[0.5] * 3, std=[0.25] * 3)
    for data in (cifar(normalize=True), cifar(test_transforms=normalizing)):
        with pytest.raises(ValueError, match="twice"):
            trainer().test(model, data)
    with pytest.raises(ValueError, match="normalized already"):
        trainer().test(model, cifar(normalize=True).test_dataloader(), verbose=False)
    with pytest.raises(ValueError, match="twice"):
        ImageClassifier(model, 10, mean=[0.5] * 3, std=[0.25] * 3)


@pytest.mark.cuda
def test_small_data_lives_on_the_gpu(cifar):
    devices = []
    spy = LambdaCallback(on_train_start=lambda run, _: devices.append(next(iter(run.train_dataloader))[0].device.type))
    seen(cifar(), spy, accelerator="gpu")
    assert devices == ["cuda"]
