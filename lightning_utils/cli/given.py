"""Which options the user has given, on the command line or in a config. The parser is built to suit them."""

import inspect
import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from torch import nn

from lightning_utils._common.errors import UsageError

_SUBCOMMANDS = ("fit", "validate", "test", "predict")
_WRAPPERS = ("class_path", "init_args", "dict_kwargs")
# The options whose value may be a mapping, or the name of a file that holds one.
_SECTIONS = ("config", "model", "net", "objective", "teacher")
NETWORKS = ("net", "teacher")


@dataclass(frozen=True)
class Setting:
    """One option. Its `key` has dots, and no "init_args", "dict_kwargs" or "class_path"."""

    key: str
    value: Any
    is_typed: bool  # on the command line, and not in a config


class Given:
    """The settings in `words`, in order. Whatever is malformed is passed over, and left to the parser to report.

    The exceptions are an empty config and an empty `class_path`, whose cause the parser does not name.
    """

    def __init__(self, words: Sequence[str]) -> None:
        self.settings = [
            Setting(key, value, name != "config")
            for name, text in _options(words)
            for key, value in _flattened(name.split("."), text, Path())
        ]

    def __contains__(self, key: str) -> bool:
        return any(setting.key == key for setting in self.settings)

    def last_of(self, *keys: str) -> Setting | None:
        """The one among `keys` that comes last with a value."""
        return next((x for x in reversed(self.settings) if x.key in keys and x.value not in (None, "null")), None)

    def is_typed(self, key: str) -> bool:
        """Whether the last value of `key` comes from the command line, and not from a config."""
        setting = self.last_of(key)
        return setting is not None and setting.is_typed

    def declare_network_functions(self) -> None:
        """Annotate each function that is given as a network as returning one, or the parser would refuse it."""
        for setting in self.settings:
            if setting.key.rpartition(".")[2] in NETWORKS and isinstance(setting.value, str) and "." in setting.value:
                with suppress(ImportError, AttributeError, ValueError):
                    function = pkgutil.resolve_name(setting.value)
                    if inspect.isfunction(function := inspect.unwrap(getattr(function, "__func__", function))):
                        function.__annotations__["return"] = nn.Module


def _options(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The name and the text of each option. `-c` and any abbreviation of `--config` are named "config"."""
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word == "-c" or word.startswith("--"):
            name, has_value, value = word.lstrip("-").partition("=")
            yield "config" if name and "config".startswith(name) else name, value if has_value else following


def _flattened(path: list[str], value: Any, folder: Path) -> Iterator[tuple[str, Any]]:
    """The dotted key and the value of each setting inside `value`. A file is looked for from `folder`."""
    if isinstance(value, str) and path[-1] in _SECTIONS:
        source = value
        with suppress(OSError, ValueError, yaml.YAMLError):
            if (file := folder / Path(value).expanduser()).is_file():
                value, folder = yaml.safe_load(file.read_bytes()), file.parent
        with suppress(yaml.YAMLError):
            value = yaml.safe_load(value) if isinstance(value, str) and ":" in value else value
        if value is None and path == ["config"]:
            raise UsageError(f"{source} is empty. Save the settings in it, or leave this `--config` out.")
        _check_classes_are_named(value, path[-1])
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _flattened([*path, *str(name).split(".")], inner, folder)
        return
    while path and path[0] in ("config", *_SUBCOMMANDS):
        path = path[1:]
    yield ".".join(name for name in path if name not in _WRAPPERS), value


def _check_classes_are_named(value: Any, option: str) -> None:
    if isinstance(value, list):
        for item in value:
            _check_classes_are_named(item, option)
    elif isinstance(value, Mapping):
        if not value.get("class_path", True):
            raise UsageError(f"A `class_path` under `{option}` is empty. Write the name of a class after it.")
        for name, inner in value.items():
            _check_classes_are_named(inner, name)
