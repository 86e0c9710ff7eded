"""Complete the model's options from a file's. Nothing that the file names is imported, unless it is ours or torch's."""

import importlib.util
import re
from collections.abc import Mapping
from typing import Any

import torch
from jsonargparse import Namespace
from lightning.pytorch.utilities import rank_zero_info

from lightning_utils import attacks, models, objectives, schedules
from lightning_utils._common.errors import UsageError
from lightning_utils._lightning.modules import is_built_from_a_config, section_of
from lightning_utils.binary.weights_file import WeightsFile
from lightning_utils.cli.parser import CLASSIFIER, SIZES, Request, options_of

_HARMLESS = {
    *(f"{module.__name__}.{name}" for module in (attacks, models, objectives, schedules) for name in module.__all__),
    *(f"{module.__name__}.{name}" for module in (torch.optim, torch.optim.lr_scheduler) for name in module.__all__),
    "lightning_utils.binary.Bop",
}
_FROM_THE_DATA = (*SIZES, "mean", "std")
_ONLY_TO_TRAIN = re.compile(r"pretrain|weights|progress|drop|gradient|path|dir|file|cache")  # among a network's options


def adopt(request: Request, file: WeightsFile, *, is_resumed: bool) -> None:
    """Add the options of the file's model to those that are given: only its network's, unless a fit `is_resumed`.

    In `fit`, what is given wins. Elsewhere the file wins over a config, so that it runs as the network that it is.
    """
    given, is_fit = request.given, request.subcommand == "fit"
    stored, model = _model_in(file), given.get("model") or Namespace(class_path=CLASSIFIER)
    if is_resumed and "seed_everything" not in given and (seed := _seed_in(file)) is not None:
        given.seed_everything = seed
    given.model, options = model, options_of(model)
    stored_net = stored.pop("net", None) if isinstance(stored.get("net"), Mapping) else None
    is_same_module = _short(stored.pop("class_path")) == _short(model.class_path)
    if is_same_module and (is_resumed or (not is_fit and model.class_path != CLASSIFIER)):
        _merge(request, "model", options, stored, file)
    if stored_net is None or not (is_same_module or model.class_path == CLASSIFIER):
        return
    net = options.get("net")
    is_other = isinstance(net, Namespace) and _short(net.class_path) != _short(stored_net["class_path"])
    if is_other and is_fit and not is_resumed:
        return
    if is_other and (is_fit or request.is_typed("model.net") or stored_net["class_path"] not in _HARMLESS):
        raise UsageError(
            f"{file.path} is of a {stored_net['class_path']}, and not of a {net.class_path}. Name that one."
        )
    if net is None or is_other:
        if stored_net["class_path"] not in _HARMLESS:
            raise UsageError(
                f"{file.path} is of a {stored_net['class_path']}, and code that a file names is not imported. Pass "
                "that as `--model.net`, or the run's `--config`."
            )
        options.net = net = Namespace(class_path=stored_net["class_path"])
    if not isinstance(net, Namespace):
        return
    stored_options = {**stored_net.get("init_args", {}), **stored_net.get("dict_kwargs", {})}
    for name, value in stored_options.items() if is_resumed or not is_fit else []:
        present = options_of(net).get(name, net.get("dict_kwargs", {}).get(name, value))
        is_meant = is_fit or request.is_typed(f"model.net.{name}")
        if is_meant and _differ(present, value) and name not in SIZES and not _ONLY_TO_TRAIN.search(name):
            raise UsageError(
                f"{file.path} is of a network with `{name}={value!r}`, and with {present!r} it would compute something "
                "else. Leave that option out."
            )
    _merge(request, "model.net", options_of(net), stored_net.get("init_args", {}), file)
    if extra := {name: x for name, x in stored_net.get("dict_kwargs", {}).items() if name not in SIZES}:
        layers = (extra, net.get("dict_kwargs", {}))
        net.dict_kwargs = {name: x for layer in (layers if is_fit else layers[::-1]) for name, x in layer.items()}


def _merge(request: Request, key: str, options: Namespace, stored: Mapping[str, Any], file: WeightsFile) -> None:
    for name, value in stored.items():
        is_fit, is_given = request.subcommand == "fit", name in options
        if name in _FROM_THE_DATA or (is_given and (is_fit or request.is_typed(f"{key}.{name}"))):
            if is_fit and isinstance(value, Mapping) and _short(value.get("class_path")) == _class_of(options[name]):
                _merge(request, f"{key}.{name}", options_of(options[name]), value.get("init_args", {}), file)
        elif key == "model.net" and not is_fit and _ONLY_TO_TRAIN.search(name):
            continue
        elif code := _code_named_by(value):
            if not is_given and key + name != "modelobjective":
                raise UsageError(
                    f"{file.path} has {code} in `{key}.{name}`, and code that a file names is not imported. Give that "
                    "option yourself, or the run's `--config`."
                )
        elif not is_given or _differ(options[name], value):
            if is_given:
                rank_zero_info(f"{file.path} has `{key}.{name}={value!r}`, which takes the place of the config's.")
            options[name] = _without_sizes(value)


def _model_in(file: WeightsFile) -> dict[str, Any]:
    """The class and the options that the command has saved or, from a run in Python, those of our own network."""
    saved = file.rest.get("hyper_parameters")
    if isinstance(saved, Mapping) and is_built_from_a_config(saved):
        kind, options = section_of(saved)
        return {"class_path": kind or CLASSIFIER, **options}
    if (net := file.description.networks.get("")) is None or net["is_edited"]:
        return {"class_path": CLASSIFIER}
    section = {"class_path": f"{models.__name__}.{net['class']}", "init_args": net["arguments"]}
    plain = {name: saved[name] for name in ("label_smoothing",) if isinstance(saved, Mapping) and name in saved}
    return {"class_path": CLASSIFIER, "net": section, **plain}


def _seed_in(file: WeightsFile) -> int | None:
    return (file.description.settings or file.rest.get("restart") or {}).get("seed")


def _code_named_by(value: Any) -> str | None:
    """The first text in `value` that the parser might import."""
    if isinstance(value, Mapping | list | tuple):
        return next(filter(None, map(_code_named_by, value.values() if isinstance(value, Mapping) else value)), None)
    if not isinstance(value, str) or value in _HARMLESS:
        return None
    # Text may also be a config of its own, or the name of one.
    if re.search(r"class_path|\.(ya?ml|json)$", value):
        return value
    is_dotted = re.fullmatch(r"[^\W\d]\w*(\.\w+)+", value.strip())
    return value if is_dotted and importlib.util.find_spec(value.strip().partition(".")[0]) else None


def _without_sizes(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return {name: _without_sizes(inner) for name, inner in value.items() if name not in SIZES}


def _differ(given: Any, stored: Any) -> bool:
    """Whether two plain values do. An object or a function is taken on trust."""
    is_plain = given is None or isinstance(given, str | int | float | list | tuple)
    return is_plain and (list(given) if isinstance(given, tuple) else given) != (
        list(stored) if isinstance(stored, tuple) else stored
    )


def _class_of(section: Any) -> str | None:
    return _short(section.class_path) if isinstance(section, Namespace) and "class_path" in section else None


def _short(class_path: object) -> str:
    """A class may have moved to another module."""
    return str(class_path).rpartition(".")[2]
