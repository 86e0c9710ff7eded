"""ONNX files whose binary and ternary weights stay packed, and are unpacked by standard operators as they load."""

import copy
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_utils._common.errors import UsageError, WrongTypeError, warn
from lightning_utils._common.requirements import import_extra
from lightning_utils._common.scores import scores_of
from lightning_utils.binary.helpers import as_validated
from lightning_utils.checkpoints.atomic import atomic_write
from lightning_utils.checkpoints.description import KEY, Description
from lightning_utils.scheme.detection import find_levels, snap
from lightning_utils.scheme.levels import Levels

if TYPE_CHECKING:
    import onnx

_BITS_OF_A_BYTE = "packed/bits_of_a_byte"
_FEWEST_WEIGHTS = 256  # below which the operators take more room than they save


class _Scores(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return scores_of(self.model(images))


def export_onnx(
    model: nn.Module,
    example_input: Tensor,
    path: str | os.PathLike[str],
    *,
    class_names: Sequence[str] | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Write `model` as an ONNX file with one bit for each binary weight, and two for each ternary one.

    Any ONNX runtime runs it, as a float network: the file is smaller, and not faster. Its input is "images" and its
    output "scores", at any batch size. An `ImageClassifier` has its normalization inside. This needs the `onnx` extra.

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
    for package in ("onnx", "onnxscript"):
        import_extra(package, "onnx")
    if not isinstance(example_input, Tensor) or not example_input.ndim or not len(example_input):
        raise WrongTypeError("`example_input` must be one tensor, which holds a batch of at least one image.")
    if hasattr(model, "popcount_report"):
        raise UsageError("An accelerated model cannot be exported. Export the original.")
    if class_names is None:
        class_names = _class_names_of(model)
    with as_validated(model):
        description = Description.to_store(model)
        scorer = _Scores(copy.deepcopy(model)).cpu().eval().requires_grad_(False)
    example = example_input.detach().cpu()[[0, -1]]  # the exporter would take a batch of one to be fixed
    if class_names is not None and len(class_names) != (count := scorer(example).shape[1]):
        raise UsageError(f"There are {len(class_names)} `class_names`, but the model gives {count} scores.")
    file = _exported(scorer, example)
    if not _pack_weights(file.graph) and not description.scheme:
        warn("The model has no binary or ternary weights, so the file is an ordinary one.")
    described = {
        KEY: replace(description, trained_on=None).stored(),
        **(metadata or {}),
        **({} if class_names is None else {"class_names": [str(x) for x in class_names]}),
    }
    for key, value in described.items():
        file.metadata_props.add(key=key, value=json.dumps(value))
    with atomic_write(path) as stream:
        stream.write(file.SerializeToString())


def _class_names_of(model: nn.Module) -> Sequence[str] | None:
    if Description.of(model).data is not None:
        return model.class_names  # type: ignore[return-value]
    with suppress(AttributeError, RuntimeError):  # it is no LightningModule, or has met no Trainer
        return model.trainer.datamodule.class_names  # type: ignore[union-attr,return-value]
    return None


def _exported(model: nn.Module, example: Tensor) -> "onnx.ModelProto":
    from onnxscript import optimizer

    program: Any = torch.onnx.export(
        model,
        (example,),
        input_names=["images"],
        output_names=["scores"],
        dynamic_shapes=[{0: torch.export.Dim.AUTO}],
        dynamo=True,
        verbose=False,
    )
    # This computes the weights of a layer that binarizes them in its `forward`.
    largest = max((weight.numel() for weight in model.parameters()), default=0)
    optimizer.optimize_ir(program.model, input_size_limit=largest, output_size_limit=largest)
    graph = (file := program.model_proto).graph
    for ends in (graph.input, graph.output):
        if not (batch := ends[0].type.tensor_type.shape.dim[0]).dim_param:
            raise UsageError(
                "The model's code fixes the batch size. Let it use `x.shape[0]`, not `len(x)` or a number."
            )
        batch.dim_param = "batch"
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")  # which holds tracebacks, with the paths of this machine
    graph.ClearField("value_info")
    return file


def _pack_weights(graph: "onnx.GraphProto") -> bool:
    """Pack the low-bit weights, and return whether there were any.

    The exporter folds a BatchNorm into its convolution, which leaves each filter as many levels as it had.
    """
    from onnx import numpy_helper

    unpacking = _Unpacking()
    for stored in list(graph.initializer):
        array = numpy_helper.to_array(stored)
        if array.ndim < 2 or array.size < _FEWEST_WEIGHTS or array.dtype.kind != "f":
            continue
        weight = snap(weight := torch.tensor(array), weight)
        if (levels := find_levels(weight)) is not None and levels.count <= 3:
            unpacking.add(stored.name, weight, levels)
            graph.initializer.remove(stored)
    graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in unpacking.constants.items())
    for node in reversed(unpacking.nodes):
        graph.node.insert(0, node)
    return bool(unpacking.nodes)


class _Unpacking:
    """The constants and the operators that give the weights back."""

    def __init__(self) -> None:
        self.constants: dict[str, np.ndarray] = {}
        self.nodes: list[onnx.NodeProto] = []

    def add(self, name: str, weight: Tensor, levels: Levels) -> None:
        """Start from the high level, and put each other level where its mask is set."""
        filters = levels.layout.by_filter(weight)

        def everywhere(level: Tensor) -> Tensor:
            return levels.layout.as_stored(level.reshape(-1, *[1] * (weight.ndim - 1)).expand_as(filters))

        result = self._constant(f"{name}/high", _shrunk(everywhere(levels.table[:, -1])))
        others = dict(zip(("low", "middle"), levels.table[:, :-1].unbind(1), strict=False))
        for place, (kind, level) in enumerate(others.items(), 1):
            mask = self._mask(f"{name}/is_{kind}", weight == everywhere(level))
            value = self._constant(f"{name}/{kind}", _shrunk(everywhere(level)))
            result = self._node("Where", name if place == len(others) else f"{name}/with_{kind}", mask, value, result)

    def _mask(self, name: str, mask: Tensor) -> str:
        from onnx import TensorProto

        table = self._constant(_BITS_OF_A_BYTE, np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1) == 1)
        packed = self._constant(f"{name}/packed", np.packbits(mask.numpy(), axis=None))
        bits = self._node(
            "Gather", f"{name}/bits", table, self._node("Cast", f"{name}/index", packed, to=TensorProto.INT32)
        )
        if mask.numel() % 8:
            flat = self._node("Reshape", f"{name}/flat", bits, self._numbers(-1))
            bits = self._node("Slice", f"{name}/cut", flat, self._numbers(0), self._numbers(mask.numel()))
        return self._node("Reshape", name, bits, self._numbers(*mask.shape))

    def _numbers(self, *numbers: int) -> str:
        return self._constant(f"packed/{list(numbers)}", np.array(numbers, np.int64))

    def _constant(self, name: str, value: np.ndarray) -> str:
        self.constants[name] = value
        return name

    def _node(self, operator: str, output: str, *inputs: str, **attributes: Any) -> str:
        from onnx import helper

        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output


def _shrunk(values: Tensor) -> np.ndarray:
    """`values` with length 1 in each dimension along which they do not change."""
    for dim in range(values.ndim):
        first = values.narrow(dim, 0, 1)
        values = first if bool((values == first).all()) else values
    return values.contiguous().numpy()
