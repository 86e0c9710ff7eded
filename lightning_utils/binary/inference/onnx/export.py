"""`export_onnx`."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_utils._common.errors import UsageError, WrongTypeError, warn
from lightning_utils._common.requirements import import_extra
from lightning_utils.binary.inference.scorer import Scorer
from lightning_utils.checkpoints.atomic import atomic_write
from lightning_utils.checkpoints.description import KEY
from lightning_utils.scheme.notes import without_scales

_WITH_EDGES = ("QuantizeLinear", "Round", "Floor", "Sign", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_PREPARATION = ("dims", "decoding", "resampling", "sizing", "eval_crops", "test_transforms")


def export_onnx(
    model: nn.Module,
    example_input: Tensor,
    path: str | os.PathLike[str],
    *,
    class_names: Sequence[str] | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Write `model` as an ONNX file, with each low-bit weight at its bits.

    Its input is "images" and its output "scores", at any batch size. If the model was trained on one of our
    DataModules, the file takes plain pixels from 0 to 1, also if the loader normalized them. A classifier's `net`
    alone comes without its `mean` and `std`. A convolution between two quantized inputs can run in integers, and all
    else runs in float. This needs the `onnx` extra.

    Args:
        model: A network from images to scores. It is not changed.
        example_input: A batch, which fixes all sizes but the first.
        path: The file or URL, which is written whole or not at all.
        class_names: Stored as JSON under this name in the file's metadata. By default they are the classifier's, or
            those of the DataModule that the model's Trainer had.
        metadata: More to store there, each as JSON.

    >>> import torch
    >>> from lightning_utils.binary import binarized
    >>> from lightning_utils.models import XNORNet
    >>> with binarized(XNORNet(width=8).eval()) as net:
    ...     export_onnx(net, torch.rand(1, 3, 32, 32), "net.onnx", class_names=list("abcdefghij"))
    """
    if not isinstance(example_input, Tensor) or not example_input.ndim or not len(example_input):
        raise WrongTypeError("`example_input` must be one tensor, which holds a batch of at least one image.")
    scorer = Scorer.of(model, example_input, class_names, of_bytes=False)
    if not write_onnx(scorer, example_input, path, metadata or {}) and not scorer.description.scheme:
        warn("The model has no low-bit weights, so the file is an ordinary one.")


def write_onnx(scorer: Scorer, example: Tensor, path: str | os.PathLike[str], metadata: Mapping[str, Any]) -> int:
    """Return how many weights are packed. The `scorer` is changed."""
    for package in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(package, "onnx")
    import onnx_ir as ir
    from onnx_ir.passes import common as passes

    from lightning_utils.binary.inference.onnx import capture, editing, integers, weights

    with torch.no_grad():
        file = capture.captured(scorer, example := example.detach().cpu()[[0, -1]].contiguous())
    edit = editing.Editor(file.graph)
    packed = integers.use_integers(edit) + weights.pack_weights(edit)
    # The metadata of the nodes holds tracebacks, with the paths of this machine.
    for apply in (passes.RemoveUnusedNodesPass, passes.NameFixPass, passes.ClearMetadataAndDocStringPass):
        apply()(file)
    graph = (proto := ir.to_proto(file)).graph
    graph.ClearField("value_info")
    for part in (graph, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")
    data, scheme = scorer.description.data, without_scales(scorer.description.scheme)
    described = {
        KEY: replace(scorer.description, scheme=scheme, trained_on=None, settings=None).stored(),
        **({"preparation": {name: getattr(data, name) for name in _PREPARATION}} if data and data.dims else {}),
        **metadata,
        **({} if scorer.class_names is None else {"class_names": scorer.class_names}),
    }
    for key, value in described.items():
        proto.metadata_props.add(key=key, value=json.dumps(value))
    _try_out(content := proto.SerializeToString(), scorer, example, {node.op_type for node in graph.node})
    with atomic_write(path) as stream:
        stream.write(content)
    return packed


def _try_out(content: bytes, scorer: Scorer, example: Tensor, operators: set[str]) -> None:
    """Run the file. Its scores must be the model's, unless it rounds, where a value at an edge changes them all."""
    runtime = import_extra("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        (scores,) = runtime.InferenceSession(content, options, ["CPUExecutionProvider"]).run(
            None, {"images": example.numpy()}
        )
    except Exception as error:  # its classes have no common base
        if "NOT_IMPLEMENTED" in str(error):  # it lacks a kernel, as for a dtype, which another runtime may have
            return
        raise UsageError(
            f"torch has written a file that does not run: {error}. Write that operation otherwise."
        ) from error
    with torch.no_grad():
        expected = scorer(example.clone())
    tolerance = max(1e-2, 20 * torch.finfo(expected.dtype).eps) * float(expected.nan_to_num(0, 0, 0).abs().max())
    if operators.isdisjoint(_WITH_EDGES) and not torch.allclose(torch.from_numpy(scores), expected, 0, tolerance, True):
        raise UsageError(
            "torch has written a file that gives other scores than the model. Simplify its rarer operations."
        )
