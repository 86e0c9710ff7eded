"""What BinarizeWeights adds to a training step, beside the four steps written literally and brevitas's layers.

python benchmarks/binarize.py [--device cuda] [--rounds 20]
"""

import argparse
import copy
import importlib.util
import itertools
import statistics
import time
from typing import Any

import torch
import torchvision
from common import describe_machine, quiet_trainer
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from lightning_utils import BinarizeWeights
from lightning_utils.binary import binary_layers


def resnet18(cifar_stem: bool) -> nn.Module:
    """torchvision's network, as it is or with a 3x3 stem of stride 1 and no max-pool."""
    net = torchvision.models.resnet18(num_classes=10)
    if cifar_stem:
        net.conv1, net.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return net


def with_brevitas(net: nn.Module) -> nn.Module:
    """The same layers as brevitas's, with its binary weights: a constant scale, and no centring."""
    from brevitas.nn import QuantConv2d
    from brevitas.quant import SignedBinaryWeightPerTensorConst

    for name, old in binary_layers(net).items():
        shape = old.in_channels, old.out_channels, old.kernel_size, old.stride, old.padding
        net.set_submodule(name, QuantConv2d(*shape, bias=False, weight_quant=SignedBinaryWeightPerTensorConst))
    return net


def literal_backward(net: nn.Module, weights: list[Tensor], images: Tensor, labels: Tensor) -> None:
    """Centre and clamp, copy, binarize, forward and backward, restore, scale the gradient."""
    for w in weights:
        w.data.sub_(w.data.mean(1, keepdim=True)).clamp_(-1, 1)
    copies = [w.data.clone() for w in weights]
    alphas = [w.abs().mean((1, 2, 3), keepdim=True) for w in copies]
    for w, alpha in zip(weights, alphas, strict=True):
        w.data.sign_().mul_(alpha)
    cross_entropy(net(images), labels).backward()
    for w, real, alpha in zip(weights, copies, alphas, strict=True):
        w.data.copy_(real)
        w.grad.mul_(((real.abs() < 1) + 1 / (w[0].numel() * alpha)) * (1 - 1 / w.shape[1]))


class InTurns(LightningModule):
    """Trains one network at each batch, so that all are timed under one Trainer and the same drift."""

    def __init__(self, nets: dict[str, nn.Module]) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.nets, self.stamps = nn.ModuleDict(nets), []
        self.literal_weights = [layer.weight for layer in binary_layers(nets["literal"]).values()]

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        # The callback centres just before the batch that follows its step, which this stamp charges to that step.
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        self.stamps.append(time.perf_counter())
        turn = batch_idx % len(self.nets)
        (name, net), optimizer = list(self.nets.items())[turn], self.optimizers()[turn]
        optimizer.zero_grad()
        if name == "literal":
            literal_backward(net, self.literal_weights, *batch)
        else:
            cross_entropy(net(batch[0]), batch[1]).backward()
        optimizer.step()

    def configure_optimizers(self) -> Any:
        return [torch.optim.SGD(net.parameters(), lr=0.001, momentum=0.9) for net in self.nets.values()]


def main() -> None:
    """Print the median, over the rounds, of each step's time relative to the float step of the same round."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    describe_machine(args.device)
    size = 256 if args.device == "cuda" else 32
    batch = torch.rand(size, 3, 32, 32, device=args.device), torch.randint(10, (size,), device=args.device)
    for title, cifar_stem in (("CIFAR stem", True), ("stock resnet18", False)):
        net = resnet18(cifar_stem)
        nets = {name: copy.deepcopy(net) for name in ("plain", "callback", "literal")}
        if importlib.util.find_spec("brevitas"):
            nets["brevitas"] = with_brevitas(copy.deepcopy(net))
        else:
            print("brevitas is not installed, and is left out")
        model, count = InTurns(nets), len(nets)
        callback = BinarizeWeights(layers=[f"nets.callback.{name}" for name in binary_layers(net)])
        loader = torch.utils.data.DataLoader([batch] * (count * (args.rounds + 2) + 1), batch_size=None)
        quiet_trainer(accelerator=args.device, max_epochs=1, callbacks=[callback]).fit(model, loader)
        steps = [after - before for before, after in itertools.pairwise(model.stamps)][2 * count :]
        print(f"{title}, batch {size}: a float step takes {1e3 * statistics.median(steps[::count]):.0f} ms")
        for turn, name in list(enumerate(nets))[1:]:
            added = [ours / plain - 1 for ours, plain in zip(steps[turn::count], steps[::count], strict=True)]
            low, middle, high = statistics.quantiles(added)
            print(f"  {name:<9}{middle:+7.1%}  (quartiles {low:+.1%} to {high:+.1%})", flush=True)


if __name__ == "__main__":
    main()
