"""`export_library`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from lightning_utils._common.errors import ExistingFileError, UsageError, WrongTypeError
from lightning_utils._common.files import filesystem_of
from lightning_utils._common.requirements import import_extra
from lightning_utils.binary.inference.network import Network, Step
from lightning_utils.binary.inference.ops import Curve, Sign
from lightning_utils.binary.inference.scorer import Scorer
from lightning_utils.checkpoints.atomic import atomic_write
from lightning_utils.checkpoints.description import Preparation

if TYPE_CHECKING:
    from lightning_utils.binary.inference.target import Target

SUFFIXES = (".o", ".obj")


def export_library(
    model: nn.Module,
    example_input: Tensor,
    path: str | os.PathLike[str],
    *,
    target: str = "native",
    class_names: Sequence[str] | None = None,
) -> None:
    """Write `model` as an object file, and beside it a C header with the same stem.

    Its one function takes the bytes of one image, and gives the scores that `accelerate` gives for those bytes divided
    by 255, to the last bit. If the model was trained on one of our DataModules, its normalization is inside, wherever
    that took place. Any other model must take pixels from 0 to 1. This needs the `fast` extra, and no compiler.

    Args:
        model: A network from images to scores, of operations that the engine knows. It is not changed.
        example_input: A batch of shape (images, channels, height, width), which fixes the size of an image.
        path: A file or URL that ends in `.o`. Its stem is the prefix of the names in C.
        target: `native` for this machine, or `x86-64-linux`, `aarch64-linux`, `cortex-m4` or `wasm32`.
        class_names: For the header. By default they are the classifier's, or else the labels as text.

    >>> from lightning_utils.binary import quantize
    >>> from lightning_utils.models import CompactNet
    >>> images = torch.rand(8, 3, 32, 32)
    >>> small = quantize(CompactNet(widths=(16, 16)), [images], weights=2, activations=4, verbose=False)
    >>> export_library(small, images, "net.o", target="cortex-m4")
    >>> "void net_run(" in open("net.h").read()
    True
    """
    if not isinstance(example_input, Tensor) or example_input.ndim != 4 or not example_input.numel():
        got = (
            f"shape {list(example_input.shape)}" if isinstance(example_input, Tensor) else type(example_input).__name__
        )
        raise WrongTypeError(f"`example_input` must be a tensor of shape (images, channels, height, width), got {got}.")
    if example_input.dtype != torch.float32:
        raise WrongTypeError(f"`example_input` must be float32, as the model takes it, got {example_input.dtype}.")
    chosen = target_named(target)
    scorer = Scorer.of(model, example_input, class_names, of_bytes=True)
    _check_example(example_input, scorer.description.data)
    write_library(scorer, example_input, path, chosen)


def _check_example(example: Tensor, data: Preparation | None) -> None:
    """Of a model that does not know its data, the example is all that tells what it takes."""
    size, (low, high) = list(example.shape[2:]), example.aminmax()
    if data is None and (low < 0 or high > 1):
        raise UsageError(
            f"`example_input` ranges from {low:.3g} to {high:.3g}, but the library would give the model pixels from 0 "
            "to 1. Export `nn.Sequential(NormalizeByChannelMeanStd(mean, std), model)` if it takes normalized images, "
            "and pass plain pixels as the example."
        )
    if data is not None and data.dims is not None and not data.needs_code and size != data.served_size:
        raise UsageError(
            f"`example_input` has images of {size} pixels, and the model was trained for {data.served_size}. Pass an "
            "example of that size."
        )


def target_named(name: str) -> "Target":
    """One of the five."""
    import_extra("llvmlite", "fast")
    from llvmlite import binding

    from lightning_utils.binary.inference.target import OTHER_SYSTEMS, chosen

    native = replace(chosen(), triple=binding.get_process_triple(), needs="The system's usual ABI.")
    if name not in (targets := {"native": native, **{target.name: target for target in OTHER_SYSTEMS}}):
        raise UsageError(f"There is no target {name!r}. Choose one of {', '.join(targets)}.")
    return targets[name]


def write_library(scorer: Scorer, example: Tensor, path: str | os.PathLike[str], target: "Target") -> tuple[int, int]:
    """Return the bytes of flash and of workspace."""
    from lightning_utils.binary.inference.library import header, objects
    from lightning_utils.binary.inference.schedule import lower

    stem, suffix = os.path.splitext(path := os.fspath(path))
    if suffix.lower() not in SUFFIXES:
        raise UsageError(f"An object file's name ends in .o, as in net.o, and {path} does not.")
    _check_may_replace(header_path := f"{stem}.h", header.FIRST_LINE, "header")
    _check_may_replace(path, "_run.step0", "object file")

    network, classes = _network_of(scorer, image := example[:1].detach().cpu())
    schedule, prefix = lower(network, [image.shape], target, input_bits=8), header.prefix_for(PurePath(stem).name)
    content, flash = objects.compiled(objects.module_of(schedule, target, f"{prefix}_run"), target)
    names, workspace = scorer.class_names or list(map(str, range(classes))), objects.workspace_bytes(schedule, target)
    text = header.header(
        prefix, target, image.shape[1:], names, scorer.description.data, flash=flash, workspace=workspace
    )
    is_written = False
    try:
        with atomic_write(header_path) as header_file:
            header_file.write(text.encode())
            header_file.flush()
            with atomic_write(path) as object_file:
                object_file.write(content)
            is_written = True
    except BaseException:
        if is_written:  # an older header would give it too small a workspace
            filesystem, inner = filesystem_of(path)
            filesystem.rm_file(inner)
        raise
    return flash, workspace


def _check_may_replace(path: str, mark: str, kind: str) -> None:
    """Only an earlier export has this `mark` in it."""
    filesystem, inner = filesystem_of(path)
    if filesystem.exists(inner) and mark.encode() not in filesystem.cat_file(inner):
        raise ExistingFileError(f"{path} is no exported {kind}, and would be replaced. Choose another name.")


@torch.inference_mode(False)
@torch.no_grad()
def _network_of(scorer: Scorer, image: Tensor) -> tuple[Network, int]:
    """From an image's bytes to its scores, and the number of those."""
    from lightning_utils.binary.inference.forward import checked_graph
    from lightning_utils.binary.inference.passes import editing, optimized

    scorer(image.clone())  # whose own errors need no explanation
    try:
        _, graph, scores = checked_graph(scorer, [image], is_fixed=True)
    except Exception as error:  # the model's code can fail on a proxy in any way
        raise UsageError(f"The model cannot be traced: {error}. Change that part of its `forward`.") from error
    if scores.ndim != 2 or len(scores) != 1:
        raise UsageError(f"The model must give one row of scores for one image, and gives shape {list(scores.shape)}.")
    pixels = next(iter(graph.nodes))
    floats = editing.insert(pixels.next, Curve("pixels"), pixels, like=pixels)
    pixels.replace_all_uses_with(floats, lambda user: user is not floats)
    network, _ = optimized(graph, has_torch=False)
    if left := network.left_to_torch:
        raise UsageError(
            f"The model calls {', '.join(dict.fromkeys(left))}, which only torch can run. Use the operations that the "
            "manual lists for `accelerate`, or `export_onnx`."
        )
    for step in (node.op for node in network.nodes if isinstance(node.op, Step)):
        ops = [*step.trunk, *(op for branch in step.branches for op in branch)]
        if any(isinstance(op, Sign) and not op.of_zero for op in ops):
            raise UsageError(
                "A layer takes signs that may be 0, as those of `torch.sign`, and a bit cannot hold that. Take them by "
                "`BinaryActivation`, or by `torch.where(x >= 0, 1.0, -1.0)`, right before the layer."
            )
        constants = [*(x for op in ops for x in op.by_channel()), *([step.conv.weight] if step.conv else [])]
        if not all(each.isfinite().all() for each in constants):
            raise UsageError(
                "The model has weights or statistics that are not finite. Export a run that has not diverged."
            )
    return network, scores.shape[1]
