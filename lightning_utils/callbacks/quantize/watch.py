"""Watch what a module calls, and warn where that does not fit the selection."""

from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lightning_utils._common.errors import warn
from lightning_utils.binary.networks import Layers, last_layers, parts
from lightning_utils.binary.selection import trained_networks, usable_layers
from lightning_utils.binary.training.optimizers import parameters_of
from lightning_utils.binary.training.overrides import Method, override
from lightning_utils.binary.training.weights import Weights
from lightning_utils.scheme.layout import weight_of, weighted_layers


class _Entrance:
    """The `forward` of a part's first layer, which notes how it is called."""

    def __init__(self, layers: Layers) -> None:
        self.layers, self.forward = layers, Method(layers[0], "forward")
        self.called = self.called_in_training = False
        self.reads_data = False  # nothing that is trained comes before it

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.called = True
        is_trained = torch.is_grad_enabled() and weight_of(self.layers[0]).requires_grad
        if is_trained and args and isinstance(args[0], Tensor) and not args[0].requires_grad:
            self.reads_data = True
        return self.forward(*args, **kwargs)

    def shapes(self) -> list[torch.Size] | None:
        weights = [weight_of(layer) for layer in self.layers]
        return None if any(map(nn.parameter.is_lazy, weights)) else [weight.shape for weight in weights]


class Watch:
    """Warns, once each, of selected layers that are never called and of networks that are not what they seem."""

    def __init__(self, module: LightningModule) -> None:
        self.module = module
        self._weights: Weights | None = None
        self._entrances: dict[str, _Entrance] = {}
        self._overrides = ExitStack()
        self._warned: set[str] = set()
        self._trained_at_first: set[nn.Module] = set()
        self._has_seen_a_graph = False

    @property
    def is_watching(self) -> bool:
        return self._weights is not None

    def start(self, weights: Weights) -> None:
        self._weights, found = weights, parts(self.module, usable_layers(self.module))
        self._trained_at_first = {layer for network in self._trained_networks(weights) for layer in network}
        networks = {name: layers for name, layers in found.items() if len(layers) > 1}
        self._entrances = {name: _Entrance(layers) for name, layers in networks.items() if len(networks) > 1}
        for entrance in self._entrances.values():
            self._overrides.enter_context(override(entrance.layers[0], "forward", entrance))

    def stop(self) -> None:
        self._overrides.close()
        self._weights = None

    def before_backward(self, loss: Tensor) -> None:
        if self._has_seen_a_graph or (weights := self._weights) is None:
            return
        self._has_seen_a_graph, selection = True, weights.plan.selection
        if selection.layers is not None or selection.binary_last:
            return
        trained = [layer for layer in self._trained_at_first if "weight" in dict(layer.named_parameters())]
        last = set(last_layers(loss, trained))
        # Where other layers get no gradient, the selection is about to be made again.
        ends = {network[-1] for network in self._trained_networks(weights)}
        if ends & last and (binary := self._names(last & self._quantized())):
            self._warn(
                f"{binary} feeds no other layer, so it may be the last layer of a network, but it is quantized: only "
                f"{self._names(ends)} was taken for that. Pass it in `exclude`, or choose the layers with `layers`."
            )

    def before_validation(self) -> None:
        for entrance in self._entrances.values():
            entrance.called_in_training |= entrance.called
            entrance.called = False

    def after_validation(self, is_sanity_check: bool) -> None:
        quantized = self._quantized()
        ours = {name: each for name, each in self._entrances.items() if not quantized.isdisjoint(each.layers)}
        others = {name: each for name, each in self._entrances.items() if each.called and name not in ours}
        if any(each.called for each in ours.values()):  # then only a copy that training leaves alone is suspect
            shapes = [each.shapes() for each in ours.values()]
            others = {name: x for name, x in others.items() if not x.called_in_training and x.shapes() in shapes}
        for entrance in self._entrances.values():
            entrance.called = False
        if ours and others and not is_sanity_check:
            # The quantizers of a copy would not follow what those of the trained network learn.
            has_state = self._weights is not None and any(w.quantizer.state_dict() for w in self._weights.all)
            self._warn(
                f"Validation runs {', '.join(others)}, with real weights, but BinarizeWeights trains "
                f"{', '.join(ours)}. Such a score is not that of a low-bit network. If it is a moving average, use "
                f"Lightning's WeightAveraging{'' if has_state else ', or name its layers in `layers` too'}."
            )

    def after_epoch(self) -> None:
        if (weights := self._weights) is None:
            return
        if idle := [name for weight in weights.all if weights.usage.is_unused(weight) for name in weight.layers]:
            self._warn(
                f"These selected layers were never called, so they stay real and are saved as real: "
                f"{', '.join(idle)}. If the model reads their `weight` directly, pass them in `exclude`."
            )
        selection, quantized = weights.plan.selection, self._quantized()
        separate = [name for name, each in self._entrances.items() if each.reads_data and each.layers[0] in quantized]
        if separate and selection.layers is None and not selection.binary_first:
            self._warn(
                f"No trained layer comes before {', '.join(separate)}, which may be a network of its own. But the "
                f"first and last layers were counted across {', '.join(self._entrances)}, so its first layer is "
                "binary, and so may be the last of another. Choose the layers with `layers`."
            )
        inner = {layer for network in self._trained_networks(weights) for layer in selection.inner(network)}
        late = self._names(inner - self._trained_at_first - quantized - selection.excluded(self.module))
        if late and selection.layers is None:
            self._warn(
                f"These layers began to train after BinarizeWeights had made its choice, so they are real: {late}. "
                "Name them in `layers` to have them quantized, or in `exclude`."
            )

    def _trained_networks(self, weights: Weights) -> list[Layers]:
        return list(trained_networks(self.module, [parameters_of(each) for each in weights.optimizers]).values())

    def _names(self, layers: set[nn.Module]) -> str:
        return ", ".join(name for name, layer in weighted_layers(self.module).items() if layer in layers)

    def _quantized(self) -> set[nn.Module]:
        return set() if self._weights is None else self._weights.layers_in_use()

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)
