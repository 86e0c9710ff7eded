"""The real weights that stand behind binary ones, and their exchange with a model or a state dict."""

from collections.abc import Mapping, MutableMapping

import torch
from torch import Tensor, nn

from lightning_utils.binary.rule import Rule
from lightning_utils.binary.selection import weight_of


def rules_by_key(model: nn.Module, rules: Mapping[str, Rule]) -> dict[str, Rule]:
    """Turn rules by layer name into rules by state-dict key. A shared weight has several keys."""
    by_weight = {id(weight_of(model.get_submodule(name))): rule for name, rule in rules.items()}
    state = model.state_dict(keep_vars=True)
    return {key: by_weight[id(value)] for key, value in state.items() if id(value) in by_weight}


class LatentWeights:
    """Real weights by state-dict key, each with the rule that made its binary form."""

    def __init__(self, real: Mapping[str, Tensor], rules: Mapping[str, Rule]) -> None:
        self.real = {key: real[key] for key in rules if key in real}
        self.rules = rules

    @classmethod
    def copied_from(cls, model: nn.Module, rules: Mapping[str, Rule]) -> "LatentWeights":
        state = model.state_dict()
        return cls({key: state[key].to("cpu", copy=True) for key in rules}, rules)

    def belong_to(self, state: Mapping[str, Tensor]) -> bool:
        """Whether `state` holds these weights, in binary form or as they are."""
        return bool(self.real) and all(
            key in state
            and (self.rules[key].binarizes_to(real, state[key]) or torch.equal(real.to(state[key]), state[key]))
            for key, real in self.real.items()
        )

    def put_real(self, model: nn.Module) -> None:
        state = model.state_dict()
        for key, real in self.real.items():
            state[key].copy_(real)

    def put_binary(self, model: nn.Module) -> None:
        state = model.state_dict()
        for key, real in self.real.items():
            state[key].copy_(self.rules[key].binarize(real.to(state[key])))

    def replace_by_binary(self, state: MutableMapping[str, Tensor]) -> None:
        """Replace the entries of `state`, and leave the tensors that they held untouched."""
        for key, real in self.real.items():
            state[key] = self.rules[key].binarize(real.to(state[key]))
