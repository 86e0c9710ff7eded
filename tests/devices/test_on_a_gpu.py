"""Another device gives what the CPU gives, keeps the input checks, and does not make the host wait."""

import copy
import itertools
from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback, TQDMProgressBar
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.testing import assert_close
from torchmetrics import MetricCollection
from torchvision.transforms import v2

import lightning_utils as lu
from lightning_utils import binary, functional, models
from lightning_utils.attacks import FGSM, PGD
from lightning_utils.cli import main
from lightning_utils.data.transforms.usual import DRAWS, UsualAugmentation
from lightning_utils.metrics import topk_accuracy
from lightning_utils.models.portable import AdaptiveAvgPool2d
from tests.data.transform_cases import EVERY_TRANSFORM, photos
from tests.devices import simulation
from tests.helpers import ROOT, Crash, assert_identical, batches, is_binary, loader, sgd, snapshot, trainer

QUANTIZERS = [getattr(binary, f"{name}Quantizer") for name in ("LearnedScale", "IRNet", "ReCU", "Ternary", "BitNet")]
QUANTIZERS += [partial(binary.XNORQuantizer, gradient=rule) for rule in ("normalized", "xnor", "ste")]
QUANTIZERS += [partial(binary.XNORQuantizer, scale=False), *(partial(binary.IntegerQuantizer, n) for n in (1, 2, 8))]
close = partial(assert_close, check_device=False, rtol=1e-3, atol=1e-4)


def classifier(**options):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Flatten(), nn.Linear(108, 6), nn.Linear(6, 6), nn.Linear(6, 4))
    return lu.ImageClassifier(net, 4, **{"optimizer": sgd, **options})


def images(device="auto", **options):
    pixels = np.random.RandomState(0).randint(256, size=(80, 3, 6, 6), dtype=np.uint8)
    sizes = {"batch_size": 8, "val_split": 24, "test_split": 24}
    return lu.TensorDataModule(pixels, np.arange(80) % 4, device=str(device), **sizes, **options)


class Waits(Callback):
    """How often the host waits from the start of one batch to the start of the next."""

    def __init__(self, gpu):
        self.gpu, self.marks = gpu, {"train": [], "val": []}

    def on_train_batch_start(self, *_):
        self.marks["train"].append(self.gpu.waits())

    def on_validation_batch_start(self, *_):
        self.marks["val"].append(self.gpu.waits())

    def after_the_first(self):
        return {kind: {b - a for a, b in itertools.pairwise(marks[1:])} for kind, marks in self.marks.items()}


def test_the_device_is_strict_and_its_waits_are_seen(gpu):
    x = torch.ones(3).to(gpu.device)
    with pytest.raises(RuntimeError, match="device"):
        x + torch.ones(3)
    with pytest.raises((TypeError, RuntimeError)):
        x.numpy()
    for wait in (x.sum().item, x.tolist, x.cpu, lambda: x[x > 0], lambda: x[[0, 1]], lambda: x.new_tensor([1])):
        before = gpu.waits()
        wait()
        assert gpu.waits() > before or gpu.device.type == "mps"
    if gpu.device.type == simulation.NAME:
        for misuse in (x.double, lambda: x.ge_(0), lambda: nn.AdaptiveAvgPool2d(2)(x.expand(1, 3, 3))):
            with pytest.raises(TypeError, match="Apple"):
                misuse()


@pytest.mark.parametrize(
    "job",
    [
        lambda: (classifier(mean=[0.5] * 3, std=[0.3] * 3, label_smoothing=0.1), []),
        lambda: (classifier(lr_scheduler=lu.schedules.CosineSchedule()), [lu.BinarizeWeights()]),
        lambda: (classifier(optimizer=binary.Bop), [lu.BinarizeWeights(layers="net.2")]),
        lambda: (classifier(), [lu.Quantize(weights=4, activations=4)]),
        lambda: (classifier(), [lu.Quantize(weights=2, activations=1)]),
        lambda: (classifier(), [lu.BinarizeWeights(quantizer=binary.ReCUQuantizer())]),
        lambda: (classifier(attack=FGSM(), attack_warmup_epochs=1), [lu.AdversarialEvaluation(FGSM())]),
    ],
    ids=["float", "binary", "Bop", "4 / 4", "2 / 1", "learned scale", "attacks"],
)
def test_a_job_equals_the_cpus_and_never_waits(gpu, job):
    results, waits = [], Waits(gpu)
    for make, device in ((trainer, "cpu"), (partial(gpu.trainer, waits), gpu.device)):
        model, callbacks = job()
        run = make(*callbacks)
        run.fit(model, images(device, normalize=isinstance(model.normalize, nn.Identity) and model.attack is None))
        results.append((snapshot(model), run.callback_metrics))
    close(*results)
    assert waits.after_the_first() == {"train": {0}, "val": {0}}


