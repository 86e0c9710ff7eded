"""What the command takes from a file, and what it refuses."""

import os
from pathlib import Path

import onnxruntime
import pytest
import torch
import yaml
from PIL import Image

import lightning_utils as lu
from lightning_utils.cli import config
from lightning_utils.models import ConvNet
from tests.helpers import trainer
from tests.test_cli import DIGITS, QUIET, SAVER, logged, run
from tests.test_cli_own import BRIEF, CONFIG, LOGGER, _own_file, predictions, state, write_photos  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:.*tensorboardX")
DATA = f"--data DigitsDataModule --data.train_size 40 {QUIET} {LOGGER}"
VARIANTS = """
import torch
from torch import nn

class Net(nn.Sequential):
    def __init__(self, num_classes: int, slope: float = 0.0, pretrained: bool = False):
        super().__init__(nn.Flatten(), nn.Linear(64, 8), nn.LeakyReLU(slope), nn.Linear(8, num_classes))
        for weight in self.parameters() if pretrained else []:
            weight.data = torch.linspace(-1, 1, weight.numel()).view_as(weight)
"""


def newest(name):
    return logged(len(os.listdir("lightning_logs")) - 1)[name]


def test_our_own_network_needs_no_config():
    run(f"fit {DATA} --model.net BinaryResNet --model.net.downsample stride {SAVER} --trainer.max_steps 1")
    model = lu.load_model("run/m.1.pt")
    Path("other.yaml").write_text("model: {net: {class_path: BinaryResNet, init_args: {downsample: average}}}")
    write_photos("new", count=1)
    for options in ("--weights run/m.1.pt", "--ckpt_path run/m.1.pt --config other.yaml"):
        run(f"predict --images new {options} {QUIET} {LOGGER}")
        rows = predictions(len(os.listdir("lightning_logs")) - 1)
        scores = model(torch.stack([model.prepare(Image.open(row["file"])) for row in rows]))
        assert [float(row["probability"]) for row in rows] == pytest.approx(
            scores.softmax(1).amax(1).tolist(), abs=1e-5
        )
    for command in (
        f"test {DATA} --ckpt_path run/m.1.pt",
        f"fit {DATA} --weights run/m.1.pt",
        "export run/m.1.pt m.onnx",
    ):
        with pytest.raises(lu.UsageError, match="downsample='stride'"):
            run(f"{command} --model.net BinaryResNet --model.net.downsample average")
    with pytest.raises(lu.UsageError, match="of a lightning_utils.models.BinaryResNet"):
        run("export run/m.1.pt m.onnx --model.net ConvNet")


@pytest.mark.filterwarnings("ignore:The model has no binary")
def test_a_strangers_network_is_named_and_then_gets_the_files_options():
    Path("mine.py").write_text(VARIANTS)
    run(f"fit {DATA} --model.net mine.Net --model.net.slope 0.5 {SAVER} --trainer.max_epochs 1")
    with pytest.raises(lu.UsageError, match="mine.Net as `model.net`, and code that a file names is not imported"):
        run(f"validate {DATA} --ckpt_path run/m.2.pt")
    with pytest.raises(lu.UsageError, match="slope=0.5"):
        run(f"validate {DATA} --weights run/m.2.pt --model.net mine.Net --model.net.slope 0.1")
    run(f"validate {DATA} --weights run/m.2.pt --model.net mine.Net")
    assert newest("val_loss") == logged(0)["val_loss"]
    run("export run/m.2.pt m.onnx --model.net mine.Net")
    images = torch.rand(3, 1, 8, 8)
    (scores,) = onnxruntime.InferenceSession("m.onnx").run(None, {"images": images.numpy()})
    torch.testing.assert_close(torch.from_numpy(scores), lu.ImageClassifier.load_from_checkpoint("run/m.2.pt")(images))


def test_no_code_that_a_checkpoint_names_is_imported():
    Path("planted.py").write_text("open('imported', 'w').close()\ndef hook(): pass")
    run(f"fit {DIGITS} {SAVER} {BRIEF}")
    for name, value in (("attack", "planted.hook"), ("optimizer", {"class_path": "planted.hook"})):
        (saved := torch.load("run/m.2.pt"))["hyper_parameters"][name] = value
        torch.save(saved, "m.pt")
        run(f"validate {DIGITS} --ckpt_path m.pt")
        with pytest.raises(lu.UsageError, match="planted.hook"):
            run(f"fit {DIGITS} --ckpt_path m.pt")
    assert not Path("imported").exists()


