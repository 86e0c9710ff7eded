"""Build the model, with what the data tells it: the classes and the channels. A value that the user gives wins."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from jsonargparse import Namespace
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn

from lightning_utils._common.devices import seeded
from lightning_utils._common.errors import UsageError
from lightning_utils._lightning.modules import building_from
from lightning_utils.binary.probe import in_eval_mode
from lightning_utils.classifier import ImageClassifier
from lightning_utils.cli.parser import SIZES, Request, arguments_of, built_arguments, made_by, options_of
from lightning_utils.data import ImageDataModule
from lightning_utils.data.options import SPLITS
from lightning_utils.models.normalize import normalizes, seems_to_normalize

Statistics = tuple[list[float], list[float]] | None


def is_classifier(section: Namespace) -> bool:
    """Whether the section names ImageClassifier or a subclass of it."""
    return isinstance(kind := made_by(section), type) and issubclass(kind, ImageClassifier)


def build(request: Request, key: str, section: Namespace, arguments: dict[str, Any] | None = None) -> Any:
    """Build the module or the DataModule of a section, whose plain form becomes its hyperparameters."""
    arguments = built_arguments(section) if arguments is None else arguments
    with building_from(request.plain(Namespace({key: section}))[key]):
        return made_by(section)(**arguments)


def build_model(
    request: Request, section: Namespace, data: Any, statistics: Callable[[bool], Statistics]
) -> LightningModule:
    """The model for `data`. A classifier whose network does not normalize gets the mean and std of `statistics`.

    That is told whether the network has another library's layer for it.
    """
    section = section.clone()
    _fill_in_sizes(section, data)
    options, taken = options_of(section), arguments_of(made_by(section))
    if made_by(section) is ImageClassifier and options.get("net") is None:
        raise UsageError("There is no network. Name one, as in `--model.net ConvNet`, or pass the run's `--config`.")
    if is_classifier(section) and "num_classes" in taken and options.get("num_classes") is None:
        raise UsageError(f"{type(data).__name__} has no `num_classes`. Give it with `--model.num_classes`.")
    arguments = built_arguments(section)
    has_its_own = isinstance(arguments.get("net"), nn.Module) and normalizes(arguments["net"])
    if is_classifier(section) and "mean" in taken and not has_its_own:
        takes_pixels = isinstance(net := arguments.get("net"), nn.Module) and seems_to_normalize(net)
        arguments["mean"], arguments["std"] = options.mean, options.std = statistics(takes_pixels) or (None, None)
    model = build(request, "model", section, arguments)
    if request.subcommand != "fit" and is_overridden("configure_model", model):
        model.configure_model()
    return model


def _fill_in_sizes(model: Namespace, data: Any) -> None:
    for section in (model, *_networks_in(model)):
        make, options = made_by(section), options_of(section)
        given = {**options, **section.get("dict_kwargs", {})}
        for name in arguments_of(make).intersection(SIZES) - given.keys():
            if not (value := _size(name, data) or (name == "num_classes" and options_of(model).get(name))):
                continue
            if isinstance(make, type):
                options[name] = int(value)
            else:
                section.dict_kwargs = {**section.get("dict_kwargs", {}), name: int(value)}


def _size(name: str, data: Any) -> int | None:
    """The data is asked only for what is needed, since it may have to read its files to know."""
    if name == "num_classes":
        return getattr(data, name, None)
    dims = list(getattr(data, "dims", None) or ())
    return getattr(data, "in_channels", None) or (dims[0] if len(dims) == 3 else None)


def _networks_in(section: Namespace) -> Iterator[Namespace]:
    for name, inner in vars(options_of(section)).items():
        if isinstance(inner, Namespace) and "class_path" in inner:
            if name in ("net", "teacher"):
                yield inner
            yield from _networks_in(inner)


def has_random_weights(module: nn.Module, build_again: Callable[[], nn.Module]) -> bool:
    """Whether it gets other weights from another seed. One that is pretrained as it is built does not."""
    with seeded(torch.initial_seed() + 1, torch.device("cpu")):
        pairs = zip(module.parameters(), build_again().parameters(), strict=True)
    return any(nn.parameter.is_lazy(one) or not torch.equal(one, other) for one, other in pairs)


def check_model_suits_data(model: LightningModule, data: Any) -> None:
    """Raise unless the classifier takes the data's images, and gives a score for each of its classes."""
    if not isinstance(model, ImageClassifier):
        return
    if (classes := getattr(data, "num_classes", None)) not in (None, model.num_classes):
        raise UsageError(f"The data has {classes} classes, but `--model.num_classes` is {model.num_classes}.")
    if not isinstance(data, ImageDataModule):
        return
    with seeded(0, torch.device("cpu")), torch.no_grad(), in_eval_mode(model):
        split = next(each for name in reversed(SPLITS) if len(each := getattr(data, f"dataset_{name}")))
        image = split[0][0]
        image = image[0] if image.ndim == 4 else image  # one of several views
        try:
            scores = model(torch.stack([image, image]))
        except (RuntimeError, AssertionError) as error:
            raise UsageError(
                f"The network fails on the data's images, which have {len(image)} channel(s) of {image.shape[1]} x "
                f"{image.shape[2]} pixels: {error}\nGive it its number of channels or its size, or change the data's."
            ) from error
    if scores.shape[1:] != (model.num_classes,):
        raise UsageError(
            f"The network gives scores of shape {tuple(scores.shape[1:])}, but the data has {model.num_classes} "
            "classes. Let it take an argument `num_classes`, which is then filled in, or set its own option for that."
        )