def test_the_demo(gpu, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["pytest"])
    where = f"accelerator={gpu.device.type}"
    if gpu.device.type == simulation.NAME:
        where = f"strategy={{class_path: {simulation.__name__}.Strategy}}"
    options = ["--config", str(ROOT / "examples/configs/demo.yaml"), f"--trainer.{where}", "--trainer.devices=1"]
    options += ["--trainer.max_epochs=1", *(f"--trainer.limit_{split}_batches=2" for split in ("train", "val", "test"))]
    main(["fit", *options])
    main(["test", *options, "--ckpt_path=last"])
    assert "test_top1" in capsys.readouterr().out


def test_the_bar_shows_the_loss_as_often_as_it_is_logged(gpu):
    seen, waits = [], Waits(gpu)
    spy = LambdaCallback(on_train_batch_end=lambda run, *_: seen.append(run.progress_bar_metrics["train_loss"]))
    options = {"enable_progress_bar": True, "log_every_n_steps": 3}
    trainer(spy, TQDMProgressBar(), **options).fit(classifier(), loader())
    gpu.trainer(spy, waits, TQDMProgressBar(), **options).fit(classifier(), loader())
    assert seen[5:] == pytest.approx([seen[i] for i in (0, 0, 2, 2, 4)], rel=1e-3)
    assert waits.after_the_first()["train"] <= {0, 1}


def test_a_job_resumes_on_either_device_and_its_files_open_on_the_cpu(gpu):
    def fit(make, folder, *more):
        model = classifier(optimizer=torch.optim.Adam)
        saver = lu.TemplateCheckpoint(f"{folder}/%.pt", every_n_train_steps=2)
        run = make(lu.BinarizeWeights(quantizer=binary.LearnedScaleQuantizer()), saver, *more, limit_val_batches=0)
        run.fit(model, images(), ckpt_path="last")
        return model

    expected = snapshot(fit(trainer, "whole"))
    for folder, (first, second) in enumerate(
        [(gpu.trainer, gpu.trainer), (gpu.trainer, trainer), (trainer, gpu.trainer)]
    ):
        with pytest.raises(RuntimeError, match="crash"):
            fit(first, folder, Crash(3))
        close(snapshot(fit(second, folder)), expected)
    lu.checkpoints.load_weights(loaded := classifier(), "0/4.pt")
    close(snapshot(loaded), expected)


def test_testing_predicting_and_statistics(gpu):
    results = []
    for make in (trainer, gpu.trainer):
        model, run = classifier(), make(lu.BinarizeWeights(), lu.WeightStatistics(1), max_steps=1, limit_val_batches=0)
        with pytest.warns(UserWarning, match="no logger"):
            run.fit(model, images())
        statistics = dict(run.callback_metrics)
        results.append((statistics, run.test(model, images(), verbose=False), run.predict(model, images())))
    close(*results)


def test_mixed_precision(gpu):
    model, waits = classifier(), Waits(gpu)
    plugin = MixedPrecision("bf16-mixed", gpu.device.type)
    run = gpu.trainer(lu.BinarizeWeights(), waits, plugins=[plugin])
    run.fit(model, images(gpu.device))
    assert is_binary(model.net[2].weight)
    assert waits.after_the_first() == {"train": {0}, "val": {0}}


