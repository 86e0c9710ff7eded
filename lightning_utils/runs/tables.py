"""Let a CSVLogger go on in the folder of an earlier start, with one row for each step."""

import csv
import io
import os
import warnings

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger

from lightning_utils._common.files import read_text
from lightning_utils.checkpoints.atomic import atomic_write


def keep_earlier_rows(trainer: Trainer) -> None:
    """Give each CSVLogger the rows of its `metrics.csv`, which it would delete as it starts."""
    for logger, path, rows in _tables(trainer):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Experiment logs directory")
            writer = logger.experiment
        if read_text(path) is None:  # it has only now started
            writer.metrics += rows
            writer.save()


def drop_rows_from(trainer: Trainer, step: int) -> None:
    """Remove the rows of the steps that a restart is about to repeat."""
    for _, path, rows in _tables(trainer):
        if len(kept := [row for row in rows if int(row["step"]) < step or _is_of_a_test(row)]) < len(rows):
            table = csv.DictWriter(text := io.StringIO(), list(rows[0]))
            table.writeheader()
            table.writerows(kept)
            with atomic_write(path) as file:
                file.write(text.getvalue().encode())


def _is_of_a_test(row: dict) -> bool:
    return any(value and name.startswith("test") for name, value in row.items())


def _tables(trainer: Trainer) -> list[tuple[CSVLogger, str, list[dict]]]:
    """Each CSVLogger, with the path of its file and the rows in it, but for one that a kill has cut short."""
    found = []
    for logger in trainer.loggers:
        if isinstance(logger, CSVLogger) and trainer.is_global_zero:
            text = read_text(path := os.path.join(logger.log_dir, "metrics.csv")) or ""
            found.append((logger, path, list(csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1], newline="")))))
    return found
