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

_MODULES = (attacks, models, objectives, schedules, torch.optim, torch.optim.lr_scheduler)
_HARMLESS = {"lightning_utils.binary.Bop", *(f"{each.__name__}.{name}" for each in _MODULES for name in each.__all__)}
_SUPPLIED = (*SIZES, "mean", "std")
# A network's options that say where its first weights come from, or that act only in training.
_ONLY_TO_TRAIN = re.compile(
    r"pretrained\w*|weights|progress|gradient|(\w+_)?(path|dir|file)|(\w+_)?(dropout|drop\w*_(rate|prob|p)|drop)"
)


def adopt(request: Request, file: WeightsFile, *, is_resumed: bool) -> None:
    """Add the file's options to those that are given: the network's and, if a fit `is_resumed`, those of training.

    What is typed wins, or is refused. In `fit`, so does a config. Elsewhere the file wins over a config.
    """
    given, is_fit = request.given, request.subcommand == "fit"
    kind, stored = _model_in(file)
    given.model = model = given.get("model") or Namespace(class_path=CLASSIFIER)
    seed = (file.description.settings or file.rest.get("restart") or {}).get("seed")
    if is_resumed and seed is not None and "seed_everything" not in given:
        given.seed_everything = seed
    is_same_module = _short(kind) == _short(model.class_path)
    if isinstance(stored.get("net"), Mapping) and (is_same_module or model.class_path == CLASSIFIER):
        _adopt_network(request, file, stored.pop("net"), is_new_run=is_fit and not is_resumed)
    if is_same_module and (is_resumed or (not is_fit and kind != CLASSIFIER)):
        _merge(request, file, "model", options_of(model), stored)
    if is_resumed and model.class_path == CLASSIFIER:
        for name in ("attack", "objective", "lr_scheduler"):
            if (used := (file.description.settings or {}).get(f"model.{name}")) and name not in options_of(model):
                raise UsageError(
                    f"{file.path} is from a run in Python with {used} as `{name}`, which a file cannot hold. Pass "
                    f"`--model.{name}` with the same, or with `null` to go on without it."
                )


def _model_in(file: WeightsFile) -> tuple[str, dict[str, Any]]:
    """The class and the options that the command has saved or, from a run in Python, those of our own network."""
    saved = file.rest.get("hyper_parameters")
    if isinstance(saved, Mapping) and is_built_from_a_config(saved):
        kind, options = section_of(saved)
        return kind or CLASSIFIER, options
    options = {"label_smoothing": saved["label_smoothing"]} if "label_smoothing" in (saved or {}) else {}  # type: ignore[index]
    if (net := file.description.networks.get("")) is not None and not net["is_edited"]:
        options["net"] = {"class_path": f"{models.__name__}.{net['class']}", "init_args": net["arguments"]}
    return CLASSIFIER, options


def _adopt_network(request: Request, file: WeightsFile, stored: Mapping[str, Any], is_new_run: bool) -> None:
    options, kind, is_fit = options_of(request.given.model), stored["class_path"], request.subcommand == "fit"
    net = options.get("net")
    if net is not None and _class_of(net) != _short(kind):
        if is_new_run or not isinstance(net, Namespace):
            return  # the keys decide
        if is_fit or request.is_typed("model.net") or kind not in _HARMLESS:
            raise UsageError(f"{file.path} is of a {kind}, and not of a {net.class_path}. Name that one.")
        rank_zero_info(f"{file.path} is of a {kind}, which takes the place of the config's network.")
        net = None
    if net is None:
        if kind not in _HARMLESS:
            raise _not_imported(file, kind, "model.net")
        options.net = net = Namespace(class_path=kind)
    for part in ("init_args", "dict_kwargs"):
        theirs = {name: x for name, x in stored.get(part, {}).items() if is_fit or not _ONLY_TO_TRAIN.fullmatch(name)}
        ours = options_of(net) if part == "init_args" else net.get(part, {})
        for name in set(theirs).intersection(ours.keys()).difference(SIZES):
            is_meant = not is_new_run and (is_fit or request.is_typed(f"model.net.{name}"))
            if is_meant and _differ(ours[name], theirs[name]) and not _ONLY_TO_TRAIN.fullmatch(name):
                raise UsageError(
                    f"{file.path} is of a network with `{name}={theirs[name]!r}`, and with {ours[name]!r} it would "
                    "compute something else. Leave that option out."
                )
        _merge(request, file, "model.net", ours, theirs)
        if ours:
            net[part] = ours


def _merge(request: Request, file: WeightsFile, key: str, given: Any, stored: Mapping[str, Any]) -> None:
    """Write the `stored` options into the `given` ones of the section `key`."""
    is_fit = request.subcommand == "fit"
    for name, value in stored.items():
        option, is_given = f"{key}.{name}", name in given
        if name in _SUPPLIED and key.count(".") < 2:
            continue
        if is_given and isinstance(value, Mapping) and _short(value.get("class_path")) == _class_of(given[name]):
            _merge(request, file, option, options_of(given[name]), _without_sizes(value.get("init_args", {})))
        elif code := _code_named_by(value):
            if not is_given and (is_fit or name != "objective"):
                raise _not_imported(file, code, option)
        elif not is_given:
            given[name] = _without_sizes(value)
        elif not (is_fit or request.is_typed(option)) and _differ(given[name], value):
            rank_zero_info(f"{file.path} has `{option}={value!r}`, which takes the place of the config's.")
            given[name] = _without_sizes(value)


def _not_imported(file: WeightsFile, code: str, option: str) -> UsageError:
    return UsageError(
        f"{file.path} has {code} as `{option}`, and code that a file names is not imported. Pass `--{option}` "
        "yourself, or the run's `--config`."
    )


def _code_named_by(value: Any) -> str | None:
    """The first text in `value` that the parser might import."""
    if isinstance(value, Mapping):
        kind = value.get("class_path")
        return str(kind) if kind is not None and str(kind) not in _HARMLESS else _code_named_by(list(value.values()))
    if isinstance(value, list | tuple):
        return next(filter(None, map(_code_named_by, value)), None)
    if not isinstance(value, str) or value in _HARMLESS:
        return None
    may_be_a_config = re.search(r"""[:{"'!]|\.(ya?ml|json)$""", value)  # or the name of one
    if may_be_a_config and not re.fullmatch(r"\w+://[\w./-]+", value):
        return value
    module = re.match(r"\s*([^\W\d]\w*)\.", value)
    return value if module and importlib.util.find_spec(module[1]) else None


def _without_sizes(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return {name: _without_sizes(inner) for name, inner in value.items() if name not in SIZES}


def _differ(given: Any, stored: Any) -> bool:
    """Whether two plain values do. An object or a function is taken on trust."""
    if isinstance(given, list | tuple) and isinstance(stored, list | tuple):
        return list(given) != list(stored)
    return isinstance(given, str | int | float | None) and given != stored


def _class_of(section: Any) -> str | None:
    return _short(section.class_path) if isinstance(section, Namespace) and "class_path" in section else None


def _short(class_path: object) -> str:
    """A class may have moved to another module."""
    return str(class_path).rpartition(".")[2]
