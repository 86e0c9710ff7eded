"""The one parser, and what the user has asked of it."""

import argparse
import inspect
import pkgutil
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import lightning
import yaml
from jsonargparse import ActionConfigFile, ArgumentError, ArgumentParser, Namespace
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from torch import nn

from lightning_utils._common.errors import UsageError
from lightning_utils.binary import quantize
from lightning_utils.binary.training.plan import Weights
from lightning_utils.classifier import ImageClassifier
from lightning_utils.cli.errors import original_error

CLASSIFIER = "lightning_utils.ImageClassifier"
SIZES = ("num_classes", "in_channels", "in_chans")
_SUBCOMMANDS = {
    "fit": "Train.",
    "validate": "Score the validation split.",
    "test": "Score the test split.",
    "predict": "Write the class of each test image, or of new images.",
    "quantize": "Calibrate a trained network at 1 to 8 bits, and write it as a packed file.",
    "export": "Write a checkpoint as a packed file, as ONNX, or as an object file for C.",
    "compare": "Score files on the test split, in PyTorch, in our engine and in ONNX Runtime, and time them.",
}
QUANTIZING = ("weights", "activations", "layers", "exclude", "binary_first", "binary_last", "max_batches")
_NOT_OPTIONS = {"model", "datamodule", "dataloaders", "train_dataloaders", "val_dataloaders"}


class Parser(ArgumentParser):
    """Leaves out of a network's options what the data or a file can supply, unless the user gives it."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**{**options, "exit_on_error": False})
        self.origin_of_weights: str | None = None
        self.weights_are_bits = False

    def get_defaults(self, *args: Any, **options: Any) -> Namespace:
        """A default class brings no options. Adam's would else pass to whichever optimizer is named in its place."""
        defaults = super().get_defaults(*args, **options)
        for key, section in vars(defaults).items():
            if isinstance(section, Namespace) and "class_path" in section:
                named = self.get_default(key)
                if isinstance(named, Namespace | dict) and not named.get("init_args"):
                    section.pop("init_args", None)
        return defaults

    def add_class_arguments(self, class_type: Any, nested_key: str | None = None, **options: Any) -> list[str]:  # type: ignore[override]
        if not (isinstance(class_type, type) and issubclass(class_type, nn.Module)):
            return super().add_class_arguments(class_type, nested_key, **options)
        return self._add(super().add_class_arguments, class_type, nested_key, options)

    def add_function_arguments(self, function: Callable, nested_key: str | None = None, **options: Any) -> list[str]:  # type: ignore[override]
        return self._add(super().add_function_arguments, function, nested_key, options)

    def _add(
        self, add: Callable[..., list[str]], make: Callable, key: str | None, options: dict[str, Any]
    ) -> list[str]:
        supplied: dict[str, Any] = dict.fromkeys(SIZES, Any)
        if isinstance(make, type) and issubclass(make, ImageClassifier):
            supplied |= dict.fromkeys(("mean", "std"), Sequence[float] | None)
        supplied = {name: kind for name, kind in supplied.items() if name in arguments_of(make)}
        prefix, skip = f"{key}." if key else "", {*(options.get("skip") or ()), *supplied}
        if make is ImageClassifier:
            skip.add("net")
            self.add_subclass_arguments(nn.Module, f"{prefix}net", fail_untyped=False, required=False)
        for name, kind in supplied.items():
            self.add_argument(f"--{prefix}{name}", type=kind, default=argparse.SUPPRESS, help="By default, the data's.")
        return add(make, key, **options | {"skip": skip})


