"""The `lightning-utils` command."""

import argparse
import csv
import itertools
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import fsspec
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, SaveConfigCallback
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lightning_utils.binary.packing import pack_state
from lightning_utils.checkpoints.weights import read_state_dict
from lightning_utils.classifier import ImageClassifier
from lightning_utils.data import ImageDataModule

__all__ = ["main"]


def _numbered_paths(folder: str, stem: str, suffix: str) -> list[str]:
    """The files among stem, stem.1, stem.2, ... that exist, and then the first that does not."""
    filesystem, paths = fsspec.core.url_to_fs(folder)[0], [os.path.join(folder, stem + suffix)]
    while filesystem.exists(paths[-1]):
        paths.append(os.path.join(folder, f"{stem}.{len(paths)}{suffix}"))
    return paths


class _KeepConfigs(SaveConfigCallback):
    """Save the config beside the earlier ones, so that a job can be restarted into its own folder."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        folder = trainer.log_dir or trainer.default_root_dir
        *earlier, path = _numbered_paths(folder, "config" if stage == "fit" else f"config.{stage.lower()}", ".yaml")
        self.config_filename = os.path.basename(path)
        if stage == "fit" and self.config.ckpt_path != "last":
            # Or `test --config` would score the file that this run started from.
            self.config = self.config.clone()
            self.config.ckpt_path = None
        super().setup(trainer, pl_module, stage)
        if trainer.is_global_zero and earlier:
            filesystem = fsspec.core.url_to_fs(folder)[0]
            if twin := next((x for x in earlier if filesystem.cat_file(x) == filesystem.cat_file(path)), None):
                filesystem.rm_file(path)
            if stage == "fit" and twin != earlier[0]:
                rank_zero_warn(f"{earlier[0]} is not this run's config. That is {twin or path}.")


class _RequireCheckpoint(Callback):
    """Stop where Lightning finds no file for `--ckpt_path last`, and would evaluate untrained weights."""

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.ckpt_path is None:
            raise FileNotFoundError(
                "`--ckpt_path` led to no file. Give the checkpoint's path, or use a TemplateCheckpoint for `last`."
            )

    on_validation_start = on_predict_start = on_test_start


class _WritePredictions(BasePredictionWriter):
    """Write the predicted class of each test image to a table in the run's folder."""

    def __init__(self, data: ImageDataModule) -> None:
        super().__init__("epoch")
        self.data = data

    def write_on_epoch_end(
        self, trainer: Trainer, pl_module: LightningModule, predictions: Any, batch_indices: Any
    ) -> None:
        best = (torch.cat(list(predictions)).float() / self.data.eval_crops).softmax(1).max(1)
        rows = list(zip(itertools.chain(*batch_indices[0]), best.indices.tolist(), best.values.tolist(), strict=True))
        rows = [row for rank in range(trainer.world_size) for row in trainer.strategy.broadcast(rows, rank)]
        folder = trainer.log_dir
        if trainer.is_global_zero and folder is not None:
            path = _numbered_paths(folder, "predictions", ".csv")[-1]
            names, targets = self.data.class_names, self.data.dataset_test.targets.tolist()
            with fsspec.open(path, "w", newline="", encoding="utf-8") as file:
                table = csv.writer(file)
                table.writerow(["index", "target", "prediction", "predicted_class", "probability"])
                table.writerows([i, targets[i], label, names[label], f"{p:.6f}"] for i, label, p in sorted(rows))
            rank_zero_info(f"Predictions are in {path}")


def _keep_earlier_rows(logger: CSVLogger) -> None:
    """The logger deletes its table as it starts, so it is given the rows of the earlier starts back at once."""
    filesystem, path = fsspec.core.url_to_fs(os.path.join(logger.log_dir, "metrics.csv"))
    if not filesystem.exists(path):
        return
    with filesystem.open(path, "r", newline="", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if None not in row.values()]  # a kill may have cut the last short
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Experiment logs directory")
        logger.experiment.metrics += rows
    logger.experiment.save()


def _mean(data: ImageDataModule) -> list[float] | None:
    return None if data.is_normalized else list(data.mean)


def _std(data: ImageDataModule) -> list[float] | None:
    return None if data.is_normalized else list(data.std)


class _CLI(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.link_arguments("data.num_classes", "model.num_classes", apply_on="instantiate")
        for name in ("num_classes", "in_channels"):
            parser.link_arguments(f"data.{name}", f"model.net.init_args.{name}", apply_on="instantiate")
        parser.link_arguments("data", "model.mean", compute_fn=_mean, apply_on="instantiate")
        parser.link_arguments("data", "model.std", compute_fn=_std, apply_on="instantiate")

    def after_instantiate_classes(self) -> None:
        ckpt_path = self.config[self.subcommand].ckpt_path
        for logger in self.trainer.loggers if ckpt_path and self.trainer.is_global_zero else ():
            if isinstance(logger, CSVLogger):
                _keep_earlier_rows(logger)
        if self.subcommand == "fit":
            return
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        if ckpt_path is None:
            rank_zero_warn("There is no `--ckpt_path`, so the network is evaluated with its untrained weights.")
        else:
            callbacks.append(_RequireCheckpoint())
        if self.subcommand == "predict":
            callbacks.append(_WritePredictions(self.datamodule))


def _export(args: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("lightning-utils export", description="Pack binary and ternary weights.")
    parser.add_argument("checkpoint", help="a checkpoint of a run with BinarizeWeights, or a state dict")
    parser.add_argument("file", help="the safetensors file to write, for `load_packed`")
    parser.add_argument(
        "--weights_only", choices=["true", "false"], default="true", help="false lets the checkpoint run any code"
    )
    options = parser.parse_args(args)
    try:
        if os.path.exists(options.file) and os.path.samefile(options.checkpoint, options.file):
            raise ValueError("The packed file would replace the checkpoint, and its real weights. Choose another name.")
        state = read_state_dict(options.checkpoint, options.weights_only == "true")
        report = pack_state(state, options.file)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")
    weights, packed = sum(tensor.nbytes for tensor in state.values()), os.path.getsize(options.file)
    whole = fsspec.core.url_to_fs(options.checkpoint)[0].size(options.checkpoint)
    print(f"{options.checkpoint}: {whole:,} bytes, of which {weights:,} are the float state dict")
    print(f"{options.file}: {packed:,} bytes, {weights / packed:.1f}x smaller than that state dict")
    print(report)


def main(args: Sequence[str] | None = None) -> None:
    """Run the command with `args`, or with those of the command line."""
    words = list(sys.argv[1:] if args is None else args)
    if words[:1] == ["export"]:
        _export(words[1:])
        return
    if "" not in sys.path:
        sys.path.append("")  # so that a config can name a class in a file in the current folder, as under `python -m`
    with warnings.catch_warnings():
        # Workers would only slow whole-batch loaders down. The other two are Lightning's own to fix.
        warnings.filterwarnings("ignore", ".*does not have many workers")
        warnings.filterwarnings("ignore", ".*LeafSpec")
        warnings.filterwarnings("ignore", category=DeprecationWarning, module=r"lightning\.")
        _CLI(
            ImageClassifier,
            ImageDataModule,
            subclass_mode_data=True,
            save_config_callback=_KeepConfigs,
            seed_everything_default=42,
            auto_configure_optimizers=False,
            args=None if args is None else words,
            parser_kwargs={
                "prog": "lightning-utils",
                "description": "Train and evaluate image classifiers.",
                "epilog": "There is also `export CHECKPOINT FILE`, which packs binary and ternary weights.",
            },
        )
