"""What each quantizer adds to a training step, beside a literal loop, brevitas's layers and torchao's PARQ.

python benchmarks/binarize.py [--device cuda] [--rounds 20] [--against REVISION] [--only WORD ...]
"""

import argparse
import copy
import importlib
import importlib.util
import itertools
import statistics
import time
from typing import Any

import torch
import torchvision
from common import describe_machine, package_at, quiet_trainer
from lightning.pytorch import Callback, LightningModule
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from lightning_utils import BinarizeWeights, Quantize, binary
from lightning_utils.binary import binary_layers, binary_parameter_groups

QUANTIZERS = ["XNOR", "LearnedScale", "IRNet", "ReCU", "Ternary", "BitNet"]
Batch = tuple[Tensor, Tensor]


def resnet18(cifar_stem: bool) -> nn.Module:
    """torchvision's network, as it is or with a 3x3 stem of stride 1 and no max-pool."""
    net = torchvision.models.resnet18(num_classes=10)
    if cifar_stem:
        net.conv1, net.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return net


def sgd(parameters: Any) -> torch.optim.Optimizer:
    """Everyone's optimizer."""
    return torch.optim.SGD(parameters, lr=0.001, momentum=0.9)


class Plain(LightningModule):
    """A copy of the network, which takes a step in float, or with the hooks of a callback around it."""

    def __init__(self, net: nn.Module, callback: Callback | None = None) -> None:
        super().__init__()
        self.net, self.callback = copy.deepcopy(net), callback

    def configure_optimizers(self) -> Any:
        self.optimizer = sgd(self.net.parameters())
        return self.optimizer

    def call(self, hook: str, *args: Any) -> None:
        if self.callback is not None:
            getattr(self.callback, hook)(self.trainer, self, *args)

    def forward_and_backward(self, batch: Batch) -> None:
        cross_entropy(self.net(batch[0]), batch[1]).backward()

    def step(self, batch: Batch, index: int) -> None:
        self.call("on_train_batch_start", batch, index)
        self.optimizer.zero_grad()
        self.forward_and_backward(batch)
        self.call("on_after_backward")
        self.optimizer.step()
        self.call("on_train_batch_end", None, batch, index)


class Literal(Plain):
    """XNOR-Net: centre and clamp, copy, binarize, forward and backward, restore, scale the gradient."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__(net)
        self.weights = [layer.weight for layer in binary_layers(self.net).values()]

    def forward_and_backward(self, batch: Batch) -> None:
        for w in self.weights:
            w.data.sub_(w.data.mean(1, keepdim=True)).clamp_(-1, 1)
        copies = [w.data.clone() for w in self.weights]
        alphas = [w.abs().mean((1, 2, 3), keepdim=True) for w in copies]
        for w, alpha in zip(self.weights, alphas, strict=True):
            w.data.sign_().mul_(alpha)
        super().forward_and_backward(batch)
        for w, real, alpha in zip(self.weights, copies, alphas, strict=True):
            w.data.copy_(real)
            w.grad.mul_(((real.abs() < 1) + 1 / (w[0].numel() * alpha)) * (1 - 1 / w.shape[1]))


class Brevitas(Plain):
    """The same layers as brevitas's, with its binary weights: a constant scale, and no centring."""

    def __init__(self, net: nn.Module) -> None:
        from brevitas.nn import QuantConv2d
        from brevitas.quant import SignedBinaryWeightPerTensorConst

        super().__init__(net)
        for name, old in binary_layers(self.net).items():
            shape = old.in_channels, old.out_channels, old.kernel_size, old.stride, old.padding
            self.net.set_submodule(name, QuantConv2d(*shape, bias=False, weight_quant=SignedBinaryWeightPerTensorConst))


class BrevitasIntegers(Plain):
    """Those layers at 4 / 4, with a learned scale for each filter and for each input."""

    def __init__(self, net: nn.Module) -> None:
        from brevitas.nn import QuantConv2d
        from brevitas.quant import Int8WeightPerChannelFloat, Uint8ActPerTensorFloat

        super().__init__(net)
        options = {"weight_quant": Int8WeightPerChannelFloat, "weight_scaling_impl_type": "parameter_from_stats"}
        options |= {"input_quant": Uint8ActPerTensorFloat, "input_collect_stats_steps": 1}
        for name, old in binary_layers(self.net).items():
            shape = old.in_channels, old.out_channels, old.kernel_size, old.stride, old.padding
            self.net.set_submodule(
                name, QuantConv2d(*shape, bias=False, weight_bit_width=4, input_bit_width=4, **options)
            )


