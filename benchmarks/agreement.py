"""How often the engine and ONNX Runtime predict another class than torch, on all of CIFAR-10's test images.

python benchmarks/agreement.py RESNET20_WEIGHTS CIFAR10_DIR

The yardstick is torch itself with its other convolution, since a value at a step's edge rounds either way in any two.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from common import describe_machine
from peers import in_onnxruntime
from quantize import STATISTICS, published
from torch import Tensor, nn

import lightning_utils as lu
from lightning_utils.binary import accelerate, export_onnx, load_packed, quantize
from lightning_utils.models import CompactNet


def compare(title: str, model: nn.Module, data: lu.ImageDataModule, path: Path) -> None:
    """Print top-1 and the changed predictions of each way to run `model`."""
    images, labels = map(torch.cat, zip(*data.test_dataloader(), strict=True))
    export_onnx(model, images[:1], path)
    session = in_onnxruntime(path)

    def without_onednn(x: Tensor) -> Tensor:
        with torch.backends.mkldnn.flags(enabled=False):
            return model(x)

    ways = {
        "torch": model,
        "torch without oneDNN": without_onednn,
        "engine": accelerate(model, images[:1], verbose=False),
        "ONNX Runtime": lambda x: torch.from_numpy(session(x.contiguous().numpy())),
    }
    with torch.inference_mode():
        classes = {name: torch.cat([way(x).argmax(1) for x in images.split(100)]) for name, way in ways.items()}
    for name, each in classes.items():
        print(
            f"{title}, {name}: top-1 {(each == labels).double().mean():.2%}, changed {(each != classes['torch']).sum()}"
        )


def main() -> None:
    """Both networks are calibrated, and not trained further."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights")
    parser.add_argument("data")
    args = parser.parse_args()
    describe_machine()
    torch.manual_seed(0)
    data = lu.CIFAR10DataModule(args.data, batch_size=128, val_split=0, download=False)
    kept = lu.ImageClassifier(CompactNet(), 10, mean=data.mean, std=data.std)
    load_packed(kept, Path(__file__).parents[1] / "examples/weights/cifar10_binary.safetensors")
    resnet = lu.ImageClassifier(published(args.weights), 10, **STATISTICS)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "m.onnx")
        compare(
            "CompactNet at 1 / 4", quantize(kept, data, activations=4, binary_first=True, verbose=False), data, path
        )
        compare("ResNet-20 at 4 / 4", quantize(resnet, data, weights=4, activations=4, verbose=False), data, path)


if __name__ == "__main__":
    main()