@pytest.mark.parametrize("make", QUANTIZERS)
def test_a_quantizer(gpu, make):
    real, pull = torch.randn(2, 5, 4, 3, 3)
    real[0], real[1, 0, 0] = 0, torch.tensor([1.0, -1.0, -0.0])
    results = []
    for device in ("cpu", gpu.device):
        weight, quantizer, gradient = real.to(device, copy=True), make(), pull.to(device)
        quantizer.setup(weight)
        quantizer.progress, before = 0.7, gpu.waits()
        quantized = quantizer(weight.requires_grad_())
        quantized.backward(gradient)
        with torch.no_grad():
            baked = quantizer(weight)
            quantizer.project_(weight)
        assert gpu.waits() == before
        results.append([x.detach().cpu() for x in (quantized, weight.grad, baked, weight)])
    close(*results)


@pytest.mark.parametrize("gradient", ["ste", "polynomial", "irnet", "recu"])
def test_a_binary_activation(gpu, gradient):
    x, results = torch.tensor([[-2, -1, -0.4, -0.0], [0, 0.3, 1, 5]]), []
    for device in ("cpu", gpu.device):
        layer, given = binary.BinaryActivation(gradient=gradient, channels=4).to(device), x.to(device, copy=True)
        layer.progress, before = 0.7, gpu.waits()
        (signs := layer(given.requires_grad_())).sum().backward()
        assert gpu.waits() == before
        results.append([value.detach().cpu() for value in (signs, given.grad, layer.shift.grad)])
    close(*results)


@pytest.mark.parametrize(
    "make",
    [
        partial(models.ConvNet, width=2),
        partial(models.CompactNet, widths=(4, 4)),
        partial(models.XNORNet, width=2),
        partial(models.WideResNet, 10, 1),
        partial(models.BinaryResNet, 20),
    ],
    ids=lambda make: make.func.__name__,
)
def test_a_network_on_images_as_small_as_the_demos(gpu, make):
    net, x, results = make(), torch.rand(4, 3, 8, 8), []
    for device in ("cpu", gpu.device):
        moved, given, before = copy.deepcopy(net).to(device), x.to(device), gpu.waits()
        (scores := moved(given)).square().sum().backward()
        assert gpu.waits() == before
        results.append([scores.detach().cpu(), next(moved.parameters()).grad.cpu()])
    close(*results, atol=1e-3)


@pytest.mark.parametrize("shape", [(2, 2), (7, 7), (8, 3), (1, 10), (6, 9)])
def test_adaptive_pooling_of_any_size(gpu, shape):
    x = torch.randn(2, 3, *shape)
    assert_close(AdaptiveAvgPool2d(3)(x.to(gpu.device)).cpu(), nn.AdaptiveAvgPool2d(3)(x))


def test_packing_and_the_summary(gpu):
    net, x = classifier().net.to(gpu.device), torch.rand(2, 3, 6, 6)
    with binary.binarized(net):
        binary.save_packed(net, "packed")
        expected, rows = net(x.to(gpu.device)).detach().cpu(), binary.binary_summary(net, x.to(gpu.device)).rows
    binary.load_packed(loaded := classifier().net, "packed")
    close(loaded(x), expected)
    assert rows == binary.binary_summary(loaded, x).rows


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
@pytest.mark.parametrize(
    "augmentation", [UsualAugmentation(2, True), UsualAugmentation(0, True), UsualAugmentation(3, False, 15)]
)
def test_augmentation(gpu, augmentation, dtype):
    pixels, rows = torch.randint(256, (20, 3, 6, 8)).to(dtype), np.arange(20)[::-1].copy()
    draws, moved = np.random.RandomState(0).rand(20, DRAWS), pixels.to(gpu.device)
    before = gpu.waits()
    batch = augmentation(moved, rows, None, draws)[0]
    assert gpu.waits() == before
    differing = (batch.cpu() != augmentation(pixels, rows, None, draws)[0]).float().mean()
    assert differing <= (0.002 if augmentation.degrees else 0)  # a GPU may round a tie between two pixels otherwise


