"""Let a job restart into its own folder, beside the config and the metrics of its earlier starts."""

import csv
import os
import warnings

import fsspec
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import SaveConfigCallback
from lightning.pytorch.loggers import CSVLogger

from lightning_utils._common.errors import warn
from lightning_utils._common.tables import numbered_paths


class KeepConfigs(SaveConfigCallback):
    """Save the config beside the earlier ones, so that a job can be restarted into its own folder."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        folder = trainer.log_dir or trainer.default_root_dir
        *earlier, path = numbered_paths(folder, "config" if stage == "fit" else f"config.{stage.lower()}", ".yaml")
        self.config_filename = os.path.basename(path)
        if stage == "fit" and self.config.ckpt_path != "last":
            # The saved config omits `ckpt_path`, or `test --config` would score the file that this run started from.
            self.config = self.config.clone()
            self.config.ckpt_path = None
        super().setup(trainer, pl_module, stage)
        if trainer.is_global_zero and earlier:
            filesystem = fsspec.core.url_to_fs(folder)[0]
            if identical := next((x for x in earlier if filesystem.cat_file(x) == filesystem.cat_file(path)), None):
                filesystem.rm_file(path)
            if stage == "fit" and identical != earlier[0]:
                warn(f"{earlier[0]} is not this run's config. That is {identical or path}.")


def keep_earlier_rows(logger: CSVLogger) -> None:
    """Give `logger` the rows that earlier starts wrote to its `metrics.csv`, which it deletes as it starts."""
    filesystem, path = fsspec.core.url_to_fs(os.path.join(logger.log_dir, "metrics.csv"))
    if not filesystem.exists(path):
        return
    with filesystem.open(path, "r", newline="", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if None not in row.values()]  # a kill may have cut the last short
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Experiment logs directory")
        logger.experiment.metrics += rows
    logger.experiment.save()
