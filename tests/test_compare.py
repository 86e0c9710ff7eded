"""`lightning-utils compare`."""

from pathlib import Path

import pytest
import torch

import lightning_utils as lu
from lightning_utils.cli import main
from lightning_utils.models import ConvNet
from tests.helpers import trainer


def table(capsys, words):
    capsys.readouterr()
    main(["compare", *words.split()])
    lines = capsys.readouterr().out.splitlines()
    return [[cell.strip() for cell in line.split("  ") if cell] for line in lines]


@pytest.mark.parametrize("normalize", [False, True])
def test_each_row_has_the_score_that_a_plain_loop_gives(normalize, capsys):
    data = lu.DigitsDataModule(classes=[8, 3, 5], normalize=normalize)
    model = lu.ImageClassifier(ConvNet(num_classes=3, in_channels=1, width=8), 3)
    trainer(lu.Quantize(weights=2, activations=4), lu.TemplateCheckpoint("m.%.pt"), max_steps=24, max_epochs=9).fit(
        model, data
    )
    images, labels = map(torch.cat, zip(*data.test_dataloader(), strict=True))
    top1 = f"{(model.eval()(images).argmax(1) == labels).double().mean():.2%}"
    main(["export", "m.24.pt", "m.safetensors"])
    options = "--data DigitsDataModule --data.classes [3,5,8]"
    header, *rows, summary = table(capsys, f"m.24.pt {options} --data.normalize {normalize}")
    assert header == ["file", "runs in", "bytes", "top-1", "changed", "ms an image"]
    assert [row[1] for row in rows] == ["PyTorch", "our engine", "ONNX Runtime"]
    assert [row[3:5] for row in rows] == [[top1, "0"]] * 3
    assert [row[2] for row in rows[:2]] == [f"{Path(name).stat().st_size:,}" for name in ("m.24.pt", "m.safetensors")]
    assert summary[0].startswith(f"{len(labels)} test images")
    if normalize:
        main(["export", "m.safetensors", "m.onnx"])
        assert table(capsys, f"m.onnx {options}")[1][3] == top1
        with pytest.raises(lu.UsageError, match="come normalized"):
            table(capsys, f"m.onnx {options} --data.normalize true")


def test_a_float_network_gets_a_note_and_mistakes_are_refused(capsys):
    model = lu.ImageClassifier(ConvNet(in_channels=1, width=4), 10)
    trainer(lu.TemplateCheckpoint("m.%.pt"), max_steps=1).fit(model, lu.DigitsDataModule())
    *_, last, _, note = table(capsys, "m.1.pt --data DigitsDataModule")
    assert last[1] == "ONNX Runtime"
    assert "does not run in our engine" in note[0]
    for words, message in (
        ("m.1.pt", "Name the test images"),
        ("m.1.pt --data DigitsDataModule --trainer.devices 2", "no use for --trainer"),
        ("m.1.pt --data DigitsDataModule --weights m.1.pt", "without `--weights`"),
    ):
        with pytest.raises(lu.UsageError, match=message):
            table(capsys, words)


def test_changes_are_counted_against_the_first_row(capsys):
    data, predictions = lu.DigitsDataModule(), []
    images = torch.cat([x for x, _ in data.test_dataloader()])
    for name in "ab":
        model = lu.ImageClassifier(ConvNet(in_channels=1, width=4), 10)
        trainer(lu.BinarizeWeights(), max_steps=30).fit(model, data)
        lu.binary.export_onnx(model.eval(), images, f"{name}.onnx")
        predictions.append(model(images).argmax(1))
    _, first, second, _ = table(capsys, "a.onnx b.onnx --data DigitsDataModule")
    assert int(first[4]) == 0 < int(second[4]) == (predictions[0] != predictions[1]).sum()