@pytest.mark.parametrize("case", EVERY_TRANSFORM)
@pytest.mark.parametrize("last", [[], [v2.ToDtype(torch.float32, scale=True)]], ids=["bytes", "floats"])
def test_a_list_of_transforms(gpu, case, last):
    def batch(device):
        torch.manual_seed(0)
        data = lu.TensorDataModule(
            photos(40, 12, 16),
            np.arange(40) % 4,
            augment=[*last, EVERY_TRANSFORM[case](v2)],
            device=str(device),
            val_split=0,
            test_split=0,
        )
        loader, before = data.train_dataloader(), gpu.waits()
        return next(iter(loader)), gpu.waits() - before

    ((images, labels), waits), (expected, expected_labels) = batch(gpu.device), batch("cpu")[0]
    assert (waits, images.device.type) == (0, gpu.device.type)
    assert ((images.cpu() - expected).abs() > 1.01 / 255).float().mean() < 0.002
    close(labels, expected_labels)


def test_crops_and_indices(gpu):
    data, expected = (images(device, eval_crops=10, return_index=True) for device in (gpu.device, "cpu"))
    close(*(tuple(next(iter(each.test_dataloader()))) for each in (data, expected)))
    close(
        *(run.test(classifier(), each, verbose=False) for run, each in ((gpu.trainer(), data), (trainer(), expected)))
    )


