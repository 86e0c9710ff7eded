"""`export`: from a checkpoint to a file that can be handed on."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_utils._common.errors import ExistingFileError, UsageError, warn
from lightning_utils._common.files import filesystem_of
from lightning_utils.binary import export_onnx
from lightning_utils.binary.packing import is_packed, pack_state
from lightning_utils.binary.weights_file import WeightsFile
from lightning_utils.checkpoints.description import KEY
from lightning_utils.checkpoints.reading import is_safetensors, read_safetensors
from lightning_utils.cli import predict, weights
from lightning_utils.cli.adoption import adopt
from lightning_utils.cli.model import build, build_model, check_model_suits_data
from lightning_utils.cli.parser import Request, options_of
from lightning_utils.models import NormalizeByChannelMeanStd


def export(request: Request) -> None:
    """Write a packed file or, to a name that ends in `.onnx`, the whole network."""
    given, path = request.given, request.given.file
    is_onnx, unused = path.lower().endswith(".onnx"), vars(given).keys() - {"checkpoint", "file", "weights_only"}
    if refused := sorted(
        name for name in unused if not is_onnx or (name in ("weights", "ckpt_path") and request.is_typed(name))
    ):
        raise UsageError(f"`export` to {path} has no use for {', '.join(refused)}. Leave that out.")
    source = WeightsFile.read(given.checkpoint, given.get("weights_only") is not False).to_score()
    if is_onnx:
        _write_onnx(request, source, path)
    else:
        check_may_write(path)
        print(pack_state(source.state, path, source.description))
    print_sizes(source, path)


def check_may_write(path: str) -> None:
    """A packed file replaces only another."""
    filesystem, inner = filesystem_of(path)
    if filesystem.isfile(inner) and not (is_safetensors(path) and is_packed(*read_safetensors(path))):
        raise ExistingFileError(f"{path} is no packed file, and the command would replace it. Choose another name.")


def print_sizes(source: WeightsFile, path: str) -> None:
    """Compare the file that has been written with its source."""
    floats, (before, after) = sum(x.nbytes for x in source.state.values()), map(_size_of, (str(source.path), path))
    print(f"{source.path}: {before:,} bytes, with a state dict of {floats:,} in float")
    print(f"{path}: {after:,} bytes, {floats / after:.1f}x smaller than that state dict")


def _size_of(path: str) -> int:
    filesystem, inner = filesystem_of(path)
    return filesystem.size(inner)


def _write_onnx(request: Request, source: WeightsFile, path: str) -> None:
    adopt(request, source, is_resumed=False)
    options, known = request.options(), source.description.data
    if "objective" in options_of(options.model):
        options_of(options.model).objective = None  # only training needs it, and its teacher may be large or gone
    needs_data = known is None or known.dims is None or known.test_transforms is not None
    configured = build(request, "data", options.data) if needs_data and options.data else None
    trained = predict.preparation_for(source, configured)
    data = predict.new_images([torch.zeros(trained.dims or (), dtype=torch.uint8)], trained, source, configured, None)
    model: Any = build_model(
        request, options.model, data, partial(weights.statistics_for, options.model, data, source, request, True)
    )
    check_model_suits_data(model, data)
    weights.load_into(model, source, to_train=False)
    if trained.normalization is not None:
        mean, std = (torch.tensor(values).expand(data.in_channels) for values in trained.normalization)
        model = nn.Sequential(NormalizeByChannelMeanStd(mean, std), model)
        trained = trained.with_normalization_inside()
    if trained.test_transforms is not None:
        warn(f"The file cannot hold the run's {trained.test_transforms}. Apply that to its input.")
    if trained.eval_crops > 1:
        warn(f"The run scored {trained.eval_crops} views of each image. The file scores the one it gets.")
    metadata = {
        KEY: replace(source.description, data=trained, trained_on=None, settings=None).stored(),
        "preparation": {
            name: getattr(trained, name) for name in ("dims", "decoding", "sizing", "eval_crops", "test_transforms")
        },
    }
    image = data.dataset_test[0][0]
    example = image[:1] if trained.eval_crops > 1 else image[None]
    export_onnx(model, example, path, class_names=trained.class_names, metadata=metadata)
