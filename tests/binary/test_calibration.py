"""`quantize`, in Python and from the shell."""

import copy
import itertools
import sys

import pytest
import torch
from lightning.pytorch import LightningDataModule
from torch import nn
from torch.optim.swa_utils import update_bn

import lightning_utils as lu
from lightning_utils.binary import BinaryActivation, binary_summary, quantize
from lightning_utils.cli import main
from tests.helpers import Stranger, assert_identical, batches, loader, small_net, snapshot, trainer
from tests.methods import Clipped


def test_the_copy_is_calibrated_and_its_statistics_are_torchs(capsys):
    net, data = small_net(), batches()
    before, state = snapshot(net), torch.get_rng_state()
    small = quantize(net, data, weights=4, activations=3)
    assert_identical((snapshot(net), torch.get_rng_state()), (before, state))
    assert (net.training, small.training, small[3].momentum) == (True, False, 0.1)
    update_bn(data, expected := copy.deepcopy(small))
    torch.testing.assert_close(snapshot(small), snapshot(expected))
    assert all(len(row.unique()) <= 16 for row in small[2].weight)
    assert len(small[7].input_quantizer(torch.linspace(-2, 2, 999)).unique()) == 8
    printed = capsys.readouterr()
    assert "Calibrating: 100%" in printed.err
    assert "Real weights in: 0, 9\nInputs by IntegerActivation(bits=3) in: 2, 7" in printed.out


def test_batches_come_in_any_form():
    net, data = small_net().requires_grad_(False), batches(3)
    forms = [data, iter(data), loader(data), [x for x, _ in data], [{"image": x, "label": y} for x, y in data]]
    forms += [itertools.chain(data, itertools.repeat(data[0])), [{"input": x.double()} for x, _ in data]]
    results = [quantize(net, each, weights=8, activations=8, max_batches=3, verbose=False) for each in forms]
    assert_identical([snapshot(each) for each in results], [snapshot(results[0])] * len(forms))
    assert not any(parameter.requires_grad for parameter in results[0].parameters())


def test_a_datamodule_gives_only_its_training_images():
    images = torch.rand(48, 3, 6, 6)
    images[32:] *= 0.01
    data = lu.TensorDataModule(images, torch.arange(48) % 4, val_indices=range(32), test_split=0, augment=False)
    with torch.inference_mode():
        small = quantize(small_net(), data, activations=8, layers="0", verbose=False)
    assert small[0].input_quantizer.step * 255 == pytest.approx(0.01, rel=0.3)
    small(images).sum().backward()


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([], {"weights": 8}, "`batches` is empty"),
        (iter(()), {"activations": 8}, "`batches` is empty"),
        (torch.rand(4, 3, 6, 6), {"weights": 8}, r"pass `\[batch\]`"),
        (batches(), {}, "Pass `weights` or `activations`"),
        ([torch.full((4, 3, 6, 6), torch.nan)], {"activations": 8}, "input of '2' is not finite"),
        (batches(), {"activations": 1, "layers": "0"}, r"input of '0' is never negative.*all \+1"),
    ],
)
def test_what_is_refused(data, options, message):
    with pytest.raises(ValueError, match=message):
        quantize(small_net(), data, verbose=False, **options)


def test_nothing_is_quantized_twice():
    def again(net, **options):
        return quantize(net, batches(), verbose=False, **options)

    once = again(small_net(), weights=4, activations=4)
    assert_identical(snapshot(again(once, weights=4, activations=4))["2.weight"], once[2].weight.data)
    assert_identical(again(once, weights=8)[2].weight, once[2].weight)
    assert_identical(snapshot(again(once, weights=4)[7].input_quantizer), snapshot(once[7].input_quantizer))
    with pytest.raises(ValueError, match="'2' have 4 bits already.*second time"):
        again(once, weights=3)
    finer, x = again(once, activations=8), torch.linspace(-1, 1, 999)
    assert len(finer[7].input_quantizer(x).unique()) > 100
    assert_identical(finer[7](x[:20]), nn.functional.linear(finer[7].input_quantizer(x[:20]), *finer[7].parameters()))


