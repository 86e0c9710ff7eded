"""Hyperparameters, as LightningModule and LightningCLI keep them."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from lightning.pytorch.core.mixins import hparams_mixin

from lightning_utils._lightning.names import refuse_version


def logs_hyperparameters(part: object) -> bool:
    """False after `save_hyperparameters(logger=False)`."""
    return not getattr(part, "hparams", None) or getattr(part, "_log_hyperparams", False)


def is_built_from_a_config(hyperparameters: Mapping[str, Any]) -> bool:
    """Whether they describe live objects in plain dicts, as under LightningCLI."""
    return "_instantiator" in hyperparameters


def building_from(section: dict[str, Any]) -> AbstractContextManager[None]:
    """Inside the block, `save_hyperparameters` saves a config's `section`, which `load_from_checkpoint` can build."""
    if not hasattr(hparams_mixin, "_given_hyperparameters_context"):
        refuse_version("it has no `_given_hyperparameters_context`")
    options = section
    if "class_path" in section:
        options = {
            "_class_path": section["class_path"],
            **section.get("init_args", {}),
            **section.get("dict_kwargs", {}),
        }
    return hparams_mixin._given_hyperparameters_context(options, "lightning.pytorch.cli.instantiate_module")


def section_of(hyperparameters: Mapping[str, Any]) -> tuple[str | None, dict[str, Any]]:
    """The class, if the config named it, and the options that `building_from` has saved."""
    return hyperparameters.get("_class_path"), {name: x for name, x in hyperparameters.items() if name[0] != "_"}
