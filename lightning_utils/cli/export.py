"""`export`: from a checkpoint to a file that can be handed on."""

from dataclasses import replace

import torch
from torch import Tensor

from lightning_utils._common.errors import ExistingFileError, UsageError, warn
from lightning_utils._common.files import filesystem_of
from lightning_utils.binary.inference.library.export import SUFFIXES, target_named, write_library
from lightning_utils.binary.inference.onnx.export import write_onnx
from lightning_utils.binary.inference.ops import pair
from lightning_utils.binary.inference.scorer import Scorer
from lightning_utils.binary.packing import is_packed, pack_state
from lightning_utils.binary.weights_file import WeightsFile
from lightning_utils.checkpoints.reading import is_safetensors, read_safetensors
from lightning_utils.cli import predict, weights
from lightning_utils.cli.adoption import adopt
from lightning_utils.cli.model import build
from lightning_utils.cli.parser import Request, options_of

_OTHER_FORMATS = (".a", ".c", ".cpp", ".dll", ".dylib", ".elf", ".h", ".mlmodel", ".so", ".tflite", ".wasm")


def export(request: Request) -> None:
    """Write a packed file or, to a name that ends in `.onnx` or `.o`, the whole network."""
    given, path = request.given, request.given.file
    is_onnx, is_library = path.lower().endswith(".onnx"), path.lower().endswith(SUFFIXES)
    unused = vars(given).keys() - {"checkpoint", "file", "weights_only"}
    if is_onnx or is_library:  # a config may name the model
        refused = {"weights", "ckpt_path"} if is_library else {"weights", "ckpt_path", "target"}
        unused = set(filter(request.is_typed, unused & refused))
    if "target" in unused:
        raise UsageError(f"`export` to {path} has no use for target, which is for an object file. Name one NAME.o.")
    if unused:
        raise UsageError(f"`export` to {path} has no use for {', '.join(sorted(unused))}. Leave that out.")
    filesystem, inner = filesystem_of(path)
    if filesystem.isdir(inner):
        raise UsageError(f"{path} is a folder. Name the file to write.")
    target = target_named(given.get("target", "native")) if is_library else None
    source = WeightsFile.read(given.checkpoint, request.weights_only).to_score()
    if target is not None:
        flash, workspace = write_library(*scorer_in(request, source), path, target)
        print(
            f"{path} and its header are for {target.triple}: {flash:,} bytes of flash, and {workspace:,} of workspace"
        )
        return
    if is_onnx:
        write_onnx(*scorer_in(request, source), path, {})
    else:
        check_may_write(path)
        print(pack_state(source.state, path, source.description))
    print_sizes(source, path)


def check_may_write(path: str) -> None:
    """A packed file replaces only another, and takes no name that promises another format."""
    if path.lower().endswith(_OTHER_FORMATS):
        raise UsageError(
            f"{path} would be a packed file. Name that NAME.safetensors, or `export` to NAME.onnx, or to NAME.o, which "
            "comes with NAME.h and links into a program, a library or a module for the web."
        )
    filesystem, inner = filesystem_of(path)
    if filesystem.isfile(inner) and not (is_safetensors(path) and is_packed(*read_safetensors(path))):
        raise ExistingFileError(f"{path} is no packed file, and the command would replace it. Choose another name.")


def print_sizes(source: WeightsFile, path: str) -> None:
    """Compare the file that has been written with its source."""
    floats, (before, after) = sum(x.nbytes for x in source.state.values()), map(size_of, (str(source.path), path))
    print(f"{source.path}: {before:,} bytes, with a state dict of {floats:,} in float")
    ratio = f"{floats / after:.1f}x smaller" if after < floats else f"{after / floats:.1f}x larger"
    print(f"{path}: {after:,} bytes, {ratio} than that state dict")


def size_of(path: str) -> int:
    """In bytes."""
    filesystem, inner = filesystem_of(path)
    return filesystem.size(inner)


def scorer_in(request: Request, source: WeightsFile) -> tuple[Scorer, Tensor]:
    """The file's network from plain pixels to scores, and a batch of one image for it."""
    adopt(request, source, is_resumed=False)
    options, known = request.options(), source.description.data
    needs_data = known is None or known.dims is None or known.test_transforms is not None
    configured = build(request, "data", options.data) if needs_data and options.data else None
    has_a_size = request.is_typed("data.image_size") and not needs_data
    size = options_of(options.data).get("image_size") if has_a_size else None
    if size is not None and known is not None and list(pair(size)) != (known.dims or [])[1:]:
        raise UsageError(
            f"{source.path} is for images of {known.dims}, which the file keeps. Leave `--data.image_size` out."
        )
    trained = predict.preparation_for(source, configured)
    data = predict.new_images([torch.zeros(trained.dims or (), dtype=torch.uint8)], trained, source, configured, None)
    model, image = weights.model_in(request, options, source, data), data.dataset_test[0][0]
    if trained.test_transforms is not None:
        but = " but its Normalize, which is inside," if trained.is_normalized else ""
        warn(f"The file cannot hold the run's {trained.test_transforms}. Apply that{but} to its input.")
    if trained.eval_crops > 1:
        warn(f"The run scored {trained.eval_crops} views of each image. The file scores the one it gets.")
    example = image[:1] if trained.eval_crops > 1 else image[None]
    return Scorer(model, replace(source.description, data=trained), trained.class_names), example
