"""What a feature needs from its surroundings, with a remedy when that is missing."""

import importlib
import sys
from types import ModuleType

from lightning_utils._common.errors import MissingExtraError, WrongTypeError

MIXED_IMPORTS = (
    "lightning_utils is built on `lightning.pytorch`, which cannot be mixed with `pytorch_lightning`. "
    "Replace `import pytorch_lightning as pl` by `import lightning.pytorch as pl` throughout your code."
)


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or package).partition(".")[0] != package:
            raise
        raise MissingExtraError(
            f'This needs {package}. In your clone of lightning_utils, run: pip install ".[{extra}]"', name=package
        ) from error


def refuse_mixed_imports(plugin: object, trainer: object) -> None:
    """Stop a `pytorch_lightning` Trainer, which would accept our plugins and then misuse them."""
    if isinstance(trainer, getattr(sys.modules.get("pytorch_lightning"), "Trainer", ())):
        raise WrongTypeError(f"{type(plugin).__name__} was given to a `pytorch_lightning` Trainer. {MIXED_IMPORTS}")
