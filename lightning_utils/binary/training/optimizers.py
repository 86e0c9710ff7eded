"""Let the user's optimizers train the quantizers' parameters, which are no part of the user's model."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import compress
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.optim import Adagrad, Optimizer

from lightning_utils._common.errors import UsageError
from lightning_utils.binary.training.distributed import is_sharded
from lightning_utils.binary.training.overrides import Method, State, override
from lightning_utils.binary.training.part import Part

_QUANTIZER_STATE = "quantizer_state"  # a key of a parameter group


def innermost(optimizer: Optimizer) -> Optimizer:
    """The optimizer that takes the steps of a wrapper, such as Fabric's, Lightning's or Lookahead."""
    for inner in vars(optimizer).values():
        if isinstance(inner, Optimizer) and inner.param_groups is optimizer.param_groups:
            return innermost(inner)
    return optimizer


def parameters_of(optimizer: Optimizer, marked: str | None = None) -> set[Tensor]:
    """The parameters of all groups, or of those with a mark, such as the "binary" of `binary_parameter_groups`."""
    groups = [group for group in optimizer.param_groups if marked is None or group.get(marked)]
    return {parameter for group in groups for parameter in group["params"]}


def flipped_by(group: State) -> list[Tensor]:
    """The weights that `Bop` flips in one of its groups."""
    return [x for place, x in enumerate(group["params"]) if group.get("flips") and place not in group.get("latent", ())]


def join_optimizers(parts: Sequence[Part], optimizers: Sequence[Optimizer]) -> None:
    """Put each quantizer's parameters beside its layer's weight, if that is in an optimizer and they are not yet."""
    outside = [part for part in parts if list(part.quantizer.parameters())]
    if not outside:
        return
    for optimizer in optimizers:
        held = parameters_of(optimizer)
        inside = [part for part in outside if part.parameter in held]
        outside = [part for part in outside if part.parameter not in held]
        if any(parameter not in held for part in inside for parameter in part.quantizer.parameters()):
            if optimizer not in _BY_OPTIMIZER:
                _BY_OPTIMIZER[optimizer] = _QuantizerParameters(optimizer)
            _BY_OPTIMIZER[optimizer].add(optimizer, inside)


class _QuantizerParameters:
    """The quantizers' parameters in one optimizer.

    The optimizer's state dict has their state apart and by name. So it also loads with another quantizer, or none.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.names: dict[Tensor, str] = {}
        optimizer.register_state_dict_post_hook(self._set_apart)
        optimizer.register_load_state_dict_pre_hook(self._merge)
        optimizer.register_load_state_dict_post_hook(self._give_first_state)

    def add(self, optimizer: Optimizer, parts: Sequence[Part]) -> None:
        """Put the parameters last, in this order. They take the state of earlier ones with their names and shapes."""
        groups = {part: _group_for(part, optimizer) for part in parts}
        new = {
            f"{part.name}.{part.role}.{name}{list(parameter.shape)}": (parameter, group)
            for part, group in groups.items()
            for name, parameter in part.quantizer.named_parameters()
        }
        earlier = {parameter for parameter, name in self.names.items() if name in new}
        is_replaced = any(new[self.names[parameter]][0] is not parameter for parameter in earlier)
        has_state = is_replaced or any(group.get(_QUANTIZER_STATE) for group in groups.values())
        saved = optimizer.state_dict() if has_state else None
        for group in optimizer.param_groups:
            kept = [parameter not in earlier for parameter in group["params"]]
            for key in group.keys() & {"params", "param_names"}:
                group[key][:] = compress(group[key], kept)
        self.names = {parameter: name for parameter, name in self.names.items() if name not in new}
        for name, (parameter, group) in new.items():
            group["params"].append(parameter)
            group.get("param_names", []).append(name)
            self.names[parameter] = name
        if saved is not None:
            optimizer.load_state_dict(saved)
        self._give_first_state(optimizer)

    def _give_first_state(self, optimizer: Optimizer) -> None:
        """Other optimizers make a parameter's state at its first step. torch 2.9's Adagrad does only as it is built."""
        if isinstance(optimizer, Adagrad) and (new := [p for p in self.names if not optimizer.state.get(p)]):
            options = {key: optimizer.defaults[key] for key in ("initial_accumulator_value", "fused")}
            optimizer.state.update(Adagrad(new, **options).state)

    def _set_apart(self, optimizer: Optimizer, saved: State) -> None:
        """Move the quantizers' entries out of a state dict that is being saved, and into their group's own key."""
        for group, stored in zip(optimizer.param_groups, saved["param_groups"], strict=True):
            numbers = dict(zip(group["params"], stored["params"], strict=True))
            apart = {self.names[p]: saved["state"].pop(numbers[p], {}) for p in numbers if p in self.names}
            stored[_QUANTIZER_STATE] = {**stored.get(_QUANTIZER_STATE, {}), **apart}
            for key in stored.keys() & {"params", "param_names"}:
                stored[key] = [entry for entry, p in zip(stored[key], numbers, strict=True) if p not in self.names]

    def _merge(self, optimizer: Optimizer, saved: State) -> State:
        """Undo `_set_apart` for a state dict that is being loaded."""
        state, groups = dict(saved["state"]), [dict(stored) for stored in saved["param_groups"]]
        for group, stored in zip(optimizer.param_groups, groups, strict=False):
            apart = stored[_QUANTIZER_STATE] = dict(stored.get(_QUANTIZER_STATE, {}))
            names_by_place = {place: self.names[p] for place, p in enumerate(group["params"]) if p in self.names}
            for place, name in names_by_place.items():
                for key in stored.keys() & {"params", "param_names"}:
                    stored[key] = [*stored[key][:place], name, *stored[key][place:]]
                if its_state := apart.pop(name, None):
                    state[name] = its_state
        return {**saved, "state": state, "param_groups": groups}


_BY_OPTIMIZER: WeakKeyDictionary[Optimizer, _QuantizerParameters] = WeakKeyDictionary()


def _group_for(part: Part, optimizer: Optimizer) -> State:
    """A group that exists, since a scheduler knows of no later one: the weight's own, unless that is the binary one."""
    if is_sharded(part.parameter) or hasattr(optimizer, "consolidate_state_dict"):
        raise UsageError(
            f"The quantizer {part.template} has parameters of its own, which cannot be trained under FSDP2 or "
            "ZeroRedundancyOptimizer. Use DDP with a plain optimizer, or a quantizer without parameters."
        )
    real_groups = [group for group in optimizer.param_groups if not group.get("binary")]
    if not real_groups:
        raise UsageError(
            f"The quantizer {part.template} has parameters of its own, but the optimizer of {part.name!r} has "
            "only a binary group. Give it the other group of `binary_parameter_groups` too."
        )
    return next((group for group in real_groups if part.parameter in set(group["params"])), real_groups[0])


@contextmanager
def zeroed_with_the_model(model: nn.Module, parts: Sequence[Part]) -> Iterator[None]:
    """Inside the block, a module's `zero_grad` also reaches the quantizers of the layers in it."""
    with ExitStack() as stack:
        for module in model.modules():
            inside = set(module.modules())
            if quantizers := [part.quantizer for part in parts if part.layer in inside]:
                stack.enter_context(override(module, "zero_grad", _ZeroGrad(module, quantizers)))
        yield


class _ZeroGrad:
    def __init__(self, module: nn.Module, quantizers: Sequence[nn.Module]) -> None:
        self.zero_grad, self.quantizers = Method(module, "zero_grad"), quantizers

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self.zero_grad(*args, **kwargs)
        for quantizer in self.quantizers:
            quantizer.zero_grad(*args, **kwargs)
