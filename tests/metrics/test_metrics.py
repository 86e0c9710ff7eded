import itertools
import pickle
from functools import partial

import pytest
import sklearn.metrics
import torch
from torchmetrics import MetricCollection

from lightning_utils import ConfusionPrecision, ConfusionRecall, TopKAccuracy
from lightning_utils.metrics import confusion_precision_recall, topk_accuracy
from tests.helpers import TWO_RANKS, Stranger, loader, trainer

METRICS = [
    partial(TopKAccuracy, top_k=2),
    partial(ConfusionPrecision, classes=[0, 2]),
    partial(ConfusionRecall, classes=range(2)),
]


def brute_top_k(scores, target, k):
    hits = [
        not any(x != x for x in row) and label in sorted(range(len(row)), key=lambda c: -row[c])[:k]
        for row, label in zip(scores.tolist(), target.tolist(), strict=True)
    ]
    return sum(hits) / max(len(hits), 1)


@pytest.mark.parametrize("seed", range(40))
def test_against_brute_force_and_scikit_learn(seed):
    torch.manual_seed(seed)
    count, samples, crops = (int(torch.randint(1, high, ())) for high in (12, 60, 4))
    ignore = [None, -100, 0][seed % 3]
    scores = torch.randint(3, (samples * crops, count)).float() if seed % 2 else torch.randn(samples * crops, count)
    target = torch.randint(count, (samples,))
    if ignore is not None:
        target[1:][torch.rand(samples - 1) < 0.3] = ignore
    classes = torch.randperm(count)[: 1 + seed % count].tolist()
    options = {"num_crops": crops, "ignore_index": ignore}
    ks = list(range(1, count + 3))
    members = {f"top{k}": TopKAccuracy(count, k, **options) for k in ks}
    members["p"] = ConfusionPrecision(count, classes=classes, **options)
    members["r"] = ConfusionRecall(count, classes=classes, **options)
    collection = MetricCollection(members)
    for start, end in itertools.pairwise([0, 0, *sorted(torch.randint(samples, (3,)).tolist()), samples]):
        (collection if start % 2 else collection.update)(scores[start * crops : end * crops], target[start:end])
    result = {name: value.item() for name, value in collection.compute().items()}

    kept = target != (-1 if ignore is None else ignore)
    summed, labels = scores.view(samples, crops, count).sum(1)[kept], target[kept]
    expected = [brute_top_k(summed, labels, k) for k in ks]
    assert [result[f"top{k}"] for k in ks] == pytest.approx(expected)
    assert topk_accuracy(scores, target, ks, **options).tolist() == pytest.approx(expected)
    assert sorted(values := [result[f"top{k}"] for k in ks]) == values
    if not len(labels):
        assert result["p"] == result["r"] == 0
        return
    scored = partial(
        sklearn.metrics.precision_recall_fscore_support, labels, summed.argmax(1), labels=classes, zero_division=0
    )
    for name, by_class in zip("pr", scored(average=None), strict=False):
        assert collection[name].per_class().tolist() == pytest.approx(by_class.tolist())
    pair = scored(average="micro")[:2]
    matrix = members["r"].confusion_matrix
    assert (result["p"], result["r"]) == pytest.approx(pair)
    assert [value.item() for value in confusion_precision_recall(matrix, classes)] == pytest.approx(pair)
    assert result["top1"] == pytest.approx((matrix.trace() / matrix.sum()).item())
    if count > 1:
        assert (
            matrix.tolist() == sklearn.metrics.confusion_matrix(labels, summed.argmax(1), labels=range(count)).tolist()
        )
    if count > 3 and not seed % 2:
        assert result["top2"] == pytest.approx(
            sklearn.metrics.top_k_accuracy_score(labels, summed, labels=range(count))
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nan_and_infinity(dtype):
    nan, inf = torch.nan, torch.inf
    scores, target = (
        torch.tensor([[nan, 0, 0], [9, 0, nan], [inf, inf, 0], [-inf, -inf, -inf]]),
        torch.tensor([0, 0, 0, 1]),
    )
    scores = scores.to(dtype)
    assert topk_accuracy(scores, target, (1, 2, 99)).tolist() == [0.25, 0.5, 0.5]
    precision, recall = ConfusionPrecision(3), ConfusionRecall(3)
    assert (precision(scores, target), recall(scores, target)) == (0.5, 0.25)
    assert recall.confusion_matrix.tolist() == [[1, 0, 0], [1, 0, 0], [0, 0, 0]]
    assert topk_accuracy(torch.tensor([[nan], [0.0]]), torch.tensor([0, 0]), 1) == 0.5


def test_a_perfect_first_batch_merges_only_true_siblings():
    def members():
        kinds = [*METRICS, TopKAccuracy, ConfusionRecall]
        return {
            f"m{i}{ignore}": make(4, ignore_index=ignore) for i, make in enumerate(kinds) for ignore in (None, 2, 3)
        }

    collection = MetricCollection(members(), prefix="val_")
    for _ in range(2):
        alone = members()
        for batch in [(torch.eye(4)[:2], torch.arange(2)), (torch.randn(99, 4), torch.randint(4, (99,)))]:
            collection.update(*batch)
            for metric in alone.values():
                metric.update(*batch)
        assert collection.compute() == {f"val_{name}": metric.compute() for name, metric in alone.items()}
        collection.reset()
    assert len(collection.compute_groups) == 6


def test_members_with_other_crops_are_not_merged():
    collection = MetricCollection({"a": TopKAccuracy(4), "b": TopKAccuracy(4, num_crops=2)})
    collection.update(torch.zeros(0, 4), torch.zeros(0, dtype=torch.long))
    assert len(collection.compute_groups) == 2


@pytest.mark.parametrize("make", METRICS)
def test_it_is_an_ordinary_metric(make):
    scores, target = torch.randn(5000, 4).half(), torch.randint(4, (5000,))
    expected = make(4)(scores.float(), target)
    metric = make(4).half().to(torch.bfloat16).set_dtype(torch.half)
    with torch.inference_mode():
        metric.reset()
        metric.update(scores[:100], target[:100].byte())
    metric.update(scores[100:], target[100:])
    for copy in (metric.clone(), pickle.loads(pickle.dumps(metric))):
        assert copy.compute() == expected
        copy.update(scores.bfloat16(), target)
    assert metric.compute() == expected
    assert metric.plot()[1].get_ylabel() == type(metric).__name__


class Logging(Stranger):
    def __init__(self):
        super().__init__()
        self.single, self.several = TopKAccuracy(4), MetricCollection([make(4) for make in METRICS], prefix="val_")

    def validation_step(self, batch, batch_idx):
        self.single.update(*batch)
        self.several.update(*batch)
        self.log("single", self.single)
        self.log_dict(self.several)

    def on_validation_epoch_end(self):
        self.log("seen", self.several["ConfusionRecall"].confusion_matrix.sum().float(), sync_dist=True)


@pytest.mark.parametrize("options", [{}, TWO_RANKS])
def test_logging_counts_samples_not_batches(options):
    data = [(torch.randn(size, 4), torch.randint(4, (size,))) for size in (1, 30, 2, 7)]
    whole = [torch.cat(parts) for parts in zip(*data, strict=True)]
    expected = {f"val_{make.func.__name__}": make(4)(*whole).item() for make in METRICS}
    expected.update(single=brute_top_k(*whole, 1), seen=40)
    model = Logging()
    for _ in range(2):
        assert trainer(**options).validate(model, loader(data), verbose=False)[0] == pytest.approx(expected)


@pytest.mark.parametrize("make", [TopKAccuracy, ConfusionRecall])
@pytest.mark.parametrize(
    ("scores", "target", "crops", "message"),
    [
        ((2, 5), [0, 1], 1, r"\(rows, 4\)"),
        ((2, 4, 1), [0, 1], 1, "shape"),
        ((2,), [0, 1], 1, "shape"),
        ((2, 4), [[0], [1]], 1, r"\(samples,\)"),
        ((3, 4), [0, 1], 1, "3 rows for 2 targets"),
        ((5, 4), [0, 1], 2, "not divisible"),
        ((2, 4), [0.0, 1.0], 1, "integer"),
        ((2, 4), [0, 4], 1, "label 4, out of range"),
        ((2, 4), [-1, 0], 1, "ignore_index"),
    ],
)
def test_bad_batches(make, scores, target, crops, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make(4, num_crops=crops).update(torch.zeros(scores), torch.tensor(target))


def test_bad_options():
    for classes in ([4], [-1], [], [1, 1]):
        with pytest.raises(ValueError, match="classes"):
            ConfusionPrecision(4, classes=classes)
    with pytest.raises(ValueError, match="top_k"):
        TopKAccuracy(4, 0)
    with pytest.raises(ValueError, match="`preds` holds the label 4"):
        ConfusionRecall(4).update(torch.tensor([4]), torch.tensor([0]))
    with pytest.raises(ValueError, match="square"):
        confusion_precision_recall(torch.ones(2, 3))


def test_state_is_linear_in_the_classes_and_constant_in_the_samples():
    metric = TopKAccuracy(10_000, 5)
    for _ in range(2):
        metric.update(torch.randn(8, 10_000), torch.arange(8))
        assert sum(state.numel() for state in metric.metric_state.values()) == 10_001 + 2  # and the labels' bounds


@pytest.mark.parametrize("count", [3, 200])
def test_the_plot_names_every_class_without_overlap(count):
    metric, names = ConfusionRecall(count), [f"class {i}" for i in range(count)]
    metric.update(torch.tensor([0, 2]), torch.tensor([0, 1]))
    figure, ax = metric.plot_confusion(names)
    figure.canvas.draw()
    assert [label.get_text() for label in ax.get_yticklabels()] == names
    assert ax.images[0].get_array()[1, 2] == 1
    boxes = [label.get_window_extent() for label in ax.get_yticklabels()]
    assert not any(a.overlaps(b) for a, b in itertools.pairwise(boxes))


@pytest.mark.cuda
@pytest.mark.parametrize("make", METRICS)
def test_on_a_gpu(make):
    scores, target = torch.randint(3, (99, 4)).half(), torch.randint(4, (99,))
    assert make(4).cuda()(scores.cuda(), target.cuda()).item() == pytest.approx(make(4)(scores, target).item())
