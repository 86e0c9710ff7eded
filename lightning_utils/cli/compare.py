"""`compare`: one table of size, top-1, changed predictions and time, for each way to run some files."""

import json
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_utils._common.batches import images_of, scores_over_views
from lightning_utils._common.errors import UsageError, UsageWarning
from lightning_utils._common.files import open_file
from lightning_utils._common.requirements import import_extra
from lightning_utils.binary.inference.accelerate import accelerate, is_low_bit
from lightning_utils.binary.inference.onnx.export import write_onnx
from lightning_utils.binary.inference.scorer import Scorer
from lightning_utils.binary.packing import pack_state
from lightning_utils.binary.weights_file import WeightsFile
from lightning_utils.checkpoints.description import KEY, Description, Preparation, remember
from lightning_utils.checkpoints.reading import is_onnx
from lightning_utils.cli import weights
from lightning_utils.cli.adoption import adopt
from lightning_utils.cli.export import size_of
from lightning_utils.cli.model import build
from lightning_utils.cli.parser import Request
from lightning_utils.data import ImageDataModule
from lightning_utils.runs.describe import check_normalization


@dataclass
class _Row:
    """One way to run a file, and what it has done on the test split."""

    file: str
    runtime: str
    size: int
    score: Callable[[Tensor], Tensor]
    classes: list[str] = field(default_factory=list)  # that it has predicted
    right: int = 0
    seconds: list[float] = field(default_factory=list)  # for an image, in each batch


class _Contest(LightningModule):
    """The rows take turns on each batch. Under a Trainer, the data checks its images and labels against `known`."""

    def __init__(self, known: Description, rows_for: Callable[[Tensor], list[_Row]]) -> None:
        super().__init__()
        self.rows_for, self.rows = rows_for, list[_Row]()
        remember(self, known)

    def test_step(self, batch: Any, batch_idx: int) -> None:
        images, names = images_of(batch), self.trainer.datamodule.class_names  # type: ignore[attr-defined]
        self.rows = self.rows or self.rows_for(images.flatten(0, images.ndim - 4)[:2])
        for row in self.rows:
            start = time.perf_counter()
            scores = scores_over_views(row.score, batch, images)[0]
            row.seconds.append((time.perf_counter() - start) / len(images))
            if scores.shape[1:] != (len(names),):
                raise UsageError(
                    f"{row.file} gives scores of shape {list(scores.shape)}, and the data has {len(names)} classes."
                )
            row.right += int((scores.argmax(1) == batch[1]).sum())
            row.classes += [names[label] for label in scores.argmax(1).tolist()]


def compare(request: Request) -> None:
    """A run's config may name the model and the data. What it says of training is passed over."""
    if typed := [x for x in request.words if x.startswith(("--trainer", "--ckpt_path", "--weights=", "--return_pred"))]:
        raise UsageError(f"`compare` scores its files on the CPU, and has no use for {typed[0]}. Leave that out.")
    if request.is_typed("weights"):
        raise UsageError("`compare` takes its files without `--weights`. Leave that out.")
    rows, notes = [], list[str]()
    with tempfile.TemporaryDirectory() as folder:
        for path in request.given.files:
            rows += _scored(replace(request, given=request.given.clone()), path, Path(folder), notes)
    table = [("file", "runs in", "bytes", "top-1", "changed", "ms an image")]
    for row in rows:
        changed = sum(ours != first for ours, first in zip(row.classes, rows[0].classes, strict=True))
        figures = f"{row.right / len(row.classes):.2%}", f"{changed:,}", f"{1e3 * statistics.median(row.seconds):.3f}"
        table.append((row.file, row.runtime, f"{row.size:,}", *figures))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        print(*(f"{cell:{side}{width}}" for cell, side, width in zip(cells, "<<>>>>", widths, strict=True)), sep="  ")
    print(f"{len(rows[0].classes):,} test images, on {torch.get_num_threads()} thread(s); changes are against row 1.")
    for note in notes:
        print(note)


def _scored(request: Request, path: str, folder: Path, notes: list[str]) -> list[_Row]:
    source = None if is_onnx(path) else WeightsFile.read(path, request.weights_only).to_score()
    if source is not None:
        adopt(request, source, is_resumed=False)
    options = request.options()
    if not isinstance(data := options.data and build(request, "data", options.data), ImageDataModule):
        raise UsageError("Name the test images with one of our DataModules, in `--data` or a `--config`.")
    if source is None:
        row, known = _in_onnx_runtime(path, path)
        contest, trained = _Contest(known, lambda _: [row]), known.data
    else:
        data._follow(known := source.description, is_new_run=False)
        model = weights.model_in(request, options, source, data)
        trained = Description.of(model).data or known.data
        scorer = Scorer(model, replace(known, data=None), None)  # which takes the images as the loader gives them
        contest = _Contest(replace(known, data=trained), lambda x: [*_rows(scorer, source, x, folder, notes)])
    data._follow(replace(known, data=trained), is_new_run=False)
    if trained is not None:
        check_normalization(trained, data.dataset_test.statistics)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "inference_mode"), False)
    Trainer(accelerator="cpu", devices=1, **quiet).test(contest, data, verbose=False)  # type: ignore[arg-type]
    return contest.rows


def _rows(scorer: Scorer, source: WeightsFile, example: Tensor, folder: Path, notes: list[str]) -> Iterator[_Row]:
    """The engine's size is that of the packed file. A way that is not open to this network gets a note."""
    path = str(source.path)
    yield _Row(path, "PyTorch", size_of(path), scorer)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UsageWarning)  # the table shows both the speed and the changes
            fast = accelerate(scorer, example, verbose=False)
        if not any(map(is_low_bit, vars(fast)["popcount_report"].values())):
            raise UsageError("No layer has both low-bit weights and low-bit inputs.")
        pack_state(source.state, folder / "packed", source.description)
        yield _Row(path, "our engine", size_of(str(folder / "packed")), fast)
    except (UsageError, ImportError) as error:
        notes.append(f"{path} does not run in our engine. {error}")
    try:
        write_onnx(Scorer(scorer.model, scorer.description, None), example, folder / "file.onnx", {})
        yield _in_onnx_runtime(str(folder / "file.onnx"), path)[0]
    except (UsageError, ImportError) as error:
        notes.append(f"{path} does not run in ONNX Runtime. {error}")


def _in_onnx_runtime(path: str, name: str) -> tuple[_Row, Description]:
    runtime = import_extra("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow whoever runs next
    with open_file(path) as file:
        content = file.read()
    try:
        session = runtime.InferenceSession(content, options, ["CPUExecutionProvider"])
    except Exception as error:  # its classes have no common base
        raise UsageError(f"ONNX Runtime cannot load {name}: {error}") from error
    (images, *_), metadata = session.get_inputs(), session.get_modelmeta().custom_metadata_map

    def score(x: Tensor) -> Tensor:
        differs = any(isinstance(a, int) and a != b for a, b in zip(images.shape, x.shape, strict=False))
        if len(images.shape) != x.ndim or differs:
            raise UsageError(f"{name} takes images of shape {images.shape}, and the data has {list(x.shape)}.")
        return torch.from_numpy(session.run(None, {images.name: x.contiguous().numpy()})[0])

    return _Row(name, "ONNX Runtime", len(content), score), _description_in(metadata)


def _description_in(metadata: dict[str, str]) -> Description:
    if KEY in metadata and '"networks"' in metadata[KEY]:
        return Description.read(json.loads(metadata[KEY]))
    if "class_names" not in metadata:
        return Description()
    return Description(data=Preparation(class_names=json.loads(metadata["class_names"]), is_normalized=False))  # of 0.2