class Parq(Plain):
    """torchao's optimizer with its cheapest map, the hard one, to binary weights with a scale for each filter."""

    def configure_optimizers(self) -> Any:
        from torchao.prototype.parq.optim import ProxHardQuant, QuantOptimizer
        from torchao.prototype.parq.quant import LSBQuantizer

        real, quantized = binary_parameter_groups(self.net)
        inner = sgd([real, {**quantized, "quant_bits": 1}])
        self.optimizer = QuantOptimizer(inner, LSBQuantizer(), ProxHardQuant(), quant_per_channel=True)
        return inner


class InTurns(LightningModule):
    """Lets one contestant step at each batch, so that all are timed under one Trainer and the same drift."""

    def __init__(self, contestants: dict[str, Plain]) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.contestants, self.times = nn.ModuleDict(contestants), {name: [] for name in contestants}

    def configure_optimizers(self) -> Any:
        return [contestant.configure_optimizers() for contestant in self.contestants.values()]

    def on_train_start(self) -> None:
        for contestant in self.contestants.values():
            contestant.trainer = self.trainer
            for hook, *args in (("setup", "fit"), ("on_fit_start",), ("on_train_start",)):
                contestant.call(hook, *args)

    def training_step(self, batch: Batch, index: int) -> None:
        # The order changes from round to round, since each leaves the memory allocator in another state.
        order = torch.randperm(len(self.times), generator=torch.Generator().manual_seed(index))
        for name in [list(self.times)[turn] for turn in order]:
            start = time.perf_counter()
            self.contestants[name].step(batch, index)
            if self.device.type == "cuda":
                torch.cuda.synchronize()
            self.times[name].append(time.perf_counter() - start)

    def on_train_end(self) -> None:
        for contestant in self.contestants.values():
            contestant.call("teardown", "fit")


def contestants(net: nn.Module, earlier: type[Callback] | None) -> dict[str, Plain]:
    """Float first, and then all that are installed."""
    found = {"plain": Plain(net)}
    for name in QUANTIZERS:
        found[name] = Plain(net, BinarizeWeights(quantizer=getattr(binary, f"{name}Quantizer")()))
    found["4 / 4"] = Plain(net, Quantize(weights=4, activations=4))
    if earlier is not None:
        found["XNOR, earlier"] = Plain(net, earlier())
    found["literal"] = Literal(net)
    for name, package, peer in (
        ("brevitas", "brevitas", Brevitas),
        ("brevitas 4 / 4", "brevitas", BrevitasIntegers),
        ("PARQ", "torchao", Parq),
    ):
        if importlib.util.find_spec(package):
            found[name] = peer(net)
        else:
            print(f"{package} is not installed, and is left out")
    return found


def main() -> None:
    """Print the median, over the rounds, of each step's time relative to the float step of the same round."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--against", help="also time the default quantizer of this git revision")
    parser.add_argument(
        "--only", nargs="+", default=[""], help="leave out the contestants whose name has none of these"
    )
    args = parser.parse_args()
    describe_machine(args.device)
    size = 256 if args.device == "cuda" else 32
    batch = torch.rand(size, 3, 32, 32, device=args.device), torch.randint(10, (size,), device=args.device)
    earlier = args.against and package_at(args.against).BinarizeWeights
    for title, cifar_stem in (("stock resnet18", False), ("CIFAR stem", True)):
        everyone = contestants(resnet18(cifar_stem), earlier)
        model = InTurns(
            {name: each for name, each in everyone.items() if any(x in name for x in [*args.only, "plain"])}
        )
        loader = torch.utils.data.DataLoader([batch] * (args.rounds + 2), batch_size=None)
        quiet_trainer(accelerator=args.device, max_epochs=1).fit(model, loader)
        times = {name: steps[2:] for name, steps in model.times.items()}
        print(f"{title}, batch {size}: a float step takes {1e3 * statistics.median(times['plain']):.0f} ms")
        for name, steps in itertools.islice(times.items(), 1, None):
            added = [ours / plain - 1 for ours, plain in zip(steps, times["plain"], strict=True)]
            low, middle, high = statistics.quantiles(added)
            print(f"  {name:<15}{middle:+7.1%}  (quartiles {low:+.1%} to {high:+.1%})", flush=True)


if __name__ == "__main__":
    main()