class _Config(ActionConfigFile):
    """Also notes what kind of config has last named the file to load."""

    def __call__(self, parser: Any, given: Any, path: Any, option_string: str | None = None) -> None:
        keys = ("weights", "ckpt_path", "trainer.max_epochs", "trainer.max_steps", "trainer.max_time")
        before = {key: given.get(key) for key in keys}
        try:
            super().__call__(parser, given, path, option_string)
        except (TypeError, ArgumentError) as error:
            content = re.search("Unexpected config: (.*)", str(error), re.DOTALL)
            if content and not yaml.safe_load(content[1]):
                raise UsageError(f"{path} is empty. Save the settings in it, or leave this `--config` out.") from None
            raise
        if parser.weights_are_bits and isinstance(given.get("weights"), str | None):  # the file that a run began with
            given.weights = before["weights"]
        changed = {key for key in keys if given.get(key) not in (None, -1, before[key])}
        if "ckpt_path" in changed:
            parser.origin_of_weights = "a config before `ckpt_path`"
        elif "weights" in changed:
            is_of_a_fit = len(changed) > 1 and not re.search(r"config\.(test|validate|predict)\b", str(path))
            parser.origin_of_weights = "the config of a fit" if is_of_a_fit else "a config"


@dataclass
class Request:
    """A subcommand, and only those options that the user has `given` it."""

    subcommand: str
    given: Namespace
    parser: Parser
    words: list[str]

    @property
    def weights_only(self) -> bool:
        """Files are read with an allow-list, unless the user says otherwise."""
        return self.given.get("weights_only") is not False

    def is_typed(self, key: str) -> bool:
        """Whether a dotted option is on the command line, in full or abbreviated, as opposed to in a config."""
        flags = (word.partition("=")[0][2:] for word in self.words if word.startswith("--"))
        names = (re.sub(r"\.(init_args|dict_kwargs)\b", "", flag) for flag in flags)
        return any(name == key or (name and "." not in key and key.startswith(name)) for name in names)

    def options(self) -> Namespace:
        """What is given, with all defaults."""
        return self.parser.parse_object(self.given.clone())

    def plain(self, options: Namespace) -> dict[str, Any]:
        """Options as a config has them, where the classifier's stand directly under `model`."""
        config = yaml.safe_load(self.parser.dump(options, format="yaml", skip_validation=True, skip_unset=False))
        if (config.get("model") or {}).get("class_path") == CLASSIFIER:
            config["model"] = config["model"].get("init_args", {})
        return config


@contextmanager
def parsing(words: list[str]) -> Iterator[Request]:
    """Parse the words. Inside the block, a function that they give as a network counts as returning one."""
    with ExitStack() as annotations:
        declared: set[Callable] = set()
        while True:
            parser, subparsers = _parsers(words)
            try:
                given = parser.parse_args(words, defaults=any(word.startswith("--print_config") for word in words))
                break
            except ArgumentError as error:
                if isinstance(cause := original_error(error), UsageError):
                    raise cause from None
                refused = re.findall(
                    r"Import path (\S+) does not correspond to a subclass of Module", f"{error} {cause}"
                )
                functions = {inspect.unwrap(getattr(x, "__func__", x)) for x in map(pkgutil.resolve_name, refused)}
                if not (functions := set(filter(inspect.isfunction, functions)) - declared):
                    raise
            for function in functions:
                if "return" in function.__annotations__:
                    annotations.callback(function.__annotations__.update, dict(function.__annotations__))
                function.__annotations__["return"] = nn.Module
            declared |= functions
        options = given.get(given.subcommand) or Namespace()
        options.pop("config", None)
        yield Request(given.subcommand, options, subparsers[given.subcommand], words)


def _parsers(words: list[str]) -> tuple[Parser, dict[str, Parser]]:
    main = Parser(prog="lightning-utils", description="Train, evaluate, quantize and export image classifiers.")
    main.add_argument("-c", "--config", action=_Config, help="A YAML file with a section for each subcommand.")
    subcommands, subparsers = main.add_subcommands(), {}
    for name, description in _SUBCOMMANDS.items():
        subparsers[name] = parser = Parser(
            description=description, dump_header=[f"lightning.pytorch=={lightning.__version__}"]
        )
        if words[:1] == [name] or not _SUBCOMMANDS.keys() & words[:1]:  # each takes a while to build
            _add_options(parser, name, words)
        subcommands.add_subcommand(name, parser, help=description)
    return main, subparsers


