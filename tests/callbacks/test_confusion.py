import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import metrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_utils import ConfusionReport, ImageClassifier, TensorDataModule
from tests.helpers import TWO_RANKS, Stranger, small_net, trainer

NAMES = ["=1+1", "$x_$", "-b", "@c"]


def table(name, folder="confusion"):
    with open(f"{folder}/{name}.csv", encoding="utf-8") as file:
        return list(csv.reader(file))


def case(count=37):
    net, images, labels = small_net().eval(), torch.rand(count, 3, 6, 6), torch.arange(count) % 4
    with torch.no_grad():  # so that every class is predicted
        net[-1].weight *= 100
        net[-1].bias -= net(images).mean(0)
    return net, images, labels


def assert_right(scores, labels, mistakes):
    predicted = scores.argmax(1)
    assert np.array_equal(np.array(table("matrix"))[1:, 1:].astype(int), metrics.confusion_matrix(labels, predicted))
    precision, recall, _, support = metrics.precision_recall_fscore_support(labels, predicted, average=None)
    columns = np.array(table("per_class"))[1:, [2, 5, 6]].astype(float).T
    np.testing.assert_allclose(columns, [support, precision, recall], atol=1e-6)
    confidence = scores.softmax(1).amax(1).masked_fill(predicted == labels, 0).topk(mistakes)
    assert [int(row[0]) for row in table("mistakes")[1:]] == confidence.indices.tolist()
    assert [float(row[3]) for row in table("mistakes")[1:]] == pytest.approx(confidence.values.tolist(), abs=1e-4)


@pytest.mark.parametrize("ranks", [{}, TWO_RANKS], ids=["alone", "ddp"])
@pytest.mark.parametrize("is_ours", [True, False])
@pytest.mark.filterwarnings("ignore:.*are copies of")
def test_the_report_agrees_with_scikit_learn(ranks, is_ours):
    net, images, labels = case()
    run = trainer(ConfusionReport(max_mistakes=5), **ranks)
    if is_ours:
        data = TensorDataModule(images, labels, test_images=images, test_labels=labels, val_split=0, batch_size=8)
        run.test(ImageClassifier(net, 4), data, verbose=False)
    else:
        run.test(Stranger(net), DataLoader(TensorDataset(images, labels), 8), verbose=False)
    assert_right(net.eval()(images).detach(), labels, 5)
    assert [path.name for path in Path().glob("confusion*")] == ["confusion"]


def test_names_stay_text_and_an_earlier_report_stays():
    net, images, labels = case()
    for _ in range(2):
        trainer(ConfusionReport(class_names=NAMES)).test(Stranger(net), DataLoader(TensorDataset(images, labels), 8))
    safe = ["'=1+1", "$x_$", "'-b", "'@c"]
    assert table("matrix")[0][1:] == [row[0] for row in table("matrix")[1:]] == safe
    assert [row[1] for row in table("per_class", "confusion.1")[1:]] == safe
    assert {name for row in table("mistakes")[1:] for name in row[1:3]} <= set(safe)
    assert all(Image.open(f"confusion/{name}.png").width > 400 for name in ("matrix", "mistakes"))


def test_a_row_with_a_nan_is_a_miss_in_no_cell():
    scores = torch.tensor([[1.0, 0], [torch.nan, 0], [0, 1.0]])
    data = DataLoader(TensorDataset(scores, torch.tensor([0, 0, 1])), 2)
    trainer(ConfusionReport()).test(Stranger(nn.Identity()), data, verbose=False)
    assert table("per_class")[1] == ["0", "0", "2", "1", "1", "1.000000", "0.500000"]


def test_a_wrong_number_of_names():
    net, images, labels = case()
    with pytest.raises(ValueError, match="3 `class_names`, but there are 4"):
        trainer(ConfusionReport(class_names=NAMES[:3])).test(Stranger(net), DataLoader(TensorDataset(images, labels)))
