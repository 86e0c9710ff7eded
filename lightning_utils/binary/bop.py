"""An optimizer for binary weights that keeps no latent ones."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.adam import adam

from lightning_utils._common.arguments import real_number
from lightning_utils._common.errors import UsageError
from lightning_utils.binary.helpers import binary_parameter_groups
from lightning_utils.binary.quantizers.base import signs
from lightning_utils.binary.training.optimizers import flipped_by


class ModelParameters(Iterator[nn.Parameter]):
    """`model.parameters()`, from which an optimizer that needs the binary group can get to the model."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self._parameters = model, model.parameters()

    def __next__(self) -> nn.Parameter:
        return next(self._parameters)


class Bop(Optimizer):
    """Flip binary weights as Bop (Helwegen et al., 2019), and run Adam on the other parameters.

    The binary weights are set to their signs at once, and stay -1 or 1. Each step takes
    `m = (1 - adaptivity) * m + adaptivity * gradient`, and flips each weight for which `w * m > threshold`. A
    layer that has no gradient at the first step, such as a teacher's, gets its values back until it has one.

    Weights of that size need a BatchNorm after their layer. One that has none keeps latent weights, which Adam
    trains, unless it is named in `layers`.

    Args:
        groups: The result of `binary_parameter_groups(model)`. `ImageClassifier` passes them unasked.
        threshold: How large `m` must be to flip a weight.
        adaptivity: How quickly `m` follows the gradient. It is the binary group's `lr`, so that a scheduler decays it.
        lr: Adam's rate.

    >>> from lightning_utils.binary import binary_parameter_groups
    >>> from torch import nn
    >>> net = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
    >>> optimizer = Bop(binary_parameter_groups(net), threshold=1e-6, adaptivity=1e-3)
    >>> net[1].weight.unique().tolist()
    [-1.0, 1.0]
    """

    def __init__(
        self, groups: Iterable[Any], *, threshold: float = 1e-8, adaptivity: float = 1e-4, lr: float = 1e-3
    ) -> None:
        groups = binary_parameter_groups(groups.model) if isinstance(groups, ModelParameters) else list(groups)
        if not any(isinstance(group, dict) and group.get("binary") for group in groups):
            raise UsageError("Bop must know which weights are binary. Pass it `binary_parameter_groups(model)`.")
        self._adaptivity = real_number("adaptivity", adaptivity, 1)
        # The binary weights' earlier values, kept until the first step shows which of them are trained.
        self._unsigned: dict[Tensor, Tensor] = {}
        adam_defaults = {"lr": real_number("lr", lr), "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
        super().__init__(groups, {**adam_defaults, "threshold": real_number("threshold", threshold)})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        is_binary = param_group.get("binary")
        if is_binary and param_group.get("weight_decay"):
            raise UsageError("Bop has no latent weights to decay. Leave `weight_decay` out of the binary group.")
        if is_binary:
            unnormalized = getattr(weights := param_group["params"], "unnormalized", ())
            latent = [place for place, weight in enumerate(weights) if weight in unnormalized] if unnormalized else []
            if latent and len(latent) == len(weights):
                raise UsageError(
                    "Bop's weights are -1 and 1, so each of its layers needs a BatchNorm after it, and none has one. "
                    "Add those, or name the layers in `layers` to flip them anyway."
                )
            param_group = {"lr": self._adaptivity, **param_group, "flips": True, "latent": latent}
        super().add_param_group(param_group)
        for weight in flipped_by(self.param_groups[-1]):
            self._unsigned[weight] = weight.detach().clone()
            weight.detach().copy_(signs(weight))

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, after calling `closure` if there is one, and return what that returned."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            flipped, stepped = set(flipped_by(group)), [x for x in group["params"] if x.grad is not None]
            if group.get("flips"):
                self._flip([weight for weight in stepped if weight in flipped], group)
                group = next((other for other in self.param_groups if not other.get("flips")), self.defaults)
            self._adam([parameter for parameter in stepped if parameter not in flipped], group)
        while self.state and self._unsigned:
            weight, unsigned = self._unsigned.popitem()
            if weight not in self.state and torch.equal(weight, signs(unsigned).to(weight)):
                weight.copy_(unsigned)
        return loss

    def _flip(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        adaptivity = real_number("adaptivity", float(group["lr"]), 1)
        for weight in weights:
            if not (state := self.state[weight]):
                state["exp_avg"] = torch.zeros_like(weight)
            average, present = state["exp_avg"].lerp_(weight.grad, adaptivity), signs(weight)
            weight.copy_(torch.where(present * average > group["threshold"], -present, present))

    def _adam(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        for parameter in parameters:
            if not (state := self.state[parameter]):
                state.update(exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
                state["step"] = torch.tensor(0.0)
        averages, squares, steps = (
            [self.state[parameter][name] for parameter in parameters] for name in ("exp_avg", "exp_avg_sq", "step")
        )
        gradients: list[Any] = [parameter.grad for parameter in parameters]
        options = {name: group[name] for name in ("lr", "eps", "weight_decay")}
        options.update(beta1=group["betas"][0], beta2=group["betas"][1], amsgrad=False, maximize=False)
        adam(parameters, gradients, averages, squares, [], steps, **options)
