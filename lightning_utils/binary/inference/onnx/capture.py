"""From a module to ONNX's operators, as a function that holds at any batch size, or else a refusal."""

import re
import sys
from collections import defaultdict
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import opset18, optimizer, rewriter
from onnxscript.rewriter.rules import common as rules
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_utils._common.errors import UsageError
from lightning_utils.binary.inference.network import leaves
from lightning_utils.scheme.inputs import IntegerInput
from lightning_utils.scheme.rounding import rounded

_READS = {"__bool__", "__int__", "__index__", "__float__", "item", "tolist"}
_BY_THE_BATCH = "Let it use `x.shape[0]`, not `len(x)` or a number, and take no decision by that."


@torch.library.custom_op("lightning_utils::rounded_input", mutates_args=())
def _rounded_input(x: Tensor, step: float, low: int, high: int) -> Tensor:
    return rounded(x, torch.tensor(step), low, high)


_rounded_input.register_fake(lambda x, step, low, high: torch.empty_like(x))


def _in_standard_operators(x: Any, step: float, low: int, high: int) -> Any:
    """Codes of fewer bits stay in bytes too, since ONNX Runtime has no integer convolution for narrower types."""
    op: Any = opset18
    zero_point = max(-low, 0)
    zero, *bounds = (op.Constant(value=ir.tensor(each + zero_point, ir.DataType.UINT8)) for each in (0, low, high))
    codes = op.QuantizeLinear(x, scale := op.Constant(value=ir.tensor(step, ir.DataType.FLOAT)), zero)
    return op.DequantizeLinear(codes if high - low == 255 else op.Clip(codes, *bounds), scale, zero)


class _FromTheImages(Tensor):
    """torch gives this class to whatever is computed from a tensor that has it."""


class _Constants(TorchFunctionMode):
    """Notes what the model's code reads from tensors that no image has a part in, and then repeats those answers.

    The exporter takes a buffer for unknown, and would refuse a branch on it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.answers: dict[Any, list[Any]] = defaultdict(list)  # by the place in the code. None is not a constant
        self.asked: dict[Any, int] | None = None
        self.has_lost_track = False

    def _followed(self, function: Any, args: Any, kwargs: Any) -> Any:
        """A write into another tensor does not change its class, so after one nothing counts as constant."""
        tensors = [x for x in leaves((args, kwargs)) if isinstance(x, Tensor)]
        versions = [(x, x._version) for x in tensors if not isinstance(x, _FromTheImages)]
        result = function(*args, **kwargs)
        self.has_lost_track |= len(versions) < len(tensors) and any(x._version != version for x, version in versions)
        return result

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") not in _READS:
            return (
                self._followed(function, args, kwargs or {}) if self.asked is None else function(*args, **kwargs or {})
            )
        place = (frame := sys._getframe(1)).f_code, frame.f_lasti
        if self.asked is None:
            answer = function(*args)
            self.answers[place].append(None if self.has_lost_track or isinstance(args[0], _FromTheImages) else answer)
            return answer
        self.asked[place] += 1
        answer = next(iter(self.answers[place][self.asked[place] - 1 :]), None)
        return function(*args) if answer is None else answer


class _WithConstants(nn.Module):
    def __init__(self, model: nn.Module, example: Tensor) -> None:
        super().__init__()
        self.model, self.constants = model, _Constants()
        with self.constants:
            model(example.clone().as_subclass(_FromTheImages))

    def forward(self, images: Tensor) -> Tensor:
        self.constants.asked = defaultdict(int)
        with self.constants:
            return self.model(images)


def captured(model: nn.Module, example: Tensor) -> ir.Model:
    """`model` is changed, and `example` has two images."""
    for module in model.modules():
        if isinstance(module, IntegerInput) and module.step.dtype == torch.float32:
            low, high = round(float(module.low)), round(float(module.high))
            if max(high, 0) - min(low, 0) <= 255:
                vars(module)["forward"] = partial(_rounded_input, step=float(module.step), low=low, high=high)
    try:
        program: Any = torch.onnx.export(
            _program(model, example),
            input_names=["images"],
            output_names=["scores"],
            custom_translation_table={torch.ops.lightning_utils.rounded_input.default: _in_standard_operators},
            optimize=False,
            dynamo=True,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        operator = re.search(r"target=torch\.ops\.([\w.]+)", str(error))
        raise UsageError(
            f"torch cannot write {operator[1] if operator else 'this model'} as ONNX. Replace that."
        ) from error
    _simplify(file := program.model, max((weight.numel() for weight in model.parameters()), default=0))
    for end in (*file.graph.inputs, *file.graph.outputs):
        if end.shape is None or not end.shape.rank() or end.shape.is_static(0):
            raise UsageError(f"The model's code fixes the batch size. {_BY_THE_BATCH}")
        end.shape = ir.Shape(["batch", *end.shape[1:]])
    return file


def _program(model: nn.Module, example: Tensor) -> torch.export.ExportedProgram:
    """torch's exporter checks that the program holds from two images on. For one, it is tried."""
    wrapped, batch = _WithConstants(model, example), torch.export.Dim("batch")
    try:
        program = torch.export.export(wrapped, (example.clone(),), dynamic_shapes=[{0: batch}], strict=False)
    except Exception as error:
        if "Constraints violated" in str(error):
            raise UsageError(f"The model's code fixes the batch size, or depends on it. {_BY_THE_BATCH}") from error
        if "data-dependent" in str(error):
            raise UsageError("The model's code branches on the values of its input. Use `torch.where`.") from error
        raise
    if strided := [node.target for node in program.graph.nodes if "as_strided" in str(node.target)]:
        raise UsageError(
            f"The model calls {strided[0]}, which depends on the layout in memory. Use `unfold` or slices."
        )
    if any("avg_pool" in str(node.target) and any(node.args[6:]) for node in program.graph.nodes):
        raise UsageError("The model pools with `divisor_override`, which ONNX lacks. Multiply the average instead.")
    ours, theirs = (each(example[:1].clone()).flatten() for each in (program.module(check_guards=False), model))
    if ours.shape != theirs.shape or not torch.allclose(ours, theirs, 1e-4, 1e-5, equal_nan=True):
        raise UsageError(f"The model computes something else at batch size 1, or keeps a state. {_BY_THE_BATCH}")
    return program


def _simplify(file: ir.Model, largest: int) -> None:
    """Compute the weights of layers that quantize themselves, and fold each BatchNorm into its layer.

    The exporter's own optimizer would also drop a sum with a tiny number, as in `sign(x + 1e-8)`.
    """
    passes.InlinePass()(file)
    optimizer.fold_constants_ir(
        file, onnx_shape_inference=True, input_size_limit=largest + 8192, output_size_limit=largest + 8192
    )
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(file)
    folds = (
        rules.fuse_batchnorm_into_conv_rule,
        rules.fuse_batchnorm_into_conv_transpose_rule,
        rules.fuse_batchnorm_into_gemm_rule,
    )
    rewriter.rewrite(file, list(folds))
    passes.RemoveUnusedNodesPass()(file)