def test_a_resumed_fit_takes_the_files_options_and_honours_or_refuses_the_typed():
    start = (
        f"fit {DIGITS} --model.optimizer SGD --model.optimizer.lr 0.1 --model.label_smoothing 0.2 --seed_everything 3"
    )
    run(f"{start} {SAVER} --trainer.max_epochs 2")

    def branch(folder, options=""):
        run(f"fit {DATA} --ckpt_path run/m.2.pt --trainer.max_epochs 2 {SAVER.replace('run/', folder + '/')} {options}")
        return state(f"{folder}/m.4.pt")["net.head.1.weight"]

    assert torch.equal(branch("same"), unbroken := state("run/m.4.pt")["net.head.1.weight"])
    assert not torch.equal(branch("seed", "--seed_everything 4"), unbroken)
    assert not torch.equal(branch("attack", "--model.attack FGSM"), unbroken)
    with pytest.raises(lu.UsageError, match="optimizer.lr was 0.1 and is now 0.5.*--weights"):
        branch("rate", "--model.optimizer SGD --model.optimizer.lr 0.5")


def test_a_restart_is_compared_by_its_first_weights_too_and_a_refused_one_records_nothing():
    for name in "ab":
        torch.save(ConvNet(in_channels=1, width=2).state_dict(), f"{name}.pt")
    command = f"fit {DIGITS} {SAVER} --ckpt_path last --trainer.logger false --trainer.max_epochs 1"
    run(f"{command} --weights a.pt")
    for change, name in (("--weights b.pt", "weights was"), ("--seed_everything 1", "seed was 42")):
        with pytest.raises(lu.UsageError, match=name):
            run(f"{command} {change}")
    assert [path.name for path in Path().glob("config*")] == ["config.yaml"]
    run("test --config config.yaml")
    Path("start.yaml").write_text(Path("config.yaml").read_text().replace("ckpt_path: last", "ckpt_path: null"))
    with pytest.raises(lu.UsageError, match="those that its `fit` starts from"):
        run("test --config start.yaml")


@pytest.mark.parametrize("trained", ["", "--data.normalize true", "--model.mean null --model.std null"])
def test_weights_bring_their_normalization_or_its_absence(trained):
    run(f"fit {DIGITS} {trained} {SAVER} {BRIEF}")
    run(f"validate {DATA} --weights run/m.2.pt")
    assert newest("val_loss") == pytest.approx(logged(0)["val_loss"], abs=1e-6)
    with pytest.raises(lu.UsageError, match="would make it another network"):
        run(f"validate {DATA} --weights run/m.2.pt --model.mean [0.9] --model.std [0.1]")
    if "normalize" not in trained:
        with pytest.raises(lu.UsageError, match="normalize"):
            run(f"validate {DATA} --weights run/m.2.pt --data.normalize true")
    run(f"fit {DATA} --weights run/m.2.pt --data.classes [1,2] --model.mean [0.75] --model.std [0.5] {BRIEF}")
    assert state(next(Path().rglob("*.ckpt")))["normalize.mean"].tolist() == [0.75]


def test_a_network_alone_needs_its_normalization_to_be_scored():
    torch.save(ConvNet(in_channels=1, width=2).state_dict(), "bare.pt")
    with pytest.raises(lu.UsageError, match=r"--model.mean.*\[0.3053\]"):
        run(f"validate {DIGITS} --weights bare.pt")
    run(f"validate {DATA} --weights bare.pt --model.mean null --model.std null")


def test_untrained_weights_are_neither_scored_nor_learned_from():
    Path("mine.py").write_text(VARIANTS)
    teaching = f"fit {DIGITS} --trainer.max_steps 1 --model.objective Distillation --model.objective.teacher mine.Net"
    teaching += " --model.objective.mean [0] --model.objective.std [1]"
    scoring = f"test {DATA} --model.net mine.Net"
    for command, way, pretrained in (
        (scoring, "--weights built", "--model.net.pretrained true"),
        (teaching, "--model.objective.weights built", "--model.objective.teacher.pretrained true"),
    ):
        with pytest.raises(lu.UsageError, match="no trained weights"):
            run(command)
        run(f"{command} {way}")
        run(f"{command} {pretrained}")


BOMB = "a0: &a0 [x, x, x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(14))


@pytest.mark.parametrize(
    "text",
    [BOMB, "data: " + "[" * 5000 + "]" * 5000, "data: &a [*a]", "#" * (config.MOST_CHARACTERS + 1)],
    ids=["aliases", "nesting", "a loop", "size"],
)
def test_a_config_beyond_the_limits_is_refused(text):
    Path("big.yaml").write_text(text)
    for option in ("--config", "--data"):
        with pytest.raises(lu.UsageError, match="200,000 values and 20 levels"):
            run(f"fit {option} big.yaml")


