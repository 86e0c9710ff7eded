"""Our `LightningCLI`: `fit`, `validate`, `test` and `predict`."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from types import MethodType
from typing import Any

import torch
from jsonargparse import Namespace
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_utils._common.batches import images_of, scores_over_views
from lightning_utils._common.errors import UsageError, warn
from lightning_utils._common.scores import scores_of
from lightning_utils.binary.weights_file import WeightsFile
from lightning_utils.checkpoints.reading import read_checkpoint
from lightning_utils.classifier import ImageClassifier
from lightning_utils.cli import predict, supply, weights
from lightning_utils.cli.config import KeepConfigs, keep_earlier_rows
from lightning_utils.cli.given import Given
from lightning_utils.cli.parser import Parser
from lightning_utils.data.preparation import Preparation


class Application(LightningCLI):
    """A `LightningCLI` that waits for `run`, whereas Lightning's own runs as soon as it is made."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)

    def run(self, *, from_python: bool) -> None:
        """Parse the words, build what they describe, and run their subcommand."""
        self.given = Given(self.words)
        self.given.declare_network_functions()
        with ExitStack() as self._cleanup:
            super().__init__(
                LightningModule if "model" in self.given else ImageClassifier,
                subclass_mode_model="model" in self.given,
                save_config_callback=KeepConfigs,
                seed_everything_default=42,
                auto_configure_optimizers=False,
                args=self.words if from_python else None,  # with None, DDP's processes parse `sys.argv` again
                parser_class=Parser,
                parser_kwargs={
                    "prog": "lightning-utils",
                    "description": "Train and evaluate image classifiers.",
                    "epilog": "There is also `export CHECKPOINT FILE`, which packs weights, also for ONNX.",
                    "predict": {"prog": "lightning-utils predict"},
                },
            )

    @property
    def steps_taken(self) -> int:
        """The optimizer steps so far."""
        return self.trainer.global_step if hasattr(self, "trainer") else 0

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        supply.declare(parser, self.given)
        parser.add_argument(
            "--weights",
            type=str | None,
            help="Load only the weights in this checkpoint, state dict or packed file. In `fit`, a head of another "
            "size is left out, and a `--ckpt_path` that finds a file wins.",
        )
        if parser.prog.endswith("predict"):
            parser.add_argument("--images", nargs="+", type=str, help="Classify these files or folders instead.")

    @property
    def _options(self) -> Namespace:
        return self.config[self.config.subcommand]

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """Parse, and hide `ckpt_path` from Lightning if it would fail to read the model's options from that file.

        Lightning reads them right after this, always under `weights_only`. So the file is checked here, and one that
        needs more than `weights_only` allows is hidden until `before_instantiate_classes`.
        """
        super().parse_arguments(parser, args)
        self._ckpt_path = path = self._options.ckpt_path
        if not (path and os.path.isfile(path)):
            return
        read_checkpoint(path, self._options.weights_only is not False)
        if torch.serialization.get_unsafe_globals_in_checkpoint(path):
            self._options.ckpt_path = None

    def before_instantiate_classes(self) -> None:
        options = self._options
        options.ckpt_path = self._ckpt_path
        if options.data is None and not options.get("images") and "model" not in self.given:
            raise UsageError(
                "There is no data. Name a DataModule, as in `--data CIFAR10DataModule`, or pass a `--config`."
            )
        if self.subcommand == "fit" or options.weights is None:
            return
        if options.ckpt_path is not None:  # an evaluation scores one file: the one that is named later
            if self.given.is_typed("weights") and self.given.is_typed("ckpt_path"):
                raise UsageError("`--weights` and `--ckpt_path` both name the file to score. Pass one of them.")
            are_weights_last = getattr(self.given.last_of("weights", "ckpt_path"), "key", None) == "weights"
            options["ckpt_path" if are_weights_last else "weights"] = None
        if options.weights is not None and not self.given.is_typed("weights"):
            warn(
                f"{options.weights} is scored, since a config names it as `weights`. In the config of a `fit`, those "
                "are the weights that it started from: pass `--ckpt_path` for those that it ended with."
            )

    def instantiate_classes(self) -> None:
        """The Trainer and the data come first, since the model is made to suit them."""
        options, parser = self._options, self._parser(self.subcommand)
        parts = parser.instantiate(_without(options, "model"), instantiate_groups=False)
        self.config_init = Namespace({self.subcommand: parts})
        self.trainer = self.instantiate_trainer()
        self.file = options.weights and self._read(options.weights)
        self.datamodule = _instantiate_data(options.data)
        if options.get("images"):
            self.datamodule = self._new_images()
        # The config that is saved stays as it was given, and this one goes into the model's hyperparameters.
        self.config = self.config.clone()
        model = self._options.model
        if self.subcommand != "fit" and "objective" in supply.options_of(model):
            supply.options_of(model).objective = None  # only training needs it, and its teacher may be large or gone
        supply.fill(model, self.datamodule, self.given, self._statistics)
        self.model = parser.instantiate(_without(self._options, "trainer")).model

    def _read(self, path: str) -> WeightsFile:
        return WeightsFile.read(path, self._options.weights_only is not False)

    def find_images(self, preparation: Preparation) -> Sequence[Any]:
        """The images to predict on in place of the test split: the files that `--images` names."""
        return predict.image_files(self._options.images, preparation)

    def _new_images(self) -> LightningDataModule:
        options = self._options
        if not (options.weights or options.ckpt_path):
            raise UsageError("`--images` needs a trained network: pass `--ckpt_path` or `--weights`.")
        file = self.file or self._read(predict.any_checkpoint_of_the_run(self.trainer, options.ckpt_path))
        cache = self._cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        return predict.new_images(self.find_images, file, self.datamodule, cache)

    def _statistics(self) -> tuple[list[float], list[float]]:
        """The data's mean and std, or placeholders if there are no training images and a file will supply them."""
        data = self.datamodule
        will_be_loaded = weights.has_normalization(self.file) if self.file else self._options.ckpt_path
        if self.subcommand != "fit" and will_be_loaded and not data.num_samples:
            return [0.0] * data.in_channels, [1.0] * data.in_channels
        return list(data.mean), list(data.std)

    def after_instantiate_classes(self) -> None:
        ckpt_path, is_fit, model = self._options.ckpt_path, self.subcommand == "fit", self.model
        supply.check_model_suits_data(model, self.datamodule)
        if self.file:
            weights.load_into(model, self.file, to_train=is_fit, is_mean_given="model.mean" in self.given)
        for logger in self.trainer.loggers if ckpt_path and self.trainer.is_global_zero else ():
            if isinstance(logger, CSVLogger):
                keep_earlier_rows(logger)
        if is_fit:
            return
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        if self.file:
            callbacks.append(weights.CompareData(self.file))
        elif ckpt_path:
            callbacks.append(weights.RequireCheckpoint())
        else:
            warn("There is no `--ckpt_path` and no `--weights`, so the network is evaluated as it was made.")
        if self.subcommand == "predict":
            callbacks.append(predict.WritePredictions(self.datamodule))
            if not is_overridden("predict_step", model):  # Lightning's own would hand `forward` the labels too
                model.predict_step = MethodType(_predict_step, model)


def _predict_step(model: LightningModule, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
    return scores_over_views(lambda images: scores_of(model(images)), batch, images_of(batch))[0]


def _instantiate_data(section: Namespace | None) -> LightningDataModule | None:
    """Build the DataModule by a parser of its own, which lacks the links from the data to the model."""
    parser = LightningArgumentParser(exit_on_error=False)
    parser.add_lightning_class_args(LightningDataModule, "data", subclass_mode=True, required=False)
    return parser.instantiate(Namespace(data=section)).data


def _without(options: Namespace, *sections: str) -> Namespace:
    """A copy of `options` without `sections`, and with no data, which is built apart."""
    return Namespace({**{key: x for key, x in vars(options).items() if key not in sections}, "data": None})
