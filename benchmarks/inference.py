"""The size of a packed file, and popcount inference against float32 and int8, on the same threads.

pip install onnx onnxruntime
python benchmarks/inference.py [--threads 1]
"""

import argparse
import copy
import importlib.util
import logging
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from common import describe_machine, race
from torch import Tensor, nn

from lightning_utils.binary import accelerate, binarized, save_packed
from lightning_utils.models import PreActResNet, XNORNet


def int8(model: nn.Module, x: Tensor, scratch: Path) -> Callable[[], object]:
    """ONNX Runtime's static quantization of the same model, from float input to float output."""
    import onnxruntime
    from onnxruntime import quantization

    class Calibration(quantization.CalibrationDataReader):
        batches = iter([{"x": x.contiguous().numpy()}])

        def get_next(self) -> dict | None:
            return next(self.batches, None)

    torch.onnx.export(model, (x,), scratch / "float.onnx", input_names=["x"], dynamo=False)
    types = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QInt8}
    quantization.quantize_static(
        scratch / "float.onnx", scratch / "int8.onnx", Calibration(), per_channel=True, **types
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow whoever runs next
    session, feed = onnxruntime.InferenceSession(scratch / "int8.onnx", options), {"x": x.contiguous().numpy()}
    return lambda: session.run(None, feed)


def compare(title: str, model: nn.Module, x: Tensor, scratch: Path, repeat: int) -> None:
    """Time one model. Ours packs its input in every call."""
    x = x.to(memory_format=torch.channels_last)
    floats, fast = copy.deepcopy(model).to(memory_format=torch.channels_last), accelerate(model, x, verbose=False)
    work = {"float32": lambda: floats(x), "popcount": lambda: fast(x)}
    if importlib.util.find_spec("onnxruntime"):
        work["int8"] = int8(model, x, scratch)
    with torch.inference_mode():
        seconds = race(work, rounds=9, repeat=repeat)
    cells = [f"{name} {1e3 * taken:7.2f} ms ({seconds['float32'] / taken:4.1f}x)" for name, taken in seconds.items()]
    print(f"{title:<38}{'  '.join(cells)}", flush=True)


def main() -> None:
    """Print sizes, then times."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    torch.set_num_threads(parser.parse_args().threads)
    describe_machine()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        with binarized(PreActResNet(18)) as net:
            torch.save(net.state_dict(), scratch / "float.pt")
            save_packed(net, scratch / "packed")
        whole, packed = ((scratch / name).stat().st_size for name in ("float.pt", "packed"))
        print(f"PreActResNet(18): {whole:,} bytes in float, {packed:,} packed, {whole / packed:.1f}x smaller")
        for channels, size in ((256, 16), (512, 8)):
            for batch in (1, 64):
                with binarized(nn.Conv2d(channels, channels, 3, padding=1, bias=False).eval(), layers="*") as layer:
                    x = torch.randint(2, (batch, channels, size, size)) * 2.0 - 1
                    compare(
                        f"3x3, {channels} channels, {size}x{size}, batch {batch}", layer, x, scratch, 30 // batch + 1
                    )
        with binarized(XNORNet().eval()) as net:
            for batch in (1, 64):
                compare(f"XNORNet, 32x32, batch {batch}", net, torch.rand(batch, 3, 32, 32), scratch, 20 // batch + 1)


if __name__ == "__main__":
    main()