def test_a_config_with_a_section_for_each_subcommand():
    shared = {"data": "DigitsDataModule", "model": {"net": "ConvNet"}, "trainer": {"fast_dev_run": True}}
    Path("all.yaml").write_text(yaml.dump({"fit": shared, "test": {**shared, "weights": "absent.pt"}}))
    run("--config all.yaml fit")
    with pytest.raises(FileNotFoundError, match="absent.pt"):
        run("--config all.yaml test")


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adadelta, torch.optim.RMSprop])
def test_an_optimizer_has_its_own_defaults(kind, capsys):
    command = f"fit {DATA} --model.net ConvNet --model.net.width 1 --model.optimizer {kind.__name__}"
    run(f"{command} {SAVER} --trainer.max_steps 1")
    expected = kind([torch.ones(1)]).defaults
    assert torch.load("run/m.1.pt")["optimizer_states"][0]["param_groups"][0].items() >= expected.items()
    capsys.readouterr()
    with pytest.raises(SystemExit):
        run(f"{command} --print_config")
    printed = yaml.safe_load(capsys.readouterr().out)["model"]["init_args"]["optimizer"]["init_args"]
    assert [printed[name] for name in ("lr", "weight_decay")] == [expected["lr"], expected["weight_decay"]]


def test_a_scheduler_of_timm():
    scheduler = "--model.lr_scheduler timm.scheduler.StepLRScheduler --model.lr_scheduler.decay_t 1"
    options = "--model.lr_scheduler.decay_rate 0.5 --trainer.max_epochs 1"
    run(f"fit {DATA} --model.net ConvNet --model.net.width 1 {scheduler} {options} {SAVER}")
    assert torch.load("run/m.2.pt")["optimizer_states"][0]["param_groups"][0]["lr"] == 0.0005


@pytest.mark.parametrize("option", ["binary_weights", "bidirectional", "profile"])
def test_an_option_is_not_dropped_for_a_word_in_its_name(option):
    Path(f"with_{option}.py").write_text(VARIANTS.replace("slope", option))
    net = f"{DATA} --model.net with_{option}.Net"
    run(f"fit {net} --model.net.{option} 0.9 {SAVER} --trainer.max_epochs 1")
    expected = newest("val_loss")
    run(f"validate {net} --ckpt_path run/m.2.pt")
    assert newest("val_loss") == pytest.approx(expected)


def fit_in_python(model):
    data = lu.DigitsDataModule(train_size=40)
    trainer(lu.BinarizeWeights(), lu.TemplateCheckpoint("run/m.%.pt"), max_epochs=1).fit(model, data)
    return trainer().test(model, data, verbose=False)[0]["test_loss"]


def test_a_subclass_with_a_forward_of_its_own_is_not_taken_for_the_classifier():
    class Inverting(lu.ImageClassifier):
        def forward(self, images):
            return super().forward(1 - images)

    fit_in_python(Inverting(ConvNet(in_channels=1, width=2), 10))
    run("export run/m.2.pt m.safetensors")
    for route in (
        lambda: lu.load_model("m.safetensors"),
        lambda: run(f"test {DATA} --ckpt_path run/m.2.pt"),
        lambda: run(f"test {DATA} --weights m.safetensors"),
        lambda: run("export run/m.2.pt m.onnx"),
    ):
        with pytest.raises(lu.UsageError, match="Inverting, which has a `forward` of its own"):
            route()
    lu.checkpoints.load_weights(Inverting(ConvNet(in_channels=1, width=2), 10), "run/m.2.pt")


def test_a_run_in_python_does_not_go_on_without_its_attack_and_export_spares_its_files():
    fit_in_python(lu.ImageClassifier(ConvNet(in_channels=1, width=2), 10, attack=lu.attacks.FGSM()))
    command = f"fit {DATA} --ckpt_path run/m.2.pt --trainer.callbacks+=BinarizeWeights --trainer.max_epochs 2"
    with pytest.raises(lu.UsageError, match="FGSM as `attack`"):
        run(command)
    run(f"{command} --model.attack null")
    before = Path("run/m.2.pt").read_bytes()
    for _ in range(2):
        run("export run/m.2.pt m.safetensors")
    with pytest.raises(FileExistsError, match="would replace"):
        run("export m.safetensors run/m.2.pt")
    assert Path("run/m.2.pt").read_bytes() == before


def test_a_compiled_networks_checkpoint():
    expected = fit_in_python(lu.ImageClassifier(torch.compile(ConvNet(in_channels=1, width=2), backend="eager"), 10))
    run(f"test {DATA} --ckpt_path run/m.2.pt")
    assert newest("test_loss") == pytest.approx(expected)
    with pytest.raises(lu.UsageError, match="wrapped by `torch.compile`"):
        run(f"fit {DATA} --ckpt_path run/m.2.pt --trainer.callbacks+=BinarizeWeights")


def test_a_restart_does_not_need_the_weights_that_the_job_began_with():
    fit_in_python(lu.ImageClassifier(ConvNet(in_channels=1, width=2), 10))
    os.replace("run/m.2.pt", "start.pt")
    for epochs in (1, 2):
        run(f"fit {DATA} --weights start.pt --ckpt_path last {SAVER} --trainer.max_epochs {epochs}")
        Path("start.pt").unlink(missing_ok=True)
    assert Path("run/m.4.pt").exists()
