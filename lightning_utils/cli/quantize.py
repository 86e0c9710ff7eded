"""`quantize`: from a trained network's file and its training images to a packed file, with no training."""

from jsonargparse import Namespace
from lightning.pytorch import seed_everything

from lightning_utils._common.errors import UsageError
from lightning_utils.binary import quantize, save_packed
from lightning_utils.binary.weights_file import WeightsFile
from lightning_utils.classifier import ImageClassifier
from lightning_utils.cli import weights
from lightning_utils.cli.adoption import adopt
from lightning_utils.cli.export import check_may_write, print_sizes
from lightning_utils.cli.model import build
from lightning_utils.cli.parser import QUANTIZING, Request
from lightning_utils.data import ImageDataModule
from lightning_utils.runs.describe import check_normalization


def write_quantized(request: Request) -> None:
    """A run's config may name the model and the data. What it says of training is passed over."""
    given, path = request.given, request.given.file
    if typed := [x for x in request.words if x.startswith(("--trainer", "--ckpt_path", "--return_predictions"))]:
        raise UsageError(f"`quantize` runs no Trainer, and has no use for {typed[0]}. Leave that out.")
    if path.lower().endswith((".onnx", ".o", ".obj")) or path == given.checkpoint:
        raise UsageError(f"`quantize` writes a new packed file, which `export` can then take. Do not name it {path}.")
    check_may_write(path)
    source = WeightsFile.read(given.checkpoint, request.weights_only).to_score()
    adopt(request, source, is_resumed=False)
    if (options := request.options()).data is None:
        raise UsageError("Calibration needs the training images. Name their DataModule with `--data`, or a `--config`.")
    if options.seed_everything is not False:
        seed_everything(None if options.seed_everything is True else options.seed_everything, verbose=False)
    if isinstance(data := build(request, "data", options.data), ImageDataModule):
        data._follow(source.description, is_new_run=False)
    model = weights.model_in(request, options, source, data)
    if isinstance(model, ImageClassifier) and isinstance(data, ImageDataModule):
        if model._preparation is None:
            model._preparation = data._description().data
        else:
            check_normalization(model._preparation, data.dataset_train.statistics)
    built = request.parser.instantiate(Namespace({name: options[name] for name in QUANTIZING}))
    save_packed(quantize(model, data, **{name: built[name] for name in QUANTIZING}), path)
    print_sizes(source, path)
