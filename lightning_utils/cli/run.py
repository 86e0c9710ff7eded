"""`fit`, `validate`, `test` and `predict`: build the Trainer, the data and the model, in that order, and run."""

import inspect
import tempfile
from contextlib import ExitStack
from functools import partial
from types import MethodType
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_utils._common.errors import UsageError
from lightning_utils.binary.weights_file import WeightsFile
from lightning_utils.cli import predict, weights
from lightning_utils.cli.adoption import adopt
from lightning_utils.cli.config import SaveConfig
from lightning_utils.cli.model import build, build_model, check_model_suits_data, has_random_weights, is_classifier
from lightning_utils.cli.parser import Request, options_of
from lightning_utils.cli.weights import BUILT
from lightning_utils.data import ImageDataModule
from lightning_utils.functional import digest
from lightning_utils.objectives import Distillation
from lightning_utils.runs.describe import DescribeRun
from lightning_utils.runs.tables import keep_earlier_rows


class Run:
    """One subcommand of a Trainer."""

    def __init__(self) -> None:
        self._trainer: Trainer | None = None

    @property
    def has_trained(self) -> bool:
        """Whether an optimizer has stepped."""
        return self._trainer is not None and self._trainer.global_step > 0

    def run(self, request: Request) -> None:
        weights.choose_file(request)
        is_fit, options = request.subcommand == "fit", request.options()
        if options.data is None and not options.get("images") and is_classifier(options.model):
            raise UsageError(
                "There is no data. Name a DataModule, as in `--data CIFAR10DataModule`, or pass a `--config`."
            )
        built = request.parser.instantiate(Namespace(trainer=options.trainer))
        self._trainer = trainer = Trainer(**vars(built.trainer))
        checkpoint = weights.checkpoint_of(trainer, options.ckpt_path, is_fit)
        if is_fit and options.ckpt_path == "last" and weights.is_gone(options.weights):  # a restart does not need them
            checkpoint = weights.checkpoint_of(trainer, "last", is_fit=False)
        path = checkpoint or (None if options.weights == BUILT else options.weights)
        if file := path and WeightsFile.read(path, request.weights_only):
            adopt(request, file, is_resumed=is_fit and checkpoint is not None)
            options = request.options()
        if options.seed_everything is not False:
            seed = None if options.seed_everything is True else options.seed_everything
            options.seed_everything = seed_everything(seed, workers=True)
        with ExitStack() as cleanup:
            data = options.data and build(request, "data", options.data)
            if options.get("images"):
                if not file:
                    raise UsageError(
                        "`--images` needs a trained network: pass `--ckpt_path` or `--weights` with its file."
                    )
                cache = cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
                trained = predict.preparation_for(file, data)
                data = predict.new_images(predict.image_files(options.images, trained), trained, file, data, cache)
            if file and isinstance(data, ImageDataModule):
                data._follow(file.description, is_new_run=is_fit and checkpoint is None)
            model = _model(request, options, data, file or None, as_weights=checkpoint is None)
            trainer.callbacks += _callbacks(request, options, data, None if checkpoint else file or None)  # type: ignore[attr-defined]
            if options.ckpt_path is not None or not is_fit:
                keep_earlier_rows(trainer)
            method = getattr(trainer, request.subcommand)
            arguments = {name: options[name] for name in inspect.signature(method).parameters.keys() & options.keys()}
            # Lightning would trust a file from the web.
            method(**arguments | {"model": model, "datamodule": data, "weights_only": request.weights_only})


def _model(
    request: Request, options: Namespace, data: Any, file: WeightsFile | None, as_weights: bool
) -> LightningModule:
    is_fit, section = request.subcommand == "fit", options.model.clone()
    if not is_fit and "objective" in options_of(section):
        options_of(section).objective = None  # only training needs it, and its teacher may be large or gone
    if is_meant_as_built := section.get("init_args.objective.init_args.weights") == BUILT:
        section.init_args.objective.init_args.weights = None

    def make() -> LightningModule:
        statistics = partial(weights.statistics_for, section, data, file, request, as_weights)
        return build_model(request, section, data, statistics)

    check_model_suits_data(model := make(), data)
    if file and as_weights:
        weights.load_into(model, file, to_train=is_fit)
    if not (is_fit or options.weights or options.ckpt_path) and has_random_weights(model, make):
        raise UsageError(
            "The network has no trained weights. Pass `--ckpt_path` or `--weights` with its file, or "
            f"`--weights {BUILT}` to score it as it is built."
        )
    objective = getattr(model, "objective", None)
    lacks_a_file = isinstance(objective, Distillation) and objective.weights is None and not is_meant_as_built
    if lacks_a_file and has_random_weights(objective.teacher, lambda: make().objective.teacher):  # type: ignore[union-attr,arg-type,return-value]
        raise UsageError(
            f"The teacher has no trained weights. Pass `--model.objective.weights` with its file, or with `{BUILT}` to "
            "take it as it is built."
        )
    if request.subcommand == "predict" and not is_overridden("predict_step", model):
        model.predict_step = MethodType(predict.predict_step, model)  # type: ignore[method-assign]
    return model


def _callbacks(request: Request, options: Namespace, data: Any, start: WeightsFile | None) -> list[Callback]:
    """Ours, beside the user's. `start` is the file of `--weights`."""
    is_fit, described = request.subcommand == "fit", DescribeRun()
    described.is_restart, described.takes_its_own_seed = options.ckpt_path == "last", True
    if is_fit:
        described.further = {"weights": start and digest(dict(start.state))[:8]}
    callbacks = [described, SaveConfig(request.plain(options), needs_a_checkpoint=options.ckpt_path is not None)]
    if request.subcommand == "predict":
        callbacks.append(predict.WritePredictions(data))
    return callbacks