@pytest.mark.parametrize("options", [{}, {"ignore_index": -100}, {"ignore_index": 1, "num_crops": 2}], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_metrics_with_ties_and_nan(gpu, options, dtype):
    scores, target = torch.randint(3, (40 * options.get("num_crops", 1), 4)).to(dtype), torch.randint(4, (40,))
    scores[3, 2], scores[8, 0], target[:3] = torch.nan, torch.inf, options.get("ignore_index", 0)
    results = []
    for device in ("cpu", gpu.device):
        members = {f"top{k}": lu.TopKAccuracy(4, k, **options) for k in (1, 2)}
        members["recall"] = lu.ConfusionRecall(4, classes=[0, 2], **options)
        metrics, batch = MetricCollection(members).to(device), (scores.to(device), target.to(device))
        metrics.update(*batch)  # torchmetrics compares the members' states once
        before = gpu.waits()
        metrics.update(*batch)
        metrics.update(batch[0][:0], batch[1][:0])
        of_batch = metrics(*batch)
        assert gpu.waits() == before
        matrix = metrics["recall"].confusion_matrix
        results.append((of_batch, metrics.compute(), matrix, topk_accuracy(*batch, (1, 2), **options)))
    close(*results)


@pytest.mark.parametrize("label", [4, -1, -(2**63)])
def test_a_label_that_is_no_class_gives_no_score(gpu, label):
    scores, good, bad = (torch.tensor(x).to(gpu.device) for x in ([[0.0] * 4] * 2, [0, 1], [0, label]))
    metrics = MetricCollection({f"top{k}": lu.TopKAccuracy(4, k) for k in (1, 2)}).to(gpu.device)
    for target in (good, bad, good):
        metrics.update(scores, target)
    recall = lu.ConfusionRecall(4).to(gpu.device)
    assert recall(bad, good).isnan()
    assert recall(good, good) == 1
    reads = [metrics["top2"].compute, recall.compute, lambda: recall.cpu().confusion_matrix]
    for read in (*reads, lambda: topk_accuracy(scores, bad)):
        with pytest.raises(ValueError, match="out of range for 4 classes"):
            read()
    metrics.reset()
    metrics.update(scores, good)
    assert metrics.compute() == {"top1": 0.5, "top2": 1}


def test_an_ignored_samples_prediction_is_not_checked(gpu):
    recall = lu.ConfusionRecall(4, ignore_index=9).to(gpu.device)
    recall.update(*torch.tensor([[9, 1, 2], [9, 1, 3]]).to(gpu.device))
    assert recall.compute() == 0.5


def spoiled(pixel=0.5, label=0):
    """Three batches, of which only the middle one has that pixel and that label."""
    data = batches(3)
    data[1][0][0, 0, 0, 0], data[1][1][0] = pixel, label
    return loader(data)


@pytest.mark.parametrize("options", [{}, {"max_steps": 2}], ids=["whole epoch", "cut short"])
@pytest.mark.parametrize("pixel", [1.5, torch.nan])
def test_training_checks_the_images_of_each_attack(gpu, pixel, options):
    with pytest.raises(ValueError, match=r"images in \[0, 1\]"):
        gpu.trainer(**options).fit(classifier(attack=FGSM()), spoiled(pixel))


def test_training_checks_its_labels_where_the_loss_does_not(gpu, monkeypatch):
    if gpu.device.type == "cuda":
        pytest.skip("CUDA's loss checks them, by an assertion that ends the process")
    strict = nn.functional.cross_entropy
    monkeypatch.setattr(nn.functional, "cross_entropy", lambda x, y, **options: strict(x, y.clamp(0, 3), **options))
    gpu.trainer().fit(classifier(), spoiled(label=-100))
    with pytest.raises(ValueError, match="`labels` holds the label 7"):
        gpu.trainer().fit(classifier(), spoiled(label=7))


def test_evaluation_checks_each_batch(gpu):
    def returns_nan(model, images, labels):
        return images.masked_fill(images > 1, torch.nan)

    for attack, data, message in [
        (None, spoiled(label=7), "label 7"),
        (FGSM(), spoiled(pixel=-1), r"images in \[0, 1\]"),
        (returns_nan, spoiled(pixel=2), "returned images with NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            gpu.trainer(*[lu.AdversarialEvaluation(attack)] if attack else []).test(classifier(), data, verbose=False)
    blunt = classifier()
    blunt.net.register_forward_pre_hook(lambda _, args: args[0].round())
    with pytest.raises(lu.UsageError, match="NaN or all zero"):
        gpu.trainer(lu.AdversarialEvaluation(FGSM())).test(blunt, loader(batches(1)), verbose=False)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_pgd(gpu, norm):
    net, (x, y) = classifier().net, batches(1)[0]
    net[3].weight.data *= 300  # so that some probabilities round to 1
    y[:4] = net(x).argmax(1)[:4]
    fixed, random = PGD(0.2, 0.1, 2, norm, random_start=False), PGD(0.2, 0.1, 2, norm, restarts=2)
    expected, batch = fixed(net, x, y), (x.to(gpu.device), y.to(gpu.device))
    close(fixed(net.to(gpu.device), *batch), expected)
    size = (random(net, *batch).cpu() - x).flatten(1).norm(2 if norm == "l2" else torch.inf, dim=1)
    assert 0.15 < size.max() <= 0.2 + 1e-5
    with pytest.raises(ValueError, match=r"images in \[0, 1\]"):
        fixed(net, batch[0] + 1, batch[1])
    halves = batch[0].half()
    assert (fixed(net.half(), halves, batch[1]).float() - halves).abs().max() <= 0.2 + 1e-6


def test_random_starts_repeat_and_leave_the_devices_generator_alone(gpu):
    def attack(model, images, labels):
        draws.append(torch.rand_like(images))
        return FGSM(0.3)(model, images, labels)

    draws, module = [], torch.get_device_module(gpu.device)
    for _ in range(2):
        model = classifier()
        torch.rand(len(draws) + 1, device=gpu.device)
        before = module.get_rng_state()
        gpu.trainer(lu.AdversarialEvaluation(attack)).test(model, loader(batches(1)), verbose=False)
        assert_identical(module.get_rng_state(), before)
    assert_identical(draws[0].cpu(), draws[1].cpu())


def test_functions(gpu):
    values, table = torch.tensor([[1, 3], [1, -1]]), torch.rand(4, 5)
    results = [
        (
            functional.int_histogram(values.to(device), ignore=-1),
            functional.entropy(table.to(device)),
            functional.gather_md(table.to(device), 1, values.abs()),
        )
        for device in ("cpu", gpu.device)
    ]
    close(*results)
    assert functional.tensor_digest(table.to(gpu.device)) == functional.tensor_digest(table)


def test_a_job_that_draws_on_the_device_resumes_exactly_and_waits_only_to_save(gpu):
    def fit(folder, *more):
        model = classifier(attack=PGD(steps=1))
        model.net.insert(2, nn.Dropout())
        saver = lu.TemplateCheckpoint(f"{folder}/%.pt", every_n_train_steps=3)
        gpu.trainer(saver, *more, max_epochs=2, limit_val_batches=0).fit(model, images(), ckpt_path="last")
        return snapshot(model)

    expected = fit("whole", waits := Waits(gpu))
    with pytest.raises(RuntimeError, match="crash"):
        fit("killed", Crash(7))
    assert_identical(fit("killed"), expected)
    assert waits.marks["train"][2] == waits.marks["train"][1]
