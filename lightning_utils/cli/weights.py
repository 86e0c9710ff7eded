"""The file that `--weights` or `--ckpt_path` names: what it says of the model, and loading it."""

import os
from functools import partial
from typing import Any

import numpy as np
from jsonargparse import Namespace
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_utils._common.errors import UsageError
from lightning_utils._common.files import filesystem_of
from lightning_utils.binary.weights_file import WeightsFile
from lightning_utils.callbacks import TemplateCheckpoint
from lightning_utils.checkpoints.description import remember
from lightning_utils.checkpoints.path import state_file
from lightning_utils.checkpoints.state import NORMALIZATION, load_state
from lightning_utils.checkpoints.trained_on import marks_of
from lightning_utils.classifier import ImageClassifier
from lightning_utils.cli.model import Statistics, build_model, check_model_suits_data
from lightning_utils.cli.parser import Request, options_of
from lightning_utils.data import ImageDataModule

BUILT = "built"  # in the place of a file


def choose_file(request: Request) -> None:
    """An evaluation scores one file. Leave only that one of `weights` and `ckpt_path`: the one that is named later."""
    given, origin = request.given, request.parser.origin_of_weights
    if request.subcommand == "fit" or given.get("weights") is None:
        return
    is_typed, has_checkpoint = request.is_typed("weights"), given.get("ckpt_path") is not None
    if has_checkpoint and request.is_typed("ckpt_path"):
        if is_typed:
            raise UsageError("`--weights` and `--ckpt_path` both name the file to score. Pass one of them.")
        given.weights = None
    elif has_checkpoint:
        given["ckpt_path" if is_typed or origin == "a config" else "weights"] = None
    elif not is_typed and origin == "the config of a fit":
        raise UsageError(
            f"The config's `weights`, {given.weights}, are those that its `fit` starts from. Pass `--ckpt_path` to "
            "score those that it ended with, or type `--weights`."
        )


def checkpoint_of(trainer: Trainer, ckpt_path: Any, is_fit: bool) -> str | None:
    """The file that `ckpt_path` names. For an evaluation's "last" or "best", any of the run's describes the model."""
    if ckpt_path is None or str(ckpt_path).startswith("registry") or (is_fit and ckpt_path in ("last", "best", "hpc")):
        return None
    if ckpt_path not in ("last", "best", "hpc"):
        return None if os.path.isdir(ckpt_path) else os.fspath(ckpt_path)  # a sharded one has no weights of its own
    savers = [each for each in trainer.checkpoint_callbacks if isinstance(each, TemplateCheckpoint)]
    return next((path for saver in savers for path in saver.files.newest() if state_file(path) == path), None)


def is_gone(path: str | None) -> bool:
    """Whether `--weights` names a file that is not there."""
    return path is not None and path != BUILT and not filesystem_of(path)[0].exists(filesystem_of(path)[1])


def statistics_for(
    model: Namespace, data: Any, file: WeightsFile | None, request: Request, as_weights: bool, net_normalizes: bool
) -> Statistics:
    """The mean and std for the classifier: the file's if it shows them, and otherwise those given or the data's."""
    options, is_ours = options_of(model), isinstance(data, ImageDataModule)
    if (options.get("mean") is None) != (options.get("std") is None):
        raise UsageError("Pass both `--model.mean` and `--model.std`, or neither.")
    given = None if options.get("mean") is None else (options.mean, options.std)
    is_new_run, takes_pixels = request.subcommand == "fit" and as_weights, is_ours and not data.is_normalized
    if file is None or not file.shows_its_normalization:
        if "mean" in options or not takes_pixels or net_normalizes:
            return given
        if file is not None and as_weights and not is_new_run:
            raise UsageError(
                f"{file.path} does not say how its images were normalized. Pass `--model.mean` and `--model.std`, or "
                f"`null` to both for none. The data's own are {list(data.mean)} and {list(data.std)}."
            )
        return list(data.mean), list(data.std)
    if is_new_run and ("mean" in options or (is_ours and not takes_pixels)):
        return given
    stored, trained = file.normalization, file.description.data
    if stored is None and as_weights and takes_pixels and trained is not None and trained.statistics is not None:
        stored = tuple(x * (data.in_channels // len(x)) for x in trained.statistics)  # type: ignore[assignment]
    is_same = (given is None) == (stored is None) and (given is None or np.allclose(given, stored, atol=1e-4))  # type: ignore[arg-type]
    if "mean" in options and not is_same and (request.subcommand == "fit" or request.is_typed("model.mean")):
        raise UsageError(
            f"{file.path} was trained with {'no normalization' if stored is None else f'the mean and std {stored}'}, "
            "so another `--model.mean` and `--model.std` would make it another network. Leave them out."
        )
    return stored


def model_in(request: Request, options: Namespace, file: WeightsFile, data: Any) -> LightningModule:
    """The model with the file's weights, for use without training."""
    if "objective" in options_of(options.model):
        options_of(options.model).objective = None  # only training needs it, and its teacher may be large or gone
    model = build_model(request, options.model, data, partial(statistics_for, options.model, data, file, request, True))
    check_model_suits_data(model, data)
    load_into(model, file, to_train=False)
    return model


def load_into(model: LightningModule, file: WeightsFile, *, to_train: bool) -> None:
    """Load `file` into `model`. With `to_train`, real weights are preferred, and a head of another size is left out."""
    if is_overridden("configure_model", model):
        model.configure_model()
    file, data = file.to_train() if to_train else file.to_score(), file.description.data
    if not isinstance(model, ImageClassifier):
        head = load_state(model, file.state, file.description, file.path, new_head=to_train)
    elif file.description.is_classifier:  # whose normalization has been settled
        state = {key: value for key, value in file.state.items() if key not in NORMALIZATION}
        state |= model.normalize.state_dict(prefix="normalize.")
        head = load_state(model, state, file.description, file.path, new_head=to_train)
    else:
        head = file.load_without_normalization(model.net, new_head=to_train)
    if isinstance(model, ImageClassifier) and data is not None:
        is_inside = bool(model.normalize.state_dict())
        model._preparation = data.with_normalization_inside() if is_inside else data
    remember(model, file.description, marks_of(model))
    left_out = f" It has no head of this size, so these start anew: {', '.join(head)}." if head else ""
    unknown = to_train and isinstance(model, ImageClassifier) and not file.shows_its_normalization
    normalized = f" It holds no normalization, and this run's is {model.normalize}." if unknown else ""
    rank_zero_info(f"Loaded the weights in {file.path}.{left_out}{normalized}")
