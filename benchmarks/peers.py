"""ONNX Runtime as a contestant, on as many threads as torch has."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from onnxruntime import quantization
from torch import Tensor, nn


def in_onnxruntime(path: Path) -> Callable[[np.ndarray], np.ndarray]:
    """An ONNX file as a function from images to scores."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow whoever runs next
    session = onnxruntime.InferenceSession(path, options)
    return lambda images: session.run(None, {"images": images})[0]


def int8(model: nn.Module, batches: Sequence[Tensor], scratch: Path) -> Callable[[np.ndarray], np.ndarray]:
    """Its static quantization of `model`, from floats to floats, for the shape of the `batches` that calibrate it.

    The weights get seven bits, as its manual advises for AVX2. That costs no time, and their products cannot saturate.
    """

    class Calibration(quantization.CalibrationDataReader):
        feeds = ({"images": x.contiguous().numpy()} for x in batches)

        def get_next(self) -> dict | None:
            return next(self.feeds, None)

    source, result = scratch / "float.onnx", scratch / "int8.onnx"
    torch.onnx.export(model, (batches[0],), source, input_names=["images"], dynamo=False)
    types = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QInt8}
    quantization.quantize_static(source, result, Calibration(), per_channel=True, reduce_range=True, **types)
    return in_onnxruntime(result)