def _add_options(parser: Parser, subcommand: str, words: list[str]) -> None:
    is_for_help, runs_no_trainer = (
        not {"-h", "--help"}.isdisjoint(words),
        subcommand in ("export", "quantize", "compare"),
    )
    if subcommand == "export":
        parser.add_argument("checkpoint", help="A checkpoint of a low-bit run, a packed file or a state dict.")
        parser.add_argument("file", help="What to write: NAME.onnx, NAME.o with NAME.h, or else a packed file.")
        parser.add_argument(
            "--target", default="native", help="For NAME.o: native, x86-64-linux, aarch64-linux, cortex-m4 or wasm32."
        )
    if subcommand == "compare":
        parser.add_argument("files", nargs="+", help="Checkpoints, packed files or ONNX files.")
    if subcommand == "quantize":
        parser.add_argument("checkpoint", help="The trained network: a checkpoint, a state dict or a packed file.")
        parser.add_argument("file", help="The packed file to write, for `load_model`.")
        parser.add_argument("--weights", type=Weights | str, help="The bits of the weights, or as for Quantize.")
        parser.weights_are_bits = True
        parser.add_function_arguments(quantize, skip={"model", "batches", "weights", "verbose"})
    parser.add_argument("-c", "--config", action=_Config, help="A YAML file of options. Later ones win.")
    if runs_no_trainer and is_for_help and len(words) == 2:
        parser.epilog = "`--model`, `--data` and `--weights_only` are as for `test`, whose help lists them."
        return
    parser.add_argument("--seed_everything", type=bool | int, default=42, help="The seed, or false for none.")
    parser.add_class_arguments(Trainer, "trainer", fail_untyped=False, instantiate=False, sub_configs=True)
    if is_for_help:  # which lists the classifier's options, as they hold unless `--model` names another module
        parser.add_class_arguments(ImageClassifier, "model", fail_untyped=False)
    else:
        parser.add_subclass_arguments(LightningModule, "model", fail_untyped=False, default={"class_path": CLASSIFIER})
    parser.add_subclass_arguments(LightningDataModule, "data", fail_untyped=False, required=False)
    if subcommand != "quantize":
        parser.add_argument(
            "--weights",
            type=str | None,
            help="Load only the weights in this checkpoint, state dict or packed file. In `fit`, a head of another "
            "size is left out, and a `--ckpt_path` that finds a file wins. `built` stands for those that are built.",
        )
    if subcommand == "predict":
        parser.add_argument("--images", nargs="+", type=str, help="Classify these files or folders instead.")
    parser.add_method_arguments(Trainer, "predict" if runs_no_trainer else subcommand, skip={*_NOT_OPTIONS})


def made_by(section: Namespace) -> Callable:
    """The class or the function that a section names."""
    return pkgutil.resolve_name(section.class_path)


def options_of(section: Namespace) -> Namespace:
    """The arguments in a section, to be read or edited."""
    if section.get("init_args") is None:
        section.init_args = Namespace()
    return section.init_args


def built_arguments(section: Namespace) -> dict[str, Any]:
    """The arguments in a section, with the objects that they describe."""
    parser, make = Parser(), made_by(section)
    add = parser.add_class_arguments if isinstance(make, type) else parser.add_function_arguments
    add(make, fail_untyped=False, sub_configs=True)
    built = parser.instantiate(options_of(section), instantiate_groups=False)
    return {**dict(built.items(branches=True, nested=False)), **section.get("dict_kwargs", {})}


def arguments_of(make: Callable) -> set[str]:
    """The arguments that a class or a function takes. A class hands its `**kwargs` to its bases."""
    names: set[str] = set()
    bases = make.__mro__ if inspect.isclass(make) else ()
    for function in [vars(base)["__init__"] for base in bases if "__init__" in vars(base)] or [make]:
        parameters = inspect.signature(function).parameters
        names.update(parameters)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return names
    if bases:
        return names
    # What the functions of torchvision and timm take in `**kwargs`.
    return names | ({"num_classes", "in_chans"} if make.__module__.startswith("timm.") else {"num_classes"})
