"""What the data tells the model: the classes, the channels and the normalization. A value that the user gives wins."""

import inspect
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

import torch
from jsonargparse import Namespace
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningArgumentParser

from lightning_utils._common.devices import seeded
from lightning_utils._common.errors import UsageError
from lightning_utils.classifier import ImageClassifier
from lightning_utils.cli.given import NETWORKS, Given
from lightning_utils.data import ImageDataModule
from lightning_utils.data.options import SPLITS

_SIZES = ("num_classes", "in_channels", "in_chans")
_STATISTICS = ("mean", "std")
_INSIDE_THE_MODEL = ("net", "objective.init_args.teacher")


def _without_init_args(key: str) -> str:
    return key.replace(".init_args", "")


def _is_classifier(section: Namespace) -> bool:
    return inspect.isclass(kind := _class_or_function(section)) and issubclass(kind, ImageClassifier)


def options_of(section: Namespace) -> Namespace:
    """The arguments in the section of a class, which for the classifier need not name the class."""
    if "class_path" in section and section.get("init_args") is None:
        section.init_args = Namespace()
    return section.init_args if "class_path" in section else section


def declare(parser: LightningArgumentParser, given: Given) -> None:
    """Mark what the data will supply, so that it is neither asked of the user nor saved in the config."""
    model = "model.init_args" if "model" in given else "model"
    targets = [f"{model}.{name}" for name in (_SIZES if "model" in given else _SIZES[:1])]
    if "model" not in given or _names_a_classifier(given):
        targets += [f"{model}.{name}" for name in _STATISTICS]
    targets += [f"{model}.{network}.init_args.{name}" for network in _INSIDE_THE_MODEL for name in _SIZES]
    for target in targets:
        if _without_init_args(target) not in given:  # the link only marks the option, and `fill` sets it
            parser.link_arguments(f"data.{target.rpartition('.')[2]}", target, apply_on="instantiate")


def _names_a_classifier(given: Given) -> bool:
    """Whether `--model` names ImageClassifier or a subclass of it."""
    name = str(getattr(given.last_of("model"), "value", ""))
    try:
        return name == "ImageClassifier" or _is_classifier(Namespace(class_path=name))
    except (ImportError, AttributeError, ValueError):  # the parser will report the bad name
        return False


def fill(model: Namespace, data: Any, given: Given, statistics: Callable[[], tuple[Any, Any]]) -> None:
    """Write the data's values into the section of the model, and into those of the networks in it."""
    options = options_of(model)
    sizes = _Sizes(data, options)
    for key, section in _sections("model", model):
        taken = _arguments_of(make := _class_or_function(section))
        for name in _SIZES:
            if f"{key}.{name}" in given or name not in taken or not (value := sizes.get(name)):
                continue
            if inspect.isclass(make):
                options_of(section)[name] = value
            else:
                section.dict_kwargs = {**section.get("dict_kwargs", {}), name: value}
    if not _is_classifier(model):
        return
    taken = _arguments_of(_class_or_function(model))
    if "num_classes" in taken and options.get("num_classes") is None:
        raise UsageError(f"{type(data).__name__} has no `num_classes`. Give it with `--model.num_classes`.")
    if "mean" in taken and "model.mean" not in given and isinstance(data, ImageDataModule):
        options.mean, options.std = (None, None) if data.is_normalized else statistics()


class _Sizes:
    """Asks the data only for what is needed, since it may have to read its files to know."""

    def __init__(self, data: Any, options: Namespace) -> None:
        self.data, self.options = data, options

    def get(self, name: str) -> int | None:
        if name == "num_classes":
            value = getattr(self.data, name, None) or self.options.get(name)
        else:
            dims = list(getattr(self.data, "dims", None) or ())
            value = getattr(self.data, "in_channels", None) or (dims[0] if len(dims) == 3 else None)
        return int(value) if value else None


def _sections(key: str, section: Any) -> Iterator[tuple[str, Namespace]]:
    """The model and every network in it, each with its key."""
    if key.rpartition(".")[2] in ("model", *NETWORKS):
        yield key, section
    for name, inner in vars(section.get("init_args", Namespace()) if "class_path" in section else section).items():
        if isinstance(inner, Namespace) and "class_path" in inner:
            yield from _sections(f"{key}.{name}", inner)


def _arguments_of(make: Callable) -> set[str]:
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


def _class_or_function(section: Namespace) -> Callable:
    return pkgutil.resolve_name(section.class_path) if "class_path" in section else ImageClassifier


def check_model_suits_data(model: LightningModule, data: Any) -> None:
    """Raise unless the classifier takes the data's images, and gives a score for each of its classes."""
    if not isinstance(model, ImageClassifier):
        return
    if (classes := getattr(data, "num_classes", None)) not in (None, model.num_classes):
        raise UsageError(f"The data has {classes} classes, but `--model.num_classes` is {model.num_classes}.")
    if not isinstance(data, ImageDataModule):
        return
    modes = {module: module.training for module in model.modules()}
    with seeded(0, torch.device("cpu")), torch.no_grad():
        split = next(each for name in reversed(SPLITS) if len(each := getattr(data, f"dataset_{name}")))
        image = split[0][0]
        image = image[0] if image.ndim == 4 else image  # one of several views
        try:
            scores = model.eval()(torch.stack([image, image]))
        except (RuntimeError, AssertionError) as error:
            raise UsageError(
                f"The network fails on the data's images, which have {len(image)} channel(s) of {image.shape[1]} x "
                f"{image.shape[2]} pixels: {error}\nGive it its number of channels or its size, or change the data's."
            ) from error
        finally:
            for module, training in modes.items():
                module.training = training
    if scores.shape[1:] != (model.num_classes,):
        raise UsageError(
            f"The network gives scores of shape {tuple(scores.shape[1:])}, but the data has {model.num_classes} "
            "classes. Let it take an argument `num_classes`, which is then filled in, or set its own option for that."
        )