@pytest.mark.parametrize("rule", [Clipped(), BinaryActivation(), torch.round])
def test_a_users_rule_for_inputs(rule):
    small, x = quantize(small_net(), batches(), activations=rule, verbose=False), torch.randn(99, 20)
    assert 1 < len(small[7].input_quantizer(x).unique()) < 10
    assert len(list(small.parameters())) == len(list(small_net().parameters()))


def test_from_the_shell(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["pytest"])
    saver = "{class_path: TemplateCheckpoint, init_args: {template: m.%.pt}}"
    options = ["--data=DigitsDataModule", "--model.net=ConvNet", "--model.net.width=8", f"--trainer.callbacks+={saver}"]
    main(["fit", *options, "--trainer.max_steps=60", "--trainer.enable_progress_bar=false"])
    main(["quantize", "m.60.pt", "eight.safetensors", "--data=DigitsDataModule", "--weights=8", "--activations=8"])
    rules = ['--weights={"net.features.0": 8, "*": 3}', "--exclude=net.head", "--max_batches=2"]
    main(["quantize", "m.60.pt", "mixed.safetensors", *rules, "--config=lightning_logs/version_0/config.yaml"])
    assert "x smaller than that state dict" in capsys.readouterr().out
    real, eight, mixed = map(lu.load_model, ("m.60.pt", "eight.safetensors", "mixed.safetensors"))
    scores = [trainer().test(each, lu.DigitsDataModule(), verbose=False)[0]["test_top1"] for each in (real, eight)]
    assert scores[1] > scores[0] - 0.02 > 0.7
    assert eight.class_names == real.class_names
    bits = [row.weight_bits for row in binary_summary(mixed, torch.rand(1, 1, 8, 8)).rows if row.weight_bits]
    assert (bits[0], set(bits[1:-2]), bits[-2:]) == (8, {3}, [32, 32])
    for words, message in (
        (["x.safetensors", "--weights=8"], "needs the training images"),
        (["m.60.pt", "--weights=8"], "writes a new packed file"),
        (["x.safetensors", "--weights=8", "--trainer.devices=1"], "no use for --trainer.devices"),
        (["x.safetensors", "--weights=9", "--data=DigitsDataModule"], "1 to 8 bits"),
    ):
        with pytest.raises(ValueError, match=message):
            main(["quantize", "m.60.pt", *words])


@pytest.mark.parametrize("owner", ["data", "model"])
@pytest.mark.parametrize("hook", ["on_before_batch_transfer", "on_after_batch_transfer"])
def test_batches_go_through_lightnings_hooks(owner, hook):
    def scale(self, batch, dataloader_idx):
        return [9 * batch[0] - 4, batch[1]]

    data = type(
        "Data",
        (LightningDataModule,),
        {"train_dataloader": lambda _: loader(), **({hook: scale} if owner == "data" else {})},
    )()
    model = type("Model", (Stranger,), {hook: scale} if owner == "model" else {})()
    expected = quantize(Stranger(model.net), [scale(None, x, 0) for x in batches()], activations=8, verbose=False)
    assert_identical(snapshot(quantize(model, data, activations=8, verbose=False)), snapshot(expected))


@pytest.mark.parametrize("sizes", [[31, 1], [1] * 32, [1, 31]])
def test_batches_of_a_few_images_do_not_distort_the_statistics(sizes):
    net, x = small_net().insert(8, nn.BatchNorm1d(8)), batches(1, size=32)[0][0]
    whole, parts = (quantize(net, each, weights=8, verbose=False) for each in ([x], x.split(sizes)))
    assert_identical(snapshot(parts), snapshot(whole))
    uneven = quantize(net, x.split([20, 12]), weights=8, verbose=False)
    torch.testing.assert_close(uneven[3].running_mean, whole[3].running_mean)


def test_every_batch_has_a_say_in_the_step():
    data = [torch.rand(8, 3, 6, 6) * size for size in (0.01, 5, 0.01)]
    small = quantize(small_net(), data, activations=8, layers="0", verbose=False)
    assert small[0].input_quantizer.step * 255 == pytest.approx(5, rel=0.1)
